"""Fitting features on the train rows, one depth of the graph at a time."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import pyarrow as pa

from featurestore.definitions.steps import Request, Steps
from featurestore.definitions.version import Key
from featurestore.engine.frame import Frame
from featurestore.engine.local import LocalEngine
from featurestore.engine.protocol import Engine
from featurestore.engine.rows import Rows
from featurestore.errors import about
from featurestore.expr.nodes import Expr
from featurestore.expr.plan import Step

_PROBE_ROWS = 1_000
# The steps that earlier builds hold, among those with some keys.
EarlierSteps = Callable[[Sequence[str]], Mapping[str, Step]]


class Fitter:
    """Adds to `steps`, whose definitions the engine must share. `settle` is called before train rows are read."""

    def __init__(
        self,
        steps: Steps,
        engine: Engine,
        earlier: EarlierSteps = lambda _: {},
        settle: Callable[[], None] = lambda: None,
    ) -> None:
        self.steps = steps
        self._engine = engine
        self._earlier = earlier
        self._settle = settle

    def fit(self, keys: Iterable[Key]) -> None:
        """Plan `keys` and all that they read. Features that learn wait for each other, so that they share passes."""
        binder = self.steps.binder
        pending = [key for key in binder.graph.closure(keys) if key.kind == "feature" and key not in binder.outputs]
        while pending:
            learning, waiting = [], []
            for key in pending:
                if any(read.kind == "feature" and read not in binder.outputs for read in binder.graph.inputs(key)):
                    waiting.append(key)
                    continue
                with about(f"feature '{key.name}'"):
                    if (request := self.steps.request(key)).learns:
                        learning.append(request)
                    else:
                        self.steps.finish(request, [{} for _ in request.runs])
            self._learn(learning)
            pending = waiting

    def probe(self, key: Key, engine: Engine | None = None) -> None:
        """Let a transform try itself on some train rows, by default the set's."""
        binder = self.steps.binder
        for run in binder.runs(key):
            sampler = self._sampler(
                [each.expr for each in run.inputs["input"]], self._engine if engine is None else engine
            )
            with about(f"feature '{key.name}'"):
                binder.graph.feature(key).transform.probe(run.inputs, sampler)

    def _learn(self, requests: list[Request]) -> None:
        keys = [self.steps.step_key(request, fitted=True) for request in requests]
        earlier = self._earlier(keys)
        reads = [expr for request in requests for expr in request.reads]
        self.steps.look_up_other_sources(reads)
        new = [request for request, key in zip(requests, keys, strict=True) if key not in earlier]
        needs = [need for request in new for by_name in request.needs for need in by_name.values()]
        if new:
            self._settle()
        answers = iter(self._engine.answer(needs, [expr for request in new for expr in request.reads]) if new else ())
        for request, key in zip(requests, keys, strict=True):
            with about(f"feature '{request.feature.name}'"):
                if key in earlier:
                    self.steps.adopt(request.feature, earlier[key])
                else:
                    self.steps.finish(request, [{name: next(answers) for name in each} for each in request.needs])

    def _sampler(self, inputs: list[Expr], engine: Engine) -> Callable[[Expr, Sequence[int] | None], list[Any]]:
        samples: list[pa.Table] = []

        def run(expr: Expr, positions: Sequence[int] | None) -> list[Any]:
            if not samples:
                if engine is self._engine:
                    self.steps.look_up_other_sources(inputs)
                    self._settle()
                heads = engine.each(partial(_first_train_rows, inputs), inputs)
                samples.append(next(head for head in heads if head is not None))
            chosen = samples[0] if positions is None else samples[0].take(pa.array(positions, pa.int64()))
            rows = Rows(Frame.of_table(chosen), {}, self._engine.resources)
            return list(rows.collect({"": expr})[0].to_pylist())

        return run


def _first_train_rows(inputs: list[Expr], local: LocalEngine) -> pa.Table | None:
    rows = local.train(inputs)
    batches = rows.batches(rows.program({read.id: read for each in inputs for read in each.columns()}))
    return next((batch.take(list(range(min(len(batch), _PROBE_ROWS)))) for batch in batches if batch.num_rows), None)
