import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pyarrow as pa
import pytest

from featurestore.engine.history.cache import CachedTables, MissingError
from featurestore.engine.history.read import SortCache, read_history
from featurestore.expr import column
from tests.engine.history.reference import Case

CASE = Case(
    [{"k": "a", "t": 9}, {"k": "b", "t": 9}],
    [{"k": key, "t": time, "v": value} for key, time, value in [("a", 5, 1.0), ("b", 2, 2.0), ("a", 3, 4.0)]],
    keys={"k": "string"},
)


@pytest.fixture
def cache(tmp_path):
    return SortCache(tmp_path / "cache", "snapshot")


def files(cache):
    return {path: path.stat().st_ino for path in cache.folder.rglob("*") if path.is_file()}


def test_new_windows_aggregates_and_rows_do_not_read_the_snapshot_again(resources, cache):
    assert CASE.values(resources, "sum", cache=cache) == [5, 2]
    rows, events = replace(CASE, rows=[{"k": "a", "t": 4}]).frames()
    unreadable = replace(events, attached={})
    found = read_history({"max": CASE.node("max", 1)}, rows, unreadable, cache, resources)
    assert found.columns["max"].to_pylist() == [4]


def test_a_further_column_lines_up_with_the_files_that_are_kept(resources, cache):
    CASE.values(resources, "sum", cache=cache)
    before, (rows, events) = files(cache), CASE.frames()
    nodes = {"v": CASE.node("lookup"), "w": replace(CASE.node("lookup"), type="int", value=column("w", "int"))}
    found = read_history(nodes, rows, events.attach(pa.table({"w": [7, 8, 9]})), cache, resources)
    assert found.columns.to_pydict() == {"v": [1, 2], "w": [7, 8]}
    assert before.items() < files(cache).items()


def test_another_snapshot_or_order_is_not_confused_with_a_cached_one(resources, cache):
    assert CASE.values(resources, "last", cache=cache) == [1, 2]
    assert replace(CASE, clock=None).values(resources, "last", cache=cache) == [4, 2]
    shorter = replace(CASE, events=CASE.events[1:])
    assert shorter.values(resources, "last", cache=replace(cache, snapshot_id="other")) == [4, 2]


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.unlink(),
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(path.read_bytes()[:-40]),
        lambda path: path.write_bytes(bytes(path.stat().st_size)),
    ],
)
def test_a_damaged_file_is_replaced(resources, cache, damage):
    CASE.values(resources, "sum", cache=cache)
    contents = {path: path.read_bytes() for path in files(cache) if path.name.startswith("0.")}
    assert len(contents) == 4
    for path, content in contents.items():
        damage(path)
        assert CASE.values(resources, "sum", cache=cache) == [5, 2]
        assert path.read_bytes() == content


def test_a_change_to_any_byte_is_noticed(tmp_path):
    shelf = CachedTables(tmp_path)
    shelf.put("a", pa.table({"x": range(100)}))
    content = (tmp_path / "a").read_bytes()
    for at in range(len(content)):
        (tmp_path / "a").write_bytes(content[:at] + bytes([content[at] ^ 128]) + content[at + 1 :])
        with pytest.raises(MissingError):
            shelf.get("a")


def test_a_whole_file_under_another_name_is_not_trusted(tmp_path):
    CachedTables(tmp_path).put("a", pa.table({"x": [1]}))
    shutil.copy(tmp_path / "a", tmp_path / "b")
    with pytest.raises(MissingError):
        CachedTables(tmp_path).get("b")


def test_a_cache_that_cannot_be_written_is_done_without(resources, cache):
    cache.folder.write_text("a file is in the way")
    assert CASE.values(resources, "sum", cache=cache) == [5, 2]


def test_racing_builds_share_a_cache(resources, cache):
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda _: CASE.values(resources, "sum", cache=cache), range(4))) == [[5, 2]] * 4
    assert not list(cache.folder.rglob("*.tmp"))
