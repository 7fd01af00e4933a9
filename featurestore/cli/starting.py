"""`init`."""

import shlex

import click

from featurestore.cli.app import json_option, main, open_store
from featurestore.cli.output import print_json, print_line, say
from featurestore.cli.text import safe


def _pairs(_context: click.Context, _option: click.Parameter, given: tuple[str, ...]) -> dict[str, str]:
    pairs = [text.partition("=") for text in given]
    for name, equals, _ in pairs:
        if not equals or name in ("self", "folder", "data", "label"):
            raise click.BadParameter(f"{name!r} is not a source's setting and its value, such as sheet=2024.")
    return {name: value for name, _, value in pairs}


@main.command()
@click.argument("folder", metavar="[DIR]", default=".", type=click.Path(file_okay=False))
@click.option("--from", "data", metavar="DATA", help="Propose definitions for this file, folder or glob.")
@click.option("--label", metavar="COLUMN", help="The column of DATA to predict.")
@click.option(
    "--set",
    "reading",
    metavar="NAME=VALUE",
    multiple=True,
    callback=_pairs,
    help="How to read DATA, such as sheet=2024 or nulls=?. Repeat it for more.",
)
@json_option
def init(folder: str, data: str | None, label: str | None, reading: dict[str, str], as_json: bool) -> None:
    """Write a starter project that runs offline, or propose definitions for your own data.

    With --from, it imputes what has gaps, reshapes what is skewed, encodes categories and expands dates.
    Comments in features.yaml say what was found, and why any column was left out.

    Example: featurestore init --from houses.csv --label price
    """
    project = open_store().init(folder, data=data, label=label, **reading)
    if as_json:
        print_json({"files": project.files, "set": project.training_set})
    else:
        print_line("\n".join(safe(str(file)) for file in project.files))
    enter = "" if folder == "." else f"\n  cd {shlex.quote(folder)}"
    say(f"Next:{enter}\n  featurestore register features.yaml\n  featurestore fetch {project.training_set}")
