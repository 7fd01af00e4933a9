"""A small project on made-up data, which runs offline."""

import math
import random
from datetime import UTC, datetime, timedelta
from importlib.resources import files

_CUSTOMERS, _NEW_CUSTOMERS = 1_000, 5
_START, _DAYS = datetime(2026, 1, 1), 270
_PAYMENTS_A_DAY = 74
# How much each adds to the log-odds of leaving.
_PLANS = {"basic": 0.6, "plus": 0.0, "pro": -0.7}
_CITIES = {"Accra": -0.3, "Bergen": 0.5, "Cusco": 0.0, "Dublin": -0.6, "Esbjerg": 0.9, "Fukuoka": -0.2}


def sample_project() -> dict[str, str]:
    """The text of each file, by its path."""
    chance = random.Random(0)
    reviews, payments = [], list[str]()
    for customer in range(1, _CUSTOMERS + 1):
        reviewed = _START + timedelta(days=90, minutes=chance.randrange(180 * 24 * 60))
        plan, city = chance.choice(list(_PLANS)), chance.choice(list(_CITIES))
        age, tickets, recent = chance.randint(18, 80), int(chance.expovariate(0.7)), 0
        for _ in range(chance.randint(0, 40)):
            paid = _START + timedelta(minutes=chance.randrange(_DAYS * 24 * 60))
            payments.append(f"{customer},{paid},{paid},{chance.lognormvariate(3, 0.6):.2f}")
            recent += timedelta(0) < reviewed - paid <= timedelta(days=30)
        odds = math.exp(_PLANS[plan] + _CITIES[city] + 0.4 * tickets - 0.7 * recent - 0.02 * (age - 45))
        known_age, churned = "" if chance.random() < 0.05 else age, int(chance.random() < odds / (1 + odds))
        reviews.append((f"{customer},{reviewed},{known_age},{plan},{city},{tickets}", churned))
    # Payments go on after the last review, up to today, so that the live source is not silent.
    for day in range(_DAYS, (datetime.now(UTC).date() - _START.date()).days):
        for _ in range(_PAYMENTS_A_DAY):
            paid, customer = _START + timedelta(day, minutes=chance.randrange(24 * 60)), chance.randint(1, _CUSTOMERS)
            payments.append(f"{customer},{paid},{paid},{chance.lognormvariate(3, 0.6):.2f}")
    header = "customer_id,reviewed_at,age,plan,city,tickets"
    tables = {
        "data/reviews.csv": [f"{header},churned", *(f"{row},{churned}" for row, churned in reviews[:-_NEW_CUSTOMERS])],
        "data/payments.csv": [
            "payment_id,customer_id,paid_at,recorded_at,amount",
            *(f"{id},{payment}" for id, payment in enumerate(payments, 1)),
        ],
        "data/new_reviews.csv": [header, *(row for row, _ in reviews[-_NEW_CUSTOMERS:])],
    }
    definitions = files(__package__).joinpath("features.yaml").read_text(encoding="utf-8")
    return {"features.yaml": definitions} | {name: "\n".join(lines) + "\n" for name, lines in tables.items()}
