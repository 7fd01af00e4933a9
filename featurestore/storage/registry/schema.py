"""Upgrading an older registry with Alembic."""

from pathlib import Path

from alembic import command
from alembic.config import Config
from alembic.script import ScriptDirectory
from sqlalchemy import Connection

from featurestore.storage.registry.tables import REVISION


def alembic_config(connection: Connection | None = None) -> Config:
    # A wheel holds the migrations inside the package; a checkout has them at its top.
    packaged = Path(__file__).with_name("migrations")
    folder = packaged if packaged.is_dir() else Path(__file__).parents[3] / "migrations"
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(folder).replace("%", "%%"))
    return config


def revisions() -> list[str]:
    """Every schema that this release knows, oldest first."""
    return [script.revision for script in ScriptDirectory.from_config(alembic_config()).walk_revisions()][::-1]


def upgrade(connection: Connection) -> None:
    """Bring the schema up to ours, inside the caller's transaction."""
    command.upgrade(alembic_config(connection), REVISION)
