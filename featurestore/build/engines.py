"""Opening an engine on a job's snapshots."""

from collections.abc import Callable, Mapping, Sequence

from featurestore.build.job import Job
from featurestore.definitions.version import Key
from featurestore.engine.frame import Frame
from featurestore.engine.history.read import SortCache
from featurestore.engine.local import EventsOf, Workspace
from featurestore.engine.protocol import Engine
from featurestore.engine.rows import Rows
from featurestore.errors import DataError
from featurestore.expr.nodes import Expr, column

# Opens the rows of the first of some versions of one source, given the definitions and the sources of their history.
OpenEngine = Callable[[Job, Sequence[Key], Mapping[str, Expr], Sequence[Key]], Engine]


def open_locally(job: Job, own: Sequence[Key], definitions: Mapping[str, Expr], sources: Sequence[Key]) -> Workspace:
    return Workspace(own_frame(job, own), definitions, events_of(job, sources), job.resources, must_match=True)


def older_frames(job: Job, sources: Sequence[Key]) -> list[Frame]:
    """The same rows as the first of some versions of one source has, as the others read them for pinned features."""
    rows, others = job.snapshot_of(sources[0]).rows, dict.fromkeys(key for key in sources if key != sources[0])
    for other in others:
        if (count := job.snapshot_of(other).rows) != rows:
            raise DataError(
                f"a pinned feature reads {job.graph[other]}, which has {count:,} rows, not the {rows:,} of "
                f"{job.graph[sources[0]]}. Pin a later version."
            )
    return [job.frame_of(other) for other in others]


def own_frame(job: Job, sources: Sequence[Key]) -> Frame:
    """The rows of the first of some versions of one source, with the columns of them all."""
    frame = job.frame_of(sources[0])
    for older in older_frames(job, sources):
        columns = {id: column(id, type) for id, (_, type) in older.stored.items()}
        frame = frame.attach(Rows(older, {}, job.resources).collect(columns))
    return frame


def events_of(job: Job, sources: Sequence[Key]) -> EventsOf:
    by_name = {key.short: key for key in sources}

    def events(source: str) -> tuple[Frame, SortCache]:
        key = by_name[source]
        return job.frame_of(key), SortCache(job.backend.files.cache, job.snapshot_of(key).id)

    return events
