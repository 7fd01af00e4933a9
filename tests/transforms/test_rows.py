"""Formulas, text, dates and a user's own function."""

import numpy as np
import pandas as pd
import pytest

from featurestore.errors import LeakError, UnsuitableError


def same_text(fitted, expected):
    return fitted.columns[0].to_pylist() == [None if pd.isna(value) else value for value in expected]


def test_a_formula_matches_pandas(run, matches, penguins):
    fitted = run("formula", penguins, expr="penguins.year / sample + case when sex = 'male' then bill else 0 end")
    matches(fitted.columns, penguins.year / penguins["sample"] + penguins.bill.where(penguins.sex == "male", 0))


@pytest.mark.parametrize(("part", "index"), [(1, 0), (6, 5), (-1, -1)])
def test_split_text_matches_pandas(part, index, run, penguins):
    fitted = run("split_text", penguins, "comments", separator=" ", part=part)
    assert same_text(fitted, penguins.comments.str.split(" ").str[index])


def test_extract_matches_pandas(run, penguins):
    assert same_text(
        run("extract", penguins, "comments", pattern=r"for (\w+)"), penguins.comments.str.extract(r"for (\w+)")[0]
    )


def test_join_text_matches_pandas(run, penguins):
    fitted = run("join_text", penguins, ["sex", "year"], separator="/")
    assert same_text(fitted, penguins.sex + "/" + penguins.year.astype(str))


@pytest.mark.parametrize("timezone", ["UTC", "Pacific/Chatham"])
def test_date_parts_match_pandas(timezone, run, matches, penguins):
    parts = ["year", "quarter", "month", "day", "day_of_week", "day_of_year", "hour", "minute", "second"]
    local = penguins.laid.dt.tz_convert(timezone).dt
    fitted = run("date_parts", penguins, "laid", parts=[*parts, "week"], timezone=timezone)
    assert fitted.columns.column_names == [*parts, "week"]
    matches(fitted.columns, np.column_stack([*(getattr(local, part) for part in parts), local.isocalendar().week]))


def test_cyclical_goes_round_once_in_a_period(run, matches):
    fitted = run("cyclical", {"hour": [0, 6, 12, 24, None]}, "hour", period=24)
    assert fitted.columns.column_names == ["sin", "cos"]
    matches(fitted.columns, [[0, 1], [1, 0], [0, -1], [0, 1], [np.nan, np.nan]])


def test_a_function_of_the_row_is_run(run, module, penguins):
    fitted = run("python", penguins, "sex", function=module("x.str.title()"), type="string")
    assert same_text(fitted, penguins.sex.str.title())


@pytest.mark.parametrize(
    "result", ["x - x.mean()", "x.rank()", "x.shift()", "x.ffill()", "x / x.max()", "x.fillna(x.median())"]
)
def test_a_function_of_other_rows_is_refused(result, run, module, penguins):
    with pytest.raises(LeakError, match=r"own_features:compute .* its own row alone"):
        run("python", penguins, "mass", function=module(result))


@pytest.mark.parametrize("result", ["x.fillna(x.median())", "x.clip(upper=x.median())"])
def test_a_statistic_that_changes_one_odd_row_is_refused(result, run, module):
    with pytest.raises(LeakError):
        run("python", {"x": [5.0, None, 5.0, 9.0, *[5.0] * 96]}, "x", function=module(result))


def test_group_gives_a_column_for_each_statistic(run):
    data, train = {"x": [1, 3, 8, 0], "k": ["a", "a", "b", "new"]}, [True, True, True, False]
    found = run("group", data, "x", train=train, by="k", agg=["mean", "count", "range"]).columns
    assert found.to_pydict() == {"mean": [2, 2, 8, 4], "count": [2, 2, 1, 0], "range": [2, 2, 0, 7]}
    with pytest.raises(UnsuitableError, match="types int and string"):
        run("group", data, "k", by="x", agg=["min", "count"])
