"""Trying one more feature and scoring it, in a draft and by hand in scikit-learn, on a table like Ames."""

import json
import statistics
import time

import numpy as np

from benchmarks.common import OURS, open_store
from benchmarks.harness import Contender, dataset, race

ROWS, FOLDS, IDEAS = 2_930, 5, 7
NUMBERS, TEXTS = [f"n{at}" for at in range(36)], [f"c{at}" for at in range(43)]


def write_homes(folder, rows):
    """Some columns have gaps, and the text has about 300 categories in all, a few of them rare."""
    import pandas as pd

    random, columns = np.random.default_rng(0), {}
    for name in NUMBERS:
        columns[name] = random.lognormal(3, 0.5, rows).round(1)
    price = sum(columns[name] / (at + 1) for at, name in enumerate(NUMBERS)) + random.normal(0, 5, rows)
    for at, name in enumerate(TEXTS):
        shares = 1 / np.arange(1, (26 if at < 3 else 3 + at % 7) + 1) ** 1.5
        codes = random.choice(len(shares), rows, p=shares / shares.sum())
        columns[name], price = np.char.add("kind_", codes.astype(str)), price + codes / (at + 1)
    for name in NUMBERS[::3]:
        columns[name][random.random(rows) < 0.1] = np.nan
    pd.DataFrame(columns | {"price": price}).to_csv(folder / "homes.csv", index=False)


def trying(work, score):
    """Reports the median time of an idea, once the set that it adds to has been scored."""

    def run():
        scores, seconds = [score(None)], []
        for idea in range(IDEAS):
            start = time.perf_counter()
            scores.append(score((NUMBERS[3 * idea + 1], NUMBERS[3 * idea + 2])))
            seconds.append(time.perf_counter() - start)
        (work / "scores.json").write_text(json.dumps(scores))
        return {"seconds": statistics.median(seconds)}

    return run


def _model(name):
    from sklearn.ensemble import HistGradientBoostingRegressor
    from sklearn.linear_model import Ridge

    return Ridge() if name == "ridge" else HistGradientBoostingRegressor(max_iter=30, random_state=0)


def in_a_draft(data, work, model):
    from featurestore import Feature, Source, TrainingSet

    def homes(name, *ideas):
        return TrainingSet(name, source="homes", label="price", split="none", features=["scaled", "is", *ideas])

    store = open_store(work)
    store.register(
        Source("homes", path=data / "homes.csv"),
        Feature("filled", transform="impute", input={"source": "homes", "type": "number", "except": "price"}),
        Feature("scaled", transform="standardize", input="filled"),
        Feature("is", transform="one_hot", input={"source": "homes", "type": "string"}),
        homes("base"),
    )
    draft = store.draft()

    def score(pair):
        if pair:
            ratio = Feature("ratio", transform="formula", expr="homes.{} / homes.{}".format(*pair))
            draft.register(ratio, Feature("idea", transform="standardize", input="ratio"), homes("plus", "idea"))
        return draft.compare("plus" if pair else "base", model=_model(model), folds=FOLDS).table.folds[0].tolist()

    return trying(work, score)


def by_hand(data, work, model):
    import pandas as pd
    from sklearn.compose import make_column_transformer
    from sklearn.impute import SimpleImputer
    from sklearn.model_selection import KFold, cross_val_score
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder, StandardScaler

    homes = pd.read_csv(data / "homes.csv")

    def score(pair):
        rows = homes.assign(ratio=homes[pair[0]] / homes[pair[1]]) if pair else homes
        columns = make_column_transformer(
            (make_pipeline(SimpleImputer(), StandardScaler()), NUMBERS),
            (OneHotEncoder(handle_unknown="ignore", sparse_output=False), TEXTS),
            (StandardScaler(), ["ratio"] if pair else []),
        )
        folds = KFold(FOLDS, shuffle=True, random_state=0)
        return cross_val_score(make_pipeline(columns, _model(model)), rows, rows["price"], cv=folds).tolist()

    return trying(work, score)


def one_more_feature(options, model):
    def same_scores(folders):
        ours, theirs = (json.loads((folder / "scores.json").read_text()) for folder in folders.values())
        # A tree can break a tie the other way over the last digit of a feature.
        np.testing.assert_allclose(ours, theirs, atol=1e-9 if model == "ridge" else 5e-3)

    rows = int(ROWS * options.scale)
    contenders = [Contender(OURS, in_a_draft, {"model": model}), Contender("scikit-learn", by_hand, {"model": model})]
    return race(contenders, dataset(f"homes-{rows}", lambda folder: write_homes(folder, rows)), options, same_scores)
