"""`gc`."""

from collections import defaultdict

import click

from featurestore.cli.app import completing, json_option, main, open_store
from featurestore.cli.output import print_json, print_table, say


@main.command()
@click.option(
    "--delete", metavar="BUILD", multiple=True, shell_complete=completing("builds"), help="Delete this build first."
)
@click.option("--force", is_flag=True, help="Delete a build even if a model, a run or the online store uses it.")
@click.option("-m", "--message", default="", help="Why the build is deleted, for the audit log.")
@click.option("--dry-run", is_flag=True, help="Show what would be freed, and change nothing.")
@json_option
def gc(delete: tuple[str, ...], force: bool, message: str, dry_run: bool, as_json: bool) -> None:
    """Free the files that nothing needs.

    Every build is kept, unless it is named. It is safe to run beside other commands.

    Example: featurestore gc --delete 05052b3a --dry-run
    """
    result = open_store().gc(delete=delete, force=force, message=message, dry_run=dry_run)
    if as_json:
        print_json(result)
    elif result.freed:
        sizes = defaultdict(list)
        for each in result.freed:
            sizes[each.kind].append(each.size)
        print_table(["kind", "count", "bytes"], [[kind, len(some), sum(some)] for kind, some in sizes.items()])
    for build in result.deleted_builds if dry_run else ():
        say(f"Would delete build {build}.")
    say(f"{'Would free' if dry_run else 'Freed'} {_amount(result.bytes)}." if result.freed else "Nothing to free.")


def _amount(size: int) -> str:
    for unit, scale in (("TB", 10**12), ("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if size >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size} bytes"
