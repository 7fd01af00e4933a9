"""Formulas: one deterministic SQL expression of a row's values."""

from collections.abc import Callable
from functools import lru_cache

from featurestore.errors import DefinitionError, about
from featurestore.expr.functions import Step, Value
from featurestore.expr.nodes import Expr
from featurestore.limits import FORMULA_LENGTH


class Formula:
    """Its syntax is checked at once, and its types by `bind`.

    `references` are the names that it reads, each `name` or `source.column`, without quotes and in order of appearance.
    """

    def __init__(self, text: str) -> None:
        self.text = text
        self._subject = f"formula {text if len(text) <= 60 else text[:57] + '...'!r}"
        with about(self._subject):
            self._steps = _compile(text)
        self.references = tuple(dict.fromkeys(step for step in self._steps if isinstance(step, str)))

    def identity(self, stand_in: Callable[[str], object]) -> list[object]:
        """JSON for a hash, in postfix order. It is the same however the formula is laid out, and whatever its types."""
        return [{"read": stand_in(step)} if isinstance(step, str) else [step[2], step[1]] for step in self._steps]

    def bind(self, resolve: Callable[[str], Expr]) -> Expr:
        """The expression, given the one that each reference stands for."""
        resolved = {reference: resolve(reference) for reference in self.references}
        stack: list[Value] = []
        with about(self._subject):
            for step in self._steps:
                if isinstance(step, str):
                    stack.append(resolved[step])
                else:
                    build, count, _ = step
                    start = len(stack) - count
                    stack[start:] = [build(*stack[start:])]
            if (result := stack.pop()) is None:
                raise DefinitionError("a bare NULL has no type. Write CAST(NULL AS float).")
        return result


@lru_cache(maxsize=4096)
def _compile(text: str) -> tuple[Step, ...]:
    if len(text) > FORMULA_LENGTH:
        raise DefinitionError(
            f"it has {len(text):,} characters, and the limit is {FORMULA_LENGTH:,}. Split it into several features."
        )
    from featurestore.expr.parsing import parse, translate  # This loads sqlglot.

    return translate(parse(text))
