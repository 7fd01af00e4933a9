"""What an online store does: it holds one publication for each set, and swaps it for the next in one step."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence

from featurestore.errors import StoreError
from featurestore.settings import Settings

Records = Sequence[tuple[bytes, bytes]]


class OnlineStore(ABC):
    """One set's place in a store. Its `str` says where that is, without credentials. Threads may share it."""

    @abstractmethod
    def replace(self, batches: Iterable[Records]) -> None:
        """Make these the only records. Until that is complete, and if it never is, readers see the old ones."""

    @abstractmethod
    def read(self, keys: Sequence[bytes]) -> list[bytes | None]:
        """The value of each key, all from one publication."""

    async def read_async(self, keys: Sequence[bytes]) -> list[bytes | None]:
        """`read`, for an event loop. A store that has to wait for a network overrides it."""
        return self.read(keys)

    @abstractmethod
    def close(self) -> None: ...

    async def close_async(self) -> None:
        self.close()


def open_store(settings: Settings, set_name: str) -> OnlineStore:
    if settings.online in (None, "embedded"):
        from featurestore.deployment.online.embedded import EmbeddedStore

        return EmbeddedStore(settings.home / "online" / f"{set_name}.sqlite")
    if not settings.online or not settings.online.startswith(("redis://", "rediss://", "unix://")):
        raise StoreError("setting 'online' is neither `embedded` nor a URL such as redis://host:6379/0.")
    try:
        from featurestore.deployment.online.redis import RedisStore
    except ModuleNotFoundError:
        raise StoreError(
            "setting 'online' names Redis, whose client is not installed. Run `pip install redis`."
        ) from None
    return RedisStore(settings.online, set_name)
