"""A build after a change to the data equals a build from nothing, and costs what changed."""

import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from featurestore import FeatureStore
from featurestore.engine import local
from featurestore.engine.history.events import SortedEvents
from featurestore.errors import DataError

HOUR, DAY = 3_600 * 10**6, 86_400 * 10**6
START = 1_772_668_800 * 10**6  # 2026-03-05, so that the clocks of New York change on the fourth day
KEYS, PRODUCTS = 6, 4


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr("featurestore.build.writer._SMALLEST_PIECE", 4)


def times(ticks):
    return pa.array(START + np.asarray(ticks, np.int64), pa.timestamp("us", "UTC"))


class Lake:
    """Folders of daily files, and the things that happen to them. Times are on a coarse grid, so that many tie."""

    def __init__(self, folder, seed, days=7):
        self.folder, self.random, self.day, self.files, self.ids = folder, np.random.default_rng(seed), 0, 0, 0
        self.write("products", {"product": range(PRODUCTS - 1), "category": ["a", "b", "a"]})
        for _ in range(days):
            self.add_day()

    def write(self, source, columns):
        (self.folder / source).mkdir(parents=True, exist_ok=True)
        self.files += 1
        pq.write_table(pa.table(columns), self.folder / source / f"{self.files:04}.parquet")

    def paths(self, source):
        return sorted((self.folder / source).iterdir())

    def moments(self, count, first, last):
        return self.random.integers(first * 4, (last + 1) * 4, count) * 6 * HOUR

    def events(self, count, first, last, known_on=None):
        at, random = self.moments(count, first, last), self.random
        known = at if known_on is None else np.maximum(at, self.moments(count, known_on, known_on))
        self.ids += count
        return {
            "event": np.arange(self.ids - count, self.ids),
            "key": pa.array(random.integers(KEYS, size=count), mask=random.random(count) < 0.05),
            "product": random.integers(PRODUCTS, size=count),
            "at": times(at),
            "loaded": times(known),
            "until": times(at + 2 * DAY),
            "amount": pa.array(random.integers(1, 100, count) / 10, mask=random.random(count) < 0.1),
            "gone": np.zeros(count, bool),
        }

    def rows(self, count, first, last):
        return {
            "key": self.random.integers(KEYS + 1, size=count),
            "product": self.random.integers(PRODUCTS, size=count),
            "at": times(np.sort(self.moments(count, first, last))),
            "x": self.random.normal(size=count),
            "y": self.random.integers(2, size=count),
        }

    def add_day(self):
        self.write("events", self.events(12, self.day, self.day))
        self.write("rows", self.rows(8, self.day, self.day))
        self.write(
            "prices", {"product": [self.day % PRODUCTS], "at": times([self.day * DAY]), "price": [self.day + 1.0]}
        )
        self.day += 1

    def add_late_events(self):
        self.write("events", self.events(2, 0, self.day - 1, known_on=self.random.integers(self.day)))

    def add_late_rows(self):
        self.write("rows", self.rows(2, 0, self.day - 1))

    def add_late_price(self):
        self.write("prices", {"product": [0], "at": times(self.moments(1, 0, self.day - 1)), "price": [99.0]})

    def correct_events(self):
        """New states of old events, with another key, time and amount. Some are deletions."""
        states = self.events(2, 0, self.day - 1, known_on=self.random.integers(self.day))
        self.write(
            "events", states | {"event": self.random.choice(self.ids - 2, 2), "gone": self.random.random(2) < 0.3}
        )

    def add_product(self):
        if len(self.paths("products")) == 1:
            self.write("products", {"product": [PRODUCTS - 1], "category": ["b"]})
        else:
            self.paths("products")[1].unlink()

    def some_file(self):
        return self.random.choice(self.paths(self.random.choice(["events", "events", "rows", "prices"])))

    def rewrite_file(self):
        table = pq.read_table(path := self.some_file())
        pq.write_table(table.take(self.random.permutation(len(table))[: max(len(table) - 1, 1)]), path)

    def append_to_file(self):
        path = self.paths("events")[-1]
        more = pa.table(self.events(2, self.day - 1, self.day - 1))
        pq.write_table(pa.concat_tables([pq.read_table(path), more]), path)

    def delete_file(self):
        self.some_file().unlink()

    def move_file(self):
        """To the end, where its rows win the ties that they lost."""
        self.write((path := self.some_file()).parent.name, pq.read_table(path))
        path.unlink()

    def change(self):
        late = [self.add_late_events, self.add_late_rows, self.add_late_price, self.correct_events, self.add_product]
        files = [self.rewrite_file, self.append_to_file, self.delete_file, self.move_file]
        for change in self.random.choice([self.add_day] * 4 + late + late[::3] + files, self.random.integers(1, 3)):
            change()

    def definitions(self, features, events=None, /, **settings):
        sources = {
            "rows": {"time": "at"},
            "events": {"key": "key", "time": "at", **(events or {})},
            "products": {"key": "product"},
            "prices": {"key": "product", "time": "at"},
        }
        sources = {name: {"path": str(self.folder / name), **each} for name, each in sources.items()}
        if settings.get("source") == "grid":
            sources["grid"] = {"keys_of": "events", "every": "1d", "start": "2026-03-06", "active": "2d"}
        return {
            "sources": sources,
            "features": features,
            "training_sets": {"t": {"source": "rows", "split": "none", "features": list(features), **settings}},
        }


def aggregate(agg, input="events.amount", **settings):
    return {"transform": "aggregate", "input": input, "agg": agg, **settings}


def lookup(input="events.amount", **settings):
    return {"transform": "lookup", "input": input, **settings}


LATE = {"available": "loaded"}
REVISED = {"available": "loaded", "id": "event", "deleted": "gone"}
WINDOWS = {
    "w": aggregate(["count", "sum", "last"], window=["1d", "3d"]),
    "ever": aggregate("median"),
    "before": aggregate("max", window="1d", offset="2d", where="amount > 3"),
    "newest": lookup(max_age="1d"),
    "then": lookup(offset="1d"),
    "ratio": {"transform": "formula", "expr": "w_sum_1d / w_count_3d"},
}
HOPS = {
    "category": lookup("products.category"),
    "price": lookup("prices.price"),
    "by_category": aggregate("sum", window="2d", by="category"),
    "in_a": aggregate("count", window="2d", where="category = 'a'"),
    "paid": aggregate("mean", input="price", over="events", window="3d"),
}
FITTED = {
    "spend": aggregate("sum", window="2d"),
    "spend_z": {"transform": "standardize", "input": "spend"},
    "unlisted": aggregate("mean", window="3d"),
    "filled": {"transform": "impute", "input": "unlisted"},
    "is": {"transform": "one_hot", "input": "rows.product"},
    "encoded": {"transform": "target_encode", "input": "rows.product"},
    "carried": {"transform": "fill", "input": "unlisted", "method": "forward"},
}
OUTCOME = {"transform": "outcome", "input": "events.amount", "agg": "sum", "within": "1d", "settle": "12h"}
BY_TIME = {"method": "time", "test": 0.25}
SETS = {
    "windows": (WINDOWS, {}, {"keep": ["rows.x"], "split": {"method": "random", "test": 0.3}}),
    "late": (WINDOWS, LATE | {"valid_to": "until"}, {"where": "w_count_3d > 1 and x > -1"}),
    "refreshed": (WINDOWS, LATE | {"delay": "7h", "refresh": "1d", "timezone": "America/New_York"}, {}),
    "revised": (WINDOWS, REVISED, {"split": BY_TIME}),
    "own history": (WINDOWS, REVISED, {"source": "events"}),
    "settled": (
        {"n": aggregate("count", input="events.key")},
        REVISED,
        {"source": "events", "label": "product", "settle": "1d"},
    ),
    "hops": (HOPS, {}, {}),
    "revised hops": (HOPS, REVISED, {"drop": {"missing": ["price"]}}),
    "fitted": (
        FITTED,
        LATE,
        {"label": "y", "split": {"method": "random", "test": 0.2}, "features": [n for n in FITTED if n != "unlisted"]},
    ),
    "outcome": (WINDOWS | {"next": OUTCOME}, REVISED, {"label": "next", "split": BY_TIME, "features": ["w", "ever"]}),
    "kept outcome": ({"ever": WINDOWS["ever"], "next": OUTCOME}, LATE, {"keep": ["next"], "features": ["ever"]}),
    "earlier outcomes": (
        {"next": OUTCOME, "habit": aggregate("mean", input="next", over="events", window="4d")},
        LATE,
        {"features": ["habit"]},
    ),
    "grid": (WINDOWS | {"next": OUTCOME}, LATE, {"source": "grid", "label": "next", "features": ["w"]}),
}


def outcome_of(store):
    """All that a build of the set tells, or its refusal."""
    try:
        data = store.fetch("t")
    except DataError as error:
        return {"refusal": str(error)}
    manifest = data.stored.manifest
    table = data.to_arrow(columns=[column.name for column in manifest.columns])
    assert pa.Table.from_batches(data.batches()).equals(table.drop_columns("_row"))
    facts = manifest.model_dump(include={"id", "rows", "source_rows", "row_changes", "choices", "gaps"})
    return facts | {"nulls": {each.name: each.nulls for each in manifest.columns}} | table.to_pydict()


def assert_as_from_nothing(store, definitions, folder):
    fresh = FeatureStore(folder / "fresh")
    fresh.register(definitions)
    found, expected = outcome_of(store), outcome_of(fresh)
    # The rows that a fit adds up may be divided among files in another way, which shows in its last digits.
    sums = expected.keys() & {"spend_z", "filled", "encoded"}
    assert found == expected | {name: pytest.approx(expected[name], rel=1e-12) for name in sums}
    shutil.rmtree(fresh.path)
    return found


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 6))])
@pytest.mark.parametrize("name", SETS)
def test_each_build_of_changing_data_equals_one_from_nothing(store, tmp_path, name, seed):
    (features, events, settings), lake = SETS[name], Lake(tmp_path, [seed, list(SETS).index(name)])
    store.register(definitions := lake.definitions(features, events, **settings))
    built = [store.build("t").build]
    for _ in range(8 if seed else 3):
        lake.change()
        found = assert_as_from_nothing(store, definitions, tmp_path)
        if "id" in found:
            built.append(found["id"])
    assert all(store.verify(id).problems == [] for id in (built if seed else built[-1:]))


@pytest.fixture
def joined(monkeypatch):
    """The number of rows in each join, as joins are made."""
    sizes, read_history = [], local.read_history

    def counting(nodes, rows, *rest):
        sizes.append(len(rows))
        return read_history(nodes, rows, *rest)

    monkeypatch.setattr(local, "read_history", counting)
    return sizes


@pytest.fixture
def dealt(monkeypatch):
    """The number of events that each sort reads from a snapshot's files."""
    sizes, fill = [], SortedEvents._fill
    monkeypatch.setattr(
        SortedEvents, "_fill", lambda self, *rest: sizes.append(len(self.source.frame)) or fill(self, *rest)
    )
    return sizes


@pytest.fixture
def lake(tmp_path):
    return Lake(tmp_path, 0, days=20)


def pieces_of(store, name):
    """For one column of today's build, each file with the rows that it holds."""
    manifest = store.fetch("t").stored.manifest
    group = next(each.group for each in manifest.columns if each.name == name)
    return {
        file: (piece.start, piece.stop)
        for file, piece in zip(manifest.groups[group], manifest.pieces[group], strict=True)
    }


def new_pieces(store, name, change):
    before = pieces_of(store, name)
    change()
    return [rows for file, rows in pieces_of(store, name).items() if file not in before]


def copies(store):
    return sorted((store.path / "cache" / "sorted").glob("*/*"))


@pytest.mark.parametrize("events", [{}, REVISED])
def test_a_new_day_joins_sorts_and_stores_only_that_day(store, lake, joined, dealt, events):
    store.register(lake.definitions({"w": WINDOWS["w"], "ever": WINDOWS["ever"]}, events))
    store.build("t")
    sorted_before = copies(store)
    assert (joined, dealt) == ([160], [240])
    for day in (1, 2):
        joined.clear(), dealt.clear()
        assert {start for start, _ in new_pieces(store, "ever", lake.add_day)} <= {152 + 8 * day, 156 + 8 * day}
        assert (joined, dealt) == ([8], [12 * day])
    assert copies(store) == sorted_before


def test_once_much_has_been_appended_a_new_sorted_copy_replaces_the_old(store, lake):
    store.register(lake.definitions({"w": WINDOWS["w"]}))
    store.build("t")
    before = copies(store)
    for _ in range(6):
        lake.add_day()
    store.build("t")
    assert len(after := copies(store)) == len(before) == 1
    assert after != before


def test_a_late_event_recomputes_the_piece_of_the_rows_that_see_it(store, lake):
    store.register(lake.definitions({"n": aggregate("count", window="1h")}))
    rows = pq.read_table(lake.folder / "rows")

    def add(key):
        event = lake.events(1, 0, 0) | {"key": [key], "amount": [1.0]}
        lake.write("events", event | {"at": times([rows["at"][130].value - START - 1])})

    assert new_pieces(store, "n", lambda: add(99)) == []
    # The 160 rows are cut in halves towards the end.
    assert new_pieces(store, "n", lambda: add(rows["key"][130].as_py())) == [(120, 140)]


def test_a_correction_changes_nothing_for_rows_that_came_before_it(store, lake, joined):
    store.register(lake.definitions(WINDOWS, REVISED))
    store.build("t")
    joined.clear()
    correction = lake.events(3, 0, 19, known_on=20) | {"event": [0, 100, 200]}
    assert new_pieces(store, "ever", lambda: lake.write("events", correction)) == []
    assert joined == [0]


def test_an_event_that_loses_its_looked_up_key_leaves_the_rows_that_counted_it(store, tmp_path):
    lake = Lake(tmp_path, 0, days=0)
    lake.add_product()  # products 1 and 3 are now of one category
    lake.write("events", lake.events(2, 0, 0) | {"product": [1, 3], "amount": [1.0, 10.0]})
    lake.write("rows", lake.rows(1, 1, 1) | {"product": [1]})
    lake.write("prices", {"product": [1], "at": times([0]), "price": [1.0]})
    store.register(lake.definitions({name: HOPS[name] for name in ("category", "by_category")}))
    assert store.fetch("t").to_arrow()["by_category"].to_pylist() == [11]
    lake.paths("products")[1].unlink()
    assert store.fetch("t").to_arrow()["by_category"].to_pylist() == [1]


def test_a_fit_on_history_reads_the_stored_column_and_joins_only_the_new_rows(store, lake, joined, tmp_path):
    features = {name: FITTED[name] for name in ("spend", "spend_z")}
    store.register(definitions := lake.definitions(features, split={"method": "random", "test": 0.2}))
    store.build("t")
    joined.clear()
    lake.add_day()
    store.build("t")
    assert joined == [8]
    assert_as_from_nothing(store, definitions, tmp_path)


def test_a_formula_is_stored_only_for_new_rows_even_when_old_ones_have_gone(store, tmp_path):
    lake = Lake(tmp_path, 0, days=1)
    store.register(definitions := lake.definitions({"double": {"transform": "formula", "expr": "rows.x * 2"}}))
    assert new_pieces(store, "double", lake.add_day) == [(8, 16)]
    assert new_pieces(store, "double", lambda: (lake.paths("rows")[0].unlink(), lake.add_day())) == [(8, 16)]
    assert_as_from_nothing(store, definitions, tmp_path)


def test_a_grid_that_gains_a_step_joins_only_the_rows_of_that_step(store, lake, joined):
    store.register(lake.definitions({"ever": WINDOWS["ever"]}, source="grid"))
    before = store.build("t").rows["train"]
    assert new_pieces(store, "ever", lake.add_day) == [(before, after := store.build("t").rows["train"])]
    assert 0 < joined[-1] == after - before <= KEYS


def test_many_small_pieces_are_merged(store, tmp_path, monkeypatch):
    monkeypatch.setattr("featurestore.build.writer._SMALLEST_PIECE", 1_000)
    monkeypatch.setattr("featurestore.build.predecessor._PIECES_TO_MERGE", 4)
    lake = Lake(tmp_path, 0, days=1)
    store.register(definitions := lake.definitions({"n": aggregate("count")}))
    assert [new_pieces(store, "n", lake.add_day) for _ in range(4)] == [[(8, 16)], [(16, 24)], [(24, 32)], [(0, 40)]]
    assert_as_from_nothing(store, definitions, tmp_path)


@pytest.mark.parametrize(
    ("source", "fault", "message"),
    [
        ("events", lambda lake: lake.events(1, 30, 30) | {"at": pa.nulls(1, times([]).type)}, "1 row with no `time`"),
        ("events", lambda lake: lake.events(1, 30, 30) | {"event": [3]}, "differing rows with the same `id`"),
        ("events", lambda lake: lake.events(1, 30, 30) | {"event": pa.nulls(1, pa.int64())}, "`id` is NULL"),
        ("products", lambda lake: {"product": [77, 77], "category": ["a", "b"]}, "repeats 1 key"),
    ],
)
def test_faulty_new_events_are_refused_though_no_row_sees_them(store, lake, source, fault, message):
    store.register(lake.definitions({"w": WINDOWS["w"], "category": HOPS["category"]}, {"id": "event"}))
    store.build("t")
    lake.write(source, fault(lake))
    with pytest.raises(DataError, match=message):
        store.build("t")


def test_a_join_that_no_longer_matches_any_key_is_refused(store, lake):
    store.register(lake.definitions({"n": aggregate("count", window="1h", offset="900d")}))
    store.build("t")
    for path in lake.paths("events"):
        path.unlink()
    lake.write("events", lake.events(1, 0, 0) | {"key": [99]})
    with pytest.raises(DataError, match="no row's key is in the source"):
        store.build("t")


@pytest.mark.parametrize("area", ["columns", "plans", "manifests", "cache/sorted"])
def test_whatever_is_damaged_in_the_last_build_is_computed_again(store, lake, tmp_path, area):
    store.register(definitions := lake.definitions({name: FITTED[name] for name in ("spend", "spend_z")}))
    store.build("t")
    for path in (path for path in (store.path / area).rglob("*") if path.is_file()):
        path.write_bytes(path.read_bytes()[:-9])
    lake.add_day()
    assert "id" in assert_as_from_nothing(store, definitions, tmp_path)


def test_a_busy_key_in_little_memory_is_extended_piece_by_piece(store, lake, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "featurestore.engine.history.events._BYTES_PER_EVENT", store._backend.settings.memory_limit // 40
    )
    store.register(definitions := lake.definitions(WINDOWS, REVISED))
    store.build("t")
    for change in (lake.add_day, lake.correct_events, lake.add_late_events):
        change()
    assert "id" in assert_as_from_nothing(store, definitions, tmp_path)
