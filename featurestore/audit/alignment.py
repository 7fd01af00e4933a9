"""Deciding which row of one build is which row of another."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import pyarrow as pa

from featurestore.build.replay import POSITION, Replay
from featurestore.engine.comparing import differing, spool
from featurestore.engine.resources import Resources
from featurestore.engine.streams import in_step
from featurestore.expr.nodes import Column
from featurestore.expr.plan import ROW

# By name, a column of each of two builds.
Pairs = Mapping[str, tuple[Column, Column]]
_BY_POSITION = {ROW: (POSITION, POSITION)}
_HAS_NO_REPEATS = (
    "SELECT (SELECT count(*) FROM (SELECT DISTINCT * FROM read_parquet($1))) = count(*) FROM read_parquet($1)"
)


def find_keys(before: Replay, after: Replay) -> Pairs:
    """The columns to join on, or none if nothing shows which rows are the same."""
    if _share_files(before, after):
        return _BY_POSITION
    return _identifiers(before, after) or (_BY_POSITION if _line_up(before, after) else {})


def _share_files(before: Replay, after: Replay) -> bool:
    """Whether one source begins with all the files of the other. One workbook can hold several tables."""
    sheets = {side.job.graph[side.layout.source].settings.get("sheet") for side in (before, after)}
    files = zip(before.snapshot.files, after.snapshot.files, strict=False)
    return len(sheets) == 1 and all((a.origin_sha256, a.rows) == (b.origin_sha256, b.rows) for a, b in files)


def _identifiers(before: Replay, after: Replay) -> Pairs:
    """The raw columns that both keep, if together they tell every row from the others."""
    keys = {
        name: (old, new)
        for name, old in before.plan.keep.items()
        if (new := after.plan.keep.get(name)) and new.type == old.type and old.id in before.plan.raw
    }
    sides = (
        replay.read({name: pair[side] for name, pair in keys.items()}) for side, replay in enumerate((before, after))
    )
    return keys if keys and all(_are_distinct(rows, after.job.resources) for rows in sides) else {}


def _line_up(before: Replay, after: Replay) -> bool:
    """Whether rows were only appended or corrected: most columns stayed in place, and they tell the rows apart."""
    names = [name for name, type in before.snapshot.columns.items() if after.snapshot.columns.get(name) == type]
    edited: set[str] = set()
    for a, b in in_step(_raw_rows(before, names), _raw_rows(after, names)):
        edited.update(name for name in names if name not in edited and differing(a[name], b[name]).any())
        if 2 * len(edited) > len(names):
            return False
    steady = [name for name in names if name not in edited]
    return bool(steady) and (not edited or _are_distinct(_raw_rows(before, steady), before.job.resources))


def _raw_rows(replay: Replay, names: Sequence[str]) -> Iterator[pa.Table]:
    source = replay.layout.source
    for _, batch in replay.job.frame_of(source).scan([f"{source.short}.{name}" for name in names]):
        yield batch.rename_columns(names)


def _are_distinct(tables: Iterable[pa.Table], resources: Resources) -> bool:
    path = spool(tables, resources)
    ((distinct,),) = resources.cursor.execute(_HAS_NO_REPEATS, [str(path)]).fetchall()
    path.unlink()
    return bool(distinct)
