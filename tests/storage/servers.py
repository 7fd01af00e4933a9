"""A real PostgreSQL and an S3-compatible server, started on free loopback ports, and fixtures that use them."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from contextlib import contextmanager
from pathlib import Path

import pytest

PASSWORD = "open-sesame-7"
SECRET_KEY = "dummy-secret-key-7"


@contextmanager
def closed_port():
    """A port that is ours, and on which nothing listens."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]


def _free_port():
    with closed_port() as port:
        return port


@contextmanager
def _running(command, is_ready, **options):
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, **options) as server:
        try:
            deadline = time.monotonic() + 90
            while not is_ready():
                assert server.poll() is None and time.monotonic() < deadline, f"{command} did not start"
                time.sleep(0.1)
            yield
        finally:
            server.send_signal(signal.SIGINT)
            try:
                server.wait(20)
            finally:
                server.kill()


@pytest.fixture(scope="session")
def postgres_server():
    initdb = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    assert initdb, "These tests need PostgreSQL's server programs: apt-get install postgresql"
    programs, port = Path(initdb).resolve().parent, str(_free_port())
    with tempfile.TemporaryDirectory() as folder:
        options = {"cwd": folder}
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root
            shutil.chown(folder, options.setdefault("user", "nobody"))
        Path(folder, "password").write_text(PASSWORD)
        create = [initdb, "-D", "data", "-U", "tester", "--pwfile=password", "-A", "password", "-E", "UTF8", "-N"]
        subprocess.run([*create, "--no-locale"], check=True, capture_output=True, **options)
        start = [programs / "postgres", "-D", "data", "-h", "127.0.0.1", "-p", port, "-k", "", "-F", "-N", "300"]
        ask = [programs / "pg_isready", "-q", "-h", "127.0.0.1", "-p", port]
        with _running(start, lambda: subprocess.call(ask) == 0, **options):
            yield f"postgresql://tester:{PASSWORD}@127.0.0.1:{port}"


@pytest.fixture
def postgres(postgres_server):
    """The URL of an empty database."""
    import psycopg

    name = f"test_{uuid.uuid4().hex}"
    with psycopg.connect(f"{postgres_server}/postgres", autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name}")
        yield f"{postgres_server}/{name}"
        connection.execute(f"DROP DATABASE {name} WITH (FORCE)")


@pytest.fixture(scope="session")
def s3_server():
    port = _free_port()

    def is_ready():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with _running([sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)], is_ready):
        yield f"http://127.0.0.1:{port}"


@pytest.fixture
def aws(monkeypatch):
    """Dummy credentials, and none of the machine's. The result sets the endpoint."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in {
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "BOTO_CONFIG": os.devnull,
        "no_proxy": "127.0.0.1",
    }.items():
        monkeypatch.setenv(name, value)
    return lambda endpoint: monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)


@pytest.fixture
def bucket(s3_server, aws):
    """An empty bucket, as boto3's resource."""
    import boto3

    aws(s3_server)
    return boto3.Session().resource("s3").create_bucket(Bucket=f"test-{uuid.uuid4().hex}")


@pytest.fixture
def shared(postgres, bucket, monkeypatch):
    """Every store that is opened uses one PostgreSQL registry and one bucket."""
    monkeypatch.setenv("FEATURESTORE_REGISTRY", postgres)
    monkeypatch.setenv("FEATURESTORE_STORAGE", f"s3://{bucket.name}/team")
