"""Takes erased keys out of pushed rows, publications and request logs. It needs only the keys' hashes.

A key's values are also in the totals of others, such as its shop's. So no record is edited: each set is published
again, as of the same moment, from snapshots that leave the keys out.
"""

import json
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from featurestore.build.job import Job, start_job, surviving_gc
from featurestore.build.pushed import PushedPart, pushed_parts
from featurestore.definitions.version import Key
from featurestore.deployment.online.feed_index import index_names, live_version, prepare_feed
from featurestore.deployment.online.flush import move_into_store, source_event, stage_pushed
from featurestore.deployment.online.publications import Publications, RacedError, open_feed, published_sets
from featurestore.deployment.online.publish import publish_again
from featurestore.deployment.online.request_log import FEATURE, HISTORY, log_files, log_folder
from featurestore.errors import FeatureStoreError, StoreError, counted
from featurestore.expr.arrow import Mask
from featurestore.sources.erased import are_erased, erased_rows, write_blanked
from featurestore.storage.backend import Backend, write_whole
from featurestore.storage.erasures import REDIRECTED, ErasedKeys
from featurestore.storage.files import CollectedError
from featurestore.storage.registry.events import Event

# The quoted texts and the bare words of a message that may not be JSON.
_PIECES = re.compile(r'"([^"]*)"'), re.compile(r"""[^\s"',:;=\[\]{}]+""")


@surviving_gc
def erase_pushed(backend: Backend, name: str, keys: Sequence[ErasedKeys], *, dry_run: bool = False) -> list[str]:
    """Blank the keys' rows among those that were pushed to a source, and say how many there were.

    The feed is first told to drop any more of them. Its rows then move into the store, where each batch is rewritten.
    """
    with start_job(backend) as job, closing(open_feed(backend.settings, name)) as feed:
        live, source = live_version(job, name), backend.registry.versions.find(name, "source").key
        has_feed = feed.is_prepared()
        if has_feed and dry_run:
            stage_pushed(job, name, feed)
        elif has_feed:
            if live:
                prepare_feed(job, source, feed)
            try:
                move_into_store(job, source, feed)
            except RacedError:
                raise CollectedError(f"rows that were pushed to '{name}' were being published. Run it again.") from None
        parts = job.pushed_to(name)
        found = [(part, erased_rows(job.staging.path(part.file), keys)) for part in parts]
        found = [(part, rows) for part, rows in found if rows.any()]
        if found and not dry_run:
            for part, rows in found if has_feed else ():
                feed.forget(index_names(feed, pq.read_table(job.staging.path(part.file)).filter(rows)))
            _redirect(job, source, found)
    count = sum(int(rows.sum()) for _, rows in found)
    return [f"{counted(count, 'row')} pushed to '{name}'"] if count else []


def _redirect(job: Job, source: Key, found: Sequence[tuple[PushedPart, Mask]]) -> None:
    """Record that blanked files take the place of some batches' own."""
    staging, files = job.staging, {}
    for part, rows in found:
        sha256 = write_blanked(staging.path(part.file), rows, path := staging.new_path(), job.resources.budget)
        files[part.file.path] = staging.add("snapshots", path, sha256).model_dump()
    event = source_event(job, source, REDIRECTED, {"files": files})
    with job.committing():
        if not files.keys() <= {part.file.path for part in pushed_parts(job.backend.registry, source.name)}:
            raise CollectedError(f"another erasure has changed the rows pushed to '{source.name}'. Run it again.")
        job.backend.registry.events.append([event])


def erase_online(
    backend: Backend, source: str, sets: Collection[str], *, dry_run: bool = False, before: Event | None = None
) -> list[str]:
    """Replace the publications of `sets`, or those made `before` an event, and say which they are.

    What is left of the source's feed is then freed.
    """
    cleaned = []
    for name in sorted(published_sets(backend) & {*sets}):
        with closing(Publications(backend, name)) as publications:
            head = publications.store.head()
            live = publications.event(publication=publications.live_id(head))
            if (last := publications.event()) and "place" not in last.details:  # the first release's, which has no head
                live = last
        if not live or (before and live.sequence > before.sequence and not head.pending):
            continue
        cleaned.append(f"the publication of '{name}' in {publications.store}")
        try:
            if not dry_run:
                publish_again(backend, name, live.details["as_of"])
        except FeatureStoreError as error:
            raise StoreError(f"{cleaned[-1]} may hold the key, and cannot be made again: {error}") from None
    if not dry_run:
        _free_feed(backend, source)
    return cleaned


def _free_feed(backend: Backend, name: str) -> None:
    """Trim the entries that are now in the store, and replace the index of the files that have been rewritten."""
    with closing(open_feed(backend.settings, name)) as feed:
        if not feed.is_prepared():
            return
        with start_job(backend) as job, closing(Publications(backend, name)) as publications:
            if source := live_version(job, name):
                prepare_feed(job, source, feed)
            publications.trim({name: feed})
        feed.vacuum()


def erase_logs(
    backend: Backend, source: str, sets: Collection[str], keys: Sequence[ErasedKeys], *, dry_run: bool = False
) -> list[str]:
    """Take the keys out of this folder's request logs and rejected messages, and say which held them."""
    cleaned = []
    for name in sorted(sets):
        by_build = log_files(folder := log_folder(backend, name))
        changed = [
            _erase_requests(backend, id, path, keys, dry_run) for id, paths in by_build.items() for path in paths
        ]
        cleaned += [f"the request log of '{name}'"] if any(changed) else []
        for path in () if dry_run else folder.glob(".*.partial"):
            path.unlink(missing_ok=True)
    with suppress(FileNotFoundError):
        lines = (path := backend.settings.home / "rejected" / f"{source}.jsonl").read_text("utf-8").split("\n")
        if len(kept := [line for line in lines if not _mentions(line, keys)]) < len(lines):
            cleaned.append(f"the rejected messages of '{source}'")
            if not dry_run:
                write_whole(path, "\n".join(kept))
    return cleaned


def _erase_requests(backend: Backend, build: str, path: Path, keys: Sequence[ErasedKeys], dry_run: bool) -> bool:
    """Rewrite one file of a log, if it has the keys' own requests, or has a key as an answer or in a column's name."""
    old = pq.ParquetFile(path).read()
    new = old.filter(~erased_rows(path, keys))
    for at, (name, values) in enumerate(zip(new.column_names, new.columns, strict=True)):
        for each in keys if name.startswith((FEATURE, HISTORY)) and values.type == pa.string() else ():
            values = pc.if_else(are_erased(each, [values]), None, values)
            new = new.set_column(at, name, values)
    if entry := backend.registry.builds.get(build):
        logged = [name for name in new.column_names if name.startswith(FEATURE)]
        features = [FEATURE + name for name in backend.open(entry).manifest.names("feature")]
        new = new.rename_columns(dict(zip(logged, features, strict=True))) if len(logged) == len(features) else new
    if not (is_same := new.equals(old)) and not dry_run:
        pq.write_table(new, partial := path.with_name(f".{path.name}.partial"))
        partial.replace(path)
    return not is_same


def _mentions(line: str, keys: Sequence[ErasedKeys]) -> bool:
    """Whether a rejected message has an erased key: as its fields if it is a JSON object, or else anywhere."""
    with suppress(ValueError, LookupError):
        line = json.loads(line)["message"]
    return any(each.holds(key) for each in keys for key in _possible_keys(line, each))


def _possible_keys(message: str, keys: ErasedKeys) -> Iterator[list[object]]:
    with suppress(ValueError, RecursionError):
        if isinstance(row := json.loads(message), dict) and (names := keys.columns_among(row)):
            yield [row[name] for name in names]
            return
    yield from ([piece] for pattern in _PIECES for piece in pattern.findall(message))
