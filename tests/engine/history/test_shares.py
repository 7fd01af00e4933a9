"""However the work is divided, and whichever events are skipped, rows get the reference's answers in their order."""

from random import Random

import pytest

from featurestore.engine.history import events, join, kernel
from tests.engine.history.reference import Case

WINDOWS = (7, None, 40, 1)


def random_case(type, values, **settings):
    random = Random(0)

    def event():
        time = random.randrange(100)
        known, ok = time + random.choice([0, 0, 0, 9]), random.random() < 0.7
        return {"k": random.randrange(12), "t": time, "known": known, "ok": ok, "v": random.choice([*values, None])}

    rows = [{"k": random.randrange(14), "t": random.choice([*range(110), None])} for _ in range(40)]
    return Case(rows, [event() for _ in range(300)], type, **settings)


@pytest.mark.parametrize("share_worth_copying", [0, 1])
@pytest.mark.parametrize("settings", [{}, {"late": True}, {"filtered": True}])
@pytest.mark.parametrize(
    ("type", "values"), [("float", [-1.5, 0.25, 8.0]), ("bool", [True, False]), ("string", ["a", "bb", ""])]
)
def test_shares_and_excerpts_change_no_answer(resources, monkeypatch, type, values, settings, share_worth_copying):
    monkeypatch.setattr(kernel, "_SHARE_WORTH_COPYING", share_worth_copying)
    monkeypatch.setattr(events, "_BUCKET_EVENTS", 200)
    monkeypatch.setattr(join, "_SHARE_ROWS", 2)
    monkeypatch.setattr(join, "_BLOCK_ROWS", 8)
    case, aggs = random_case(type, values, **settings), ["lookup", "count", "first", "max"]
    found = case.read(resources, aggs, WINDOWS)
    for agg in aggs:
        for window in WINDOWS:
            name = f"{agg} {window}"
            assert found.columns[name].to_pylist() == [case.expected(row, agg, window) for row in case.rows]
            assert found.empty[name].tolist() == [not case.visible(row, agg, window) for row in case.rows]
