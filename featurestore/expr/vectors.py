"""The ways to compute a `Vector`: many columns that share one piece of work, such as the components of a text."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from importlib import import_module
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, cast

from featurestore.expr.nodes import Column, Expr, Vector, bottom_up

if TYPE_CHECKING:
    from featurestore.expr.arrow import Floats


class Vectorizer(Protocol):
    """Computes one `Vector`, from which it is made. Threads may share it."""

    def batch(self, *columns: Any) -> Floats:
        """A matrix with a row for each row of the arguments' Arrow columns. NaN stands for NULL."""

    def row(self, *values: Any) -> Sequence[float | None]:
        """The elements for one row's arguments: each finite, or None."""


class Method(NamedTuple):
    """Where a vectorizer's class is, and the libraries that it needs beyond those of any pipeline."""

    module: str
    vectorizer: str
    libraries: tuple[str, ...] = ()


# A module is imported only by a program that uses it, since some take seconds.
METHODS = {
    "tfidf": Method("terms", "TermWeights"),
    "text_embed": Method("embeddings", "Embeddings", ("onnxruntime", "tokenizers")),
    "unpack": Method("lists", "Numbers"),
    "sklearn": Method("estimators", "Estimators", ("scikit-learn", "skops")),
}


def vectorizer(node: Vector) -> Vectorizer:
    method = METHODS[node.method]
    return cast(Vectorizer, getattr(import_module(f"{__package__}.{method.module}"), method.vectorizer)(node))


def as_elements(numbers: Any) -> list[float | None]:
    """One row of a NumPy matrix, as a vectorizer's `row` gives it."""
    return [number if math.isfinite(number) else None for number in numbers.tolist()]


def vectors_behind(exprs: Iterable[Expr], definitions: Mapping[str, Expr]) -> list[Vector]:
    """The vectors that `exprs` read, directly or through `definitions`."""

    def below(node: Expr) -> Sequence[Expr]:
        return [definitions[node.id]] if isinstance(node, Column) and node.id in definitions else node.args

    return [node for node in bottom_up(exprs, below) if isinstance(node, Vector)]


def sharing_vectors(outputs: Mapping[str, Expr], definitions: Mapping[str, Expr]) -> list[list[str]]:
    """The names of the outputs that read vectors, in groups that one program should compute, so as to share them."""
    groups: dict[tuple[str, ...], list[str]] = {}
    for name, expr in outputs.items() if vectors_behind(outputs.values(), definitions) else ():
        for first in vectors_behind([expr], definitions)[:1]:
            # In a stored plan each element has its own copy of the node, so vectors are known by what they read.
            groups.setdefault((first.method, *(read.id for read in first.columns())), []).append(name)
    return list(groups.values())
