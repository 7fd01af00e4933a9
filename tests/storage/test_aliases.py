import json

import pytest

from featurestore import FeatureStore
from featurestore.errors import DefinitionError, NotFoundError, StoreError
from featurestore.storage.promotion import promote, roll_back
from tests.storage.project import SMALL, table, write_project


@pytest.fixture(params=["sqlite", pytest.param("postgresql", marks=pytest.mark.slow)])
def store(request, tmp_path, monkeypatch):
    if request.param == "postgresql":
        monkeypatch.setenv("FEATURESTORE_REGISTRY", request.getfixturevalue("postgres"))
    opened = FeatureStore(tmp_path / ".featurestore")
    opened.register(write_project(tmp_path))
    return opened


@pytest.fixture
def builds(store, tmp_path):
    """Three builds of `small`, of three, four and five rows."""
    made = [store.build("small").build]
    for day in (21, 22):
        with (tmp_path / "rows.csv").open("a") as file:
            file.write(f"2,2024-01-{day},3,b\n")
        made.append(store.build("small").build)
    return made


def test_an_alias_works_where_an_id_does_and_leaves_the_name_alone(store, builds, tmp_path):
    store.promote(builds[0], "prod")
    assert table(store, "small@prod") == SMALL
    assert store.show("set:small@prod").aliases == ["small@prod"]
    assert store.pipeline("small@prod").transform_row({"x": 1, "city": "b"}) == {"doubled": 2, "common": 1}
    assert store.diff("small@prod", builds[1]).causes == ["data"]
    assert store.explain("small@prod", "doubled", 0).build == builds[0]
    assert store.verify("small@prod").ok
    assert store.lineage("small@prod") == store.lineage(builds[0])
    assert store.report(tmp_path / "report.html").exists()
    assert store.promote("small", "canary").build == builds[2]
    assert store.show("small").aliases == {"canary": builds[2], "prod": builds[0]}
    assert [each.aliases for each in store.list("builds")] == [["small@prod"], [], ["small@canary"]]
    assert [list(each.aliases) for each in store.list("sets")] == [[], ["canary", "prod"]]


def test_going_back_again_keeps_going_back(store, builds):
    a, b, c = builds
    assert [store.promote(each, "prod").action for each in (a, b, b, c)][1:] == ["promoted", "unchanged", "promoted"]
    assert store.promote("small@prod", back=True, message="too slow").build == b
    store.promote(a, "prod")
    assert [store.promote("small@prod", back=True).build for _ in range(2)] == [b, a]
    with pytest.raises(NotFoundError, match=f"stood for no build before {a}"):
        store.promote("small@prod", back=True)
    moves = [(e.action, e.details["build"], e.message) for e in store.audit("small@prod") if e.kind == "alias"]
    assert moves[2:4] == [("promoted", c, ""), ("rolled back", b, "too slow")]
    assert len(moves) == sum(event.kind == "alias" for event in store.audit("small")) == 7
    assert [event.action for event in store.audit(c)][-3:] == ["built", "promoted", "rolled back"]
    assert store.verify().ok


@pytest.mark.parametrize("alias", ["2", "v2", "deadbeef", "abc123", "", "Prod", "a b", "x@y", "prod\n", "p" * 65])
def test_an_alias_is_a_word_that_cannot_be_mistaken_for_a_version_or_a_hash(store, alias):
    with pytest.raises(DefinitionError, match="alias"):
        store.promote(store.build("small").build, alias)


def test_an_unknown_or_removed_alias_is_refused_and_builds_nothing(store, builds):
    store.promote(builds[0], "prod")
    with pytest.raises(NotFoundError, match=r"no alias 'prdo'\. Did you mean 'prod'"):
        store.fetch("small@prdo")
    with pytest.raises(NotFoundError, match="An alias stands for a build that is already made"):
        store.build("small@prod")
    assert store.promote("small@prod", remove=True).previous == builds[0]
    with pytest.raises(NotFoundError, match="promote BUILD --as prod"):
        store.fetch("small@prod")
    store.promote(builds[1], "prod")
    with pytest.raises(NotFoundError, match="no build before"):
        store.promote("small@prod", back=True)


def test_an_aliased_build_is_deleted_only_by_force_and_the_alias_says_so(store, builds):
    a, b, c = builds
    for each in builds:
        store.promote(each, "prod")
    with pytest.raises(StoreError, match="used by alias small@prod"):
        store.gc(delete=c)
    store.gc(delete=[a, c], force=True)
    with pytest.raises(NotFoundError, match=f"small@prod is build {c}, which has been deleted"):
        store.fetch("small@prod")
    assert store.promote("small@prod", back=True).build == b
    with pytest.raises(NotFoundError, match=f"was build {a}, which has been deleted"):
        store.promote("small@prod", back=True)
    assert store.fetch("small@prod").build == b


def test_a_build_as_of_an_earlier_time_can_be_promoted_by_its_id(store, caplog):
    store.promote(store.build("small", as_of="2024-01-15").build, "backtest")
    assert "only what was known at 2024-01-15" in caplog.text
    assert table(store, "small@backtest")["doubled"] == [2, 4]


def test_an_alias_moves_only_while_its_build_is_ready(store, builds):
    backend, seen, answers = store._backend, [], iter([False, True])
    aliases = backend.registry.aliases
    store.promote(builds[0], "prod")
    before = aliases.last_move("small")

    def refuse(entry):
        raise StoreError("the online store is down")

    def prepare(entry):
        seen.append((entry.id, aliases.of_set("small")["prod"]))
        return lambda: next(answers)

    with pytest.raises(StoreError, match="is down"):
        promote(backend, backend.find_build(builds[1]), "prod", "", refuse)
    assert aliases.last_move("small") == before
    promote(backend, backend.find_build(builds[1]), "prod", "", prepare)
    assert seen == [(builds[1], builds[0])] * 2
    assert aliases.last_move("small") > before


def test_two_rollbacks_at_once_go_back_one_step(store, builds):
    for each in builds:
        store.promote(each, "prod")

    def overtaken(entry):
        store.promote("small@prod", back=True)
        return lambda: True

    with pytest.raises(StoreError, match="has just been moved"):
        roll_back(store._backend, "small@prod", "", overtaken)
    assert store.fetch("small@prod").build == builds[1]


def test_the_command_promotes_and_the_listings_show_it(cli, builds):
    assert cli("promote", builds[0][:8], "--as", "prod").stdout == f"small@prod is build {builds[0]}.\n"
    cli("promote", builds[1], "--as", "prod")
    assert json.loads(cli("promote", "small@prod", "--back", "--json").stdout)["build"] == builds[0]
    for command in (["list", "builds"], ["show", builds[0]], ["audit"]):
        assert "small@prod" in cli(*command).stdout
    assert "exactly one of" in cli("promote", builds[0], code=1).stderr
