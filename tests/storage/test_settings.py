import shutil
from pathlib import Path

import pytest

from featurestore.audit.tracking.locations import of_builds
from featurestore.errors import StoreError
from featurestore.settings import Settings

CONFIG = Path(__file__).parents[2] / "config"
EXAMPLES = {
    "local.toml": {"memory_limit": 4 * 10**9, "threads": 4, "tracking": True},
    "postgresql.toml": {"registry": "postgresql://featurestore@db.example.com:5432/features?sslmode=require"},
    "s3.toml": {"storage": "s3://example-features/store"},
    "redis.toml": {"online": "redis://cache.example.com:6379/0"},
}


@pytest.mark.parametrize("example", sorted(path.name for path in CONFIG.glob("*.toml")))
def test_each_example_loads(example, tmp_path, monkeypatch):
    monkeypatch.delenv("FEATURESTORE_TRACKING")
    shutil.copy(CONFIG / example, "featurestore.toml")
    assert Settings.load() == Settings(tmp_path / ".featurestore", **EXAMPLES[example])


def test_the_mlflow_example_names_the_server(tmp_path, monkeypatch):
    for line in (CONFIG / "mlflow.env").read_text().splitlines():
        if not line.startswith("#"):
            monkeypatch.setenv(*line.split("="))
    assert of_builds(tmp_path).uri == "https://mlflow.example.com"


def test_an_argument_overrides_a_variable_which_overrides_the_file(monkeypatch):
    Path("featurestore.toml").write_text("threads = 1\nmemory_limit = '1GB'\nstorage = 's3://a/b/'")
    monkeypatch.setenv("FEATURESTORE_THREADS", "2")
    monkeypatch.setenv("FEATURESTORE_MEMORY_LIMIT", "2GB")
    settings = Settings.load(threads=3)
    assert (settings.storage, settings.memory_limit, settings.threads) == ("s3://a/b", 2 * 10**9, 3)


@pytest.mark.parametrize("storage", ["s3://key:sesame@bucket/x", "s3://bucket/x?key=sesame", "/sesame", "s3://"])
def test_storage_that_is_not_a_plain_bucket_is_refused_without_being_quoted(storage):
    with pytest.raises(StoreError, match="setting 'storage': write it as s3://bucket/prefix") as caught:
        Settings.load(storage=storage)
    assert "sesame" not in str(caught.value)


def test_the_repr_holds_no_password():
    assert "sesame" not in repr(Settings.load(registry="postgresql://u:sesame@db/x", online="redis://:sesame@cache"))
