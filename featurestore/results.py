"""What `register` and `build` report."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Change:
    """What registering did to one definition.

    `action` is `created`, `changed`, `inherited` (only its inputs changed), `restored` (an earlier version is current
    again), `updated` (the same version, with another description, location or pin), `archived` or `unchanged`.
    """

    kind: str
    name: str
    version: int
    hash: str
    action: str
    previous: int | None
    inputs_changed: list[str]


@dataclass(frozen=True)
class Registration:
    changes: list[Change]
    dry_run: bool
    # The registered models that were trained on a version that this replaces.
    models: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class BuildResult:
    build: str
    set: str
    version: int
    reused: bool
    rows: dict[str, int]
    # The rows that each step removed (negative) or added.
    row_changes: dict[str, int]
    # How many of the table's columns were taken from earlier builds, and how many there are.
    columns_reused: int
    columns: int
    # By column, the NULLs that came from inputs that were not NULL.
    nulls_introduced: dict[str, int]
    # By column of history, the share of rows that matched no source row.
    found_nothing: dict[str, float]
    mlflow_run: str | None
