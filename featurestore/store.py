"""The public interface. Each method hands over to the module that does the work, and imports it only then."""

from __future__ import annotations

import builtins
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NoReturn, Self, TypeAlias, cast, overload

from featurestore.analysis.starter import Project, start
from featurestore.audit.tracking import is_model_uri
from featurestore.build.cluster import Spark
from featurestore.display import Listing
from featurestore.errors import DefinitionError, NotFoundError, StoreError
from featurestore.results import (
    Archival,
    AuditEvent,
    BuildDetails,
    BuildResult,
    BuildSummary,
    Diff,
    Drift,
    Explanation,
    FeatureSummary,
    Lineage,
    Registration,
    SetSummary,
    SourceSummary,
    Synced,
    Verification,
    VersionDetails,
)
from featurestore.settings import Settings
from featurestore.storage.backend import Backend, Progress

if TYPE_CHECKING:
    from types import ModuleType

    from mlflow.models.model import ModelInfo

    from featurestore.analysis.compare import Comparison
    from featurestore.analysis.discovery.discover import Discovery
    from featurestore.analysis.result import Analysis, FilePath
    from featurestore.analysis.transformer import SetTransformer
    from featurestore.audit.erasure.erase import Erasure
    from featurestore.build.dataset import TrainingData
    from featurestore.definitions.loading import Definitions
    from featurestore.deployment.online.kafka import Consumed
    from featurestore.deployment.online.publish import Publication
    from featurestore.deployment.online.push import Pushed, Pushers
    from featurestore.deployment.online.reader import OnlineFeatures
    from featurestore.deployment.online.skew import Skew
    from featurestore.deployment.pipeline import Pipeline
    from featurestore.storage.gc import Collected
    from featurestore.storage.promotion import Promotion
    from featurestore.storage.registry.builds import BuildEntry, LinkedRun

Reference: TypeAlias = "str | TrainingData"


class FeatureStore:
    """A store of feature definitions, and of the training sets built from them.

    It is at `path`, else at `FEATURESTORE_HOME`, else the nearest `.featurestore/` at or above the working folder, else
    a new one there on the first write. Keyword arguments override settings, such as `tracking="off"`.
    `progress` is called with what is being done, the pieces finished, and their total (0 if unknown).
    `spark` is a SparkSession to build on. Giving one sets `engine="spark"`.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        progress: Progress | None = None,
        spark: Any = None,
        **settings: object,
    ) -> None:
        loaded = Settings.load(path, **(settings if spark is None else {"engine": "spark", **settings}))
        self._spark = Spark(loaded, spark)
        self._opened = Backend(loaded, progress, self._spark if loaded.engine == "spark" else None)

    def __repr__(self) -> str:
        return f"FeatureStore({str(self.path)!r})"

    @property
    def path(self) -> Path:
        """The store's folder."""
        return self._opened.settings.home

    @property
    def _backend(self) -> Backend:
        """The backend, once this machine's folder obeys what others have erased."""
        if self._opened.is_shared:
            from featurestore.audit.erasure import heed_erasures

            heed_erasures(self._opened)
        return self._opened

    @property
    def _logged(self) -> Backend:
        """The backend, once the builds that are being logged in the background have their MLflow runs."""
        from featurestore.audit.tracking.backlog import wait

        wait(backend := self._backend)
        return backend

    # Definitions

    def init(
        self,
        folder: str | os.PathLike[str] = ".",
        *,
        data: Any = None,
        label: str | None = None,
        model: Literal["linear", "trees"] = "linear",
        **reading: object,
    ) -> Project:
        """Write a starter project that runs offline into `folder`. It replaces nothing, and creates no store.

        With `data` (a file, a folder, a glob or a frame), write definitions that turn its columns into numbers with no
        gaps. A list or a dict gives several tables: the first holds the set's rows, and keys and times are proposed to
        join the rest. `label` is the column to predict. With the `model` trees, nothing is scaled or imputed. Other
        keywords say how to read the data, such as `sheet="2024"`.

        Example: `store.init("houses", data="houses.csv", label="price")`
        """
        return start(Path(folder), data, label, model, reading, self._opened.settings)

    def schema(self) -> dict[str, Any]:
        """Get the JSON Schema of a definition file, with which an editor completes each transform's settings.

        Example: `Path("features.schema.json").write_text(json.dumps(store.schema()))`
        """
        from featurestore.definitions.schema import definitions_schema

        return definitions_schema()

    def register(
        self,
        *definitions: Definitions,
        message: str = "",
        archive: str | Iterable[str] = (),
        dry_run: bool = False,
        force: bool = False,
    ) -> Registration:
        """Validate and register YAML files, folders of them, or `Source`, `Feature` and `TrainingSet` objects.

        A `transformer` can be given too, and its tuned settings then become versions.

        It is all or nothing. Whatever depends on a change, and has not pinned it, gets a new version too. `message`
        says why, for the audit log. `archive` retires names in the same step, if nothing current needs them afterwards.
        A `dry_run` stores nothing, and names the registered models that were trained on a version that would be
        replaced. It needs no data that the store has a snapshot of.

        A colleague's edit stays if this folder has not changed that definition since it last registered it. If both
        have changed it, that is refused, and `force` chooses this folder's.

        Example: `store.register("features.yaml", message="Use the median")`
        """
        from featurestore.build.register import register

        vars(self).pop("_pushers", None)  # they know the sources as they were
        done = register(self._backend, definitions, message, _several(archive), dry_run=dry_run, force=force)
        if not dry_run:
            return done
        from featurestore.audit.tracking.links import models_replaced

        return replace(done, models=models_replaced(self._backend, done.changes))

    def draft(self, *definitions: Definitions) -> Draft:
        """Open a store to try ideas in. It sees all of this one, but records nothing here or in MLflow.

        Any `definitions` are registered in it. Its `commit` brings a set over, with the builds already made.

        Example: `store.draft("ideas.yaml").compare("churn", "churn_plus")`
        """
        draft = Draft(self)
        if definitions:
            draft.register(*definitions)
        return draft

    @overload
    def list(self, kind: Literal["features"], *, archived: bool = False) -> builtins.list[FeatureSummary]: ...
    @overload
    def list(self, kind: Literal["sources"], *, archived: bool = False) -> builtins.list[SourceSummary]: ...
    @overload
    def list(self, kind: Literal["sets"], *, archived: bool = False) -> builtins.list[SetSummary]: ...
    @overload
    def list(self, kind: Literal["builds"], *, archived: bool = False) -> builtins.list[BuildSummary]: ...
    @overload
    def list(self, kind: str, *, archived: bool = False) -> builtins.list[Any]: ...
    def list(self, kind: str, *, archived: bool = False) -> builtins.list[Any]:
        """List the current `features`, `sources` or `sets`, or all the `builds`, oldest first.

        `kind` is one of those four words. With `archived`, list the definitions that are retired instead.

        Example: `[each.name for each in store.list("features")]`
        """
        from featurestore.audit.catalogue import listing

        return Listing(listing(self._logged if kind == "builds" else self._backend, kind, archived=archived))

    def show(self, reference: Reference) -> VersionDetails | BuildDetails:
        """Describe one version or one build, with its fitted parameters.

        `reference` is `name`, `name@2`, a hash, a build's id or a model's URI. Where kinds share a name, put `source:`,
        `feature:` or `set:` in front.

        Example: `store.show("age_z")["fits"][0]["parameters"]`
        """
        from featurestore.audit.catalogue import show

        is_build = self._backend.registry.builds.get(reference := self._resolve(reference))
        return show(self._logged if is_build else self._backend, reference)

    # Training sets

    def build(self, training_set: str, *, as_of: datetime | str | None = None) -> BuildResult:
        """Materialize a training set on today's data, and log it to MLflow. The same inputs reuse the same build.

        `training_set` is `name` or `name@2`. In this folder, that name then means this build. With `as_of`, it is
        the build that could have been made at that time, which never becomes what the name means.

        Example: `store.build("churn").rows`
        """
        if not self._backend.settings.tracking:
            return self._build(training_set, as_of)
        from featurestore.audit.tracking.backlog import build_and_log

        return build_and_log(self._backend, partial(self._build, training_set, as_of))

    def fetch(self, reference: Reference, *, as_of: datetime | str | None = None) -> TrainingData:
        """Get the table of a training set, which is built first if need be.

        `reference` is a set's name, a build's id or a model's URI. If an MLflow run is active, it is linked to the
        build. `as_of` is as in `build`, and needs a set's name.

        Example: `X, y = store.fetch("churn").xy("train")`
        """
        from featurestore.audit.tracking.backlog import with_run
        from featurestore.build.builds import describe
        from featurestore.build.dataset import TrainingData

        reference = self._resolve(reference)
        if entry := self._backend.registry.builds.get(reference):
            if as_of is not None:
                raise DefinitionError(
                    f"build {entry.id} never changes, so `as_of` cannot apply. Name its set, '{entry.set.name}'."
                )
            stored = self._backend.open(entry)
            result = with_run(self._backend, describe(stored.manifest, entry.mlflow_run))
        else:
            result = self.build(reference, as_of=as_of)
            stored = self._backend.open(self._backend.find_build(result.build))
        if "mlflow" in sys.modules:
            from featurestore.audit.tracking.links import link_active_run

            link_active_run(self._backend, result.build)
        return TrainingData(stored, result, self._backend.settings.threads, self._spark.read, self._check_output)

    def folds(self, reference: Reference, n: int = 4) -> builtins.list[TrainingData]:
        """Divide the train rows of a set or a build into `n` folds, to backtest on.

        The folds walk forward if the set is split by time, and are otherwise k-fold. Each has a fit of its own, and the
        splits `train` and `test`. Nothing is added to the store's history.

        Example: `[fold.xy("test") for fold in store.folds("churn", 4)]`
        """
        from featurestore.analysis.folds import folds

        return folds(self._backend, self.fetch(reference).stored, n)

    def transform(
        self,
        reference: Reference,
        rows: Any,
        output: str | os.PathLike[str] | None = None,
        *,
        label: bool = False,
        independent: bool = False,
        exact: bool = False,
    ) -> Any:
        """Apply a build's fitted plan to new rows. A set's name means the build that it last gave in this folder.

        `rows` is a pandas, Polars or Arrow frame, which gives one of the same kind, or a file, which gives pandas. A
        Spark DataFrame gives one too, which is computed on the executors when it is used. The result has the features,
        any `keep` columns that the rows hold and, with `label`, the label. New rows of a source of events see each
        other as history, unless they are `independent`.

        With `output`, the result is streamed to that Parquet or CSV file, and the number of rows is returned. In CSV,
        text that a spreadsheet would run as a formula is escaped, unless `exact` is set.

        Example: `store.transform("churn", "today.csv", "today.parquet")`
        """
        from featurestore.build.apply import transform

        self._check_output(output, rows)
        build = self._backend.open(self._find(reference))
        if self._spark.takes(rows):
            return self._spark.transform(self._backend, build, rows, output, label=label, independent=independent)
        return transform(self._backend, build, rows, output, label=label, independent=independent, exact=exact)

    # Audit

    def audit(self, reference: Reference | None = None) -> builtins.list[AuditEvent]:
        """List the events that say who changed what, when and why, oldest first, with the builds that used each.

        `reference` narrows them to a name or a version, or to those that led to a build, a run or a model.

        Example: `store.audit("age_z")[-1].author`
        """
        from featurestore.audit.events import audit, audit_run

        reference = None if reference is None else _as_text(reference)
        if reference is None or not is_model_uri(reference):
            return Listing(audit(self._backend, reference))
        from featurestore.audit.tracking.links import origin

        found = origin(self._backend, reference)
        return Listing(audit_run(self._backend, found.run_id, found.builds))

    def diff(self, a: Reference, b: Reference) -> Diff:
        """Find what differs between `a` and `b`: two features, two sources, two sets or two builds.

        Settings and inputs are always compared. Where both have been built, so are fitted parameters and values, and
        `causes` holds any of `definition`, `data`, `split`, `as_of` and `engine`.

        Example: `store.diff("churn@1", "churn@2").causes`
        """
        from featurestore.audit.diff import diff

        return diff(self._backend, self._resolve(a), self._resolve(b))

    def explain(self, build: Reference, feature: str, row: int) -> Explanation:
        """Show how one value of a `build` came about: its raw `cells`, and then its `steps`.

        `feature` is a feature or one of its columns. `row` counts the rows of the whole fetched table from 0.

        Example: `store.explain("churn", "spend_log", row=400).steps`
        """
        from featurestore.audit.explain import explain

        return explain(self._backend, self._find(build), feature, row)

    def verify(self, build: Reference | None = None) -> Verification:
        """Check the audit log, the online store, and a `build` or all of them, down to each value.

        `ok` is false if anything differs, and `problems` then says what. `not_checked` has the checks that could not be
        made.

        Example: `assert store.verify("models:/churn/1").ok`
        """
        from featurestore.audit.verify import verify

        self._backend.registry.database.require()
        return verify(self._backend, None if build is None else self._find(build))

    def drift(
        self, build: Reference, other: Any = None, *, threshold: float = 0.2, since: datetime | str | None = None
    ) -> Drift:
        """Compare the distributions of a `build` with those of `other`.

        `other` is another build, or new rows as a file or a frame. Without it, the train rows are compared with the
        held-out ones. `ok` is false if a column's PSI is above `threshold`, and more than chance explains.

        The rows that a second build adds are also compared by themselves. With `since`, the rows from that time on, of
        `other` or of the build itself, are compared with the build's earlier rows.

        Example: `store.drift("churn", "today.csv").drifted`
        """
        from featurestore.analysis.drift import drift
        from featurestore.build.dataset import TrainingData

        other = self._resolve(other) if isinstance(other, str | TrainingData) else other
        return drift(self._backend, self._find(build), other, threshold, since)

    def archive(self, name: str, *, message: str = "") -> Archival:
        """Retire the definition called `name`, if nothing current needs it. `message` says why, for the audit log.

        Its history stays, and registering it again restores it.

        Example: `store.archive("age_z", message="Replaced by age_rank")`
        """
        from featurestore.build.register import archive

        return archive(self._backend, name, message)

    def report(self, output: str | os.PathLike[str]) -> Path:
        """Write the whole store to `output`, as one HTML page that works offline.

        Example: `store.report("report.html")`
        """
        from featurestore.audit.report import write_report

        self._backend.registry.database.require()
        self._check_output(output)
        return write_report(self._logged, Path(output))

    # MLflow and lineage

    @property
    def tracking_uri(self) -> str:
        """Where builds are logged. Give it to `mlflow.set_tracking_uri` to keep your own runs there too."""
        from featurestore.audit.tracking.backlog import tracking_uri

        return tracking_uri(self._backend)

    def sync(self) -> Synced:
        """Log to MLflow the builds and links that it lacks, even with tracking off. Doing it again changes nothing.

        Example: `store.sync().builds`
        """
        from featurestore.audit.tracking.backlog import sync

        return sync(self._backend)

    def link(self, build: Reference, run_id: str | None = None) -> LinkedRun:
        """Record that an MLflow run trained on a `build`. `run_id` is by default the active run's.

        A `fetch` inside the run does this unasked.

        Example: `store.link(data, run.info.run_id)`
        """
        from featurestore.audit.tracking.links import link

        return link(self._backend, self._resolve(build), run_id)

    @overload
    def lineage(
        self, reference: Reference | None = None, *, downstream: bool = False, format: Literal["json"] = "json"
    ) -> Lineage: ...
    @overload
    def lineage(
        self, reference: Reference | None = None, *, downstream: bool = False, format: Literal["tree", "mermaid", "dot"]
    ) -> str: ...
    @overload
    def lineage(self, reference: Reference | None = None, *, downstream: bool = False, format: str) -> Any: ...
    def lineage(self, reference: Reference | None = None, *, downstream: bool = False, format: str = "json") -> Any:
        """Trace what something was made from or, with `downstream`, what was made from it.

        `reference` is a version, `source.column`, a build, a run, a model, or one column of a set's table, as in
        `churn.plan_is_plus`. Without one, it is the whole store. The `format`
        `json` gives `nodes` and `edges`; `tree`, `mermaid` and `dot` give text; `openlineage` gives a list of
        the events of the builds concerned.

        Example: `store.lineage("payments.amount", downstream=True).nodes`
        """
        from featurestore.audit.lineage.trace import lineage

        return lineage(self._logged, None if reference is None else _as_text(reference), format, downstream=downstream)

    # Analysis. Each takes a set, which is built first if need be, or a build, and reads its real train rows.
    # It saves its figure at `plot`, if that is given, and is logged to the build's MLflow run.

    def profile(
        self,
        reference: Reference,
        view: str = "distributions",
        *,
        columns: str | Sequence[str] = (),
        label: str | None = None,
        plot: FilePath | None = None,
    ) -> Analysis:
        """Describe the columns of a set, a build or a source: all of them, or those in `columns`.

        `view` is distributions, transforms, boxes, qq, missing, classes, correlation or loadings. `label` names a
        column of classes to group by. `plot` is a file to save the figure in.

        Example: `store.profile("churn", "boxes", plot="boxes.png")`
        """
        from featurestore.analysis.profile import find_source, profile
        from featurestore.analysis.result import published

        def run() -> Analysis:
            subject = find_source(self._backend, _as_text(reference)) or self.fetch(reference)
            return profile(self._backend, subject, view, _several(columns), label)

        return published(self._backend, plot, run)

    def rank(
        self,
        reference: Reference,
        method: str = "mutual_info",
        *,
        by: str = "column",
        model: Any = None,
        metric: str | None = None,
        plot: FilePath | None = None,
    ) -> Analysis:
        """Score each feature column of a set or a build on its train rows, best first.

        `method` is any that a set's `select` takes, or `permutation`: the `metric` that a `model`, by default boosting,
        loses when a column is shuffled. With `by="raw"`, scores are added up by the raw column that each is made from.
        `plot` is a file to save the figure in.

        Example: `store.rank("churn", "anova")`
        """
        from featurestore.analysis.rank import rank
        from featurestore.analysis.result import published

        backend = self._backend
        return published(backend, plot, lambda: rank(backend, self.fetch(reference), method, by, model, metric))

    def compare(
        self,
        *references: Reference | Iterable[Reference],
        model: Any = "linear",
        k: int | Iterable[int] = (),
        folds: int = 5,
        repeats: int = 1,
        shuffle: bool = True,
        metric: str | Iterable[str] | None = None,
        sample: int = 100_000,
        seed: int = 0,
        output: FilePath | None = None,
        plot: FilePath | None = None,
    ) -> Comparison:
        """Cross-validate one model on several sets, refitting their features inside each of the `folds`.

        `model` is linear, knn (with one `k` or several), tree, forest, boosting or a scikit-learn estimator. `metric`
        names one scikit-learn scorer or several: by default roc_auc for two classes, balanced_accuracy for more, and r2
        for a quantity. Each set's `difference` from the first comes with its `error`, which `repeats` lessens a little.
        At most `sample` train rows are used. `shuffle` and `seed` decide the folds, unless they go by time. `output` is
        a file for the out-of-fold `predictions`, and `plot` a file for the figure.

        Example: `store.compare("churn@1", "churn@2", metric=["roc_auc", "f1"])`
        """
        from featurestore.analysis.compare import compare
        from featurestore.analysis.result import published
        from featurestore.analysis.scoring import Scoring

        self._check_output(output)
        scoring = Scoring(model, [*map(int, _several(k))], folds, shuffle, _several(metric), sample, seed, repeats)
        backend, names = self._backend, [name for given in references for name in _several(given)]
        done = published(backend, plot, lambda: compare(backend, [*map(self.fetch, names)], scoring, output))
        return cast("Comparison", done)

    def discover(
        self,
        training_set: str,
        output: FilePath | None = None,
        *,
        budget: str | float = "10m",
        max: int = 50,
        sample: int = 50_000,
        seed: int = 0,
        known: str | Sequence[str] = (),
        exclude: str | Sequence[str] = (),
        untimed: bool = False,
        plot: FilePath | None = None,
    ) -> Discovery:
        """Search for features that help to predict a `training_set`'s label, and write them to the YAML file `output`.

        It proposes at most `max` columns, and a set `NAME_plus` that adds them, but registers nothing. The search ends
        after `budget`, a duration or seconds, and uses at most `sample` train rows, chosen by `seed`. It reads no
        source or column in `exclude`. If rows are `available` after their time, `known` names their columns that are
        known in time. `untimed` lets timed rows aggregate sources with no `time`. `plot` is a file for the figure.

        Example: `store.discover("churn", "found.yaml", budget="2m").features`
        """
        from featurestore.analysis.discovery.discover import Options, discover
        from featurestore.analysis.result import published

        self._check_output(output)
        options = Options(budget, max, sample, seed, _several(known), _several(exclude), untimed)
        backend = self._backend
        done = published(backend, plot, lambda: discover(backend, self.fetch(training_set), options, output))
        return cast("Discovery", done)

    def embed(
        self,
        reference: Reference,
        method: str = "tsne",
        *,
        perplexity: float | None = None,
        neighbors: int | None = None,
        standardize: bool = True,
        sample: int = 5_000,
        seed: int = 0,
        output: FilePath | None = None,
        plot: FilePath | None = None,
    ) -> Analysis:
        """Lay at most `sample` train rows out on a plane. `method` is tsne, with `perplexity`, or umap, with
        `neighbors`.

        `standardize` gives columns equal weight, and `seed` fixes the random choices. `output` is a Parquet file for
        the coordinates and their lineage, and `plot` a file for the figure.

        Example: `store.embed("churn", plot="points.png")`
        """
        from featurestore.analysis.embed import Embedding, embed
        from featurestore.analysis.result import published

        self._check_output(output)
        embedding = Embedding(method, perplexity, neighbors, standardize, sample, seed)
        threads = self._backend.settings.threads
        return published(self._backend, plot, lambda: embed(self.fetch(reference), embedding, output, threads))

    def transformer(self, reference: Reference) -> SetTransformer:
        """Make a scikit-learn transformer that fits a set's features on whatever it is given. Its `xy` gives raw rows.

        History comes from today's sources or, if `reference` is a build, from that build's snapshots.

        Example: `make_pipeline(store.transformer("churn"), LogisticRegression())`
        """
        from featurestore.analysis.recipe import Recipe
        from featurestore.analysis.transformer import SetTransformer

        return SetTransformer(Recipe.find(self._backend, _as_text(reference)))

    # Serving

    def pipeline(self, reference: Reference) -> Pipeline:
        """Get a build's fitted plan, to apply to single rows and to frames.

        `reference` is a build's id, a model's URI, or a set's name, which means the build that it last gave in this
        folder.

        Example: `store.pipeline("houses").transform_row({"rooms": 3})`
        """
        from featurestore.deployment.bundle import bundle_of
        from featurestore.deployment.pipeline import Pipeline

        return Pipeline(bundle_of(self._backend.open(self._find(reference))))

    def log_model(
        self,
        model: Any,
        reference: Reference,
        name: str = "model",
        *,
        flavor: ModuleType | None = None,
        registered_model_name: str | None = None,
        **options: Any,
    ) -> ModelInfo:
        """Log a `model` under `name` in the active MLflow run, with the pipeline of the build that it was trained on.

        The logged model's `predict` takes raw rows, and gives labels in their original form. The model gets its columns
        in the order of its own feature names. `flavor` is the MLflow module that saves it, by default `mlflow.sklearn`,
        and receives the `options`. With `registered_model_name`, it is registered too.

        Example: `store.log_model(model, data, registered_model_name="churn")`
        """
        from featurestore.audit.tracking.log_model import log_model

        entry = self._find(reference)
        return log_model(self._backend, entry, model, name, flavor, registered_model_name, options)

    def promote(
        self,
        reference: Reference,
        alias: str | None = None,
        *,
        back: bool = False,
        remove: bool = False,
        message: str = "",
    ) -> Promotion:
        """Give a build an `alias`, such as `prod`. Then `churn@prod` works wherever the build's id does.

        With `back`, `reference` is an alias, which returns to the build that it stood for before. With `remove`, it is
        an alias to end. `message` says why, for the audit log.

        Example: `store.promote(store.build("churn").build, "prod")`
        """
        from featurestore.deployment.online.publish import moving_alias
        from featurestore.storage.promotion import move_alias

        reference = self._resolve(reference)
        return move_alias(self._backend, reference, alias, message, moving_alias, back=back, remove=remove)

    def publish(self, reference: Reference, at: datetime | str | None = None, *, force: bool = False) -> Publication:
        """Write the history of a set's live and aliased builds, as of `at` or now, to the online store.

        It comes from today's data, and replaces the set's last publication in one step. Pushed rows are first moved
        into the store. A set's name means the build that is live: a newer one goes live only when it is named.
        `force` replaces a later publication, and writes everything afresh.

        Example: `store.publish("churn", at="2026-11-01T06:00")`
        """
        from featurestore.deployment.online.publish import publish

        return publish(self._backend, self._resolve(reference), at, force=force)

    def push(self, source: str, rows: Any) -> Pushed:
        """Add `rows` to a `source` that has `refresh: live`. They are a dict, a list of them, a frame or a file.

        They are taken whole or refused, and the next request sees them. Pushing them again changes nothing.
        Builds see them after the next `publish`.

        Example: `store.push("payments", {"payment_id": 90001, "customer_id": 7, "paid_at": now, "amount": 25.0})`
        """
        return self._pushers.push(source, rows)

    def consume(
        self,
        source: str,
        brokers: str,
        topic: str,
        *,
        group: str | None = None,
        config: Mapping[str, Any] | None = None,
        idle: float | None = None,
    ) -> Consumed:
        """Push to a live `source` each message of a Kafka `topic` at `brokers`, which is one row as JSON.

        It runs in the consumer `group` until interrupted or, with `idle`, until nothing has come for so many seconds.
        `config` has more of librdkafka's settings. A bad message is set aside and counted.

        Example: `store.consume("payments", "localhost:9092", "payments", idle=5)`
        """
        from featurestore.deployment.online.kafka import consume

        return consume(self._backend, source, brokers, topic, group, config or {}, idle)

    def online(self, reference: Reference, max_staleness: str | None = None, *, log: bool = False) -> OnlineFeatures:
        """Get a reader that computes features from keys and raw fields, with history from the online store.

        A set's name follows the live build, and an alias follows its promotions. A version, a build or a model's URI
        keeps to its own build. `max_staleness` is the greatest age of a publication to accept, and must be given for a
        timed source that has no `refresh`. With `log`, every answer is kept for `skew`.

        Example: `store.online("churn").get({"customer_id": 7, "age": 41})`
        """
        from featurestore.deployment.online.reader import OnlineFeatures

        return OnlineFeatures(self._backend, self._resolve(reference), max_staleness, log=log)

    def serve(
        self,
        reference: Reference,
        host: str = "127.0.0.1",
        port: int = 8000,
        *,
        max_staleness: str | None = None,
        log: bool = False,
        ready: Callable[[str], None] | None = None,
    ) -> None:
        """Answer for `online` over HTTP, at `host` and `port`, until interrupted.

        `max_staleness` and `log` are as for `online`. `ready` is called with the URL once the port is open. Callers
        must send the token in `FEATURESTORE_TOKEN`. Without one, only a loopback address can be served.

        Example: `store.serve("churn@prod", port=8000, log=True)`
        """
        from featurestore.deployment.online.server import serve

        serve(self._backend, self._resolve(reference), host, port, max_staleness, ready, log=log)

    def skew(self, reference: Reference, *, threshold: float = 0, since: datetime | str | None = None) -> Skew:
        """Work out a set's logged requests again, as a build would, and count the answers that differ.

        It is `ok` if no feature differs in more than the share `threshold` of them. `since` leaves out requests that
        were answered earlier. A build or an alias takes only that build's.

        Example: `store.skew("churn", threshold=0.001).ok`
        """
        from featurestore.deployment.online.skew import skew

        return skew(self._backend, self._resolve(reference), threshold, since)

    @cached_property
    def _pushers(self) -> Pushers:
        from featurestore.deployment.online.push import Pushers

        return Pushers(self._backend)

    # Upkeep

    def gc(
        self,
        *,
        delete: str | Iterable[str] = (),
        keep_last: int | None = None,
        older_than: str | None = None,
        force: bool = False,
        message: str = "",
        dry_run: bool = False,
    ) -> Collected:
        """Free the files that no build and no current definition needs. It is safe beside running work.

        `delete` names builds to remove first, by id, and `message` says why. One that an alias, a model, a run or the
        online store uses needs `force`. A `dry_run` changes nothing.

        `keep_last` deletes all but so many of each set's builds, and `older_than` those past an age such as `90d`. With
        both, a build must meet both. Neither deletes a build that is in use, even with `force`.

        Example: `store.gc(keep_last=7, dry_run=True).bytes`
        """
        from featurestore.audit.tracking.links import models_of
        from featurestore.storage.gc import collect
        from featurestore.storage.retention import Retention

        models, retention = partial(models_of, self._backend), Retention(keep_last, older_than)
        return collect(self._logged, _several(delete), models, message, retention, force=force, dry_run=dry_run)

    def erase(self, source: str, key: object, *, message: str = "", dry_run: bool = False) -> Erasure:
        """Remove one entity's rows from all that the store holds of a source, and from its later snapshots.

        `key` is a value of the source's `key` or, for several columns, a tuple or a dict. It cannot be undone. If it is
        cut short, run it again. `message` says why, for the audit log. A `dry_run` lists what would change. Either way
        the result names what is `not_reached`, such as a model that you trained.

        Example: `store.erase("payments", 17, message="Request 2041")`
        """
        from featurestore.audit.erasure.erase import erase

        return erase(self._backend, source, key, message, dry_run=dry_run)

    def _build(self, training_set: str, as_of: datetime | str | None) -> BuildResult:
        from featurestore.build.builds import build

        return build(self._backend, training_set, as_of)

    def _check_output(self, output: str | os.PathLike[str] | None, rows: object = None) -> None:
        from featurestore.storage.locations import check_output

        check_output(self._backend, output, rows)

    def _find(self, reference: Reference) -> BuildEntry:
        return self._backend.find_build(self._resolve(reference))

    def _resolve(self, reference: Reference) -> str:
        """The id of the build behind `runs:/ID` or `models:/NAME/VERSION`. Any other reference stays as it is."""
        if not is_model_uri(reference := _as_text(reference)):
            return reference
        from featurestore.audit.tracking.links import build_behind

        return build_behind(self._backend, reference)


def _refused(verb: str) -> Any:
    """A method that a draft refuses, since what it does would outlast the draft."""

    def refuse(*_: object, **__: object) -> NoReturn:
        raise StoreError(
            f"a draft cannot `{verb}`. Commit or register what you want to keep, and use the store itself."
        )

    return refuse


class Draft(FeatureStore):
    """A store to try ideas in, from `store.draft()`. It sees all of its `parent`, and shares its files.

    What is registered and built in it is the draft's alone until `commit`. It ends at `close`, at the end of a `with`
    block, or with the process.
    """

    publish, promote, log_model, link = map(_refused, ("publish", "promote", "log_model", "link"))
    push, consume, sync, gc, erase = map(_refused, ("push", "consume", "sync", "gc", "erase"))

    def __init__(self, parent: FeatureStore) -> None:
        from featurestore.storage.draft import DraftBackend

        self.parent = parent
        self._spark = parent._spark
        self._opened = self._draft = DraftBackend.of(parent._backend)

    def __repr__(self) -> str:
        return f"{self.parent!r}.draft()"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def _backend(self) -> Backend:
        self._draft.follow()
        return self._draft

    def commit(self, *references: str, message: str = "") -> Registration:
        """Register sets or features in the parent, with all that they need and the builds already made of them.

        Each of `references` is `name`, or `name@2` for an earlier idea. `message` says why, for the audit log.

        Example: `draft.commit("churn", message="Add the ratio of tickets")`
        """
        from featurestore.build.drafts import commit

        registration, builds = commit(self._draft, references, message)
        if builds and self._draft.parent.settings.tracking:
            from featurestore.audit.tracking.backlog import log_build

            for build in builds:
                log_build(self._draft.parent, build)
        return registration

    def close(self) -> None:
        """End the draft, and free all that was not committed."""
        self._draft.close()


def _several(given: Any) -> list[Any]:
    """An argument that takes several values may be given one, or None."""
    if given is None:
        return []
    return [*given] if isinstance(given, Iterable) and not isinstance(given, str) else [given]


def _as_text(reference: Reference) -> str:
    """What `fetch` returns stands for its build."""
    if isinstance(reference, str):
        return reference
    from featurestore.build.dataset import TrainingData

    if not isinstance(reference, TrainingData):
        raise NotFoundError(
            f"expected a name, a build's id or what `fetch` returns, but got a value of type "
            f"{type(reference).__name__}. Check the order of the arguments."
        )
    return reference.build
