"""A feature's settings."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field

from featurestore.definitions.selectors import Choices, Selector
from featurestore.definitions.source import Checks
from featurestore.definitions.validation import SettingError, StrictModel, dump, take, validate
from featurestore.errors import DefinitionError
from featurestore.transforms.base import Transform
from featurestore.transforms.catalogue import find_transform


class Guards(StrictModel):
    """The settings that any feature can have beside its transform's."""

    allow_leak: bool = Field(
        False, description="Accept that the feature leaks the label or the future. Audits show it."
    )
    checks: Annotated[Checks | None, AfterValidator(lambda checks: checks if checks and dump(checks) else None)] = (
        Field(None, description="Checks on each of the feature's columns, over the set's rows.")
    )
    short_names: bool = Field(
        False,
        description="If the input is a feature of several columns, leave its name out of this one's: `z_age`, and not "
        "`z_filled_age`.",
    )


_BESIDE_A_TRANSFORM = (*Guards.model_fields, "description", "owner", "tags")


class _Input(StrictModel):
    input: Choices


@dataclass(frozen=True)
class FeatureSettings:
    transform: Transform
    guards: Guards
    # The `input` as it was written, if it holds a selector that is a mapping. The transform knows only references.
    selecting: _Input | None = None

    @property
    def choices(self) -> tuple[str | Selector, ...]:
        """The references and selectors in `input`."""
        return self.selecting.input if self.selecting else self.transform.references().get("input", ())

    @classmethod
    def parse(
        cls, settings: Mapping[str, Any], folder: Path | None = None, trusted: tuple[str, ...] | None = None
    ) -> Self:
        """`folder` is where the feature was defined, and so where the module of its function may lie."""
        own = dict(settings)
        guards = validate(Guards, take(own, Guards))
        given = own.pop("transform", None)
        if isinstance(given, Transform):
            own, given = dump(given) | own, given.name
        if not isinstance(given, str):
            raise SettingError("`transform` is required, and is a name such as standardize or formula.", ("transform",))
        try:
            transform = find_transform(given)
        except DefinitionError as error:
            raise SettingError(str(error), ("transform",)) from None
        selecting = validate(_Input, {"input": own["input"]}) if _holds_mapping(own.get("input")) else None
        own |= {"input": [*map(str, selecting.input)]} if selecting else {}
        parsed = validate(transform, own, also=_BESIDE_A_TRANSFORM)
        return cls(parsed.defined_in(folder).trusting(trusted), guards, selecting)

    def dump(self) -> dict[str, Any]:
        written = dump(self.selecting) if self.selecting else {}
        return {"transform": self.transform.name, **dump(self.transform), **written, **dump(self.guards)}


def _holds_mapping(given: Any) -> bool:
    return any(isinstance(each, Mapping) for each in (given if isinstance(given, list | tuple) else [given]))
