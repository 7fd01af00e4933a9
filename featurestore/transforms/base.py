"""What every transform is: settings, what to learn, how to learn it, and how to apply it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from featurestore.errors import UnsuitableError
from featurestore.expr.nodes import NUMERIC, TEMPORAL, Expr, Type
from featurestore.transforms.needs import Grouped, Need
from featurestore.transforms.wording import each_of, joined, literal, sentence

References = str | Annotated[tuple[str, ...], Field(min_length=1)]
# JSON values, and ParamTables for what grows with the data.
Params = dict[str, Any]
Results = Mapping[str, Any]
# One column, or several as (suffix, expression). The planner names them, and numbers suffixes that clash.
Outputs = Expr | Sequence[tuple[str, Expr]]
# Evaluates an expression on a sample of train rows: on those at some positions, or with None on them all.
Evaluate = Callable[[Expr, Sequence[int] | None], list[Any]]


@dataclass(frozen=True)
class Several:
    """What `check` returns for a transform that can give several columns.

    Args:
        type: The type of each column.
        suffixes: The end of each column's name, or None if the data decides them.

    Example:
        Several("float", ("sin", "cos"))
    """

    type: Type
    suffixes: tuple[str, ...] | None = None


@dataclass(frozen=True)
class Input:
    """A column that a transform reads."""

    reference: str  # as the user wrote it, for messages
    name: str  # the column's or feature's own name, for suffixes
    expr: Expr
    order: tuple[Any, ...] | None = None  # the categories, lowest first, if the source declares an order

    @property
    def type(self) -> Type:
        return self.expr.type


@dataclass(frozen=True)
class Inputs:
    """The columns behind each setting that holds references. A feature with several outputs gives them all."""

    settings: Mapping[str, tuple[Input, ...]] = field(default_factory=dict)
    # The set's label. None unless the transform `uses_label`, and None while types are checked at registration.
    label: Input | None = None
    # The row's time. None unless the transform `uses_time` and the set's source has one.
    time: Input | None = None

    def __getitem__(self, setting: str) -> tuple[Input, ...]:
        return self.settings.get(setting, ())

    @property
    def x(self) -> Expr:
        """The input of a one-column transform."""
        return self["input"][0].expr

    @property
    def xs(self) -> list[Expr]:
        """The inputs of a transform that reads several columns together."""
        return [column.expr for column in self["input"]]

    @property
    def weight(self) -> Expr | None:
        """How many rows each row counts for. None unless the transform `uses_weight` and the set has one."""
        return self["weight"][0].expr if self["weight"] else None


class Transform(BaseModel):
    """A way to compute a feature. Its fields are its settings, and so its YAML schema and its reference docs.

    A build asks `needs` what to learn from the train rows, gives the answers to `fit`, and gives the parameters from
    that to `apply`, which returns expressions. Every method is pure. The docstring and each field's `description` are
    shown to users. Most transforms derive from `ColumnTransform` or `RowTransform`.

    Example:
        class Centre(ColumnTransform):
            name = "centre"

            def check(self, inputs):
                self.require_numbers(inputs["input"])
                return "float"

            def needs(self, inputs):
                return {"mean": Stat("mean", inputs.x)}

            def fit(self, results):
                return {"mean": learned(results["mean"])}

            def apply(self, inputs, params):
                return inputs.x - params["mean"]
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    # What `transform:` says in a definition.
    name: ClassVar[str]
    # Raise it when the same settings and data would give other values. It is part of a feature's hash.
    revision: ClassVar[int] = 1
    # Whether a list of inputs runs the transform on each alone. If not, it gets them together.
    per_column: ClassVar[bool] = True
    # The settings that hold references to features and columns.
    reference_settings: ClassVar[tuple[str, ...]] = ("input",)
    # Whether it reads a source's lists of numbers. Any other transform would take their items for categories.
    reads_number_lists: ClassVar[bool] = False
    # For the report, what the names in a fit's parameters and tables mean. `N` stands for any number in a name.
    glossary: ClassVar[Mapping[str, str]] = {}
    # The parameters that are a list with a number for each input, or a list of such lists.
    by_input: ClassVar[tuple[str, ...]] = ()

    @model_validator(mode="before")
    @classmethod
    def _without_numpy(cls, settings: Any) -> Any:
        return builtin(settings)

    @property
    def uses_label(self) -> bool:
        """Whether the fit learns from the set's label. If so, it must cross-fit by `DRAW`, or declare a `leak`."""
        return False

    @property
    def uses_time(self) -> bool:
        """Whether the transform reads the row's time, where there is one."""
        return False

    @property
    def uses_weight(self) -> bool:
        """Whether the fit has a weighted form. If so, and the set has a `weight`, `Inputs.weight` gives it."""
        return False

    @property
    def leak(self) -> str | None:
        """Why these settings need `allow_leak: true`, if they do."""
        return None

    @property
    def discrete(self) -> bool:
        """Whether the outputs are codes or flags, so that a value between two of them means nothing."""
        return False

    @property
    def input_text(self) -> str:
        """The input, as `describe` names it: `a`, `each of a and b` or, if they are read together, `a and b`."""
        inputs = self.references().get("input", ("the row",))
        return each_of(inputs) if self.per_column else joined(inputs)

    def describe(self) -> str:
        """One plain sentence that says what these settings compute. The default names the transform and its settings.

        Example:
            return f"How far {self.input_text} is above its train mean."
        """
        settings = self.model_dump(mode="json", by_alias=True, exclude={"input"}, exclude_none=True)
        given = joined(f"{setting} {literal(value)}" for setting, value in settings.items())
        return sentence(f"The transform {self.name} of {self.input_text}", given and f"with {given}")

    def references(self) -> dict[str, tuple[str, ...]]:
        """The references in each setting that holds some."""
        given = {setting: getattr(self, setting) for setting in self.reference_settings}
        texts = {setting: (value,) if isinstance(value, str) else value for setting, value in given.items()}
        return {setting: value for setting, value in texts.items() if value}

    def identity(self, references: Mapping[str, Any]) -> dict[str, Any]:
        """The JSON that is hashed: each setting that is not at its default, with `references` standing in for each."""
        implied = self.implied()
        dumped = self.model_dump(mode="json", by_alias=True, exclude_defaults=True)
        settings = {
            setting: canonical(value)
            for setting, value in dumped.items()
            if setting not in implied or value != implied[setting]
        }
        for setting, texts in self.references().items():
            settings[setting] = [references[text] for text in texts]
        if self.per_column and isinstance(getattr(self, "input", None), str):
            # A list of one names its column otherwise, so it is another version.
            (settings["input"],) = settings["input"]
        return settings

    def defined_in(self, folder: Path | None) -> Self:
        """This transform, told which folder its definition came from. Only one that reads a user's files need care."""
        return self

    def trusting(self, classes: tuple[str, ...] | None) -> Self:
        """This transform, told the store's `trusted` setting. Only one that imports classes by name need care."""
        return self

    def fingerprint(self) -> int | str:
        """What stands for the transform's code in a feature's hash. Once it changes, old versions cannot be rebuilt."""
        return self.revision

    def has_fingerprint(self, recorded: int | str) -> bool:
        """Whether the code is still what it was for a version that recorded this fingerprint."""
        return self.fingerprint() == recorded

    def implied(self) -> dict[str, Any]:
        """The defaults that depend on other settings. A setting that is given such a value is left out of the hash."""
        return {}

    def check(self, inputs: Inputs) -> Type | Several:
        """Refuse inputs of the wrong type, and say what the result is. It runs at registration, without data.

        The default suits a transform that learns nothing.
        """
        outputs = self.apply(inputs, {})
        if isinstance(outputs, Expr):
            return outputs.type
        return Several(outputs[0][1].type, tuple(suffix for suffix, _ in outputs))

    def pools_rows(self, inputs: Inputs) -> bool:
        """Whether a row's value is learned from a few other rows, such as its group's, and not from the column whole.

        Such a transform may not read a feature that learns from the label: the other rows' values of that feature
        were learned from this row's label.
        """
        return self.uses_label or any(isinstance(need, Grouped) for need in self.needs(inputs).values())

    def probe(self, inputs: Inputs, evaluate: Evaluate) -> None:
        """Refuse what only running on some train rows can show. The engine calls it at each build."""

    def needs(self, inputs: Inputs) -> Mapping[str, Need]:
        """What must be learned from the train rows."""
        return {}

    def fit(self, results: Results) -> Params:
        """Plain parameters from the answers to `needs`. Raise `DataError` if the rows cannot support a fit."""
        return {}

    def apply(self, inputs: Inputs, params: Params) -> Outputs:
        """The expressions that compute the feature."""
        raise NotImplementedError

    def invert(self, inputs: Inputs, outputs: Sequence[Expr], params: Params) -> Sequence[Expr] | None:
        """Each column of `input`, computed back from the columns that `apply` gave. None if that cannot be done."""
        return None

    def require(self, columns: Sequence[Input], types: Sequence[Type], *, needs: str, instead: str) -> None:
        """Refuse any of `columns` that has none of `types`, saying what it `needs` and what to use `instead`."""
        for given in columns:
            if given.type not in types:
                found = f"{given.reference} is of type {given.type}"
                raise UnsuitableError(f"{self.name} needs {needs}, but {found}. {instead}")

    def require_numbers(self, columns: Sequence[Input]) -> None:
        """Refuse any of `columns` that is not a number or a bool."""
        for given in columns:
            self.require([given], NUMERIC, needs="numbers", instead=_MAKES_NUMBERS.get(given.type, ""))

    def require_text(self, inputs: Inputs) -> Expr:
        """The input of a one-column transform. Refuses one that is not text."""
        instead = "Make text of it first with a formula, or set its type to string in the source's `types`."
        self.require(inputs["input"], ["string"], needs="text", instead=instead)
        return inputs.x

    def require_categories(self, columns: Sequence[Input]) -> None:
        """Refuse any of `columns` that holds several values in a cell."""
        types = (*NUMERIC, *TEMPORAL, "string")
        self.require(columns, types, needs="one value in each cell", instead="Use multi_hot.")

    def restrict(self, choice: str, **applies_to: Sequence[str]) -> None:
        """For a validator: refuse a setting that does not apply to the value of the setting named `choice`.

        Example:
            self.restrict("method", factor=["iqr", "std"])  # `factor` is only for these two methods
        """
        chosen = getattr(self, choice)
        for setting, choices in applies_to.items():
            if chosen not in choices and getattr(self, setting) != type(self).model_fields[setting].default:
                raise ValueError(
                    f"`{setting}` does not apply to `{choice}: {chosen}`. "
                    f"Remove it, or set `{choice}` to {' or '.join(choices)}."
                )


class ColumnTransform(Transform):
    """A transform of one column at a time."""

    input: References = Field(description="A column or a feature. Given a list, the transform runs on each.")


class RowTransform(Transform):
    """A transform of several columns together."""

    per_column = False

    input: References = Field(description="The columns or features, which are read together.")


class ReadsFiles(Transform):
    """A transform that runs a user's code or model, which is looked for in the `_folder` where it was defined."""

    _folder: Path | None = None

    def defined_in(self, folder: Path | None) -> Self:
        located = self.model_copy()
        located._folder = folder
        return located


_MAKES_NUMBERS: dict[Type, str] = {
    "string": "Encode it first with one_hot, ordinal or target_encode, or set its type in the source's `types`.",
    "date": "Take numbers from it first with date_parts.",
    "timestamp": "Take numbers from it first with date_parts.",
    "list": "Encode it first with multi_hot, or unpack a list of numbers.",
}


def builtin(value: Any) -> Any:
    """A setting with Python's own values in place of NumPy's and pandas's, such as a list for `np.linspace(0, 1)`."""
    if isinstance(value, dict):
        return {builtin(key): builtin(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [*map(builtin, value)] if isinstance(value, list) else (*map(builtin, value),)
    if not hasattr(value, "tolist"):
        return value
    match str(getattr(value, "dtype", "")):
        case "datetime64[ns]":  # which `tolist` would make integers
            value = value.astype("datetime64[us]")
        case "float32" | "float16":  # 0.1, as it was written, and not 0.10000000149
            value = value.astype(str).astype(float)
    return builtin(value.tolist())


def canonical(value: Any) -> Any:
    """A JSON value in which 2.0 is 2, and mappings are in the order of their keys."""
    match value:
        case float() if value.is_integer():
            return int(value)
        case list():
            return [canonical(item) for item in value]
        case dict():
            return {key: canonical(value[key]) for key in sorted(value)}
    return value
