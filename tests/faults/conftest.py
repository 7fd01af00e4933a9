import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.deployment.conftest import redis_server  # noqa: F401
from tests.storage.servers import aws, bucket, postgres, postgres_server, s3_server, shared  # noqa: F401


@pytest.fixture(scope="session")
def launcher():
    with subprocess.Popen(
        [sys.executable, "-m", "tests.faults.launcher"],
        cwd=Path(__file__).parents[2],
        env={name: value for name, value in os.environ.items() if not name.startswith("FEATURESTORE_")},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        yield process


@pytest.fixture
def together(launcher, tmp_path):
    """Runs command lines at once, each in its own process. None may show a traceback."""

    def run(*lines, **fault):
        common = {"folder": str(tmp_path), "environment": dict(os.environ), **fault}
        print(json.dumps([{"args": line.split(), **common} for line in lines]), file=launcher.stdin, flush=True)
        outcomes = [SimpleNamespace(**outcome) for outcome in json.loads(launcher.stdout.readline())]
        for outcome in outcomes:
            assert "Traceback" not in outcome.err, f"{lines} with {fault}:\n{outcome.err}"
        return outcomes

    return run


@pytest.fixture(params=["local", "shared"])
def homes(request, tmp_path):
    """The folders of eight users: all the same one, or one each with PostgreSQL and a bucket between them."""
    if request.param == "local":
        return [tmp_path / ".featurestore"] * 8
    request.getfixturevalue("shared")
    return [tmp_path / f"machine-{number}" for number in range(8)]
