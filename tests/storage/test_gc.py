import json
import shutil

import pyarrow as pa
import pytest

from featurestore import FeatureStore, Source
from featurestore.errors import NotFoundError, StoreError
from featurestore.sources.copies import Copier
from featurestore.storage.files import Staging
from featurestore.storage.registry.builds import LinkedRun
from tests.storage.project import LARGE, ROWS, SMALL, contents, stored, table


def paths_of(store, build):
    opened = store.fetch(build).stored
    return {file.path for file in [opened.manifest_file, *opened.manifest.files()]}


def test_deleting_a_build_frees_exactly_what_no_other_needs(store, originals):
    small, large = store.build("small").build, store.build("large").build
    before, kept = originals(), paths_of(store, small)
    assert kept & paths_of(store, large)
    result = store.gc(delete=large[:8], message="too old")
    assert originals().keys() == stored(store.path).keys() == kept
    freed = {each.path: each.size for each in result.freed if each.kind not in ("cache", "copies")}
    assert freed == {path: size for path, size in before.items() if path not in kept}
    assert (result.deleted_builds, result.bytes) == ([large], sum(each.size for each in result.freed))
    event = store.audit()[-1]
    assert [event[name] for name in ("kind", "action", "name", "message")] == ["build", "deleted", large, "too old"]
    assert table(store, small) == SMALL
    assert store.verify()["ok"]
    assert store.gc().freed == []


def test_a_dry_run_reports_what_a_real_one_frees_and_changes_nothing(store, originals):
    build = store.build("large").build
    before = contents(store.path), originals()
    planned = store.gc(delete=build, dry_run=True)
    assert (contents(store.path), originals()) == before
    assert vars(store.gc(delete=build)) == vars(planned) | {"dry_run": False}
    assert originals() == {}


def test_only_the_current_snapshot_of_a_frame_is_kept(store, originals):
    for values in ([1, 2], [3, 4]):
        store.register(Source("frame", data=pa.table({"v": values})))
    store.register({"training_sets": {"framed": {"source": "frame", "features": ["frame.v"]}}})
    store.gc()
    assert len(originals()) == 1
    assert table(store, "framed")["v"] == [3, 4]


def test_stale_ingests_go_and_a_file_that_a_build_holds_is_not_read_again(store, tmp_path, monkeypatch):
    old = store.build("large").build
    (tmp_path / "rows.csv").write_text(ROWS.replace(",5,", ",6,"))
    store.build("large")
    assert store.gc(delete=old).ingests > 0
    assert store.gc().ingests == 0
    monkeypatch.delattr(Copier, "facts")
    assert store.build("large").reused


def test_dead_staging_folders_go_and_live_ones_and_the_files_of_others_stay(store, tmp_path):
    dead = [store.path / "tmp" / "staging-1", tmp_path / ".featurestore-staging-2"]
    others = [store.path / name for name in ("mlflow.db", "online/large.sqlite", "plans/notes.txt", "tmp/other")]
    for path in [*(folder / "half.parquet" for folder in dead), *others]:
        path.parent.mkdir(exist_ok=True)
        path.write_text("1234")
    (store.path / "tmp" / "staging-1.lock").touch()
    with store._backend.files.staging() as live:
        assert [each.size for each in store.gc().freed if each.kind == "staging"] == [4, 4]
        assert live.folder.exists()
    assert not list(tmp_path.rglob("*staging*"))
    assert all(path.exists() for path in others)


def test_a_build_that_a_run_uses_needs_force_which_is_recorded(store, tmp_path):
    unused, used = store.build("small").build, store.build("large").build
    store._backend.registry.runs.add(LinkedRun(used, "r1", *[f"sqlite:///{tmp_path}/gone.db"] * 2, "2024"))
    with pytest.raises(StoreError, match=f"build {used} is used by run r1.*--force"):
        store.gc(delete=[unused, used])
    assert len(store.list("builds")) == 2
    store.gc(delete=used, force=True)
    assert store.audit()[-1]["details"] == {"set": "large", "forced": True, "runs": ["r1"]}


@pytest.mark.slow
@pytest.mark.parametrize("originals", ["folder"], indirect=True)
def test_the_model_that_uses_a_build_is_named(store, tmp_path, monkeypatch):
    from mlflow import MlflowClient

    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri := f"sqlite:///{tmp_path}/mlflow.db")
    build, client = store.build("small").build, MlflowClient(uri, uri)
    run = client.create_run("0").info.run_id
    client.create_model_version(client.create_registered_model("risk").name, str(tmp_path), run)
    store.link(build, run)
    with pytest.raises(StoreError, match="is used by model models:/risk/1"):
        store.gc(delete=build, dry_run=True)
    store.gc(delete=build, force=True)
    assert store.audit()[-1]["details"]["models"] == ["models:/risk/1"]


def test_the_build_that_is_published_needs_force(store, tmp_path):
    first = store.publish(store.build("large").build).build
    with pytest.raises(StoreError, match="used by the online values of large"):
        store.gc(delete=first)
    (tmp_path / "rows.csv").write_text(ROWS.replace(",5,", ",6,"))
    store.publish(store.build("large").build)
    assert store.gc(delete=first).deleted_builds == [first]


def test_a_sets_name_deletes_nothing(store):
    store.build("small")
    with pytest.raises(NotFoundError, match="there is no build 'small'"):
        store.gc(delete="small")


def test_nothing_is_freed_while_a_manifest_cannot_be_read(store, originals):
    build = store.build("large").build
    files, manifest = store._backend.files, store.fetch(build).stored.manifest_file.path
    (store.path / manifest).unlink()
    if files.bucket:
        files.bucket.delete([manifest])
    before = originals()
    with pytest.raises(StoreError, match=f"nothing was freed.*build {build}"):
        store.gc()
    assert originals() == before


def test_a_registry_that_does_not_know_all_the_files_frees_none(store, originals, tmp_path):
    shutil.copy(store.path / "registry.db", tmp_path / "backup.db")
    store.build("large")
    before = originals()
    for name in ("backup.db", "empty.db"):
        with pytest.raises(StoreError, match="work that this registry does not know"):
            FeatureStore(store.path, registry=f"sqlite:///{tmp_path / name}").gc()
    assert originals() == before


def test_gc_creates_no_store(tmp_path):
    assert FeatureStore().gc().bytes == 0
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("stage", ["Splitting rows", "Fitting features", "Writing columns", "committing"])
def test_a_build_survives_the_deletion_of_the_one_that_it_is_reusing(store, originals, stage, monkeypatch):
    doomed, flush = [store.build("small").build], Staging.flush

    def reached(now, *_):
        if now == stage and doomed:
            store.gc(delete=doomed.pop())

    monkeypatch.setattr(Staging, "flush", lambda staging: (flush(staging), reached("committing")))
    build = FeatureStore(store.path, progress=reached, threads=1).build("large").build
    assert not doomed
    assert paths_of(store, build) <= originals().keys()
    assert table(store, build) == LARGE


def test_the_command_reports_kinds_and_bytes(store, cli):
    build = store.build("small").build
    planned = json.loads(cli("gc", "--delete", build, "--dry-run", "--json").stdout)
    done = cli("gc", "--delete", build)
    assert sum(int(line.split()[2]) for line in done.stdout.splitlines()[1:]) == planned["bytes"] > 0
    assert f"Deleted build {build} of small@1.\nFreed {planned['bytes'] / 1000:.1f} kB." in done.stderr
    assert cli("gc").stderr == "Nothing to free.\n"
