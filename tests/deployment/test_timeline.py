"""A timeline's windows hold the states that a scan of them all would find, however the states came to be there."""

import random

import pytest

from featurestore.deployment.online.layout import AVAILABLE, CLOCKS, ID, REPLACED, TIME
from featurestore.deployment.online.timeline import States, Timeline
from featurestore.deployment.online.windows import Window
from featurestore.expr.arrow import HIGHEST

VALUE = len(CLOCKS)


@pytest.mark.parametrize("seed", range(5))
def test_windows_equal_a_scan_after_small_and_large_changes(seed, monkeypatch):
    monkeypatch.setattr("featurestore.deployment.online.timeline._FAN_OUT", 3)
    chance, positions, events = random.Random(seed), iter(range(2**80, 2**81)), {}

    def states_of(id):
        known = sorted(chance.sample(range(100), chance.choice([1, 1, 2])))
        return tuple(
            (chance.randrange(50), since, next(positions), until, id, chance.choice([None, *range(-9, 9)]))
            for since, until in zip(known, [*known[1:], HIGHEST], strict=True)
        )

    timeline = Timeline(States([()] * (VALUE + 1)))
    for _ in range(60):
        changed = {id: states_of(id) for id in chance.sample(range(80), chance.choice([1, 2, 2, 2, 30]))}
        timeline.put(changed)
        events |= changed
        start, end, as_of, own = (
            chance.randrange(25),
            chance.randrange(25, 51),
            chance.randrange(150),
            chance.randrange(80),
        )
        expected = [
            state[VALUE]
            for state in sorted(state for states in events.values() for state in states)
            if start <= state[TIME] < end and state[AVAILABLE] <= as_of < state[REPLACED]
            if state[ID] != own and state[VALUE] is not None
        ]
        window = Window(timeline.spans(start, end, as_of, own), VALUE)
        assert (window.values(), window.count, window.whole_sum()) == (expected, len(expected), sum(expected))
