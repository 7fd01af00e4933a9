"""Lets a dry run check definitions on a machine that lacks the data, against the snapshots that the store holds."""

import glob
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from featurestore.build.job import Job
from featurestore.definitions.version import Head, Key, Name
from featurestore.errors import FeatureStoreError
from featurestore.hashing import content_hash
from featurestore.storage.locations import find_source
from featurestore.storage.manifest import Snapshot
from featurestore.storage.registry.events import now
from featurestore.storage.registry.ingests import Ingest


def note_snapshots(job: Job) -> None:
    """Record the snapshots that a registration read, which no build's manifest may name yet."""
    notes = {
        _note_key(source): Ingest(
            learned={"at": now(), "snapshot": snapshot.model_dump(mode="json")}, file=snapshot.files[-1].file.path
        )
        for source, snapshot in job.snapshots.items()
    }
    job.backend.registry.ingests.save(notes)


def _note_key(source: Key) -> str:
    return content_hash(["last registered", source.name])


class StandIns:
    """Gives a job the store's newest snapshot of each source that is out of this machine's reach."""

    def __init__(self, job: Job, heads: Mapping[Name, Head]) -> None:
        self._job, self._heads = job, heads
        self.warnings: list[str] = []

    def snapshot_of(self, source: Key) -> Snapshot:
        job = self._job
        for events in job.graph.inputs(source):  # of a grid
            self.snapshot_of(events)
        try:
            return job.snapshot_of(source)
        except FeatureStoreError as error:
            if not (self._is_out_of_reach(source) and (snapshot := self._newest(source))):
                raise
            self.warnings.append(
                f"{str(error).removesuffix('.')}. The store's last snapshot of '{source.name}' stands in for it, "
                "so a change to where or how it is read has not been checked."
            )
        job.snapshots[source] = snapshot
        return snapshot

    def _is_out_of_reach(self, source: Key) -> bool:
        """Whether the machine is at fault. If it has the files, at their old path or their new, the change is."""
        if not (head := self._heads.get(source[:2])) or self._job.graph.inputs(source):
            return False
        locations = [head.location, self._job.locations.get(source.name, head.location)]
        return not any(map(self._is_here, locations))

    def _is_here(self, location: dict[str, Any]) -> bool:
        if "path" not in location:
            return "url" not in location
        if not isinstance(path := find_source(location, self._job.backend.settings.home), Path):
            return False
        found = path.glob("[!.]*") if path.is_dir() else glob.iglob(str(path), recursive=True)  # noqa: PTH207
        return path.is_file() or any(found)

    def _newest(self, source: Key) -> Snapshot | None:
        backend, found = self._job.backend, dict[str, Snapshot]()
        versions = backend.registry.versions
        if note := backend.registry.ingests.get(_note_key(source)):
            found[note["at"]] = Snapshot.model_validate(note["snapshot"])
        readers = {each.key for each in versions.downstream(v.key for v in versions.history("source", source.name))}
        for entry in [entry for entry in backend.registry.builds.all() if entry.set in readers][-1:]:
            snapshots = backend.open(entry).manifest.snapshots
            found[entry.created_at] = next(each for key, each in snapshots.items() if key.name == source.name)
        return found[max(found)] if found else None
