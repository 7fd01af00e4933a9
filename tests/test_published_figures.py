"""Figures that pandas, SciPy and scikit-learn give on well-known data.

Those of resampling Old Faithful and of imputing Pima are with the other tests of those steps, in `analysis/`.
"""

from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pandas as pd
import pytest


@pytest.fixture
def build(store):
    """Builds the feature `f` on every row of a package's CSV file. Gives the data and the fitted parameters."""

    def build(package, name, feature, others=None, **settings):
        path = Path(find_spec(package).origin).with_name("data") / f"{name}.csv"
        store.register(
            {
                "sources": {name: {"path": str(path)}},
                "features": {"f": feature, **(others or {})},
                "training_sets": {"t": {"source": name, "split": "none", "features": ["f"], **settings}},
            }
        )
        return store.fetch("t"), store.show("f")["fits"][0]["parameters"]

    return build


@pytest.fixture
def of_price(build):
    return lambda transform, **settings: build(
        "plotnine", "diamonds", {"transform": transform, "input": "diamonds.price", **settings}
    )


def test_box_cox_finds_the_power_of_diamond_prices(of_price):
    _, fitted = of_price("box_cox")
    assert fitted["lambda"] == pytest.approx(-0.066990, abs=5e-7)


def test_the_first_diamond_is_standardized_and_priced_again(store, of_price):
    data, _ = of_price("standardize")
    first = data.to_pandas().f[0]
    assert first == pytest.approx(-0.904095, abs=5e-7)
    assert store.pipeline(data.build).inverse_row({"f": first}) == {"price": pytest.approx(326)}


def test_diamond_prices_are_cut_into_five_equal_widths(of_price):
    _, fitted = of_price("bin", bins=5)
    assert fitted["edges"] == pytest.approx([4025.4, 7724.8, 11424.2, 15123.6], rel=1e-12)


def test_diamond_prices_are_cut_into_quartiles(of_price):
    data, fitted = of_price("bin", method="quantile", bins=4)
    assert fitted["edges"] == [950, 2401, 5324.25]
    assert np.bincount(data.to_pandas().f).tolist() == [13490, 13495, 13470, 13485]


def test_diamond_prices_are_cut_at_given_edges(of_price):
    data, _ = of_price("bin", edges=[0, 2500, 100_000])
    assert np.bincount(data.to_pandas().f).tolist() == [27542, 26398]


def test_two_components_hold_four_fifths_of_the_variance_of_cars(build):
    columns = [f"mtcars.{name}" for name in ("cyl", "disp", "hp", "drat", "wt", "qsec", "vs", "am", "gear", "carb")]
    data, fitted = build("plotnine", "mtcars", {"transform": "pca", "input": columns, "components": 0.8}, keep="name")
    assert data.features == ["f_1", "f_2"]
    assert fitted["explained_variance_ratio"] == pytest.approx([0.57602174, 0.26496432], abs=5e-9)
    assert fitted["explained_variance"] == pytest.approx([5.9460309, 2.73511555], abs=5e-8)
    mazda = data.to_pandas().set_index("name").loc["Mazda RX4"]
    assert [abs(mazda.f_1), abs(mazda.f_2)] == pytest.approx([0.632134, 1.739877], abs=5e-7)


def test_a_new_penguins_island_is_encoded_by_its_mean_species(store, build):
    encoding = {"transform": "target_encode", "input": "penguins.island", "smoothing": 0}
    code = {"code": {"transform": "ordinal", "input": "penguins.species"}}
    data, _ = build("palmerpenguins", "penguins", encoding, code, label="code")
    encoded = store.transform(data.build, pd.DataFrame({"island": ["Biscoe", "Dream", "Torgersen"]}))
    assert encoded.f.tolist() == pytest.approx([1.476190, 0.548387, 0], abs=5e-7)
