import csv
import gzip
import io
import zipfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from featurestore import limits
from featurestore.errors import DataError
from featurestore.ingest import delimited

STOCK = {"item": ["nut", "écrou"], "kg": [0.5, 1200.25]}


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(delimited, "_BLOCK_BYTES", 64)


@pytest.mark.parametrize(
    "text",
    [
        "item,kg\nnut,0.5\nécrou,1200.25",
        "item;kg\nnut;0,5\nécrou;1.200,25\n",
        "item\tkg\nnut\t0,5\nécrou\t1 200,25\n",
        "item|kg\nnut|0.5\nécrou|1,200.25\n",
        "sep=;\nitem;kg\nnut;0.5\nécrou;1200.25\n",
        "\ufeffitem,kg\r\nnut,0.5\r\nécrou,1200.25\r\n",
        "item,kg\rnut,0.5\récrou,1200.25\r",
        "\n\nitem,kg\n\nnut,0.5\n  \n,\nécrou,1200.25\n\n",
        "Stock\nitem,kg\nnut,0.5\nécrou,1200.25\n",
        "Stock,\n,\nitem,kg\nnut,0.5\nécrou,1200.25\n",
        "# made by hand, in May, by us\nitem,kg\nnut,0.5\nécrou,1200.25\n",
        " item , kg \n nut\u00a0, 0.5\nécrou , 1200.25 \n",
        '"item", "kg"\n"nut", "0.5"\n"écrou", "1,200.25"\n',
        "item,kg,\nnut,0.5,\nécrou,1200.25,\n",
        "item,kg\nnut,0.5,\nécrou,1200.25,\n",
    ],
)
def test_the_layout_of_a_file_does_not_change_its_values(read, text):
    assert read(text).values == STOCK


def test_packed_files_are_read(read):
    text = "item,kg\nnut,0.5\nécrou,1200.25\n".encode()
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        archive.writestr("stock.csv", text)
        archive.writestr("__MACOSX/._stock.csv", b"\0")
    assert read(packed.getvalue(), "stock.zip").values == STOCK
    assert read(gzip.compress(text), "stock.csv.gz").values == STOCK
    with pytest.raises(DataError, match=r"stock\.csv\.gz: it is damaged or incomplete"):
        read(gzip.compress(text)[:-9], "stock.csv.gz")


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_another_encoding_is_refused_until_it_is_named(read, encoding):
    data = "item,kg\nnut,0.5\nécrou,1200.25\n".encode(encoding)
    with pytest.raises(DataError, match=r"rows\.csv: it is not utf-8 text.*`encoding`"):
        read(data)
    assert read(data, encoding=encoding).values == STOCK


def test_undecodable_bytes_far_into_a_file_are_refused(read):
    with pytest.raises(DataError, match="`encoding`"):
        read(b"item,kg\n" + b"nut,1\n" * 20_000 + b"\xe9crou,2\n")


def test_empty_rows_are_counted(read):
    assert read("a,b\n1,2\n\n,\n3,4\n\n").snapshot.files[0].empty_rows == 3


@pytest.mark.parametrize("gap", [1, 200])
def test_empty_rows_between_the_values_of_one_column_are_null(read, small_blocks, gap):
    result = read("a\n1\n" + "\n" * gap + "3\n\n\n")
    assert result.values == {"a": [1, *[None] * gap, 3]}
    assert result.snapshot.files[0].empty_rows == 2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b\n1,2\n3,4,5\n6,7\n", "line 3 has 3 cells, but the header has 2"),
        ("a,b\n1,2\n3\n6,7\n", "line 3 has 1 cell,"),
        ("a,b,c\n1,x,\n2,Lee, Ann,\n", "line 3 has 4 cells"),
        ("a,b\nx,1,2\ny,3,4\n", "line 2 has 3 cells"),
        ('a,b\n1,"two\nlines"\n3,4,5\n', "line 4 has 3 cells"),
        ('a,b\n1,"open\n2,x\n3,y\n', "line 2 has a quote"),
        ('a,b\n1,"open\n2,x\n3,"y"\n', "line 2 has a quote"),
        ("1,2.5\n3,4.5\n", "row 1 holds values such as '1'"),
        ("a,b\n", "has a header but no rows"),
        ("", "it is empty"),
        (",".join(f"c{n}" for n in range(limits.SOURCE_COLUMNS + 1)), "10,001 columns"),
    ],
    ids=lambda text: text[:20],
)
def test_no_row_is_lost_in_silence(read, text, message):
    with pytest.raises(DataError, match=rf"rows\.csv.*{message}"):
        read(text)


def test_a_row_of_totals_is_refused_until_it_is_explained(read):
    text = "firm,sales\nShell,2\nBP,3\nTotal,5\n"
    with pytest.raises(DataError, match=r"row 4.*`total_row`"):
        read(text)
    assert read(text, total_row=True).values["sales"] == [2, 3]
    assert read(text, total_row=False).values["sales"] == [2, 3, 5]


def test_settings_overrule_what_is_found(read):
    assert read("x,y\na,b\n1,2\n", header_row=2).values == {"a": [1], "b": [2]}
    assert read("a:b\n1:2\n", separator=":").values == {"a": [1], "b": [2]}


def test_a_separator_inside_one_column_does_not_split_it(read):
    assert read("tags\nred|big\nblue|small\nred|small\n").values == {"tags": ["red|big", "blue|small", "red|small"]}


def test_columns_with_like_names_or_none_are_kept_apart(read):
    assert read(",a,a,B,b\n0,1,2,3,4\n").values == {"column_1": [0], "a_1": [1], "a_2": [2], "B": [3], "b": [4]}


def test_a_header_with_gaps_is_not_taken_for_a_title(read):
    assert read("a,,\nx,1,2\ny,3,4\n").values["a"] == ["x", "y"]


cell = st.text('ab,;" \n', max_size=30).map(lambda text: f"<{text}>")


@given(st.lists(st.tuples(cell, cell), min_size=1, max_size=12))
def test_quoted_text_survives_wherever_blocks_end(read, small_blocks, rows):
    csv.writer(text := io.StringIO(), lineterminator="\n").writerows([("left", "right"), *rows])
    assert list(zip(*read(text.getvalue()).values.values(), strict=True)) == rows


@given(st.text('a1,;."\n\r -/NA', max_size=60))
def test_any_text_gives_rows_or_one_of_our_errors(read, text):
    try:
        assert read(text).snapshot.rows > 0
    except DataError as error:
        assert "rows.csv" in str(error)


@pytest.mark.parametrize(
    ("last", "type", "first"), [("1.5", "float", 7.0), ("007", "string", "7"), ("n/a", "int", 7), ("x", "string", "7")]
)
def test_the_last_value_of_a_column_counts_as_much_as_the_first(read, small_blocks, last, type, first):
    result = read("id,v\n" + "1,7\n" * 100 + f"2,{last}\n")
    assert (result.types["v"], result.values["v"][0], result.snapshot.rows) == (type, first, 101)


def test_a_late_marker_and_a_late_decimal_mark_reach_earlier_rows(read, small_blocks):
    result = read("name;v;w\n" + "NA;1;1.500\n" * 50 + "Bo;NA;2,5\n")
    assert [values[0] for values in result.values.values()] == [None, 1, 1500.0]
