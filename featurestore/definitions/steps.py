"""Turning a feature into a step of the plan: what it must learn, and what it is once it has."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

from featurestore.definitions.binder import Binder, Run
from featurestore.definitions.joins import look_up_other_sources, read_history
from featurestore.definitions.layout import SetLayout
from featurestore.definitions.version import Key
from featurestore.errors import DefinitionError, about
from featurestore.expr.nodes import Column, Expr, Fill
from featurestore.expr.plan import LABEL_ID, Output, Plan, Step
from featurestore.expr.values import local_times
from featurestore.hashing import content_hash
from featurestore.transforms.base import Outputs, Params
from featurestore.transforms.history import HistoryTransform
from featurestore.transforms.needs import Need


@dataclass(frozen=True)
class Request:
    """A feature whose inputs are known, with what each of its runs must learn."""

    feature: Key
    runs: list[Run]
    needs: list[Mapping[str, Need]]

    @property
    def learns(self) -> bool:
        return any(self.needs)

    @property
    def reads(self) -> list[Expr]:
        columns = [each for run in self.runs for given in run.inputs.settings.values() for each in given]
        return [each.expr for each in [*columns, self.runs[0].inputs.label] if each]


class Steps:
    """The steps planned so far, for one source's rows. `train_key` is the hash of their split and folds."""

    def __init__(self, binder: Binder, engine: str, train_key: str = "") -> None:
        assert binder.own
        self.binder = binder
        self.train_key = train_key
        self.steps: list[Step] = []
        self._rows_key = [engine, binder.own.hash, binder.snapshot_of(binder.own).id]
        self._rows_key += [binder.acts_as] if binder.acts_as else []
        self._keys: dict[str, str] = {}

    def column_key(self, column: Column) -> str:
        """The hash of all that decides a column's value for each row of the source."""
        return content_hash([self._rows_key, self._key_of(column), column.id])

    def request(self, key: Key) -> Request:
        transform = self.binder.graph.feature(key).transform
        if not transform.has_fingerprint(self.binder.graph[key].body["revision"]):
            raise DefinitionError(
                f"the code of {transform.name} has changed since {self.binder.graph[key]} was registered. "
                "Register it again to get a new version."
            )
        runs = self.binder.runs(key)
        for run in runs:
            transform.check(run.inputs)
        return Request(key, runs, [transform.needs(run.inputs) for run in runs])

    def step_key(self, request: Request, *, fitted: bool) -> str:
        inputs = [self._key_of(read) for expr in request.reads for read in expr.columns()]
        graph = self.binder.graph
        if isinstance(graph.feature(request.feature).transform, HistoryTransform):
            # History also reads through `by`, `where`, `per` and `over`, none of which is fitted.
            sources = [key for key in graph.closure([request.feature]) if key.kind == "source"]
            inputs += [f"{source.short} {self.binder.snapshot_of(source).id}" for source in sorted(sources)]
        return content_hash([self._rows_key, request.feature, inputs, self.train_key if fitted else None])

    def finish(self, request: Request, results: Sequence[Mapping[str, Any]]) -> None:
        """Add the step, given the answers to each run's needs."""
        key, transform = request.feature, self.binder.graph.feature(request.feature).transform
        params, applied = [], []
        for run, needs, answers in zip(request.runs, request.needs, results, strict=True):
            with _about_input(run), local_times(self.binder.zone(key)):
                params.append(transform.fit(answers) if needs else {})
                applied.append((run, self._apply(key, run, params[-1])))
        by_run = self.binder.define(key, applied)
        inverse: dict[str, Expr] = {}
        for run, own_params, outputs in zip(request.runs, params, by_run, strict=True):
            inputs = [each.expr.id for each in run.inputs["input"] if isinstance(each.expr, Column)]
            back = transform.invert(run.inputs, [output.column for output in outputs], own_params)
            inverse |= dict(zip(inputs, back, strict=True)) if back else {}
        every = tuple(output for outputs in by_run for output in outputs)
        fitted = request.learns or any(isinstance(output.expr, Fill) for output in every)
        by_input = {run.name: each for run, each in zip(request.runs, params, strict=True) if run.name and each}
        step = Step(
            kind="feature",
            name=key.name,
            version=self.binder.graph[key].number,
            hash=key.hash,
            transform=transform.name,
            key=self.step_key(request, fitted=fitted),
            outputs=every,
            params=by_input or params[0],
            inverse=inverse,
            fitted=fitted,
            discrete=transform.discrete,
        )
        self.adopt(key, step)

    def adopt(self, key: Key, step: Step) -> None:
        """Add a finished step, perhaps from an earlier build."""
        self.steps.append(step)
        for output in step.outputs:
            self.binder.adopt(key, output)
            self._keys[output.id] = step.key
        if step.fitted:
            self.binder.fitted.add(key)

    def forget_fits(self, train_key: str) -> None:
        """Start again, on other train rows, with every feature that depends on them."""
        binder, stale = self.binder, set(self.binder.fitted)
        for key in list(binder.outputs):
            if key in stale or not stale.isdisjoint(binder.graph.inputs(key)):
                stale.add(key)
                for output in binder.outputs.pop(key).values():
                    del binder.definitions[output.id]
        self.steps = [step for step in self.steps if Key(step.kind, step.name, step.hash) not in stale]
        self.train_key = train_key

    def look_up_other_sources(self, exprs: Sequence[Expr]) -> None:
        """Add a step for each column of another source that the rows must be given before `exprs` can be computed."""
        for source, output in look_up_other_sources(self.binder, exprs):
            self.define_source_column(source, output)

    def define_source_column(self, source: Key, output: Output) -> None:
        """Add a step that gives the rows a source's column: through a join or, under `acts_as`, from their own."""
        self.binder.definitions[output.id] = output.expr
        number, key = self.binder.graph[source].number, self.column_key(output.column)
        transform = "acts_as" if source.name == self.binder.acts_as else "lookup"
        step = Step("source", source.name, number, source.hash, transform, key, (output,), {}, {}, False, False)
        self.steps.insert(0, step)

    def plan(self, layout: SetLayout) -> Plan:
        keep, features, label = layout.table(self.binder)
        self.look_up_other_sources([*keep.values(), *features.values(), *label.values()])
        return Plan(layout.source.name, self.binder.raw, tuple(self.steps), keep, features, label)

    def _apply(self, key: Key, run: Run, params: Params) -> Outputs:
        transform = self.binder.graph.feature(key).transform
        if isinstance(transform, HistoryTransform):
            return read_history(self.binder, key, run.inputs["input"][0])
        return transform.apply(run.inputs, params)

    def _key_of(self, column: Column) -> str:
        if column.id == LABEL_ID:
            return self.column_key(self.binder.definitions[LABEL_ID].columns()[0])
        return self._keys.get(column.id) or self.binder.snapshot_of(self.binder.origin[column.id]).id


def _about_input(run: Run) -> AbstractContextManager[None]:
    inputs = run.inputs["input"]
    return about(f"on {inputs[0].reference}") if len(inputs) == 1 else nullcontext()
