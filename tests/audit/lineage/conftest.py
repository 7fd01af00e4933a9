import pytest


@pytest.fixture
def shop(define):
    """Orders, with an aggregate of visits and a column that is looked up in people."""

    def register(window="7d"):
        define(
            "who,at,price,unused,y\na,2026-01-02,1,0,0\nb,2026-01-03,3,0,1\n",
            {
                "price_z": {"transform": "standardize", "input": "rows.price"},
                "browsed": {
                    "transform": "aggregate",
                    "input": "visits.minutes",
                    "agg": "sum",
                    "window": window,
                    "by": {"visitor": "who"},
                    "where": "page = 'shop'",
                },
                "both": {"transform": "formula", "expr": "price_z * browsed + people.age"},
            },
            tables={"visits": "visitor,seen,minutes,page\na,2026-01-01,5,shop\n", "people": "who,age\na,30\nb,40\n"},
            sources={"rows": {"time": "at"}, "visits": {"time": "seen"}, "people": {"key": "who"}},
            features=["both", "price_z", "rows.price"],
            label="y",
        )

    register()
    return register
