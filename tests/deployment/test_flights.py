"""The flights example: real data, several joins, and history that becomes known late."""

import shutil
from pathlib import Path

import mlflow.pyfunc
import pandas as pd
import pytest

from examples.flights import data as flights
from featurestore.deployment.pyfunc import save_model

# In the test period.
AT = pd.Timestamp("2013-12-13T11:00Z")


@pytest.mark.slow
def test_batch_row_pyfunc_and_http_agree_on_held_out_flights(each_store, client, tmp_path):
    (tmp_path / "data").mkdir()
    flights.write_data(tmp_path / "data")
    each_store.register(shutil.copy(Path(flights.__file__).with_name("features.yaml"), tmp_path))
    data = each_store.fetch("late_arrivals")
    every = pd.read_parquet(tmp_path / "data" / "flights.parquet")
    # The week's flights, as if all were due at that time, reach many more keys.
    rows = every[every.departs_at.between(AT, AT + pd.Timedelta(days=7))].sample(600, random_state=0)
    rows = rows.assign(departs_at=AT).reset_index(drop=True)
    expected = each_store.transform(data.build, rows)[data.features]

    def assert_agrees(found):
        pd.testing.assert_frame_equal(pd.DataFrame(found).astype(float), expected.astype(float), rtol=1e-9)

    each_store.publish("late_arrivals", AT)
    body = f'{{"rows": {rows.to_json(orient="records", date_format="iso")}}}'
    with client(each_store.online("late_arrivals")) as api:
        assert_agrees(api.post("/features", content=body).json()["features"])

    pipeline = each_store.pipeline(data.build)
    planes = pd.read_csv(tmp_path / "data" / "planes.csv", index_col="tailnum").reindex(rows.tailnum)
    history = {name: expected[name] for name in pipeline.inputs if name in expected}
    given = rows.assign(**history | {"seats": planes.seats.to_numpy(), "planes.year": planes.year.to_numpy()})
    assert_agrees(pipeline.transform(given))
    assert_agrees([pipeline.transform_row(row) for row in given.to_dict("records")])
    save_model(data.stored, tmp_path / "model")
    assert_agrees(mlflow.pyfunc.load_model(str(tmp_path / "model")).predict(given))
