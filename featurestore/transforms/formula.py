"""A SQL expression of a row's values."""

from collections.abc import Mapping
from typing import Any

from pydantic import Field

from featurestore.errors import UnsuitableError, listed
from featurestore.expr import Expr, column, formula
from featurestore.expr.serial import to_json
from featurestore.hashing import canonical_json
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

    def identity(self, references: Mapping[str, Any], inputs: Inputs) -> dict[str, Any]:
        def stand_in(reference: str) -> Expr:
            return column(canonical_json(references[reference]), _resolve(reference, inputs).type)

        # A formula holds no fitted table to save.
        return {"expr": to_json(formula.Formula(self.expr).bind(stand_in), save=repr)}

    def apply(self, inputs: Inputs, params: Params) -> Outputs:
        return formula.Formula(self.expr).bind(lambda reference: _resolve(reference, inputs))


def _resolve(reference: str, inputs: Inputs) -> Expr:
    columns = [given for given in inputs["expr"] if given.reference == reference]
    if len(columns) != 1:
        names = listed(given.name for given in columns)
        raise UnsuitableError(f"'{reference}' gives several columns, and a formula needs one. Name one of {names}.")
    return columns[0].expr
