from datetime import UTC, date, datetime

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from featurestore.definitions.reading import ReadOptions
from featurestore.errors import DataError
from featurestore.sources import columns
from featurestore.sources.values import Rule, read_value


def column(*cells, separator=","):
    return f"id{separator}v\n" + "".join(f'{n}{separator}"{cell}"\n' for n, cell in enumerate(cells))


def utc(*parts):
    return datetime(*parts, tzinfo=UTC)


@pytest.mark.parametrize(
    ("cells", "type", "values"),
    [
        (["9223372036854775807", "", "-3", "+4"], "int", [2**63 - 1, None, -3, 4]),
        (["1,200", "12,34,567", "5"], "int", [1200, 1234567, 5]),
        (["1'200", "3 400"], "int", [1200, 3400]),
        (["1e3", ".5", "-0.125", "inf", "NaN", "#DIV/0!"], "float", [1000.0, 0.5, -0.125, None, None, None]),
        (["1.250", "2.500"], "float", [1.25, 2.5]),
        (["0,125", "1,250"], "float", [0.125, 1.25]),
        (["-$1,000.50", "$-2", "($3.00)", "4"], "float", [-1000.5, -2.0, -3.0, 4.0]),
        (["1.000,50 €", "\u22122 €", "3,5-"], "float", [1000.5, -2.0, -3.5]),
        (["R$ 5", "R$ 6"], "int", [5, 6]),
        (["£12.40", "+ £1,300.00", "- £5.00"], "float", [12.4, 1300.0, -5.0]),
        (["12.5%", "7%", "-0.1 %"], "float", [0.125, 0.07, -0.001]),
        (["2021-02-03", "infinity"], "date", [date(2021, 2, 3), date.max]),
        (["20210203T040506Z"], "timestamp", [utc(2021, 2, 3, 4, 5, 6)]),
        (["TRUE", "false", "NA"], "bool", [True, False, None]),
        (["Yes", "no"], "bool", [True, False]),
        (["2021-02-03", "4 March 2021", "Apr 5th, 2021"], "date", [date(2021, n, n + 1) for n in (2, 3, 4)]),
        (["13.02.2021", "1.3.2021"], "date", [date(2021, 2, 13), date(2021, 3, 1)]),
        (["2/13/69", "3/1/68"], "date", [date(1969, 2, 13), date(2068, 3, 1)]),
        (["2021-02-03", "2021-02-03 04:05"], "timestamp", [utc(2021, 2, 3), utc(2021, 2, 3, 4, 5)]),
        (["2/13/2021 12:05 AM", "2/13/2021 1:05 pm"], "timestamp", [utc(2021, 2, 13, 0, 5), utc(2021, 2, 13, 13, 5)]),
        (["2021-02-03T04:05:06.1234567-00:30"], "timestamp", [utc(2021, 2, 3, 4, 35, 6, 123456)]),
        (["Wed, 03 Feb 2021 04:05:06 GMT"], "timestamp", [utc(2021, 2, 3, 4, 5, 6)]),
    ],
)
def test_usual_spellings_are_read(read, cells, type, values):
    result = read(column(*cells))
    assert (result.types["v"], result.values["v"]) == (type, values)


@pytest.mark.parametrize(
    "cells",
    [
        ["0042", "42"],
        ["9223372036854775808", "1"],
        ["42", "0042"],
        ["1.5", "01.5"],
        ["(212)", "(415)"],
        ["1.2.10", "1.3.11"],
        ["NO", "NA"],
        ["F", "F"],
        ["None", "mild"],
    ],
)
def test_what_a_type_would_damage_stays_text(read, cells):
    result = read(column(*cells))
    assert (result.values["v"], result.doubts) == (cells, {})


@pytest.mark.parametrize(
    ("cells", "words"),
    [
        (["1", "2", "ten", "4"], "'ten' (rows.csv, line 4), which is not a number"),
        (["?"] * 30 + ["7"] * 70, "'?' (rows.csv, line 2), which is not a number"),
        (["1.5", "1-5"], "'1-5'"),
        (["0x1F", "2"], "'0x1F'"),
        (["2021-02-30", "2021-02-03"], "not a date"),
        (["2021-02-03 25:00", "2021-02-03 01:00"], "not a date"),
        (["1.5", "2,5"], "different decimal marks"),
        (["$1", "£2"], "different currencies"),
        (["12%", "5"], "no percent sign"),
        (["12E3", "120E2", "881204"], "powers of ten"),
        (["3", "1,4", "2,3"], "two choices"),
        (["1234567890123456789", "1234567890123456788", "7.0"], "more digits than a float keeps"),
        (["7.5", "9007199254740993"], "more digits than a float keeps"),
    ],
)
def test_a_column_that_a_guess_could_damage_is_in_doubt_until_it_is_called_text(read, cells, words):
    unsure, settled = read(column(*cells)), read(column(*cells), types={"v": "string"})
    assert list(unsure.doubts) == ["v"] and words in unsure.doubts["v"]
    assert (settled.values["v"], settled.doubts) == (cells, {})


def test_choices_do_not_change_how_a_price_beside_them_is_read(read):
    assert read('a,b\n3,"52,000"\n"1,4",900\n').values["b"] == [52000, 900]
    assert "`decimal`" in read('a,b\n"1,45","52,000"\n').doubts["b"]


@pytest.mark.parametrize(
    ("cells", "marker", "values"),
    [
        (["-999.0", "1.5", "-999"], -999, [None, 1.5, None]),
        (["1.5", "-9.99e2"], "-999.0", [1.5, None]),
        (["-999,00", "1,5"], -999, [None, 1.5]),
        ([2**63 - 1, 2**63 - 2], 2**63 - 1, [None, 2**63 - 2]),
        (["31/12/9999", "13/01/2021"], date(9999, 12, 31), [None, date(2021, 1, 13)]),
    ],
)
def test_a_marker_is_one_value_however_it_is_written(read, cells, marker, values):
    assert read(column(*cells), nulls=[marker]).values["v"] == values


@pytest.mark.parametrize(("type", "cell"), [("unix_s", "1704153600"), ("unix_ms", "1704153600000.0")])
def test_unix_times_are_in_utc_whatever_the_zone(read, type, cell):
    assert read(column(cell), types={"v": type}, timezone="Asia/Tokyo").values["v"] == [utc(2024, 1, 2)]
    with pytest.raises(DataError, match="`unix_s` or `unix_ms`"):
        read(column(cell), types={"v": "timestamp"})


def test_milliseconds_are_not_taken_for_seconds(read):
    with pytest.raises(DataError, match="1704153600000"):
        read(column("1704153600000"), types={"v": "unix_s"})


def test_summer_time_goes_on_and_the_calendars_end_holds(read):
    cells = ["2038-07-01 12:00:00", "2038-01-01 12:00:00", "9999-12-31 00:00:00", "9999-12-31 23:59:59"]
    expected = [utc(2038, 7, 1, 16), utc(2038, 1, 1, 17), utc(9999, 12, 31, 5), datetime.max.replace(tzinfo=UTC)]
    assert read(column(*cells), timezone="America/New_York").values["v"] == expected


def test_times_that_lose_nanoseconds_or_had_no_clock_are_noted(read):
    result = read(
        "a,b,c\n2021-02-03T04:05:06.000000100,2021-02-03T04:05:06.123456000,2021-02-03\n", types={"c": "timestamp"}
    )
    assert (list(result.nanoseconds), result.dates) == (["a"], ["c"])


@pytest.mark.parametrize(
    ("cells", "setting", "value"),
    [
        (["05/06/2021", "07/08/2021"], {"date_order": "mdy"}, date(2021, 5, 6)),
        (["21/06/05"], {"date_order": "ymd"}, date(2021, 6, 5)),
        (["1.250", "7"], {"decimal": ","}, 1250),
        (["1,250", "7"], {"decimal": ","}, 1.25),
    ],
)
def test_an_ambiguous_column_is_in_doubt_until_a_setting_settles_it(read, cells, setting, value):
    unsure = read(text := column(*cells, separator=";"))
    assert unsure.values == {"id": list(range(len(cells))), "v": cells}
    assert cells[0] in unsure.doubts["v"] and f"`{next(iter(setting))}`" in unsure.doubts["v"]
    settled = read(text, **setting)
    assert (settled.values["v"][0], settled.doubts) == (value, {})


def test_dates_in_both_orders_are_in_doubt(read):
    assert "order day and month differently" in read(column("13/01/2021", "01/13/2021")).doubts["v"]


def test_other_columns_settle_one_that_gives_no_clue(read):
    values = read("a;b;c;d\n0,5;1.250;13/01/2021;02/01/2021\n").values
    assert (values["b"], values["d"]) == ([1250], [date(2021, 1, 2)])


def test_a_marker_for_missing_numbers_marks_missing_text_too(read):
    assert read("tail,delay\nN14228,3\nNA,NA\nnull,4\n").values["tail"] == ["N14228", None, "null"]


def test_a_marker_among_codes_of_its_shape_is_in_doubt(read):
    text = "country,n\nNA,1\nDE,NA\n"
    assert "`nulls" in read(text).doubts["country"]
    assert read(text, nulls={"country": []}).values == {"country": ["NA", "DE"], "n": [1, None]}
    assert read(text, nulls=["NA"]).values == {"country": [None, "DE"], "n": [1, None]}


def test_listed_markers_are_missing_in_every_column(read):
    assert read("a,b\n?,-999\nx,2\n", nulls=["?", -999]).values == {"a": [None, "x"], "b": [None, 2]}


@pytest.mark.parametrize(
    ("cell", "type", "value"),
    [
        ("12", "string", "12"),
        ("007", "int", 7),
        ("3.0", "int", 3),
        ("3", "float", 3.0),
        ("1", "bool", True),
        ("20210203", "date", date(2021, 2, 3)),
        ("2021-02-03", "timestamp", utc(2021, 2, 3)),
        ("['a', 'b']", "list", ["a", "b"]),
        ("", "int", None),
    ],
)
def test_a_declared_type_is_used(read, cell, type, value):
    result = read(column(cell), types={" V": type})
    assert (result.types["v"], result.values["v"]) == (type, [value])


@pytest.mark.parametrize(
    ("good", "bad", "type"),
    [("1", "2.5", "int"), ("1", "9" * 19, "int"), ("$1", "€1", "float"), ("2021-02-03", "2021-02-03 10:00", "date")],
)
def test_a_value_that_does_not_fit_its_declared_type_is_named(read, good, bad, type):
    with pytest.raises(DataError, match=rf"rows.csv: column 'v' holds '{bad}' \(line 4\)"):
        read(column(good, good, bad, good), types={"v": type})


def test_a_type_for_an_unknown_column_is_refused(read):
    with pytest.raises(DataError, match=r"`types`.*Did you mean 'amount'"):
        read("id,amount\n1,2\n", types={"amont": "int"})


def test_only_times_with_no_zone_are_in_the_sources_zone(read):
    values = read(column("2021-07-01 12:00", "2021-01-01 12:00", "2021-07-01 12:00Z"), timezone="Europe/Oslo").values
    assert values["v"] == [utc(2021, 7, 1, 10), utc(2021, 1, 1, 11), utc(2021, 7, 1, 12)]


def test_a_repeated_local_time_is_the_first_and_a_skipped_one_is_the_change(read):
    values = read(column("2021-10-31 02:30", "2021-03-28 02:30"), timezone="Europe/Oslo").values
    assert values["v"] == [utc(2021, 10, 31, 0, 30), utc(2021, 3, 28, 1)]


@pytest.mark.parametrize("setting", [{"timezone": "Mars/Olympus"}, {"encoding": "rot13"}, {"separator": '"'}])
def test_impossible_settings_are_refused(setting):
    with pytest.raises(ValidationError):
        ReadOptions(**setting)


@given(st.lists(st.integers(-(10**12), 10**12), min_size=1, max_size=8), st.sampled_from([",.", ".,", " ,", "'."]))
def test_amounts_are_read_back_under_any_marks(read, cents, marks):
    cells = [f"{amount / 100:,.2f}".translate(str.maketrans(",.", marks)) for amount in cents]
    assert read(column(*cells)).values["v"] == [amount / 100 for amount in cents]


@given(
    st.lists(st.datetimes(datetime(1900, 1, 1), datetime(2200, 1, 1)), max_size=5),
    st.sampled_from(["%d/%m/%Y %H:%M:%S.%f", "%m-%d-%Y %I:%M:%S.%f %p", "%B %d, %Y %H:%M:%S.%f", "%Y/%m/%d %X.%f"]),
)
def test_times_are_read_back_in_any_layout(read, times, layout):
    times = [*times, datetime(2020, 1, 31)]
    assert read(column(*(time.strftime(layout) for time in times))).values["v"] == [
        t.replace(tzinfo=UTC) for t in times
    ]


@pytest.mark.parametrize(
    ("rule", "spellings", "is_bulk"),
    [
        (Rule("float", decimal=".", currency="$"), ["${:,.2f}", "-${:,.2f}", "(${:,.2f})", "{:.0f}", "{:,.1f}-"], True),
        (Rule("float", decimal=".", currency="%"), ["{:.3f}%", "-{:,.1f} %", "N/A"], True),
        (Rule("float", decimal=",", currency="€"), ["{:.0f},05 €", "−1.{:03.0f},5", "1 {:03.0f}"], True),  # noqa: RUF001
        (Rule("int", decimal=".", nulls=("-1",)), ["1,{:03.0f}", "-1", "-{:.0f}"], True),
        (Rule("float", decimal="."), ["1,{:03.0f}", "{:.1f}e3"], False),
        (Rule("int", decimal=".", currency="$"), ["${:,.0f}.00"], False),
        (
            Rule("timestamp", date_order="dmy", timezone="Europe/Oslo"),
            ["31/03/2024 {1}:{2:02}", "1/2/24 0:05:09.5"],
            True,
        ),
        (Rule("timestamp"), ["Mar 25, 2024 {1}:{2:02} PM", "3/25/2024 {1}:{2:02}:59am", "3/25/2024 13:00"], True),
        (Rule("timestamp"), ["3/25/2024 24:00", "3/25/2024 {1}:00"], False),
    ],
)
def test_formatted_values_mean_in_bulk_what_they_mean_alone(rule, spellings, is_bulk):
    cells = [None, *(each.format(n * 3.3, n % 12 + 1, n % 60) for n in range(300) for each in spellings)]
    values = pa.array(["sliced off", *cells])[1:]
    assert not is_bulk or columns._parse_text(values, rule) is not None
    got, alone = columns.read_column(values, rule).to_pylist(), [read_value(cell, rule) for cell in cells]
    assert got == alone
    assert rule.type != "float" or repr(got) == repr(alone)


@pytest.mark.parametrize("odd", ["$0,123.00", "€5.00", "$1,23.00", "$1.2.3", "$"])
def test_one_misformed_number_among_many_is_refused(odd):
    with pytest.raises(columns.CellError) as refusal:
        columns.read_column(pa.array(["$1,123.00"] * 200 + [odd]), Rule("float", decimal=".", currency="$"))
    assert refusal.value.row == 200
