"""Definitions as a user writes them. Their keyword arguments are the keys of the YAML form."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import Field, model_validator

from featurestore.definitions.feature import FeatureSettings
from featurestore.definitions.source import Location, Names, SourceSettings
from featurestore.definitions.training_set import SetSettings
from featurestore.definitions.validation import SettingError, StrictModel, dump, take, validate
from featurestore.definitions.version import Head, Kind
from featurestore.errors import about
from featurestore.transforms.base import builtin

if TYPE_CHECKING:
    from featurestore.definitions.keywords import FeatureKeywords, SetKeywords, SourceKeywords
else:  # those only tell editors and type checkers which settings there are
    FeatureKeywords = SetKeywords = SourceKeywords = type("Keywords", (), {})


class About(StrictModel):
    """Words for people. Changing them makes no new version."""

    description: str = Field("", description="What it is.")
    owner: str = Field("", description="Whom to ask.")
    tags: Names = Field((), description="Labels to search by.")

    @model_validator(mode="before")
    @classmethod
    def _without_blanks(cls, given: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in given.items() if value is not None}


class Definition:
    """A name, with settings that have been checked as far as they can be without the store."""

    kind: Kind
    settings: dict[str, Any]

    def __init__(self, name: str, /, **settings: Any) -> None:
        self.name = name
        # What relative paths start from, and the file and line for messages.
        self.folder, self.place = Path.cwd(), ""
        self.file: Path | None = None
        with about(self.subject):
            if not isinstance(name, str) or not re.fullmatch(r"\w[\w-]{0,127}", name):
                raise SettingError("a name is text of up to 128 letters, digits, underscores and hyphens.")
            self.about = dump(validate(About, take(settings, About)))
            data = {name: settings.pop(name) for name in settings.keys() & {"data"}}
            self.settings = self._parse(builtin(settings) | data)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r}, {', '.join(f'{k}={v!r}' for k, v in self.settings.items())})"

    @property
    def subject(self) -> str:
        return f"{self.place}{self.kind} '{self.name}'"

    def _parse(self, settings: dict[str, Any]) -> dict[str, Any]:
        raise NotImplementedError


class Source(SourceKeywords, Definition):
    """A table of raw data: `Source("payments", path="payments.csv", time="paid_at")`, or `data=frame`."""

    kind = "source"

    def _parse(self, settings: dict[str, Any]) -> dict[str, Any]:
        place = take(settings, Location)
        parsed = validate(SourceSettings, settings, also=[*Location.model_fields, *About.model_fields])
        if parsed.keys_of and place:
            raise SettingError(f"a grid's rows come from `keys_of`. Remove `{next(iter(place))}`.")
        self.location = Location.model_construct() if parsed.keys_of else validate(Location, place)
        if (self.location.url is None) != (parsed.query is None):
            raise SettingError("`url` and `query` go together; give both or neither.")
        return dump(parsed)


class Feature(FeatureKeywords, Definition):
    """A transform of columns or of other features: `Feature("z", transform="standardize", input="payments.amount")`."""

    kind = "feature"

    def _parse(self, settings: dict[str, Any]) -> dict[str, Any]:
        return FeatureSettings.parse(settings).dump()


class TrainingSet(SetKeywords, Definition):
    """A table to train on: `TrainingSet("fraud", source="payments", label="is_fraud", features=["z"])`."""

    kind = "set"

    def _parse(self, settings: dict[str, Any]) -> dict[str, Any]:
        return dump(validate(SetSettings, settings, also=About.model_fields))


class Recorded(Definition):
    """A definition that a registry already holds, to be registered elsewhere or with other settings."""

    def __init__(self, head: Head) -> None:
        self.kind, self.name, self.settings, self.about = *head.version.key[:2], head.settings, head.about
        self.location = head.location
        self.file, self.folder, self.place = None, Path.cwd(), ""
