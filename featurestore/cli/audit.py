"""`audit`, `diff`, `explain`, `verify`, `drift`, `archive`, `report`, `lineage`, `link` and `sync`."""

import re
import sys

import click

from featurestore.cli.app import any_name, completing, json_option, main, open_store, set_or_build
from featurestore.cli.output import print_fields, print_json, print_line, print_table, say, when
from featurestore.cli.views import print_diff, print_drift, print_explanation, print_verification
from featurestore.errors import counted, listed

# What an event of a build holds that has a column of its own, or that only a program would read.
_NOT_DETAILS = {"set", "alias", "allow_leak", "run", "manifest", "snapshots", "tracking"}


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
            f"{event['kind']} {event['details'].get('set', event['name'])}"
            f"@{event['details'].get('alias', event['version'])}",
            event["hash"][:8],
            "allowed" if event["allow_leak"] else None,
            event["message"],
            {name: value for name, value in event["details"].items() if name not in _NOT_DETAILS}
            if event["kind"] in ("build", "alias")
            else {
                each["name"]: f"{each['before'] or '(not set)'} → {each['after'] or '(not set)'}"
                for each in event["details"].get("moved", ())
            },
            re.sub(r"(?<=^\w{8})\w+", "", event["git_commit"] or ""),  # it keeps any -dirty
            event["name"] if event["kind"] == "build" else listed(event["builds"][::-1], most=2),
        )
        for event in events
    ]
    return print_table(
        ["at (UTC)", "author", "action", "what", "hash", "leak", "message", "details", "commit", "builds"], rows
    )


@main.command()
@click.argument("a", shell_complete=any_name)
@click.argument("b", shell_complete=any_name)
@json_option
def diff(a: str, b: str, as_json: bool) -> None:
    """Show what differs between two features, sources, sets or builds, and why.

    Where both have been built, their fitted parameters and values are compared too. A model's URI means its build.

    Example: featurestore diff amount_z@1 amount_z@2
    """
    (print_json if as_json else print_diff)(open_store().diff(a, b))


@main.command()
@click.argument("build", shell_complete=set_or_build)
@click.argument("feature", shell_complete=completing("features"))
@click.option("--row", type=click.IntRange(min=0), required=True, help="A row of the fetched table, from 0.")
@json_option
def explain(build: str, feature: str, row: int, as_json: bool) -> None:
    """Show how one value came about, from the raw cells through each step.

    BUILD is a build's id, a set's name or a model's URI. FEATURE is a feature, or one column.

    Example: featurestore explain fraud spend_share --row 41
    """
    found = open_store().explain(build, feature, row)
    (print_json if as_json else print_explanation)(found)
    if found["reproduced"] is False:
        raise click.ClickException(
            f"the steps do not give the stored value. Run `featurestore verify {found['build']}`."
        )


@main.command()
@click.argument("build", required=False, shell_complete=set_or_build)
@json_option
def verify(build: str | None, as_json: bool) -> None:
    """Prove a build, or all of them, and the audit log. Exit 1 if anything differs.

    Every file is hashed, every value is computed again from the snapshots, and every feature is fitted again.

    Example: featurestore verify models:/fraud/3
    """
    found = open_store().verify(build)
    (print_json if as_json else print_verification)(found)
    if not found["ok"]:
        sys.exit(1)


@main.command()
@click.argument("build", shell_complete=set_or_build)
@click.argument("other", metavar="[BUILD_OR_ROWS]", required=False)
@click.option(
    "--threshold", type=click.FloatRange(min=0), default=0.2, show_default=True, help="The highest PSI to pass."
)
@click.option("--since", metavar="TIME", help="Compare the rows from this ISO time on with the build's earlier rows.")
@json_option
def drift(build: str, other: str | None, threshold: float, since: str | None, as_json: bool) -> None:
    """Compare a build's distributions with another's, or with new rows. Exit 1 on drift.

    Given one build alone, it compares the train rows with the held-out ones.
    Given two, it also compares the rows that the second adds, so that old rows cannot hide them.

    Example: featurestore drift fraud today.csv --threshold 0.1
    """
    found = open_store().drift(build, other, threshold=threshold, since=since)
    (print_json if as_json else print_drift)(found)
    if not found["ok"]:
        sys.exit(1)


@main.command()
@click.argument("name", shell_complete=completing("features", "sets", "sources"))
@click.option("-m", "--message", default="", help="Why, for the audit trail.")
@json_option
def archive(name: str, message: str, as_json: bool) -> None:
    """Retire a definition that nothing current needs, and keep its history.

    Registering it again restores it.

    Example: featurestore archive amount_z -m "Replaced by amount_rank"
    """
    done = open_store().archive(name, message=message)
    what = f"{done['kind']} {done['name']}@{done['version']}"
    say(f"Archived {what}." if done["action"] == "archived" else f"Nothing to do; {what} is already archived.")
    if as_json:
        print_json(done)


@main.command()
@click.option("-o", "--output", type=click.Path(dir_okay=False), required=True, help="The HTML file to write.")
@json_option
def report(output: str, as_json: bool) -> None:
    """Write the store as one HTML page that works offline.

    Example: featurestore report -o report.html
    """
    path = open_store().report(output)
    say(f"Wrote {path}.")
    if as_json:
        print_json({"output": str(path)})


@main.command()
@click.argument("reference", metavar="[REF]", required=False, shell_complete=any_name)
@click.option("--downstream", is_flag=True, help="Show what was made from it, as far as runs and models.")
@click.option(
    "--format",
    type=click.Choice(["tree", "json", "mermaid", "dot", "openlineage"]),
    default="tree",
    help="By default, a tree.",
)
@json_option
def lineage(reference: str | None, downstream: bool, format: str, as_json: bool) -> None:
    """Show what something was made from, column by column.

    REF is a name, name@2, source.column, a build's id, runs:/ID or models:/NAME/VERSION. Without one, the whole store.

    Example: featurestore lineage payments.amount --downstream
    """
    if as_json and format in ("mermaid", "dot"):
        raise click.UsageError(f"Give --json or --format {format}, not both.")
    found = open_store().lineage(
        reference, downstream=downstream, format="json" if as_json and format == "tree" else format
    )
    if not isinstance(found, str):
        return print_json(found)
    return print_line(found) if found else say("Nothing has been registered.")


@main.command()
@click.argument("build", metavar="SET_OR_BUILD", shell_complete=set_or_build)
@click.argument("run_id", metavar="RUN")
@json_option
def link(build: str, run_id: str, as_json: bool) -> None:
    """Record that an MLflow run trained on a build.

    In Python, a fetch inside an active run does this unasked.

    Example: featurestore link 5f0c2a9e runs:/8d1f6b0c47e24a3f9b5d2c7e10a4f963
    """
    linked = open_store().link(build, run_id)
    print_json(linked) if as_json else say(f"Linked {linked.uri} to build {linked.build_id}.")


@main.command()
@json_option
def sync(as_json: bool) -> None:
    """Catch MLflow up with the registry, and show how to open it.

    Example: featurestore sync
    """
    done = open_store().sync()
    if as_json:
        return print_json(done)
    logged = f"Logged {counted(len(done.builds), 'build')} and {counted(len(done.links), 'link')}."
    say(logged if done.builds or done.links else "MLflow is up to date.")
    return print_fields({"tracking URI": done.tracking_uri, "open with": done.ui})
