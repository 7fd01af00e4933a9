"""Redis, alone or as a cluster, as the online store.

The live publication is the hash `featurestore:{SET}`, and a new one is filled under another name and then renamed.
Each holds a copy of the head, so one command reads all that a request needs, and eviction takes both or neither.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property, lru_cache
from typing import Any
from urllib.parse import parse_qsl, urlencode

import redis
import redis.asyncio
import redis.asyncio.retry
import redis.retry
from redis.backoff import NoBackoff
from redis.exceptions import RedisClusterException

from featurestore.deployment.online.stores import Batch, Found, Head, OnlineStore
from featurestore.errors import StoreError

_HEAD = b"head"
# What a publisher that died has written expires this many seconds after its last write.
_ABANDONED = 3_600
# Redis serves nobody else during one command.
_BUCKETS_PER_COMMAND = 1_000
# In seconds. The URL can override them.
_TIMEOUTS: dict[str, Any] = {"socket_connect_timeout": 1, "socket_timeout": 1}
_WAIT_FOR_CONNECTION = 1
# A cluster's client refuses a request, and does not wait, when it has no connection to spare.
_CLUSTER_CONNECTIONS = 2**16
_FAILURES = (redis.RedisError, RedisClusterException)


class RedisStore(OnlineStore):
    """One set's publications in the Redis at `url`, which may name any node of a cluster."""

    def __init__(self, url: str, set_name: str) -> None:
        # Buckets are bytes, whatever other programs that share the URL want.
        address, _, query = url.partition("?")
        self._url = f"{address}?{urlencode([pair for pair in parse_qsl(query) if pair[0] != 'decode_responses'])}"
        # The braces keep all of a set's names in one slot of a cluster.
        self._live = f"featurestore:{{{set_name}}}"
        self._sizes: dict[str, int] = {}
        # The one retry replaces a connection that a restart has broken.
        self._options = _TIMEOUTS | {"retry": redis.retry.Retry(NoBackoff(), 1)}
        try:
            pool = redis.BlockingConnectionPool.from_url(self._url, timeout=_WAIT_FOR_CONNECTION, **self._options)
            pool.connection_class(**pool.connection_kwargs)  # refuses unknown options
            # An unescaped / ? or # in a password would make its start the host or the port.
            if "@" in url.partition("//")[2].lstrip().translate(str.maketrans("?#", "//")).partition("/")[2]:
                raise ValueError
        except (ValueError, TypeError, redis.RedisError):
            raise StoreError(
                "setting 'online' is not a Redis URL such as redis://user:password@host:6379/0. "
                "Percent-encode any punctuation in the password."
            ) from None
        self._node: Any = redis.Redis.from_pool(pool)
        self._address = pool.connection_kwargs

    def __str__(self) -> str:
        address = self._address
        where = address.get("path") or f"{address.get('host', 'localhost')}:{address.get('port', 6379)}"
        return f"Redis at {where}" + (f"/{address['db']}" if address.get("db") else "")

    def head(self) -> Head:
        with self._translating():
            return _parsed(self._client.hget(self._live, _HEAD))

    def write(self, id: str, batches: Iterable[Batch]) -> None:
        name, self._sizes[id] = self._staged(id), 0
        with self._translating():
            for batch in batches:
                for start in range(0, len(batch), _BUCKETS_PER_COMMAND):
                    with self._client.pipeline(transaction=True) as together:
                        together.hset(name, mapping=dict(batch[start : start + _BUCKETS_PER_COMMAND]))
                        together.expire(name, _ABANDONED)
                        together.execute()
                self._sizes[id] += len(batch)

    def discard(self, id: str) -> None:
        with self._translating():
            self._client.unlink(self._staged(id))

    def move_head(self, old: Head, new: Head) -> bool:
        before, after = self._staged(old.pending), self._staged(new.pending)
        with self._translating(), suppress(redis.WatchError), self._client.pipeline(transaction=True) as together:
            together.watch(self._live, before, after)
            if _parsed(together.hget(self._live, _HEAD)) != old:
                return False
            if new.pending and together.hlen(after) != self._sizes[new.pending]:
                raise StoreError(f"{self} lost records, to a restart or for lack of memory. Publish again.")
            promote = new.live != old.live and together.exists(before)
            together.multi()
            # UNLINK frees a hash in the background. RENAME alone would make every reader wait for that.
            together.unlink(before if new.live == old.live else self._live)
            if promote:
                together.execute_command("RENAME", before, self._live)  # a cluster's pipeline blocks `rename`
            together.hset(self._live, _HEAD, str(new))
            if new.pending:
                together.hset(after, _HEAD, str(new))
                together.persist(after)
            together.execute()
            return True
        return False

    def read(self, head: Head, id: str, buckets: Sequence[int]) -> Found:
        try:
            found = self._client.execute_command("HMGET", self._name(head, id), _HEAD, *buckets)
        except _FAILURES as error:
            raise self._failure(error) from None
        return found[1:] if _parsed(found[0]) == head else None

    async def read_async(self, head: Head, id: str, buckets: Sequence[int]) -> Found:
        try:
            found = await self._async_client.execute_command("HMGET", self._name(head, id), _HEAD, *buckets)
        except _FAILURES as error:
            raise self._failure(error) from None
        return found[1:] if _parsed(found[0]) == head else None

    def close(self) -> None:
        vars(self).pop("_client", self._node).close()
        self._node.close()

    async def close_async(self) -> None:
        if client := vars(self).pop("_async_client", None):
            await client.aclose()
        self.close()

    @cached_property
    def _client(self) -> Any:
        hello = self._node.execute_command("HELLO")  # which, unlike INFO, every user may send
        if b"cluster" not in (hello.values() if isinstance(hello, dict) else hello):
            return self._node
        return redis.RedisCluster.from_url(self._url, max_connections=_CLUSTER_CONNECTIONS, **self._options)

    @cached_property
    def _async_client(self) -> Any:
        options = _TIMEOUTS | {"retry": redis.asyncio.retry.Retry(NoBackoff(), 1)}
        if self._client is not self._node:
            return redis.asyncio.RedisCluster.from_url(self._url, max_connections=_CLUSTER_CONNECTIONS, **options)
        pool = redis.asyncio.BlockingConnectionPool.from_url(self._url, timeout=_WAIT_FOR_CONNECTION, **options)
        return redis.asyncio.Redis.from_pool(pool)

    def _staged(self, id: str) -> str:
        return f"{self._live}:{id}"

    def _name(self, head: Head, id: str) -> str:
        return self._live if id == head.live else self._staged(id)

    @contextmanager
    def _translating(self) -> Iterator[None]:
        try:
            yield
        except _FAILURES as error:
            raise self._failure(error) from None

    def _failure(self, error: Exception) -> StoreError:
        reason = str(error).rpartition("caused error: ")[2].rstrip(".")  # what comes before quotes the records
        if password := self._address.get("password"):
            reason = reason.replace(password, "***")
        return StoreError(f"cannot use {self}: {reason}. Check the server, and the setting 'online'.")


@lru_cache(maxsize=64)
def _parsed(head: bytes | None) -> Head:
    return Head.parse((head or b"").decode(errors="replace"))
