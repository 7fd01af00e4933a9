import sqlite3
import sys
from contextlib import closing

import pytest


@pytest.fixture
def sql(store):
    """Runs a statement on the registry, behind the store's back."""

    def run(statement, *values):
        with closing(sqlite3.connect(store.path / "registry.db")) as connection, connection:
            connection.execute(statement, values)

    return run


@pytest.fixture
def doubling(tmp_path, monkeypatch):
    """A feature that runs a user's function, and the file that holds it."""
    monkeypatch.syspath_prepend(tmp_path)
    (module := tmp_path / "audited_functions.py").write_text("def double(x):\n    return x * 2.0\n")
    yield {"transform": "python", "input": "rows.x", "function": "audited_functions:double", "type": "float"}, module
    sys.modules.pop(module.stem, None)
