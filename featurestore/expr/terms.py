"""Cutting texts into terms, and weighing those by TF-IDF, as scikit-learn's `TfidfVectorizer` does."""

from __future__ import annotations

import math
import re
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from featurestore.expr.arrow import Floats, whole
from featurestore.expr.nodes import Vector

if TYPE_CHECKING:
    from scipy.sparse import csr_array

Unit = Literal["word", "char", "char_wb"]

_MARKS = ".,;:!?\"'()"
_WORD, _SPACES = re.compile(r"\w\w+"), re.compile(r"\s\s+")


@dataclass(frozen=True)
class Analyzer:
    """What counts as a term: each run of `shortest` to `longest` words or characters, in lower case."""

    unit: Unit
    shortest: int
    longest: int

    def terms(self, text: str) -> list[str]:
        """The text's terms, with their repeats."""
        text = text.lower()
        if self.unit == "word":
            words = _WORD.findall(text)
            return words if self.longest == 1 else [*map(" ".join, self._runs(words))]
        if self.unit == "char":
            return self._runs(_SPACES.sub(" ", text))
        padded = (f" {word} " for word in text.split())
        return [run for word in padded for run in self._runs(word) or [word]]

    def _runs(self, items: Sequence[str]) -> list[str]:
        sizes = range(self.shortest, self.longest + 1)
        return [items[at : at + size] for size in sizes for at in range(len(items) - size + 1)]  # type: ignore[misc]

    def count(self, texts: pa.ChunkedArray, number: Callable[[list[str]], Iterable[int]], least: int = 0) -> csr_array:
        """How often each text holds each term. `number` gives the terms' columns, of which there are `least` or more.

        Python reads each distinct piece once. Where no term can span a space, the pieces are what lies between spaces,
        and are far fewer than the texts.
        """
        from scipy.sparse import csr_array

        pieces, starts = whole(texts.cast(pa.large_string())), np.arange(len(texts) + 1)
        if self.unit == "char_wb" or (self.unit == "word" and self.longest == 1):
            lists = pc.ascii_split_whitespace(pieces)
            pieces, starts = lists.values, lists.offsets.to_numpy()
        if self.unit == "word":  # so that `Soup,` and `soup` are one piece
            pieces = pc.ascii_lower(pc.ascii_trim(pieces, _MARKS))
        encoded, columns, ends = pieces.dictionary_encode(), array("i"), array("i", [0])
        for piece in encoded.dictionary.to_pylist():
            columns.extend(number(self.terms(piece)))
            ends.append(len(columns))

        def ones(at: np.ndarray, starts: np.ndarray, width: int) -> csr_array:
            return csr_array((np.ones(len(at)), at, starts), (len(starts) - 1, width))

        found = np.asarray(columns)
        in_pieces = ones(found, np.asarray(ends), max(found.max(initial=-1) + 1, least))
        return ones(encoded.indices.to_numpy(), starts, len(encoded.dictionary)) @ in_pieces


def weigh(counts: csr_array, idf: Floats) -> csr_array:
    """Turn counts, in place, into TF-IDF weights, with each text scaled to a length of 1."""
    counts.sort_indices()  # so that sums are made in one order, whatever else is in the batch
    counts.data *= idf[counts.indices]
    rows = np.repeat(np.arange(counts.shape[0]), np.diff(counts.indptr))
    counts.data /= np.sqrt(np.bincount(rows, counts.data**2))[rows]
    return counts


class TermWeights:
    """The vectorizer of `tfidf`. Its table has each `term`, its `idf` and, if there are components, its `loadings`."""

    def __init__(self, node: Vector) -> None:
        assert node.table
        rows, self._width = node.table.rows, node.width
        self._analyzer = Analyzer(node.options["analyzer"], *node.options["ngrams"])
        self._columns = {term: position for position, term in enumerate(rows["term"].to_pylist())}
        self._idf: list[float] = rows["idf"].to_pylist()
        self._loadings: Floats | None = None
        if "loadings" in rows.column_names:
            self._loadings = whole(rows["loadings"]).flatten().to_numpy().reshape(-1, node.width)

    def _known(self, terms: list[str]) -> list[int]:
        return [column for column in map(self._columns.get, terms) if column is not None]

    def batch(self, *columns: pa.ChunkedArray) -> Floats:
        weights = weigh(self._analyzer.count(columns[0], self._known, len(self._idf)), np.array(self._idf))
        return np.asarray(weights.toarray(order="F") if self._loadings is None else weights @ self._loadings)

    def row(self, *values: str) -> list[float]:
        """It adds in the order that a batch does, so the two agree to the last digit."""
        counts = Counter(self._known(self._analyzer.terms(values[0])))
        columns, squares = sorted(counts), 0.0
        weights = [counts[column] * self._idf[column] for column in columns]
        for weight in weights:
            squares += weight * weight
        length = math.sqrt(squares)
        weights = [weight / length for weight in weights]
        if self._loadings is not None and columns:
            parts = self._loadings.take(columns, axis=0) * np.array(weights)[:, None]
            return list(np.add.accumulate(parts)[-1].tolist())
        elements = [0.0] * self._width
        for column, weight in zip(columns, weights, strict=True):
            elements[column] = weight
        return elements
