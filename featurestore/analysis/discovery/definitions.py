"""A candidate: an ordinary definition, with a name that is free."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from featurestore.definitions.feature import FeatureSettings
from featurestore.definitions.objects import Feature
from featurestore.definitions.source import SourceSettings
from featurestore.definitions.version import Head
from featurestore.names import fold
from featurestore.transforms.history import HistoryTransform

FOUND = "Found by discover"
_LEARNERS = ("target_encode", "count_encode", "group")
_LONGEST_NAME = 100
_OF_ROWS = ("count", "time_since_last")


@dataclass(frozen=True, eq=False)
class Candidate:
    """A feature or, with no `settings`, a raw column that `name` spells as `source.column`."""

    name: str
    settings: Mapping[str, Any] = field(default_factory=dict)
    # The candidates that its settings name.
    reads: tuple["Candidate", ...] = ()
    # For an aggregate, the events that it sums up.
    series: "Series | None" = None
    # For history, the source that it reads.
    source: SourceSettings | None = None

    def describe(self) -> str:
        """A sentence that says what it is."""
        if not self.settings:
            return f"The column {self.name}."
        transform = FeatureSettings.parse(dict(self.settings)).transform
        if self.source and isinstance(transform, HistoryTransform):
            return transform.describe(self.source.key, bool(self.source.time))
        return transform.describe()

    @property
    def stem(self) -> str:
        """What stands for it in another's name, and in a `by`, `where` or `per` on its own source."""
        return self.name if self.settings else self.name.partition(".")[2]

    @property
    def sql(self) -> str:
        """How a formula spells it."""
        return ".".join(map(identifier, self.name.split(".", 1)))

    @property
    def learns(self) -> bool:
        return self.settings.get("transform") in _LEARNERS or any(each.learns for each in self.reads)


@dataclass(frozen=True, eq=False)
class Series:
    """The events of one source that belong to a row, and one value of each."""

    stem: str
    source: SourceSettings
    # What names call the value, such as `amount`.
    value: str
    # All of an aggregate's settings but its statistic and window.
    settings: Mapping[str, Any]
    reads: tuple[Candidate, ...]
    # The windows to try first. A source with no `time` has only None.
    windows: Sequence[str | None]
    is_number: bool


class Namer:
    """Makes candidates. Equal settings give the same one, and none takes a name that means something else."""

    def __init__(self, features: Iterable[Head], reserved: Iterable[str]) -> None:
        self._registered = {fold(head.version.key.name): head for head in features}
        self._taken = set(map(fold, reserved))
        self._made: dict[str, Candidate] = {}

    def column(self, source: str, column: str) -> Candidate:
        name = f"{source}.{column}"
        return self._made.setdefault(name, Candidate(name))

    def feature(
        self,
        stem: str,
        reads: Sequence[Candidate],
        source: SourceSettings | None = None,
        series: Series | None = None,
        /,
        **settings: Any,
    ) -> Candidate:
        settings = {setting: value for setting, value in settings.items() if value is not None}
        if (key := repr(sorted(settings.items()))) not in self._made:
            self._made[key] = Candidate(self._free_name(stem, settings), settings, tuple(reads), series, source)
        return self._made[key]

    def formula(self, stem: str, expr: str, *reads: Candidate) -> Candidate:
        return self.feature(stem, reads, transform="formula", expr=expr)

    def aggregate(self, series: Series, agg: str, window: str | None = None, half_life: str | None = None) -> Candidate:
        value = "" if agg in _OF_ROWS else series.value
        stem = "_".join(filter(None, [series.stem, value, agg, window, half_life and f"fading_{half_life}"]))
        settings = {"transform": "aggregate", **series.settings, "agg": agg, "window": window, "half_life": half_life}
        return self.feature(stem, series.reads, series.source, series, **settings)

    def _free_name(self, stem: str, settings: dict[str, Any]) -> str:
        name = stem = re.sub(r"[\W_]+", "_", stem.lower())[:_LONGEST_NAME].strip("_") or "found"
        number = 1
        while fold(name) in self._taken or not self._may_define(name, settings):
            name = f"{stem}_{(number := number + 1)}"
        self._taken.add(fold(name))
        return name

    def _may_define(self, name: str, settings: dict[str, Any]) -> bool:
        """A registered name is free only for the very feature that an earlier search gave it to."""
        if not (head := self._registered.get(fold(name))):
            return True
        return FOUND in head.about.get("description", "") and head.settings == Feature(name, **settings).settings


def with_inputs(candidates: Iterable[Candidate]) -> list[Candidate]:
    """The features among `candidates` and all that they read, each after its inputs."""
    found = (each for candidate in candidates for each in (*with_inputs(candidate.reads), candidate))
    return [each for each in dict.fromkeys(found) if each.settings]


def identifier(name: str) -> str:
    """A name as a formula spells it. A single word is quoted too if SQL has a use for it."""
    from sqlglot.tokens import Tokenizer

    is_plain = name.isascii() and name.isidentifier() and name.upper() not in Tokenizer.KEYWORDS
    return name if is_plain else '"' + name.replace('"', '""') + '"'


def literal(value: bool | int | str) -> str:
    return "'" + value.replace("'", "''") + "'" if isinstance(value, str) else str(value).lower()
