"""A progress bar that appears on a terminal once work has gone on for a moment."""

from __future__ import annotations

import sys
import threading
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress

_DELAY_SECONDS = 0.5


class ProgressBar:
    """Call it as a store's `progress`, and `clear` it before printing."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._latest = ("", 0, 0)
        self._timer: threading.Timer | None = None
        self._shown: Progress | None = None

    def __call__(self, doing: str, done: int, total: int) -> None:
        with self._lock:
            self._latest = doing, done, total
            if self._shown:
                self._draw(self._shown)
            elif not self._timer and sys.stderr.isatty():
                self._timer = threading.Timer(_DELAY_SECONDS, self._appear)
                self._timer.start()

    def clear(self) -> None:
        with self._lock:
            if self._timer:
                self._timer.cancel()
            if self._shown:
                self._shown.stop()
            self._timer = self._shown = None

    def _appear(self) -> None:
        from rich.console import Console
        from rich.progress import BarColumn, Progress, SpinnerColumn, TaskProgressColumn, TextColumn

        columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn()
        with self._lock:
            if self._timer is threading.current_thread():
                self._shown = Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
                self._draw(self._shown)
                self._shown.start()

    def _draw(self, bar: Progress) -> None:
        doing, done, total = self._latest
        for task in bar.task_ids:
            bar.remove_task(task)
        bar.add_task(doing, completed=done, total=total or None)
