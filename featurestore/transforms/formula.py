"""A SQL expression of a row's values."""

from collections.abc import Mapping
from typing import Any

from pydantic import Field

from featurestore.errors import UnsuitableError, listed
from featurestore.expr import Expr, formula
from featurestore.transforms.base import Inputs, Outputs, Params, Transform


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


def _resolve(reference: str, inputs: Inputs) -> Expr:
    columns = [given for given in inputs["expr"] if given.reference == reference]
    if len(columns) != 1:
        names = listed(given.reference for given in inputs["expr"] if given.reference.startswith(reference))
        raise UnsuitableError(f"'{reference}' gives several columns, and a formula needs one. Name one of {names}.")
    return columns[0].expr
