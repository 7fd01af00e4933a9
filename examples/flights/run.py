"""Predict late arrivals from history as it was known, then edit a window and read the audit trail."""

from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import roc_auc_score

from examples.flights.data import write_data
from examples.workspace import edit, featurestore, open_workspace, show_mlflow
from featurestore import FeatureStore

folder = open_workspace(__file__)
write_data(folder / "data")
store = FeatureStore(folder / ".featurestore")


def train():
    featurestore(folder, "build", "late_arrivals")
    data = store.fetch("late_arrivals")
    model = HistGradientBoostingClassifier(max_iter=60, random_state=0).fit(*data.xy("train"))
    X, y = data.xy("test")
    print(f"Test ROC AUC, on November and December: {roc_auc_score(y, model.predict_proba(X)[:, 1]):.3f}")


featurestore(folder, "register", "features.yaml", "-m", "First try")
train()

edit(folder / "features.yaml", "count]\n    window: 24h", "count]\n    window: [3h, 24h]")
featurestore(folder, "register", "features.yaml", "-m", "Add the last few hours at the airport")
train()

featurestore(folder, "audit", "origin_delay")
show_mlflow(store.tracking_uri)
