"""`audit`."""

import click

from featurestore.cli.app import any_name, json_option, main, open_store
from featurestore.cli.output import print_json, print_table, say
from featurestore.cli.text import when
from featurestore.errors import listed


@main.command()
@click.argument("reference", metavar="[REF]", required=False, shell_complete=any_name)
@json_option
def audit(reference: str | None, as_json: bool) -> None:
    """Show who changed what, when and why, and which builds used it.

    Example: featurestore audit amount_z
    """
    events = open_store().audit(reference)
    if as_json:
        return print_json(events)
    if not events:
        return say("Nothing has been registered.")
    rows = [
        (
            when(event["at"]),
            event["author"],
            event["action"],
            f"{event['kind']} {event['details'].get('set', event['name'])}@{event['version']}",
            event["hash"][:8],
            "allowed" if event["allow_leak"] else None,
            event["message"],
            (event["git_commit"] or "")[:8],
            event["name"] if event["kind"] == "build" else listed(event["builds"][::-1], most=2),
        )
        for event in events
    ]
    return print_table(["at (UTC)", "author", "action", "what", "hash", "leak", "message", "commit", "builds"], rows)
