"""Sources on S3, and Delta and Iceberg tables."""

import json
import sys
from datetime import date, timedelta

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from botocore.stub import Stubber

from featurestore.errors import DataError, StoreError
from featurestore.sources import lakes
from featurestore.storage import s3
from featurestore.storage.locations import S3Path
from featurestore.storage.s3 import Bucket

FIRST = pa.table({"id": [1, 2, 3], "city": ["San José", "San José", "San José"], "day": [date(2024, 1, 1)] * 3})
SECOND = pa.table({"id": [4], "city": ["a/b%20"], "day": [date(2024, 1, 2)]})


class Delta:
    def __init__(self, location, folder, options=None, **settings):
        self.deltalake = pytest.importorskip("deltalake")
        self.location, self.options, self.settings = location, options, settings

    def append(self, rows):
        self.deltalake.write_deltalake(
            self.location, rows, mode="append", schema_mode="merge", storage_options=self.options, **self.settings
        )

    def delete(self, condition):
        self.deltalake.DeltaTable(self.location, storage_options=self.options).delete(condition)

    def version(self):
        return f"Delta version {self.deltalake.DeltaTable(self.location, storage_options=self.options).version()}"


class Iceberg:
    def __init__(self, location, folder, options=None, **settings):
        sql = pytest.importorskip("pyiceberg.catalog.sql")
        catalog = sql.SqlCatalog("test", uri=f"sqlite:///{folder}/catalog.db", **(options or {}))
        catalog.create_namespace("shop")
        self.table = catalog.create_table("shop.sales", FIRST.schema, str(location), **settings)

    def append(self, rows):
        with self.table.update_schema() as update:
            update.union_by_name(rows.schema)
        self.table.append(rows)

    def delete(self, condition):
        self.table.delete(condition)

    def version(self):
        return f"Iceberg snapshot {self.table.current_snapshot().snapshot_id}"


@pytest.fixture
def fetched(monkeypatch):
    """The data files that are read."""
    names, file = [], lakes._file

    def noting(*given):
        return file(*given[:-1], lambda: names.append(given[3]) or given[-1]())

    monkeypatch.setattr(lakes, "_file", noting)
    return names


def follow(table, path, read, read_afresh, fetched):
    table.append(FIRST)
    before = read(path).snapshot
    table.append(SECOND)
    fetched.clear()
    after = read(path)
    assert len(fetched) == 1
    assert after.values == pa.concat_tables([FIRST, SECOND]).to_pydict()
    assert after.snapshot.files[:1] == before.files
    assert (after.snapshot.id, after.snapshot.table_version) == (read_afresh(path).snapshot.id, table.version())

    table.append(SECOND.append_column("tip", [[0.5]]))
    wider = read(path)
    assert (wider.values["tip"], wider.doubts) == ([None] * 4 + [0.5], {})
    assert [part.file for part in wider.snapshot.files[:2]] == [part.file for part in after.snapshot.files]
    table.delete("id = 2")
    assert sorted(read(path).values["id"]) == [1, 3, 4, 4]


@pytest.mark.parametrize(
    ("kind", "settings"),
    [(Delta, {}), (Delta, {"partition_by": ["city"]}), (Iceberg, {}), (Iceberg, {"properties": {"format-version": 1}})],
)
def test_a_table_is_read_by_its_log_and_an_append_is_shared(read, read_afresh, tmp_path, fetched, kind, settings):
    follow(kind(tmp_path / "sales", tmp_path, **settings), tmp_path / "sales", read, read_afresh, fetched)


def test_a_deletion_vector_is_honoured(read, tmp_path):
    table = Delta(path := tmp_path / "sales", tmp_path, configuration={"delta.enableDeletionVectors": "true"})
    table.append(FIRST)
    assert read(path).values["id"] == [1, 2, 3]
    actions = map(json.loads, (path / "_delta_log" / f"{0:020}.json").read_text().splitlines())
    added = next(action["add"] for action in actions if "add" in action)
    # By Delta's protocol: a magic number, then one 32-bit Roaring bitmap that holds the position 1, in Z85.
    bitmap = bytes.fromhex("d1d33964 0100000000000000 00000000 3a300000 01000000 00000000 10000000 0100")
    digits = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ.-:+=^!/*?&<>()[]{}@%$#"
    words = [int.from_bytes((bitmap + b"\0\0")[start : start + 4]) for start in range(0, len(bitmap), 4)]
    inline = "".join(digits[word // 85**power % 85] for word in words for power in range(4, -1, -1))
    vector = {"storageType": "i", "pathOrInlineDv": inline, "sizeInBytes": len(bitmap), "cardinality": 1}
    commit = [{"remove": {"path": added["path"], "dataChange": True}}, {"add": added | {"deletionVector": vector}}]
    (path / "_delta_log" / f"{1:020}.json").write_text("\n".join(map(json.dumps, commit)))
    assert read(path).values["id"] == [1, 3]


def commit_deletes(table, kind, rows, **fields):
    """Commit a delete file as a merge-on-read engine would. The library reads these, and has no call to write one."""
    from pyiceberg.manifest import DataFile, DataFileContent, FileFormat, ManifestContent, ManifestWriterV2
    from pyiceberg.typedef import Record

    path = f"{table.location()}/data/deletes-{len(table.snapshots())}.parquet"
    pq.write_table(rows, path)
    described = {"file_format": FileFormat.PARQUET, "partition": Record(), "record_count": len(rows), **fields}
    file = DataFile.from_args(content=DataFileContent[kind], file_path=path, file_size_in_bytes=1, **described)
    file.spec_id = 0
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ManifestWriterV2, "content", lambda _: ManifestContent.DELETES)
        with table.transaction() as transaction, transaction.update_snapshot().fast_append() as append:
            append.append_data_file(file)


def test_icebergs_position_deletes_are_applied_and_its_equality_deletes_are_refused(read, read_afresh, tmp_path):
    lake = Iceberg(path := tmp_path / "sales", tmp_path)
    lake.append(FIRST)
    (first,) = (task.file.file_path for task in lake.table.scan().plan_files())
    lake.append(SECOND)
    assert read(path).values["id"] == [1, 2, 3, 4]
    for positions, left in (([1], [1, 3, 4]), ([0, 2], [4])):
        deletes = pa.table({"file_path": [first] * len(positions), "pos": positions})
        commit_deletes(lake.table, "POSITION_DELETES", deletes)
        assert read(path).values["id"] == read_afresh(path).values["id"] == left
    commit_deletes(lake.table, "EQUALITY_DELETES", pa.table({"id": [4]}), equality_ids=[1])
    with pytest.raises(DataError, match=r"equality deletes.*compact"):
        read(path)


def test_an_iceberg_table_is_read_at_a_named_or_hinted_version(read, tmp_path):
    table = Iceberg(path := tmp_path / "sales", tmp_path)
    assert read(path).values == {"id": [], "city": [], "day": []}
    table.append(FIRST)
    older = path / "metadata" / table.table.metadata_location.rpartition("/")[2]
    table.append(SECOND)
    assert read(older).values["id"] == [1, 2, 3]
    newest = max(path.glob("metadata/*.json"))
    newest.with_name(f"{newest.name[:6]}{'0' * 36}.metadata.json").write_bytes(older.read_bytes())
    with pytest.raises(DataError, match="only its catalog knows which is current"):
        read(path)
    (path / "metadata" / "version-hint.text").write_text(older.name)
    assert read(path).values["id"] == [1, 2, 3]


@pytest.mark.parametrize("kind", [Delta, Iceberg])
def test_a_table_that_lacks_a_data_file_is_refused(read, tmp_path, kind):
    kind(tmp_path / "sales", tmp_path).append(FIRST)
    next(tmp_path.glob("sales/**/*.parquet")).unlink()
    with pytest.raises(DataError, match=f"the {kind.__name__} table cannot be read"):
        read(tmp_path / "sales")


@pytest.mark.parametrize(
    ("log", "module"), [("_delta_log/0.json", "deltalake"), ("metadata/v1.metadata.json", "pyiceberg.expressions")]
)
def test_a_missing_library_is_named(read, tmp_path, monkeypatch, log, module):
    (path := tmp_path / "sales" / log).parent.mkdir(parents=True)
    path.write_text("{}")
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(StoreError, match=f"pip install {module.split('.')[0]}"):
        read(tmp_path / "sales")


# S3


@pytest.fixture
def downloaded(monkeypatch):
    keys, download = [], Bucket.download_as_listed
    monkeypatch.setattr(Bucket, "download_as_listed", lambda *given: keys.append(given[1]) or download(*given))
    return keys


def put(bucket, objects):
    for key, text in objects.items():
        bucket.put_object(Key=key, Body=text.encode())
    return lambda key: S3Path(bucket.name, key)


@pytest.mark.slow
def test_an_object_a_prefix_or_a_glob_reads_as_the_same_files_do_on_disk(read, read_afresh, bucket, tmp_path):
    files = {"sales/y=1/p10.csv": "n\n10\n", "sales/y=1/p2.csv": "n\n2\n", "sales/y=2/a.tsv": "n\n3\n"}
    files |= {"sales/_SUCCESS": "", "sales-old/p1.csv": "n\n0\n"}
    at = put(bucket, files | {"sales/": ""})
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    expected = {
        "sales": [2, 10, 3],
        "sales/": [2, 10, 3],
        "sales/y=1/p2.csv": [2],
        "sales/*/p*.csv": [2, 10],
        "sales/**/*.tsv": [3],
        "sales/y=[2]": [3],
    }
    for path, values in expected.items():
        result = read(at(path))
        assert (result.values["n"], result.snapshot.id) == (values, read_afresh(tmp_path / path).snapshot.id)
    with pytest.raises(DataError, match=f"there are no files at s3://{bucket.name}/sale"):
        read(at("sale"))


@pytest.mark.slow
def test_an_unchanged_object_is_not_downloaded_again(read, bucket, downloaded):
    at = put(bucket, {f"d/{n}.csv": f"k,n\na,{n}\n" for n in range(9)})
    before = read(at("d")).snapshot
    downloaded.clear()
    put(bucket, {"d/9.csv": "k,n\na,9\n"})
    after = read(at("d"))
    assert (downloaded, after.snapshot.files[:1], after.values["n"]) == (["d/9.csv"], before.files, list(range(10)))
    put(bucket, {"d/9.csv": "k,n\na,7\n"})
    assert read(at("d")).values["n"][-1] == 7


@pytest.mark.slow
def test_an_object_that_is_replaced_after_it_was_listed_is_refused(read, bucket, monkeypatch):
    at, download = put(bucket, {"a.csv": "n\n1\n"}), Bucket.download_as_listed
    monkeypatch.setattr(
        Bucket, "download_as_listed", lambda *given: put(bucket, {"a.csv": "n\n2\n"}) and download(*given)
    )
    with pytest.raises(DataError, match=r"a\.csv changed while it was being read"):
        read(at("a.csv"))


@pytest.mark.slow
@pytest.mark.parametrize("kind", [Delta, Iceberg])
def test_a_table_on_s3_is_read_by_its_log(read, read_afresh, tmp_path, fetched, bucket, s3_server, kind):
    options = {
        Delta: {"aws_allow_http": "true"},
        Iceberg: {
            "s3.endpoint": s3_server,
            "s3.region": "us-east-1",
            "s3.access-key-id": "dummy",
            "s3.secret-access-key": "dummy",
        },
    }
    table = kind(f"s3://{bucket.name}/lake/sales", tmp_path, options[kind])
    follow(table, S3Path(bucket.name, "lake/sales"), read, read_afresh, fetched)
    data = next(each.key for each in bucket.objects.all() if each.key.endswith(".parquet"))
    for path in ("", "lake", "lake/**/*.parquet", "lake/sales/**/*.parquet", data):
        with pytest.raises(DataError, match=f"is a table in {kind.__name__} format"):
            read(S3Path(bucket.name, path))


@pytest.mark.slow
def test_an_abandoned_upload_is_freed_and_a_running_one_is_not(bucket, monkeypatch):
    bucket.Object("team/columns/a").initiate_multipart_upload().Part(1).upload(Body=b"12345")
    bucket.Object("other/columns/a").initiate_multipart_upload()
    ours = Bucket(f"s3://{bucket.name}/team")
    with monkeypatch.context() as patch:
        patch.setattr(s3, "_ABANDONED_AFTER", timedelta(days=10**5))
        assert ours.abandoned_uploads("columns", abort=True) == {}
    monkeypatch.setattr(s3, "_ABANDONED_AFTER", timedelta(seconds=-1))
    assert ours.abandoned_uploads("columns", abort=False) == ours.abandoned_uploads("columns", abort=True)
    assert [each.key for each in bucket.multipart_uploads.all()] == ["other/columns/a"]


def test_a_busy_server_is_not_blamed_on_credentials(aws):
    aws("http://127.0.0.1:9")  # never reached: the stub answers
    ours = Bucket("s3://data/team")
    with Stubber(ours._client) as stub:
        stub.add_client_error("list_objects_v2", "SlowDown", http_status_code=503)
        with pytest.raises(StoreError, match="the server is busy, and answered SlowDown"):
            ours.size("a")


def test_a_directory_bucket_is_listed_by_whole_folders(aws):
    aws("http://127.0.0.1:9")
    ours = Bucket("s3://data--use1-az4--x-s3/team")
    objects = [{"Key": f"team/plans/{name}", "Size": size, "ETag": "e"} for name, size in (("b", 2), ("a", 1))]
    with Stubber(ours._client) as stub:
        asked = {"Bucket": "data--use1-az4--x-s3", "Prefix": "team/plans/"}
        stub.add_response("list_objects_v2", {"Contents": objects}, asked)
        assert ours.sizes("plans/a") == {"plans/a": 1}
