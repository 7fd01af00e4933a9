"""`lineage`, `link` and `sync`."""

import click

from featurestore.cli.app import any_name, json_option, main, open_store, set_or_build
from featurestore.cli.output import print_fields, print_json, print_line, say
from featurestore.errors import counted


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
