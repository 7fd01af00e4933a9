"""Sixty days of build, publish and gc on PostgreSQL, S3 and Redis. Two machines take turns, and are often killed."""

import random
import signal
from datetime import date, timedelta

import pytest
import redis

from featurestore import FeatureStore

pytestmark = pytest.mark.slow

DAYS, KEPT, ROWS_A_DAY, CUSTOMERS = 60, 7, 300, 20
FIRST_DAY = date(2024, 1, 1)
DEFINITIONS = """
sources:
  payments: {path: payments, key: customer, time: at}
features:
  spent: {transform: aggregate, input: payments.cents, agg: sum}
  week: {transform: aggregate, input: payments.cents, agg: count, window: 7d}
training_sets:
  fraud: {source: payments, split: none, keep: [payments.cents], features: [spent, week]}
"""


class Payments:
    """The source, and what its features must be. A day's payments are all made at its midnight."""

    def __init__(self, folder):
        self.folder, self.days, self._random = folder, [], random.Random(0)
        folder.mkdir()

    def add_day(self):
        day = FIRST_DAY + timedelta(len(self.days))
        rows = [(self._random.randrange(CUSTOMERS), self._random.randrange(10**9)) for _ in range(ROWS_A_DAY)]
        lines = "".join(f"{customer},{day}T00:00:00Z,{cents}\n" for customer, cents in rows)
        (self.folder / f"{day}.csv").write_text(f"customer,at,cents\n{lines}")
        self.days.append(rows)

    def features(self, customer, day):
        def own(days):
            return [cents for rows in days for who, cents in rows if who == customer]

        return {"spent": sum(own(self.days[:day])), "week": len(own(self.days[max(day - 7, 0) : day]))}

    def table(self, days):
        rows = []
        for day in range(days):
            features = [self.features(customer, day) for customer in range(CUSTOMERS)]
            rows += [{"_split": "train", "cents": cents, **features[who]} for who, cents in self.days[day]]
        return rows

    @property
    def size(self):
        return sum(path.stat().st_size for path in self.folder.iterdir())


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def test_nothing_is_lost_and_the_size_follows_the_data(shared, bucket, redis_server, together, tmp_path, monkeypatch):
    monkeypatch.setenv("FEATURESTORE_ONLINE", redis_server.url)
    (tmp_path / "features.yaml").write_text(DEFINITIONS)
    payments, chooser, client = (
        Payments(tmp_path / "payments"),
        random.Random(1),
        redis.Redis.from_url(redis_server.url),
    )
    machines = [FeatureStore(tmp_path / f"machine-{number}") for number in range(2)]
    builds, kills, steps, sizes = [], dict.fromkeys(("build", "publish", "gc"), 0), {}, {}

    def run(store, line):
        """On some days a process runs the command, and is killed at one of the steps that the last such run took."""
        verb = line.split()[0]
        if len(payments.days) % 9 == 1 + 3 * list(kills).index(verb):
            strike = {"fault": "kill", "at": chooser.randrange(steps[verb])} if verb in steps else {}
            (outcome,) = together(f"--store {store.path} {line}", **strike)
            assert outcome.code in (0, -signal.SIGKILL), outcome.err
            kills[verb] += outcome.code != 0
            steps[verb] = int(outcome.steps or steps[verb])

    def check_served(online, days):
        customer = chooser.randrange(CUSTOMERS)
        answer = online.get({"customer": customer}, at=str(FIRST_DAY + timedelta(days[-1])))
        assert answer.features in [payments.features(customer, day) for day in days]

    for day in range(1, DAYS + 1):
        store, midnight = machines[day // 2 % 2], FIRST_DAY + timedelta(day)
        payments.add_day()
        if day == 1:
            store.register("features.yaml")
        run(store, "build fraud")
        builds.append(store.build("fraud").build)
        if day == 3:
            store.promote(builds[-1], "audited")
        run(store, f"publish {builds[-1]} --at {midnight}")
        if day > 1:
            check_served(online, [day - 1, day])  # noqa: F821 (it is opened on the first day, and stays open)
        store.publish(builds[-1], at=str(midnight))
        run(store, f"gc --keep-last {KEPT}")
        store.gc(keep_last=KEPT)
        if day == 1:
            online = machines[1].online("fraud", max_staleness="2d")
        check_served(online, [day])
        if day % (DAYS // 3) == 0:
            sizes[day] = {
                "data": payments.size,
                "bucket": sum(each.size for each in bucket.objects.all()),
                "folder": size_of(store.path),
                "redis": sum(client.memory_usage(name) for name in client.scan_iter()),
            }
    client.close()
    print(kills, sizes)

    assert min(kills.values()) >= 3
    newcomer = FeatureStore(tmp_path / "newcomer")
    assert {row["build"] for row in newcomer.list("builds")} == {builds[2], *builds[-KEPT:]}
    for day in (3, DAYS - KEPT + 1, DAYS):
        assert newcomer.fetch(builds[day - 1]).to_arrow().to_pylist() == payments.table(day)
    checked = newcomer.verify()
    assert checked["problems"] == checked["not_checked"] == []
    for size in sizes.values():
        assert size["bucket"] < 2 * size["data"] and size["folder"] < 5 * size["data"]
    assert sizes[DAYS]["bucket"] / sizes[DAYS]["data"] < 1.2 * sizes[DAYS // 3]["bucket"] / sizes[DAYS // 3]["data"]
    assert sizes[DAYS]["redis"] < 1.5 * sizes[DAYS // 3]["redis"]
