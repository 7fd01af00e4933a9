"""How `verify` and `drift` lay out what they found."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from featurestore.cli.output import print_fields, print_heading, print_line, print_table
from featurestore.cli.text import cell, safe
from featurestore.errors import counted, listed

Found = Mapping[str, Any]
_TESTS = {"ks": "KS", "chi_square": "chi²"}
_VERDICTS = {
    "within chance": "the PSI is above the threshold, but so few rows could give that by chance.",
    "refitted": "each build fitted its own encoding, so the feature is judged by its input.",
    "cross-fitted": "the encoding differs as much between folds of train, so the feature is judged by its input.",
}


def print_section(title: str) -> None:
    print_line()
    print_heading(title)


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
    print_distributions(columns)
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


def print_distributions(columns: Sequence[Found], indent: str = "") -> None:
    rows = [
        (
            each["name"],
            None if each.get("role") == "feature" else each.get("role"),
            each.get("verdict"),
            f"{each['psi']:.3f}",
            f"{_TESTS[each['test']]} {each['statistic']:.3g}",
            "<0.001" if each["p_value"] < 0.001 else f"{each['p_value']:.3f}",
            each["mean"] and _describe_means(*each["mean"].values()),
            " → ".join(f"{share:.1%}" for share in each["missing"].values()) if any(each["missing"].values()) else None,
            _describe_unseen(each),
        )
        for each in columns
    ]
    print_table(["column", "role", "verdict", "PSI", "test", "p", "mean", "missing", "unseen"], rows, indent)


def _describe_means(before: float, after: float) -> str:
    """Both to the same decimal place, so that a mean of 1e-17 shows as the 0 that it is."""
    places = 3 - math.floor(math.log10(max(abs(before), abs(after), 1e-9)))
    return " → ".join(f"{round(mean, places) + 0:.10g}" for mean in (before, after))


def _describe_rows(side: Found) -> str:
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
