"""What `gc` reports."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Garbage:
    """A file or a folder that nothing needs.

    `kind` is an area of the store, such as `snapshots` or `columns`, or else `staging`, `cache` or, for this machine's
    copy of a file in a bucket, `copies`.
    """

    kind: str
    path: str
    size: int


@dataclass(frozen=True)
class Collected:
    """What was freed or, in a dry run, what would be."""

    dry_run: bool
    deleted_builds: list[str]
    freed: list[Garbage]
    bytes: int
    # Notes on how a source's file was read, whose snapshot is gone.
    ingests: int
