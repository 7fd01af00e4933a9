import json
import shutil
from pathlib import Path

import mlflow
import pandas as pd
import pytest
from sklearn.ensemble import HistGradientBoostingClassifier

from examples.flights import data as flights

MODEL = "models:/lateness/1"


@pytest.mark.slow
def test_an_auditor_needs_only_the_models_uri(store, cli, tmp_path):
    def ask(*arguments, code=0):
        return json.loads(cli(*arguments, "--json", code=code).stdout)

    (tmp_path / "data").mkdir()
    flights.write_data(tmp_path / "data")
    definitions = Path(shutil.copy(Path(flights.__file__).with_name("features.yaml"), tmp_path))
    store.register(definitions, message="First try")
    mlflow.set_tracking_uri(store.tracking_uri)
    with mlflow.start_run():
        data = store.fetch("late_arrivals")
        model = HistGradientBoostingClassifier(max_iter=5).fit(*data.xy("train"))
        store.log_model(model, data.build, registered_model_name="lateness")
    trained_on = data.to_arrow()

    definitions.write_text(definitions.read_text().replace("window: 30d", "window: 10d"))
    planes = pd.read_csv(tmp_path / "data/planes.csv")
    planes.assign(seats=planes.seats + 1).to_csv(tmp_path / "data/planes.csv", index=False)
    assert ask("register", definitions, "--dry-run")["models"] == [MODEL]
    store.register(definitions, message="A shorter memory")
    today = store.build("late_arrivals").build

    # Which version of which feature, fitted on which rows of which file?
    shown = ask("show", MODEL)
    used = {feature["name"]: feature for feature in shown["features"]}
    assert (used["route_late"]["version"], shown["rows"]["train"]) == (1, 281_297)
    assert "planes.csv" in [source["snapshot"]["files"][0]["origin"] for source in shown["sources"]]
    assert {event["message"] for event in ask("audit", MODEL) if event["kind"] == "feature"} == {"First try"}
    assert "planes.seats" in cli("lineage", MODEL).stdout
    assert planes.set_index("tailnum").seats["N14228"] == ask("explain", MODEL, "seats", "--row", 0)["values"]["seats"]

    # What has changed since?
    assert set(ask("diff", MODEL, today)["causes"]) == {"definition", "data"}

    # Can it be rebuilt, with the files gone?
    shutil.rmtree(tmp_path / "data")
    assert ask("verify", MODEL)["ok"]
    assert store.fetch(MODEL).to_arrow().equals(trained_on)
