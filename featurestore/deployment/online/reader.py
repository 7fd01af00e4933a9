"""Features for a request, with history from the online store."""

import asyncio
import threading
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Any, Self

from pydantic_core import from_json

from featurestore.deployment.online.layout import FORMAT, HEADER, ID, Header
from featurestore.deployment.online.stores import OnlineStore
from featurestore.deployment.online.view import Answer, View
from featurestore.deployment.pipeline import Pipeline
from featurestore.durations import microseconds
from featurestore.errors import NotFoundError, StoreError, about
from featurestore.expr.nodes import Type
from featurestore.sources.fields import FieldError

Row = Mapping[str, Any]
Time = datetime | str | None
# The pipeline to run, given the id of the published build, if there is one.
Choose = Callable[[str | None], Pipeline]


class OnlineFeatures:
    """Get one from `FeatureStore.online`. Each answer comes from the newest publication. Threads may share it."""

    def __init__(self, store: OnlineStore, choose: Choose, max_staleness: str | None = None) -> None:
        self.store, self._choose = store, choose
        with about("`max_staleness`"):
            self._max_staleness = None if max_staleness is None else microseconds(str(max_staleness))
        self._loading = threading.Lock()
        self.view = self._load()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.store.close()

    @property
    def inputs(self) -> dict[str, Type]:
        """The keys and raw fields that a row must have, with their types."""
        return dict(self.view.fields.types)

    def get(self, row: Row, at: Time = None) -> Answer:
        """The features of one row. Its time is the one in its source's `time` column, else `at`, else now."""
        view, features = self._answer([row], at, False)
        return Answer(features[0], view.build, view.at)

    def get_many(self, rows: Sequence[Row], at: Time = None) -> Answer:
        """The features of a list of rows, all from one publication."""
        if not isinstance(rows, list | tuple):
            raise FieldError(f"rows must be a list of dicts, but this is of type {type(rows).__name__}.")
        view, features = self._answer(rows, at, True)
        return Answer(features, view.build, view.at)

    async def get_async(self, rows: Row | list[Row], at: Time = None) -> Answer:
        """`get` for a row, or `get_many` for a list, without holding up an event loop. Use it from one loop only."""
        many = isinstance(rows, list)
        while True:
            question = (view := self.view).ask(rows if isinstance(rows, list) else [rows], at, numbered=many)
            if (found := await self.store.read_async(question.keys))[0] == view.id:
                features = view.answer(question, found)
                return Answer(features if many else features[0], view.build, view.at)
            await asyncio.to_thread(self._move_on, view)

    async def current(self) -> View:
        """The newest publication."""
        if (await self.store.read_async([ID]))[0] != (view := self.view).id:
            await asyncio.to_thread(self._move_on, view)
        return self.view

    def _answer(self, rows: Sequence[Row], at: Time, numbered: bool) -> tuple[View, list[dict[str, Any]]]:
        while True:
            question = (view := self.view).ask(rows, at, numbered=numbered)
            if (found := self.store.read(question.keys))[0] == view.id:
                return view, view.answer(question, found)
            self._move_on(view)

    def _move_on(self, old: View) -> None:
        with self._loading:
            if self.view is old:
                self.view = self._load()

    def _load(self) -> View:
        header = self._header()
        pipeline = self._choose(header.build if header else None)
        if not header and pipeline.needs.history:
            name = pipeline.bundle.index.set.name
            raise NotFoundError(f"{self.store} has no publication of '{name}'. Run `featurestore publish {name}`.")
        return View(pipeline, header, self._max_staleness)

    def _header(self) -> Header | None:
        id, stored = self.store.read([ID, HEADER])
        if id is None and stored is None:
            return None
        try:
            if from_json(stored or b"")["format"] > FORMAT:
                raise StoreError(f"the publication in {self.store} is from a newer release. Upgrade featurestore.")
            if (header := Header.model_validate_json(stored or b"")).id.encode() != id:
                raise ValueError
        except (ValueError, LookupError, TypeError):
            raise StoreError(f"the publication in {self.store} is damaged. Publish the set again.") from None
        return header
