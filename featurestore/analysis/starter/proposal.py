"""Definitions proposed from data, as YAML that is written by hand for its comments and layout."""

import logging
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from featurestore.analysis.starter.measures import (
    FEW_CATEGORIES,
    MeasuredFile,
    Measures,
    as_parquet,
    measure_file,
    nearly_equals,
)
from featurestore.analysis.starter.relations import Table, relate
from featurestore.analysis.starter.treatments import IDENTIFIER, Names, Section, Treatments, is_reserved, objection
from featurestore.analysis.yaml_text import comment, entry, flow
from featurestore.definitions.loading import parse_yaml
from featurestore.definitions.reading import ReadOptions
from featurestore.definitions.validation import dump, validate
from featurestore.errors import DataError, counted, listed
from featurestore.expr import TEMPORAL
from featurestore.names import fold
from featurestore.settings import Settings

# With fewer, a fifth of the rows is no test.
_ROWS_TO_SPLIT = 50
_SUSPICION = "nearly equals the label, so it may not be known when a prediction is needed."

log = logging.getLogger("featurestore")


class Proposal(NamedTuple):
    """The text of a definition file, its set's name, and by file name the Parquet copy of each frame that it reads."""

    text: str
    training_set: str
    frames: dict[str, bytes]


def propose(
    tables: Sequence[tuple[str, Any]],
    label: str | None,
    folder: Path,
    reading: Mapping[str, Any],
    settings: Settings,
    *,
    for_trees: bool,
) -> Proposal:
    """Definitions that are to be put in `folder`. The first of the named files and frames holds the set's rows."""
    options = validate(ReadOptions, {name: _setting(name, value) for name, value in reading.items()})
    # Settings that name columns are about the first table.
    shared = validate(ReadOptions, {name: each for name, each in dump(options).items() if not isinstance(each, dict)})
    found: list[MeasuredFile] = []
    places: list[str | bytes] = []
    for _, data in tables:
        with TemporaryDirectory(prefix="featurestore-") as scratch:
            if isinstance(data, str | os.PathLike):
                path = Path(os.path.normpath(Path.cwd() / data))
                places.append(_path_from(folder, path))
            else:
                (path := Path(scratch, "frame.parquet")).write_bytes(content := as_parquet(data))
                places.append(content)
            found.append(measure_file(path, *((None, shared) if found else (label, options)), settings))
    names = Names(column.name for each in found for column in each.columns)
    main, *others = every = [Table(names.source(name), each) for (name, _), each in zip(tables, found, strict=True)]
    relate(main, others)
    sources, frames = {}, {}
    for table, place in zip(every, places, strict=True):
        if isinstance(place, bytes):
            frames[f"{table.source}.parquet"], place = place, f"{table.source}.parquet"
        sources[table.source] = {"path": place, **dump(options if table is main else shared), **_roles(table)}
    writer = _Writer(main, others, names, for_trees=for_trees)
    return Proposal("\n".join(writer.lines(sources)) + "\n", writer.training_set, frames)


def _setting(name: str, value: Any) -> Any:
    """A command line gives lists and maps as YAML text, and one marker as itself."""
    if name not in ("nulls", "types", "columns") or not isinstance(value, str):
        return value
    return parse_yaml(value.encode(), name)[0].value if value.startswith(("[", "{")) else [value]


def _path_from(folder: Path, data: Path) -> str:
    """Relative if the two are likely to move together."""
    folder = folder.resolve()
    together = data.is_relative_to(folder) or all(path.is_relative_to(Path.cwd()) for path in (data, folder))
    return Path(os.path.relpath(data, folder) if together else data).as_posix()


def _roles(table: Table) -> dict[str, str]:
    """A source's key and time. Events with only a date are taken to be known at its end, which cannot leak."""
    roles = {role: column.name for role, column in (("key", table.key), ("time", table.time)) if column}
    return roles | ({"known": "end"} if table.join and table.time and table.time.type == "date" else {})


class _Writer:
    """Decides which columns are used, and lays the definitions out."""

    def __init__(self, main: Table, others: Sequence[Table], names: Names, *, for_trees: bool) -> None:
        self._main, self._others, self._label = main, others, (label := main.found.label)
        if label and is_reserved(label):
            raise DataError(f"a fetched table has a column '{label.name}' of its own. Give the label another name.")
        self.training_set = names.feature(main.source, "set")
        # By reason, the columns that give no features.
        self._left_out: dict[str, list[str]] = defaultdict(list)
        self._sections: list[Section] = []
        for table in [main, *(each for each in others if each.join)]:
            self._sections += Treatments(table, self._usable(table), label, names, for_trees=for_trees).sections
        if not self._sections:
            reasons = listed(f"{name} ({why.rstrip('.')})" for why, each in self._left_out.items() for name in each)
            raise DataError(
                f"no column of {main.found.file} can be made a feature: {reasons or 'it holds only the label'}. "
                "Write the definitions by hand, starting from those of a plain `featurestore init`."
            )

    def _usable(self, table: Table) -> list[Measures]:
        label, is_main = self._label, table is self._main
        columns = [column for column in table.columns if column is not label and column is not table.key]
        reasons = {column.name: reason for column in columns if (reason := objection(column))}
        usable = [column for column in columns if column.name not in reasons]
        if label and is_main:
            suspects = [column.name for column in usable if nearly_equals(column, label)]
            for name in suspects:
                log.warning("Column %s %s", flow(name), _SUSPICION)
            reasons |= dict.fromkeys(suspects, _SUSPICION) if len(suspects) < len(usable) or self._others else {}
        elif label:
            reasons |= {each.name: "named as the label is." for each in usable if fold(each.name) == fold(label.name)}
        for name, reason in reasons.items():
            self._left_out[reason].append(flow(name if is_main else f"{table.source}.{name}"))
        return [column for column in usable if column.name not in reasons]

    def lines(self, sources: Mapping[str, Mapping[str, Any]]) -> Iterator[str]:
        found = self._main.found
        size = f"{counted(found.rows + found.unlabelled, 'row')} and {counted(len(found.columns), 'column')}"
        yield from comment(f"Proposed from {sources[self._main.source]['path']}, which has {size}.")
        yield from comment("Edit it freely. Each `featurestore register` gives what has changed a new version.")
        yield from ("", "sources:")
        if any(table.join for table in self._others):
            yield from comment("Check the keys and times. A source with no `time` is joined as it is today.", "  ")
        for table in (self._main, *self._others):
            if table.unused:
                yield from comment(f"{sources[table.source]['path']} is left out: {table.unused}", "  ")
            else:
                yield from entry(table.source, sources[table.source], "  ")
        yield from ("", "features:")
        for section in self._sections:
            yield from comment(section.comment, "  ")
            for name, settings in section.features.items():
                yield from entry(name, settings, "  ")
        yield ""
        yield from self._training_set()
        if self._left_out:
            yield from ("", "# Left out of the features:")
        for reason, names in self._left_out.items():
            yield from comment(f"- {', '.join(names)}: {reason}")

    def _training_set(self) -> Iterator[str]:
        main = self._main
        yield from ("training_sets:", f"  {flow(self.training_set)}:", f"    source: {flow(main.source)}")
        if label := self._label:
            yield from self._labelled(label)
            yield from self._split(label)
        else:
            yield "    # To predict a column, name it as `label` and take it out of the features' inputs."
        others = (column for column in main.columns if column is not label)
        if kept := [column for column in others if column is main.key or objection(column) == IDENTIFIER]:
            for column in kept:
                yield from comment(column.note or "", "    ")
            yield f"    keep: {flow([column.name for column in kept])}  # passed through, and not part of X"
        yield from entry("features", [each for section in self._sections for each in section.outputs], "    ")

    def _labelled(self, label: Measures) -> Iterator[str]:
        yield from comment(label.note or "", "    ")
        yield f"    label: {flow(label.name)}"
        if unlabelled := self._main.found.unlabelled:
            quoted = '"' + label.name.replace('"', '""') + '"'
            yield f"    where: {flow(f'{quoted} IS NOT NULL')}  # leaves out {counted(unlabelled, 'row')} with no label"

    def _split(self, label: Measures) -> Iterator[str]:
        main = self._main
        if main.found.rows < _ROWS_TO_SPLIT:
            yield "    split: none  # too few rows to hold any out"
            return
        if main.time:
            yield "    split: {method: time, test: 0.2}"
            return
        times = (each for each in main.columns if each.type in TEMPORAL and not each.gaps and each is not label)
        if time := next(times, None):
            setting = f"`time: {flow(time.name)}`"
            yield from comment(f"To predict the future, give the source {setting} and use `{{method: time}}`.", "    ")
        if main.key and main.key.distinct < main.key.known and any(t.join and t.join.repeats for t in self._others):
            yield f"    split: {{method: random, test: 0.2, by: {flow(main.key.name)}}}  # a key's rows stay together"
            return
        has_few_values = label.type in ("string", "bool", "int") and label.distinct <= FEW_CATEGORIES
        yield f"    split: {{method: random, test: 0.2{', stratify: true' * has_few_values}}}"
