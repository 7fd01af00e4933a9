"""How `explain` lays out the making of a value."""

from collections.abc import Mapping
from typing import Any

from featurestore.cli.details import print_parameters
from featurestore.cli.findings import print_section
from featurestore.cli.output import print_heading, print_line, print_table
from featurestore.cli.text import cell, safe
from featurestore.errors import counted

Found = Mapping[str, Any]
_MOST_ROWS, _INDENT = 20, "   "


def print_explanation(found: Found) -> None:
    print_heading(", ".join(f"{name} = {_value(value)}" for name, value in found["values"].items()))
    kept = f"; {cell(found['keep'])}" if found["keep"] else ""
    print_line(safe(f"Row {found['row']} of build {found['build']} ({found['set']}), in {found['split']}{kept}."))
    if found["source_row"] is None:
        return print_line("This row is synthetic: `resample` made it up from train rows, so it has no raw cells.")
    if found["synthetic"]:
        print_line("This row is synthetic: `resample` copied it from the train row that is explained here.")
    print_section("Raw cells")
    cells = [(c["source"], c["column"], _value(c["value"]), c["file"], c["file_row"]) for c in found["cells"]]
    print_table(["source", "column", "value", "file", "row from 0"], cells, _INDENT)
    for number, step in enumerate(found["steps"], 1):
        print_section(f"{number}. {step['column']}: {step['transform']}, by {step['name']}@{step['version']}")
        _print_step(step)
    if found["reproduced"] and found["steps"]:
        print_line("\nEach step was computed again from the build's own copy of the data.")
    return None


def _print_step(step: Found) -> None:
    fields = {"formula": step["formula"]}
    if "fold" in step:
        own = f"{step['fold']}; a train row's value is learned from the other folds alone"
        fields["fold"] = "none; the value is learned from all the train rows" if step["fold"] is None else own
    for row in step.get("fitted_rows", []):
        unseen = "" if row["seen"] else ", the default, as train has no such row"
        key = ", ".join(f"{name} {_value(value)}" for name, value in row["key"].items())
        fields[f"fitted {row['column']}"] = f"{_value(row['value'])} for {key}{unseen}"
    if neighbours := step.get("filled_from"):
        fields["filled from"] = " and ".join(
            f"{_value(n['value'])} in row {n['file_row']} of {n['file']}" for n in neighbours
        )
    parameters = (
        {"fitted": step["parameters"]} if step["parameters"].keys() & {*fields, "result"} else step["parameters"]
    )
    result = _value(step["result"]) if step["computed"] else "unknown: a Python function has changed since the build"
    print_parameters({**fields, **parameters, **_history_fields(step.get("history")), "result": result}, _INDENT)
    if history := step.get("history"):
        _print_rows(history)


def _history_fields(history: Found | None) -> dict[str, str]:
    if not history:
        return {}
    until = f"{'up to' if history['agg'] == 'lookup' else 'before'} {history['as_of']}" if history["as_of"] else ""
    later = f"; {counted(history['not_yet_known'], 'later row')} left out" if history["not_yet_known"] else ""
    return {
        "key": ", ".join(f"{name} {_value(value)}" for name, value in history["key"].items()),
        "times": f"from {history['since']}, {until}" if history["since"] else until,
        "used": f"{counted(history['row_count'], 'row')} of {history['source']}{later}",
    }


def _print_rows(history: Found) -> None:
    rows = history["rows"][:_MOST_ROWS] if history["agg"] == "first" else history["rows"][-_MOST_ROWS:]
    table = [(r.get("time"), r.get("available"), _value(r["value"]), r["file"], r["file_row"]) for r in rows]
    print_table(["time", "available", "value", "file", "row from 0"], table, _INDENT + "  ")
    if more := history["row_count"] - len(rows):
        print_line(f"{_INDENT}  … and {counted(more, 'more row')}; --json lists more.")


def _value(value: Any) -> str:
    """A number keeps more digits than elsewhere, so that it can be found in its file."""
    if isinstance(value, float):
        return f"{value:.12g}"
    is_unclear = isinstance(value, str) and (value != value.strip() or value in ("", "NULL"))
    return "NULL" if value is None else f"'{safe(value)}'" if is_unclear else cell(value)
