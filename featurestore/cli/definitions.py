"""`register`, `list` and `show`."""

from typing import Any

import click

from featurestore.cli.app import any_name, json_option, main, open_store
from featurestore.cli.details import print_details
from featurestore.cli.output import print_json, print_table, say
from featurestore.cli.text import sizes, when
from featurestore.errors import counted, listed


@main.command()
@click.argument("paths", metavar="PATH...", nargs=-1, required=True, type=click.Path())
@click.option("--archive", metavar="NAME", multiple=True, help="Retire this name in the same step. Repeat it for more.")
@click.option("--dry-run", is_flag=True, help="Show what would change, and store nothing.")
@click.option("-m", "--message", default="", help="Why, for the audit trail.")
@json_option
def register(paths: tuple[str, ...], archive: tuple[str, ...], dry_run: bool, message: str, as_json: bool) -> None:
    """Validate and register definitions, all or nothing.

    Each PATH is a YAML file or a folder of them.

    Example: featurestore register features.yaml -m "Use the median"
    """
    result = open_store().register(*paths, message=message, archive=archive, dry_run=dry_run)
    if as_json:
        return print_json(result)
    changed = [change for change in result.changes if change.action != "unchanged"]
    rows = [
        (
            change.action,
            change.kind,
            f"{change.name}@{change.version}",
            change.hash[:8],
            f"@{change.previous}" if change.previous not in (None, change.version) else None,
            listed(change.inputs_changed),
        )
        for change in changed
    ]
    print_table(["change", "kind", "version", "hash", "was", "through"], rows)
    if result.models:
        say(f"Models trained on a version that this replaces: {listed(result.models, most=20)}.")
    unchanged = f"{len(result.changes) - len(changed):,} unchanged"
    done = "Would register" if dry_run else "Registered"
    return say(f"{done} {counted(len(changed), 'change')}; {unchanged}." if changed else f"Nothing to do; {unchanged}.")


@main.command("list")
@click.argument("kind", type=click.Choice(["features", "sources", "sets", "builds"]))
@click.option("--archived", is_flag=True, help="List what has been retired instead.")
@json_option
def list_(kind: str, archived: bool, as_json: bool) -> None:
    """List the current definitions, or the builds.

    Example: featurestore list features
    """
    found = open_store().list(kind, archived=archived)
    if as_json:
        print_json(found)
    elif not found:
        say(f"There are no {'archived ' if archived else ''}{kind}.")
    else:
        rows = [_for_people(item) for item in found]
        print_table([name.replace("_", " ") for name in rows[0]], [list(row.values()) for row in rows])


@main.command()
@click.argument("reference", metavar="REF", shell_complete=any_name)
@json_option
def show(reference: str, as_json: bool) -> None:
    """Show a version or a build, with its fitted parameters.

    REF is a name, name@2, a hash or a build's id. Where kinds share a name, put source:, feature: or set: first.

    Example: featurestore show amount_z@2
    """
    (print_json if as_json else print_details)(open_store().show(reference))


def _for_people(item: dict[str, Any]) -> dict[str, Any]:
    shorten: dict[str, Any] = {
        "hash": lambda text: text[:8],
        "rows": sizes,
        "created_at": when,
        "features": len,
        "inputs": lambda names: listed(names, most=3),
        "allow_leak": lambda allowed: "yes" if allowed else None,
    }
    return {name: shorten[name](value) if name in shorten else value for name, value in item.items()}
