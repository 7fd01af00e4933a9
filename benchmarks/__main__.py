"""The command that runs the workloads and writes the performance page."""

import json
import sys
import traceback
from dataclasses import replace
from functools import partial
from pathlib import Path

import click

from benchmarks import (
    calls,
    commands,
    daily,
    discover,
    exploring,
    ingest,
    live,
    mixed_row,
    orders,
    page,
    profiles,
    serving,
    shapes,
    small_files,
    survey,
    text,
    tracking,
)
from benchmarks.harness import Options
from benchmarks.history import workloads as history
from benchmarks.spark import workloads as spark
from benchmarks.table import workloads as table
from benchmarks.transforms import workloads as transforms

RESULTS = Path(__file__).with_name("results.json")
WORKLOADS = {
    "table": table.table,
    "small-table": lambda options: table.table(replace(options, scale=1_000 / table.ROWS)),
    "orders": orders.orders,
    "ten-times": table.ten_times,
    "fetch": table.fetch,
    "tracking": tracking.tracking,
    "lookup": history.lookup,
    "lookup-text": partial(history.lookup, skewed_text=True),
    "windows": history.windows,
    "windows-text": partial(history.windows, skewed_text=True),
    "revised": history.revised,
    "two-hops": history.two_hops,
    "daily": daily.daily,
    "thirty-days": daily.thirty_days,
    "text": text.text,
    "text-row": text.text_row,
    "discover": discover.discover,
    "one-row": serving.one_row,
    "one-row-other": mixed_row.one_row,
    "online": serving.online_read,
    "http": serving.http,
    "live-read": live.live_read,
    "live-http": live.live_http,
    "busy-key": live.busy_key,
    **{f"push-{size}": partial(live.push, size=size) for size in (1, 1_000)},
    **{f"push-{size}-redis": partial(live.push, size=size, redis=True) for size in (1, 1_000)},
    "start-up": commands.start_up,
    "large-registry": commands.large_registry,
    "csv": ingest.ingest,
    "small-files": small_files.small_files,
    "one-more-file": small_files.one_more_file,
    **{name: partial(shapes.shape, name=name) for name in shapes.SIZES},
    **{name: partial(calls.call, name=name) for name in calls.CALLS},
    **{f"idea-{model}": partial(exploring.one_more_feature, model=model) for model in ("ridge", "boosting")},
    "profiles": profiles.profiles,
    "survey": survey.survey,
    "transforms": transforms.transforms,
    "spark-table": spark.table,
    "spark-windows": spark.windows,
}


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(list(WORKLOADS)), metavar="[WORKLOAD]...")
@click.option("--repeats", default=3, show_default=True, help="Runs of each contender.")
@click.option("--scale", default=1.0, help="A share of the rows, for a trial. The results are printed, not kept.")
@click.option("--page-only", is_flag=True, help="Write the page from the results that are kept.")
def main(names: tuple[str, ...], repeats: int, scale: float, page_only: bool) -> None:
    """Time some workloads, or all, beside their peers, and rewrite docs/performance.md."""
    results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    failed = []
    for name in () if page_only else names or WORKLOADS:
        print(name, file=sys.stderr)
        try:
            results[name] = WORKLOADS[name](Options(repeats, scale))
        except Exception:  # an hour's other workloads should not be lost with it
            traceback.print_exc()
            results.pop(name, None)
            failed.append(name)
            continue
        if scale != 1:
            print(json.dumps(results[name], indent=1))
            continue
        results["machine"] = page.describe_machine()
        RESULTS.write_text(json.dumps(results, indent=1) + "\n")
    if scale == 1:
        page.write(results)
    if failed:
        raise click.ClickException(f"these workloads failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
