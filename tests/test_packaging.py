import json
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

TOP = Path(__file__).parents[1]
pytestmark = pytest.mark.slow


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def wheel(folder):
    run(
        sys.executable, "-m", "build", "--outdir", folder, TOP
    )  # through the source archive, as an index would serve it
    return next(folder.glob("*.whl"))


@pytest.mark.parametrize("package", [wheel, lambda _: f"git+{TOP.as_uri()}"], ids=["wheel", "git"])
def test_the_loop_runs_from_an_installed_package(package, tmp_path, monkeypatch):
    run(sys.executable, "-m", "venv", "--without-pip", env := tmp_path / "env")
    run(sys.executable, "-m", "pip", "--python", env / "bin/python", "install", "--no-deps", package(tmp_path))
    # The dependencies are borrowed. A folder named in a .pth file does not bring its own, so the checkout stays out.
    (site,) = env.glob("lib/*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    monkeypatch.setenv("PATH", str(env / "bin"), prepend=os.pathsep)
    monkeypatch.delenv("FEATURESTORE_TRACKING")

    assert run("python", "-c", "import featurestore; print(featurestore.__file__)").startswith(str(site))
    run("featurestore", "init", ".")
    run("featurestore", "register", "features.yaml")
    built = json.loads(run("featurestore", "fetch", "churn", "-o", "churn.csv", "--json"))
    assert built["rows"] == {"train": 796, "test": 199} and built["mlflow_run"]
    assert json.loads(run("featurestore", "audit", "age_z", "--json"))[0]["builds"] == [built["build"]]
    run("featurestore", "verify")
    run("featurestore", "report", "-o", "report.html")
