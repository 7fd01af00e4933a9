import json
from pathlib import Path

import pandas as pd
import pytest
from sklearn.metrics import mean_absolute_error

from featurestore import FeatureStore

NOTEBOOK = Path(__file__).parents[1] / "examples/ames/ames.ipynb"


def test_the_notebook_is_short_and_holds_no_outputs():
    cells = [cell for cell in json.loads(NOTEBOOK.read_text())["cells"] if cell["cell_type"] == "code"]
    assert sum(bool(line.strip()) for cell in cells for line in cell["source"]) < 25
    assert not any(cell["outputs"] for cell in cells)


@pytest.mark.slow
def test_the_notebook_keeps_one_idea_of_twenty_and_writes_a_good_submission(tmp_path):
    import nbclient
    import nbformat
    from lightgbm import LGBMRegressor

    from examples.ames.data import write

    write(tmp_path)
    nbclient.execute(notebook := nbformat.read(NOTEBOOK, 4), cwd=str(tmp_path))
    nbformat.write(notebook, tmp_path / "ames.ipynb")
    answers, submission = (pd.read_csv(tmp_path / name) for name in ("answers.csv", "submission.csv"))
    train, test = (pd.read_csv(tmp_path / name).select_dtypes("number") for name in ("train.csv", "test.csv"))
    by_hand = LGBMRegressor(n_jobs=1, verbose=-1).fit(train[test.columns], train.price).predict(test)
    assert submission.PID.equals(answers.PID)
    assert mean_absolute_error(answers.price, submission.price) < mean_absolute_error(answers.price, by_hand)
    store = FeatureStore(tmp_path / ".featurestore")
    (idea,) = [event.name for event in store.audit() if event.kind == "feature" and "_x_" in event.name]
    assert {each.set for each in store.list("builds")} == {"train_set", f"with_{idea}"}
    assert len(store.list("sets")) == 2
    linear = store.init("linear", data="train.csv", label="price").files[0]
    assert all(len(path.read_text().splitlines()) < 60 for path in (linear, tmp_path / "features.yaml"))
