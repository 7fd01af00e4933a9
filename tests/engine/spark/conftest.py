import os

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from featurestore import FeatureStore
from featurestore.errors import FeatureStoreError

START, HOUR = 1_767_225_600 * 10**6, 3_600 * 10**6
ROWS, EVENTS = 9_000, 6_000


@pytest.fixture(scope="session")
def spark():
    """Two executors, each a process of its own."""
    pyspark = pytest.importorskip("pyspark")
    from featurestore.engine.spark.session import open_session

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SPARK_HOME", pyspark.__path__[0])
        before = {name: os.environ.get(name) for name in ("PYSPARK_PYTHON", "SPARK_LOCAL_IP")}
        session = open_session(None, "local-cluster[2,1,2048]")
        assert before == {name: os.environ.get(name) for name in before}
        yield session
        session.stop()


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """Rows and events in several files, one of each with narrower types. Times tie, and any column may be NULL."""
    folder, random = tmp_path_factory.mktemp("data"), np.random.default_rng(0)

    def gapped(values, share=0.05):
        return pa.array(values, mask=random.random(len(values)) < share)

    def words(count, *choices):
        return gapped(random.choice(choices, count))

    def times(hours):
        return pa.array(START + hours * HOUR, pa.timestamp("us", "UTC"))

    def write(name, table, ends):
        (folder / name).mkdir()
        for number, (start, stop) in enumerate(zip([0, *ends], [*ends, len(table)], strict=True)):
            piece = table[start:stop]
            piece = piece.set_column(0, "user", piece["user"].cast(pa.int32())) if number else piece
            pq.write_table(piece, folder / name / f"part-{number}.parquet")

    x = random.lognormal(1, 0.8, ROWS)
    rows = {
        "user": gapped(random.integers(300, size=ROWS), 0.01),
        "id": np.arange(ROWS),
        "at": times(random.integers(2_000, size=ROWS)),
        "x": gapped(x),
        "z": random.normal(1e6, 1, ROWS),
        "flat": np.full(ROWS, 0.1),
        "n": gapped(random.integers(-20, 20, ROWS)),
        "flag": gapped(random.random(ROWS) < 0.4),
        "day": gapped(random.integers(20_000, 20_400, ROWS).astype("datetime64[D]")),
        "city": words(ROWS, "Oslo", "Lima", "Köln", "Baku", "oslo"),
        "code": words(ROWS, *(f"{letter}-{digit}" for letter in "abcdef" for digit in range(9))),
        "tags": pa.array([list(random.choice(list("pqrs"), size)) for size in random.integers(4, size=ROWS)]),
        "part": random.choice(["train", " Train", "validation", "test"], ROWS),
        "kind": random.choice(["a", "b", "c"], ROWS, p=[0.7, 0.2, 0.1]),
        "y": (random.random(ROWS) < x / 10).astype(np.int64),
    }
    write("rows", pa.table(rows), [6_000])
    hours = random.integers(-100, 2_000, EVENTS)
    events = {
        "user": gapped(np.where(random.random(EVENTS) < 0.2, 7, random.integers(280, size=EVENTS)), 0.01),
        "at": times(hours),
        "known": times(hours + random.integers(30, size=EVENTS)),
        "amount": gapped(random.integers(100, size=EVENTS) / 4),
        "shop": words(EVENTS, "north", "south", "east"),
    }
    write("events", pa.table(events), [1_000, 3_500])
    (folder / "cities.csv").write_text("city,founded\nOslo,1040\nLima,1535\nKöln,50\n", encoding="utf-8")
    return folder


@pytest.fixture
def sources(data):
    return {
        "rows": {"path": str(data / "rows"), "time": "at"},
        "events": {"path": str(data / "events"), "key": "user", "time": "at", "available": "known"},
        "cities": {"path": str(data / "cities.csv"), "key": "city"},
    }


class Engines:
    """A store on each engine, with the same definitions."""

    def __init__(self, folder, session, sources):
        self.local, self.spark = FeatureStore(folder / "local"), FeatureStore(folder / "spark", spark=session)
        self.sources = sources

    def define(self, features=None, /, **settings):
        described = {"source": "rows", "features": list(features or {}), **settings}
        for store in (self.local, self.spark):
            store.register({"sources": self.sources, "features": features, "training_sets": {"t": described}})

    def agree(self, name="t"):
        """Build on both, check that the results are the same, and give Spark's."""
        want, got = self.local.fetch(name), self.spark.fetch(name)
        theirs, ours = want.stored.manifest, got.stored.manifest
        assert (theirs.engine, ours.engine) == ("duckdb", "spark")
        assert (ours.rows, ours.row_changes, ours.gaps) == (theirs.rows, theirs.row_changes, theirs.gaps)
        assert ours.sources == theirs.sources
        assert ours.choices["split"] == theirs.choices["split"]
        names = [column.name for column in theirs.columns]
        self.assert_same(got.to_arrow(columns=names), want.to_arrow(columns=names))
        return got

    def refusal(self):
        """The error that both engines must raise."""
        errors = []
        for store in (self.local, self.spark):
            with pytest.raises(FeatureStoreError) as caught:
                store.build("t")
            errors.append((caught.type, str(caught.value)))
        assert errors[1] == errors[0]
        return errors[1][1]

    @staticmethod
    def assert_same(got, want):
        assert got.column_names == want.column_names
        for name in want.column_names:
            assert got[name].type == want[name].type, name
            if pa.types.is_floating(want[name].type):
                np.testing.assert_allclose(got[name], want[name], rtol=1e-6, atol=1e-6, err_msg=name)
            else:
                assert got[name].equals(want[name]), name


@pytest.fixture
def engines(tmp_path, spark, sources):
    return Engines(tmp_path, spark, sources)
