import sqlite3
import struct
import traceback
import uuid
from contextlib import closing, nullcontext
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from featurestore.definitions.reading import DatabaseQuery
from featurestore.errors import DataError, DefinitionError
from featurestore.sources import queries
from featurestore.storage.locations import record_url
from tests.storage.servers import postgres, postgres_server  # noqa: F401

ORDERS = {"id": [1, 2], "zip": ["0150", None], "paid": [2.5, 3.0], "day": [date(2021, 2, 3), None]}


def parquet(folder, table):
    pq.write_table(pa.table(table), folder / "rows.parquet")
    return folder / "rows.parquet"


def workbook(folder, **sheets):
    book = openpyxl.Workbook()  # its first sheet stays empty
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(folder / "book.xlsx")
    return folder / "book.xlsx"


def database(folder, script):
    with closing(sqlite3.connect(folder / "shop.db")) as connection:
        connection.executescript(script)
    return f"sqlite:///{folder / 'shop.db'}"


CAST = [
    (pa.array([200], pa.uint8()), "int", 200),
    (pa.array([0.5], pa.float32()), "float", 0.5),
    (pa.array([float("inf")]), "float", None),
    (pa.array(["a"], pa.large_string()), "string", "a"),
    (pa.array(["a"], pa.string_view()), "string", "a"),
    (pa.array(["a"], pa.dictionary(pa.int8(), pa.string())), "string", "a"),
    (pa.array([" 1"]), "string", " 1"),
    (pa.nulls(1), "string", None),
    (pa.array([1_000_001_999], pa.timestamp("ns")), "timestamp", datetime(1970, 1, 1, 0, 0, 1, 1, UTC)),
    (pa.array([0], pa.timestamp("ms", "Asia/Tokyo")), "timestamp", datetime(1970, 1, 1, tzinfo=UTC)),
    (pa.array([["1", "2"]], pa.large_list(pa.string())), "list", ["1", "2"]),
    (pa.array([["a"]]), "list", ["a"]),
]
REWRITTEN = [
    (pa.array([Decimal("1234567.89")]), "float", 1234567.89),
    (pa.array([Decimal("1.25")], pa.decimal32(5, 2)), "float", 1.25),
    (pa.array([Decimal(2**60 + 1)]), "int", 2**60 + 1),
    (pa.array([Decimal(10**25)]), "string", str(10**25)),
    (pa.array([5], pa.uint64()), "int", 5),
    (pa.array([2**64 - 1], pa.uint64()), "string", str(2**64 - 1)),
    (pa.array([7]).dictionary_encode(), "int", 7),
    (pa.array([timedelta(minutes=1.5)]), "float", 90.0),
    (pa.array([time(4, 5)]), "string", "04:05:00.000000"),
    (pa.array([uuid.UUID(int=1).bytes], pa.uuid()), "string", str(uuid.UUID(int=1))),
]


@pytest.mark.parametrize(("array", "type", "value"), CAST + REWRITTEN, ids=lambda one: str(getattr(one, "type", "")))
def test_arrow_types_have_the_same_values_in_a_file_and_in_memory(read, tmp_path, array, type, value):
    table = pa.table({"a.b": array})
    for result in (read(parquet(tmp_path, table)), read(table)):
        assert (result.types, result.values) == ({"a.b": type}, {"a.b": [value]})


def test_parquet_that_needs_only_casts_is_copied_byte_for_byte(read, tmp_path):
    path = parquet(tmp_path, {f"c{n}": array for n, (array, _, _) in enumerate(CAST)})
    assert read.files.path(read(path).snapshot.files[0].file).read_bytes() == path.read_bytes()


def test_settings_apply_to_typed_columns(read, tmp_path):
    path = parquet(tmp_path, {"id": [7, -1], "at": [datetime(2021, 1, 1, 9), None], "day": ["2021-02-03", "?"]})
    assert read(path, types={"id": "string", "day": "date"}, nulls=["?", -1], timezone="Asia/Tokyo").values == {
        "id": ["7", None],
        "at": [datetime(2021, 1, 1, tzinfo=UTC), None],
        "day": [date(2021, 2, 3), None],
    }


def test_an_odd_column_is_in_doubt_and_the_rest_are_read(read, tmp_path):
    path = parquet(tmp_path, {"id": [1], "point": [{"x": 1}], "raw": [b"abc"]})
    result = read(path)
    assert (result.values["id"], list(result.doubts)) == ([1], ["point", "raw"])
    assert read(path, types={"raw": "string"}).values["raw"] == ["abc"]


def test_typed_rows_may_be_none(read, tmp_path):
    table = pa.table(ORDERS).slice(0, 0)
    for result in (read(parquet(tmp_path, table)), read(table)):
        assert (result.snapshot.rows, result.types["day"]) == (0, "date")


def test_half_a_parquet_file_is_refused(read, tmp_path):
    with pytest.raises(DataError, match=r"cut\.parquet: it is damaged"):
        read(parquet(tmp_path, ORDERS).read_bytes()[:100], "cut.parquet")


def test_frames_with_equal_values_are_one_snapshot(read):
    pieces = pa.concat_tables([pa.table(ORDERS).slice(row, 1) for row in (0, 1)])
    results = [read(frame) for frame in (pd.DataFrame(ORDERS), pl.DataFrame(ORDERS), pieces)]
    assert all(result.values == ORDERS for result in results)
    assert len({result.snapshot.id for result in results}) == 1


def test_frames_with_other_values_are_other_snapshots(read):
    columns = [["ab", "c"], ["a", "bc"], ["abc", None], [None, "abc"], ["abc", ""], [0, None], [None, 0], [0, 0]]
    columns += [[["a"], ["b"]], [["a", "b"], []], [True, False], [False, True]]
    assert len({read(pa.table({"v": values})).snapshot.id for values in columns}) == len(columns)


def test_a_named_index_is_a_column_and_mixed_objects_are_text(read):
    frame = pd.DataFrame({0: [1, "b", pd.NA]}, index=pd.Index([7, 8, 9], name="id"))
    assert read(frame).values == {"id": [7, 8, 9], "0": ["1", "b", None]}


def test_polars_categories_are_text(read):
    assert read(pl.DataFrame({"c": ["a", None]}, {"c": pl.Categorical})).values == {"c": ["a", None]}


def test_json_lines_have_the_keys_of_every_line(read):
    text = '{"id": 1, "zip": "0150", "paid": 2.5, "day": "2021-02-03"}\n\n{"paid": 3, "id": 2, "tags": ["x"]}\n'
    assert read(text, "rows.jsonl").values == {**ORDERS, "tags": [None, ["x"]]}
    with pytest.raises(DataError, match=r"rows\.jsonl: line 4 is not a JSON object"):
        read(text + '{"id": 3', "rows.jsonl")


def test_a_sheet_is_read_beneath_its_title(read, tmp_path):
    rows = [["Orders"], [], list(ORDERS), *zip(*ORDERS.values(), strict=True)]
    assert read(workbook(tmp_path, orders=rows)).values == ORDERS


def test_a_number_in_a_sheet_is_never_reread_by_another_columns_marks(read, tmp_path):
    rows = [["a", "b"], [1.234, "0,5"], ["n/a", "1,5"]]
    assert read(workbook(tmp_path, sheet1=rows)).values == {"a": [1.234, None], "b": [0.5, 1.5]}


def test_one_of_several_sheets_must_be_chosen(read, tmp_path):
    path = workbook(tmp_path, may=[["n"], [5]], june=[["n"], [6]])
    with pytest.raises(DataError, match=r"'may', 'june'.*`sheet`"):
        read(path)
    assert read(path, sheet="june").values == {"n": [6]}


def test_a_querys_types_come_from_all_its_batches(read, tmp_path, monkeypatch):
    monkeypatch.setattr(queries, "CELLS_IN_BATCH", 4)
    rows = "(2, null, 3, null), (1, '0150', 2.5, '2021-02-03')"
    monkeypatch.setenv("SHOP", database(tmp_path, f"create table t (id, zip, paid, day); insert into t values {rows}"))
    result = read(DatabaseQuery("${SHOP}", "select * from t where 'a:b%' like '%:%'"))
    assert result.values == {name: values[::-1] for name, values in ORDERS.items()}


@pytest.mark.parametrize(
    "url", ["sqlite:///${SECRET}.db", "nothing://me:${SECRET}@/db", "${SECRET}", "sqlite://me:${SECRET}@/"]
)
def test_no_error_shows_a_secret(read, tmp_path, monkeypatch, url):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SECRET", "open-sesame")
    with pytest.raises(DataError) as caught:
        read(DatabaseQuery(url, "select 1"))
    assert "open-sesame" not in "".join(traceback.format_exception(caught.value))


def test_a_faulty_query_is_refused_in_the_databases_words(read, tmp_path):
    with pytest.raises(DataError, match="no such table: absent"):
        read(DatabaseQuery(database(tmp_path, "create table t (a)"), "select * from absent"))
    with pytest.raises(DataError, match="UNSET_FOR_THIS_TEST, which is not set"):
        read(DatabaseQuery("${UNSET_FOR_THIS_TEST}", "select 1"))


@pytest.mark.parametrize(
    "statement", ["with a as (select 1) delete from t returning a", "drop table t", "pragma journal_mode = wal"]
)
def test_a_query_cannot_change_a_sqlite_database(read, tmp_path, statement):
    url = database(tmp_path, "create table t (a); insert into t values (1)")
    before = (tmp_path / "shop.db").read_bytes()
    with pytest.raises(DataError, match="readonly"):
        read(DatabaseQuery(url, statement))
    assert (tmp_path / "shop.db").read_bytes() == before


@pytest.mark.parametrize("statement", ["vacuum into '{}'", "attach '{}' as other"])
def test_a_query_cannot_create_another_sqlite_database(read, tmp_path, statement):
    with pytest.raises(DataError, match="the query failed"):
        read(DatabaseQuery(database(tmp_path, "create table t (a)"), statement.format(tmp_path / "other.db")))
    assert not (tmp_path / "other.db").exists()


@pytest.mark.parametrize(
    ("query", "is_secret"),
    [
        *((name + "=x", True) for name in ("password", "sslpassword", "credentials_base64", "api_key", "access_token")),
        ("odbc_connect=UID%3Dme%3BPWD%3Dx", True),
        ("password=a&password=${B}", True),
        *((name + "=/a/b", False) for name in ("sslkey", "passfile", "credentials_path", "private_key_file")),
        ("password=${PASSWORD}&keepalives=1", False),
    ],
)
def test_a_urls_secrets_are_refused_and_its_paths_are_not(tmp_path, query, is_secret):
    with pytest.raises(DefinitionError, match="would be stored") if is_secret else nullcontext():
        assert record_url(url := f"postgresql://me@host/db?{query}", tmp_path) == {"url": url}


def test_int96_times_are_read_as_their_writer_meant(read, tmp_path):
    table, path = pa.table({"t": [datetime(9999, 12, 31), datetime(2024, 1, 1, 12)]}), tmp_path / "spark.parquet"
    pq.write_table(table, path, use_deprecated_int96_timestamps=True, store_schema=False)
    expected = [datetime(9999, 12, 31, tzinfo=UTC), datetime(2024, 1, 1, 12, tzinfo=UTC)]
    assert read(path).values["t"] == read(path, timezone="Europe/Oslo").values["t"] == expected
    assert read.new_rows(read(path), path)["t"] == expected
    pq.write_table(table, path, use_deprecated_int96_timestamps=True)  # Arrow notes that they have no zone
    assert read(path, timezone="Europe/Oslo").values["t"][1] == datetime(2024, 1, 1, 11, tzinfo=UTC)


def test_a_page_that_fails_its_checksum_is_refused(read, tmp_path):
    path = tmp_path / "rows.parquet"
    pq.write_table(pa.table({"x": [1.5, 2.5]}), path, compression="none", write_page_checksum=True)
    trained = read(path)
    path.write_bytes(path.read_bytes().replace(struct.pack("<d", 1.5), struct.pack("<d", 1.75), 1))
    for attempt in (lambda: read(path), lambda: read.new_rows(trained, path)):
        with pytest.raises(DataError, match="damaged"):
            attempt()


def test_long_decimals_are_exact_or_in_doubt(read):
    ids = ["1234567890123456789", "1234567890123456788"]
    table = pa.table({"id": pa.array(map(Decimal, ids), pa.decimal128(38, 10))})
    assert "more digits" in read(table).doubts["id"]
    assert read(table, types={"id": "string"}).values["id"] == ids
    assert read(table, types={"id": "int"}).values["id"] == list(map(int, ids))


@pytest.mark.parametrize(
    ("array", "marker"),
    [
        (pa.array([date(9999, 12, 31), date(2024, 1, 1)]), "9999-12-31"),
        (pa.array([datetime(1900, 1, 1), datetime(2024, 1, 1)]), "1900-01-01"),
        (pa.array([-999.9, 0.5], pa.float32()), -999.9),
        (pa.array([2**63 - 1, 2**63 - 2]), 2**63 - 1),
        (pa.array([2**64 - 1, 5], pa.uint64()), 2**64 - 1),
    ],
)
def test_a_marker_is_found_among_typed_values(read, tmp_path, array, marker):
    for origin in (pa.table({"v": array}), parquet(tmp_path, {"v": array})):
        assert read(origin, nulls=[marker]).values["v"] == [None, read(pa.table({"v": array[1:]})).values["v"][0]]


def test_an_ordered_category_keeps_its_order(read, tmp_path):
    sizes = pd.DataFrame({"q": pd.Categorical(["mid", "low"], ["low", "mid", "high"], ordered=True)})
    sizes.to_parquet(tmp_path / "rows.parquet")
    for origin in (
        sizes,
        tmp_path / "rows.parquet",
        pl.DataFrame({"q": ["mid"]}, {"q": pl.Enum(["low", "mid", "high"])}),
    ):
        assert read(origin).orders == {"q": ["low", "mid", "high"]}
    assert read(sizes).snapshot.id != read(sizes.astype(str)).snapshot.id


def test_the_intervals_of_a_cut_are_ordered_text(read):
    frame = pd.DataFrame({"band": pd.cut([50, 5, -1], [0, 10, 100])})
    result = read(frame)
    assert (result.values["band"], result.orders) == (
        ["(10, 100]", "(0, 10]", None],
        {"band": ["(0, 10]", "(10, 100]"]},
    )
    assert read.new_rows(result, frame) == result.values


def test_a_named_range_index_is_a_column(read, tmp_path):
    frame = pd.DataFrame({"x": [5, 6]}, pd.RangeIndex(10, 14, 2, name="id"))
    frame.to_parquet(tmp_path / "rows.parquet")
    assert read(frame).values == read(tmp_path / "rows.parquet").values == {"id": [10, 12], "x": [5, 6]}


def test_a_list_of_numbers_is_in_doubt_unless_it_is_called_a_list(read, tmp_path):
    for origin in (
        pa.table({"e": [[1, 2]]}),
        parquet(tmp_path, {"e": [[1, 2]]}),
        pd.DataFrame({"e": [np.array([1, 2])]}),
    ):
        assert "`types: {e: list}`" in read(origin).doubts["e"]
        assert read(origin, types={"e": "list"}).values == {"e": [["1", "2"]]}


def test_merged_cells_hold_their_value_and_a_number_among_text_keeps_its_spelling(read, tmp_path):
    book = openpyxl.load_workbook(path := workbook(tmp_path, s=[["city", "size"], ["Oslo", 10.125], [None, "20A"]]))
    book["s"].merge_cells("A2:A3")
    book.save(path)
    assert read(path, types={"size": "string"}).values == {"city": ["Oslo", "Oslo"], "size": ["10.125", "20A"]}


def test_a_formula_with_no_saved_result_puts_its_column_in_doubt(read, tmp_path):
    result = read(workbook(tmp_path, s=[["a", "twice"], [1, 2], [2, "=A3*2"]]))
    assert list(result.doubts) == ["twice"] and "cell B3" in result.doubts["twice"]


def test_a_sheet_takes_the_settings_of_a_layout(read, tmp_path):
    path = workbook(tmp_path, s=[["Item", "Weight"], ["nut", 1], ["bolt", 2], ["Source: our own count"]])
    with pytest.raises(DataError, match="`skip_footer: 1`"):
        read(path)
    assert read(path, header_row=0, skip_rows=[1], skip_footer=1).values["column_2"] == [1, 2]


def test_a_cell_far_from_the_table_is_refused(read, tmp_path):
    book = openpyxl.load_workbook(path := workbook(tmp_path, s=[["a"], [1]]))
    book["s"]["Z1048576"] = "x"
    book.save(path)
    with pytest.raises(DataError, match="row 1,048,576 and column 26"):
        read(path)


@pytest.mark.slow
def test_postgresql_is_read_exactly_and_never_changed(read, postgres, monkeypatch):  # noqa: F811
    import psycopg

    monkeypatch.setenv("SHOP", postgres)
    with psycopg.connect(postgres, autocommit=True) as shop:
        shop.execute("create sequence s; create table t (d date, a timestamp, z timestamptz, c timetz)")
        shop.execute("insert into t values ('infinity', '-infinity', 'infinity', '10:00+02')")
        shop.execute("insert into t values ('2024-01-02', '2024-01-02', '2024-01-02 03:00+03', '10:00-02')")
        assert read(DatabaseQuery("${SHOP}", "select * from t")).values == {
            "d": [date.max, date(2024, 1, 2)],
            "a": [datetime.min.replace(tzinfo=UTC), datetime(2024, 1, 2, tzinfo=UTC)],
            "z": [datetime.max.replace(tzinfo=UTC), datetime(2024, 1, 2, tzinfo=UTC)],
            "c": ["10:00:00.000000+02:00", "10:00:00.000000-02:00"],
        }
        for statement in ("select nextval('s')", "select 1; commit; delete from t; commit", "drop table t"):
            with pytest.raises(DataError, match="the query failed"):
                read(DatabaseQuery("${SHOP}", statement))
        assert shop.execute("select count(*), nextval('s') from t").fetchall() == [(2, 1)]
