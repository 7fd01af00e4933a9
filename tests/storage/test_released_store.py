"""A store that the first release wrote keeps its builds, but its names stop returning that release's faults."""

import json
import os
import shutil
import subprocess
import sys
import tarfile
from io import BytesIO
from pathlib import Path

import pandas as pd
import pytest

from featurestore import FeatureStore
from featurestore.errors import NotFoundError
from tests.storage.project import read_only

RELEASED = "a43836e"
DEFINITIONS = """
sources:
  rows: {path: rows.csv, nulls: [-999]}
features:
  ratio: {transform: formula, expr: rows.gross / rows.net}
  ratio_z: {transform: standardize, input: ratio}
training_sets:
  fitted: {source: rows, features: [ratio_z]}
  read: {source: rows, features: [rows.level]}
"""
MAKE = """
import json
from featurestore import FeatureStore
store = FeatureStore(".featurestore", tracking="off")
store.register("features.yaml")
made = {name: store.fetch(name) for name in ("fitted", "read")}
print(json.dumps({name: [data.build, data.to_arrow()[1].to_pylist()] for name, data in made.items()}))
"""


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """The project's folder, and each set's build and values, as the release's own code made them."""
    code, project = tmp_path_factory.mktemp("release"), tmp_path_factory.mktemp("project")
    command = ["git", "archive", RELEASED, "featurestore", "migrations"]
    if (archive := subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True)).returncode:
        pytest.skip("needs a clone with its history")
    with tarfile.open(fileobj=BytesIO(archive.stdout)) as tar:
        tar.extractall(code, filter="data")
    (project / "features.yaml").write_text(DEFINITIONS)
    (project / "rows.csv").write_text("net,gross,level\n10,11,-999.0\n0.7,0.77,2.5\n3,3.3,1\n19,20.9,4\n")
    environment = {"PATH": os.environ["PATH"], "PYTHONPATH": str(code), "FEATURESTORE_AUTHOR": "tester"}
    done = subprocess.run([sys.executable, "-c", MAKE], cwd=project, env=environment, capture_output=True, check=True)
    return project, json.loads(done.stdout)


@pytest.fixture
def upgraded(made, tmp_path):
    return FeatureStore(shutil.copytree(made[0], tmp_path / "copy") / ".featurestore")


@pytest.mark.parametrize(("name", "right"), [("fitted", [0, 0, 0, 0]), ("read", [None, 2.5, 1, 4])])
def test_a_name_gives_the_right_values_and_an_id_the_old_ones(made, upgraded, name, right):
    old, faulty = made[1][name]
    assert faulty != right
    assert {change.action for change in upgraded.register(upgraded.path.parent / "features.yaml").changes} <= {
        "unchanged",
        "updated",  # the copy has another path
    }
    assert upgraded.fetch(name).to_arrow()[1].to_pylist() == right
    assert upgraded.fetch(old).to_arrow()[1].to_pylist() == faulty
    assert upgraded.verify().ok


def test_a_name_does_not_stand_for_a_faulty_fit(made, upgraded):
    (old, faulty), row = made[1]["fitted"], pd.DataFrame({"net": [10.0], "gross": [11.0]})
    with pytest.raises(NotFoundError, match=f"earlier release.*featurestore build fitted.*{old}"):
        upgraded.transform("fitted", row)
    assert (
        upgraded.transform(old, row)["ratio_z"][0] == upgraded.pipeline(old).transform(row)["ratio_z"][0] == faulty[0]
    )
    upgraded.build("fitted")
    assert upgraded.transform("fitted", row)["ratio_z"][0] == 0


@pytest.mark.slow
def test_it_can_be_read_without_write_access_and_says_why_it_cannot_be_promoted(made, upgraded):
    old = made[1]["read"][0]
    assert old in read_only(upgraded.path, "list", "builds").stdout
    refused = read_only(upgraded.path, "promote", old, "--as", "prod")
    assert (refused.returncode, "cannot write to the store" in refused.stderr) == (1, True)


def test_an_old_build_can_be_promoted_and_outlives_retention(made, upgraded, caplog):
    old, faulty = made[1]["read"]
    upgraded.promote(old, "prod")
    assert "earlier release" in caplog.text
    assert upgraded.gc(keep_last=0).deleted_builds == [made[1]["fitted"][0]]
    assert upgraded.fetch("read@prod").to_arrow()[1].to_pylist() == faulty
