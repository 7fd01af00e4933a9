"""Which of the users' MLflow runs trained on which builds."""

from collections.abc import Collection
from dataclasses import dataclass

from sqlalchemy import ColumnElement, insert, select, update

from featurestore.storage.registry.database import Database
from featurestore.storage.registry.tables import runs


@dataclass(frozen=True)
class LinkedRun:
    """A link outlives its build, so that a model can still say what it was trained on."""

    build_id: str
    run_id: str
    # The tracking store that holds the run, and the one that holds its models: see `tracking.address`.
    tracking: str
    models: str
    linked_at: str
    # Whether the run itself has been given its input and tags.
    logged: bool = False

    @property
    def uri(self) -> str:
        return f"runs:/{self.run_id}"


class Runs:
    def __init__(self, database: Database) -> None:
        self._database = database

    def of_build(self, build_id: str) -> list[LinkedRun]:
        """Oldest first. The run that logs the build itself is not among them."""
        return self._where(runs.c.build_id == build_id)

    def of_builds(self, build_ids: Collection[str]) -> list[LinkedRun]:
        wanted = set(build_ids)
        return [link for link in self._where() if link.build_id in wanted]

    def of_run(self, run_id: str) -> list[LinkedRun]:
        return self._where(runs.c.run_id == run_id)

    def all(self) -> list[LinkedRun]:
        return self._where()

    def get(self, build_id: str, run_id: str) -> LinkedRun | None:
        return next(iter(self._where(runs.c.build_id == build_id, runs.c.run_id == run_id)), None)

    def add(self, link: LinkedRun) -> None:
        with self._database.writing() as connection:
            connection.execute(insert(runs).values(**vars(link)))

    def mark_logged(self, link: LinkedRun) -> None:
        with self._database.writing() as connection:
            connection.execute(update(runs).filter_by(build_id=link.build_id, run_id=link.run_id).values(logged=True))

    def _where(self, *conditions: ColumnElement[bool]) -> list[LinkedRun]:
        query = select(runs).where(*conditions).order_by(runs.c.linked_at)
        return [LinkedRun(**row._asdict()) for row in self._database.rows(query)]
