from collections import Counter
from datetime import datetime, timedelta

import pyarrow as pa
import pytest

from featurestore import FeatureStoreError
from featurestore.build.splits import hash_positions, hash_values

X = {"features": ["rows.x"]}
DAYS = {"x": list(range(10)), "t": [datetime(2026, 3, 1) + timedelta(days=n) for n in range(10)]}
TIMED = {"sources": {"rows": {"time": "t"}}}


def splitmix64(state, step):
    x = (state + (step + 1) * 0x9E3779B97F4A7C15) % 2**64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return x ^ x >> 31


def initials(table):
    return "".join({"train": ".", "validation": "v", "test": "T"}[name] for name in table["_split"])


def test_the_hash_is_splitmix64():
    assert splitmix64(0, 0) == 0xE220A8397B1DCDAF  # the generator's first output from state 0
    assert hash_positions(3, 6, seed=9).tolist() == [splitmix64(splitmix64(0, 9), row) for row in (3, 4, 5)]


def test_a_value_hashes_alike_as_an_integer_and_as_text():
    assert hash_values(pa.table({"k": [7, None]}), 0).tolist() == hash_values(pa.table({"k": ["7", None]}), 0).tolist()


def test_a_random_split_follows_the_hash_of_each_position(fetch):
    table = fetch({"x": list(range(500))}, **X, split={"method": "random", "test": 0.3, "validation": 0.1, "seed": 4})
    shares = [splitmix64(splitmix64(0, 4), row) / 2**64 for row in range(500)]
    assert table["_split"] == ["test" if u < 0.3 else "validation" if u < 0.4 else "train" for u in shares]


def test_neither_appending_nor_filtering_moves_a_row(fetch):
    def sides(count, **more):
        table = fetch({"x": list(range(count))}, **X, split={"method": "random"}, **more)
        return dict(zip(table["x"], table["_split"], strict=True))

    assert sides(100, where="x % 3 = 0").items() < sides(100).items() < sides(300).items()


def test_by_keeps_a_group_on_one_side_wherever_its_rows_are(fetch):
    def sides(groups):
        table = fetch({"x": groups}, **X, split={"method": "random", "test": 0.5, "by": "x"})
        return set(zip(table["x"], table["_split"], strict=True))

    groups = [f"g{n % 40}" for n in range(200)] + [None, None]
    assert sides(groups) == sides(groups[::-1])
    assert len(sides(groups)) == 41
    assert {side for _, side in sides(groups)} == {"train", "test"}


def test_stratify_gives_each_class_its_exact_share(fetch):
    rows = {"x": list(range(100)), "y": ["rare"] * 10 + ["common"] * 90}
    table = fetch(rows, **X, label="y", split={"method": "random", "test": 0.2, "validation": 0.1, "stratify": True})
    counts = Counter(zip(table["y"], table["_split"], strict=True))
    assert [counts[y, side] for y in ("rare", "common") for side in ("train", "validation", "test")] == [
        7,
        1,
        2,
        63,
        9,
        18,
    ]


def test_stratify_with_by_shares_out_whole_groups(fetch):
    rows = {"x": [n // 3 for n in range(60)], "y": [n // 3 < 5 for n in range(60)]}
    table = fetch(rows, **X, label="y", split={"method": "random", "stratify": True, "by": "x"})
    assert Counter(y for y, side in zip(table["y"], table["_split"], strict=True) if side == "test") == {
        True: 3,
        False: 9,
    }
    assert len(set(zip(table["x"], table["_split"], strict=True))) == 20


@pytest.mark.parametrize(
    ("split", "expected", "kept"),
    [
        ({"test": "2026-03-08"}, ".......TTT", range(10)),
        ({"test": 0.2, "validation": 0.3}, ".....vvvTT", range(10)),
        ({"test": "2026-03-09T01:00:00+01:00", "validation": 0.1}, ".......vTT", range(10)),
        ({"test": "2026-03-09", "validation": "2026-03-05", "gap": "2d"}, "..vvTT", [0, 1, 4, 5, 8, 9]),
    ],
)
def test_a_time_split_puts_a_boundary_row_on_the_later_side(fetch, split, expected, kept):
    table = fetch(DAYS, **X, **TIMED, split={"method": "time", **split})
    assert (initials(table), table["x"]) == (expected, list(kept))


def test_rows_at_one_time_are_not_parted(fetch):
    rows = {"x": [0, 1, 2, 3], "t": [DAYS["t"][n] for n in (1, 0, 1, 1)]}
    assert initials(fetch(rows, **X, **TIMED, split={"method": "time", "test": 0.25})) == "T.TT"


def test_the_default_split_depends_on_the_label_and_the_time(fetch):
    rows = DAYS | {"y": [0, 1] * 5}
    assert initials(fetch(rows, **X, split=None)) == "." * 10
    assert initials(fetch(rows, **X, **TIMED, label="y", split=None)) == "........TT"
    assert fetch(rows, **X, label="y", split=None) == fetch(rows, **X, label="y", split={"method": "random"})


def test_a_split_column_may_be_typed_carelessly_or_computed(fetch):
    assert initials(fetch({"x": [1, 2, 3], "p": ["Train", " test", "VALIDATION"]}, **X, split={"column": "p"})) == ".Tv"
    side = {"side": {"transform": "formula", "expr": "case when rows.x > 1 then 'test' else 'train' end"}}
    assert initials(fetch({"x": [1, 2]}, side, **X, split={"column": "side"})) == ".T"


@pytest.mark.parametrize(
    ("rows", "settings", "words"),
    [
        ("x,p\n1,train\n2,dev\n3,\n", {"split": {"column": "p"}}, "has 'dev', None in 2 rows"),
        ("x,p\n1,test\n", {"split": {"column": "p"}}, "the train split is empty: of 1 row, 1 are in test"),
        ("x,p\n1,train\n", {"split": {"column": "p"}, "where": "x > 5"}, "`where` removed 1"),
        ("x,y\n1,\n2,1\n3,\n", {"label": "y"}, "'y' is NULL in 2 rows. To leave them out, set `where: y is not null`"),
        ("x,t\n1,\n2,2026-01-01\n", TIMED | {"where": "x < 9"}, "`where: (x < 9) and t is not null`"),
        ("x\n1\n", {"split": {"method": "time"}}, "needs a `time`"),
        ("x\n1\n", {"where": "x + 1"}, "must be true or false"),
        ("x\n1\n", {"label": "y"}, "'y' is neither a column"),
    ],
)
def test_rows_that_cannot_be_split_are_refused_with_the_cause(store, fetch, rows, settings, words):
    with pytest.raises(FeatureStoreError) as caught:
        fetch(rows, **X, **settings)
    assert words in str(caught.value)
    assert store.list("builds") == []


def test_a_fitted_feature_cannot_choose_the_rows(define):
    with pytest.raises(FeatureStoreError, match="'z' is fitted on the train rows"):
        define("x\n1\n", {"z": {"transform": "standardize", "input": "rows.x"}}, where="z > 0")


@pytest.mark.parametrize("zone", ["Europe/Oslo", "America/Lima"])
def test_a_time_written_with_no_offset_is_in_its_sources_zone(fetch, zone):
    rows, sources = "x,t\n0,2026-10-30\n1,2026-10-31\n2,2026-11-01\n", {"rows": {"time": "t", "timezone": zone}}
    is_last = {"is_last": {"transform": "formula", "expr": "rows.t = '2026-11-01'"}}
    table = fetch(
        rows, is_last, sources=sources, where="t >= '2026-10-31'", split={"method": "time", "test": "2026-11-01"}
    )
    assert (initials(table), table["is_last"]) == (".T", [False, True])


def test_a_boundary_past_the_data_gets_a_warning(fetch, caplog):
    fetch(DAYS, **X, **TIMED, split={"method": "time", "test": "2030-01-01"})
    assert "t@1 has no test rows" in caplog.text
