"""`tfidf`, `text_stats` and `regexp_replace`, against scikit-learn and counts by hand."""

import numpy as np
import pyarrow as pa
import pytest
from pydantic import ValidationError
from sklearn.decomposition import TruncatedSVD
from sklearn.feature_extraction.text import TfidfVectorizer

from featurestore import limits
from featurestore.errors import DataError, UnsuitableError
from featurestore.expr import call, column
from featurestore.expr.scalar import RowProgram
from featurestore.transforms.base import Input, Inputs

AWKWARD = [
    None,
    "",
    " ",
    "a",
    "İstanbul ΟΔΟΣ Σ, straße",
    "it's  a\tb\nw1_w2 w1-w2\u00a0w3\x1cw4",
    "😀 東京 e\u0301e",
    "x\0y",
]


def texts_of(rows, words):
    random = np.random.default_rng(0)
    drawn = (random.zipf(1.3, random.integers(1, 12)) % words for _ in range(rows))
    return [
        *AWKWARD,
        *(" ".join(f"{'wW'[n % 2]}{n}{',' * (n % 3 == 0)}" for n in each.tolist()) for each in drawn),
        "unseen w1",
    ]


@pytest.mark.parametrize(
    ("analyzer", "ngrams", "max_terms"),
    [
        ("word", (1, 1), None),
        ("word", (1, 3), 77),
        ("word", (2, 2), 50),
        ("char", (1, 3), 99),
        ("char_wb", (4, 5), None),
    ],
)
def test_tfidf_equals_scikit_learn(analyzer, ngrams, max_terms, run, matches):
    texts = texts_of(200, 90)
    train, plain = np.arange(len(texts)) < 150, np.array([text or "" for text in texts], object)
    fitted = run("tfidf", {"x": texts}, "x", train=train, analyzer=analyzer, ngrams=ngrams, max_terms=max_terms)
    reference = TfidfVectorizer(analyzer=analyzer, ngram_range=ngrams, max_features=max_terms).fit(plain[train])
    assert fitted.columns.column_names == list(reference.get_feature_names_out())
    matches(fitted.columns, reference.transform(plain).toarray())


@pytest.mark.parametrize(("rows", "words"), [(600, 150), (80, 5_000), (300, 6)], ids=["tall", "wide", "narrow"])
def test_components_equal_scikit_learn(rows, words, run):
    texts = texts_of(rows, words)
    weights = TfidfVectorizer().fit_transform([text or "" for text in texts])
    found = run("tfidf", {"x": texts}, "x", components=5).columns.to_pandas()
    assert list(found) == ["1", "2", "3", "4", "5"]
    np.testing.assert_allclose(found, TruncatedSVD(5, random_state=0).fit_transform(weights), atol=1e-9)


def test_components_that_the_rows_cannot_fill_are_zero(run, matches):
    found = run("tfidf", {"x": ["red", "red", "blue"]}, "x", components=3).columns
    matches(found, [[1, 0, 0], [1, 0, 0], [0, 1, 0]])


@pytest.mark.parametrize("components", [None, 1, 7])
def test_one_row_equals_a_batch_to_the_last_digit(components, make, run):
    texts, settings = texts_of(100, 60), {"ngrams": 2, "components": components}
    fitted, inputs = (
        run("tfidf", {"x": texts}, "x", **settings),
        Inputs({"input": (Input("x", "x", column("x", "string")),)}),
    )
    program = RowProgram(dict(make("tfidf", "x", **settings).apply(inputs, fitted.params)))
    assert [program.run({"x": text}) for text in texts] == fitted.columns.to_pylist()


@pytest.mark.parametrize(
    ("limit", "settings", "message"),
    [
        ("FEATURE_COLUMNS", {}, "over 20 terms.*Set `max_terms` or `components`"),
        ("VOCABULARY_TERMS", {"max_terms": 5}, "over 20 distinct terms"),
        ("VOCABULARY_WEIGHTS", {"components": 2}, "Set `max_terms` to 10 or less"),
        ("TFIDF_TERMS", {"max_terms": 5}, "the limit is 20. Narrow"),
    ],
)
def test_a_vocabulary_past_a_limit_is_refused(limit, settings, message, run, monkeypatch):
    monkeypatch.setattr(limits, limit, 20)
    with pytest.raises(DataError, match=message):
        run("tfidf", {"x": texts_of(100, 60)}, "x", **settings)


@pytest.mark.parametrize("settings", [{"max_terms": 1_001}, {"max_terms": 10**7, "components": 50}, {"ngrams": [3, 2]}])
def test_impossible_sizes_are_refused_without_data(settings, make):
    with pytest.raises(ValidationError, match=r"max_terms|ngrams"):
        make("tfidf", "x", **settings)


def test_tfidf_refuses_numbers_and_texts_with_no_words(run):
    with pytest.raises(UnsuitableError, match="tfidf needs text"):
        run("tfidf", {"x": [1, 2]}, "x")
    with pytest.raises(DataError, match="hold no terms"):
        run("tfidf", {"x": pa.array(["a", None, "?"])}, "x")


def test_text_stats_count_characters_of_any_script(run):
    found = run("text_stats", {"x": ["Hi, BOB 42!", " É\u00a0x\n٣ $", "   ", None]}, "x").columns.to_pydict()
    assert found == {
        "length": [11, 8, 3, 0],
        "words": [3, 4, 0, 0],
        "digits": [2 / 11, 1 / 8, 0, 0],
        "capitals": [4 / 11, 1 / 8, 0, 0],
        "punctuation": [2 / 11, 1 / 8, 0, 0],
    }


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (r"'\d', '#'", "Ab-## b#"),
        (r"'(\w+)-(\d+)', '\2\\\1', 'g'", "12\\Ab b3"),
        ("'a|B', '', 'i'", "-12 3"),
        ("'b*', '.'", ".A.-.1.2. .3."),
    ],
)
def test_regexp_replace_replaces_every_match(arguments, expected, run):
    found = run("formula", {"x": ["Ab-12 b3", None]}, expr=f"regexp_replace(x, {arguments})").columns
    assert found["value"].to_pylist() == [expected, None]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (r"'(a)', '\2'", "means nothing"),
        ("'(a)', '$1'", "Write a group as"),
        ("'a', x", "written out"),
        ("'a', '', 'm'", "flags"),
        (r"'\B', '-'", "inside a character"),
    ],
)
def test_regexp_replace_refuses_a_replacement_that_would_be_misread(arguments, message, run):
    with pytest.raises(UnsuitableError, match=message):
        run("formula", {"x": ["a"]}, expr=f"regexp_replace(x, {arguments})")


def test_regexp_replace_limits_growth_for_a_batch_and_for_one_row(run):
    most = "a" * limits.TEXT_GROWTH
    program = RowProgram({"y": call("rewrite", column("x", "string"), pattern="a+", replacement=r"\0\0")})
    forms = [
        lambda x: program.run({"x": x})["y"],
        lambda x: run("formula", {"x": [x]}, expr=r"regexp_replace(x, 'a+', '\0\0')").columns[0][0].as_py(),
    ]
    for doubled in forms:
        assert doubled(most) == most * 2
        with pytest.raises(DataError, match="would add over"):
            doubled(most + "a")
