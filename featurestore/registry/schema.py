"""Creating and upgrading the registry with Alembic."""

from pathlib import Path

from alembic import command
from alembic.config import Config
from alembic.script import ScriptDirectory
from sqlalchemy import Connection

from featurestore.errors import StoreError
from featurestore.registry.tables import REVISION


def alembic_config(connection: Connection) -> Config:
    # A wheel holds the migrations inside the package; a checkout has them at its top.
    packaged = Path(__file__).with_name("migrations")
    folder = packaged if packaged.is_dir() else Path(__file__).parents[2] / "migrations"
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(folder).replace("%", "%%"))
    return config


def upgrade(connection: Connection, found: str | None, store: str) -> None:
    """Bring the schema from `found` to ours, inside the caller's transaction."""
    config = alembic_config(connection)
    if found and found not in {script.revision for script in ScriptDirectory.from_config(config).walk_revisions()}:
        raise StoreError(
            f"the store at {store} has schema {found}, from a newer release than this one, which knows up to "
            f"{REVISION}. Upgrade featurestore."
        )
    command.upgrade(config, REVISION)
