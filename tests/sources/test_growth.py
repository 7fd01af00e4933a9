"""Sources that grow, and sources of many small files."""

import gzip
import json
import random
import sqlite3

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from featurestore.definitions.reading import DatabaseQuery
from featurestore.errors import DataError
from featurestore.sources import copies, origins, snapshots
from tests.sources.conftest import Reader

FORMATS = ["csv", "csv.gz", "jsonl", "parquet"]


def write(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        return pq.write_table(pa.Table.from_pylist(rows), path)
    if path.suffix == ".jsonl":
        return path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    lines = [rows[0], *(["" if cell is None else str(cell) for cell in row.values()] for row in rows)]
    text = "".join(f"{','.join(cells)}\n" for cells in lines).encode()
    return path.write_bytes(gzip.compress(text, mtime=0) if path.suffix == ".gz" else text)


def some_rows(first, count):
    return [{"id": n, "amount": n + 0.5, "shop": f"s{n % 3}"} for n in range(first, first + count)]


def stored(result):
    return [(part.file, part.rows) for part in result.snapshot.files]


def meaning(reader, origin, **options):
    """All that must not depend on how the rows were divided: the snapshot, or the refusal."""
    try:
        result = reader(origin, **options)
    except DataError as error:
        return str(error)
    snapshot = result.snapshot
    values = {name: values for name, values in result.values.items() if name not in result.doubts}
    empty_rows = sum(part.empty_rows for part in snapshot.files)
    return snapshot.id, snapshot.contents, snapshot.reading, values, snapshot.origins(reader.files.path), empty_rows


@pytest.fixture
def one_by_one(read_afresh, monkeypatch):
    def run(origin, **options):
        with monkeypatch.context() as patch:
            patch.setattr(snapshots, "_FEWEST_IN_PACK", 10**9)
            return meaning(read_afresh, origin, **options)

    return run


@pytest.mark.parametrize("suffix", FORMATS)
def test_rows_at_the_end_of_a_rewritten_file_are_all_that_is_stored(read, read_afresh, tmp_path, suffix):
    path, known = tmp_path / f"rows.{suffix}", []
    for count in (5, 7, 8):
        write(path, some_rows(0, count))
        result = read(path)
        assert stored(result)[:-1] == known
        known = stored(result)
    assert [rows for _, rows in known] == [5, 2, 1]
    assert result.values["id"] == list(range(8))
    assert meaning(read, path) == meaning(read_afresh, path)


@pytest.mark.parametrize(
    ("before", "after", "shares"),
    [
        ([1, 2], [1, 2, 2.5], True),
        ([None], [None, "x"], True),
        ([["a"]], [["a"], ["b"]], True),
        ([0.0], [-0.0, 1.0], False),
        ([1, 2], [1, 3, 4], False),
        ([1, 2], [1], False),
        (["1"], [1, 2], False),
        ([1, None], [1, 0, 2], False),
    ],
)
def test_stored_rows_are_shared_only_if_they_give_the_same_values(read, before, after, shares):
    old, new = read(pa.table({"v": before})), read(pa.table({"v": after}))
    assert (stored(new)[0] == stored(old)[0]) == shares
    assert repr(new.values["v"]) == repr(pa.array(after).to_pylist())


def test_rows_at_the_end_of_a_querys_result_are_all_that_is_stored(read, read_afresh, tmp_path):
    query = DatabaseQuery(f"sqlite:///{tmp_path}/shop.db", "SELECT * FROM sales ORDER BY id")
    database = sqlite3.connect(tmp_path / "shop.db", isolation_level=None)
    database.execute("CREATE TABLE sales AS SELECT 1 AS id, 'a' AS shop")
    old = read(query)
    database.execute("INSERT INTO sales VALUES (2, 'b'), (3, NULL)")
    database.close()
    new = read(query)
    assert (stored(new)[0], stored(new)[1][1]) == (stored(old)[0], 2)
    assert new.values == {"id": [1, 2, 3], "shop": ["a", "b", None]}
    assert meaning(read, query) == meaning(read_afresh, query)


@pytest.mark.parametrize("suffix", FORMATS)
def test_small_files_are_one_stored_file_and_one_more_opens_no_other(read, one_by_one, tmp_path, monkeypatch, suffix):
    monkeypatch.setattr("featurestore.storage.files._SETTLED_NS", -(10**9))
    for day in range(20):
        write(tmp_path / f"data/day={day}/rows.{suffix}", some_rows(2 * day, 2))
    old = read(tmp_path / "data")
    assert (len(stored(old)), old.values["day"]) == (1, [n // 2 for n in range(40)])

    write(new_file := tmp_path / f"data/day=20/rows.{suffix}", some_rows(40, 1))
    opened, read_bytes = set(), origins.read_bytes
    with monkeypatch.context() as patch:
        patch.setattr(origins, "read_bytes", lambda path: opened.add(path) or read_bytes(path))
        patch.delattr(copies, "open_pack")
        new = read(tmp_path / "data")
    assert (opened, len(read.memo)) == ({new_file}, 2)
    assert (stored(new)[0], new.values["id"]) == (stored(old)[0], list(range(41)))
    assert meaning(read, tmp_path / "data") == one_by_one(tmp_path / "data")


ODD_CSV = [
    "id,amount,shop\n1,2.5,a\nTotal,2.5,\n",
    "id,amount,shop\n1,2.5,a\nSource: the till,,\n",
    "id,amount,shop\nnumber,euros,name\n1,2.5,a\n",
    "id,amount,shop\n1,2.5,a\nid,amount,shop\n2,2.5,a\n",
    "id,amount,shop\n1,2.5,a\n2,2.5\n",
    "id,amount,shop\n1,2.5\n",
    "id,amount,shop\n1,2.5,a,\n",
    'id,amount,shop\n1,2.5,"a\n',
    'id,amount,shop\n1,2.5,"a\nb"\n2,?,c',
    'id,amount,shop\n1,2.5,b"\n',
    "id,amount,shop\n\n1,2.5,a\n,,\n\n",
    "id,amount,shop\n1,2.5,a\r2,x,b\n",
    "id,amount,shop\r\n1,2.5,a\r\n",
    "id,amount,shop\n",
    "id,amount,shop",
    "",
    "amount,id,shop\n2.5,1,a\n",
    "id;amount;shop\n1;2,5;a\n",
    "Sales\n\nid,amount,shop\n1,2.5,a\n",
    "id,amount,shop,tip\n1,2.5,a,3\n",
    "id,amount,shop\n007,-07.5,3.5\n",
    "id,amount,shop\nNA,1.5,NA\n2,2.5,NO\n",
    "id,amount,shop\n1,2.5,caf\udce9\n",
]
ODD_JSON = [
    '{"id": 1, "amount": 2.5}\n',
    '{"id": 1, "amount": null, "shop": "a"}',
    '{"id": 1, "amount": 2, "shop": "a", "user": {"plan": "x"}}\n',
    '{"id": "x", "amount": 2.5, "shop": 7}\n\n',
    '{"id": 1, "amount": 2.5,\n',
    '[{"id": 1, "amount": 2.5, "shop": "a"}]',
]


@pytest.mark.parametrize("text", ODD_CSV + ODD_JSON)
def test_an_odd_file_among_many_is_read_or_refused_as_it_is_alone(read, one_by_one, tmp_path, text):
    suffix = "jsonl" if text in ODD_JSON else "csv"
    for number in range(9):
        write(tmp_path / f"data/{number}.{suffix}", some_rows(number, 2))
    (tmp_path / f"data/4.{suffix}").write_text(text, newline="", errors="surrogateescape")
    assert meaning(read, tmp_path / "data") == one_by_one(tmp_path / "data")


def test_a_quote_never_joins_two_files(read, tmp_path):
    for number in range(9):
        write(tmp_path / f"data/{number}.csv", [{"id": 1, "shop": {4: '"a', 5: 'b"'}.get(number, "c")}])
    with pytest.raises(DataError, match=r"4\.csv: line 2 has a quote that does not close"):
        read(tmp_path / "data")


def test_a_value_in_a_pack_is_placed_in_its_own_file_and_line(read, tmp_path):
    for number in range(9):
        write(tmp_path / f"data/{number}.csv", [{"id": 1, "v": 1}, {"id": 2, "v": "?" if number == 6 else 2}])
    assert "'?' (6.csv, line 3)" in read(tmp_path / "data").doubts["v"]
    with pytest.raises(DataError, match=r"holds '\?' \(6\.csv, line 3\), which is not a whole number"):
        read(tmp_path / "data", types={"v": "int"})


@pytest.mark.parametrize("seed", range(8))
def test_after_any_changes_a_snapshot_equals_one_from_nothing(read, tmp_path, resources, monkeypatch, seed):
    monkeypatch.setattr(snapshots, "_FEWEST_IN_PACK", 2)
    dice, suffix, files = random.Random(seed), FORMATS[seed % 4], {}
    words = ["apple", "pear", "fig tree", "x1", "NA", "3.5", "007", "12", "may 3, 2024".replace(",", ""), "yes", "SE"]

    def rows():
        return [
            {"id": dice.randrange(99), "amount": dice.choice([1, 2, 2, 2.5, None]), "shop": dice.choice(words)}
            for _ in range(dice.randint(1, 4))
        ]

    for step in range(10):
        change = dice.choice(["add", "add", "extend", "extend", "correct", "delete"]) if len(files) > 2 else "add"
        if change == "add":
            files |= {f"{dice.randrange(30)}.{suffix}": rows() for _ in range(dice.randint(1, 4))}
        elif change == "delete":
            del files[name := dice.choice(list(files))]
            (tmp_path / "data" / name).unlink()
        else:
            name = dice.choice(list(files))
            files[name] = files[name][change == "correct" :] + rows()
        for name, own in files.items():
            write(tmp_path / "data" / name, own)
        assert meaning(read, tmp_path / "data") == meaning(Reader(tmp_path / f"{step}", resources), tmp_path / "data")


@pytest.mark.parametrize("count", [1, 9])
@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize("choice", [{"columns": ["ID", "amount"]}, {"exclude": ["email", "region"]}])
def test_a_column_that_is_left_out_is_nowhere_in_the_store(read, tmp_path, suffix, count, choice):
    for number in range(count):
        write(tmp_path / f"data/region=north/{number}.{suffix}", [{"id": 1, "Email": "ada@x.org", "amount": 2.5}])
    result = read(tmp_path / "data", **choice)
    assert result.values == {"id": [1] * count, "amount": [2.5] * count}
    assert [pq.read_schema(path).names for path in read.files.home.rglob("*.parquet")] == [["id", "amount"]]
    assert "ada@" not in json.dumps(read.memo) + result.snapshot.model_dump_json()


def test_columns_are_left_out_of_plain_parquet_frames_and_objects(read, tmp_path):
    rows = pa.table({"id": [1], "email": ["ada@x.org"]})
    pq.write_table(rows, path := tmp_path / "rows.parquet")
    for origin in (path, rows):
        assert pq.read_schema(read.files.path(stored(read(origin, exclude=["email"]))[0][0])).names == ["id"]
    record = '{"id": 1, "user": {"plan": "a", "home": {"city": "Oslo"}}}'
    assert list(read(record, "a.jsonl", exclude=["user"]).types) == ["id"]
    assert list(read(record, "a.jsonl", exclude=["user.home"]).types) == ["id", "user.plan"]
    assert read(record, "a.jsonl", columns=["user.plan"]).values == {"user.plan": ["a"]}


@pytest.mark.parametrize("setting", ["columns", "exclude"])
def test_a_misspelt_column_is_refused(read, setting):
    with pytest.raises(DataError, match=f"`{setting}`: the data has no column 'emial'. Did you mean 'email'"):
        read("id,email,v\n1,a,2\n", **{setting: ["id", "emial"]})


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_long_rows_are_read_a_few_at_a_time(read, tmp_path, monkeypatch, suffix):
    write(path := tmp_path / f"rows.{suffix}", [{"id": n, "text": f"x{n}".ljust(20_000, "y")} for n in range(1500)])
    sizes, add_facts = [], copies.find_facts
    monkeypatch.setattr(copies, "find_facts", lambda *given: sizes.append(given[0].nbytes) or add_facts(*given))
    assert read(path, nulls=["?"]).values["id"] == list(range(1500))
    assert max(sizes) < 20e6


def test_a_large_file_does_not_share_a_sliver_of_its_rows(read, tmp_path):
    for rows in (10, 300_000):
        pq.write_table(pa.table({"id": range(rows)}), path := tmp_path / "rows.parquet")
        assert [count for _, count in stored(read(path))] == [rows]
