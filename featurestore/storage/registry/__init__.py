"""The record of every version, build and event, in a SQL database."""

from contextlib import AbstractContextManager

from featurestore.settings import Settings
from featurestore.storage.registry.aliases import Aliases
from featurestore.storage.registry.builds import Builds, LinkedRuns
from featurestore.storage.registry.database import Database
from featurestore.storage.registry.events import AuditLog
from featurestore.storage.registry.ingests import Ingests
from featurestore.storage.registry.versions import Versions


class Registry:
    def __init__(self, settings: Settings) -> None:
        self.database = Database(settings)
        self.versions = Versions(self.database)
        self.aliases = Aliases(self.database)
        self.builds = Builds(self.database, self.aliases)
        self.runs = LinkedRuns(self.database)
        self.events = AuditLog(self.database)
        self.ingests = Ingests(self.database)

    def transaction(self) -> AbstractContextManager[object]:
        """All or nothing, and one writer at a time. The first one creates the database."""
        return self.database.writing()
