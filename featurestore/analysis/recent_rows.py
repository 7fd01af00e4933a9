"""For `drift`: which rows of a build are recent, and which days among them stand out.

A day of bad values is a sliver of a year's rows, and moves no distribution of them all. A mask covers a source's rows.
"""

from collections.abc import Iterable, Iterator
from datetime import datetime

import numpy as np
import pyarrow as pa

from featurestore.build.replay import Replay
from featurestore.engine.frame import Frame
from featurestore.engine.history.keys import DAY
from featurestore.engine.history.timing import instants
from featurestore.errors import DataError, about
from featurestore.expr.arrow import ARROW_TYPES, LOWEST, Floats, Ints, Mask
from featurestore.expr.plan import RawColumn
from featurestore.expr.values import as_type, local_times
from featurestore.names import ColumnNames

# A median of fewer values says little.
_FEWEST_VALUES = 10
_OTHER_UNIT = 10


class Timeline:
    """The times of the rows of a build's set, in microseconds."""

    def __init__(self, replay: Replay) -> None:
        self._replay, source = replay, replay.layout.source
        settings, columns = replay.job.graph.source(source), replay.snapshot.columns
        self._zone = settings.timezone
        name = settings.time and ColumnNames(columns, f"source '{source.name}'").find(settings.time)
        self.column = RawColumn(source.short, name, columns[name]) if name else None

    def times(self, rows: Frame | None = None) -> Ints:
        """Those of the source's own rows, or of new `rows`. A missing time comes before any other."""
        assert self.column
        frame = self._replay.job.frame_of(self._replay.layout.source) if rows is None else rows
        return np.concatenate([instants(batch[0], self._zone) for _, batch in frame.scan([self.column.id])])

    def moment(self, since: datetime | str) -> int:
        """A time as the user wrote it. With no offset, it follows the source's `timezone`."""
        if not self.column:
            raise DataError(
                f"`since` needs rows that have times, and source '{self._replay.plan.source}' has no `time`. "
                "Compare two builds, or a build and a file of new rows."
            )
        with about("`since`"), local_times(self._zone):
            return int(pa.scalar(as_type(since, "timestamp"), ARROW_TYPES["timestamp"]).value)

    def periods(self) -> tuple[Ints, dict[int, str]]:
        """The period of each of the source's rows, and their names: its day in UTC or, with no times, its file."""
        if self.column:
            days = self.times() // DAY
            known = np.unique(days[days > LOWEST // DAY]).tolist()
            return days, {day: str(np.datetime64(day, "D")) for day in known}
        origins = self._replay.snapshot.origins(self._replay.build.locate)
        files = np.repeat(np.arange(len(origins)), [each.rows for each in origins])
        return files, dict(enumerate(each.name for each in origins))


def new_rows(old: Replay, new: Replay) -> Mask:
    """The rows of one build that are later than all those of an `old` one, or that have arrived since."""
    members, arrived = new.rows_in(), _arrived(old, new)
    before, after = Timeline(old), Timeline(new)
    if not (before.column and after.column):
        return members & arrived
    later: Mask = after.times() > before.times()[old.rows_in()].max()
    # Where every file has been replaced, only the times tell.
    return members & (later if arrived.all() else later | arrived)


def _arrived(old: Replay, new: Replay) -> Mask:
    """The rows at the end of a file that has grown, and those of any other file that is new or rewritten."""
    before = old.snapshot.origins(old.build.locate)
    contents, sizes = {each.sha256 for each in before}, {each.name: each.rows for each in before}
    masks = []
    for origin in new.snapshot.origins(new.build.locate):
        earlier = sizes.get(origin.name, 0)
        first = origin.rows if origin.sha256 in contents else earlier if earlier < origin.rows else 0
        masks.append(np.arange(origin.rows) >= first)
    return np.concatenate(masks)


def odd_periods(usual: Floats, values: Floats, periods: Ints) -> Iterator[tuple[int, int]]:
    """The periods whose median is beyond all the `usual` values, or in another unit than most, with their sizes."""
    if len(usual := usual[~np.isnan(usual)]) < _FEWEST_VALUES:
        return
    least, most = usual.min(), usual.max()
    # Zero is the same in any unit.
    sizes = np.abs(usual[usual != 0])
    small, typical, large = np.quantile(sizes, [0.01, 0.5, 0.99]) if len(sizes) else (0, 0, np.inf)
    small, large = min(small, typical / _OTHER_UNIT), max(large, typical * _OTHER_UNIT)
    for period, own in _grouped(values, periods):
        is_beyond = len(own) >= _FEWEST_VALUES and not least <= np.median(own) <= most
        sizes = np.abs(own[own != 0])
        if is_beyond or (len(sizes) >= _FEWEST_VALUES and not small <= np.median(sizes) <= large):
            yield period, len(own)


def _grouped(values: Floats, periods: Ints) -> Iterable[tuple[int, Floats]]:
    known = np.flatnonzero(~np.isnan(values))
    order = known[np.argsort(periods[known], kind="stable")]
    names, starts = np.unique(periods[order], return_index=True)
    return zip(names.tolist(), np.split(values[order], starts)[1:], strict=True)
