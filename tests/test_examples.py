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
