"""Writes docs/performance.md, its chart, and the estimate in docs/spark.md, from the results."""

import os
import platform
import re
from importlib.metadata import version
from pathlib import Path

import psutil

from benchmarks.profiles import ACTIVITIES
from benchmarks.spark.estimate import estimate
from benchmarks.survey import COMMANDS
from benchmarks.targets import BOUNDS, TARGETS
from docs.generate import table

DOCS = Path(__file__).parents[1] / "docs"
_LIBRARIES = ("duckdb", "pyarrow", "polars", "pandas", "scikit-learn", "mlflow", "pyspark")


def describe_machine() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    chip = cpuinfo.read_text().partition("model name")[2].splitlines()[0].strip("\t :") if cpuinfo.exists() else ""
    libraries = ", ".join(f"{name} {version(name)}" for name in _LIBRARIES)
    memory = psutil.virtual_memory().total / 2**30
    return (
        f"{os.cpu_count()} cores of {chip or platform.machine()}, {memory:.0f} GiB, "
        f"{platform.system()}; Python {platform.python_version()}, {libraries}, Feast 0.69"
    )


def write(results: dict) -> None:
    """`page.md` is the text. Each `{{name}}` in it becomes a table."""
    text = Path(__file__).with_name("page.md").read_text(encoding="utf-8")
    forms = {"machine": str, "transforms": _transforms, "survey": _survey, "profiles": _profiles, "tracking": _tracking}
    parts = {name: forms.get(name, _times)(measured) for name, measured in results.items()}
    parts |= {"targets": _targets(results), "bounds": _bounds(results)}
    absent = "`python -m benchmarks {}` has not been run."
    text = re.sub(r"{{([\w-]+)}}", lambda found: parts.get(found[1]) or absent.format(found[1]), text)
    (DOCS / "performance.md").write_text(f"<!-- Written by `python -m benchmarks`. -->\n\n{text}", encoding="utf-8")
    spark = (DOCS / "spark.md").read_text(encoding="utf-8")
    spark = re.sub(
        r"(<!-- Written by [^\n]*\n\n)(\|[^\n]*\n)+", lambda found: f"{found[1]}{estimate(results).strip()}\n", spark
    )
    (DOCS / "spark.md").write_text(spark, encoding="utf-8")
    _draw(results, DOCS / "images" / "performance.png")


def _duration(seconds: float) -> str:
    unit, scale = next((each for each in (("s", 1), ("ms", 1e3)) if seconds * each[1] >= 1), ("µs", 1e6))
    return f"{seconds * scale:.3g} {unit}"


def _ratio(times: float) -> str:
    return f"{times:,.0f}x" if times >= 20 else f"{times:.{1 if times >= 3 else 2}f}".rstrip("0").rstrip(".") + "x"


_MEASURES = {
    "per_second": ("Requests a second", "{:,.0f}".format),
    "p50": ("p50", _duration),
    "p99": ("p99", _duration),
    "seconds": ("Time", _duration),
    "peak_gb": ("Peak memory", "{:.2f} GB".format),
    "columns": ("Columns", "{:.0f}".format),
    "auc": ("Test AUC", "{:.3f}".format),
}


def _times(measured: dict) -> str:
    shown = [key for key in _MEASURES if key in next(iter(measured.values()))]
    rows = [[name, *(_MEASURES[key][1](each[key]) for key in shown)] for name, each in measured.items()]
    return table(["", *(_MEASURES[key][0] for key in shown)], rows)


def _verdict(target, ratio: float) -> str:
    if ratio >= target.goal and ratio >= (target.must or 0):
        return "goal met"
    if target.must:
        return "met" if ratio >= target.must else "**missed**"
    return "ahead" if ratio >= 1 else "**behind**"


def _targets(results: dict) -> str:
    def row(target):
        ratio, peer, times = target.ratio(results), target.best_peer(results), results[target.workload]
        must = _ratio(target.must) if target.must else ""
        theirs = f"{peer.partition(', ')[0]}: {_cost(times[peer])}"
        return [
            target.title,
            _cost(times[target.ours]),
            theirs,
            _ratio(ratio),
            must,
            _ratio(target.goal),
            _verdict(target, ratio),
        ]

    return table(
        ["Workload", "Ours", "Fastest peer", "Our speed", "Target", "Goal", ""], [*map(row, _measured(results))]
    )


def _cost(measured: dict) -> str:
    return f"{_duration(measured['seconds'])}, {measured['peak_gb']:.1f} GB"


def _bounds(results: dict) -> str:
    def row(bound):
        figure = bound.figure(*(results[name] for name in bound.workloads))
        verdict = "met" if figure <= bound.most else "**missed**"
        return [bound.title, f"{figure:.3g}{bound.unit}", f"{bound.most:g}{bound.unit}", verdict]

    return table(["", "Measured", "At most", ""], [row(each) for each in BOUNDS if results.keys() >= {*each.workloads}])


def _measured(results: dict) -> list:
    return [target for target in TARGETS if target.workload in results]


def _tracking(times: dict) -> str:
    cases = dict.fromkeys(name.rpartition(", ")[0] for name in times)
    rows = [
        [case, *(_duration(times[f"{case}, tracking {state}"]["seconds"]) for state in ("off", "on"))] for case in cases
    ]
    return table(["", "Tracking off", "Tracking on"], rows)


def _survey(shapes: dict) -> str:
    rows = [
        [name, *(f"{own[name]['seconds']:.1f}" if name in own else "" for own in shapes.values())] for name in COMMANDS
    ]
    peaks = [f"{max(each['peak_gb'] for each in own.values()):.2f} GB" for own in shapes.values()]
    return table(["Seconds", *shapes], [*rows, ["Highest memory of any", *peaks]])


def _profiles(runs: dict) -> str:
    totals = {title: sum(run[activity] for activity in ACTIVITIES) for title, run in runs.items()}
    rows = [
        [activity, *(f"{run[activity] / totals[title]:.0%}" for title, run in runs.items())] for activity in ACTIVITIES
    ]
    return table(["", *runs], [*rows, ["Time on one thread", *map(_duration, totals.values())]])


def _transforms(sizes: dict) -> str:
    def row(name, case):
        times = [size[name] for size in sizes.values()]
        cells = [f"{_duration(each['ours'])}, {_ratio(each['reference'] / each['ours'])}" for each in times]
        return [f"`{name}`{' †' if case['delegated'] else ''}", case["reference_name"], *cells]

    return table(["Transform", "Reference", *sizes], [row(*item) for item in next(iter(sizes.values())).items()])


def _draw(results: dict, path: Path) -> None:
    from matplotlib.figure import Figure

    targets = _measured(results)[::-1]
    ratios, titles = (
        [target.ratio(results) for target in targets],
        [target.title.replace("`", "") for target in targets],
    )
    figure = Figure(figsize=(8, 1 + 0.26 * len(targets)), layout="constrained")
    axes = figure.subplots()
    colours = ["#c8553d" if "*" in _verdict(*each) else "#2a7f9e" for each in zip(targets, ratios, strict=True)]
    axes.barh(titles, [ratio - 1 for ratio in ratios], left=1, color=colours, height=0.6)
    for place, (target, ratio) in enumerate(zip(targets, ratios, strict=True)):
        axes.annotate(
            _ratio(ratio), (max(ratio, target.must or 1, 1), place), (6, 0), textcoords="offset points", va="center"
        )
    musts = [(target.must, place) for place, target in enumerate(targets) if target.must]
    axes.scatter(*zip(*musts, strict=True), marker="|", s=160, color="black", label="target", zorder=3)
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.set(
        xscale="log", xlabel="Our speed, as a multiple of the peer's", xlim=(min(*ratios, 1) / 1.5, max(ratios) * 4)
    )
    axes.xaxis.set_major_formatter(lambda value, _: f"{value:,g}x")
    axes.margins(y=0.01)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper right")
    figure.savefig(path, dpi=100)
