"""The thread budget is a cap, however the work nests."""

import threading
import time
import weakref
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest

from featurestore import Feature, FeatureStore, Source, TrainingSet
from featurestore import threads as budgets
from featurestore.storage import files
from featurestore.threads import ThreadBudget


@pytest.mark.parametrize("count", [1, 2, 3])
def test_nested_work_keeps_its_order_and_uses_just_the_budget(count):
    threads = set()

    def leaf(number):
        threads.add(threading.get_ident())
        time.sleep(0.002)
        return number

    def branch(tens):
        with budget.start(leaf, tens) as first:
            return [*budget.map_ahead(leaf, range(tens + 1, tens + 5)), first.result()]

    with ThreadBudget(count) as budget:
        found = budget.map(branch, range(0, 80, 10))
    assert found == [[tens + 1, tens + 2, tens + 3, tens + 4, tens] for tens in range(0, 80, 10)]
    assert len(threads) == count


def test_started_work_overlaps_the_callers():
    meeting = threading.Barrier(2, timeout=10)
    with ThreadBudget(2) as budget:
        pending = budget.start(meeting.wait)
        assert {meeting.wait(), pending.result()} == {0, 1}


@pytest.mark.parametrize("count", [1, 2])
def test_the_first_failure_is_raised_and_the_rest_is_dropped(count):
    started = []

    def fail(number):
        started.append(number)
        time.sleep(0.005)
        raise ValueError(number)

    with ThreadBudget(count) as budget, pytest.raises(ValueError, match=r"^0$"):
        budget.map(fail, range(1000))
    assert len(started) < 1000


def test_work_that_the_caller_took_over_is_not_kept_by_a_busy_helper():
    class Batch:
        pass

    release, batch = threading.Event(), Batch()
    alive = weakref.ref(batch)
    with ThreadBudget(2) as budget:
        budget.start(release.wait)
        budget.start(id, batch).result()
        del batch
        is_freed = alive() is None
        release.set()
    assert is_freed


def test_ctrl_c_interrupts_the_helpers():
    stopped, main, meeting = threading.Event(), threading.get_ident(), threading.Barrier(2, timeout=10)

    def work(_):
        meeting.wait()
        if threading.get_ident() == main:
            raise KeyboardInterrupt
        stopped.wait(10)

    with ThreadBudget(2, stopped.set) as budget, pytest.raises(KeyboardInterrupt):
        budget.map(work, range(2))
    assert stopped.is_set()


@pytest.mark.parametrize("threads", [1, 2])
def test_the_setting_caps_the_threads_at_work_in_a_store(tmp_path, monkeypatch, threads):
    """Notes the threads in each piece of work that a budget runs. Staging's only wait for the disk."""
    monkeypatch.setattr("featurestore.engine.frame.PART_ROWS", 1_000)
    at_work, most, start = Counter(), [], ThreadBudget.start

    def watched(budget, work, *arguments):
        def run():
            at_work[me := threading.get_ident()] += 1
            most.append(len({threading.main_thread().ident, *(+at_work.copy())}))
            time.sleep(0.002)
            try:
                return work(*arguments)
            finally:
                at_work[me] -= 1

        return start(budget, work, *arguments) if budget.count == files._WAITING_THREADS else start(budget, run)

    monkeypatch.setattr(ThreadBudget, "start", watched)
    random = np.random.default_rng(0)
    rows = {"k": random.integers(50, size=100_000), "x": random.random(100_000), "y": random.integers(2, size=100_000)}
    pyarrow.csv.write_csv(pa.table(rows), path := tmp_path / "rows.csv")
    features = [Feature(agg, transform="group", input="rows.x", by="rows.k", agg=agg) for agg in ("mean", "median")]
    store = FeatureStore(tmp_path / "store", threads=threads, tracking="off")
    store.register(
        Source("rows", path=path), *features, TrainingSet("t", source="rows", features=["mean", "median"], label="y")
    )
    store.fetch("t").write(tmp_path / "t.csv")
    store.profile("t"), store.rank("t"), store.verify()
    assert max(most, default=1) == threads


def test_no_other_module_has_a_pool_of_its_own():
    budget = Path(budgets.__file__)
    pools = {path.name for path in budget.parent.rglob("*.py") if "PoolExecutor" in path.read_text("utf-8")}
    # MLflow's worker is a program of its own, which imports nothing from this package.
    assert pools - {"worker.py"} == {budget.name}
