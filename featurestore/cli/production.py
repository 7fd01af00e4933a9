"""Running a store in production: `promote`, `publish`, `push`, `serve`, `skew`, `gc` and `erase`."""

import signal
import sys
from collections import defaultdict
from gc import freeze
from typing import Any, TextIO

import click

from featurestore.cli.app import completing, json_option, main, open_store, set_or_build
from featurestore.cli.output import print_json, print_line, print_table, safe, say, when
from featurestore.errors import counted, listed


@main.command()
@click.argument("reference", metavar="BUILD_OR_ALIAS", shell_complete=set_or_build)
@click.option("--as", "alias", metavar="ALIAS", help="The alias to point at the build, such as prod.")
@click.option("--back", is_flag=True, help="Return the alias to the build before. Run it again to go further.")
@click.option("--remove", is_flag=True, help="End the alias.")
@click.option("-m", "--message", default="", help="Why, for the audit log.")
@json_option
def promote(as_json: bool, **options: Any) -> None:
    """Point an alias, such as fraud@prod, at a build.

    An alias works wherever a build's id does, and `gc` keeps its build.

    Example: featurestore promote 5f0c2a9e --as prod -m "Better recall"
    """
    done = open_store().promote(**options)
    now = f"is build {done.build}" if done.build else "is removed"
    before = f" It was {done.previous}." if done.previous not in (None, done.build) else ""
    print_json(done) if as_json else print_line(safe(f"{done.set}@{done.alias} {now}.{before}"))


@main.command()
@click.argument("reference", metavar="SET_OR_BUILD", shell_complete=set_or_build)
@click.option("--at", metavar="TIME", help="An ISO time, in UTC unless it names an offset. By default, now.")
@click.option("--force", is_flag=True, help="Replace a later publication or another store's, and write all afresh.")
@json_option
def publish(reference: str, at: str | None, force: bool, as_json: bool) -> None:
    """Write the history of a set's live and aliased builds to the online store.

    It replaces the set's last publication in one step, and running servers pick it up. Pushed rows move into the store.
    A set's name means the build that is live. To make a newer one live, give its id.

    Example: featurestore publish fraud --at 2026-11-01T06:00
    """
    done = open_store().publish(reference, at, force=force)
    summary = (
        f"Published {done.set}@{done.version} (build {done.build}) as of {when(done.at.isoformat())} UTC: "
        f"{counted(done.keys, 'key')} in {done.store}."
    ) + (f" Moved {counted(done.pushed, 'pushed row')} into the store." if done.pushed else "")
    print_json(done) if as_json else print_line(safe(summary))


@main.command()
@click.argument("source", shell_complete=completing("sources"))
@click.argument("file", required=False)
@click.option("--kafka", "brokers", metavar="BROKERS", help="Consume a topic from these brokers, such as host:9092.")
@click.option("--topic", metavar="NAME", help="The topic, whose messages are rows as JSON.")
@click.option("--group", metavar="NAME", help="The consumer group. By default, featurestore-SOURCE.")
@click.option("--kafka-config", type=click.File(), help="More of librdkafka's settings, as lines of name=value.")
@click.option(
    "--idle", type=click.FloatRange(0), metavar="SECONDS", help="Stop once the topic has been quiet this long."
)
@json_option
def push(
    source: str,
    file: str | None,
    brokers: str | None,
    topic: str | None,
    group: str | None,
    kafka_config: TextIO | None,
    idle: float | None,
    as_json: bool,
) -> None:
    """Add rows to a live source, from a file, from JSON Lines on stdin (-), or from Kafka.

    A file is taken whole or not at all, and the next request sees it. Pushing a row again changes nothing.

    Example: featurestore push payments new_payments.csv
    """
    from featurestore.deployment.online.push import read_lines

    if file and not any((brokers, topic, group, kafka_config, idle)):
        done: Any = open_store().push(source, read_lines(sys.stdin.buffer) if file == "-" else file)
        rejected = ""
    elif brokers and topic and not file:
        lines = (line.partition("=") for line in kafka_config or () if line.strip() and not line.startswith("#"))
        config = {name.strip(): value.strip() for name, _, value in lines}
        before = signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it leaves the group at once
        try:
            done = open_store().consume(source, brokers, topic, group=group, config=config, idle=idle)
        finally:
            signal.signal(signal.SIGTERM, before)
        rejected = f" Set aside {counted(done.rejected, 'message')} in {done.rejected_in}." if done.rejected else ""
    else:
        raise click.UsageError("Give either a FILE, or --kafka and --topic.")
    summary = f"Pushed {counted(done.rows, 'row')} to {done.source}, {done.new:,} of them new.{rejected}"
    print_json(done) if as_json else print_line(safe(summary))


@main.command()
@click.argument("reference", metavar="SET_OR_BUILD", shell_complete=set_or_build)
@click.option(
    "--host", default="127.0.0.1", show_default=True, help="Any but a loopback address needs FEATURESTORE_TOKEN."
)
@click.option("--port", type=click.IntRange(0, 65535), default=8000, show_default=True, help="0 takes a free one.")
@click.option(
    "--max-staleness",
    metavar="DURATION",
    help="Accept a publication up to this old. A source with no `refresh` needs it.",
)
@click.option("--log", is_flag=True, help="Keep every answer, for `skew`.")
@json_option
def serve(as_json: bool, **options: Any) -> None:
    """Serve a set's features over HTTP, and print the address.

    A set's name follows the live build, and an alias follows its promotions. Any other reference keeps to its build.

    Example: featurestore serve fraud@prod --port 8000 --log
    """

    def ready(url: str) -> None:
        freeze()  # or a full collection, searching all that was loaded, would stall a request
        print_json({"url": url}) if as_json else print_line(safe(url))

    open_store().serve(**options, ready=ready)


@main.command()
@click.argument("reference", metavar="SET_OR_BUILD", shell_complete=set_or_build)
@click.option(
    "--threshold", type=click.FloatRange(0, 1), default=0, help="The share that may differ. By default, none."
)
@click.option("--since", metavar="TIME", help="Leave out the requests that were answered before this ISO time.")
@json_option
def skew(reference: str, threshold: float, since: str | None, as_json: bool) -> None:
    """Work out the logged requests again, as a build would. Exit 1 if too many answers differ.

    Example: featurestore skew fraud --threshold 0.001
    """
    found = open_store().skew(reference, threshold=threshold, since=since)
    differing = {name: each for name, each in found.features.items() if each.differing}
    if as_json:
        print_json(found)
    elif differing:
        shares = [[name, each.differing, each.rows, f"{each.share:.2%}"] for name, each in differing.items()]
        print_table(["feature", "differing", "of", "share"], shares)
        examples = [
            [name, one.online, one.offline, one.row] for name, each in differing.items() for one in each.examples
        ]
        print_line()
        print_table(["feature", "online", "offline", "request"], examples)
    else:
        print_line(f"Every feature of {counted(found.rows, 'logged row')} equals what a build gives.")
    if not found.ok:
        sys.exit(1)


@main.command()
@click.option(
    "--delete", metavar="BUILD", multiple=True, shell_complete=completing("builds"), help="Delete this build first."
)
@click.option("--keep-last", metavar="N", type=click.IntRange(min=0), help="Delete all but each set's newest N builds.")
@click.option("--older-than", metavar="DURATION", help="Delete the builds past this age, such as 90d.")
@click.option("--force", is_flag=True, help="Delete a named build even if it is aliased, live or linked to a run.")
@click.option("-m", "--message", default="", help="Why the build is deleted, for the audit log.")
@click.option("--dry-run", is_flag=True, help="Show what would be freed, and change nothing.")
@json_option
def gc(dry_run: bool, as_json: bool, **options: Any) -> None:
    """Free the files that nothing needs.

    Every build is kept, unless it is named, or falls to --keep-last and --older-than.
    Those two spare any build that is aliased, live or linked to a run. It is safe beside other commands.

    Example: featurestore gc --keep-last 7 --older-than 90d --dry-run
    """
    result = open_store().gc(dry_run=dry_run, **options)
    if as_json:
        print_json(result)
    elif result.freed:
        sizes = defaultdict(list)
        for each in result.freed:
            sizes[each.kind].append(each.size)
        print_table(["kind", "count", "bytes"], [[kind, len(some), sum(some)] for kind, some in sizes.items()])
    for build, users in result.spared.items():
        say(f"Kept build {build}, which is used by {listed(users)}.")
    for build in result.deleted_builds if dry_run else ():
        say(f"Would delete build {build}.")
    say(f"{'Would free' if dry_run else 'Freed'} {_amount(result.bytes)}." if result.freed else "Nothing to free.")


@main.command()
@click.argument("source")
@click.option("--key", required=True, multiple=True, help="The entity's key. For several columns, repeat it in order.")
@click.option("-m", "--message", default="", help="Why, for the audit log. It must not hold the key.")
@click.option("--dry-run", is_flag=True, help="Show what would be erased, and change nothing.")
@json_option
def erase(source: str, key: tuple[str, ...], message: str, dry_run: bool, as_json: bool) -> None:
    """Remove one entity from a source, and from all that was made of it.

    It cannot be undone. If it is cut short, run it again.

    Example: featurestore erase payments --key 17 --dry-run
    """
    done = open_store().erase(source, key, message=message, dry_run=dry_run)
    if as_json:
        print_json(done)
        return
    if done.builds:
        rows = [[each.build, each.set, each.rows, each.entries, ", ".join(each.recomputed)] for each in done.builds]
        print_table(["build", "set", "rows", "fitted entries", "recomputed"], rows)
    verb, files = "Would erase" if dry_run else "Erased", counted(len(done.snapshots), "file")
    found = f"{verb} {counted(done.rows, 'row')} of {done.source}, in {files}."
    say(found if done.rows else f"No build's snapshot of {done.source} has that key.")
    for place in (*done.online, *(f"MLflow's run {run}" for run in done.mlflow_runs)):
        say(f"  and from {place}")
    say(f"Later snapshots {'would ' if dry_run else ''}leave the key out. Not reached:")
    for place in done.not_reached:
        say(f"  {place}")


def _amount(size: int) -> str:
    for unit, scale in (("TB", 10**12), ("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if size >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size} bytes"
