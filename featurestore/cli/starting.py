"""`init`."""

import shlex

import click

from featurestore.cli.app import json_option, main, open_store
from featurestore.cli.output import print_json, print_line, say
from featurestore.cli.text import safe


@main.command()
@click.argument("folder", metavar="[DIR]", default=".", type=click.Path(file_okay=False))
@json_option
def init(folder: str, as_json: bool) -> None:
    """Write a starter project that runs offline.

    Example: featurestore init demo
    """
    files = open_store().init(folder)
    print_json({"files": files}) if as_json else print_line("\n".join(safe(str(file)) for file in files))
    enter = "" if folder == "." else f"\n  cd {shlex.quote(folder)}"
    say(f"Next:{enter}\n  featurestore register features.yaml\n  featurestore fetch churn")
