from datetime import UTC, date, datetime

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from featurestore.errors import DataError


def test_new_rows_are_read_as_the_training_rows_were(read):
    text = "zip;kg;day;at;note\n0150;0,5;13/02/2021;2021-01-01 09:00;x\n0151;NA;14/02/2021;;?\n"
    trained = read(text, nulls=["?"], timezone="Asia/Tokyo")
    cells = {" ZIP": "150", "kg": "1.250", "day": "01/02/2021", "at": "2021-03-01 09:00", "note": " NA", "more": "1"}
    expected = {
        "zip": ["150"],
        "kg": [1250.0],
        "day": [date(2021, 2, 1)],
        "at": [datetime(2021, 3, 1, tzinfo=UTC)],
        "note": [None],
    }
    assert read.new_rows(trained, ",".join(cells) + "\n" + ",".join(cells.values())) == expected
    assert read.new_rows(trained, pd.DataFrame([cells])) == expected


def test_a_frames_types_are_converted_where_nothing_is_lost(read):
    trained = read("n,code,x,flag,day\n1,a,0.5,true,2021-02-03\n")
    frame = pd.DataFrame(
        {"n": [2, None], "code": [7, None], "x": [1, 2], "flag": [0, 1], "day": pd.to_datetime(["2021-02-04", None])}
    )
    assert read.new_rows(trained, frame) == {
        "n": [2, None],
        "code": ["7", None],
        "x": [1.0, 2.0],
        "flag": [False, True],
        "day": [date(2021, 2, 4), None],
    }


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("n\n1\n2.5\n", r"new.csv: column 'n' holds '2.5' \(line 3\), which is not a whole number"),
        (pd.DataFrame({"n": [1, 2.5]}), r"column 'n' holds 2.5 \(row 2\), which is not a whole number"),
        (pd.DataFrame({"n": [1, "many"]}), r"column 'n' holds 'many' \(row 2\)"),
        (pa.table({"n": [date(2021, 2, 3)]}), r"column 'n' holds 2021-02-03 \(row 1\)"),
        ("m\n1\n", "has no column 'n'"),
        (pd.DataFrame({"m": [1]}), "has no column 'n'"),
        (5, "cannot be read as rows"),
    ],
)
def test_rows_that_do_not_fit_are_refused(read, rows, message):
    with pytest.raises(DataError, match=message):
        read.new_rows(read("n\n1\n"), rows)


def test_what_training_left_open_is_decided_by_the_new_rows_or_refused(read):
    trained = read("day\n2021-02-03\n")
    assert read.new_rows(trained, "day\n13/02/2021\n") == {"day": [date(2021, 2, 13)]}
    with pytest.raises(DataError, match="01/02/2021"):
        read.new_rows(trained, "day\n01/02/2021\n")


@pytest.mark.parametrize("rows", ["x\n3\n", pd.DataFrame({"x": [3]})])
def test_an_optional_column_may_be_absent(read, rows):
    assert read.new_rows(read("x,y\n1,0\n"), rows, optional=["y"]) == {"x": [3]}


@pytest.mark.parametrize("rows", ["x\n", pd.DataFrame({"x": []})])
def test_there_may_be_no_new_rows(read, rows):
    assert read.new_rows(read("x\n1\n"), rows) == {"x": []}


def test_floats_are_as_narrow_as_they_were_in_training(read):
    trained = read(pa.table({"x": pa.array([0.1], pa.float32())}))
    for rows in ("x\n0.1\n", pd.DataFrame({"x": [0.1]})):
        assert read.new_rows(trained, rows) == trained.values != {"x": [0.1]}


@pytest.mark.parametrize("kind", ["csv", "frame", "parquet"])
def test_a_number_cannot_stand_for_a_code_that_may_have_lost_its_zeros(read, tmp_path, kind):
    table = pa.table({"zip": ["20000", "01234"], "shop": ["7", "A1"]})
    pq.write_table(table, tmp_path / "rows.parquet")
    origins = {"csv": "zip,shop\n20000,7\n01234,A1\n", "frame": table, "parquet": tmp_path / "rows.parquet"}
    trained = read(origins[kind], **({"types": {"shop": "string"}} if kind == "csv" else {}))
    assert read.new_rows(trained, pd.DataFrame({"zip": ["01234"], "shop": [7]})) == {"zip": ["01234"], "shop": ["7"]}
    with pytest.raises(DataError, match=r"'zip' holds 1234.*dtype=str"):
        read.new_rows(trained, pd.DataFrame({"zip": [1234], "shop": [7]}))


def test_a_category_that_pandas_read_as_missing_is_refused(read):
    trained, path = read("id,veneer\n1,None\n2,Stone\n3,\n"), read.folder / "rows.csv"
    with pytest.raises(DataError, match="'None' was a category"):
        read.new_rows(trained, pd.read_csv(path))
    careful = pd.read_csv(path, keep_default_na=False, na_values=[""])
    assert read.new_rows(trained, careful)["veneer"] == ["None", "Stone", None]


def test_a_footer_is_not_taken_from_new_rows_that_have_none(read):
    trained = read("k,n\na,1\nMade by hand\n", skip_footer=1)
    assert read.new_rows(trained, "k,n\nb,2\nMade by hand\n") == {"k": ["b"], "n": [2]}
    with pytest.raises(DataError, match="would leave out line 3"):
        read.new_rows(trained, "k,n\nb,2\nc,3\n")
