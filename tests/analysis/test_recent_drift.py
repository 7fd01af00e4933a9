"""Sixty days of payments, and then some more, of which one day may be in cents."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from featurestore.errors import DataError

FEATURES = {
    "size": {"transform": "formula", "expr": "ln(rows.amount)"},
    "weekday": {"transform": "date_parts", "input": "rows.at", "parts": ["weekday"]},
}
TIMED = {"sources": {"rows": {"time": "at"}}}


def payments(days, cents=None):
    """Day 60 is 2024-03-01."""
    day = np.repeat(np.arange(days), 100)
    amount = np.random.default_rng(0).lognormal(3, 1, len(day))
    at = np.datetime64("2024-01-01T12:00", "us") + day * np.timedelta64(1, "D")
    return {"at": at, "amount": np.where(day == cents, amount * 100, amount)}


@pytest.mark.parametrize("timed", [TIMED, {}], ids=["timed", "untimed"])
def test_one_new_day_in_cents_drifts_and_an_ordinary_one_does_not(store, built, timed):
    old, good, bad = (built(rows, FEATURES, **timed) for rows in (payments(60), payments(61), payments(61, 60)))
    assert store.drift(old, good).ok
    found = store.drift(old, bad)
    assert (found.drifted, found.after["count"]) == (["size"], 100)
    assert [each["verdict"] for each in found.columns] == ["drifted", "calendar"]


@pytest.mark.parametrize("feature", ["size", "rows.amount"])
def test_one_day_in_cents_is_found_among_thirty_new_ones(store, built, cli, feature):
    all_rows = payments(60), payments(90), payments(90, 70)
    old, good, bad = (built(rows, FEATURES, features=[feature], **TIMED) for rows in all_rows)
    assert store.drift(old, good).ok
    assert [(each["verdict"], each["rows"]) for each in store.drift(old, bad).columns] == [("drifted", "2024-03-11")]
    assert "2024-03-11" in cli("drift", bad, "--since", "2024-03-01", code=1).stdout


def test_with_no_times_a_file_that_stands_out_is_named(store, tmp_path):
    (folder := tmp_path / "days").mkdir()
    rows, builds = pa.table(payments(90, 70)), []
    for days in (range(60), range(60, 90)):
        for day in days:
            pq.write_table(rows.slice(day * 100, 100), folder / f"{day}.parquet")
        sets = {"t": {"source": "rows", "features": ["rows.amount"]}}
        store.register({"sources": {"rows": {"path": "days"}}, "training_sets": sets})
        builds.append(store.build("t").build)
    assert [(each["verdict"], each["rows"]) for each in store.drift(*builds).columns] == [("drifted", "70.parquet")]


def test_old_rows_that_changed_are_found_beside_new_ones_that_did_not(store, built):
    rows = payments(61)
    rows["amount"][:6_000] *= 100
    found = store.drift(built(payments(60), FEATURES, **TIMED), built(rows, FEATURES, **TIMED))
    assert (found.drifted, found.columns[0]["rows"]) == (["size"], "all")


def test_since_chooses_the_rows_of_a_build_of_another_or_of_a_frame(store, built):
    old, bad = (built(rows, FEATURES, features=["size"], **TIMED) for rows in (payments(60), payments(62, 60)))
    for given in ((bad,), (old, bad), (old, pa.table(payments(62, 60)))):
        found = store.drift(*given, since="2024-03-01")
        assert (found.drifted, found.before["count"], found.after["count"]) == (["size"], 6_000, 200)
        assert store.drift(*given, since="2024-03-02T12:00").ok


def test_a_time_that_leaves_nothing_to_compare_is_refused(store, built):
    build = built(payments(3), FEATURES, **TIMED)
    for since, words in (("2023-01-01", "no rows to compare with"), ("2025-01-01", "no rows since")):
        with pytest.raises(DataError, match=words):
            store.drift(build, since=since)
    with pytest.raises(DataError, match="has no `time`"):
        store.drift(built(payments(3), FEATURES), since="2024-01-02")
