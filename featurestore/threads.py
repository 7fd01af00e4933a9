"""The thread budget: the one way in which the store does work side by side.

A budget of `count` threads is the caller and `count - 1` helpers. A thread that needs a result which no helper has
started does that work itself. So work may nest to any depth: it never deadlocks, and never adds a thread.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from typing import Any, Generic, Self, TypeVar

T = TypeVar("T")
R = TypeVar("R")
_MOST_AHEAD = 8  # each item holds a batch, and more would only wait for the one thread that takes the results


class Pending(Generic[R]):
    """Work that was offered to the helpers. As a context manager, it is dropped or finished by the end of the block."""

    def __init__(self, work: Callable[[], R], helpers: ThreadPoolExecutor | None) -> None:
        # Whoever does the work takes it out, so that the helpers' queue does not keep its arguments alive.
        held = self._held = [work]
        self._future: Future[R] = helpers.submit(lambda: held.pop()()) if helpers else Future()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        _abandon([self])

    def done(self) -> bool:
        return self._future.done()

    def result(self) -> R:
        """Wait for the work, or do it now if no helper has started it."""
        self.take_over()
        return self._future.result()

    def take_over(self) -> None:
        """Do the work in this thread, unless it has been started. A failure is kept for `result`."""
        if self._future.cancel():
            self._future = Future()
            try:
                self._future.set_result(self._held.pop()())
            except Exception as error:
                self._future.set_exception(error)


class ThreadBudget:
    """At most `count` threads at work, the caller among them. Helpers start when they are first needed.

    Only the main thread hears Ctrl-C. It then calls `interrupt`, which should stop the helpers' long calls.
    """

    def __init__(self, count: int, interrupt: Callable[[], None] = lambda: None) -> None:
        self.count = count
        self._interrupt = interrupt
        # Allocators keep freed memory by thread, so threads that last reuse it.
        self._helpers = ThreadPoolExecutor(count - 1, "featurestore") if count > 1 else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """Drop the work that has not started, and wait for the rest."""
        if self._helpers:
            self._helpers.shutdown(cancel_futures=True)

    def start(self, work: Callable[..., R], *arguments: Any) -> Pending[R]:
        """Let a free helper call `work` while the caller goes on. It is sure to have run only after `result()`."""
        return Pending(partial(work, *arguments), self._helpers)

    def map(self, work: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """`work` on each item, with the results in order. The first failure drops what has not started."""
        items = list(items)
        return list(self.map_ahead(work, items, len(items) if len(items) > 1 else 0))

    def map_ahead(self, work: Callable[[T], R], items: Iterable[T], ahead: int | None = None) -> Iterator[R]:
        """As `map`, but lazy: at most `ahead` items are worked on while one result is in use."""
        if not self._helpers or ahead == 0:
            yield from map(work, items)
            return
        ahead = ahead or min(self.count, _MOST_AHEAD)
        coming: deque[Pending[R]] = deque()
        try:
            for item in items:
                coming.append(self.start(work, item))
                if len(coming) > ahead:
                    yield _first_result(coming)
            while coming:
                yield _first_result(coming)
        except KeyboardInterrupt:
            self._interrupt()
            raise
        finally:
            _abandon(coming)


ONE_THREAD = ThreadBudget(1)


def _first_result(coming: deque[Pending[R]]) -> R:
    """Remove the first, and give its result. While a helper is busy with it, this thread does those after it."""
    for pending in coming:
        if coming[0].done():
            break
        pending.take_over()
        if pending.done() and pending._future.exception():
            break
    result = coming[0].result()
    coming.popleft()
    return result


def _abandon(pending: Iterable[Pending[Any]]) -> None:
    wait([each._future for each in pending if not each._future.cancel()])
