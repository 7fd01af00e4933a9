"""How the results of `show`, `diff`, `explain`, `verify` and `drift` are laid out for people."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from featurestore.cli.output import (
    abridged,
    cell,
    percent,
    print_fields,
    print_heading,
    print_line,
    print_section,
    print_table,
    safe,
    sizes,
    when,
)
from featurestore.errors import counted, listed

Found = Mapping[str, Any]
_MOST = 12  # rows of a fitted table, or items of a list
_MOST_PARAMETERS = 6  # of one feature, in a diff
_MOST_ROWS = 20  # of history, in an explanation
_INDENT = "   "
_LEFT_OUT = {"not_yet_known": "later row", "replaced": "replaced state", "expired": "expired row"}
_TESTS = {"ks": "KS", "chi_square": "chi²"}
_VERDICTS = {
    "within chance": "the PSI is above the threshold, but so few rows could give that by chance.",
    "calendar": "it is worked out from a date alone, and recent rows cannot have the dates of all.",
    "refitted": "each build fitted its own encoding, so the feature is judged by its input.",
    "cross-fitted": "the encoding differs as much between folds of train, so the feature is judged by its input.",
}


# show


def print_details(found: Mapping[str, Any]) -> None:
    (_print_build if found["kind"] == "build" else _print_version)(found)


def _print_fitted(parameters: Mapping[str, Any], indent: str = "  ") -> None:
    nested = {name: value for name, value in parameters.items() if _is_table(value) or _holds_tables(value)}
    short = {
        name: listed(map(cell, v), _MOST) if _is_long(v) else v for name, v in parameters.items() if name not in nested
    }
    print_fields(short, indent)
    for name, value in nested.items():
        if not _is_table(value):
            print_line(indent + safe(name))
            _print_fitted(value, indent + "  ")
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
    shown = ("hash", "computes", "description", "owner", "tags", "location", "aliases")
    about = {name: found.get(name) for name in shown}
    print_fields(
        {**about, **found["settings"], "reads": found["inputs"], "builds": listed(found["builds"][::-1])}, "  "
    )
    if snapshot := found.get("snapshot"):
        print_section(f"As last built: {_describe_snapshot(snapshot)}")
        print_table(["column", "type"], snapshot["columns"].items(), "  ")
        print_fields({name: value for name, value in snapshot["reading"].items() if value}, "  ")
    for fit in found.get("fits", []):
        print_section(f"{'Fitted' if fit['parameters'] else 'Computed'} for {fit['set']}, build {fit['build']}")
        _print_fitted({"columns": fit["columns"], **fit["parameters"]})


def _print_build(found: Mapping[str, Any]) -> None:
    print_heading(f"build {found['build']} of {found['set']}@{found['version']}")
    fields = {
        "built": f"{when(found['created_at'])} UTC by {found['author']}, on {found['engine']}",
        "aliases": found["aliases"],
        "as of": found["as_of"] and f"{when(found['as_of'])} UTC",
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
    print_table(["name", "type", "role", "nulls"], abridged([list(column.values()) for column in columns]), "  ")
    for feature in found["features"]:
        if feature["parameters"]:
            print_section(f"{feature['name']}@{feature['version']} ({feature['transform']})")
            _print_fitted(feature["parameters"])


def _describe_snapshot(snapshot: Mapping[str, Any]) -> str:
    files = snapshot["files"]
    rows, empty = sum(file["rows"] for file in files), sum(file["empty_rows"] for file in files)
    skipped = f"; {counted(empty, 'empty row')} skipped" if empty else ""
    origin = snapshot["table_version"] or listed(file["origin"] for file in files if not file["continues"])
    return f"snapshot {snapshot['id'][:12]}, {counted(rows, 'row')} of {origin}{skipped}"


# diff


def print_diff(found: Found) -> None:
    builds, names = found["builds"], [f"{found[side]['name']}@{found[side]['version']}" for side in ("before", "after")]
    if found["kind"] == "build":
        names = [f"{build['build']} ({build['set']})" for build in builds.values()]
    print_heading(f"{found['kind']} {names[0]} → {names[1]}")
    if found["before"]["hash"] == found["after"]["hash"]:
        print_line("Their definitions are the same.")
    if builds and (found["causes"] or found["kind"] == "build"):
        print_line(f"Cause: {_in_words(found['causes'])}." if found["causes"] else "They are the same build.")
    print_changes("Settings", found["settings"], unset="(not set)")
    _print_inherited(found["inherited"])
    if not builds:
        print_line("\nFitted parameters and values can be compared once both have been built.")
    elif builds["before"] != builds["after"] or found["before"] != found["after"]:
        _print_builds(found)


def _in_words(items: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(items[:-1]), items[-1]]))


def _print_builds(found: Found) -> None:
    print_section("Builds")
    rows = [
        (side, each["build"], each["set"], when(each["created_at"]), when(each["as_of"] or ""), sizes(each["rows"]))
        for side, each in found["builds"].items()
    ]
    print_table(["", "build", "set", "built (UTC)", "as of", "rows"], rows, "  ")
    if found["data"]:
        print_section("Data")
        print_fields({each["source"]: _describe_data(each) for each in found["data"]}, "  ")
    print_changes("What the set decided", found["choices"])
    print_changes("Engine and libraries", found["environment"])
    _print_parameters(found["parameters"])
    print_section("Values")
    print_fields({f"columns {what}": listed(found[f"columns_{what}"], _MOST) for what in ("added", "removed")}, "  ")
    _print_values(found["values"])


def print_changes(title: str, changes: Sequence[Found], unset: str = "") -> None:
    if changes:
        print_section(title)
        print_table(["", "before", "after"], [(each["name"], *_sides(each, unset)) for each in changes], "  ")


def _sides(change: Found, unset: str) -> list[str]:
    """Of two long lists, only what one has and the other lacks."""
    a, b = change["before"], change["after"]
    if isinstance(a, list) and isinstance(b, list) and max(len(a), len(b)) > _MOST:
        own = [[cell(item) for item in one if item not in other] for one, other in ((a, b), (b, a))]
        if not any(own) and a != b:
            return [counted(len(a), "item"), "the same, in another order"]
        return [
            counted(len(whole), "item") + (f", with {listed(only, 4)}" if only else "")
            for whole, only in zip((a, b), own, strict=True)
        ]
    return [unset if value is None else cell(value) for value in (a, b)]


def _print_inherited(inherited: Sequence[Found]) -> None:
    def why(each: Found) -> str:
        edits = (f"{change['name']}: {' → '.join(_sides(change, '(not set)'))}" for change in each["settings"])
        return "; ".join(edits) or "only its inputs changed"

    if inherited:
        print_section("Inherited from inputs")
        print_fields({f"{each['name']}@{each['before']} → @{each['after']}": why(each) for each in inherited}, "  ")


def _describe_data(change: Found) -> str:
    files = [f"{what} {listed(names)}" for what in ("edited", "added", "removed") if (names := change[f"files_{what}"])]
    return "; ".join([f"{change['rows']['before']:,} → {change['rows']['after']:,} rows", *files])


def _print_parameters(fits: Sequence[Found]) -> None:
    if not fits:
        return
    print_section("Fitted parameters")
    rows: list[Sequence[str]] = []
    for fit in (fit for fit in fits if fit["changed"]):
        shown = sorted(fit["parameters"], key=lambda pair: not pair["changed"])[:_MOST_PARAMETERS]
        for position, pair in enumerate(shown):
            before, after = _sides(pair, "none")
            rows.append(
                ("" if position else fit["feature"], pair["name"], before, after if pair["changed"] else "same")
            )
        if more := fit["changed"] - sum(pair["changed"] for pair in shown):
            rows.append(("", f"… and {counted(more, 'more change')}", "", ""))
    print_table(["feature", "parameter", "before", "after"], rows, "  ")
    print_fields({"unchanged": listed((fit["feature"] for fit in fits if not fit["changed"]), _MOST)}, "  ")


def _print_values(values: Found) -> None:
    if reason := values.get("not_compared"):
        return print_line(safe(f"  Not compared: {reason}"))
    if not (rows := values["rows"]):
        print_line("  The sources hold other rows, and no `keep` columns identify them, so distributions are compared.")
        return _print_distributions(values["columns"], "  ")
    how = listed(values["keys"]) or "their position in the source"
    others = {"added": rows["added"], "removed": rows["removed"], "moved to another split": rows["moved"]}
    notes = "".join(f"; {count:,} {what}" for what, count in others.items() if count)
    print_line(safe(f"  {counted(rows['matched'], 'row')} matched by {how}{notes}."))
    table = [
        (
            each["name"],
            each["changed"],
            percent(each["changed"] / rows["matched"]),
            each["mean_change"],
            each["largest_change"],
            each["became_missing"] or None,
            each["became_known"] or None,
            " → ".join(_sides(each["example"], "NULL")),
        )
        for each in values["columns"]
        if each["changed"]
    ]
    headers = ["column", "changed", "share", "mean change", "largest", "now NULL", "was NULL", "for example"]
    print_table(headers, table, "  ")
    return print_fields({"unchanged": listed((c["name"] for c in values["columns"] if not c["changed"]), _MOST)}, "  ")


# explain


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
        fields[f"fitted {row['column']}"] = f"{_value(row['value'])} for {_named_values(row['key'])}{unseen}"
    if neighbours := step.get("filled_from"):
        fields["filled from"] = " and ".join(
            f"{_value(n['value'])} in row {n['file_row']} of {n['file']}" for n in neighbours
        )
    parameters = (
        {"fitted": step["parameters"]} if step["parameters"].keys() & {*fields, "result"} else step["parameters"]
    )
    result = _value(step["result"]) if step["computed"] else "unknown: a Python function has changed since the build"
    _print_fitted({**fields, **parameters, **_history_fields(step.get("history")), "result": result}, _INDENT)
    if history := step.get("history"):
        _print_rows(history)


def _history_fields(history: Found | None) -> dict[str, str]:
    if not history:
        return {}
    times = [
        history["since"] and f"from {history['since']}",
        history["until"] and f"{'up to' if history['agg'] == 'lookup' else 'before'} {history['until']}",
        history["as_of"] != history["until"] and f"as known at {history['as_of']}",
    ]
    left_out = ", ".join(counted(history[why], noun) for why, noun in _LEFT_OUT.items() if history.get(why))
    used = f"{counted(history['row_count'], 'row')} of {history['source']}"
    return {
        "key": _named_values(history["key"]),
        "times": ", ".join(filter(None, times)),
        "used": f"{used}; {left_out} left out" if left_out else used,
    }


def _print_rows(history: Found, indent: str = _INDENT) -> None:
    """The source's rows that a value was made from and, in a join of joins, the rows behind each of those."""

    def state(row: Found) -> str | None:
        return f"{row['state']} of {row['states']} for {_named_values(row['id'])}" if "id" in row else None

    rows = history["rows"][:_MOST_ROWS] if history["agg"] == "first" else history["rows"][-_MOST_ROWS:]
    table = [
        (r.get("time"), r.get("available"), r.get("valid_to"), state(r), _value(r["value"]), r["file"], r["file_row"])
        for r in rows
    ]
    print_table(["time", "available", "valid to", "state", "value", "file", "row from 0"], table, indent + "  ")
    if more := history["row_count"] - len(rows):
        print_line(f"{indent}  … and {counted(more, 'more row')}; --json lists more.")
    for row in rows:
        for hop in row.get("hops", ()):
            print_line(safe(f"{indent}  {hop['column']} for row {row['file_row']} of {row['file']}"))
            _print_fitted({**_history_fields(hop["history"]), "result": _value(hop["result"])}, indent + "    ")
            _print_rows(hop["history"], indent + "    ")


def _named_values(values: Found) -> str:
    return ", ".join(f"{name} {_value(value)}" for name, value in values.items())


def _value(value: Any) -> str:
    """A number keeps more digits than elsewhere, so that it can be found in its file."""
    if isinstance(value, float):
        return f"{value:.12g}"
    is_unclear = isinstance(value, str) and (value != value.strip() or value in ("", "NULL"))
    return "NULL" if value is None else f"'{safe(value)}'" if is_unclear else cell(value)


# verify and drift


def print_verification(found: Found) -> None:
    counts = {"build": len(found["builds"]), "file": found["files"], "version": found["versions"]}
    scope = (
        f"{', '.join(counted(count, noun) for noun, count in counts.items())} and {counted(found['events'], 'event')}"
    )
    if not found["ok"]:
        print_heading(f"FAILED: {counted(len(found['problems']), 'problem')} in {scope}.")
    else:
        print_heading(f"Verified {scope}. Nothing {'that could be checked ' if found['not_checked'] else ''}differs.")
    for each in found["problems"]:
        print_line(safe(f"  {each['subject']}: {each['message']}"))
    if found["not_checked"]:
        print_section("Not checked")
    for each in found["not_checked"]:
        print_line(safe(f"  the {each['check']} of {each['subject']}: {each['message']}"))
    if found["ok"] and found["chain"]:
        print_line(safe(f"The log ends at event {found['events']}, whose chain is {found['chain']}."))


def print_drift(found: Found) -> None:
    print_heading(f"{_describe_rows(found['before'])} → {_describe_rows(found['after'])}")
    columns = sorted(found["columns"], key=lambda each: (each["verdict"] != "drifted", -each["psi"]))
    _print_distributions(
        [each | {"among": each["rows"] != found["after"]["rows"] and each["rows"]} for each in columns]
    )
    print_line()
    verdicts = {each["verdict"] for each in columns}
    notes = {verdict: meaning for verdict, meaning in _VERDICTS.items() if verdict in verdicts}
    print_fields(notes | {"in one build only": listed(found["not_compared"], 12)})
    for each in found["predicts_label"]:
        print_line(
            safe(f"Possible leak: {each['name']} alone predicts the label ({each['score']:.1%} of its variance).")
        )
    limit = f"a PSI of {found['threshold']:g}"
    drifted = f"{counted(len(found['drifted']), 'column')} drifted past {limit}: {listed(found['drifted'], 12)}."
    print_heading(f"No column drifted past {limit}." if found["ok"] else drifted)


def _print_distributions(columns: Sequence[Found], indent: str = "") -> None:
    rows = [
        (
            each["name"],
            None if each.get("role") == "feature" else each.get("role"),
            each.get("verdict"),
            each.get("among") or None,
            f"{each['psi']:.3f}",
            f"{_TESTS[each['test']]} {each['statistic']:.3g}",
            "<0.001" if each["p_value"] < 0.001 else f"{each['p_value']:.3f}",
            each["mean"] and _describe_means(*each["mean"].values()),
            " → ".join(f"{share:.1%}" for share in each["missing"].values()) if any(each["missing"].values()) else None,
            _describe_unseen(each),
        )
        for each in columns
    ]
    print_table(["column", "role", "verdict", "in rows", "PSI", "test", "p", "mean", "missing", "unseen"], rows, indent)


def _describe_means(before: float, after: float) -> str:
    """Both to the same decimal place, so that a mean of 1e-17 shows as the 0 that it is."""
    places = 3 - math.floor(math.log10(max(abs(before), abs(after), 1e-9)))
    return " → ".join(f"{round(mean, places) + 0:.10g}" for mean in (before, after))


def _describe_rows(side: Found) -> str:
    if "since" in side:
        place = f"{side['set']} (build {side['build']})" if "build" in side else side["file"]
        return f"{counted(side['count'], 'row')} since {side['since']} in {place}"
    if "build" not in side:
        return f"{counted(side['count'], 'new row')} in {side['file']}"
    return f"{side['rows']} rows of {side['set']} (build {side['build']})"


def _describe_unseen(column: Found) -> str | None:
    if not (unseen := column["unseen"]):
        return None
    if unseen.get("column", column["name"]) != column["name"]:
        return f"see {unseen['column']}"
    examples = unseen["examples"][:3]
    more = f" and {unseen['categories'] - len(examples):,} more" if unseen["categories"] > len(examples) else ""
    return f"{cell([f'{each:.30}' for each in examples])}{more} ({counted(unseen['rows'], 'row')})"
