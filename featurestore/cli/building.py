"""`build`, `fetch` and `transform`."""

from __future__ import annotations

import shutil
from typing import TYPE_CHECKING

import click

from featurestore.cli.app import completing, json_option, main, open_store, set_or_build
from featurestore.cli.output import print_json, print_line, print_table, say
from featurestore.cli.text import sizes
from featurestore.errors import counted, listed

if TYPE_CHECKING:
    from featurestore.build.dataset import TrainingData
    from featurestore.results import BuildResult

_PREVIEW_ROWS = 10


@main.command()
@click.argument("training_set", metavar="SET", shell_complete=completing("sets"))
@json_option
def build(training_set: str, as_json: bool) -> None:
    """Materialize a training set on today's data, and print the build's id.

    The same definitions and data reuse the same build.

    Example: featurestore build fraud@2
    """
    result = open_store().build(training_set)
    _report(result)
    print_json(result) if as_json else print_line(result.build)


@main.command()
@click.argument("reference", metavar="SET_OR_BUILD", shell_complete=set_or_build)
@click.option(
    "-o", "--output", type=click.Path(dir_okay=False), help="A .parquet or .csv file. Without one, a preview."
)
@click.option("--split", type=click.Choice(["train", "validation", "test"]), help="Only these rows.")
@json_option
def fetch(reference: str, output: str | None, split: str | None, as_json: bool) -> None:
    """Get a training set's table, building it first if need be.

    Example: featurestore fetch fraud --split train -o train.parquet
    """
    if output:
        from featurestore.engine.tables import output_path

        output_path(output)  # before a build that may be long
    data = open_store().fetch(reference)
    _report(data.result)
    if output:
        data.write(output, split)
        say(f"Wrote {counted(data.rows[split] if split else sum(data.rows.values()), 'row')} to {output}.")
    if as_json:
        print_json(vars(data.result) | ({"output": output} if output else {"preview": _first_rows(data, split)}))
    elif not output:
        _preview(_first_rows(data, split))


@main.command()
@click.argument("reference", metavar="SET_OR_BUILD", shell_complete=set_or_build)
@click.argument("rows", type=click.Path())
@click.option("-o", "--output", type=click.Path(dir_okay=False), required=True, help="A .parquet or .csv file.")
@click.option("--label", is_flag=True, help="Compute the label too.")
@json_option
def transform(reference: str, rows: str, output: str, label: bool, as_json: bool) -> None:
    """Apply a build's fitted plan to new rows.

    A set's name means the last-used build of its current version.

    Example: featurestore transform fraud today.csv -o today.parquet
    """
    count = open_store().transform(reference, rows, output, label=label)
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
        say(f"  {name} {'added' if count > 0 else 'removed'} {counted(abs(count), 'row')}")
    if result.nulls_introduced:
        say(f"  new NULLs: {listed((f'{name} {count:,}' for name, count in result.nulls_introduced.items()), most=10)}")
    if result.found_nothing:
        worst_first = sorted(result.found_nothing.items(), key=lambda item: (-item[1], item[0]))
        shares = (f"{name} {'<0.1%' if 0 < share < 0.001 else f'{share:.1%}'}" for name, share in worst_first)
        say(f"  found nothing: {listed(shares, most=8)}")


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
        print_table(headers, [[name, *(row[name] for row in rows)] for name in names], keep_empty=True)
