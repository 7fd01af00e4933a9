"""How `diff` lays out what it found."""

from collections.abc import Mapping, Sequence
from typing import Any

from featurestore.cli.findings import print_distributions, print_section
from featurestore.cli.output import print_fields, print_heading, print_line, print_table
from featurestore.cli.text import cell, safe, sizes, when
from featurestore.errors import counted, listed

Found = Mapping[str, Any]
_MOST = 12  # items of a list
_MOST_PARAMETERS = 6  # of one feature


def print_diff(found: Found) -> None:
    builds, names = found["builds"], [f"{found[side]['name']}@{found[side]['version']}" for side in ("before", "after")]
    if found["kind"] == "build":
        names = [f"{build['build']} ({build['set']})" for build in builds.values()]
    print_heading(f"{found['kind']} {names[0]} → {names[1]}")
    if found["before"]["hash"] == found["after"]["hash"]:
        print_line("Their definitions are the same.")
    if builds and (found["causes"] or found["kind"] == "build"):
        print_line(f"Cause: {_in_words(found['causes'])}." if found["causes"] else "They are the same build.")
    _print_changes("Settings", found["settings"], unset="(not set)")
    _print_inherited(found["inherited"])
    if not builds:
        print_line("\nFitted parameters and values can be compared once both have been built.")
    elif builds["before"] != builds["after"] or found["before"] != found["after"]:
        _print_builds(found)


def _in_words(items: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(items[:-1]), items[-1]]))


def _share(share: float) -> str:
    return "<0.1%" if 0 < share < 0.001 else f"{share:.1%}"


def _print_builds(found: Found) -> None:
    print_section("Builds")
    rows = [
        (side, each["build"], each["set"], when(each["created_at"]), sizes(each["rows"]))
        for side, each in found["builds"].items()
    ]
    print_table(["", "build", "set", "built (UTC)", "rows"], rows, "  ")
    if found["data"]:
        print_section("Data")
        print_fields({each["source"]: _describe_data(each) for each in found["data"]}, "  ")
    _print_changes("What the set decided", found["choices"])
    _print_changes("Engine and libraries", found["environment"])
    _print_parameters(found["parameters"])
    print_section("Values")
    print_fields({f"columns {what}": listed(found[f"columns_{what}"], _MOST) for what in ("added", "removed")}, "  ")
    _print_values(found["values"])


def _print_changes(title: str, changes: Sequence[Found], unset: str = "") -> None:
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
        return print_distributions(values["columns"], "  ")
    how = listed(values["keys"]) or "their position in the source"
    others = {"added": rows["added"], "removed": rows["removed"], "moved to another split": rows["moved"]}
    notes = "".join(f"; {count:,} {what}" for what, count in others.items() if count)
    print_line(safe(f"  {counted(rows['matched'], 'row')} matched by {how}{notes}."))
    table = [
        (
            each["name"],
            each["changed"],
            _share(each["changed"] / rows["matched"]),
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
