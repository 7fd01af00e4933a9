"""The nycflights13 tables, with the two times that a warehouse would hold: when a row happened, and became known."""

import shutil
from pathlib import Path

import pandas as pd

from examples.workspace import package_file

HOUR, DAY = pd.Timedelta(hours=1), pd.Timedelta(days=1)


def write_data(folder: Path) -> None:
    flights = _read("flights.csv.zip", parse_dates=["time_hour"])
    flights["departs_at"] = flights.time_hour + pd.to_timedelta(flights.minute, "min")
    arrived_at = _scheduled_arrival(flights) + pd.to_timedelta(flights.arr_delay, "min")
    flights["known_at"] = arrived_at.fillna(flights.departs_at + DAY)  # a cancellation is certain by the next day
    flights.to_parquet(folder / "flights.parquet")

    weather = _read("weather.csv", parse_dates=["time_hour"])
    weather["known_at"] = weather.time_hour + HOUR  # a report is filed under the hour in which it was made
    weather.to_parquet(folder / "weather.parquet")

    shutil.copy(package_file("nycflights13", "data/planes.csv"), folder)


def _read(name: str, **options) -> pd.DataFrame:
    return pd.read_csv(package_file("nycflights13", f"data/{name}"), **options)


def _scheduled_arrival(flights: pd.DataFrame) -> pd.Series:
    """The table gives only the time on the clocks at the destination."""
    hours, minutes = divmod(flights.sched_arr_time, 100)
    local = pd.to_datetime(flights[["year", "month", "day"]]) + pd.to_timedelta(hours * 60 + minutes, "min")
    # The airports that are not listed are in Puerto Rico and the Virgin Islands.
    zones = flights.dest.map(_read("airports.csv").set_index("faa").tzone).fillna("America/Puerto_Rico")

    def in_utc(clock: pd.Series) -> pd.Series:
        settled = {"ambiguous": False, "nonexistent": "shift_forward"}
        return clock.groupby(zones).transform(lambda t: t.dt.tz_localize(t.name, **settled).dt.tz_convert("UTC"))

    return in_utc(local.where(in_utc(local) > flights.departs_at, local + DAY))
