"""`init`."""

import shlex

import click

from featurestore.cli.app import json_option, main, open_store
from featurestore.cli.output import print_json, print_line, say
from featurestore.cli.text import safe


@main.command()
@click.argument("folder", metavar="[DIR]", default=".", type=click.Path(file_okay=False))
@click.option("--from", "data", metavar="DATA", help="Propose definitions for this file, folder or glob.")
@click.option("--label", metavar="COLUMN", help="The column of DATA to predict.")
@json_option
def init(folder: str, data: str | None, label: str | None, as_json: bool) -> None:
    """Write a starter project that runs offline, or propose definitions for your own data.

    With --from, it imputes what has gaps, reshapes what is skewed, encodes categories and expands dates.
    Comments in features.yaml say what was found, and why any column was left out.

    Example: featurestore init --from houses.csv --label price
    """
    project = open_store().init(folder, data=data, label=label)
    if as_json:
        print_json({"files": project.files, "set": project.training_set})
    else:
        print_line("\n".join(safe(str(file)) for file in project.files))
    enter = "" if folder == "." else f"\n  cd {shlex.quote(folder)}"
    say(f"Next:{enter}\n  featurestore register features.yaml\n  featurestore fetch {project.training_set}")
