"""Definitions proposed from a data file, as YAML that is written by hand for its comments and layout."""

import logging
import os
import re
import textwrap
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from featurestore.analysis.starter.measures import MeasuredFile, Measures, measure_file, nearly_equals
from featurestore.analysis.starter.treatments import (
    IDENTIFIER,
    Names,
    has_classes,
    is_reserved,
    objection,
    treatment_for,
)
from featurestore.definitions.loading import parse_yaml
from featurestore.definitions.reading import ReadOptions
from featurestore.definitions.validation import dump, validate
from featurestore.errors import DataError, counted, listed
from featurestore.expr import TEMPORAL
from featurestore.settings import Settings

# With fewer, a fifth of the rows is no test.
_ROWS_TO_SPLIT = 50
_SUSPICION = "nearly equals the label, so it may not be known when a prediction is needed"

log = logging.getLogger("featurestore")


def propose(
    data: Path, label: str | None, folder: Path, reading: Mapping[str, Any], settings: Settings
) -> tuple[str, str]:
    """The text of a definition file that is to be put in `folder`, and the name of its training set."""
    data = Path(os.path.normpath(Path.cwd() / data))
    options = validate(ReadOptions, {name: _setting(name, value) for name, value in reading.items()})
    found = measure_file(data, label, options, settings)
    proposal = _Proposal(data, found)
    for name in proposal.suspects:
        log.warning("Column %s %s.", flow(name), _SUSPICION)
    return "\n".join(proposal.lines(_path_from(folder, data), dump(options))) + "\n", proposal.names.training_set


def _setting(name: str, value: Any) -> Any:
    """A command line gives lists and maps as YAML text, and one marker as itself."""
    if name not in ("nulls", "types") or not isinstance(value, str):
        return value
    return parse_yaml(value.encode(), name)[0].value if value.startswith(("[", "{")) else [value]


def _path_from(folder: Path, data: Path) -> str:
    """Relative if the two are likely to move together."""
    folder = folder.resolve()
    together = data.is_relative_to(folder) or all(path.is_relative_to(Path.cwd()) for path in (data, folder))
    return Path(os.path.relpath(data, folder) if together else data).as_posix()


class _Proposal:
    def __init__(self, data: Path, found: MeasuredFile) -> None:
        self._file, self._found, label = data.name, found, found.label
        if label and is_reserved(label):
            raise DataError(f"a fetched table has a column '{label.name}' of its own. Give the label another name.")
        self.names = Names(data.name.partition(".")[0], [column.name for column in found.columns])
        others = [column for column in found.columns if column is not label]
        self._left_out = {column.name: reason for column in others if (reason := objection(column))}
        used = [column for column in others if column.name not in self._left_out]
        if not used:
            reasons = listed(f"{flow(name)} ({reason.rstrip('.')})" for name, reason in self._left_out.items())
            raise DataError(
                f"no column of {data.name} can be made a feature: {reasons or 'it holds only the label'}. "
                "Write the definitions by hand, starting from those of a plain `featurestore init`."
            )
        self._treatments = [treatment_for(column, label, self.names) for column in used]
        self.suspects = [column.name for column in used if label and nearly_equals(column, label)]

    def lines(self, path: str, options: Mapping[str, Any]) -> Iterator[str]:
        found = self._found
        size = f"{counted(found.rows + found.unlabelled, 'row')} and {counted(len(found.columns), 'column')}"
        yield from comment(f"Proposed from {self._file}, which has {size}.")
        yield from comment("Edit it freely. Each `featurestore register` gives what has changed a new version.")
        yield from ("", "sources:", f"  {flow(self.names.source)}:", f"    path: {flow(path)}")
        yield from (f"    {name}: {flow(value)}" for name, value in options.items())
        yield ""
        yield from self._features()
        yield from self._training_set()
        if self._left_out:
            yield from ("", "# Left out of the features:")
        for name, reason in self._left_out.items():
            yield from comment(f"- {flow(name)}: {reason}")

    def _features(self) -> Iterator[str]:
        yield "features:"
        for treatment in self._treatments:
            if treatment.features:
                note = f" Read as text: {treatment.column.note}" if treatment.column.note else ""
                yield from comment(f"{flow(treatment.column.name)}: {'; '.join(treatment.findings)}.{note}", "  ")
                yield from (f"  {flow(name)}: {flow(settings)}" for name, settings in treatment.features.items())
                yield ""

    def _training_set(self) -> Iterator[str]:
        yield from ("training_sets:", f"  {flow(self.names.training_set)}:", f"    source: {flow(self.names.source)}")
        if label := self._found.label:
            yield from self._label(label)
            yield from self._split(label)
        else:
            yield "    # To predict a column, name it as `label` and take its features out of the list below."
        if identifiers := [name for name, reason in self._left_out.items() if reason == IDENTIFIER]:
            for column in self._found.columns:
                if column.note and column.name in identifiers:
                    yield from comment(column.note, "    ")
            yield f"    keep: {flow(identifiers)}  # passed through, and not part of X"
        yield "    features:"
        yield from self._outputs()

    def _label(self, label: Measures) -> Iterator[str]:
        if label.note:
            yield from comment(label.note, "    ")
        yield f"    label: {flow(label.name)}"
        if unlabelled := self._found.unlabelled:
            quoted = '"' + label.name.replace('"', '""') + '"'
            yield f"    where: {flow(f'{quoted} IS NOT NULL')}  # leaves out {counted(unlabelled, 'row')} with no label"

    def _split(self, label: Measures) -> Iterator[str]:
        if self._found.rows < _ROWS_TO_SPLIT:
            yield "    split: none  # too few rows to hold any out"
            return
        columns = (treatment.column for treatment in self._treatments)
        if time := next((column for column in columns if column.type in TEMPORAL and not column.gaps), None):
            setting = f"`time: {flow(time.name)}`"
            yield from comment(f"To predict the future, give the source {setting} and use `{{method: time}}`.", "    ")
        stratify = ", stratify: true" if has_classes(label) else ""
        yield f"    split: {{method: random, test: 0.2{stratify}}}"

    def _outputs(self) -> Iterator[str]:
        """A suspect's features are commented out, unless that would leave none."""
        withhold = len(self.suspects) < len(self._treatments)
        for treatment in self._treatments:
            if suspect := treatment.column.name in self.suspects:
                yield from comment(f"Check {flow(treatment.column.name)}: it {_SUSPICION}.", "      ")
            yield from (f"      {'# ' * (suspect and withhold)}- {flow(name)}" for name in treatment.outputs)


WIDTH = 116


def flow(value: Any) -> str:
    """A value on one line."""
    match value:
        case Mapping():
            return "{" + ", ".join(f"{flow(key)}: {flow(item)}" for key, item in value.items()) + "}"
        case list():
            return f"[{', '.join(map(flow, value))}]"
        case str():
            return _text(value)
    return str(value).lower()


def comment(text: str, indent: str = "") -> list[str]:
    """The lines of a comment."""
    return textwrap.wrap(
        _visible(text), WIDTH, initial_indent=f"{indent}# ", subsequent_indent=f"{indent}#   ", break_on_hyphens=False
    )


def _text(text: str) -> str:
    if re.fullmatch(r"(\.\./|/)*[^\W\d_][\w./-]*", text) and text.lower() not in ("true", "false", "null"):
        return text
    if text.isprintable():
        return "'" + text.replace("'", "''") + "'"
    return '"' + _visible(text.replace("\\", "\\\\").replace('"', '\\"')) + '"'


def _visible(text: str) -> str:
    """Python's escapes are also YAML's."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
