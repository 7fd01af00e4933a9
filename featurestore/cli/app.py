"""The `featurestore` command, and what its subcommands share."""

from __future__ import annotations

import logging
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import click

from featurestore.cli.progress import ProgressBar
from featurestore.cli.text import safe
from featurestore.errors import FeatureStoreError

if TYPE_CHECKING:
    from featurestore.store import FeatureStore

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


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
            raise click.ClickException(safe(str(error), lines=True)) from None
        except BrokenPipeError:
            raise
        except OSError as error:
            raise click.ClickException(safe(f"{error.filename or 'a file'}: {error.strerror or error}.")) from None
        finally:
            bar.clear()
            log.removeHandler(messages)
            log.setLevel(level)


@click.group(
    "featurestore", cls=_Main, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110}
)
@click.option(
    "--store", type=click.Path(file_okay=False), help="The store's folder. By default, the nearest .featurestore."
)
@click.version_option(package_name="featurestore")
def main(store: str | None) -> None:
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
    return FeatureStore(root.params.get("store"), progress=root.obj)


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
