"""A user's own logic: a SQL formula, or a Python function."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import Field, field_validator

from featurestore.errors import LeakError, UnsuitableError, listed
from featurestore.expr import Expr, Invoke, Type, formula
from featurestore.expr.modules import find_code, load
from featurestore.transforms.base import Evaluate, Inputs, Outputs, Params, ReadsFiles, RowTransform, Transform
from featurestore.transforms.notebooks import name_of
from featurestore.transforms.wording import one_line, sentence


class Formula(Transform):
    """One SQL expression: ratios, powers, `case`, and text and date functions. `/` is true division.

    A bare name is a feature, and a column is `source.column`. Put a name that is not a plain word in double quotes.
    """

    name = "formula"
    per_column = False
    reference_settings = ("expr",)

    expr: str = Field(description="The expression. Its spacing, comments and letter case are not part of its version.")

    def references(self) -> dict[str, tuple[str, ...]]:
        return {"expr": formula.Formula(self.expr).references}

    def identity(self, references: Mapping[str, Any]) -> dict[str, Any]:
        return {"expr": formula.Formula(self.expr).identity(references.get)}

    def apply(self, inputs: Inputs, params: Params) -> Outputs:
        return formula.Formula(self.expr).bind(lambda reference: _resolve(reference, inputs))

    def describe(self) -> str:
        return sentence(f"The value of {one_line(self.expr)}")


def _resolve(reference: str, inputs: Inputs) -> Expr:
    columns = [given for given in inputs["expr"] if given.reference == reference]
    if len(columns) != 1:
        names = listed(given.reference for given in inputs["expr"] if given.reference.startswith(reference))
        raise UnsuitableError(f"'{reference}' gives several columns, and a formula needs one. Name one of {names}.")
    return columns[0].expr


_ROWS_ALONE = 8


class Python(RowTransform, ReadsFiles):
    """A pandas function that takes a Series for each input, in order, and returns one.

    Its text is in the feature's hash, with all that it uses from its module and from your modules that it imports.
    A package's `__init__.py` and data files are not, so keep logic out of them. The store imports the module, and
    never runs code that it stored.

    Each result must depend on its own row alone, which every build tests on a sample.
    """

    name = "python"

    function: str = Field(
        description="`module:name`. The module may lie beside the definition file. In Python it may be the function "
        "itself: one from a notebook is written to a module in `notebook_functions/`."
    )
    type: Type = Field("float", description="The type of the result.")

    @field_validator("function", mode="before")
    @classmethod
    def _from_a_function(cls, function: Any) -> Any:
        return name_of(function, Path.cwd()) if callable(function) else function

    @field_validator("function")
    @classmethod
    def _names_a_function(cls, function: str) -> str:
        module, _, name = function.partition(":")
        if not all(part.isidentifier() for part in (*module.split("."), name)):
            raise ValueError("expected `module:name`, such as `my_features:risk`.")
        return function

    def fingerprint(self) -> str:
        return f"{self.revision}:{find_code(self.function, self._folder).digest_of(self.function)}"

    def has_fingerprint(self, recorded: int | str) -> bool:
        revision, _, digest = str(recorded).partition(":")
        return revision == str(self.revision) and find_code(self.function, self._folder).has_digest(
            self.function, digest
        )

    def check(self, inputs: Inputs) -> Type:
        load(self.apply(inputs, {}))
        return self.type

    def probe(self, inputs: Inputs, evaluate: Evaluate) -> None:
        node = self.apply(inputs, {})
        together = evaluate(node, None)
        for positions in _regroupings([evaluate(argument, None) for argument in node.args]):
            for position, value in zip(positions, evaluate(node, positions), strict=True):
                if not _agree(value, together[position]):
                    raise LeakError(
                        f"{self.function} gave one row {together[position]!r:.40}, and {value!r:.40} among other rows. "
                        "A result must depend on its own row alone, or serving would differ from training. "
                        "Learn statistics with a transform such as standardize or group, and pass them as inputs."
                    )

    def apply(self, inputs: Inputs, params: Params) -> Invoke:
        code = find_code(self.function, self._folder)
        return Invoke(self.type, tuple(inputs.xs), self.function, code.digest_of(self.function), (code.root,))

    def describe(self) -> str:
        return sentence(f"The {self.type} that the Python function {self.function} returns for {self.input_text}")


def _regroupings(columns: list[list[Any]]) -> list[list[int]]:
    """Other batches to put the sample's rows in, by position: all reversed, two halves, and some rows alone."""
    every = list(range(len(columns[0])))
    alone = {*every[:: max(len(every) // _ROWS_ALONE, 1)], *(row for values in columns for row in _unusual(values))}
    groups = [every[::-1], every[1::2], every[: len(every) // 2], *([position] for position in sorted(alone))]
    return [group for group in groups if group]


def _unusual(values: list[Any]) -> list[int]:
    """The positions of a NULL and of the extremes: often the only rows that a statistic of the batch changes."""
    known = [value for value in values if value is not None and not isinstance(value, list)]
    wanted = [None, min(known), max(known)] if known else []
    return [values.index(value) for value in wanted if value in values]


def _agree(first: Any, second: Any) -> bool:
    """Whether two results are equal but for rounding, which vectorized maths can change at the end of an array."""
    if isinstance(first, float) and isinstance(second, float):
        return math.isclose(first, second, rel_tol=1e-9)
    return bool(first == second)
