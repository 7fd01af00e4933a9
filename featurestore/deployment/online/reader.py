"""Features for a request, with history from the online store."""

import asyncio
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache
from typing import Any, NamedTuple, Self

from featurestore.deployment.bundle import bundle_of
from featurestore.deployment.online.publications import Current, Publications, set_named
from featurestore.deployment.online.retrieval import Retriever, check_servable
from featurestore.deployment.online.stores import Head
from featurestore.deployment.pipeline import Pipeline
from featurestore.durations import microseconds
from featurestore.errors import NotFoundError, about
from featurestore.expr.nodes import Type
from featurestore.sources.fields import FieldError
from featurestore.storage.backend import Backend

Row = Mapping[str, Any]
Time = datetime | str | None
# While a publication is pending, how many seconds pass before the audit log is asked about it again.
_RECHECK_SECONDS = 0.5


class Answer(NamedTuple):
    """The `features`, the `build` that computed them, and the time as of which their history was published.

    `features` is a dict for one row, and a list of them for several. A set with no history needs no publication.
    """

    features: Any
    build: str
    published_at: datetime | None


@dataclass(slots=True)
class _Loaded:
    """What a reader serves until the head moves or, if it has one, until the time `recheck`."""

    current: Current
    head: Head
    id: str
    retriever: Retriever
    recheck: float | None

    def is_due(self) -> bool:
        """Whether this request must ask the audit log. The others carry on meanwhile."""
        if self.recheck is None or (now := time.monotonic()) < self.recheck:
            return False
        self.recheck = now + _RECHECK_SECONDS
        return True


class OnlineFeatures:
    """Gives features from keys and raw fields, with history from the newest publication. Threads may share it.

    `choose` gives the pipeline to run on one of `publications`, and `max_staleness` is the greatest age to accept.
    Get one from `FeatureStore.online`:

        online = store.online("fraud", max_staleness="6h")
        online.get({"card": 17, "amount": 25.0}).features
    """

    def __init__(
        self, publications: Publications, choose: Callable[[Current], Pipeline], max_staleness: str | None = None
    ) -> None:
        self.store, self._publications, self._choose = publications.store, publications, choose
        with about("`max_staleness`"):
            self._max_staleness = None if max_staleness is None else microseconds(str(max_staleness))
        self._loading = threading.Lock()
        self._loaded = self._load(publications.current())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.store.close()

    @property
    def inputs(self) -> dict[str, Type]:
        """The keys and raw fields that a row must have, with their types."""
        return dict(self.retriever.fields.types)

    @property
    def retriever(self) -> Retriever:
        """The build and the publication that were last seen."""
        return self._loaded.retriever

    def get(self, row: Row, at: Time = None) -> Answer:
        """The features of one `row`. Its time is the one in its source's `time` column, else `at`, else now."""
        served, features = self._answer([row], at, False)
        return Answer(features[0], served.build, served.at)

    def get_many(self, rows: Sequence[Row], at: Time = None) -> Answer:
        """The features of a list of `rows`, all from one publication. `at` is as for `get`."""
        if not isinstance(rows, list | tuple):
            raise FieldError(f"rows must be a list of dicts, but this is of type {type(rows).__name__}.")
        served, features = self._answer(rows, at, True)
        return Answer(features, served.build, served.at)

    async def get_async(self, rows: Row | list[Row], at: Time = None) -> Answer:
        """`get` for a row, or `get_many` for a list, without holding up an event loop. Use it from one loop only."""
        many = isinstance(rows, list)
        while True:
            served = (loaded := self._loaded).retriever
            query = served.query(rows if isinstance(rows, list) else [rows], at, numbered=many)
            found = None if loaded.is_due() else await self.store.read_async(loaded.head, loaded.id, query.buckets)
            if found is not None:
                features = served.features(query, found)
                return Answer(features if many else features[0], served.build, served.at)
            await asyncio.to_thread(self._reload, loaded)

    async def current(self) -> Retriever:
        """The build and the publication that a request would get now."""
        if (loaded := self._loaded).is_due() or await self.store.read_async(loaded.head, loaded.id, []) is None:
            await asyncio.to_thread(self._reload, loaded)
        return self.retriever

    def _answer(self, rows: Sequence[Row], at: Time, numbered: bool) -> tuple[Retriever, list[dict[str, Any]]]:
        while True:
            served = (loaded := self._loaded).retriever
            query = served.query(rows, at, numbered=numbered)
            found = None if loaded.is_due() else self.store.read(loaded.head, loaded.id, query.buckets)
            if found is not None:
                return served, served.features(query, found)
            self._reload(loaded)

    def _reload(self, old: _Loaded) -> None:
        with self._loading:
            if self._loaded is old:
                self._loaded = self._load(self._publications.current(otherwise=old.current))

    def _load(self, current: Current) -> _Loaded:
        pipeline, name = self._choose(current), self._publications.name
        if not current.header and pipeline.needs.history:
            raise NotFoundError(f"{self.store} has no publication of '{name}'. Run `featurestore publish {name}`.")
        retriever = Retriever(pipeline, current.header, self._max_staleness)
        recheck = time.monotonic() + _RECHECK_SECONDS if current.is_provisional else None
        return _Loaded(current, current.head, current.id, retriever, recheck)


def open_online(backend: Backend, reference: str, max_staleness: str | None) -> OnlineFeatures:
    """A reader that follows the live build, if `reference` is a set's bare name, and else keeps to that one build."""
    publications = Publications(backend, name := set_named(backend, reference))
    pinned = None if reference == name else backend.find_build(reference).id

    @lru_cache(maxsize=1)
    def pipeline_of(build: str) -> Pipeline:
        if not (entry := backend.registry.builds.get(build)):
            raise NotFoundError(
                f"'{name}' was published from build {build}, which this store lacks. "
                "Publish it from this store, and give each store a Redis database of its own."
            )
        pipeline = Pipeline(bundle_of(backend.open(entry)))
        check_servable(pipeline.needs)
        return pipeline

    def choose(current: Current) -> Pipeline:
        live = current.header.build if current.header else publications.live_build(current.head)
        return pipeline_of(pinned or live or backend.find_build(name).id)

    return OnlineFeatures(publications, choose, max_staleness)
