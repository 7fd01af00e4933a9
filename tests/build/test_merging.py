"""Two people, each with a copy of the project and a store folder, who share a registry."""

import shutil
import subprocess

import pyarrow as pa
import pytest

from featurestore import FeatureStore, Source
from featurestore.errors import DataError, DefinitionError
from tests.storage.project import write_project


class Person:
    def __init__(self, folder, store):
        self.folder, self.file, self.store = folder, write_project(folder), store

    def edit(self, old, new):
        text = self.file.read_text()
        assert old in text
        self.file.write_text(text.replace(old, new))

    def register(self, **options):
        changes = self.store.register(self.file, **options).changes
        return {change.name: change.action for change in changes if change.action != "unchanged"}


@pytest.fixture
def person(tmp_path):
    def arrive(name):
        store = FeatureStore(tmp_path / name / ".featurestore", registry=f"sqlite:///{tmp_path}/shared.db")
        return Person(tmp_path / name, store)

    return arrive


@pytest.fixture
def pair(person):
    ann, bob = person("ann"), person("bob")
    ann.register()
    assert bob.register() == {}
    return ann, bob


def formula(store):
    return store.show("doubled").settings["expr"]


@pytest.mark.parametrize("force", [False, True])
def test_a_definition_that_was_not_changed_here_never_undoes_a_colleagues_edit(pair, force, caplog):
    ann, bob = pair
    ann.edit("x * 2", "x * 3")
    ann.register()
    bob.edit("agg: sum", "agg: max")
    assert bob.register(force=force) == {"doubled": "behind", "spent": "changed", "large": "inherited"}
    assert "feature 'doubled' stays as it is in the store (doubled@2, changed by tester" in caplog.text
    assert bob.register() == {"doubled": "behind"}
    assert ann.register() == {"spent": "behind"}
    assert (formula(bob.store), ann.store.show("spent").settings["agg"]) == ("rows.x * 3", "max")
    bob.edit("x * 2", "x * 3")
    assert bob.register() == {}
    bob.edit("x * 3", "x * 2")
    assert bob.register()["doubled"] == "restored"


def test_a_definition_that_both_changed_is_refused_with_both_shown(pair):
    ann, bob = pair
    ann.edit("x * 2", "x * 3")
    ann.register()
    bob.edit("x * 2", "x * 4")
    bob.edit("agg: sum", "agg: max")
    before = bob.store.audit()
    with pytest.raises(DefinitionError, match=r"(?s)features.yaml:6: .*here: .*x \* 4.*store: .*x \* 3.*--force"):
        bob.register()
    assert bob.store.audit() == before
    assert bob.register(force=True)["doubled"] == "changed"
    assert formula(ann.store) == "rows.x * 4"


@pytest.mark.parametrize(("old", "new"), [("path: rows.csv", "path: moved.csv"), ("key: id", "owner: Ann, key: id")])
def test_what_no_hash_covers_is_merged_too(pair, old, new):
    ann, bob = pair
    shutil.copy(ann.folder / "rows.csv", ann.folder / "moved.csv")
    ann.edit(old, new)
    assert ann.register()["rows"] == "updated"
    assert bob.register()["rows"] == "behind"


def test_a_colleagues_edit_to_a_python_module_stays(pair):
    for each in pair:
        (each.folder / "own.py").write_text("def bump(x):\n    return x + 1\n")
        each.edit("\nfeatures:", "\nfeatures:\n  bumped: {transform: python, function: 'own:bump', input: rows.x}")
        each.edit("[doubled, common]", "[doubled, common, bumped]")
        each.register()
    (pair[0].folder / "own.py").write_text("def bump(x):\n    return x + 2\n")
    assert [each.register()["bumped"] for each in pair] == ["changed", "behind"]
    pair[1].edit("path: rows.csv", "path: rows.csv, nulls: [-1]")
    with pytest.raises(DefinitionError, match="'bumped' needs a new version"):
        pair[1].register()
    assert pair[0].store.fetch("small").to_arrow()["bumped"].to_pylist() == [3, 4, 7]


def test_only_whoever_archived_a_name_restores_it_with_an_unchanged_file(pair):
    ann, bob = pair
    ann.store.archive("small")
    assert bob.register() == {"small": "behind"}
    assert ann.register() == {"small": "restored"}


def test_a_frame_is_never_quietly_left_out(pair):
    ann, bob = (each.store for each in pair)
    for store, value in ((ann, 1), (bob, 2), (ann, 3)):
        store.register(Source("frame", data=pa.table({"v": [value]})))
    ann.register(Source("frame", data=pa.table({"v": [3]}), key="v"))
    with pytest.raises(DefinitionError, match="was changed in the store"):
        bob.register(Source("frame", data=pa.table({"v": [4]})))


def test_a_new_folder_can_edit_but_returns_to_an_earlier_version_only_by_force(pair, person):
    ann, cat = pair[0], person("cat")
    ann.edit("x * 2", "x * 3")
    ann.register()
    with pytest.raises(DefinitionError, match="'doubled' is an earlier version"):
        cat.register()
    cat.edit("x * 2", "x * 5")
    assert cat.register()["doubled"] == "changed"


def test_two_copies_of_a_project_that_share_one_store_folder_are_told_apart(store, tmp_path):
    ann, bob = Person(tmp_path / "ann", store), Person(tmp_path / "bob", store)
    for each in (ann, bob):
        each.edit("path: ", "path: ../ann/")
        each.register()
    ann.edit("x * 2", "x * 3")
    ann.register()
    assert bob.register() == {"doubled": "behind"}


def test_a_dry_run_and_the_log_show_old_beside_new(store, cli, tmp_path):
    (ann := Person(tmp_path, store)).register()
    (tmp_path / "rows.csv").rename(tmp_path / "moved.csv")
    ann.edit("rows.csv", "moved.csv")
    ann.edit("agg: sum", "agg: max, window: 7d")
    shown = [line.split() for line in cli("register", ann.file, "--dry-run").stdout.splitlines()]
    for line in (["path", "rows.csv", "moved.csv"], ["agg", "sum", "max"], ["window", "(not", "set)", "7d"]):
        assert line in shown
    ann.register()
    assert store.audit("rows")[-1].details["moved"] == [{"name": "path", "before": "rows.csv", "after": "moved.csv"}]
    assert "rows.csv → moved.csv" in cli("audit", "rows").stdout


@pytest.mark.parametrize("built", [False, True])
def test_a_dry_run_needs_no_data_that_the_store_has_a_snapshot_of(store, tmp_path, built, caplog):
    (ann := Person(tmp_path, store)).register()
    if built:
        store.build("large")
        store._backend.registry.ingests.delete(store._backend.registry.ingests.stale(()))
    for file in tmp_path.glob("*.csv"):
        file.unlink()
    ann.edit("x * 2", "x * 3")
    assert ann.register(dry_run=True) == {"doubled": "changed", "small": "inherited", "large": "inherited"}
    assert "last snapshot of 'payments' stands in" in caplog.text
    with pytest.raises(DataError, match="no file or folder"):
        ann.register()
    ann.edit("rows.x", "rows.y")
    with pytest.raises((DataError, DefinitionError), match="no column 'y'"):
        ann.register(dry_run=True)


def test_a_dry_run_where_the_data_is_still_refuses_a_wrong_path(store, tmp_path):
    (ann := Person(tmp_path, store)).register()
    ann.edit("rows.csv", "rwos.csv")
    with pytest.raises(DataError, match="no file or folder"):
        ann.register(dry_run=True)


def test_a_commit_is_marked_only_if_the_definitions_differ_from_it(store, cli, tmp_path):
    def git(*words):
        command = ["git", "-c", "user.name=t", "-c", "user.email=t@example.com", *words]
        return subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True).stdout.strip()

    ann = Person(tmp_path, store)
    git("init")
    git("add", "features.yaml")
    git("commit", "-m", "First")
    ann.register()
    assert store.audit()[-1].git_commit == (commit := git("rev-parse", "HEAD"))
    ann.edit("x * 2", "x * 3")
    ann.register()
    assert store.audit()[-1].git_commit == f"{commit}-dirty"
    assert f"{commit[:8]}-dirty" in cli("audit").stdout
