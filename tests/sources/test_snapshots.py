import hashlib
import json
import os
import subprocess
import sys
from datetime import date

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from featurestore.errors import DataError
from featurestore.sources import copies, origins, snapshots, stored


@pytest.fixture
def opened(monkeypatch):
    """The names of the files that are opened for their rows."""
    names, open_file = [], copies.open_file
    monkeypatch.setattr(copies, "open_file", lambda file, *rest: names.append(file.name) or open_file(file, *rest))
    return names


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "data").mkdir()
    return tmp_path / "data"


def save(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str):
            (folder / name).write_text(content)
        else:
            pq.write_table(pa.table(content), folder / name)


def test_an_unchanged_file_is_not_read_again(read, opened):
    first = read("z,a\n1,x\n")
    read.memo = json.loads(json.dumps(read.memo, sort_keys=True))
    assert read(read.folder / "rows.csv").snapshot == first.snapshot
    assert opened == ["rows.csv"]


def test_an_unchanged_file_needs_no_reader_imported(read):
    read("a\n1\n")
    script = f"""
import sys
from pathlib import Path
from featurestore.storage.files import Files
from featurestore.sources.snapshots import ReadOptions, take_snapshot
with Files(Path({str(read.files.home)!r})).staging() as staging:
    take_snapshot(Path({str(read.folder / "rows.csv")!r}), ReadOptions(), staging, {read.memo!r}, None)
print(sorted({{"pyarrow", "numpy", "duckdb", "pandas"}} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"


def test_an_edit_that_keeps_size_and_time_is_seen(read):
    read("a\n1\n")
    before = (path := read.folder / "rows.csv").stat()
    path.write_text("a\n2\n")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert read(path).values == {"a": [2]}


def test_a_lost_copy_is_made_again(read):
    read.files.path(read("a\n1\n").snapshot.files[0].file).unlink()
    assert read("a\n1\n").values == {"a": [1]}


def test_the_id_follows_content_and_reading_but_not_location(read, read_afresh):
    text = "a,b\n01,x\n"
    assert read(text, "here.csv").snapshot.id == read_afresh(text, "there.csv").snapshot.id
    others = [read(text), read(text, types={"a": "int"}), read(text, nulls=["x"]), read("a,b\n02,x\n")]
    assert len({other.snapshot.id for other in others}) == 4


def test_files_are_in_natural_order_without_tools_own(read, folder):
    save(folder, {"p10.csv": "n\n10\n", "p2.csv": "N \n2\n", "_SUCCESS": "", ".p2.crc": "?", "_tmp/p3.csv": "n\n3\n"})
    assert read(folder).values == {"N": [2, 10]}
    assert read(folder / "p1*.csv").values == {"n": [10]}


def test_partitions_become_columns(read, folder):
    names = ["year=2021/city=San%20Jos%C3%A9/a.parquet", "year=2022/city=__HIVE_DEFAULT_PARTITION__/a.parquet"]
    save(folder, {name: {"n": [1]} for name in names})
    expected = {"n": [1, 1], "year": [2021, 2022], "city": ["San José", None]}
    assert read(folder).values == read(folder / "**/*.parquet").values == expected


@pytest.mark.parametrize(
    ("first", "second", "values", "is_read_again"),
    [
        ("k,v\na,1\n", "v,k\n2,b\n", [1, 2], False),
        ("k,v\na,1\n", "k,v\nb,2.5\n", [1.0, 2.5], False),
        ("k,v\na,\n", "k,v\nb,2021-02-03\n", [None, date(2021, 2, 3)], False),
        ("k,v\na,1\n", "k,v\nNA,NA\n", [1, None], False),
        ("k,v\na,1\n", "k,v\n", [1], False),
        ("k,v\na,1.50\n", "k,v\nb,x\n", ["1.50", "x"], True),
        ("k,v\na,01/02/2021\n", "k,v\nb,13/02/2021\n", [date(2021, 2, 1), date(2021, 2, 13)], True),
        ({"v": [1]}, {"v": [2.5]}, [1.0, 2.5], False),
        ({"v": [None]}, {"v": ["x"]}, [None, "x"], False),
        ({"v": [1]}, {"v": ["x"]}, ["1", "x"], True),
    ],
)
def test_an_append_equals_a_snapshot_from_nothing(
    read, read_afresh, folder, opened, first, second, values, is_read_again
):
    save(folder, {"part-1": first})
    read(folder)
    opened.clear()
    save(folder, {"part-2": second})
    appended = read(folder)
    assert ("part-1" in opened) == is_read_again
    assert appended.values["v"] == values
    fresh = read_afresh(folder)
    assert (appended.snapshot.id, appended.types, appended.values) == (fresh.snapshot.id, fresh.types, fresh.values)


def test_a_column_that_only_some_files_have_is_in_doubt_unless_it_is_optional(read, folder):
    save(folder, {"a.csv": "x,y\n1,2\n"})
    before = read(folder).snapshot
    save(folder, {"b.csv": "X,z\n3,4\n"})
    after = read(folder)
    assert after.snapshot.files[0] == before.files[0]
    assert list(after.doubts) == ["y", "z"]
    assert "'z' is in b.csv, but not in a.csv. Set `optional: [z]`" in after.doubts["z"]
    settled = read(folder, optional=["y", "z"], types={"z": "float"})
    assert (settled.doubts, settled.values) == ({}, {"x": [1, 3], "y": [2, None], "z": [None, 4.0]})
    assert read.new_rows(settled, folder) == settled.values


def test_a_path_with_nothing_at_it_is_refused(read, folder):
    with pytest.raises(DataError, match="there are no files"):
        read(folder)
    save(folder, {"sales.csv": "a\n1\n"})
    with pytest.raises(DataError, match=r"no file or folder.*Did you mean 'sales\.csv'"):
        read(folder / "sale.csv")


@pytest.mark.parametrize("edit", ["a,b\n3,4\n", "a,b\n1,2\n3", None])
def test_a_file_that_changes_while_it_is_read_is_refused_and_forgotten(read, monkeypatch, edit):
    open_file = copies.open_file

    def edit_then_open(file, *rest):
        file.path.write_text(edit) if edit else file.path.unlink()
        return open_file(file, *rest)

    monkeypatch.setattr(copies, "open_file", edit_then_open)
    with pytest.raises(DataError, match=r"rows\.csv changed while it was being read"):
        read("a,b\n1,2\n")
    assert read.memo == {}


def test_a_writer_in_another_process_never_gives_a_mixed_snapshot(read, folder):
    save(folder, {"rows.csv": "a,b\n" + "0,0\n" * 20_000})
    script = """
import os, sys, time
print(flush=True)
for turn in range(10**6):
    with open(sys.argv[1] + ".new", "wb") as new:
        new.write(b"a,b\\n" + b"%d,%d\\n" % (turn, turn) * (20_000 + turn))
    os.replace(new.name, sys.argv[1])
    time.sleep(0.02)
"""
    with subprocess.Popen([sys.executable, "-c", script, folder / "rows.csv"], stdout=subprocess.PIPE) as writer:
        try:
            writer.stdout.readline()
            for _ in range(10):
                try:
                    values = read(folder / "rows.csv").values["a"]
                    assert values == [values[0]] * (20_000 + values[0])
                except DataError as error:
                    assert "changed while it was being read" in str(error)
        finally:
            writer.kill()


def test_a_file_that_is_hashed_while_it_is_read_is_not_read_again_when_touched(read, read_afresh, opened, monkeypatch):
    expected = read_afresh("a\n1\n").snapshot
    monkeypatch.setattr("featurestore.storage.files._SETTLED_NS", -(10**9))
    monkeypatch.setattr(snapshots, "_BYTES_WORTH_OVERLAP", 0)
    opened.clear()
    assert read("a\n1\n").snapshot == expected
    assert read("a\n1\n").snapshot.id == expected.id
    assert opened == ["rows.csv"]
    assert read("a\n2\n", "other.csv").values == {"a": [2]}


@pytest.mark.parametrize(("before", "after"), [("a\n1\n", "a\n2\n"), ({"a": [1]}, {"a": [2]})])
def test_a_change_that_leaves_a_young_files_stamp_is_refused(read, folder, monkeypatch, before, after):
    save(folder, {"rows": before})
    open_file = copies.open_file
    monkeypatch.setattr("featurestore.sources.origins.stamp", lambda _: "same")
    monkeypatch.setattr(copies, "open_file", lambda *given: save(folder, {"rows": after}) or open_file(*given))
    with pytest.raises(DataError, match="rows changed while it was being read"):
        read(folder)


@pytest.mark.parametrize("content", ["a\n" + "1\n" * 10**5, {"a": range(1000)}], ids=["csv", "parquet"])
def test_a_copy_is_named_by_its_bytes(read, folder, monkeypatch, content):
    for name, value in {"CHUNK_BYTES": 500, "SYNC_BYTES": 2000}.items():
        monkeypatch.setattr(origins, name, value)
        monkeypatch.setattr(stored, name, value)
    save(folder, {"rows": content})
    (copy,) = read(folder).snapshot.files
    assert copy.file.sha256 == hashlib.sha256(read.files.path(copy.file).read_bytes()).hexdigest()
    assert copy.origin_sha256 == hashlib.sha256((folder / "rows").read_bytes()).hexdigest()


@pytest.mark.parametrize(
    ("log", "kind"), [("_delta_log/0.json", "Delta"), ("metadata/v1.metadata.json", "Iceberg"), (".hoodie/a", "Hudi")]
)
@pytest.mark.parametrize("path", [".", "sales/y=1", "sales/y=1/a.parquet", "**/*.parquet"])
def test_no_path_reads_a_lake_table_as_plain_files(read, folder, log, kind, path):
    save(folder, {f"sales/{log}": "{}", "sales/y=1/a.parquet": {"v": [1]}})
    with pytest.raises(DataError, match=kind):
        read(folder / path)


def test_a_pipe_in_a_folder_is_skipped(read, folder):
    save(folder, {"a.csv": "n\n1\n"})
    os.mkfifo(folder / "b.csv")
    assert read(folder).values == {"n": [1]}
    with pytest.raises(DataError, match="is a pipe"):
        read(folder / "b.csv")


@pytest.mark.parametrize("content", ["n\n1\n", {"n": [1]}])
def test_a_file_name_need_not_be_utf_8(read, folder, content):
    save(folder, {"rows": content})
    (folder / "rows").rename(folder / os.fsdecode(b"caf\xe9"))
    result = read(folder)
    assert result.values == read.new_rows(result, folder) == {"n": [1]}
    assert result.snapshot.files[0].origin == "caf\\xe9"


def test_long_integers_in_one_file_and_floats_in_another_are_in_doubt(read, folder):
    save(folder, {"a.parquet": {"id": [2**60 + 1]}, "b.parquet": {"id": [7.0]}})
    assert "more digits" in read(folder).doubts["id"]


def test_files_need_not_have_the_same_nested_fields(read, folder):
    save(folder, {"a.jsonl": '{"u": {"x": 1}}', "b.jsonl": '{"u": {"y": "p"}}'})
    save(folder, {"c.jsonl": '{"u": null}'})
    assert read(folder).values == {"u.x": [1, None, None], "u.y": [None, "p", None]}


def test_an_error_in_a_stream_of_rows_is_shown_as_it_is(read):
    def batches():
        yield pa.record_batch({"a": [1]})
        raise DataError("the grid has too many rows.")

    with pytest.raises(DataError, match=r"^the grid has too many rows"):
        read(pa.RecordBatchReader.from_batches(pa.schema({"a": pa.int64()}), batches()))


def test_what_an_earlier_revision_read_is_read_again(read, opened, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(snapshots, "REVISION", 1)
        old = read("a\n1\n").snapshot
    assert read("a\n1\n").snapshot.id != old.id
    assert opened == ["rows.csv"] * 2


def test_a_frame_from_an_earlier_revision_is_in_doubt_where_it_shows_a_fault(read):
    columns = {"good": [0.5], "id": [2.0**60], "end": [date(9999, 12, 31)], "vector": [["0.1"]], "tags": [["a"]]}
    today = read(pa.table(columns)).snapshot
    rules = today.reading["columns"] | {"end": {"type": "date", "nulls": ["9999-12-31"]}}
    old = today.model_copy(update={"reading": {"columns": rules, "doubts": {}, "strays": []}})
    with read.files.staging() as staging:
        assert snapshots.kept_snapshot(today, staging) is today
        assert list(snapshots.kept_snapshot(old, staging).reading["doubts"]) == ["id", "end", "vector"]
