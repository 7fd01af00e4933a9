"""Register, fetch, train, edit a definition, and read the audit trail."""

import shutil

from sklearn.linear_model import Ridge

from examples.workspace import edit, featurestore, open_workspace, package_file, show_mlflow
from featurestore import FeatureStore

folder = open_workspace(__file__)
shutil.copy(package_file("plotnine", "data/diamonds.csv"), folder / "data")
store = FeatureStore(folder / ".featurestore")


def train():
    data = store.fetch("prices")
    model = Ridge().fit(*data.xy("train"))
    print(f"\n{data}\nTest R²: {model.score(*data.xy('test')):.4f}")


featurestore(folder, "register", "features.yaml", "-m", "First try")
train()

by_grade = "input: diamonds.clarity\n    order: [I1, SI2, SI1, VS2, VS1, VVS2, VVS1, IF]"
edit(folder / "features.yaml", "input: diamonds.clarity", by_grade)
featurestore(folder, "register", "features.yaml", "-m", "Order clarity by grade, not by alphabet")
train()

featurestore(folder, "audit", "clarity_code")
show_mlflow(store.tracking_uri)
