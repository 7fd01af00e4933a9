import errno
import hashlib
import os
import shutil
import threading

import pytest

from featurestore import FeatureStore
from featurestore.errors import FeatureStoreError, StoreError
from featurestore.settings import Settings
from featurestore.storage.files import CollectedError, Files, StoredFile
from tests.storage.project import LARGE, ROWS, contents, read_only, table, write_project

HELLO = StoredFile(path=f"plans/{hashlib.sha256(b'hello').hexdigest()}.json", size=5)


@pytest.fixture
def files(originals, tmp_path):
    settings = Settings.load(tmp_path / ".featurestore")
    return Files(settings.home, settings.storage)


def test_a_committed_file_is_named_by_its_content(files, originals):
    with files.staging() as staging:
        assert staging.add_json("plans", "hello") == HELLO
        assert (files.fault(HELLO), originals()) == ("missing", {})
        staging.commit()
    assert (files.path(HELLO).read_text(), originals()) == ("hello", {HELLO.path: 5})


def test_a_first_file_is_staged_beside_the_store_and_renamed_into_it(files, tmp_path):
    with files.staging() as staging:
        inode = staging.path(staging.add_json("plans", "hello")).stat().st_ino
        assert staging.folder.parent == tmp_path
        assert not files.home.exists()
        staging.commit()
    assert files.path(HELLO).stat().st_ino == inode
    assert list(tmp_path.iterdir()) == [files.home]


def test_a_file_is_synced_before_the_commit_and_a_failed_sync_fails_it(files, monkeypatch):
    tried = threading.Event()

    def fail(_):
        tried.set()
        raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(os, "fsync", fail)
    with files.staging() as staging:
        staging.add_json("plans", "hello")
        assert tried.wait(10)
        with pytest.raises(OSError, match="Input/output"):
            staging.commit()
    assert not files.home.exists()


def test_a_commit_that_needs_a_file_that_is_gone_places_nothing(files):
    with files.staging() as staging:
        staging.add_json("manifests", "points at hello")
        staging.flush()
        with pytest.raises(CollectedError, match=HELLO.path):
            staging.place([HELLO])
    assert not files.home.exists()


def test_a_refused_first_register_creates_nothing(originals, tmp_path):
    definitions = write_project(tmp_path)
    definitions.write_text(definitions.read_text().replace("rows.city", "rows.town"))
    before = contents(tmp_path)
    with pytest.raises(FeatureStoreError, match="town"):
        FeatureStore(tmp_path / "deep" / "store").register(definitions)
    assert (contents(tmp_path), originals()) == (before, {})


def test_a_refused_build_leaves_the_store_as_it_was(store, originals, tmp_path):
    store.register({"training_sets": {"labelled": {"source": "rows", "label": "x", "features": ["common"]}}})
    (tmp_path / "rows.csv").write_text(ROWS + "3,2024-02-01,,c\n")
    before = contents(store.path), originals()
    with pytest.raises(FeatureStoreError, match="NULL"):
        store.build("labelled")
    assert (contents(store.path), originals()) == before


@pytest.mark.parametrize("area", ["snapshots", "columns", "parameters", "plans", "manifests"])
def test_a_damaged_build_is_recovered_as_its_error_says(area, tmp_path):
    store = FeatureStore()
    store.register(write_project(tmp_path))
    other, build = store.build("small").build, store.build("large").build
    opened = store.fetch(build).stored
    damaged = next(file for file in [opened.manifest_file, *opened.manifest.files()] if file.path.startswith(area))
    (store.path / damaged.path).write_bytes(b"not what it was")
    with pytest.raises(StoreError, match=f"is damaged.*gc --delete {build}` and build its set again"):
        opened.locate(damaged)
    store.gc(delete=build)
    assert store.build("large").build == build
    assert table(store, build) == LARGE
    assert store.verify(other)["ok"]


def test_a_copied_project_reads_its_own_data_and_a_moved_store_its_old_data(tmp_path):
    first = FeatureStore(tmp_path / "first" / ".featurestore")
    first.register(write_project(tmp_path / "first"))
    build = first.build("large").build
    shutil.copytree(tmp_path / "first", tmp_path / "copy")
    (tmp_path / "copy" / "rows.csv").write_text(ROWS.replace(",5,", ",6,"))
    copy, moved = FeatureStore(tmp_path / "copy" / ".featurestore"), FeatureStore(first.path.rename(tmp_path / "moved"))
    assert table(copy, "large")["doubled"] == [2, 4, 12]
    assert table(copy, build) == table(moved, "large") == LARGE
    assert moved.build("large").build == build
    assert copy.verify()["ok"] and moved.verify()["ok"]


@pytest.mark.slow
def test_a_read_only_store_can_be_read_and_refuses_writes(tmp_path):
    store = FeatureStore()
    store.register(write_project(tmp_path))
    build = store.build("large").build
    (tmp_path / "new.csv").write_text("id,at,x,city\n2,2024-03-01,4,a\n")
    (tmp_path / "payments.csv").write_text("id,at,amount\n2,2024-01-11,9\n")
    for command in (["list", "builds"], ["show", build], ["fetch", build]):
        done = read_only(store.path, *command)
        assert (done.returncode, build in done.stdout + done.stderr) == (0, True), done.stderr
    assert read_only(store.path, "transform", build, "new.csv", "-o", "out.csv").returncode == 0
    assert (tmp_path / "out.csv").read_text().splitlines()[1] == "8,2,9"
    refused = read_only(store.path, "build", "small")
    assert refused.returncode == 1
    assert f"cannot write to the store at {store.path}: Permission denied." in refused.stderr
