import csv
import gzip
import io
import json
import zipfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from featurestore import limits
from featurestore.errors import DataError
from featurestore.sources import delimited, json_lines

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
    assert list(zip(*read(text.getvalue(), quote='"').values.values(), strict=True)) == rows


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


def test_a_number_too_large_for_a_float_is_null(read):
    assert read("k,v\na,1.5\nb,1e+999\n").values["v"] == [1.5, None]


def test_a_late_marker_and_a_late_decimal_mark_reach_earlier_rows(read, small_blocks):
    result = read("name;v;w\n" + "NA;1;1.500\n" * 50 + "Bo;NA;2,5\n")
    assert [values[0] for values in result.values.values()] == [None, 1, 1500.0]


def outcome(read, text, name="rows.csv"):
    read.memo.clear()
    try:
        result = read(text, name)
    except DataError as error:
        return str(error)
    return result.snapshot.id, repr(result.values), result.snapshot.files[0].empty_rows, result.doubts


@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_cells_of_several_lines_do_not_need_pythons_reader(read, small_blocks, monkeypatch, end):
    monkeypatch.delattr(delimited.Delimited, "_rows_from")
    result = read("n,note\n" + f'1,"say ""hi"",{end}then{end}go"{end}' * 30 + "?,x\n")
    assert result.values["note"] == [f'say "hi",{end}then{end}go'] * 30 + ["x"]
    assert "line 92" in result.doubts["n"]


def test_a_carriage_return_in_a_cell_does_not_shift_later_rows(read, small_blocks):
    result = read('n,note\n0,"a\rb"\n' + "".join(f"{n},x\n" for n in range(1, 40)) + "  \n")
    assert result.values["n"] == list(range(40))


@pytest.mark.parametrize("row", ['1,"say "hi" now"\n', '1,"cut sho'])
def test_a_misquoted_cell_is_refused_on_one_line_too(read, row):
    with pytest.raises(DataError, match="line 3 has a quote"):
        read(f"a,b\n0,x\n{row}")


pieces = ["x", "1", "", " ", "é", '5" nail', '"a\nb"', '"a\r\n\r"', '"\n"""', '"a,b"', ' "q"', '""', "\ufeff", "p,q"]
lines = st.tuples(st.sampled_from(pieces), st.sampled_from(pieces), st.sampled_from(["\n", "\r\n", "\r", "\n\n"]))


@given(st.lists(lines, max_size=25))
def test_arrow_reads_csv_as_python_does(read, small_blocks, rows):
    text = "a,b\n" + "".join(f"{left},{right}{end}" for left, right, end in rows)
    quick = outcome(read, text)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(delimited.Delimited, "_parse", lambda *_: None)
        assert quick == outcome(read, text)


@pytest.fixture
def small_runs(monkeypatch):
    monkeypatch.setattr(json_lines, "_HEAD_LINES", 1)
    monkeypatch.setattr(json_lines, "CELLS_IN_BATCH", 4)


def test_regular_json_lines_need_python_only_for_their_head(read, small_runs, monkeypatch):
    parsed, records = [], json_lines._records
    monkeypatch.setattr(json_lines, "_records", lambda run: parsed.extend(run.numbers) or records(run))
    text = '{"x": 0.5, "at": "2021-02-03", "l": ["a"], "o": {"k": 1}}\n\n{"x": NaN, "l": []}\n{"at": " ", "x": 2}'
    result = read(text, "rows.jsonl")
    assert (result.values["x"], result.values["l"], result.types["at"]) == ([0.5, None, 2], [["a"], [], None], "date")
    assert (parsed, result.snapshot.files[0].empty_rows) == ([1], 1)


def test_json_lines_with_too_many_keys_are_refused(read):
    with pytest.raises(DataError, match="it has 30,000 columns"):
        read("".join(f'{{"k{n}": 1}}\n' for n in range(30_000)), "rows.jsonl")


JSON_VALUES = [
    *("1", "-0", "-0.0", "2.5", "3.0", "1e400", "1000000000000000", str(2**53 + 1), str(2**64), "NaN", "-NaN", "Inf"),
    *("null", "true", '"7"', '" a "', '"2021-02-03"', '"\\udc00"', '"\\ud800"', '"\\u0000"', "01", '1} {"a": 1'),
    *("[]", "[null]", "[1]", "[1.5, 2]", "[1000000000000000]", "[NaN]", '["a", null]', "[[1]]", '[{"k": 1}]'),
    *("{}", '{"k": 1.5}', '{"k": Inf}', '{"j": []}', '1, "a": 2', '1, "late": 2', '\n{"k": 1}'),
]


@pytest.mark.parametrize("first", ["1", "2.5", '"x"', "[]", "[1.5]", '{"k": 1.5}'])
def test_arrow_reads_json_as_python_does(read, small_runs, first):
    for later in JSON_VALUES:
        text = "".join(f'{{"a": {value}, "b": 1}}\n' for value in (first, first, later, later, first, later))
        quick = outcome(read, text, "rows.jsonl")
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(json_lines, "_quick_columns", lambda _: None)
            assert quick == outcome(read, text, "rows.jsonl"), later


@pytest.mark.parametrize(
    ("text", "words", "settings", "values"),
    [
        ('a\tb\tc\n1\t"pen\t2\n3\t12"\t4\n', "`quote: none`", {"quote": "none"}, {"b": ['"pen', '12"']}),
        ('a,b\n1,"pen\n2,ink\n3,12"\n', "`quote: none`", {"quote": "none"}, {"a": [1, 2, 3]}),
        ('a\tb\n1\t"Big" pen\n', "`quote: none`", {"quote": "none"}, {"b": ['"Big" pen']}),
        ("a,b\n'x, y',1\nz,2\n", "`quote`", {"quote": "'"}, {"a": ["x, y", "z"]}),
        ('a,b\n"\\"x\\", y",\\N\nC:\\t,2\n', "`escape`", {"escape": "\\"}, {"a": ['"x", y', "C:\\t"], "b": [None, 2]}),
        ("a,b,c\n1,2,x\n3,4\n", "`short_rows", {"short_rows": True}, {"c": ["x", None]}),
        ("a,b\nx,1\n\nSource: us,\n* est.,\n,\n", "'Source: us'.*`skip_footer: 2`", {"skip_footer": 2}, {"b": [1]}),
        ("a,b\nx,1\nNew York City,\n", "`skip_footer: 0`", {"skip_footer": 0}, {"b": [1, None]}),
        ("a,b\nx,1\n(1 row)\n", "`skip_footer`", {"skip_footer": 1}, {"b": [1]}),
        ("a,b\nx,p\na,b\ny,q\n", "line 3 repeats the header", {"skip_rows": [3]}, {"a": ["x", "y"]}),
        ("18.09.2021;-3,50\n19.09.2021;7\n", "`header_row`", {"header_row": 0}, {"column_2": [-3.5, 7.0]}),
        ("Staff,,,\nmade,by,,hand\nw,x,y,z\na,b,1,2\n", "row 2 or row 3", {"header_row": 3}, {"y": [1]}),
    ],
)
def test_a_layout_in_doubt_is_refused_until_its_setting_is_given(read, text, words, settings, values):
    with pytest.raises(DataError, match=words):
        read(text)
    assert values.items() <= read(text, **settings).values.items()


def test_rows_may_leave_off_a_column_that_is_empty_throughout(read):
    assert read("a;b;c\nx;35;\ny;83\n").values == {"a": ["x", "y"], "b": [35, 83], "c": [None, None]}


@pytest.mark.parametrize("labels", ["Name,Weight,Date", ",kg,"])
def test_a_row_of_labels_or_units_is_refused_until_it_is_skipped(read, labels):
    text = f"who,kg,day\n{labels}\nAda,60,2021-02-03\nBo,70,2021-02-04\n"
    with pytest.raises(DataError, match=r"`skip_rows: \[2\]`"):
        read(text)
    assert read(text, skip_rows=[2]).values["kg"] == [60, 70]


def test_a_nul_is_kept_in_a_value_but_never_in_the_memo(read):
    assert read("a,b\nx\0y,1\n").values["a"] == ["x\0y"]
    assert "\\x00" not in repr(read.memo)


def test_the_fields_of_objects_are_columns_in_lines_and_in_an_array(read, small_runs):
    records = [{"user": {"plan": "pro"}}] * 3 + [{"user": None}, {"user": {"plan": "free", "home": {"zip": "0150"}}}]
    for text in (json.dumps(records, indent=1), "\n".join(map(json.dumps, records))):
        result = read(text, "rows.json")
        assert result.values["user.plan"] == ["pro", "pro", "pro", None, "free"]
        assert result.values["user.home.zip"] == [None] * 4 + ["0150"]
        assert (list(result.types), result.doubts) == (["user.plan", "user.home.zip"], {})


def test_json_keeps_its_numbers_and_its_strings_apart(read):
    def lines(*values):
        return "".join(json.dumps({"v": value, "w": "0,5"}) + "\n" for value in values)

    assert "'3.10'" in read(lines("3.10", "3.1"), "rows.jsonl").doubts["v"]
    assert read(lines("3.10", "3.25"), "rows.jsonl").values["v"] == [3.1, 3.25]
    assert read(lines(10.125, "20A"), "rows.jsonl", types={"v": "string"}).values["v"] == ["10.125", "20A"]
    assert read(lines(1.234, "1.234"), "rows.jsonl").values["v"] == [1.234, 1234]
    assert "more digits" in read(lines(2**60 + 1, 7.5), "rows.jsonl").doubts["v"]


def test_a_key_that_holds_both_objects_and_text_is_in_doubt(read):
    result = read('{"user": {"plan": "pro"}}\n{"user": "bob"}\n', "rows.jsonl")
    assert (list(result.doubts), result.values["user.plan"]) == (["user"], ["pro", None])
