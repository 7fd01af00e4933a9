from types import SimpleNamespace

import pytest

from featurestore.definitions.reading import ReadOptions
from featurestore.engine.frame import Frame
from featurestore.sources.new_rows import read_new_rows
from featurestore.sources.snapshots import take_snapshot
from featurestore.storage.files import Files
from tests.storage.servers import aws, bucket, s3_server  # noqa: F401


def values_of(frame, ids):
    tables = [table.to_pydict() for _, table in frame.scan(ids)]
    return {id: [value for table in tables for value in table[id]] for id in ids}


class Reader:
    """A store and a memo of its own. Text and bytes are saved to a file before they are read."""

    def __init__(self, folder, resources):
        folder.mkdir()
        self.folder, self.resources = folder, resources
        self.files, self.memo = Files(folder / "store"), {}

    def saved(self, origin, name):
        if not isinstance(origin, str | bytes):
            return origin
        (self.folder / name).write_bytes(origin.encode() if isinstance(origin, str) else origin)
        return self.folder / name

    def __call__(self, origin, name="rows.csv", **options):
        with self.files.staging() as staging:
            snapshot = take_snapshot(
                self.saved(origin, name), ReadOptions(**options), staging, self.memo, self.resources
            )
            staging.commit()
        paths = [self.files.path(copy.file) for copy in snapshot.files]
        frame = Frame.of_files(paths, {name: (name, type) for name, type in snapshot.columns.items()})
        assert len(frame) == snapshot.rows
        values = values_of(frame, list(snapshot.columns))
        return SimpleNamespace(snapshot=snapshot, types=snapshot.columns, values=values, **snapshot.reading)

    def new_rows(self, trained, origin, name="new.csv", optional=()):
        wanted = {column: column for column in trained.types}
        with self.files.staging() as staging:
            origin, reading = self.saved(origin, name), trained.snapshot.reading
            frame = read_new_rows(origin, trained.types, reading, wanted, optional, staging, self.resources)
            return values_of(frame, [id for id in wanted if id in frame])


@pytest.fixture
def read(tmp_path, resources):
    return Reader(tmp_path / "first", resources)


@pytest.fixture
def read_afresh(tmp_path, resources):
    return Reader(tmp_path / "second", resources)
