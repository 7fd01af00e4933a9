"""Dates and times. A result outside the years 1 to 9999 is NULL."""

import calendar
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import UTC, date, datetime, time, timedelta
from typing import Any
from zoneinfo import ZoneInfo

from featurestore.errors import UnsuitableError
from featurestore.expr.nodes import Call, Expr
from featurestore.expr.ops.base import SQL_TYPES, Function, Kernel, Op, Options, PerCall, Signature, one_of, text
from featurestore.expr.values import EPOCH

MICROSECONDS = {
    "week": 604_800_000_000,
    "day": 86_400_000_000,
    "hour": 3_600_000_000,
    "minute": 60_000_000,
    "second": 1_000_000,
}
MONTHS = {"year": 12, "quarter": 3, "month": 1}

# The templates of each part, in SQL and in Python.
PARTS = {
    "year": ("year({0})", "{0}.year"),
    "quarter": ("quarter({0})", "({0}.month + 2) // 3"),
    "month": ("month({0})", "{0}.month"),
    "week": ("week({0})", "{0}.isocalendar().week"),
    "day": ("day({0})", "{0}.day"),
    "day_of_week": ("isodow({0}) - 1", "{0}.weekday()"),
    "day_of_year": ("dayofyear({0})", "{0}.timetuple().tm_yday"),
    "hour": ("hour({0})", "getattr({0}, 'hour', 0)"),
    "minute": ("minute({0})", "getattr({0}, 'minute', 0)"),
    "second": ("second({0})", "getattr({0}, 'second', 0)"),
}


def in_calendar(moment: str) -> str:
    """SQL for `moment`, or NULL where Python could not hold it."""
    return f"CASE WHEN year({moment}) BETWEEN 1 AND 9999 THEN {moment} END"


def _moment(value: date) -> datetime:
    return value if isinstance(value, datetime) else datetime.combine(value, time(), UTC)


def _zone_options(args: Sequence[Expr], timezone: str) -> Options:
    try:
        if timezone != "UTC":
            ZoneInfo(timezone)
    except (KeyError, ValueError, TypeError, OSError):
        raise UnsuitableError(f"'{timezone}' is not a time zone. Use a name such as Europe/Paris.") from None
    return {"timezone": timezone}


def _local(node: Call) -> Function:
    zone = ZoneInfo(node.options["timezone"])
    return lambda moment: moment.astimezone(zone).replace(tzinfo=UTC, fold=0) if 1 < moment.year < 9999 else None


def _local_batch(node: Call, column: Any) -> Any:
    """DuckDB has its own copy of the zones' rules, and the two differ. So Python's is asked, once for each day."""
    import numpy as np
    import pyarrow as pa

    zone, day = ZoneInfo(node.options["timezone"]), MICROSECONDS["day"]

    def offsets(counts: Any) -> Any:
        moments = (EPOCH + timedelta(microseconds=count) for count in counts.tolist())
        return np.array([moment.astimezone(zone).utcoffset() for moment in moments], "m8[us]").view(np.int64)

    times = column.to_numpy()
    known = (times >= np.datetime64("0002")) & (times < np.datetime64("9999"))
    counts = np.where(known, times.view(np.int64), 0)
    days, positions = np.unique(counts // day, return_inverse=True)
    first, last = offsets(days * day), offsets((days + 1) * day)
    shifts, changing = first[positions], (first != last)[positions]
    shifts[changing] = offsets(counts[changing])
    return pa.chunked_array([pa.array(counts + shifts, column.type, mask=~known)])


def _part_options(args: Sequence[Expr], part: str, timezone: str = "UTC") -> Options:
    return {"part": one_of(part, PARTS, "part of a date")} | _zone_options(args, timezone)


def _part_of_local_time(node: Call) -> Expr:
    """The zone is a call of its own, which the parts of one time share. A date is the same day everywhere."""
    [moment], zone = node.args, node.options["timezone"]
    if zone != "UTC" and moment.type == "timestamp":
        moment = Call("timestamp", (moment,), "local_time", {"timezone": zone})
    return replace(node, args=(moment,), options={"part": node.options["part"]})


def _unit_options(args: Sequence[Expr], part: str) -> Options:
    return {"part": one_of(part, MONTHS | MICROSECONDS, "unit of time")}


def _truncate(moment: datetime, unit: str) -> datetime:
    if unit in MONTHS:
        return datetime(moment.year, moment.month - (moment.month - 1) % MONTHS[unit], 1, tzinfo=UTC)
    # The calendar's first day was a Monday.
    return moment - (moment - datetime.min.replace(tzinfo=UTC)) % timedelta(microseconds=MICROSECONDS[unit])


def _trunc_sql(node: Call) -> str:
    return f"date_trunc({text(node.options['part'])}, {{0}}::TIMESTAMP)::{SQL_TYPES[node.type]}"


def _trunc(node: Call) -> Function:
    unit = node.options["part"]
    if node.type == "date":
        return lambda day: _truncate(_moment(day), unit).date()
    return lambda moment: _truncate(moment, unit)


def _diff_sql(node: Call) -> str:
    unit = node.options["part"]
    if unit == "week":
        return "date_diff('day', {0}::DATE, {1}::DATE) // 7"
    return f"date_diff({text(unit)}, date_trunc({text(unit)}, {{0}}), date_trunc({text(unit)}, {{1}}))"


def _diff(node: Call) -> Function:
    unit = node.options["part"]

    def count(moment: datetime) -> int:
        if unit in MONTHS:
            return (moment.year * 12 + moment.month - 1) // MONTHS[unit]
        return (moment - EPOCH) // timedelta(microseconds=MICROSECONDS[unit])

    if unit == "week":
        return lambda start, end: int((end.date() - start.date()).days / 7)
    return lambda start, end: count(end) - count(start)


def _add_months(value: date, months: int) -> date:
    year, month = divmod(value.year * 12 + value.month - 1 + months, 12)
    return value.replace(year, month + 1, min(value.day, calendar.monthrange(year, month + 1)[1]))


def _shift(name: str, doc: str, signature: str, interval: str, python: Callable[[Any, int], date]) -> Op:
    def sql(node: Call) -> str:
        return f"({in_calendar(f'TRY({{0}} + {interval})')})::{SQL_TYPES[node.type]}"

    return Op(name, doc, Signature(signature), sql, python)


OPS = [
    Op(
        "local_time",
        "What clocks in `timezone` show, as if that were UTC.",
        Signature("timestamp -> timestamp"),
        Kernel(_local_batch),
        PerCall(_local),
        _zone_options,
    ),
    Op(
        "date_part",
        "One `part` of a date, or of a time as clocks in `timezone` show it. Weeks are ISO weeks, and Monday is 0.",
        Signature("time -> int"),
        lambda node: PARTS[node.options["part"]][0],
        PerCall(lambda node: PARTS[node.options["part"]][1]),
        _part_options,
        rewrite=_part_of_local_time,
    ),
    Op(
        "date_trunc",
        "The start, in UTC, of the `part` that holds the time.",
        Signature("time -> time"),
        _trunc_sql,
        PerCall(_trunc),
        _unit_options,
    ),
    Op(
        "date_diff",
        "How many boundaries of `part` lie from the first time to the second. Weeks are whole runs of 7 days.",
        Signature("timestamp timestamp -> int"),
        _diff_sql,
        PerCall(_diff),
        _unit_options,
    ),
    Op(
        "epoch",
        "Seconds since 1970 began in UTC.",
        Signature("timestamp -> float"),
        "epoch_us({0})::DOUBLE / 1e6",
        lambda moment: (moment - EPOCH) // timedelta.resolution / 1e6,
    ),
    _shift(
        "add_months",
        "So many months later, on the month's last day at most.",
        "time int -> time",
        "to_months({1}::INTEGER)",
        _add_months,
    ),
    _shift(
        "add_days",
        "So many days later.",
        "time int -> time",
        "to_days({1}::INTEGER)",
        lambda value, days: value + timedelta(days),
    ),
    _shift(
        "add_microseconds",
        "So many microseconds later.",
        "timestamp int -> timestamp",
        "to_microseconds({1})",
        lambda moment, count: moment + timedelta(microseconds=count),
    ),
]
