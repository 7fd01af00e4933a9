"""Numbers from free text. In each of these, NULL counts as an empty text."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import Field, field_validator, model_validator

from featurestore import limits
from featurestore.errors import DataError, counted
from featurestore.expr import Expr, ParamTable, Vector, call
from featurestore.expr.arrow import Floats, Ints
from featurestore.expr.embeddings import encoder, find_model
from featurestore.expr.terms import Analyzer, Unit, weigh
from featurestore.transforms.base import ColumnTransform, Inputs, Outputs, Params, ReadsFiles, Results, Several
from featurestore.transforms.fitting import limit_width, sample
from featurestore.transforms.needs import Need
from featurestore.transforms.values import number, numbered
from featurestore.transforms.wording import sentence

if TYPE_CHECKING:
    from scipy.sparse import csr_array

# Classes of characters, as RE2 writes them.
_SPACES, _KINDS = r"\s\v\pZ", {"digits": r"\p{Nd}", "capitals": r"\p{Lu}", "punctuation": r"\pP\pS"}
_Size = Annotated[int, Field(ge=1, le=8)]
# The defaults of scikit-learn's `TruncatedSVD`.
_OVERSAMPLES, _POWER_ITERATIONS = 10, 5
# A direction with less of the first one's variance than this holds nothing but rounding.
_EMPTY_SHARE = 1e-12


class _OfText(ColumnTransform):
    def _text(self, inputs: Inputs) -> Expr:
        return call("coalesce", self.require_text(inputs), "")


class TextStats(_OfText):
    """A text's `length`, its number of `words`, and the shares of it that are `digits`, `capitals` and `punctuation`.

    Words are what lies between spaces. Symbols, such as `$` and `+`, count as punctuation. NULL gives zeros.
    """

    name = "text_stats"

    def apply(self, inputs: Inputs, params: Params) -> Outputs:
        text = self._text(inputs)

        def size(kind: str, of: Expr = text) -> Expr:
            return number(call("length", call("rewrite", of, pattern=f"[^{kind}]+", replacement="")))

        length = number(call("length", text))
        initials = call("rewrite", text, pattern=f"[^{_SPACES}]+", replacement="x")
        shares = [(name, size(kind) / call("greatest", length, 1.0)) for name, kind in _KINDS.items()]
        return [("length", length), ("words", size("x", initials)), *shares]

    def describe(self) -> str:
        return sentence(f"The length, word count and shares of digits, capitals and punctuation of {self.input_text}")


class Tfidf(_OfText):
    """How much each term marks out a text: a column for each term, or `components` that sum the terms up.

    It equals scikit-learn's `TfidfVectorizer`, followed by `TruncatedSVD(random_state=0)`. It learns from up to
    1,000,000 train rows. A term not seen there is ignored, and NULL counts as an empty text, which gives zeros.
    """

    name = "tfidf"
    glossary: ClassVar = {
        "texts": "How many train texts it learned from.",
        "idf": "The term's inverse document frequency, which is higher the fewer train texts hold it.",
        "loadings": "How much the term's weight adds to each component.",
    }

    analyzer: Unit = Field(
        "word",
        description="What terms are made of, in lower case: words of two or more letters or digits, characters, or "
        "with `char_wb` the characters within each word.",
    )
    ngrams: tuple[_Size, _Size] = Field(
        (1, 1), description="The fewest and the most words or characters in a term. `2` means `[1, 2]`."
    )
    max_terms: int | None = Field(None, ge=1, description="Keep only this many terms, the most frequent.")
    components: int | None = Field(
        None,
        ge=1,
        le=limits.FEATURE_COLUMNS,
        description="Reduce the terms to this many columns by truncated SVD, with suffixes from 1. "
        "Any that the train rows are too few to fill hold zeros.",
    )

    @field_validator("ngrams", mode="before")
    @classmethod
    def _from_one(cls, ngrams: Any) -> Any:
        return (1, ngrams) if isinstance(ngrams, int) else ngrams

    @model_validator(mode="after")
    def _sizes_are_possible(self) -> Self:
        if self.ngrams[0] > self.ngrams[1]:
            raise ValueError("`ngrams` gives the fewest first, as in [1, 2].")
        if not self.components and (self.max_terms or 0) > limits.FEATURE_COLUMNS:
            most = f"{limits.FEATURE_COLUMNS:,}, the most columns that one input may give"
            raise ValueError(f"`max_terms` is over {most}. Lower it, or set `components`.")
        if fault := self._too_many_weights(self.max_terms or 0):
            raise ValueError(fault)
        return self

    def _too_many_weights(self, terms: int) -> str | None:
        if not self.components or terms * self.components <= limits.VOCABULARY_WEIGHTS:
            return None
        return (
            f"{terms:,} terms in {self.components:,} components are over {limits.VOCABULARY_WEIGHTS:,} weights, which "
            f"is the limit. Set `max_terms` to {limits.VOCABULARY_WEIGHTS // self.components:,} or less."
        )

    def check(self, inputs: Inputs) -> Several:
        self._text(inputs)
        return Several("float", numbered(self.components) if self.components else None)

    def needs(self, inputs: Inputs) -> Mapping[str, Need]:
        return {"texts": sample(self._text(inputs))}

    def fit(self, results: Results) -> Params:
        terms, counts = self._count(results["texts"][0])
        texts = counts.shape[0]
        idf = np.log((1 + texts) / (1 + np.bincount(counts.indices, minlength=len(terms)))) + 1
        table, params = pa.table({"term": terms, "idf": idf}), {"texts": texts, "terms": len(terms)}
        if self.components:
            loadings = _truncated_svd(weigh(counts, idf), self.components)
            table = table.append_column(
                "loadings", pa.FixedSizeListArray.from_arrays(loadings.ravel(), self.components)
            )
        return {**params, "vocabulary": ParamTable.of(table)}

    def _count(self, texts: pa.ChunkedArray) -> tuple[pa.Array, csr_array]:
        """The terms that are kept, in sorted order, and how often each text holds each."""
        self._limit_terms(texts)
        seen: dict[str, int] = {}

        def columns_of(terms: list[str]) -> list[int]:
            if len(seen) > limits.VOCABULARY_TERMS:
                raise DataError(
                    f"the train texts hold over {limits.VOCABULARY_TERMS:,} distinct terms, which is the limit. "
                    "Lower `ngrams`, or shorten the texts with a formula."
                )
            return [seen.setdefault(term, len(seen)) for term in terms]

        counts = Analyzer(self.analyzer, *self.ngrams).count(texts, columns_of)
        if not seen:
            raise DataError(
                f"the {counted(len(texts), 'train text')} hold no terms. A word needs two letters or digits: "
                "check the column, lower `ngrams`, or set `analyzer: char`."
            )
        terms = pa.array(list(seen), pa.string())
        kept: Ints = pc.sort_indices(terms).to_numpy().astype(np.int64)
        if self.max_terms:
            # Ties fall as in scikit-learn, which makes this same call.
            kept = kept[np.sort((-counts.sum(axis=0)[kept]).argsort()[: self.max_terms])]
        if not self.components:
            limit_width(kept, "terms", "Set `max_terms` or `components`.")
        if fault := self._too_many_weights(len(kept)):
            raise DataError(fault)
        return terms.take(kept), counts[:, kept]

    def _limit_terms(self, texts: pa.ChunkedArray) -> None:
        """Refuse texts that hold too many terms, going by their spaces or their lengths, before any is made."""
        units = pc.count_substring(texts, " ") if self.analyzer == "word" else pc.utf8_length(texts)
        if (terms := (pc.sum(units).as_py() or 0) * (self.ngrams[1] - self.ngrams[0] + 1)) > limits.TFIDF_TERMS:
            raise DataError(
                f"the train texts hold about {terms:,} terms, and the limit is {limits.TFIDF_TERMS:,}. "
                "Narrow `ngrams`, or shorten the texts with a formula such as left(text, 500)."
            )

    def apply(self, inputs: Inputs, params: Params) -> Outputs:
        table: ParamTable = params["vocabulary"]
        suffixes = numbered(self.components) if self.components else table.rows["term"].to_pylist()
        options = {"analyzer": self.analyzer, "ngrams": list(self.ngrams)}
        vector = Vector("float", (self._text(inputs),), "tfidf", len(suffixes), options, table)
        return list(zip(suffixes, vector.elements(), strict=True))

    def describe(self) -> str:
        unit = {"word": "words", "char": "characters", "char_wb": "characters within a word"}[self.analyzer]
        sizes = " to ".join(map(str, dict.fromkeys(self.ngrams)))
        terms = "words" if (unit, sizes) == ("words", "1") else f"runs of {sizes} {unit}"
        return sentence(
            f"The TF-IDF weights of the {terms} in {self.input_text}",
            self.max_terms and f"for the {self.max_terms:,} most frequent in train",
            self.components and f"reduced to {counted(self.components, 'component')}",
        )


class TextEmbed(_OfText, ReadsFiles):
    """A text's meaning as numbers, from a pretrained sentence model, scaled to a length of 1. Suffixes count from 1.

    The default model reads English, gives 384 columns, and is a download of 90 MB. The hash of a model's weights and
    tokenizer is in the feature's version. NULL counts as an empty text. It needs `onnxruntime` and `tokenizers`, and
    `huggingface-hub` to download a model.
    """

    name = "text_embed"

    model: str = Field(
        "Xenova/all-MiniLM-L6-v2",
        min_length=1,
        description="A name on Hugging Face, with `@commit` if you wish, or a folder. It must hold `tokenizer.json`.",
    )
    weights: str = Field(
        "onnx/model.onnx", pattern=r"^(\w[\w.-]*/)*\w[\w.-]*$", description="The ONNX file, within the model."
    )
    pooling: Literal["mean", "first"] = Field(
        "mean", description="Average the tokens' vectors, or take the first, as a model trained on `[CLS]` needs."
    )
    max_tokens: int = Field(256, ge=8, le=8192, description="A longer text is cut to this many tokens.")

    def fingerprint(self) -> str:
        return f"{self.revision}:{find_model(self.model, self.weights, self._folder).digest}"

    def apply(self, inputs: Inputs, params: Params) -> Outputs:
        text, files = self._text(inputs), find_model(self.model, self.weights, self._folder)
        width = encoder(files, self.pooling, self.max_tokens).width
        options = self.model_dump(exclude={"input"}) | {"model": files.name, "digest": files.digest}
        vector = Vector("float", (text,), "text_embed", width, options, folders=(self._folder or Path.cwd(),))
        return list(zip(numbered(width), vector.elements(), strict=True))

    def describe(self) -> str:
        pooled = "the mean of its tokens' vectors" if self.pooling == "mean" else "its first token's vector"
        return sentence(
            f"The embedding of {self.input_text} by the model {self.model} ({self.weights})",
            f"as {pooled}",
            f"reading up to {self.max_tokens:,} tokens",
        )


def _truncated_svd(weights: csr_array, components: int) -> Floats:
    """Each term's loadings on the leading components, by the randomized method of Halko, Martinsson and Tropp.

    It starts from the same random numbers as scikit-learn, and so finds the same components. But it factorizes only
    along the matrix's shorter side, where scikit-learn spends most of its time on the longer.
    """
    from scipy import linalg

    is_wide = weights.shape[0] < weights.shape[1]
    tall = weights.T if is_wide else weights
    basis = np.random.RandomState(0).normal(size=(tall.shape[1], components + _OVERSAMPLES))
    for _ in range(_POWER_ITERATIONS):
        basis = linalg.lu(tall.T @ (tall @ basis), permute_l=True, check_finite=False)[0]
    basis = linalg.qr(basis, mode="economic", check_finite=False)[0]
    image = tall.T @ (tall @ basis)
    # `tall @ basis @ whitening` has orthonormal columns, and need never be held.
    variances, directions = np.linalg.eigh(basis.T @ image)
    is_real = variances > _EMPTY_SHARE * variances[-1]
    whitening = directions[:, is_real] / np.sqrt(variances[is_real])
    short_side, _, rotation = linalg.svd(image @ whitening, full_matrices=False, check_finite=False)
    found = tall @ (basis @ (whitening @ rotation[:components].T)) if is_wide else short_side[:, :components]
    signs = np.sign(found[np.abs(found).argmax(axis=0), np.arange(found.shape[1])])
    return np.pad(found * signs, [(0, 0), (0, components - found.shape[1])])
