import subprocess
import sys
from datetime import UTC, date, datetime

import pandas as pd
import pytest

from featurestore.errors import DataError

FORMATTED = (
    "price,weight,day,seen,tags\n"
    '"$1,200","1.234,5",25/03/2026,"Mar 25, 2026 10:00 AM",[\'a\']\n'
    '$7.50,"2,25",01/04/2026,"Apr 1, 2026 9:30 PM",[]\n'
)
PLAIN = "count,day\n1,2026-03-25\n"


@pytest.fixture
def pipeline_of(store, define):
    def make(rows, **reading):
        features = [f"rows.{name}" for name in rows.partition("\n")[0].split(",")]
        define(rows, features=features, sources={"rows": reading})
        return store.pipeline(store.build("t").build)

    return make


def test_formatted_text_means_what_it_did_in_training(pipeline_of, store):
    pipeline = pipeline_of(FORMATTED, timezone="Europe/Oslo", types={"tags": "list"}, nulls=["-999"])
    rows = [
        {"price": " $2,500.25", "weight": "1.234", "day": "02/03/2026", "seen": "Jul 1, 2026 2:00 PM", "tags": '["b"]'},
        {"price": "($3.00)", "weight": "0,5", "day": "2026-03-02", "seen": "NA", "tags": "[]"},
        {"price": " -999", "weight": "", "day": None, "seen": None, "tags": None},
    ]
    day, seen = date(2026, 3, 2), datetime(2026, 7, 1, 12, tzinfo=UTC)
    assert [list(pipeline.transform_row(row).values()) for row in rows] == [
        [2500.25, 1234, day, seen, ["b"]],
        [-3, 0.5, day, None, []],
        [None] * 5,
    ]
    for frame in (pd.DataFrame(rows), pd.DataFrame(rows * 50)):
        pd.testing.assert_frame_equal(pipeline.transform(frame), store.transform("t", frame))


@pytest.mark.parametrize(
    ("name", "text"), [("price", "€5"), ("price", "1,5"), ("weight", "2.5"), ("day", "03/25/2026")]
)
def test_text_in_another_format_than_trainings_is_refused(pipeline_of, store, name, text):
    pipeline = pipeline_of(FORMATTED)
    row = dict.fromkeys(pipeline.inputs) | {name: text}
    with pytest.raises(DataError, match=f"^field '{name}' must be"):
        pipeline.transform_row(row)
    with pytest.raises(DataError, match=f"^row 0: field '{name}' must be"):
        pipeline.transform(pd.DataFrame([row] * 150))
    with pytest.raises(DataError, match=name):
        store.transform("t", pd.DataFrame([row]))


@pytest.mark.parametrize(("name", "text"), [("count", "1,200"), ("day", "02/03/2026")])
def test_a_format_that_training_never_saw_is_not_guessed_from_other_rows(pipeline_of, name, text):
    pipeline, clear = pipeline_of(PLAIN), {"count": "1,200,000", "day": "25/03/2026"}
    assert pipeline.transform_row(clear) == {"count": 1_200_000, "day": date(2026, 3, 25)}
    with pytest.raises(DataError, match=f"^row 150: field '{name}' .* more than one way"):
        pipeline.transform(pd.DataFrame([clear] * 150 + [clear | {name: text}]))


def test_formatted_text_needs_no_database(pipeline_of, tmp_path):
    pipeline_of(PLAIN).save(tmp_path / "saved")
    script = """
import sys
from featurestore import Pipeline
print(Pipeline.load("saved").transform_row({"count": "1,200,000", "day": "25 March 2026"})["count"])
print([name for name in ("duckdb", "sqlalchemy", "mlflow") if name in sys.modules])
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "1200000\n[]\n"
