"""Reads new rows as the training rows were read."""

import shutil
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa

from featurestore.definitions.reading import DatabaseQuery, ReadOptions
from featurestore.engine.frame import Frame, blank
from featurestore.engine.resources import Resources
from featurestore.errors import DataError
from featurestore.expr.nodes import Type
from featurestore.names import ColumnNames, fold
from featurestore.sources.copies import is_ready, open_rows
from featurestore.sources.formats import open_file
from featurestore.sources.frames import InMemory
from featurestore.sources.origins import UserFile, find_files, holding_still
from featurestore.sources.passes import TableReader, write
from featurestore.sources.rules import Rule
from featurestore.sources.tables import Batch
from featurestore.sources.verdicts import FileRules, judge
from featurestore.storage.files import Staging


def read_new_rows(
    origin: object,
    snapshot_columns: Mapping[str, Type],
    reading: Mapping[str, Any],
    wanted: Mapping[str, str],
    optional: Collection[str],
    staging: Staging,
    resources: Resources,
) -> Frame:
    """The rows of a path, a query or a frame, in the types of the snapshot that `reading` describes.

    `wanted` maps the frame's ids to the snapshot's columns. Those in `optional` are left out if the rows lack them.
    """
    recorded = {
        name: replace(
            Rule.from_json(reading.get("columns", {}).get(name, {})), type=snapshot_columns[name], only_nulls=True
        )
        for name in wanted.values()
    }
    trim = reading.get("trimmed", False)

    def find(rows: TableReader, table: str) -> dict[str, str]:
        columns = ColumnNames(rows.names, table)
        return {id: columns.find(name) for id, name in wanted.items() if name in columns or id not in optional}

    if not isinstance(origin, Path):
        folded = set(map(fold, recorded))
        table = (
            open_rows(origin, staging)
            if isinstance(origin, DatabaseQuery)
            else InMemory(origin, lambda name: fold(name) in folded)
        )
        rows = TableReader(table, {}, resources)
        rules = _rules_for(rows, {id: (own, recorded[wanted[id]]) for id, own in find(rows, "the new rows").items()})
        tables = [_converted(rows, batch, rules, trim) for batch in rows.batches()]
        return Frame.of_table(pa.concat_tables(tables) if rules else blank(sum(map(len, tables))))

    options = ReadOptions(**reading.get("settings", {}))
    files, paths, held = find_files(origin), [], set(wanted.values())
    with holding_still(files, staging):
        for file in files:
            file.was_read = True
            with open_file(file, options, staging, resources.threads) as table:
                rows = TableReader(table, file.partition, resources)
                rules = {wanted[id]: (own, recorded[wanted[id]]) for id, own in find(rows, "it").items()}
                paths.append(_copy(file, rows, rules, staging.new_path(), trim=trim and not table.is_text))
                held &= rules.keys()
    return Frame.of_files(paths, {id: (name, snapshot_columns[name]) for id, name in wanted.items() if name in held})


def _copy(file: UserFile, rows: TableReader, rules: FileRules, path: Path, *, trim: bool) -> Path:
    """A Parquet file of our own that holds the columns of `rules`."""
    if not trim and is_ready(file, rows, rules):
        return file.copy or shutil.copyfile(file.path, path)
    # A Parquet file with no columns forgets how many rows it has.
    write(rows, _rules_for(rows, rules) or {"": (rows.names[0], Rule())}, path, trim=trim)
    return path


def _rules_for(rows: TableReader, recorded: FileRules) -> FileRules:
    """The recorded rules. What training left open, such as the date order if its dates were ISO, the rows decide."""
    given = {own: rule for own, rule in recorded.values() if _is_open(rule)}
    if not given:
        return recorded
    survey = rows.new_survey()
    for batch in rows.batches():
        rows.add_facts(survey, batch, given)
    verdict = judge({"new rows": survey}, given, {"new rows": {own: own for own in given}})
    if doubt := next(iter(verdict.doubts.values()), None):
        raise DataError(doubt)
    return {id: (own, verdict.rules.get(own, rule)) for id, (own, rule) in recorded.items()}


def _is_open(rule: Rule) -> bool:
    if rule.type in ("int", "float"):
        return not (rule.decimal and rule.currency)
    return rule.type in ("date", "timestamp") and not rule.date_order


def _converted(rows: TableReader, batch: Batch, rules: FileRules, trim: bool) -> pa.Table:
    return rows.converted(batch.trimmed() if trim else batch, rules) if rules else blank(len(batch))
