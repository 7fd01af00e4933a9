"""Features for a request, with history from the online store."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache
from typing import Any, NamedTuple, Self, TypeVar

from featurestore.deployment.bundle import bundle_of
from featurestore.deployment.online.joins import RowValues
from featurestore.deployment.online.layout import DamagedError, StaleError
from featurestore.deployment.online.live import MovedError
from featurestore.deployment.online.publications import Current, Feeds, Publications, set_named
from featurestore.deployment.online.push import Pushed, Pushers
from featurestore.deployment.online.request_log import RequestLog, log_folder
from featurestore.deployment.online.retrieval import Retriever, missing_history
from featurestore.deployment.pipeline import Pipeline
from featurestore.durations import microseconds
from featurestore.errors import NotFoundError, StoreError, about, suggest
from featurestore.expr.nodes import Type
from featurestore.sources.fields import FieldError
from featurestore.storage.backend import Backend
from featurestore.storage.registry.aliases import split_alias

T = TypeVar("T")
Row = Mapping[str, Any]
Time = datetime | str | None
# How many seconds pass before the registry is asked again about a pending publication, or about an alias.
_RECHECK_SECONDS = 0.5
# These wait until the store has confirmed the publication, since a newer one might give an answer.
_REFUSALS = (FieldError, StaleError, DamagedError)

log = logging.getLogger("featurestore")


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
    retriever: Retriever
    recheck: float | None

    def is_due(self) -> bool:
        """Whether this request must ask the registry. The others carry on meanwhile."""
        if self.recheck is None or (now := time.monotonic()) < self.recheck:
            return False
        self.recheck = now + _RECHECK_SECONDS
        return True


class OnlineFeatures:
    """Gives features from keys and raw fields, with history from the online store. Threads may share it.

    It serves what `reference` means in the store of `backend`. `max_staleness` is the greatest age of a publication to
    accept, and with `log` it keeps every answer. Get one from `FeatureStore.online`:

        online = store.online("fraud@prod")
        online.get({"card": 17, "amount": 25.0}).features
    """

    def __init__(
        self, backend: Backend, reference: str, max_staleness: str | None = None, *, log: bool = False
    ) -> None:
        with about("`max_staleness`"):
            self._max_staleness = None if max_staleness is None else microseconds(str(max_staleness))
        self._backend, self._name = backend, set_named(backend, reference)
        # A set's name follows the live build, and an alias follows itself. Any other reference keeps to one build.
        self._alias = named[1] if (named := split_alias(reference)) else None
        self._pinned = None if self._alias or reference == self._name else backend.find_build(reference).id
        self._publications = Publications(backend, self._name)
        self.store, self._pushers = self._publications.store, Pushers(backend)
        self._feeds = Feeds(backend.settings)
        self._pipeline_of = lru_cache(maxsize=2)(self._load_pipeline)
        self._loading = threading.Lock()
        self._loaded = self._load(None)
        self._log = RequestLog(log_folder(backend, self._name)) if log else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Write what the request log still holds, and close the connections to the online store."""
        if self._log:
            self._log.close()
        for each in (self._pushers, self.store, self._feeds):
            each.close()

    @property
    def inputs(self) -> dict[str, Type]:
        """The keys and raw fields that a row must have, with their types."""
        return dict(self.retriever.fields.types)

    @property
    def retriever(self) -> Retriever:
        """The build and the publication that were last seen."""
        return self._loaded.retriever

    def get(self, row: Row, at: Time = None, *, override: Row | None = None) -> Answer:
        """The features of one `row`. Its time is the one in its source's `time` column, else `at`, else now.

        `override` gives history values, by name, to use in place of the online store's. A row may have its own, too.
        """
        features, build, published_at = self._confirmed(self._answer, [row], at, override, False)
        return Answer(features[0], build, published_at)

    def get_many(self, rows: Sequence[Row], at: Time = None, *, override: Row | None = None) -> Answer:
        """The features of a list of `rows`, all from one publication. `at` and `override` are as for `get`."""
        if not isinstance(rows, list | tuple):
            raise FieldError(f"rows must be a list of dicts, but this is of type {type(rows).__name__}.")
        return self._confirmed(self._answer, rows, at, override, True)

    def model_inputs(self, row: Row, at: Time = None, *, override: Row | None = None) -> dict[str, Any]:
        """What the build's pipeline, or a model from `log_model`, takes for one `row`: its raw fields and its history.

        The arguments are as for `get`. Open the reader with the model's URI, so that the two have the same build:

            model.predict(pd.DataFrame([store.online("models:/churn/1").model_inputs({"customer_id": 17})]))
        """

        def joined(served: Retriever) -> dict[str, Any]:
            served.join(rows := served.rows([row], at, override, numbered=False))
            return {field.name: rows[0][field.id] for field in served.pipeline.needs.fields}

        return self._confirmed(joined)

    async def get_async(self, rows: Row | list[Row], at: Time = None, *, override: Row | None = None) -> Answer:
        """`get` for a row, or `get_many` for a list, without holding up an event loop. Use it from one loop only."""
        many, served = isinstance(rows, list), (loaded := self._loaded).retriever
        asked, answer = rows if isinstance(rows, list) else [rows], None
        # A thread would take longer than most answers do, so it is kept for those that need more than one read.
        if served.needs_one_read and (loaded.recheck is None or time.monotonic() < loaded.recheck):
            try:
                keys, buckets = served.stages[0].keys(values := served.rows(asked, at, override, numbered=many))
                if (found := await self.store.read_async(served.head, served.id, buckets)) is not None:
                    served.stages[0].fill(values, keys, buckets, found)
                    answer = self._computed(served, values)
            except _REFUSALS:
                pass
        if answer is None:
            answer = await asyncio.to_thread(lambda: self._confirmed(self._answer, asked, at, override, many))
        return answer if many else answer._replace(features=answer.features[0])

    def push(self, source: str, rows: Any) -> Pushed:
        """Add `rows` to a live `source` that the set reads, as `FeatureStore.push` does. The next request sees them."""
        if source not in self.retriever.live_sources and source not in (live := self.current().live_sources):
            raise NotFoundError(f"'{self._name}' reads no live source '{source[:60]}'.{suggest(source[:60], live)}")
        return self._pushers.push(source, rows)

    def current(self) -> Retriever:
        """The build and the publication that a request would get now."""
        return self._confirmed(Retriever.confirmed)

    def check_health(self) -> Retriever:
        """As `current`, but it refuses if the publication is stale or a live source is silent."""
        return self._confirmed(Retriever.healthy)

    def _answer(self, served: Retriever, rows: Sequence[Row], at: Time, override: Row | None, numbered: bool) -> Answer:
        served.join(values := served.rows(rows, at, override, numbered=numbered))
        return self._computed(served, values)

    def _computed(self, served: Retriever, rows: list[RowValues]) -> Answer:
        features = list(map(served.pipeline.compute, rows))
        if self._log and rows:
            self._log.add(served, rows, features)
        return Answer(features, served.build, served.at)

    def _confirmed(self, work: Callable[..., T], *arguments: Any) -> T:
        """Do `work` with the retriever of the moment, and again with the next if that one has been replaced."""
        if (loaded := self._loaded).recheck is not None and loaded.is_due():
            self._reload(loaded)
        while True:
            loaded = self._loaded
            try:
                return work(loaded.retriever, *arguments)
            except MovedError:
                pass
            except _REFUSALS:
                if self.store.head() == loaded.current.head and self._loaded.retriever is loaded.retriever:
                    raise
            self._reload(loaded)

    def _reload(self, old: _Loaded) -> None:
        with self._loading:
            if self._loaded is old:
                try:
                    self._loaded = self._load(old)
                except NotFoundError:  # such as an alias that has been removed. Every request must find that out.
                    old.recheck = 0
                    raise

    def _load(self, old: _Loaded | None) -> _Loaded:
        current = self._publications.current(otherwise=old.current if old else None)
        pipeline, served = self._choose(current, old), old.retriever if old else None
        if not current.header and pipeline.needs.history:
            raise NotFoundError(
                f"{self.store} has no publication of '{self._name}'. Run `featurestore publish {self._name}`."
            )
        if not served or (served.build, served.id) != (pipeline.build, current.id):
            timelines = served.events.timelines if served and served.events else None
            served = Retriever(pipeline, current.header, self.store, self._feeds, self._max_staleness, timelines)
        served.head = current.head
        recheck = time.monotonic() + _RECHECK_SECONDS if current.is_provisional or self._alias else None
        return _Loaded(current, served, recheck)

    def _choose(self, current: Current, old: _Loaded | None) -> Pipeline:
        if not self._alias:
            live = current.header.build if current.header else self._publications.live_build(current.head)
            return self._pipeline_of(self._pinned or live or self._backend.find_build(self._name).id)
        try:
            pipeline = self._pipeline_of(self._backend.find_build(f"{self._name}@{self._alias}").id)
        except StoreError:
            if not old:
                raise
            return old.retriever.pipeline  # answers need not wait for the registry to be back
        # An alias that was moved from a machine with another online store waits for this one's next publication.
        before = current.header and current.header.aliases.get(self._alias)
        if before and missing_history(pipeline.needs, current.header):
            if not old or old.retriever.build != before:
                log.warning("%s@%s is build %s here until the next `publish`.", self._name, self._alias, before)
            return self._pipeline_of(before)
        return pipeline

    def _load_pipeline(self, build: str) -> Pipeline:
        if not (entry := self._backend.registry.builds.get(build)):
            raise NotFoundError(
                f"'{self._name}' was published from build {build}, which this store lacks. "
                "Publish it from this store, and give each store a Redis database of its own."
            )
        return Pipeline(bundle_of(self._backend.open(entry)))
