"""What the methods of `FeatureStore` return."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal

from featurestore.display import Shown


@dataclass(frozen=True, repr=False)
class Change(Shown):
    """What registering did to one definition.

    `action` is `created`, `changed`, `inherited` (only its inputs changed), `restored` (an earlier version is current
    again), `updated` (the same version, with another description, location or pin), `archived`, `unchanged` or
    `behind` (a colleague has changed it and this folder has not, so their edit stays).
    """

    kind: str
    name: str
    version: int
    hash: str
    action: str
    previous: int | None
    inputs_changed: list[str]
    # The `name`, `before` and `after` of each setting that changed, a `path`, a `url` or a description among them.
    settings: list[dict[str, Any]] = field(default_factory=list)


@dataclass(frozen=True, repr=False)
class Registration(Shown):
    """What `register` did, or in a dry run would do."""

    changes: list[Change]
    dry_run: bool
    # The registered models that were trained on a version that this replaces.
    models: list[str] = field(default_factory=list)


@dataclass(frozen=True, repr=False)
class BuildResult(Shown):
    """What `build` made, or found already made."""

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
    # If the build is still being logged in the background, reading this waits for it.
    mlflow_run: str | None
    # For a build as of an earlier time: that time, and the sources that have no times, and so are as they are today.
    as_of: str | None = None
    untimed_sources: list[str] = field(default_factory=list)

    __slots__ = ("__dict__", "_find_run")

    def with_run_from(self, find_run: Callable[[], str | None]) -> "BuildResult":
        """A copy that calls `find_run` when its `mlflow_run` is first read."""
        del vars(copy := replace(self))["mlflow_run"]
        object.__setattr__(copy, "_find_run", find_run)
        return copy

    def __getstate__(self) -> dict[str, Any]:
        return asdict(self)

    if not TYPE_CHECKING:  # or any name would pass for an attribute

        def __getattr__(self, name):
            if name != "mlflow_run":
                return object.__getattribute__(self, name)
            return vars(self).setdefault(name, self._find_run())


@dataclass(frozen=True, repr=False)
class Synced(Shown):
    """What `sync` logged, and where."""

    # Without its credentials.
    tracking_uri: str
    # The command that opens MLflow's pages. A server needs none.
    ui: str | None
    # The run of each build that was logged just now.
    builds: dict[str, str]
    # The users' runs that were given their input and tags just now.
    links: list[str]


class Result(Shown, dict[str, Any]):
    """A dict of JSON values, as `--json` prints it, whose entries are also typed attributes.

    `found.ok` is `found["ok"]`. A subclass declares its entries. As an attribute, one that does not apply is None.
    """

    __slots__ = ()

    if not TYPE_CHECKING:  # or a type checker would accept any name

        def __getattr__(self, name):
            if name in self or any(name in getattr(each, "__annotations__", ()) for each in type(self).__mro__):
                return self.get(name)
            raise AttributeError(f"{type(self).__name__} has no '{name}'. It has: {', '.join(self)}.")

        def __dir__(self):
            return [*super().__dir__(), *self]


class DefinitionSummary(Result):
    """One version of a source, a feature or a set, and what its authors say of it."""

    name: str
    version: int
    hash: str
    description: str | None
    owner: str | None
    tags: list[str] | None


class SourceSummary(DefinitionSummary):
    """A row of `list("sources")`."""

    location: str
    key: str | list[str]
    time: str | None


class FeatureSummary(DefinitionSummary):
    """A row of `list("features")`."""

    transform: str
    inputs: list[str]
    allow_leak: bool


class SetSummary(DefinitionSummary):
    """A row of `list("sets")`. `builds` counts those of this version, and `aliases` has the build behind each."""

    source: str
    label: str | None
    features: list[str]
    builds: int
    aliases: dict[str, str]


class BuildSummary(Result):
    """A row of `list("builds")`. `version` is the set's, and `rows` has the size of each split."""

    build: str
    set: str
    version: int
    rows: dict[str, int]
    created_at: str
    mlflow_run: str | None
    aliases: list[str]


class VersionDetails(DefinitionSummary):
    """What `show` gives for a version.

    A set has `aliases`, and a source a `location` and its newest `snapshot`. A feature has its `fits`, and one
    sentence that says what it `computes`.
    """

    kind: Literal["source", "feature", "set"]
    current: bool
    archived: bool
    settings: dict[str, Any]
    inputs: list[str]
    builds: list[str]
    aliases: dict[str, str] | None
    computes: str | None
    fits: list[dict[str, Any]] | None
    location: str | None
    snapshot: dict[str, Any] | None


class BuildDetails(BuildSummary):
    """What `show` gives for a build. Each of `features` has its fitted `parameters`."""

    kind: Literal["build"]
    as_of: str | None
    engine: str
    author: str
    allow_leak: list[str]
    source_rows: int
    row_changes: dict[str, int]
    choices: dict[str, Any]
    libraries: dict[str, str]
    sources: list[dict[str, Any]]
    features: list[dict[str, Any]]
    columns: list[dict[str, Any]]
    gaps: list[dict[str, Any]]
    manifest: str


class AuditEvent(Result):
    """One event of the audit log. `builds` are those that were made from the version that it concerns."""

    sequence: int
    at: str
    author: str
    action: str
    kind: str
    name: str
    version: int
    hash: str
    message: str
    git_commit: str | None
    details: dict[str, Any]
    chain: str
    allow_leak: bool
    builds: list[str]


class Archival(Result):
    """What `archive` did. The action is `unchanged` if the name was already archived."""

    kind: str
    name: str
    version: int
    hash: str
    action: Literal["archived", "unchanged"]


class Diff(Result):
    """What differs between two versions or builds. The entries from `builds` on need both to have been built."""

    kind: str
    before: dict[str, Any]
    after: dict[str, Any]
    settings: list[dict[str, Any]]
    inherited: list[dict[str, Any]]
    builds: dict[str, Any] | None
    causes: list[str] | None
    data: list[dict[str, Any]] | None
    choices: list[dict[str, Any]] | None
    environment: list[dict[str, Any]] | None
    parameters: list[dict[str, Any]] | None
    columns_added: list[str] | None
    columns_removed: list[str] | None

    @property
    def value_changes(self) -> dict[str, Any] | None:
        """The entry `values`, a name that a dict already has a method of."""
        return self.get("values")


class Explanation(Result):
    """How one value came about. `reproduced` says whether the `steps` gave it again, and is None if they cannot run."""

    build: str
    set: str
    feature: str
    row: int
    split: str
    keep: dict[str, Any]
    source_row: int | None
    synthetic: bool
    reproduced: bool | None
    cells: list[dict[str, Any]]
    steps: list[dict[str, Any]]

    @property
    def column_values(self) -> dict[str, Any]:
        """The entry `values`: the row's value in each of the feature's columns."""
        return dict(self["values"])


class Finding(Result):
    """What one of `verify`'s checks has to say about a build, a version or the log."""

    subject: str
    check: str
    message: str


class Verification(Result):
    """What `verify` found. `files`, `versions` and `events` are counts, and `chain` is the log's last hash."""

    ok: bool
    problems: list[Finding]
    not_checked: list[Finding]
    builds: list[dict[str, Any]]
    files: int
    versions: int
    events: int
    chain: str | None


class Drift(Result):
    """What `drift` found. Each of `columns` has its measures and its `verdict`."""

    ok: bool
    threshold: float
    before: dict[str, Any]
    after: dict[str, Any]
    drifted: list[str]
    columns: list[dict[str, Any]]
    not_compared: list[str]
    predicts_label: list[dict[str, Any]]


class Lineage(Result):
    """A graph. Each node has `id`, `kind`, `name` and `label`, and each edge `from`, `to` and `role`."""

    direction: Literal["upstream", "downstream"]
    roots: list[str]
    nodes: list[dict[str, Any]]
    edges: list[dict[str, Any]]
