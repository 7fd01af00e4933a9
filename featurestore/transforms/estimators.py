"""Any scikit-learn transformer or predictor, as a feature."""

import inspect
import json
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar, Literal, Self

import numpy as np
import pyarrow as pa
from pydantic import Field, JsonValue, model_validator

from featurestore.errors import DataError, DefinitionError, UnsuitableError, counted, suggest
from featurestore.expr import NUMERIC, Expr, ParamTable, Type, Vector, call, const
from featurestore.expr.arrow import Floats
from featurestore.expr.estimators import Trusted, as_matrix, dump_estimator, find_class, given_to, outputs_of
from featurestore.transforms.base import Inputs, Outputs, Params, Results, RowTransform, Several, builtin
from featurestore.transforms.fitting import limit_width, quietly, sample
from featurestore.transforms.needs import Need, Sample
from featurestore.transforms.values import fold_among, number, numbered, suffix
from featurestore.transforms.wording import sentence

Method = Literal["transform", "predict", "predict_proba", "decision_function", "score_samples"]
# The rows on which a fitted estimator is tried, and those of them that are also tried alone.
_TRIED_ROWS, _ROWS_ALONE = 1_000, 5
# Parameters that would let a definition read files, or unpickle a cache, with the only value that each may have.
_FIXED = {"memory": None, "input": "content"}
_INPUT_NAME = re.compile(r"\{(\d+)\}")


class Sklearn(RowTransform):
    """Any scikit-learn transformer, or a predictor's predictions. It is stored with skops, and gives floats.

    It learns from up to 1,000,000 train rows, and fewer past 10 inputs. If it learns from the label, a train row's
    values come from a copy that was fitted on the other folds. Unless the estimator takes NaN, it learns from complete
    rows, and a row with a NULL gives NULL. A `random_state` that is not given is 0. The set's `weight`
    is given to an estimator whose own `fit` takes `sample_weight`.
    """

    name = "sklearn"
    glossary: ClassVar = {
        "without_fold": "The fold that this copy did not see, and whose train rows it serves. The first saw all.",
        "means": "The mean of each output on some train rows, by which `diff` and `verify` compare fits.",
        "signs": "-1 turns a fold's component to point the same way as that of the whole.",
        "skops": "The stored estimator.",
        "row_by_row": "Whether it is run on one row at a time, since its results depend on the batch.",
        "outputs": "The columns' suffixes, in which {0} is the first input's name.",
    }

    estimator: str = Field(
        pattern=r"^\w+(\.\w+)+$",
        description="The class's full name, such as `sklearn.decomposition.KernelPCA`, or in Python an instance. "
        "One that is not scikit-learn's must be in the store's `trusted` setting.",
    )
    params: dict[str, JsonValue] = Field(
        {}, description="Its arguments. An estimator among them is a mapping with `estimator` and `params`."
    )
    method: Method | None = Field(
        None,
        description="What gives the columns. By default, a classifier's `predict_proba` (one column for two classes), "
        "a regressor's `predict`, and otherwise `transform`. A classifier's `predict` numbers the classes from 0.",
    )
    supervised: bool | None = Field(
        None, description="Whether it is given the label. By default, it is if it, or an estimator in it, needs one."
    )
    folds: int = Field(5, ge=2, le=100, description="If it is given the label, how many folds train is cut into.")
    _trusted: Trusted = None

    @model_validator(mode="before")
    @classmethod
    def _from_instances(cls, settings: Any) -> Any:
        if not isinstance(settings, dict):
            return settings
        settings = settings | ({"params": _as_settings(settings["params"])} if "params" in settings else {})
        if not hasattr(settings.get("estimator"), "fit"):
            return settings
        written = _as_settings(settings["estimator"])
        return settings | written | {"params": written.get("params", {}) | settings.get("params", {})}

    def trusting(self, classes: Trusted) -> Self:
        copy = type(self)(**self.model_dump(exclude_defaults=True))  # with nothing cached
        copy._trusted = classes
        return copy

    def identity(self, references: Mapping[str, Any]) -> dict[str, Any]:
        """To scikit-learn 1 and 1.0 can differ, as a count and a share do, so here they are different versions."""
        return super().identity(references) | {"params": json.dumps(self.params, sort_keys=True)}

    def _new(self) -> Any:
        return _construct(self.estimator, self.params, self._trusted)

    @cached_property
    def _traits(self) -> "_Traits":
        try:
            return _Traits(self._new(), self.method)
        except (AttributeError, TypeError, ValueError) as error:
            raise DefinitionError(f"{self.estimator} cannot work with these `params`: {error!s:.200}") from None

    @property
    def uses_label(self) -> bool:
        return self._traits.needs_label if self.supervised is None else self.supervised

    @property
    def uses_weight(self) -> bool:
        return self._traits.takes_weight

    def pools_rows(self, inputs: Inputs) -> bool:
        return True  # It may learn from a row's nearest neighbours.

    def check(self, inputs: Inputs) -> Type | Several:
        traits, instead = self._traits, "Encode it first with date_parts, multi_hot or unpack."
        self.require(inputs["input"], (*NUMERIC, "string"), needs="numbers or text", instead=instead)
        if traits.reads_texts and [each.type for each in inputs["input"]] != ["string"]:
            raise UnsuitableError(f"{self.estimator} reads one column of text. Join several first with join_text.")
        if traits.needs_label and not self.uses_label:
            raise DefinitionError(f"{self.estimator} cannot be fitted without the label. Remove `supervised`.")
        if inputs.label:
            types: Sequence[Type] = NUMERIC if traits.is_regressor else (*NUMERIC, "string")
            instead = "Use a classifier for classes, or make a number of the label with a formula."
            self.require([inputs.label], types, needs=f"a label that suits {self.estimator}", instead=instead)
        # Whether a classifier gives one column or several is for its label to say.
        return "float" if traits.gives_one or (traits.is_classifier and not inputs.label) else Several("float")

    def _arguments(self, inputs: Inputs) -> list[Expr]:
        return [each.expr if each.type == "string" else number(each.expr) for each in inputs["input"]]

    def needs(self, inputs: Inputs) -> Mapping[str, Need]:
        xs = self._arguments(inputs)
        columns = {f"x{position}": x for position, x in enumerate(xs)}
        if self._traits.takes_null:  # A sample has no NULLs, so each is sent as a stand-in and a flag.
            columns = {name: call("coalesce", x, "" if x.type == "string" else 0.0) for name, x in columns.items()}
            columns |= {f"null x{position}": call("is_null", x) for position, x in enumerate(xs)}
        if inputs.label:
            columns |= {"label": inputs.label.expr, "fold": fold_among(self.folds)}
        if inputs.weight:
            columns["weight"] = number(inputs.weight)
        return {"rows": Sample(columns, sample(*xs, *xs).most)}

    def fit(self, results: Results) -> Params:
        rows: pa.Table = results["rows"]
        if not rows.num_rows:
            raise DataError(f"train has no row without a NULL for {self.estimator} to learn from. Impute the inputs.")
        matrix = as_matrix([rows[name] for name in rows.column_names if name.startswith("x")])
        for position in range(matrix.shape[1]) if self._traits.takes_null else ():
            matrix[rows[f"null x{position}"].to_numpy(), position] = np.nan
        params: Params = {}
        if self.uses_label and self._traits.is_classifier:
            params["classes"] = np.unique(rows["label"].to_numpy()).tolist()
            limit_width(params["classes"], "classes of the label", "Use a regressor.")
        chosen = [np.ones(len(matrix), bool)]
        chosen += [rows["fold"].to_numpy() != fold for fold in range(self.folds)] if self.uses_label else []
        with quietly():
            fitted = [self._fit(matrix[each], rows.filter(each)) for each in chosen]
            return self._parameters(fitted, matrix[:_TRIED_ROWS], params) | {"rows": rows.num_rows}

    def _fit(self, matrix: np.ndarray, rows: pa.Table) -> Any:
        estimator, label = self._new(), rows["label"].to_numpy().copy() if self.uses_label else None
        weighted = {"sample_weight": rows["weight"].to_numpy().copy()} if "weight" in rows.column_names else {}
        try:
            estimator.fit(given_to(matrix, self._options({})), label, **weighted)
        except Exception as error:
            found = counted(len(matrix), "row")
            raise DataError(f"fitting {self.estimator} on {found} raised {error!r:.500}.") from error
        return estimator

    def _parameters(self, fitted: list[Any], tried: np.ndarray, params: Params) -> Params:
        """The parameters of the estimator that saw all of train, and of each that was kept from a fold."""
        options = self._options(params)
        if not (first := outputs_of(fitted[0], tried[:1], options)[0].tolist()):
            raise DataError(f"{self.estimator} gives no columns on these train rows. Check the inputs and `params`.")
        limit_width(first, "outputs", "Ask the estimator for fewer.")
        outputs = [outputs_of(estimator, tried, options) for estimator in fitted]
        names = [
            self._names(each, tried.shape[1], found.shape[1], params)
            for each, found in zip(fitted, outputs, strict=True)
        ]
        if any(each != names[0] for each in names):
            raise DataError(
                f"{self.estimator} gives other columns on each fold, so train rows would not be comparable. To choose "
                "columns by the label, use the set's `select`. If a class is rare, merge it with another."
            )
        table = {
            "without_fold": [None, *range(len(fitted) - 1)],
            "means": [np.nanmean(each, axis=0).tolist() for each in outputs],
            "signs": [self._signs(each, outputs[0]) for each in outputs],
            "skops": pa.array([dump_estimator(each, self._trusted) for each in fitted], pa.large_binary()),
        }
        row_by_row = self._depends_on_batch(fitted[0], tried, outputs[0], options)
        return params | {"outputs": names[0], "row_by_row": row_by_row, "estimators": ParamTable.of(pa.table(table))}

    def _signs(self, outputs: Floats, of_whole: Floats) -> list[float]:
        """A component's sign is arbitrary, so a fold's is turned to point as the whole's does."""
        agreement = np.nansum((outputs - np.nanmean(outputs, axis=0)) * of_whole, axis=0)
        is_turned = (agreement < 0) & self._traits.gives_components & (outputs is not of_whole)
        return list(np.where(is_turned, -1.0, 1.0).tolist())

    def _depends_on_batch(self, estimator: Any, tried: np.ndarray, outputs: Floats, options: dict[str, Any]) -> bool:
        """Whether a row's values depend on the rows beside it, as when a solver stops for a whole batch at once."""
        few = tried[:_ROWS_ALONE]
        alone, again = (np.vstack([outputs_of(estimator, row[None], options) for row in few]) for _ in range(2))
        if not np.allclose(alone, again, rtol=1e-9, atol=1e-12, equal_nan=True):
            raise DataError(f"{self.estimator} gives one row other values each time. Turn off its sampling.")
        return not np.allclose(alone, outputs[: len(few)], rtol=1e-10, atol=1e-10, equal_nan=True)

    def _names(self, estimator: Any, inputs: int, width: int, params: Params) -> list[str] | None:
        """Each column's suffix, in which `{0}` stands for the first input's name. None for a single prediction."""
        if self._traits.gives_one or (self._traits.is_classifier and width == 1 and self._traits.method != "transform"):
            return None
        if self._traits.method != "transform":
            return [*map(suffix, params["classes"])] if len(params.get("classes", ())) == width else [*numbered(width)]
        try:
            names = [*map(str, estimator.get_feature_names_out([f"{{{position}}}" for position in range(inputs)]))]
        except (AttributeError, ValueError):
            return [*numbered(width)]
        is_counted = names == [f"{names[0].removesuffix('0')}{position}" for position in range(width)]
        return [*numbered(width)] if is_counted or len(names) != width else names

    def _options(self, params: Params) -> dict[str, Any]:
        traits = self._traits
        return {
            "name": self.estimator.rpartition(".")[2],
            "method": traits.method,
            "texts": traits.reads_texts,
            "takes_null": traits.takes_null,
            **{name: params[name] for name in ("classes", "row_by_row") if name in params},
        }

    def apply(self, inputs: Inputs, params: Params) -> Outputs:
        names, pick = params["outputs"], fold_among(self.folds) + 1 if self.uses_label else const(0)
        arguments, width = (*self._arguments(inputs), pick), len(names) if names else 1
        options, table = self._options(params), params["estimators"]
        elements = Vector("float", arguments, "sklearn", width, options, table, trusted=self._trusted).elements()
        if names is None:
            return elements[0]
        spelled = (_INPUT_NAME.sub(lambda found: inputs["input"][int(found[1])].name, name) for name in names)
        return list(zip(spelled, elements, strict=True))

    def describe(self) -> str:
        """It imports nothing, so it cannot say what an estimator does by default."""
        arguments = ", ".join(f"{name}={json.dumps(value)}" for name, value in self.params.items())
        result, folds = f"result of {self.method}" if self.method else "output", f"{self.folds} folds"
        training = {True: f"with the label, across {folds}", False: "without the label"}
        return sentence(
            f"The {result} of {self.estimator}({arguments}) for {self.input_text}",
            "fitted on the train rows",
            f"across {folds} if it needs the label" if self.supervised is None else training[self.supervised],
        )


class _Traits:
    """What an estimator takes and gives, as its tags and methods show before it is fitted."""

    def __init__(self, estimator: Any, method: Method | None) -> None:
        name, parts = type(estimator).__name__, list(_parts(estimator))
        if not hasattr(estimator, "fit") or not hasattr(estimator, "__sklearn_tags__"):
            raise DefinitionError(f"{name} is not an estimator. It must derive from sklearn.base.BaseEstimator.")
        tags = estimator.__sklearn_tags__()
        self.is_classifier, self.is_regressor = (tags.estimator_type == kind for kind in ("classifier", "regressor"))
        # An imputer's inner regressor learns from other columns, and not from the label.
        is_imputer = type(estimator).__module__.startswith("sklearn.impute")
        self.needs_label = not is_imputer and any(map(_needs_label, parts))
        self.takes_weight = "sample_weight" in inspect.signature(estimator.fit).parameters
        takes = _first_step(estimator).__sklearn_tags__().input_tags
        self.reads_texts = bool(takes.string and not takes.two_d_array)
        # A ColumnTransformer does not say whether its parts take NaN.
        inner = list(_parts(_first_step(estimator))) if hasattr(_first_step(estimator), "transformers") else []
        allows_nan = takes.allow_nan or any(each.__sklearn_tags__().input_tags.allow_nan for each in inner)
        self.takes_null = bool(allows_nan or self.reads_texts)
        first = ("predict_proba", "decision_function") if self.is_classifier else ("predict",) * self.is_regressor
        usual = (*first, "transform", "predict_proba", "decision_function", "score_samples", "predict")
        offered = [each for each in dict.fromkeys(usual) if hasattr(estimator, each)]
        if not offered:
            raise DefinitionError(f"{name} has no `transform` or `predict`, so it cannot be applied to new rows.")
        if method and method not in offered:
            raise DefinitionError(f"{name} has no method `{method}`.{suggest(method, offered)}")
        self.method = method or offered[0]
        self.gives_one = self.method in ("predict", "score_samples") or (
            self.method == "decision_function" and not self.is_classifier
        )
        self.gives_components = self.method == "transform" and any(
            type(each).__module__.startswith(_WITH_COMPONENTS) for each in parts
        )


_WITH_COMPONENTS = tuple(f"sklearn.{name}" for name in ("discriminant", "cross_decomposition", "neighbors._nca"))


def _parts(estimator: Any) -> Iterator[Any]:
    """An estimator, and each that is inside it."""
    inside = estimator.get_params(deep=True).values() if hasattr(estimator, "get_params") else ()
    return (each for each in (estimator, *inside) if hasattr(each, "__sklearn_tags__"))


def _needs_label(estimator: Any) -> bool:
    """Some estimators, such as `PLSRegression` and `SelectKBest`, need one though their tags do not say so."""
    label = inspect.signature(estimator.fit).parameters.get("y") if hasattr(estimator, "fit") else None
    has_no_default = label is not None and label.default is label.empty
    return bool(estimator.__sklearn_tags__().target_tags.required or has_no_default or hasattr(estimator, "score_func"))


def _first_step(estimator: Any) -> Any:
    steps = [step for _, step in getattr(estimator, "steps", ()) if hasattr(step, "__sklearn_tags__")]
    return _first_step(steps[0]) if steps else estimator


def _construct(name: str, params: Mapping[str, Any], trusted: Trusted) -> Any:
    """A new object of a class that may be imported: an estimator or, inside one, a kernel or a splitter."""
    kind = find_class(name, trusted)
    if not hasattr(kind, "get_params") and not hasattr(kind, "get_n_splits"):
        raise DefinitionError(f"{name} is not an estimator. Name one such as sklearn.decomposition.KernelPCA.")
    defaults = {key: each.default for key, each in inspect.signature(kind).parameters.items()}
    arguments = {}
    for key, value in params.items():
        if key not in defaults and "kwargs" not in defaults:
            raise DefinitionError(f"{name} has no parameter '{key}'.{suggest(key, defaults)}")
        built = _argument(key, value, trusted)
        arguments[key] = tuple(built) if isinstance(built, list) and isinstance(defaults.get(key), tuple) else built
    if (
        "random_state" in defaults
        and params.get("random_state") is None
        and (hasattr(kind, "fit") or params.get("shuffle"))
    ):
        arguments["random_state"] = 0
    try:
        return kind(**arguments)
    except (TypeError, ValueError) as error:
        raise DefinitionError(f"{name} does not take these `params`: {error}") from None


def _argument(key: str, value: Any, trusted: Trusted) -> Any:
    """A parameter's value, with its estimators constructed. A named one, such as a pipeline's step, is a tuple."""
    if value != _FIXED.get(key.rpartition("__")[2], value):
        raise DefinitionError(f"the parameter `{key}` would let the estimator read files. Remove it.")
    match value:
        case {"estimator": str(name), "params": dict(params)} if len(value) == 2:
            return _construct(name, params, trusted)
        case {"estimator": str(name)} if len(value) == 1:
            return _construct(name, {}, trusted)
        case dict():
            return {name: _argument(name, item, trusted) for name, item in value.items()}
        case [str(), dict() | "passthrough" | "drop", *_] if key == "":
            return tuple(_argument("", item, trusted) for item in value)
        case list():
            return [_argument("", item, trusted) for item in value]
    return value


def _as_settings(value: Any) -> Any:
    """A Python value as `params` holds it, with each estimator as its name and the arguments that were changed."""
    if isinstance(value, dict):
        return {name: _as_settings(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [*map(_as_settings, value)]
    if isinstance(value, type) and hasattr(value, "get_params"):
        return {"estimator": f"{_public_module(value)}.{value.__name__}"}
    if not hasattr(value, "get_params"):
        return builtin(value)
    defaults = {name: repr(each.default) for name, each in inspect.signature(type(value)).parameters.items()}
    changed = {name: item for name, item in value.get_params(deep=False).items() if repr(item) != defaults.get(name)}
    return {**_as_settings(type(value)), **({"params": _as_settings(changed)} if changed else {})}


def _public_module(kind: type) -> str:
    """The package above a class's private module, if that offers the class, or else the module itself."""
    public = kind.__module__.partition("._")[0]
    return public if getattr(sys.modules.get(public), kind.__name__, None) is kind else kind.__module__
