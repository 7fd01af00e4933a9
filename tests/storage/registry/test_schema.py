import shutil

import pytest
from alembic import command
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import MetaData, NullPool, create_engine, inspect, text

from featurestore import FeatureStore
from featurestore.errors import StoreError
from featurestore.storage.registry import database, schema
from featurestore.storage.registry.tables import REVISION, VERSION_TABLE, metadata
from tests.storage.project import LARGE, read_only, table, write_project

# It makes SQLite drop a table that others point at, which is the hardest thing that a migration does.
NEXT = """
import sqlalchemy as sa
from alembic import op

revision, down_revision = "next", "{previous}"

def upgrade():
    with op.batch_alter_table("fs_builds") as table:
        table.alter_column("mlflow_run", type_=sa.String(64))
"""


@pytest.fixture
def engine(registry):
    return create_engine(registry.database.url, poolclass=NullPool)


@pytest.fixture
def build(store, tmp_path):
    store.register(write_project(tmp_path))
    return store.build("large").build


def all_rows(engine):
    with engine.connect() as connection:
        rows = {name: connection.execute(each.select()).mappings().all() for name, each in metadata.tables.items()}
    return {name: sorted(map(dict, some), key=repr) for name, some in rows.items()}


def rewind(engine, revision):
    """Recreate the registry at `revision`, with as much of its data as that schema can hold."""
    rows = all_rows(engine)
    with engine.begin() as connection:
        metadata.drop_all(connection)
        connection.execute(text(f"DROP TABLE {VERSION_TABLE}"))
        command.upgrade(schema.alembic_config(connection), revision)
        (old := MetaData()).reflect(connection)
        for each in old.sorted_tables:
            for row in rows.get(each.name, []):
                connection.execute(each.insert(), {name: value for name, value in row.items() if name in each.c})


def add_next_revision(tmp_path, monkeypatch):
    """Act as the release after this one."""
    today, folder = schema.alembic_config, tmp_path / "migrations"
    shutil.copytree(today().get_main_option("script_location"), folder)
    (folder / "versions" / "next.py").write_text(NEXT.format(previous=REVISION))

    def config(connection=None):
        (changed := today(connection)).set_main_option("script_location", str(folder))
        return changed

    monkeypatch.setattr(schema, "alembic_config", config)
    for module in (schema, database):
        monkeypatch.setattr(module, "REVISION", "next")


@pytest.mark.parametrize("by_migrations", [False, True])
def test_a_new_registry_and_the_migrations_have_exactly_the_tables_that_the_code_uses(by_migrations, registry, engine):
    assert schema.revisions()[-1] == REVISION
    with registry.transaction():
        pass
    if by_migrations:
        rewind(engine, REVISION)
    with engine.connect() as connection:
        assert connection.scalars(text(f"SELECT version_num FROM {VERSION_TABLE}")).all() == [REVISION]
        options = {"version_table": VERSION_TABLE, "compare_server_default": True}
        assert compare_metadata(MigrationContext.configure(connection, opts=options), metadata) == []
        for name, each in metadata.tables.items():  # Alembic does not compare these
            assert inspect(connection).get_pk_constraint(name)["constrained_columns"] == each.primary_key.columns.keys()


@pytest.mark.parametrize("revision", schema.revisions())
def test_a_store_is_upgraded_from_each_revision_with_its_data(revision, store, engine, build, tmp_path, monkeypatch):
    events = store.audit()
    rewind(engine, revision)
    add_next_revision(tmp_path, monkeypatch)
    upgraded = FeatureStore(store.path)
    assert upgraded.audit() == events
    with engine.connect() as connection:
        assert connection.scalar(text(f"SELECT version_num FROM {VERSION_TABLE}")) == "next"
    assert table(upgraded, build) == LARGE
    assert upgraded.build("small").columns_reused == 2
    assert upgraded.verify()["ok"]


def make_newer(engine):
    with engine.begin() as connection:
        connection.execute(text(f"UPDATE {VERSION_TABLE} SET version_num = '9999'"))


def test_a_newer_store_is_refused_by_name_even_by_a_process_that_had_it_open(store, engine, build):
    make_newer(engine)
    before = all_rows(engine)
    for attempt in (lambda: FeatureStore(store.path).list("sets"), lambda: store.build("small")):
        with pytest.raises(StoreError, match=f"has schema 9999, from a newer release.*up to {REVISION}. Upgrade"):
            attempt()
    assert all_rows(engine) == before


@pytest.mark.slow
@pytest.mark.parametrize("store", ["sqlite"], indirect=True)
def test_a_newer_store_is_refused_by_name_without_write_access(store, engine, build):
    make_newer(engine)
    refused = read_only(store.path, "list", "sets")
    assert refused.returncode == 1
    assert "has schema 9999, from a newer release" in refused.stderr
