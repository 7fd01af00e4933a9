"""One request through a small model's features: a dozen fields as a form sends them, some as text and some empty."""

import numpy as np

from benchmarks.common import OURS, open_store
from benchmarks.harness import Contender, dataset, race
from benchmarks.serving import agree, each_call

ROWS, SMOOTHING, BINS = 50_000, 10.0, 5
_CATEGORIES = {"plan": 4, "device": 3, "channel": 6, "city": 300, "merchant": 3_000}
_NUMBERS = ["age", "income", "amount", "items", "distance", "tenure"]
_PARTS = ["month", "day_of_week", "hour"]


def orders_data():
    def make(folder):
        import pandas as pd

        random = np.random.default_rng(0)
        seconds = pd.to_timedelta(random.integers(365 * 86_400, size=ROWS), "s")
        rows = pd.DataFrame(
            {
                "age": pd.array(random.integers(18, 90, ROWS), "Int64"),
                "income": random.lognormal(10, 0.6, ROWS).round(2),
                "amount": random.lognormal(3, 1, ROWS).round(2),
                "items": random.integers(1, 12, ROWS),
                "distance": random.gamma(2, 20, ROWS),
                "tenure": random.exponential(400, ROWS).round(1),
                **{name: [f"v{n}" for n in random.integers(size, size=ROWS)] for name, size in _CATEGORIES.items()},
                "ordered_at": (pd.Timestamp("2026-01-01") + seconds).strftime("%Y-%m-%dT%H:%M:%SZ"),
                "part": np.where(random.random(ROWS) < 0.1, "test", "train"),
                "returned": (random.random(ROWS) < 0.2).astype(int),
            }
        )
        for name in ("age", "income", "distance"):
            rows[name] = rows[name].mask(random.random(ROWS) < 0.1)
        rows.to_csv(folder / "orders.csv", index=False)

    return dataset("orders", make)


def _rows(data):
    """The train rows as a frame, and the others as requests. Their time and two of their numbers are text."""
    import pandas as pd

    rows = pd.read_csv(data / "orders.csv", float_precision="round_trip")
    test = rows[rows["part"] == "test"].drop(columns=["part", "returned"])
    test = test.astype({"age": "Int64", "amount": str, "items": str}).astype(object)
    return rows[rows["part"] == "train"], test.where(test.notna(), None).to_dict("records")


def build(data, work):
    def step(transform, input, **settings):
        return {"transform": transform, "input": input, **settings}

    filled = {f"{name}_filled": step("impute", f"orders.{name}", strategy="median") for name in _NUMBERS}
    features = {
        "age_z": step("standardize", "age_filled"),
        "items_z": step("standardize", "items_filled"),
        "income_power": step("yeo_johnson", "income_filled"),
        "amount_power": step("yeo_johnson", "amount_filled"),
        "distance_rank": step("quantile_scale", "distance_filled"),
        "tenure_bin": step("bin", "tenure_filled", method="quantile", bins=BINS, closed="left"),
        **{f"{name}_is": step("one_hot", f"orders.{name}") for name in ("plan", "device", "channel")},
        **{f"{n}_rate": step("target_encode", f"orders.{n}", smoothing=SMOOTHING) for n in ("city", "merchant")},
        "city_amount": step("group", "orders.amount", by="orders.city", agg=["mean", "std"]),
        "ordered": step("date_parts", "orders.ordered_at", parts=_PARTS),
        "unit_price": {"transform": "formula", "expr": "ln(1 + orders.amount / orders.items)"},
    }
    chosen = {"source": "orders", "label": "returned", "split": {"column": "part"}, "features": list(features)}
    sources, store = {"orders": {"path": str(data / "orders.csv")}}, open_store(work)
    store.register({"sources": sources, "features": filled | features, "training_sets": {"orders": chosen}})
    return lambda: store.build("orders")


def through_pipeline(data, work):
    return each_call(open_store(work).pipeline("orders").transform_row, _rows(data)[1], work)


def _scikit_learn_steps(train):
    """Each step has the names of its columns."""
    import pandas as pd
    from sklearn import preprocessing as steps
    from sklearn.impute import SimpleImputer
    from sklearn.pipeline import make_pipeline

    by_city = train.groupby("city")["amount"].agg(["mean", "std"])

    def filled(step):
        return make_pipeline(SimpleImputer(strategy="median"), step)

    def date_parts(rows):
        moments = pd.to_datetime(rows["ordered_at"], format="ISO8601").dt
        return np.column_stack([getattr(moments, part) for part in _PARTS])

    def unit_price(rows):
        amount, items = rows.to_numpy(float).T
        return np.log1p(amount / items)[:, None]

    few = ["plan", "device", "channel"]
    bins = steps.KBinsDiscretizer(BINS, encode="ordinal", quantile_method="linear", subsample=None)
    in_city = steps.FunctionTransformer(lambda rows: by_city.reindex(rows["city"]).to_numpy())
    return [
        (["age_z", "items_z"], filled(steps.StandardScaler()), ["age", "items"]),
        (["income_power", "amount_power"], filled(steps.PowerTransformer(standardize=False)), ["income", "amount"]),
        (["distance_rank"], filled(steps.QuantileTransformer(subsample=None)), ["distance"]),
        (["tenure_bin"], filled(bins), ["tenure"]),
        (
            [f"{name}_is_v{code}" for name in few for code in range(_CATEGORIES[name])],
            steps.OneHotEncoder(sparse_output=False, handle_unknown="ignore"),
            few,
        ),
        (["city_rate", "merchant_rate"], steps.TargetEncoder(smooth=SMOOTHING), ["city", "merchant"]),
        (["city_amount_mean", "city_amount_std"], in_city, ["city"]),
        ([f"ordered_{part}" for part in _PARTS], steps.FunctionTransformer(date_parts), ["ordered_at"]),
        (["unit_price"], steps.FunctionTransformer(unit_price), ["amount", "items"]),
    ]


def through_scikit_learn(data, work):
    import pandas as pd
    from sklearn.compose import ColumnTransformer

    train, requests = _rows(data)
    steps = _scikit_learn_steps(train)
    names = [name for outputs, _, _ in steps for name in outputs]
    fitted = ColumnTransformer([(outputs[0], step, inputs) for outputs, step, inputs in steps])
    fitted.fit(train[list(requests[0])], train["returned"])
    frames = [pd.DataFrame([request]).astype(dict.fromkeys(_NUMBERS, float)) for request in requests[:50]]
    return each_call(fitted.transform, frames, work, lambda values: dict(zip(names, values[0], strict=True)))


def one_row(options):
    contenders = [Contender(OURS, through_pipeline, before=build), Contender("scikit-learn", through_scikit_learn)]
    return race(contenders, orders_data(), options, agree)
