"""What `mlflow.pyfunc.load_model` calls."""

import json
from pathlib import Path
from typing import Any

import mlflow.pyfunc

from featurestore.deployment.bundle import unpack
from featurestore.deployment.pipeline import Pipeline
from featurestore.errors import DataError
from featurestore.expr.modules import with_folders

# Within the data folder of a model that holds a user's.
MODEL, WIRING, FUNCTIONS = "model", "wiring.json", "functions"


class Predictor:
    """Gives the features of raw rows or, with a user's model, its predictions in the label's original form.

    `data` is the data folder of a saved model. MLflow makes one when it loads the model:

        mlflow.pyfunc.load_model("models:/churn/1").predict(rows)
    """

    def __init__(self, data: Path) -> None:
        bundle = unpack(data)
        bundle.plan = with_folders(bundle.plan, lambda: [(data / FUNCTIONS).absolute()])
        self.pipeline = Pipeline(bundle)
        self._model = mlflow.pyfunc.load_model(str(data / MODEL)) if (data / MODEL).is_dir() else None
        self._wiring = json.loads((data / WIRING).read_bytes()) if self._model else {}

    def get_raw_model(self) -> Any:
        return self._model.get_raw_model() if self._model else self.pipeline

    def predict(self, rows: Any, params: dict[str, Any] | None = None) -> Any:
        features = self.pipeline.transform(rows)
        if not self._model:
            return features
        given, method = features[self._wiring["features"]], (params or {}).get("method", "predict")
        if "names" in self._wiring:  # the model's own spelling of them
            given = given.set_axis(self._wiring["names"], axis=1)
        if method == "predict_proba":
            return self.get_raw_model().predict_proba(given)
        if method != "predict":
            raise DataError(f"`method` is {method!r:.60}. Use predict or predict_proba.")
        predictions = self._model.predict(given)
        return self.pipeline.inverse_label(predictions) if self._wiring["predicts_label"] else predictions
