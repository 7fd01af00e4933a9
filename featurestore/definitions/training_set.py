"""A training set's settings: its rows, its split, its columns and the steps that finish it."""

from datetime import UTC, date, datetime
from typing import Annotated, Any, Literal, Self
from zoneinfo import ZoneInfo

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, field_validator, model_validator

from featurestore.definitions.selectors import Choices, Selector
from featurestore.definitions.source import Names, SourceSettings
from featurestore.definitions.validation import StrictModel, as_list
from featurestore.expr.values import parse_time
from featurestore.transforms.history import Duration


def _boundary(value: Any) -> float | datetime:
    """A share of the rows, or a time."""
    if isinstance(value, int | float) and 0 <= value < 1:
        return float(value)
    try:
        time = parse_time(value.isoformat() if isinstance(value, date) else value)
        return time.astimezone(UTC) if time.tzinfo else time
    except (TypeError, ValueError, OverflowError):
        raise ValueError(f"{value!r} is neither a share below 1, such as 0.2, nor a time, such as 2026-11-01") from None


Boundary = Annotated[float | datetime, BeforeValidator(_boundary)]
AllOrSome = Annotated[bool | Names, AfterValidator(lambda given: given or False)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]


class Split(StrictModel):
    """How rows are divided. `split: none` makes every row `train`."""

    method: Literal["random", "time", "column", "none"] = Field(description="`{column: part}` needs no method.")
    column: str | None = Field(None, description="A column that holds `train`, `validation` or `test`.")
    test: Boundary = Field(0.2, description="A share of the rows or, by time, the first time in test.")
    validation: Boundary = Field(0.0, description="A share of the rows or, by time, the first time in validation.")
    seed: Seed = Field(0, description="Another seed gives another random split, and other folds.")
    stratify: bool = Field(False, description="Give each class of the label the same shares.")
    by: Names = Field((), description="Keep rows that agree in these columns on one side, and in one fold.")
    gap: Duration | None = Field(None, description="Leave out the rows this long before each boundary, such as `7d`.")

    @model_validator(mode="before")
    @classmethod
    def _fill_in_method(cls, given: Any) -> Any:
        if isinstance(given, str):
            return {"method": given}
        return {"method": "column", **given} if isinstance(given, dict) and "column" in given else given

    @model_validator(mode="after")
    def _settings_agree(self) -> Self:
        allowed = {
            "random": {"test", "validation", "seed", "stratify", "by"},
            "time": {"test", "validation", "gap"},
            "column": {"column"},
        }.get(self.method, set())
        if stray := self.model_fields_set - allowed - {"method"}:
            raise ValueError(f"`{min(stray)}` does not apply to method {self.method}")
        if self.method == "column" and not self.column:
            raise ValueError("name the `column` that holds the split")
        shares = [bound for bound in (self.test, self.validation) if isinstance(bound, float)]
        if self.method == "random" and len(shares) < 2:
            raise ValueError("a random split takes shares, such as 0.2. To split at a time, use `method: time`")
        if sum(shares) >= 1:
            raise ValueError("`test` and `validation` leave no rows for train")
        times = [bound.replace(tzinfo=None) for bound in (self.validation, self.test) if isinstance(bound, datetime)]
        if len(times) == 2 and times[0] >= times[1]:
            raise ValueError("`validation` must start before `test`")
        return self

    def in_zone(self, zone: str) -> Self:
        """With each boundary that has no offset placed in `zone`."""
        bounds = {"test": self.test, "validation": self.validation}
        naive = {name: bound for name, bound in bounds.items() if isinstance(bound, datetime) and not bound.tzinfo}
        return self.model_copy(update={name: bound.replace(tzinfo=ZoneInfo(zone)) for name, bound in naive.items()})


class Outliers(StrictModel):
    """Train rows to leave out, by bounds that are found as `outlier_flag` finds them."""

    columns: Names = Field((), description="Columns or features to look at. By default, every continuous feature.")
    method: Literal["iqr", "std", "percentile", "fixed"] = Field("iqr", description="As for `outlier_flag`.")
    factor: float | None = Field(None, description="As for `outlier_flag`.")
    lower: float | None = Field(None, description="As for `outlier_flag`.")
    upper: float | None = Field(None, description="As for `outlier_flag`.")

    @field_validator("factor")
    @classmethod
    def _none_if_default(cls, factor: float | None, info: ValidationInfo) -> float | None:
        return None if (info.data.get("method"), factor) in (("iqr", 1.5), ("std", 3)) else factor


def _outliers(given: Any) -> Any:
    if isinstance(given, bool):
        return {} if given else None
    return {"columns": given} if isinstance(given, str | list | tuple) else given


class Drop(StrictModel):
    """Rows to leave out. The features are fitted on the train rows that remain."""

    duplicates: AllOrSome = Field(
        False, description="Before the split, keep only the first of rows that are equal: wholly, or in these columns."
    )
    missing: AllOrSome = Field(
        False, description="Leave out rows with a NULL: in any feature or the label, or in these columns or features."
    )
    outliers: Annotated[Outliers | None, BeforeValidator(_outliers)] = Field(
        None, description="Leave outliers out of train: `true`, a list of columns or features, or the settings below."
    )


RankMethod = Literal[
    "mutual_info", "anova", "chi_square", "cramers_v", "point_biserial", "correlation", "logistic", "redundancy",
    "forward", "backward",
]  # fmt: skip


class Select(StrictModel):
    """Keep only the best feature columns, as `rank` scores them on the train rows."""

    method: RankMethod = Field("mutual_info", description="Any method of `rank`.")
    k: int | None = Field(None, ge=1, description="How many columns to keep.")
    threshold: float | None = Field(None, description="The least score to keep or, for `redundancy`, the greatest.")

    @model_validator(mode="after")
    def _has_one_rule(self) -> Self:
        if (self.k is None) == (self.threshold is None):
            raise ValueError("give either `k` or `threshold`")
        return self


Sampler = Literal["random_under", "cluster_centroids", "tomek", "random_over", "smote"]


class Resample(StrictModel):
    """Balance the classes of the train rows, after every fit. `_synthetic` marks rows that were made up."""

    method: Annotated[tuple[Sampler, ...], BeforeValidator(as_list)] = Field(
        min_length=1, description="One method, or several to run in order."
    )
    ratio: float = Field(1.0, gt=0, le=1, description="The size of the smallest class over the largest, afterwards.")
    seed: Seed = Field(0, description="Another seed chooses other rows.")


def _method(given: Any) -> Any:
    return {"method": given} if isinstance(given, str | list | tuple) else given


def _no_repeats(names: tuple[str | Selector, ...]) -> tuple[str | Selector, ...]:
    if len(set(names)) < len(names):
        raise ValueError(f"'{next(name for name in names if names.count(name) > 1)}' is listed twice")
    return names


class SetSettings(StrictModel):
    """A table to train on. Outside `features`, a name is a column or a feature."""

    source: str = Field(description="The source whose rows are the rows of the set.")
    choices: Annotated[Choices, AfterValidator(_no_repeats)] = Field(
        (),
        alias="features",
        description="Features, pinned features (`name@2`), raw columns (`source.column`) and selectors, in order.",
    )
    label: str | None = Field(None, description="What the model is to predict.")
    weight: str | None = Field(
        None, description="A column or a feature that says how much each row counts, in fits, models and scores."
    )
    keep: Names = Field((), description="Columns to pass through, such as an identifier. They are not part of X.")
    where: str | None = Field(None, description="A formula that chooses the rows, before the split.")
    split: Split | None = Field(
        None, description="By default 80/20, by time if the source has one and else at random; with no label, `none`."
    )
    acts_as: str | None = Field(
        None, description="Another source whose columns, outside the input of history, mean the row's own."
    )
    settle: Duration | None = Field(
        None, description="If the source has an `id`: read the label from each event's state this long after its time."
    )
    drop: Drop = Field(default_factory=Drop, description="Rows to leave out.")
    select: Select | None = Field(None, description="Feature columns to keep.")
    resample: Annotated[Resample | None, BeforeValidator(_method)] = Field(None, description="How to balance train.")

    @model_validator(mode="after")
    def _every_row_has_a_weight(self) -> Self:
        for method in self.resample.method if self.resample and self.weight else ():
            if method in ("smote", "cluster_centroids"):
                raise ValueError(
                    f"{method} makes up rows, which would have no `weight`. Use random_over or random_under"
                )
        return self

    @model_validator(mode="after")
    def _has_columns(self) -> Self:
        if not self.choices and not self.label:
            raise ValueError("it has no `features`. List some or, for `discover` to find them, give it a `label`")
        return self

    @property
    def features(self) -> tuple[str, ...]:
        """The references in `features`. A version's selectors have been replaced by the columns that they picked."""
        return tuple(map(str, self.choices))

    def default_split(self, source: SourceSettings) -> Split:
        return Split(method="none" if not self.label else "time" if source.time else "random")

    def named_columns(self) -> list[str]:
        """The references outside `features` and `where`, in which a bare name can be a column."""
        split, drop = self.split, self.drop
        lists = [self.keep, split and split.by, drop.duplicates, drop.missing, drop.outliers and drop.outliers.columns]
        singles = [self.label, self.weight, split and split.column]
        return [*(n for n in singles if isinstance(n, str)), *(n for ns in lists if isinstance(ns, tuple) for n in ns)]
