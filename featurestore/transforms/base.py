"""What every transform is: settings, what to learn, how to learn it, and how to apply it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, ConfigDict, Field

from featurestore.errors import UnsuitableError
from featurestore.expr.nodes import Expr
from featurestore.expr.types import Type
from featurestore.transforms.needs import Need

References = str | Annotated[tuple[str, ...], Field(min_length=1)]
# JSON values, and ParamTables for what grows with the data.
Params = dict[str, Any]
Results = Mapping[str, Any]
# One column, or several as (suffix, expression). The planner names them, and numbers suffixes that clash.
Outputs = Expr | Sequence[tuple[str, Expr]]


@dataclass(frozen=True)
class Several:
    """The result of a transform that can give several columns. `suffixes` is None if the data decides them."""

    type: Type
    suffixes: tuple[str, ...] | None = None


@dataclass(frozen=True)
class Input:
    """A column that a transform reads."""

    reference: str  # as the user wrote it, for messages
    name: str  # the column's or feature's own name, for suffixes
    expr: Expr

    @property
    def type(self) -> Type:
        return self.expr.type


@dataclass(frozen=True)
class Inputs:
    """The columns behind each setting that holds references. A feature with several outputs gives them all."""

    settings: Mapping[str, tuple[Input, ...]] = field(default_factory=dict)
    # The set's label. None unless the transform `uses_label`, and None while types are checked at registration.
    label: Input | None = None

    def __getitem__(self, setting: str) -> tuple[Input, ...]:
        return self.settings.get(setting, ())

    @property
    def x(self) -> Expr:
        """The input of a one-column transform."""
        return self["input"][0].expr


class Transform(BaseModel):
    """A frozen model of a transform's settings, which is also its YAML schema and its reference docs.

    The docstring and each field's `description` are shown to users. Every method is pure.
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

    @property
    def uses_label(self) -> bool:
        """Whether the fit learns from the set's label."""
        return False

    @property
    def leak(self) -> str | None:
        """Why these settings need `allow_leak: true`, if they do."""
        return None

    def references(self) -> dict[str, tuple[str, ...]]:
        """The references in each setting that holds some."""
        given = {setting: getattr(self, setting) for setting in self.reference_settings}
        return {setting: (value,) if isinstance(value, str) else value for setting, value in given.items() if value}

    def identity(self, references: Mapping[str, Any]) -> dict[str, Any]:
        """The JSON that is hashed: each setting that is not at its default, with `references` standing in for each."""
        settings = self.model_dump(mode="json", by_alias=True, exclude_defaults=True)
        for setting, texts in self.references().items():
            settings[setting] = [references[text] for text in texts]
        return settings

    def check(self, inputs: Inputs) -> Type | Several:
        """Refuse inputs of the wrong type, and say what the result is. It runs at registration, without data.

        The default suits a transform that learns nothing.
        """
        outputs = self.apply(inputs, {})
        if isinstance(outputs, Expr):
            return outputs.type
        return Several(outputs[0][1].type, tuple(suffix for suffix, _ in outputs))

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
