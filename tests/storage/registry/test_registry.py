import sys
import traceback
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from featurestore import FeatureStore
from featurestore.errors import NotFoundError, StoreError
from featurestore.storage.registry.events import Event
from tests.storage.project import LARGE, ROWS, table, write_project
from tests.storage.servers import PASSWORD, closed_port

EVENT = Event(author="Zoë", action="created", kind="feature", name="f", version=1, hash="ab" * 32)


@pytest.fixture
def project(store, tmp_path):
    store.register(write_project(tmp_path))


def redefine(store, expr, name="doubled"):
    return store.register({"features": {name: {"transform": "formula", "expr": expr}}})


def test_a_new_registry_reads_as_empty_and_reading_does_not_create_it(store, registry):
    assert (store.list("features"), store.list("builds"), store.audit()) == ([], [], [])
    assert not registry.database.exists() and not store.path.exists()


def test_a_first_transaction_that_fails_creates_nothing(store, registry):
    with pytest.raises(KeyboardInterrupt), registry.transaction():
        registry.events.append([EVENT])
        raise KeyboardInterrupt
    assert not registry.database.exists() and not store.path.exists()


def test_a_transaction_sees_its_own_writes_and_others_do_not_until_it_commits(store, registry):
    other = FeatureStore(store.path)._backend.registry
    registry.events.append([EVENT])
    with registry.transaction():
        registry.events.append([EVENT])
        assert (len(registry.events.all()), len(other.events.all())) == (2, 1)
    assert len(other.events.all()) == 2


def test_writers_in_threads_make_one_unbroken_chain_of_what_they_wrote(registry):
    details = {"z": 1e-7, "a": [2**63, 1.0, None], "text": "名前 \x00 '%s' :x"}
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: registry.events.append([replace(EVENT, version=n, details=details)]), range(12)))
    events = registry.events.all()
    assert [event.sequence for event in events] == list(range(1, 13))
    assert sorted(event.version for event in events) == list(range(12))
    assert all(repr(event.details) == repr(details) for event in events)
    chains = [event.chain for event in events]
    assert [event.chained_to(before) for event, before in zip(events, ["", *chains], strict=False)] == chains


def test_versions_are_found_by_name_number_and_hash(store, registry, project):
    first = registry.versions.find("doubled")
    redefine(store, "rows.x * 3")
    assert [registry.versions.find(name).number for name in ("doubled", "set:large", "common")] == [2, 2, 1]
    for reference in ("doubled@1", f"doubled@{first.key.hash[:8]}", first.key.hash[:8]):
        assert registry.versions.find(reference) == first
    redefine(store, "rows.x * 2")
    assert registry.versions.find("doubled") == first
    with pytest.raises(NotFoundError, match=r"no version 3\. Its versions run from 1 to 2"):
        registry.versions.find("doubled@3")


def test_names_are_listed_in_one_order_on_every_database(store, project):
    for name in ("b_z", "ba", "Z"):
        redefine(store, "rows.x + 1", name)
    assert [row["name"] for row in store.list("features")] == ["Z", "b_z", "ba", "common", "doubled", "spent"]


def test_the_graph_is_walked_both_ways(registry, project):
    versions = registry.versions
    upstream = [version.key.name for version in versions.upstream([versions.find("small").key])]
    assert (upstream[0], sorted(upstream[1:3]), upstream[3:]) == ("rows", ["common", "doubled"], ["small"])
    downstream = versions.downstream([versions.find("payments").key])
    assert [version.key.name for version in downstream] == ["payments", "spent", "large"]


def test_a_sets_name_stands_for_the_build_that_it_last_gave(store, registry, project, tmp_path):
    builds = []
    for rows in (ROWS, ROWS.replace(",5,", ",6,"), ROWS):
        (tmp_path / "rows.csv").write_text(rows)
        builds.append(store.build("large").build)
        assert store.pipeline("large").build == builds[-1]
    assert [entry.id for entry in registry.builds.all()] == builds[:2]
    assert table(store, builds[0][:8]) == LARGE


def test_a_deleted_build_offers_nothing_for_reuse(store, registry, project):
    data = store.fetch("small")
    keys = [column.key for column in data.stored.manifest.columns]
    assert registry.builds.holding(keys) == [data.build]
    store.gc(delete=data.build)
    assert registry.builds.holding(keys) == []
    assert store.build("small").columns_reused == 0


def test_ingests_are_replaced_and_go_stale_with_their_file(registry):
    registry.ingests.save({"a": {"learned": 1, "file": "one"}, "b": {"learned": 2, "file": "two"}})
    registry.ingests.save({"a": {"learned": [3], "file": "three"}})
    assert [registry.ingests.get(key) for key in "abc"] == [[3], 2, None]
    assert registry.ingests.stale({"one", "two"}) == ["a"]


def refusal(url):
    with pytest.raises(StoreError) as caught:
        FeatureStore(registry=url).list("features")
    text = "".join(traceback.format_exception(caught.value))
    assert "sesame" not in text
    return text


@pytest.mark.parametrize(
    ("url", "reason"),
    [
        ("postgresql://u:{password}@127.0.0.1:{port}/db", "cannot use the registry at postgresql://u:***@127.0.0.1"),
        ("postgres://u@127.0.0.1:{port}/db?password={password}", "Connection refused"),
        ("postgresql://u:a@{password}@127.0.0.1:{port}/db", "write it as %40"),
        ("mysql://u:{password}@127.0.0.1:{port}/db", "must be a PostgreSQL database or a SQLite file"),
        ("sqlite://", "must be a PostgreSQL database or a SQLite file"),
        ("password={password}", "is not a SQLAlchemy URL"),
    ],
)
def test_a_registry_that_cannot_be_used_is_refused_without_its_password(url, reason):
    with closed_port() as port:
        assert reason in refusal(url.format(password=PASSWORD, port=port))


@pytest.mark.slow
def test_a_wrong_password_is_refused_without_being_shown(postgres):
    assert "password authentication failed" in refusal(postgres.replace(PASSWORD, f"{PASSWORD}-wrong"))


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "psycopg", None)
    with closed_port() as port:
        assert "pip install 'psycopg[binary]'" in refusal(f"postgresql://127.0.0.1:{port}/db")


def test_text_that_is_not_utf8_is_refused_and_stores_nothing(store, tmp_path):
    with pytest.raises(StoreError, match="only UTF-8 text"):
        store.register(write_project(tmp_path), message="caf\udce9")
    assert store.audit() == []
