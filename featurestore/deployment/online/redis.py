"""Redis as the online store. A publication is one hash, which is filled under another name and then renamed.

One command reads all that a request needs, so it cannot straddle a swap. Eviction takes a hash whole or not at all.
"""

import uuid
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import redis
import redis.asyncio
import redis.asyncio.retry
import redis.retry
from redis.backoff import NoBackoff

from featurestore.deployment.online.stores import OnlineStore, Records
from featurestore.errors import StoreError

# What a publisher that died has written expires this many seconds after its last write.
_ABANDONED = 3_600
# Redis serves nobody else during one command.
_RECORDS_PER_COMMAND = 1_000
# In seconds. The URL can override them.
_TIMEOUTS: dict[str, Any] = {"socket_connect_timeout": 1, "socket_timeout": 1, "timeout": 1}


class RedisStore(OnlineStore):
    def __init__(self, url: str, set_name: str) -> None:
        self._url = url
        # The braces keep both names in one slot of a cluster.
        self._name = f"featurestore:{{{set_name}}}"
        try:
            # The one retry replaces a connection that a restart has broken.
            retry = redis.retry.Retry(NoBackoff(), 1)
            pool = redis.BlockingConnectionPool.from_url(url, retry=retry, **_TIMEOUTS)
            pool.connection_class(**pool.connection_kwargs)  # refuses unknown options
            # An unescaped / ? or # in a password would make its start the host or the port.
            if "@" in url.partition("//")[2].lstrip().translate(str.maketrans("?#", "//")).partition("/")[2]:
                raise ValueError
        except (ValueError, TypeError, redis.RedisError):
            raise StoreError(
                "setting 'online' is not a Redis URL such as redis://user:password@host:6379/0. "
                "Percent-encode any punctuation in the password."
            ) from None
        self._client: Any = redis.Redis.from_pool(pool)
        self._address = pool.connection_kwargs

    def __str__(self) -> str:
        address = self._address
        where = address.get("path") or f"{address.get('host', 'localhost')}:{address.get('port', 6379)}"
        return f"Redis at {where}"

    def replace(self, batches: Iterable[Records]) -> None:
        partial, written = f"{self._name}:{uuid.uuid4().hex}", 0
        try:
            self._client.ping()
            for records in batches:
                self._add(partial, records)
                written += len(records)
            self._swap(partial, written)
        except redis.RedisError as error:
            raise self._failure(error) from None
        finally:
            with suppress(redis.RedisError):
                self._client.unlink(partial)

    def read(self, keys: Sequence[bytes]) -> list[bytes | None]:
        try:
            return list(self._client.execute_command("HMGET", self._name, *keys))
        except redis.RedisError as error:
            raise self._failure(error) from None

    async def read_async(self, keys: Sequence[bytes]) -> list[bytes | None]:
        try:
            return list(await self._async_client.execute_command("HMGET", self._name, *keys))
        except redis.RedisError as error:
            raise self._failure(error) from None

    def close(self) -> None:
        self._client.close()

    async def close_async(self) -> None:
        await self._async_client.aclose()
        self.close()

    @cached_property
    def _async_client(self) -> Any:
        retry = redis.asyncio.retry.Retry(NoBackoff(), 1)
        pool = redis.asyncio.BlockingConnectionPool.from_url(self._url, retry=retry, **_TIMEOUTS)
        return redis.asyncio.Redis.from_pool(pool)

    def _add(self, name: str, records: Records) -> None:
        for start in range(0, len(records), _RECORDS_PER_COMMAND):
            with self._client.pipeline() as together:
                together.hset(name, mapping=dict(records[start : start + _RECORDS_PER_COMMAND]))
                together.expire(name, _ABANDONED).execute()

    def _swap(self, partial: str, written: int) -> None:
        with self._client.pipeline() as together:
            together.watch(partial)
            if together.hlen(partial) != written:
                raise StoreError(f"{self} lost records, to a restart or for lack of memory. Publish again.")
            together.multi()
            # UNLINK frees the old hash in the background. RENAME alone would make every reader wait for that.
            together.unlink(self._name).rename(partial, self._name).persist(self._name).execute()

    def _failure(self, error: redis.RedisError) -> StoreError:
        reason = str(error).rpartition("caused error: ")[2].rstrip(".")  # what comes before quotes the records
        if password := self._address.get("password"):
            reason = reason.replace(password, "***")
        return StoreError(f"cannot use {self}: {reason}. Check the server, and the setting 'online'.")
