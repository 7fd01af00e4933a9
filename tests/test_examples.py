import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from featurestore import FeatureStore

TOP = Path(__file__).parents[1]


@pytest.fixture
def run(tmp_path):
    """Runs an example in this test's folder, and gives what it printed."""

    def run(name):
        command = [sys.executable, "-m", f"examples.{name}.run", tmp_path]
        done = subprocess.run(command, cwd=TOP, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


def numbers(pattern, text):
    return [float(found) for found in re.findall(pattern + r" *(-?[\d.]+)", text)]


def test_diamonds_scores_better_after_its_edit(run):
    printed = run("diamonds")
    before, after = numbers("Test R²:", printed)
    assert 0.9 < before < after
    assert "Order clarity by grade" in printed and "ui --backend-store-uri" in printed


@pytest.mark.slow
def test_flights_beats_chance_with_only_what_was_known(run, tmp_path):
    assert all(0.65 < score < 0.85 for score in numbers("December:", run("flights")))
    table = FeatureStore(tmp_path / ".featurestore").fetch("late_arrivals").to_pandas()
    flights = pd.read_parquet(tmp_path / "data/flights.parquet")
    assert len(table) == 336_776 and (flights.known_at > flights.departs_at).all()
    for position, row in flights.sample(25, random_state=0).iterrows():
        start = row.departs_at - pd.Timedelta(days=7)
        seen = (flights.carrier == row.carrier) & (flights.departs_at >= start) & (flights.known_at <= row.departs_at)
        late = ~(flights.arr_delay[seen] <= 15)
        np.testing.assert_allclose(table.carrier_late_mean_7d[position], late.mean())


@pytest.mark.slow
def test_penguins_are_told_apart_and_a_half_measured_one_is_classified(run, tmp_path):
    printed = run("penguins")
    assert numbers("Test accuracy:", printed)[0] > 0.95
    assert "nobody weighed: Chinstrap" in printed
    assert {path.stem for path in tmp_path.glob("*.png")} == {"missing", "boxes", "rank"}


@pytest.mark.slow
def test_mtcars_finds_its_published_components_and_maps_every_car(run, tmp_path):
    printed = run("mtcars")
    assert "2 components explain 84.1% of the variance" in printed
    assert abs(numbers("with mpg:", printed)[0]) > 0.85
    family = next(line for line in printed.splitlines() if "Honda Civic" in line)
    assert "Toyota Corolla" in family and "Cadillac Fleetwood" not in family
    assert len(pd.read_parquet(tmp_path / "map.parquet")) == 32


@pytest.mark.slow
def test_pima_gains_from_scaling_and_recalls_more_once_balanced(run):
    printed = run("pima")
    assert re.findall(r"(\w+)@1 +\d+ .* (0\.\d{4})", printed) == [
        ("median_scaled", "0.7474"),
        ("dropped", "0.7449"),
        ("median", "0.7357"),
        ("mean", "0.7318"),
        ("zero", "0.7305"),
    ]
    unbalanced, *balanced = numbers("recall", printed)
    assert len(balanced) == 2 and min(balanced) > unbalanced


@pytest.mark.slow
def test_grocery_states_the_problem_as_pandas_does_by_hand(run, tmp_path):
    printed = run("grocery")
    assert [score > 0.8 for score in numbers(r"ROC AUC[^:]*:", printed)] == [True] * 5
    table = (
        FeatureStore(tmp_path / ".featurestore").fetch("yogurt_buyers").to_pandas().set_index(["at", "household_id"])
    )
    sales = pd.read_parquet(tmp_path / "data/transactions.parquet").rename(columns={"transaction_timestamp": "time"})
    products = pd.read_parquet(tmp_path / "data/products.parquet")
    yogurt = sales[sales.product_id.isin(products.product_id[products.product_category == "YOGURT"])]
    steps = table.index.unique("at")
    # The step of September 30 is purged, and that of December 23 is immature.
    assert list(steps) == [
        at for at in pd.date_range("2017-04-01", "2017-12-09", freq="14D") if at != pd.Timestamp("2017-09-30")
    ]
    for at in steps:
        rows = table.loc[at]
        assert list(rows.index) == sorted(sales.household_id[sales.time < at].unique())
        buyers = yogurt.household_id[yogurt.time.between(at, at + pd.Timedelta(days=14), "left")]
        assert set(rows.index[rows.buys_yogurt]) == set(buyers) & set(rows.index)
        spend = yogurt[yogurt.time.between(at - pd.Timedelta(days=28), at, "left")].groupby("household_id").sales_value
        np.testing.assert_allclose(rows.yogurt_sum_28d, spend.sum().reindex(rows.index, fill_value=0))
