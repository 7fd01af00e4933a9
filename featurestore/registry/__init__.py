"""The record of every version, build and event, in a SQL database."""

from contextlib import AbstractContextManager

from featurestore.registry.builds import Builds
from featurestore.registry.database import Database
from featurestore.registry.events import Events
from featurestore.registry.ingests import Ingests
from featurestore.registry.runs import Runs
from featurestore.registry.versions import Versions
from featurestore.settings import Settings


class Registry:
    def __init__(self, settings: Settings) -> None:
        self.database = Database(settings)
        self.versions = Versions(self.database)
        self.builds = Builds(self.database)
        self.runs = Runs(self.database)
        self.events = Events(self.database)
        self.ingests = Ingests(self.database)

    def transaction(self) -> AbstractContextManager[object]:
        """All or nothing, and one writer at a time. The first one creates the database."""
        return self.database.writing()
