"""Reads rows by the rules that a snapshot recorded, so that new rows mean what the training rows did."""

import shutil
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from featurestore.definitions.reading import DatabaseQuery, ReadOptions
from featurestore.engine.frame import Frame, blank
from featurestore.engine.resources import Resources
from featurestore.errors import DataError
from featurestore.expr.nodes import Type
from featurestore.names import ColumnNames
from featurestore.sources.columns import CellError, largest, read_column
from featurestore.sources.copies import TableReader, is_ready, misfit
from featurestore.sources.finding import find_files
from featurestore.sources.formats import open_file, open_rows
from featurestore.sources.frames import frame_columns, read_frame_column
from featurestore.sources.headers import filled, is_value
from featurestore.sources.inference import FileRules
from featurestore.sources.origins import UserFile, fetch_all, holding_still
from featurestore.sources.parquet import Parquet
from featurestore.sources.tables import RawTable
from featurestore.sources.values import EXACT_FLOATS, Rule
from featurestore.storage.files import Staging
from featurestore.storage.manifest import Snapshot


def recorded_rule(reading: Mapping[str, Any], name: str, type: Type) -> Rule:
    """The rule for new values of a column, from a snapshot's `reading`."""
    recorded = reading.get("columns", {}).get(name, {})
    return Rule.from_json({**recorded, "type": type, "trimmed": reading.get("trimmed", False)})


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

    def rules_for(names: Collection[str], table: str) -> FileRules:
        columns = ColumnNames(names, table)
        return {
            id: (columns.find(name), recorded_rule(reading, name, snapshot_columns[name]))
            for id, name in wanted.items()
            if name in columns or id not in optional
        }

    if isinstance(origin, DatabaseQuery):
        rows = TableReader(open_rows(origin, staging), [{}], resources.budget)
        rules = rules_for(rows.names, "the new rows")
        path = rows.write(rules, staging.new_path()).path
        return Frame.of_files([path], {id: (id, snapshot_columns[wanted[id]]) for id in rules})
    if not isinstance(origin, Path):
        if not (named := frame_columns(origin)):
            raise DataError("the frame has no columns.")
        columns, rules = dict(named), rules_for([name for name, _ in named], "the new rows")
        read = {id: _read(own, columns[own], rule) for id, (own, rule) in rules.items()}
        return Frame.of_table(pa.table(read) if read else blank(len(named[0][1])))

    options = ReadOptions(**reading.get("settings", {}))
    may_lack = ColumnNames(options.optional, "")
    optional = {*optional, *(id for id, name in wanted.items() if name in may_lack)}
    (files, _), paths, held = find_files(origin), [], set(wanted.values())
    with holding_still(files, staging, {}):
        fetch_all(files, staging)
        for file in files:
            with open_file(file, options, staging, resources.budget) as table:
                _refuse_to_skip_data(table)
                rows = TableReader(table, [file.partition], resources.budget)
                rules = {wanted[id]: rule for id, rule in rules_for(rows.names, "it").items()}
                paths.append(_copy(file, rows, rules, staging.new_path()))
                held = {name for name in held if name in rules or name in may_lack}
    return Frame.of_files(paths, {id: (name, snapshot_columns[name]) for id, name in wanted.items() if name in held})


def _read(name: str, column: Any, rule: Rule) -> pa.ChunkedArray:
    try:
        return read_frame_column(column, rule)
    except CellError as error:
        raise misfit(name, rule, error, f"row {error.row + 1}") from None


def _refuse_to_skip_data(table: RawTable) -> None:
    """New rows need not have the labels and footnotes that the source's own files have."""
    for number, cells in table.skipped.items():
        if 2 * filled(cells) > len(table.names) and any(is_value(cell.strip('" \r\n')) for cell in cells):
            raise DataError(
                f"the source's `skip_rows` or `skip_footer` would leave out {table.unit} {number}, which looks like "
                "data. Lay the file out as the source's files are, or pass the rows as a frame or as Parquet."
            )


def _copy(file: UserFile, rows: TableReader, rules: FileRules, path: Path) -> Path:
    """A Parquet file of our own that holds the columns of `rules`."""
    if isinstance(rows.table, Parquet) and is_ready(file, rows, rules) and not rows.table.has_checksums():
        return file.copy or shutil.copyfile(file.path, path)
    return rows.write(rules, path).path


def misread_columns(snapshot: Snapshot, staging: Staging) -> dict[str, str]:
    """For a frame's snapshot from the reader's first revision, each column that shows one of its faults, and how."""
    faults = dict.fromkeys(snapshot.reading.get("strays", ()), "became text for the sake of some stray values")
    rules = {name: recorded_rule(snapshot.reading, name, type) for name, type in snapshot.columns.items()}
    suspect = [name for name, rule in rules.items() if rule.nulls or rule.type in ("float", "timestamp", "list")]
    for batch in Parquet(staging.path(snapshot.files[0].file)).batches(suspect) if suspect and snapshot.rows else ():
        for name, values in zip(suspect, batch.columns, strict=True):
            if values.null_count < len(values) and (fault := _fault(values, replace(rules[name], trimmed=False))):
                faults[name] = fault
    return faults


def _fault(values: pa.Array, rule: Rule) -> str | None:
    if rule.type == "float" and largest(values) >= EXACT_FLOATS:
        return "holds numbers that may have lost their last digits"
    if rule.type == "timestamp" and rule.timezone != "UTC" and pc.max(pc.year(values)).as_py() > 2037:
        return "holds times after 2037 that may lack summer time"
    if rule.type == "list" and pc.all(pc.match_substring_regex(values.flatten().cast(pa.string()), r"^-?\d")).as_py():
        return "holds lists of numbers as text"
    narrow = replace(rule, bits=32) if rule.type == "float" and largest(values) < 1e38 else rule
    if rule.nulls and read_column(values, narrow).null_count > values.null_count:
        return "still holds values that are listed under `nulls`"
    return None
