"""How `show` lays out a version or a build."""

from collections.abc import Mapping
from typing import Any

from featurestore.cli.findings import print_section
from featurestore.cli.output import print_fields, print_heading, print_line, print_table
from featurestore.cli.text import cell, safe, sizes, when
from featurestore.errors import counted, listed

_MOST = 12  # rows of a fitted table, or items of a list


def print_details(found: Mapping[str, Any]) -> None:
    (_print_build if found["kind"] == "build" else _print_version)(found)


def print_parameters(parameters: Mapping[str, Any], indent: str = "  ") -> None:
    nested = {name: value for name, value in parameters.items() if _is_table(value) or _holds_tables(value)}
    short = {
        name: listed(map(cell, v), _MOST) if _is_long(v) else v for name, v in parameters.items() if name not in nested
    }
    print_fields(short, indent)
    for name, value in nested.items():
        if not _is_table(value):
            print_line(indent + safe(name))
            print_parameters(value, indent + "  ")
        elif rows := value["rows"][:_MOST]:
            shown = [["null" if item is None else item for item in row.values()] for row in rows]
            print_table(list(rows[0]), shown, indent)
            if (more := value["row_count"] - len(rows)) > 0:
                print_line(f"{indent}… and {counted(more, 'more row')}, in {value['file']}")


def _is_table(value: Any) -> bool:
    return isinstance(value, Mapping) and "row_count" in value


def _holds_tables(value: Any) -> bool:
    return isinstance(value, Mapping) and any(map(_is_table, value.values()))


def _is_long(value: Any) -> bool:
    return isinstance(value, list) and len(value) > _MOST


def _print_version(found: Mapping[str, Any]) -> None:
    state = "archived" if found["archived"] else "current" if found["current"] else "not current"
    print_heading(f"{found['kind']} {found['name']}@{found['version']} ({state})")
    about = {name: found.get(name) for name in ("hash", "description", "owner", "tags", "location")}
    print_fields(
        {**about, **found["settings"], "reads": found["inputs"], "builds": listed(found["builds"][::-1])}, "  "
    )
    if snapshot := found.get("snapshot"):
        print_section(f"As last built: {_describe_snapshot(snapshot)}")
        print_table(["column", "type"], snapshot["columns"].items(), "  ")
        print_fields({name: value for name, value in snapshot["reading"].items() if value}, "  ")
    for fit in found.get("fits", []):
        print_section(f"{'Fitted' if fit['parameters'] else 'Computed'} for {fit['set']}, build {fit['build']}")
        print_parameters({"columns": fit["columns"], **fit["parameters"]})


def _print_build(found: Mapping[str, Any]) -> None:
    print_heading(f"build {found['build']} of {found['set']}@{found['version']}")
    fields = {
        "built": f"{when(found['created_at'])} UTC by {found['author']}, on {found['engine']}",
        "rows": f"{sizes(found['rows'])}, from {found['source_rows']:,}",
        "row changes": found["row_changes"],
        **found["choices"],
        "allowed to leak": found["allow_leak"],
        "mlflow run": found["mlflow_run"],
        "manifest": found["manifest"],
    }
    print_fields(fields, "  ")
    print_section("Sources")
    print_fields(
        {f"{each['name']}@{each['version']}": _describe_snapshot(each["snapshot"]) for each in found["sources"]}, "  "
    )
    print_section("Columns")
    columns = [column for column in found["columns"] if column["role"] != "bookkeeping"]
    print_table(["name", "type", "role", "nulls"], [list(column.values()) for column in columns], "  ")
    for feature in found["features"]:
        if feature["parameters"]:
            print_section(f"{feature['name']}@{feature['version']} ({feature['transform']})")
            print_parameters(feature["parameters"])


def _describe_snapshot(snapshot: Mapping[str, Any]) -> str:
    files = snapshot["files"]
    rows, empty = sum(file["rows"] for file in files), sum(file["empty_rows"] for file in files)
    skipped = f"; {counted(empty, 'empty row')} skipped" if empty else ""
    return f"snapshot {snapshot['id'][:12]}, {counted(rows, 'row')} of {listed(f['origin'] for f in files)}{skipped}"
