"""The registry's schema. A change here needs a migration, and a new `REVISION`."""

import json
from typing import Any

from sqlalchemy import (
    JSON,
    Boolean,
    Column,
    Connection,
    ForeignKey,
    Index,
    Integer,
    MetaData,
    Table,
    Text,
    TypeDecorator,
    UniqueConstraint,
)

REVISION = "0001"
# MLflow takes Alembic's default name, and may share the database. So do the tables' prefixes.
VERSION_TABLE = "featurestore_schema"

metadata = MetaData(
    naming_convention={
        "pk": "pk_%(table_name)s",
        "uq": "uq_%(table_name)s_%(column_0_N_name)s",
        "fk": "fk_%(table_name)s_%(column_0_name)s",
        "ix": "ix_%(table_name)s_%(column_0_name)s",
    }
)


class JsonObject(TypeDecorator[dict[str, Any]]):
    """A JSON column whose cells are objects. Any other value is damage."""

    impl = JSON
    cache_ok = True

    def process_result_value(self, value: Any, dialect: object) -> dict[str, Any]:
        if not isinstance(value, dict):
            raise json.JSONDecodeError("not an object", json.dumps(value), 0)
        return value


versions = Table(
    "fs_versions",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("kind", Text, nullable=False),
    Column("name", Text, nullable=False),
    Column("number", Integer, nullable=False),
    Column("hash", Text, nullable=False, index=True),
    Column("body", JsonObject, nullable=False),
    UniqueConstraint("name", "kind", "number"),
    UniqueConstraint("name", "kind", "hash"),
)

# Which versions each version reads. It repeats their bodies, so that the graph can be walked in SQL.
inputs = Table(
    "fs_inputs",
    metadata,
    Column("version_id", ForeignKey(versions.c.id), primary_key=True),
    Column("input_id", ForeignKey(versions.c.id), primary_key=True, index=True),
)

heads = Table(
    "fs_heads",
    metadata,
    Column("kind", Text, primary_key=True),
    Column("name", Text, primary_key=True),
    Column("version_id", ForeignKey(versions.c.id), nullable=False),
    Column("settings", JsonObject, nullable=False),
    Column("about", JsonObject, nullable=False),
    Column("location", JsonObject, nullable=False),
    Column("archived", Boolean, nullable=False),
)

builds = Table(
    "fs_builds",
    metadata,
    Column("id", Text, primary_key=True),
    Column("version_id", ForeignKey(versions.c.id), nullable=False, index=True),
    Column("manifest", JsonObject, nullable=False),
    Column("rows", JsonObject, nullable=False),
    Column("created_at", Text, nullable=False),
    # Nothing reads it. It stays, equal to `created_at`, so that a store of the first release needs no upgrade.
    Column("used_at", Text, nullable=False),
    Column("mlflow_run", Text),
)

# The builds that hold each fit and each column, by the hash of its inputs.
results = Table(
    "fs_results",
    metadata,
    Column("key", Text, primary_key=True),
    Column("build_id", ForeignKey(builds.c.id, ondelete="CASCADE"), primary_key=True, index=True),
)

# The users' MLflow runs that trained on each build. A row stays when its build is deleted.
runs = Table(
    "fs_runs",
    metadata,
    Column("build_id", Text, primary_key=True),
    Column("run_id", Text, primary_key=True, index=True),
    Column("tracking", Text, nullable=False),
    Column("models", Text, nullable=False),
    Column("linked_at", Text, nullable=False),
    Column("logged", Boolean, nullable=False),
)

# What came of reading each of the users' files, so that none is read twice.
ingests = Table(
    "fs_ingests",
    metadata,
    Column("key", Text, primary_key=True),
    Column("value", JsonObject, nullable=False),
)

events = Table(
    "fs_events",
    metadata,
    Column("sequence", Integer, primary_key=True, autoincrement=False),
    Column("at", Text, nullable=False),
    Column("author", Text, nullable=False),
    Column("action", Text, nullable=False),
    Column("kind", Text, nullable=False),
    Column("name", Text, nullable=False),
    Column("version", Integer, nullable=False),
    Column("hash", Text, nullable=False),
    Column("message", Text, nullable=False),
    Column("git_commit", Text),
    Column("details", JsonObject, nullable=False),
    Column("chain", Text, nullable=False),
    Index(None, "name"),
)


def create_tables(connection: Connection) -> None:
    """Make a new registry as the migrations would, without Alembic, whose import takes longer than a small build."""
    metadata.create_all(connection, checkfirst=False)
    connection.exec_driver_sql(
        f"CREATE TABLE {VERSION_TABLE} "
        f"(version_num VARCHAR(32) NOT NULL, CONSTRAINT {VERSION_TABLE}_pkc PRIMARY KEY (version_num))"
    )
    connection.exec_driver_sql(f"INSERT INTO {VERSION_TABLE} VALUES ('{REVISION}')")
