"""What every command shares: the root group and its options, refusals, shell completion and the progress bar."""

from __future__ import annotations

import logging
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import click

from featurestore.cli.output import print_json, safe
from featurestore.errors import FeatureStoreError

if TYPE_CHECKING:
    from rich.progress import Progress

    from featurestore.store import FeatureStore

_DELAY_SECONDS = 0.5  # before a progress bar appears


def _note_json(ctx: click.Context, _: click.Parameter, as_json: bool) -> bool:
    ctx.meta["json"] = as_json
    return as_json


json_option = click.option(
    "--json", "as_json", is_flag=True, is_eager=True, callback=_note_json, help="Print JSON, even for a refusal."
)


class _Messages(logging.Handler):
    def __init__(self, bar: ProgressBar) -> None:
        super().__init__()
        self._bar = bar

    def emit(self, record: logging.LogRecord) -> None:
        self._bar.clear()
        click.echo(
            ("Warning: " if record.levelno > logging.INFO else "") + safe(record.getMessage(), lines=True), err=True
        )


class _Main(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        bar, log = ProgressBar(), logging.getLogger("featurestore")
        ctx.obj, level, messages = bar, log.level, _Messages(bar)
        log.addHandler(messages)
        log.setLevel(logging.INFO)
        try:
            return super().invoke(ctx)
        except FeatureStoreError as error:
            raise _refusal(ctx, error.kind, str(error)) from None
        except BrokenPipeError:
            raise
        except OSError as error:
            raise _refusal(ctx, "file", f"{error.filename or 'a file'}: {error.strerror or error}.") from None
        except click.UsageError as error:
            _print_refusal(ctx, "usage", error.format_message())
            raise
        finally:
            bar.clear()
            log.removeHandler(messages)
            log.setLevel(level)


def _print_refusal(ctx: click.Context, kind: str, message: str) -> None:
    """With `--json`, a program finds the refusal on stdout. People read it on stderr either way."""
    if ctx.meta.get("json"):
        print_json({"error": kind, "message": message})


def _refusal(ctx: click.Context, kind: str, message: str) -> click.ClickException:
    _print_refusal(ctx, kind, message)
    return click.ClickException(safe(message, lines=True))


@click.group(
    "featurestore", cls=_Main, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110}
)
@click.option(
    "--store", type=click.Path(file_okay=False), help="The store's folder. By default, the nearest .featurestore."
)
@click.option(
    "--draft",
    type=click.Path(),
    multiple=True,
    metavar="FILE",
    help="Run the command as if these definitions were registered, and record nothing.",
)
@click.version_option(package_name="featurestore")
def main(store: str | None, draft: tuple[str, ...]) -> None:
    """Version control for ML features.

    \b
    Start with:
      featurestore init demo && cd demo
      featurestore register features.yaml
      featurestore fetch churn
    """


def open_store() -> FeatureStore:
    from featurestore.store import FeatureStore

    root = click.get_current_context().find_root()
    store, ideas = FeatureStore(root.params.get("store"), progress=root.obj), root.params.get("draft")
    return root.with_resource(store.draft(*ideas)) if ideas else store


def completing(*kinds: str) -> Callable[[click.Context, click.Parameter, str], list[str]]:
    """Shell completion from the names of these kinds, such as `sets` and `builds`."""

    def complete(ctx: click.Context, _: click.Parameter, start: str) -> list[str]:
        from featurestore.store import FeatureStore

        with suppress(FeatureStoreError):
            store = FeatureStore(ctx.find_root().params.get("store"))
            names = {row.get("name") or row["build"] for kind in kinds for row in store.list(kind)}
            return sorted(name for name in names if name.startswith(start))
        return []

    return complete


any_name = completing("features", "sets", "sources", "builds")
set_or_build = completing("sets", "builds")


class ProgressBar:
    """A bar that appears on a terminal once work has gone on for a moment.

    Give it to a store as its `progress`, and `clear` it before printing.
    """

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
