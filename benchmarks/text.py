"""TF-IDF with 50 components on short texts: from a Parquet file to a Parquet file, and for one row."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.common import OURS, assert_same, open_store, result_in
from benchmarks.harness import Contender, dataset, race
from benchmarks.serving import agree as same_answers
from benchmarks.serving import each_call

ROWS, WORDS, COMPONENTS = 200_000, 30_000, 50
NAMES = [f"topic_{number}" for number in range(1, COMPONENTS + 1)]
PEER = "scikit-learn"


def text_data(rows):
    """Texts of 5 to 25 words, whose frequencies follow Zipf's law. Some have a capital, or a mark after them."""

    def make(folder):
        random = np.random.default_rng(0)
        letters = np.array(list("abcdefghijklmnopqrstuvwxyz"))
        words = np.array(["".join(random.choice(letters, size)) for size in random.integers(2, 10, WORDS)], object)
        odds, lengths = 1 / np.arange(1, WORDS + 1), random.integers(5, 26, rows)
        drawn = random.choice(words, lengths.sum(), p=odds / odds.sum())
        drawn += random.choice(np.array(["", ",", ".", "!"], object), len(drawn), p=[0.87, 0.06, 0.06, 0.01])
        texts = [" ".join(each).capitalize() for each in np.split(drawn, lengths.cumsum()[:-1])]
        pq.write_table(pa.table({"text": texts}), folder / "rows.parquet")

    return dataset(f"text-{rows}", make)


def _texts(data):
    return pq.read_table(data / "rows.parquet")["text"].to_pylist()


def _steps():
    from sklearn.decomposition import TruncatedSVD
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.pipeline import make_pipeline

    return make_pipeline(TfidfVectorizer(), TruncatedSVD(COMPONENTS, random_state=0))


def build(data, work):
    import scipy.linalg
    import scipy.sparse  # noqa: F401

    store = open_store(work)
    definitions = {
        "sources": {"rows": {"path": str(data / "rows.parquet")}},
        "features": {"topic": {"transform": "tfidf", "input": "rows.text", "components": COMPONENTS}},
        "training_sets": {"text": {"source": "rows", "features": ["topic"], "split": "none"}},
    }

    def run():
        store.register(definitions)
        store.build("text")

    return run


def scikit_learn(data, work):
    steps = _steps()

    def run():
        table = pa.table(list(steps.fit_transform(_texts(data)).T), NAMES)
        pq.write_table(table, work / "out.parquet", use_dictionary=False, compression="none")

    return run


def agree(folders):
    assert_same(OURS, *map(result_in, folders.values()), NAMES)


def text(options):
    contenders = [Contender(OURS, build), Contender(PEER, scikit_learn)]
    return race(contenders, text_data(int(ROWS * options.scale)), options, agree)


def row_through_pipeline(data, work):
    rows = [{"text": each} for each in _texts(data)[:5_000]]
    return each_call(open_store(work).pipeline("text").transform_row, rows, work)


def row_through_scikit_learn(data, work):
    texts = _texts(data)
    rows = [[each] for each in texts[:200]]
    return each_call(_steps().fit(texts).transform, rows, work, lambda values: dict(zip(NAMES, values[0], strict=True)))


def text_row(options):
    contenders = [Contender(OURS, row_through_pipeline, before=build), Contender(PEER, row_through_scikit_learn)]
    return race(contenders, text_data(int(ROWS * options.scale)), options, same_answers)
