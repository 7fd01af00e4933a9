"""A value gives the same result, or is refused, wherever it is read."""

import csv
import json
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from fastapi.testclient import TestClient
from hypothesis import given, settings
from hypothesis import strategies as st

from featurestore import Source, TrainingSet
from featurestore.deployment.online.server import create_app
from featurestore.errors import DataError, UnsuitableError
from featurestore.expr.arrow import python_values
from featurestore.expr.values import as_type
from featurestore.sources.columns import CellError, column_of, read_column
from featurestore.sources.fields import Field
from featurestore.sources.values import Rule, UnreadableError, read_value

REFUSED = "refused"
TEXTS = [
    *("7", " 7 ", "+7", "-0", "007", "7.0", "7.", ".5", "1e3", "1E-2", "1e999", "0x1F", "1_000", "\u0667", "9" * 19),
    *("9007199254740993", "1,200", "1.200", "1,5", "1.234,5", "$5", "€5", "(2.50)", "7%", "0.1", "3.5e38", "-999.0"),
    *("NA", "nan", "NAN", "inf", "infinity", "None", "?", " ? ", "", " ", "true", "Y", "1", "no", "a", "é", "[1, 'a']"),
    *("2024-03-25", "20240325", "2024-3-5", "2024-03-25+02:00", "2024-03-25T10", "2024-03-25 10Z", "2024-W13-1"),
    *("2024-03-25T00:00+02:00", "2024-03-25T10:00:00.1234567Z", "2024-03-25 24:00", "2024-03-25 10:00+0275"),
    *("25/03/2024", "03/25/2024", "01/02/2024", "Mar 25, 2024 1:05 pm", "2024-02-30", "0000-01-01", "1704153600"),
    *("2024-03-10 02:30:15", "2024-11-03 01:30", "2040-07-01 12:00", "9999-12-31 23:59:59", "1880-01-01"),
]
NUMBERS = [0, 1, 7, -999, 20240325, 2**53 + 1, 2**63, 7.0, 0.1, -0.0, -999.0, 2.0**60, 1e300, 1704153600.5, True]
OTHERS = [
    *(
        float("inf"),
        Decimal("7.50"),
        Decimal(2**60),
        date(2024, 3, 25),
        datetime(2024, 3, 25),
        datetime(2040, 7, 1, 12),
    ),
    *(datetime(2024, 3, 25, tzinfo=timezone(timedelta(hours=2))), timedelta(seconds=90), ["a", None], [1, 2], b"a"),
]
RULES = [
    *(Rule(type) for type in ("int", "float", "bool", "date", "timestamp", "string", "list")),
    *(Rule(type, nulls=("?", "-999", "0", "2024-03-25")) for type in ("int", "float", "date", "timestamp", "string")),
    *(Rule("float", bits=bits, nulls=("0.1",)) for bits in (16, 32)),
    *(Rule(type, decimal=mark, currency="$") for type in ("int", "float") for mark in ".,"),
    *(Rule("string", accepts=accepts, trimmed=True) for accepts in ("integers", "text")),
    Rule("timestamp", timezone="America/New_York", date_order="mdy"),
    Rule("timestamp", epoch="unix_s"),
]


def outcome(read, *arguments):
    try:
        return read(*arguments)
    except (DataError, CellError, UnreadableError):
        return REFUSED


def in_bulk(cells, rule):
    return python_values(pa.chunked_array([read_column(column_of(cells), rule)]), rule.type)


def one_by_one(cells, rule):
    return [read_value(cell, rule) for cell in cells]


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: str(rule.to_json()))
def test_the_fast_paths_give_what_the_reader_of_one_value_gives(rule):
    for cell in (*TEXTS, *NUMBERS, *OTHERS):
        assert outcome(in_bulk, [cell, None], rule) == outcome(one_by_one, [cell, None], rule), cell


@settings(max_examples=150)
@given(
    st.lists(st.sampled_from(TEXTS + NUMBERS) | st.from_regex(r"[-+.,0-9e :TZ]{1,8}", fullmatch=True), max_size=3),
    st.sampled_from(RULES),
)
def test_no_cell_changes_how_another_is_read(cells, rule):
    assert outcome(in_bulk, cells, rule) == outcome(one_by_one, cells, rule)


@given(
    st.lists(st.datetimes(datetime(1900, 1, 1), datetime(2300, 1, 1), timezones=st.just(UTC)), min_size=1),
    st.sampled_from(["Europe/Oslo", "America/Sao_Paulo", "Australia/Lord_Howe", "Pacific/Apia"]),
)
def test_a_local_time_is_read_back_as_an_instant_that_shows_it(instants, zone):
    walls = [instant.astimezone(ZoneInfo(zone)).replace(tzinfo=None, fold=0) for instant in instants]
    read = in_bulk(walls, Rule("timestamp", timezone=zone))
    assert [instant.astimezone(ZoneInfo(zone)).replace(tzinfo=None) for instant in read] == walls


@pytest.mark.parametrize("type", ["date", "timestamp"])
def test_a_literal_is_the_time_that_the_same_text_is_in_data(type):
    for text in filter(lambda text: text[:2] in ("20", "25", "01", "Ma", "99", "00"), TEXTS):
        try:
            literal = as_type(text, type)
        except UnsuitableError:
            literal = REFUSED
        assert literal == outcome(read_value, text, Rule(type)), text


TRAINING = "i,f,b,d,t,s,zip\n1,1.5,true,2024-01-25,2024-01-02 03:04:05,a,01234\n2,?,false,25/01/2024,,b,20000\n"
COLUMNS = TRAINING.partition("\n")[0].split(",")


@pytest.fixture
def paths(store, tmp_path):
    """For each way to give a set one row, a function from the row to its features."""
    (tmp_path / "rows.csv").write_text(TRAINING)
    source = Source("rows", path=tmp_path / "rows.csv", nulls=["?", -999], timezone="America/New_York")
    store.register(source, TrainingSet("t", source="rows", features=[f"rows.{name}" for name in COLUMNS], split="none"))
    build = store.build("t").build
    pipeline, client = store.pipeline(build), TestClient(create_app(store.online(build)), base_url="http://localhost")
    pipeline.bundle.levels = {}  # or a pandas frame would have a gap for any text that train lacks

    def typed(row):
        """JSON gives times as text, and pandas gives dates as times."""
        return {name: as_type(value, pipeline.features[name]) for name, value in row.items()}

    def first(table):
        return typed(pa.table(table).slice(0, 1).to_pylist()[0])

    def transformed(rows):
        store.transform(build, rows, output=tmp_path / "out.parquet")
        return first(pq.read_table(tmp_path / "out.parquet"))

    def as_csv(row):
        with (tmp_path / "new.csv").open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([["id", *row], [1, *row.values()]])
        return transformed(tmp_path / "new.csv")

    def as_json_lines(row):
        (tmp_path / "new.jsonl").write_text(json.dumps(row))
        return transformed(tmp_path / "new.jsonl")

    def over_http(row):
        if (response := client.post("/features", json={"row": row})).status_code == 422:
            assert "must be" in response.text
            raise DataError(response.text)
        return typed(response.json()["features"])

    return {
        "row": pipeline.transform_row,
        "small frame": lambda row: first(pipeline.transform(pa.Table.from_pandas(pd.DataFrame([row])))),
        "large frame": lambda row: first(pipeline.transform(pd.DataFrame([row] * 401))),
        "transform": lambda row: transformed(pd.DataFrame([row])),
        "json lines": as_json_lines,
        "http": over_http,
        "csv": as_csv,
    }


def test_awkward_values_are_read_alike_on_every_path(paths):
    random = np.random.default_rng(0)
    values = TEXTS + NUMBERS
    drawn = [(COLUMNS[random.integers(len(COLUMNS))], values[random.integers(len(values))]) for _ in range(150)]
    accepted = [(name, value) for name, value in drawn if outcome(paths["row"], row_of(name, value)) != REFUSED]
    known = [("i", "1e3"), ("d", 20240325), ("t", "2024-03-25+02:00"), ("t", "2040-07-01 12:00"), ("zip", 1234)]
    for name, value in [*known, *accepted[:12], *drawn[:6]]:
        ways = {way: read for way, read in paths.items() if way != "csv" or isinstance(value, str)}
        found = {way: outcome(read, row_of(name, value)) for way, read in ways.items()}
        assert found == dict.fromkeys(ways, found["row"]), (name, value)


def row_of(name, value):
    return dict.fromkeys(COLUMNS) | {name: value}


@pytest.mark.parametrize(
    "rule", [*RULES, Rule("float", decimal=","), Rule("float", currency="%"), Rule("int", nulls=("?",))], ids=repr
)
def test_a_fields_short_cuts_give_what_the_reader_gives(rule):
    field = Field("a", "a", rule.type, rule)
    times = ["2024-03-10T02:30:00", "2024-03-10T02:30:00Z", "0001-01-01T00:00:00+05:00", "2024-3-1 "]
    for value in (None, float("nan"), "1\n", "9" * 18, "1.5e-3", *times, *TEXTS, *NUMBERS, *OTHERS):
        assert repr(outcome(field.read, value)) == repr(outcome(read_value, value, rule)), value
