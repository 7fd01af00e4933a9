"""From definitions to training sets: `init`, `register`, `list`, `show`, `build`, `fetch` and `transform`."""

from __future__ import annotations

import shlex
import shutil
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click

from featurestore.cli.app import any_name, completing, json_option, main, open_store, set_or_build
from featurestore.cli.output import abridged, percent, print_json, print_line, print_table, safe, say, sizes, when
from featurestore.cli.views import print_changes, print_details
from featurestore.errors import counted, listed

if TYPE_CHECKING:
    from featurestore.build.dataset import TrainingData
    from featurestore.results import BuildResult

_PREVIEW_ROWS = 10
# Why some of a build's steps leave rows out.
_LEFT_OUT = {
    "erased": "as erased",
    "revisions": "as revisions or deletions of an event",
    "immature": "as immature: the label is not yet known",
    "purged": "as purged: the label's window reaches into a later split",
}

as_of_option = click.option("--as-of", metavar="TIME", help="Use only what was known at this ISO time.")
exact_option = click.option("--exact", is_flag=True, help="In CSV, do not escape text that a spreadsheet would run.")


def _pairs(_context: click.Context, _option: click.Parameter, given: tuple[str, ...]) -> dict[str, str]:
    pairs = [text.partition("=") for text in given]
    for name, equals, _ in pairs:
        if not equals or name in ("self", "folder", "data", "label", "model"):
            raise click.BadParameter(f"{name!r} is not a source's setting and its value, such as sheet=2024.")
    return {name: value for name, _, value in pairs}


@main.command()
@click.argument("folder", metavar="[DIR]", default=".", type=click.Path(file_okay=False))
@click.option(
    "--from",
    "data",
    metavar="DATA",
    multiple=True,
    help="Propose definitions for this file, folder or glob. Repeat it for tables to join to the first.",
)
@click.option("--label", metavar="COLUMN", help="The column of DATA to predict.")
@click.option(
    "--model",
    type=click.Choice(["linear", "trees"]),
    default="linear",
    help="What the features are for. For trees, nothing is scaled or imputed.",
)
@click.option(
    "--set",
    "reading",
    metavar="NAME=VALUE",
    multiple=True,
    callback=_pairs,
    help="How to read DATA, such as sheet=2024 or nulls=?. Repeat it for more.",
)
@json_option
def init(folder: str, data: tuple[str, ...], reading: dict[str, Any], as_json: bool, **options: Any) -> None:
    """Write a starter project that runs offline, or propose definitions for your own data.

    With --from, it fills and scales numbers, encodes categories and free text, and expands dates.
    Comments in features.yaml say what was found, and why any column was left out.

    Example: featurestore init --from houses.csv --label price
    """
    project = open_store().init(folder, data=data or None, **options, **reading)
    if as_json:
        print_json({"files": project.files, "set": project.training_set})
    else:
        print_line("\n".join(safe(str(file)) for file in project.files))
    enter = "" if folder == "." else f"\n  cd {shlex.quote(folder)}"
    say(f"Next:{enter}\n  featurestore register features.yaml\n  featurestore fetch {project.training_set}")


@main.command()
@json_option
def schema(as_json: bool) -> None:
    """Print the JSON Schema of a definition file, with which an editor completes each transform's settings.

    Then begin the file with the line: # yaml-language-server: $schema=features.schema.json

    Example: featurestore schema > features.schema.json
    """
    print_json(open_store().schema())


@main.command()
@click.argument("paths", metavar="PATH...", nargs=-1, required=True, type=click.Path())
@click.option("--archive", metavar="NAME", multiple=True, help="Retire this name in the same step. Repeat it for more.")
@click.option("--dry-run", is_flag=True, help="Show what would change, and store nothing.")
@click.option("--force", is_flag=True, help="Where you and a colleague have both changed a definition, keep yours.")
@click.option("-m", "--message", default="", help="Why, for the audit trail.")
@json_option
def register(paths: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Validate and register definitions, all or nothing.

    Each PATH is a YAML file or a folder of them.

    Example: featurestore register features.yaml -m "Use the median"
    """
    result = open_store().register(*paths, **options)
    if as_json:
        return print_json(result)
    changed = [change for change in result.changes if change.action not in ("unchanged", "behind")]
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
    for change in changed:
        print_changes(f"{change.kind} {change.name}", change.settings, unset="(not set)")
    if result.models:
        say(f"Models trained on a version that this replaces: {listed(result.models, most=20)}.")
    unchanged = f"{len(result.changes) - len(changed):,} unchanged"
    done = "Would register" if result.dry_run else "Registered"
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


@main.command()
@click.argument("training_set", metavar="SET", shell_complete=completing("sets"))
@as_of_option
@json_option
def build(training_set: str, as_of: str | None, as_json: bool) -> None:
    """Materialize a training set on today's data, and print the build's id.

    The same definitions and data reuse the same build.
    A build with --as-of never becomes what the set's name means.

    Example: featurestore build fraud@2
    """
    result = open_store().build(training_set, as_of=as_of)
    _report(result)
    print_json(result) if as_json else print_line(result.build)


@main.command()
@click.argument("reference", metavar="SET_OR_BUILD", shell_complete=set_or_build)
@click.option(
    "-o", "--output", type=click.Path(dir_okay=False), help="A .parquet or .csv file. Without one, a preview."
)
@click.option("--split", type=click.Choice(["train", "validation", "test"]), help="Only these rows.")
@as_of_option
@exact_option
@json_option
def fetch(reference: str, output: str | None, split: str | None, as_of: str | None, exact: bool, as_json: bool) -> None:
    """Get a training set's table, building it first if need be.

    Example: featurestore fetch fraud --split train -o train.parquet
    """
    if output:
        from featurestore.engine.tables import output_path

        output_path(output)  # before a build that may be long
    data = open_store().fetch(reference, as_of=as_of)
    _report(data.result)
    if output:
        data.write(output, split, exact=exact)
        say(f"Wrote {counted(data.rows[split] if split else sum(data.rows.values()), 'row')} to {output}.")
    if as_json:
        print_json(asdict(data.result) | ({"output": output} if output else {"preview": _first_rows(data, split)}))
    elif not output:
        _preview(_first_rows(data, split))


@main.command()
@click.argument("reference", metavar="SET_OR_BUILD", shell_complete=set_or_build)
@click.argument("rows", type=click.Path())
@click.option("-o", "--output", type=click.Path(dir_okay=False), required=True, help="A .parquet or .csv file.")
@click.option("--label", is_flag=True, help="Compute the label too.")
@click.option("--independent", is_flag=True, help="Do not let the new rows see each other as history.")
@exact_option
@json_option
def transform(reference: str, rows: str, output: str, as_json: bool, **options: bool) -> None:
    """Apply a build's fitted plan to new rows.

    A set's name means the build that `build` or `fetch` last gave for it in this folder.

    Example: featurestore transform fraud today.csv -o today.parquet
    """
    count = open_store().transform(reference, rows, output, **options)
    say(f"Wrote {counted(count, 'row')} to {output}.")
    if as_json:
        print_json({"output": output, "rows": count})


def _report(result: BuildResult) -> None:
    some = f"; {result.columns_reused:,} reused" if result.columns_reused and not result.reused else ""
    say(
        f"{'Reused' if result.reused else 'Built'} {result.set}@{result.version} as {result.build}: "
        f"{sizes(result.rows)} rows; {counted(result.columns, 'column')}{some}."
    )
    for step, count in result.row_changes.items():
        name = f"drop {step}" if step in ("duplicates", "missing", "outliers") else step
        rows = counted(abs(count), "row")
        say(
            f"  left out {rows} {_LEFT_OUT[step]}"
            if step in _LEFT_OUT
            else f"  {name} {'added' if count > 0 else 'removed'} {rows}"
        )
    if result.as_of:
        untimed = f"; as they are today, having no times: {listed(result.untimed_sources)}"
        say(f"  as of {when(result.as_of)} UTC{untimed if result.untimed_sources else ''}")
    if result.nulls_introduced:
        say(f"  new NULLs: {listed((f'{name} {count:,}' for name, count in result.nulls_introduced.items()), most=10)}")
    if worst_first := sorted((-share, name) for name, share in result.found_nothing.items() if share):
        say(f"  rows with no history: {listed((f'{name} {percent(-share)}' for share, name in worst_first), most=8)}")


def _first_rows(data: TrainingData, split: str | None) -> list[dict[str, object]]:
    rows: list[dict[str, object]] = []
    for batch in data.batches(split, size=2**14):
        if len(rows := rows + batch.slice(0, _PREVIEW_ROWS - len(rows)).to_pylist()) == _PREVIEW_ROWS:
            break
    return rows


def _preview(rows: list[dict[str, object]]) -> None:
    """A table too wide for the terminal is turned on its side."""
    names, width = list(rows[0]), shutil.get_terminal_size((120, 24)).columns
    if sum(max(len(name), 9) + 2 for name in names) <= width:
        print_table(names, [list(row.values()) for row in rows], keep_empty=True)
    else:
        rows = rows[: max((width - max(map(len, names))) // 16, 1)]
        headers = ["column", *(f"row {number}" for number in range(len(rows)))]
        print_table(headers, abridged([[name, *(row[name] for row in rows)] for name in names]), keep_empty=True)
