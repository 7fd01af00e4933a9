"""Redis, alone or as a cluster, as the online store.

A set's live publication is the hash `featurestore:{SET}`, and a new one is filled under another name and then renamed.
Each holds a copy of the head, so one command reads all that a request needs, and eviction takes both or neither. Each
segment is a hash too. A source's feed is the stream `featurestore:{SOURCE}:entries`, with hashes beside it.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property, lru_cache
from itertools import chain
from typing import Any
from urllib.parse import parse_qsl, urlencode

import redis
import redis.asyncio
import redis.asyncio.retry
import redis.retry
from redis.backoff import NoBackoff
from redis.exceptions import RedisClusterException

from featurestore.deployment.online.feeds import PUSHED, Feed, FeedState, LayoutChangedError, next_number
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

# Redis runs a script with nothing in between. Lua can pass only so many arguments, so `each` takes a range in slices.
_SLICES = """
local function each(first, last, work)
    for from = first, last, 1000 do work(from, math.min(from + 999, last)) end
end
local function hold(key, from, to, count, old)
    local fields = {}
    for at = from, to do
        fields[#fields + 1] = ARGV[at]
        fields[#fields + 1] = (old[at - from + 1] or '') .. ARGV[at + count]
    end
    redis.call('HSET', key, unpack(fields))
end
"""
# The keys: a generation. The arguments: names, and then as many states.
_HOLD = f"""{_SLICES}
each(1, #ARGV / 2, function(from, to)
    hold(KEYS[1], from, to, #ARGV / 2, redis.call('HMGET', KEYS[1], unpack(ARGV, from, to)))
end)
"""
# The keys: the feed, its entries, and the index's two parts. The arguments: the revision, a number, the entry and a
# count; so many names and as many states; and then pairs of a name and what is assumed.
_APPEND = f"""{_SLICES}
local feed = redis.call('HMGET', KEYS[1], 'revision', 'last')
if feed[1] ~= ARGV[1] then return false end
local count, assumed, pushed, surprises = tonumber(ARGV[4]), {{}}, {{}}, {{}}
for at = 5 + 2 * count, #ARGV, 2 do assumed[ARGV[at]] = ARGV[at + 1] end
each(5, 4 + count, function(from, to)
    local stored = redis.call('HMGET', KEYS[3], unpack(ARGV, from, to))
    pushed[from] = redis.call('HMGET', KEYS[4], unpack(ARGV, from, to))
    for at = from, to do
        local held = (stored[at - from + 1] or '') .. (pushed[from][at - from + 1] or '')
        if held ~= '' and held ~= assumed[ARGV[at]] then surprises[#surprises + 1] = {{ARGV[at], held}} end
    end
end)
if #surprises > 0 then return surprises end
local number = string.format('%.0f', math.max((feed[2] or 0) + 1, ARGV[2]))
redis.call('XADD', KEYS[2], number .. '-0', 'rows', ARGV[3])
redis.call('HSET', KEYS[1], 'last', number)
each(5, 4 + count, function(from, to) hold(KEYS[4], from, to, count, pushed[from]) end)
return surprises
"""
# The keys: the feed, and what the change frees. The arguments: the old revision, and then fields with their values.
_SET_LAYOUT = """
if (redis.call('HGET', KEYS[1], 'revision') or '') ~= ARGV[1] then return 0 end
redis.call('HSET', KEYS[1], unpack(ARGV, 2))
for at = 2, #KEYS do redis.call('UNLINK', KEYS[at]) end
return 1
"""
# The keys: the feed and its entries. The argument: the last number to free.
_TRIM = """
if tonumber(ARGV[1]) <= tonumber(redis.call('HGET', KEYS[1], 'trimmed') or 0) then return end
redis.call('HSET', KEYS[1], 'trimmed', ARGV[1])
redis.call('XTRIM', KEYS[2], 'MINID', ARGV[1] .. '-1')
"""


class _Client:
    """The Redis at `url`, which may name any node of a cluster, for the set or the source with this `name`."""

    def __init__(self, url: str, name: str) -> None:
        # Buckets are bytes, whatever other programs that share the URL want.
        address, _, query = url.partition("?")
        self._url = f"{address}?{urlencode([pair for pair in parse_qsl(query) if pair[0] != 'decode_responses'])}"
        # The braces keep all that belongs to one set or source in one slot of a cluster.
        self._key = f"featurestore:{{{name}}}"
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

    def close(self) -> None:
        vars(self).pop("_client", self._node).close()
        self._node.close()

    def _command(self, *arguments: object) -> Any:
        try:
            return self._client.execute_command(*arguments)
        except _FAILURES as error:
            raise self._failure(error) from None

    @cached_property
    def _client(self) -> Any:
        hello = self._node.execute_command("HELLO")  # which, unlike INFO, every user may send
        if b"cluster" not in (hello.values() if isinstance(hello, dict) else hello):
            return self._node
        return redis.RedisCluster.from_url(self._url, max_connections=_CLUSTER_CONNECTIONS, **self._options)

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


class RedisStore(_Client, OnlineStore):
    """One set's publications in Redis."""

    def __init__(self, url: str, set_name: str) -> None:
        super().__init__(url, set_name)
        self._sizes: dict[str, int] = {}

    def head(self) -> Head:
        return _parsed(self._command("HGET", self._key, _HEAD))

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
        self._command("UNLINK", self._staged(id))

    def move_head(self, old: Head, new: Head) -> bool:
        before, added = self._staged(old.pending), new.ids - old.ids
        with self._translating(), suppress(redis.WatchError), self._client.pipeline(transaction=True) as together:
            together.watch(self._key, before, *map(self._staged, added))
            if _parsed(together.hget(self._key, _HEAD)) != old:
                return False
            if any(together.hlen(self._staged(id)) != self._sizes[id] for id in added):
                raise StoreError(f"{self} lost records, to a restart or for lack of memory. Publish again.")
            promote = new.live != old.live and together.exists(before)
            together.multi()
            # UNLINK frees a hash in the background. RENAME alone would make every reader wait for that.
            for id in old.ids - new.ids:
                together.unlink(self._name(old, id))
            if promote:
                together.execute_command("RENAME", before, self._key)  # a cluster's pipeline blocks `rename`
            together.hset(self._key, _HEAD, str(new))
            if new.pending:
                together.hset(self._staged(new.pending), _HEAD, str(new))
            for id in added:
                together.persist(self._staged(id))
            together.execute()
            return True
        return False

    def read(self, head: Head, id: str, buckets: Sequence[int]) -> Found:
        found = self._command("HMGET", self._name(head, id), _HEAD, *buckets)
        return found[1:] if _parsed(found[0]) == head else None

    async def read_async(self, head: Head, id: str, buckets: Sequence[int]) -> Found:
        try:
            found = await self._async_client.execute_command("HMGET", self._name(head, id), _HEAD, *buckets)
        except _FAILURES as error:
            raise self._failure(error) from None
        return found[1:] if _parsed(found[0]) == head else None

    def read_segment(self, id: str, buckets: Sequence[int]) -> list[bytes | None]:
        return list(self._command("HMGET", self._staged(id), *buckets))

    async def close_async(self) -> None:
        if client := vars(self).pop("_async_client", None):
            await client.aclose()
        self.close()

    @cached_property
    def _async_client(self) -> Any:
        options = _TIMEOUTS | {"retry": redis.asyncio.retry.Retry(NoBackoff(), 1)}
        if self._client is not self._node:
            return redis.asyncio.RedisCluster.from_url(self._url, max_connections=_CLUSTER_CONNECTIONS, **options)
        pool = redis.asyncio.BlockingConnectionPool.from_url(self._url, timeout=_WAIT_FOR_CONNECTION, **options)
        return redis.asyncio.Redis.from_pool(pool)

    def _staged(self, id: str) -> str:
        return f"{self._key}:{id}"

    def _name(self, head: Head, id: str) -> str:
        return self._key if id == head.live else self._staged(id)


class RedisFeed(_Client, Feed):
    """One source's feed in Redis."""

    def __init__(self, url: str, name: str) -> None:
        super().__init__(url, name)
        self.name, self._feed, self._stream = name, f"{self._key}:feed", f"{self._key}:entries"
        # The revision of the last push, and its generation.
        self._generation = "", ""

    def state(self) -> FeedState:
        id, revision, trimmed, last = self._command("HMGET", self._feed, *FeedState._fields)
        return FeedState((id or b"").decode(), (revision or b"").decode(), int(trimmed or 0), int(last or 0))

    def layout(self) -> bytes:
        return self._command("HGET", self._feed, "layout") or b""

    def set_layout(self, old_revision: str, id: str, revision: str, generation: str, layout: bytes) -> bool:
        old = self._current_generation()
        # A feed that is new may find the remains of one that was evicted.
        freed = [self._held(old)] * (old != generation) if old_revision else [self._stream, self._held(PUSHED)]
        fields = ("id", id, "revision", revision, "generation", generation, "layout", layout)
        return bool(self._run(_SET_LAYOUT, [self._feed, *freed], old_revision, *fields))

    def hold(self, generation: str, states: Sequence[tuple[bytes, bytes]]) -> None:
        joined: dict[bytes, bytes] = {}
        for name, state in states:
            joined[name] = joined.get(name, b"") + state
        self._run(_HOLD, [self._held(generation)], *joined, *joined.values())

    def append(
        self, revision: str, entry: bytes, states: Mapping[bytes, bytes], assumed: Mapping[bytes, bytes]
    ) -> dict[bytes, bytes]:
        known, generation = self._generation
        if known != revision:  # if this is already a later revision's, the script says so
            _, generation = self._generation = revision, self._current_generation()
        keys = [self._feed, self._stream, self._held(generation), self._held(PUSHED)]
        lists = (*states, *states.values(), *chain.from_iterable(assumed.items()))
        if (surprises := self._run(_APPEND, keys, revision, next_number(), entry, len(states), *lists)) is None:
            raise LayoutChangedError
        return dict(surprises)

    def trim(self, through: int) -> None:
        self._run(_TRIM, [self._feed, self._stream], through)

    def forget(self, names: Sequence[bytes]) -> None:
        for start in range(0, len(names), _BUCKETS_PER_COMMAND):
            self._command("HDEL", self._held(PUSHED), *names[start : start + _BUCKETS_PER_COMMAND])

    def _entries(self, after: int, most: int) -> list[tuple[int, bytes]]:
        found = self._command("XRANGE", self._stream, f"{after}-1", "+", "COUNT", most)
        return [(int(id.partition(b"-")[0]), fields[b"rows"]) for id, fields in found]

    def _current_generation(self) -> str:
        return str((self._command("HGET", self._feed, "generation") or b"").decode())

    def _held(self, generation: str) -> str:
        return f"{self._key}:held:{generation}"

    def _run(self, script: str, keys: Sequence[str], *arguments: object) -> Any:
        return self._command("EVAL", script, len(keys), *keys, *arguments)


@lru_cache(maxsize=64)
def _parsed(head: bytes | None) -> Head:
    return Head.parse((head or b"").decode(errors="replace"))
