"""The features to try: first a broad few of each kind, and then more that are like those which helped."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import combinations
from typing import Any

from featurestore.analysis.discovery.definitions import Candidate, Series, identifier, literal
from featurestore.analysis.discovery.reach import MOST_GROUPS, WINDOWS, Events, Field, Reach
from featurestore.expr.arrow import Floats
from featurestore.expr.nodes import TEMPORAL

# Candidates that the leak rules accept or refuse together.
Family = list[Candidate]

_MOST_CLASSES = 5
_TELLING_VALUES = 9
_COMMON_VALUES = 4
# How many of the best so far are varied, and how many are combined in pairs.
_VARIED, _PAIRED = 6, 8


class Candidates:
    """`classes` are the label's, commonest first, unless it is a quantity or a flag."""

    def __init__(self, reach: Reach, classes: Sequence[Any]) -> None:
        self._reach, self._namer, self._classes = reach, reach.namer, classes
        self._events = list(reach.events())
        self._fields = [*reach.fields, *reach.second_lookups()]
        self._numbers = [each.candidate for each in self._fields if each.is_number and each.type != "bool"]
        self._categories = [each.candidate for each in reach.fields if each in reach.groups]
        self._own_keys: dict[Series, Sequence[Field]] = {}

    def broad(self, residuals: Floats) -> Iterator[Family]:
        """The likeliest come first, in case time runs out."""
        reach = self._reach
        yield from self._like_the_label()
        yield from map(self._encodings, self._fields)
        for events in self._events:
            yield from self._history(events)
            yield from (self._by_value(events, *each) for each in events.common_values(_COMMON_VALUES))
        for by in dict.fromkeys([*reach.keys, *combinations(reach.groups[:MOST_GROUPS], 1)]):
            for events in reach.own_events(by):
                yield from self._past_labels(events)
                yield from self._history(events)
        yield from self._by_telling_values(residuals)

    def around(self, best: Sequence[Candidate], residuals: Floats) -> Iterator[Family]:
        """Variations and combinations of the `best` so far."""
        aggregates = [each for each in best if each.series][:_VARIED]
        yield from map(self._variations, aggregates)
        yield from self._by_telling_values(residuals)
        keys = dict.fromkeys(key for each in best if each.series for key in self._own_keys.get(each.series, ()))
        for pair in combinations([*dict.fromkeys([*keys, *self._reach.groups])][:4], 2) if keys else ():
            for events in self._reach.own_events(pair):
                yield from self._past_labels(events)
        read = list(dict.fromkeys(part for each in best for part in (each, *each.reads)))
        numbers = [each for each in read if each in self._numbers or each.series][:_PAIRED]
        categories = [each for each in read if each in self._categories][: _PAIRED // 2]
        yield from (self._arithmetic(*pair) for pair in combinations(numbers, 2))
        yield from (self._cross(*pair) for pair in combinations(categories, 2))
        plain = [each for each in numbers if not each.series][: _PAIRED // 2]
        yield from (self._by_group(number, category) for number in plain for category in categories)

    def _encodings(self, field: Field) -> Family:
        """A column as a model can take it."""
        column, namer = field.candidate, self._namer
        if field.is_number:
            return [column]
        if field.type in TEMPORAL:
            zone = self._reach.source(field.source).timezone
            parts = {"weekday": "day_of_week", "month": "month"} | ({"hour": "hour"} if field.type != "date" else {})
            settings = {"transform": "date_parts", "input": column.name, "timezone": None if zone == "UTC" else zone}
            return [
                namer.feature(f"{column.stem}_{name}", [column], **settings, parts=[part])
                for name, part in parts.items()
            ]
        if not field.is_category or (field in self._reach.values and field not in self._reach.groups):
            return []
        count = namer.feature(f"{column.stem}_frequency", [column], transform="count_encode", input=column.name)
        return [self._target_encoding(column), count]

    def _target_encoding(self, column: Candidate) -> Candidate:
        settings = {"transform": "target_encode", "input": column.name, "classes": len(self._classes) > 2 or None}
        return self._namer.feature(f"{column.stem}_target", [column], **settings)

    def _series(self, events: Events, value: Candidate, *, is_number: bool) -> Series:
        source, by = events.source.name, {name: each.candidate.stem for name, each in events.by.items()}
        is_own, is_plain = events.source == self._reach.own, list(by) == list(by.values())
        is_key = is_plain and tuple(by) == self._reach.source(events.source).key
        settings = {
            "input": value.name,
            "over": None if value.name.startswith(f"{source}.") else source,
            "by": None if is_key else list(by) if is_plain else by,
        }
        series = Series(
            stem="_".join([source, *(() if is_key else ("by", *by.values()))]),
            value=value.stem or value.name,
            source=self._reach.source(events.source),
            settings=settings,
            reads=(value, *(each.candidate for each in events.by.values())),
            windows=events.windows,
            is_number=is_number,
        )
        if is_own:
            self._own_keys[series] = list(events.by.values())
        return series

    def _rows_of(self, events: Events) -> Series:
        """The events as things to count. Their key is a value that none of them lacks."""
        name, field = next(iter(events.by.items()))
        is_looked_up = events.source == self._reach.own != field.source
        key = field.candidate if is_looked_up else self._namer.column(events.source.name, name)
        return self._series(events, key, is_number=False)

    def _history(self, events: Events) -> Iterator[Family]:
        aggregate, windows = self._namer.aggregate, events.windows
        yield self._counts(self._rows_of(events))
        middle = windows[len(windows) // 2]
        for field in events.fields:
            series = self._series(events, field.candidate, is_number=field.is_number)
            if field.is_number:
                means = [aggregate(series, "mean", window) for window in (windows[len(windows) // 3], windows[-1])]
                yield [*means, aggregate(series, "sum", middle)]
            elif field.is_category and not field.candidate.settings:
                yield [aggregate(series, "count_distinct", middle)]

    def _counts(self, series: Series) -> Family:
        counts = [self._namer.aggregate(series, "count", window) for window in series.windows]
        return [*counts, self._namer.aggregate(series, "time_since_last")] if series.windows[0] else counts

    def _by_telling_values(self, residuals: Floats) -> Iterator[Family]:
        for events in self._events:
            yield from (self._by_value(events, *each) for each in events.telling_values(residuals, _TELLING_VALUES))

    def _by_value(self, events: Events, field: Field, value: bool | int | str) -> Family:
        """The counts of the events that have one value of a category."""
        rows, category = self._rows_of(events), field.candidate
        amounts = [each.candidate for each in events.fields if each.is_number and each.type == "float"]
        rows = self._series(events, amounts[0], is_number=True) if amounts else rows
        series = replace(
            rows,
            stem=f"{rows.stem}_{value if isinstance(value, str) else f'{field.column}_{value}'}",
            settings={**rows.settings, "where": f"{identifier(category.stem)} = {literal(value)}"},
            reads=(*rows.reads, category),
            windows=rows.windows[1::2] or rows.windows,
        )
        return self._counts(series)

    def _like_the_label(self) -> Iterator[Family]:
        """The events that an outcome counts, looking back."""
        job = self._reach.job
        for link in job.review(self._reach.layout).outcomes:
            outcome, name = job.graph[link.key].settings, link.key.name
            settings = {setting: outcome.get(setting) for setting in ("input", "over", "by", "where")}
            sources = job.graph.closure([link.key])
            same = next((each for each in self._events if each.source in sources), None)
            source = self._reach.source(same.source if same else self._reach.own)
            windows, value = same.windows if same else [outcome["within"]], str(outcome["input"]).rpartition(".")[2]
            series = Series(f"past_{name}", source, value, settings, (), windows, is_number=True)
            if same and not (settings["where"] or settings["by"]):  # they are all of that source's events
                series = replace(series, stem=self._rows_of(same).stem)
            else:
                yield self._counts(series)
            yield [self._namer.aggregate(series, "sum", window) for window in windows]

    def _past_labels(self, events: Events) -> Iterator[Family]:
        """The labels of earlier rows, if the definitions say when each became known."""
        reach, namer = self._reach, self._namer
        review = reach.job.review(reach.layout)
        if not review.outcomes and not reach.source(reach.own).available:
            return
        joined = reach.label_sources if review.outcomes else reach.label_sources - {reach.own}
        if not reach.can_serve(reach.own, joined):
            return
        for key, part in review.plain_label:
            name = "_".join(filter(None, [key.name, part]))
            label = namer.column(key.name, part or "") if key.kind == "source" else Candidate(name)
            stem = label.stem or name
            flags = [
                namer.formula(f"{stem}_is_{each}", f"{label.sql} = {literal(each)}")
                for each in self._classes[: 1 if len(self._classes) == 2 else _MOST_CLASSES]
            ]
            for value in flags or [label]:
                series = self._series(events, value, is_number=True)
                yield [namer.aggregate(series, "mean", window) for window in (*events.windows, None)]

    def _variations(self, candidate: Candidate) -> Family:
        """Other statistics and windows of the same events, and ratios of a short window to a long one."""
        series, aggregate = candidate.series, self._namer.aggregate
        assert series
        agg, window = candidate.settings["agg"], candidate.settings.get("window") or series.windows[-1]
        others = ("sum", "mean", "min", "max", "std") if series.is_number else ()
        found = [aggregate(series, each, window) for each in ("count", *others)]
        if not window:
            return found
        found += [aggregate(series, "last"), aggregate(series, "slope", window)] if series.is_number else []
        agg = agg if agg in ("sum", "mean", "min", "max", "std", "count_distinct") else "count"
        place = WINDOWS.index(window) if window in WINDOWS else WINDOWS.index("28d")
        nearby = WINDOWS[max(place - 3, 0) : place + 3]
        found += (windows := [aggregate(series, agg, each) for each in nearby])
        if agg in ("count", "sum", "mean"):
            found += [aggregate(series, agg, half_life=each) for each in nearby]
        pairs = zip(windows, windows[3:], strict=False)
        return found + [self._ratio(f"{a.name}_over_{b.settings['window']}", a, b) for a, b in pairs]

    def _ratio(self, stem: str, a: Candidate, b: Candidate) -> Candidate:
        return self._namer.formula(stem, f"{a.sql} / nullif({b.sql}, 0)", a, b)

    def _arithmetic(self, a: Candidate, b: Candidate) -> Family:
        ratio = self._ratio(f"{a.stem}_per_{b.stem}", a, b)
        if a.series or b.series:
            return [ratio]
        return [ratio, self._namer.formula(f"{a.stem}_minus_{b.stem}", f"{a.sql} - {b.sql}", a, b)]

    def _cross(self, a: Candidate, b: Candidate) -> Family:
        both = self._namer.feature(f"{a.stem}_and_{b.stem}", [a, b], transform="join_text", input=[a.name, b.name])
        return [self._target_encoding(both)]

    def _by_group(self, number: Candidate, category: Candidate) -> Family:
        settings = {"transform": "group", "input": number.name, "by": category.name}
        mean = self._namer.feature(f"{number.stem}_mean_by_{category.stem}", [number, category], **settings)
        stem, expr = f"{number.stem}_within_{category.stem}", f"{number.sql} - {mean.sql}"
        return [mean, self._namer.formula(stem, expr, number, mean)]
