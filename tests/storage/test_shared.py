"""Two machines, which are two folders, with one registry and one bucket."""

import sys
import traceback

import pyarrow as pa
import pytest

from featurestore import FeatureStore
from featurestore.errors import StoreError
from featurestore.storage.files import Files, Staging
from tests.storage.project import LARGE, SMALL, contents, stored, table, write_project
from tests.storage.servers import PASSWORD, SECRET_KEY, closed_port

pytestmark = pytest.mark.slow


@pytest.fixture
def machines(shared, tmp_path):
    first, second = FeatureStore(tmp_path / "first"), FeatureStore(tmp_path / "second")
    first.register(write_project(tmp_path))
    return first, second


def test_a_second_machine_with_an_empty_folder_fetches_transforms_and_builds(machines):
    first, second = machines
    small = first.build("small").build
    assert table(second, small) == SMALL
    assert second.transform(small, pa.table({"x": [4], "city": ["b"]})).to_pydict() == {"doubled": [8], "common": [1]}
    large = second.build("large")
    assert large.columns_reused == 2
    assert table(first, large.build) == LARGE
    assert first.verify()["ok"]


def test_a_damaged_copy_is_fetched_again_and_a_damaged_original_is_refused(machines, bucket):
    first, second = machines
    build = first.build("small").build
    column = first.fetch(build).stored.manifest.groups[-1][0]
    (first.path / column.path).write_bytes(b"rot")
    assert table(first, build) == SMALL
    bucket.put_object(Key=f"team/{column.path}", Body=b"rot")
    with pytest.raises(StoreError, match=f"{column.path} is damaged"):
        table(second, build)
    assert column.path not in stored(second.path)
    assert first._backend.files.inspect(column) == "damaged"


def test_a_build_survives_gc_on_another_machine(machines, tmp_path, monkeypatch):
    first, second = machines
    small, flush = first.build("small").build, Staging.flush
    with monkeypatch.context() as patch:
        patch.setattr(Staging, "flush", lambda staging: (flush(staging), first.gc(delete=small)))
        large = second.build("large").build
    third = FeatureStore(tmp_path / "third")
    assert [row["build"] for row in third.list("builds")] == [large]
    assert table(third, large) == LARGE
    assert third.verify()["ok"]


def test_a_machine_that_forgot_the_registry_cannot_empty_the_bucket(machines, tmp_path, monkeypatch):
    first, second = machines
    build = first.build("large").build
    monkeypatch.delenv("FEATURESTORE_REGISTRY")
    stray = FeatureStore(tmp_path / "stray")
    stray.register("features.yaml")
    with pytest.raises(StoreError, match="work that this registry does not know"):
        stray.gc()
    assert table(second, build) == LARGE


def test_a_machine_that_forgot_the_storage_is_told_so(machines, tmp_path, monkeypatch):
    build = machines[0].build("small").build
    monkeypatch.delenv("FEATURESTORE_STORAGE")
    with pytest.raises(StoreError, match=r"is missing\. Check that the setting 'storage'"):
        FeatureStore(tmp_path / "stray").fetch(build)


def test_credentials_are_stored_and_shown_nowhere(machines, bucket):
    first, _ = machines
    build = first.build("large").build
    objects = [each.get()["Body"].read() for each in bucket.objects.all()]
    shown = [first, first._backend.settings, first.audit(), first.show(build), first.gc(), first.verify()]
    everything = repr([objects, contents(first.path), shown])
    assert build in everything
    assert PASSWORD not in everything and SECRET_KEY not in everything


def refusal(storage, tmp_path):
    """The whole traceback of a first register, which must read no source and leave no store."""
    with pytest.raises(StoreError) as caught:
        FeatureStore(storage=storage, progress=pytest.fail).register(write_project(tmp_path))
    assert not (tmp_path / ".featurestore").exists()
    text = "".join(traceback.format_exception(caught.value))
    assert SECRET_KEY not in text
    return text


def test_storage_that_cannot_be_used_is_refused_with_the_reason(bucket, aws, tmp_path, monkeypatch):
    assert "s3://absent/x: there is no such bucket" in refusal("s3://absent/x", tmp_path)
    with monkeypatch.context() as patch:
        patch.delenv("AWS_ACCESS_KEY_ID")
        assert "there are no credentials" in refusal(f"s3://{bucket.name}", tmp_path)
    with closed_port() as port:
        aws(f"http://dummy:{SECRET_KEY}@127.0.0.1:{port}")
        assert "the server cannot be reached" in refusal(f"s3://{bucket.name}", tmp_path)


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "boto3", None)
    monkeypatch.delitem(sys.modules, "featurestore.storage.s3", raising=False)
    with pytest.raises(StoreError, match=r"pip install .?boto3"):
        _ = Files(tmp_path, "s3://team").bucket
