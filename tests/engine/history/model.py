"""The rules of docs/history.md on plain dicts, one row and one event at a time, and random worlds to try them in."""

import math
import random
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from zoneinfo import ZoneInfo

from tests.engine.history.reference import statistic

UNITS = {"m": "minutes", "h": "hours", "d": "days"}
# Conditions that features use, in SQL and in Python. `get` gives a column or a feature of the event.
CONDITIONS = {
    "v > 2": lambda get: (get("v") or 0) > 2,
    "kind = 'a'": lambda get: get("kind") == "a",
    "kind <> 'b' and v < 9": lambda get: get("kind") not in (None, "b") and get("v") is not None and get("v") < 9,
    "busy > 0": lambda get: (get("busy") or 0) > 0,
}


def length(text):
    return timedelta(**{UNITS[text[-1]]: int(text[:-1])}) if text else timedelta()


def is_date(value):
    return not isinstance(value, datetime)


@dataclass
class World:
    """`tables` hold each source's rows as dicts. Times are in UTC, and dates are in the source's zone."""

    sources: dict
    tables: dict
    features: dict

    def zone(self, source):
        return ZoneInfo(self.sources[source].get("timezone", "UTC"))

    def instant(self, source, value):
        return datetime.combine(value, time(), self.zone(source)).astimezone(UTC) if is_date(value) else value

    def available(self, source, event):
        settings = self.sources[source]
        value = event[settings.get("available", "t")]
        return self.instant(source, value + timedelta(1) if settings.get("known") == "end" else value)

    def get(self, source, row, name):
        """A column of the row, or a feature worked out for it."""
        name = name.removeprefix(f"{source}.")
        return row[name] if name in row else self.value(self.features[name], source, row)

    def value(self, feature, rows, row):
        source = self.source_of(feature)
        events, moment = self.seen(feature, rows, row)
        values = [self.get(source, event, feature["input"]) for event in events]
        if feature["transform"] == "lookup":
            return values[0] if values else None
        if feature["transform"] == "outcome" and moment > self.complete_until(source):
            return None
        times = [self.instant(source, event["t"]) for event in events] if "time" in self.sources[source] else []
        agg, nth = feature["agg"], feature.get("nth", 1)
        if half_life := length(feature.get("half_life")):
            return decayed(agg, values, [(moment - each) / half_life for each in times])
        if agg in ("first", "last"):
            return (values if agg == "first" else values[::-1])[nth - 1] if len(values) >= nth else None
        if agg.startswith("time_since"):
            now = self.instant(rows, row["t"])
            return (now - times[0 if agg == "time_since_first" else -1]).total_seconds() if times else None
        return statistic(agg, values, [(each - times[0]) // timedelta.resolution for each in times])

    def source_of(self, feature):
        return feature.get("over") or feature["input"].partition(".")[0]

    def seen(self, feature, rows, row):
        """The events that the feature uses for a row, in order, and the moment as of which it reads them."""
        source, kind = self.source_of(feature), feature["transform"]
        settings, by = self.sources[source], feature.get("by") or self.sources[source]["key"]
        events, moment = self.tables[source], None
        if "time" in settings:
            moment, is_in_window = self.window(feature, rows, row)
            events = [event for event in self.current(source, moment) if is_in_window(self.instant(source, event["t"]))]
            events.sort(key=lambda event: (event["t"], self.available(source, event), event["n"]))
        if rows == source and "id" in settings:
            events = [event for event in events if event["id"] != row["id"]]
        key = self.get(rows, row, by)
        events = [event for event in events if key is not None and self.get(source, event, by) == key]
        if "where" in feature:
            events = [e for e in events if CONDITIONS[feature["where"]](lambda name, e=e: self.get(source, e, name))]
        if (inner := self.features.get(feature["input"], {})).get("transform") == "outcome":
            events = [event for event in events if self.window(inner, source, event)[0] <= moment]
        if kind != "lookup":
            return [event for event in events if self.get(source, event, feature["input"]) is not None], moment
        until = events[-1].get("until") if events and "valid_to" in settings else None
        return [] if until and is_in_window(self.instant(source, until), True) else events[-1:], moment

    def current(self, source, moment):
        known = [event for event in self.tables[source] if self.available(source, event) <= moment]
        if "id" not in self.sources[source]:
            return known
        latest = {event["id"]: event for event in sorted(known, key=lambda event: self.available(source, event))}
        return [event for event in latest.values() if not event["gone"]]

    def window(self, feature, rows, row):
        """The as-of moment, and a test of an event's time."""
        source, now = self.source_of(feature), self.instant(rows, row["t"])
        settings, zone = self.sources[source], self.zone(source)
        on_calendar = is_date(row["t"]) and is_date(self.tables[source][0]["t"])
        if on_calendar:  # Python does arithmetic within one zone on its wall clock
            now = datetime.combine(row["t"], time(), zone)
        if feature["transform"] == "outcome":
            start, end = now.astimezone(UTC), (now + length(feature["within"])).astimezone(UTC)
            known = now + length(feature["within"]) + length(feature["settle"])
            return known.astimezone(UTC), lambda at: start <= at < end and (at > start or rows != source)
        moment, offset = now - length(settings.get("delay")), length(feature.get("offset"))
        while "refresh" in settings and since_midnight(moment.astimezone(zone)) % length(settings["refresh"]):
            moment -= timedelta(minutes=30)
        end, is_lookup = (moment - offset).astimezone(UTC), feature["transform"] == "lookup"
        span = feature.get("max_age") or feature.get("window")
        start = ((now if is_lookup else moment) - offset - length(span)).astimezone(UTC) if span else None

        def is_in_window(at, however_old=False):
            return (at <= end if is_lookup else at < end) and (however_old or not start or at >= start)

        return moment.astimezone(UTC), is_in_window

    def complete_until(self, source):
        if stated := self.sources[source].get("complete_until"):
            return self.instant(source, date.fromisoformat(stated))
        events = self.tables[source]
        return min(max(self.instant(source, e["t"]) for e in events), max(self.available(source, e) for e in events))


def since_midnight(moment):
    return timedelta(hours=moment.hour, minutes=moment.minute)


def decayed(agg, values, ages):
    weights = [0.5 ** (age - min(ages)) for age in ages]
    total = math.fsum(weights) if agg == "count" else math.fsum(w * v for w, v in zip(weights, values, strict=True))
    if agg == "mean":
        return total / math.fsum(weights) if values else None
    return total * 0.5 ** min(ages, default=0)


def random_world(seed):
    """`rows` ask about `sales`, whose `product` has a kind in the timed `products`, and whose `k` a town in `shops`.

    Times fall on half hours of the ten days around one on which Oslo's clocks go back.
    """
    chance = random.Random(seed)
    zone = {"timezone": chance.choice(["UTC", "Europe/Oslo"])}
    # Every other world has times of day throughout. In the rest, the sources have dates, and perhaps the rows too.
    dated = {"sales": seed % 2, "products": seed % 2, "rows": seed % 4 == 1}

    def some(**settings):
        return {name: chance.choice(options) for name, options in settings.items() if chance.random() < 0.5}

    def moment(source):
        if dated[source]:
            return date(2024, 10, 22) + timedelta(chance.randrange(10))
        steps = chance.choice([chance.randrange(20) * 24, chance.randrange(480), 236 + chance.randrange(10)])
        return datetime(2024, 10, 22, tzinfo=UTC) + steps * timedelta(minutes=30)

    def table(source, count, **columns):
        rows = [{name: chance.choice(options) for name, options in columns.items()} for _ in range(count)]
        for number, row in enumerate(rows):
            row |= {"n": number, "t": moment(source), "until": chance.choice([None, None, moment(source)])}
            row["loaded"] = row["t"] + timedelta(chance.choice([0, 0, 0, 1, 3, -1]))
        return rows

    def timed(source, key):
        revised = {"available": "loaded", "id": "id", "deleted": "gone"}
        kept = chance.choice([{}, {"available": "loaded"}, revised, revised])
        known = {"known": chance.choice(["start", "end"])} if dated[source] else {}
        fresh = some(refresh=["1d", "6h", "1h"], delay=["2h", "1d"], valid_to=["until"])
        return {"key": key, "time": "t", "complete_until": "2024-10-30"} | zone | kept | known | fresh

    gone, keys, products = [False] * 5 + [True], [1, 1, 2, 3, None], ["p", "q", "r"]
    numbers = [None, 1.0, 1.0, 2.5, 3.0, 3.0, 8.0, 1e9]
    tables = {
        "rows": table("rows", 14, k=keys),
        "sales": table("sales", 45, k=keys, id=range(28), gone=gone, product=products, v=numbers),
        "products": table("products", 30, product=products, id=range(24), gone=gone, label=["a", "a", "b", None]),
        "shops": [
            {"n": 0, "k": 1, "place": "north"},
            {"n": 1, "k": 2, "place": "south"},
            {"n": 2, "k": 3, "place": "north"},
        ],
    }
    sources = {
        "rows": {"time": "t"} | zone,
        "sales": timed("sales", "k"),
        "products": timed("products", "product"),
        "shops": {"key": "k"},
    }
    ahead = {"transform": "outcome", "input": "sales.v", "within": "2d", "settle": chance.choice(["0d", "1d"])}
    features = {
        "kind": {"transform": "lookup", "input": "products.label"} | some(max_age=["4d"], offset=["1d"]),
        "town": {"transform": "lookup", "input": "shops.place"},
        # A third hop, on the source that reads it.
        "busy": {"transform": "aggregate", "input": "sales.v", "agg": "count", "by": "kind", "window": "2d"},
        "later": ahead | {"agg": "count"},
    }

    def history():
        reads = chance.choice(
            [{"input": "sales.v"}] * 4 + [{"input": name, "over": "sales"} for name in ("busy", "later")]
        )
        return reads | some(where=[*CONDITIONS], by=["town", "k"])

    aggs = ["count", "sum", "mean", "min", "max", "std", "median", "count_distinct", "any", "mode", "slope"]
    aggs += ["first", "last", "time_since_first", "time_since_last"]
    window = {"window": ["1d", "3d", "36h"], "offset": ["1d", "2d"]}
    asked = [{"agg": agg} for agg in aggs] + [{"agg": agg, "nth": chance.choice([2, 3])} for agg in ("first", "last")]
    asked += [{"agg": agg, "half_life": chance.choice(["1d", "5h", "10m"])} for agg in ("count", "sum", "mean")]
    for number, settings in enumerate(asked):
        features[f"f{number}"] = {"transform": "aggregate"} | history() | some(**window) | settings
    for number in range(3):
        # Without an offset, a lookup of the rows' own source would find the row.
        features[f"f_look{number}"] = {"transform": "lookup", "offset": "1h"} | history() | some(max_age=["2d"])
        features[f"y{number}"] = ahead | {"agg": chance.choice(aggs)} | some(where=[*CONDITIONS], by=["town"])
    return World(sources, tables, features)
