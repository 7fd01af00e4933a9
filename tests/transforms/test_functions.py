"""What a `python` feature's hash covers, and functions from a notebook."""

import hashlib
import linecache
from pathlib import Path

import pyarrow as pa
import pytest
from pydantic import ValidationError

from featurestore.expr import Invoke
from featurestore.expr.modules import find_code, load
from tests.transforms.fitting import fit_transform

MAIN = '''"""Features."""
import math, os
import rates
from helpers import double

SCALE = 3
TABLE = {}
TABLE["a"] = 1
UNUSED = math.sqrt(2)


def inner(x):
    return x * SCALE + TABLE["a"]


def f(x):
    total = double(inner(x))
    return total.clip(0) * rates.RATE * math.pi


def g(x):
    return x + 10


if __name__ == "__main__":
    print(g(1))
'''
PROJECT = {
    "main": MAIN,
    "rates": "RATE = 5\nOTHER = 6\n",
    "helpers": "BY = 2\ndef double(x):\n    return x * BY\ndef triple(x):\n    return x * 7\n",
}


def digest(folder, files, old="", new=""):
    assert any(old in text for text in files.values())
    for name, text in files.items():
        (folder / f"{name}.py").write_text(text.replace(old, new))
    return find_code("main:f", folder).digest_of("main:f")


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("x + 10", "x + 11"), ("sqrt(2)", "sqrt(4)"), ("OTHER = 6", "OTHER = 8"), ("x * 7", "x * 8"),
        ("Features.", "Ours."),
        ("math, os", "json, math"), ("import double", "import double, triple"), ("print(g(1))", "print(f(1))"),
        ("def f(", "# A note.\n\n\n\ndef f("), ("def g(", "total = x = 1\ndef clip(): ...\ndef g("),
    ],
)  # fmt: skip
def test_an_unrelated_edit_leaves_the_hash_alone(old, new, tmp_path):
    assert digest(tmp_path, PROJECT, old, new) == digest(tmp_path, PROJECT)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("clip(0)", "clip(1)"), ("SCALE = 3", "SCALE = 4"), ('["a"] = 1', '["a"] = 2'), ("RATE = 5", "RATE = 6"),
        ("BY = 2", "BY = 3"), ("x * SCALE", "x / SCALE"), ("math, os", "cmath as math, os"), ("def g(", "def inner("),
        ("UNUSED = math.sqrt(2)", "UNUSED = TABLE.clear()"), ("UNUSED = math.sqrt(2)", "rates.RATE = 9"),
        ("import double", "import triple as double"), ("UNUSED = math.sqrt(2)", "for SCALE in [9]: pass"),
    ],
)  # fmt: skip
def test_an_edit_to_what_the_function_uses_changes_the_hash(old, new, tmp_path):
    assert digest(tmp_path, PROJECT, old, new) != digest(tmp_path, PROJECT)


@pytest.mark.parametrize(
    "main",
    [
        "K = 6\ndef f(x): return globals()['K']",
        "import rates\ndef f(x): return getattr(rates, 'OTHER')",
        "from rates import *\ndef f(x): return OTHER",
        "def f(x):\n    from rates import OTHER as k\n    return k",
        "STEPS = []\ndef step(g): STEPS.append(g)\n@step\ndef g(): return 6\ndef f(x): return STEPS[0]()",
    ],
)
def test_a_name_that_is_reached_indirectly_is_covered(main, tmp_path):
    files = PROJECT | {"main": main}
    assert digest(tmp_path, files, "6", "7") != digest(tmp_path, files)


def test_a_digest_of_the_whole_module_still_runs_and_a_module_of_one_function_keeps_it(tmp_path, make):
    whole = hashlib.sha256((text := "import math\n\n\ndef f(x):\n    return x * math.e\n").encode()).hexdigest()
    assert digest(tmp_path, {"main": text}) == whole
    digest(tmp_path, {"main": (text := "def f(x): return x + 1\ndef g(): ...")})
    whole = hashlib.sha256(text.encode()).hexdigest()
    assert load(Invoke("int", (), "main:f", whole, (tmp_path,)))(1) == 2
    assert make("python", "x", function="main:f").defined_in(tmp_path).has_fingerprint(f"1:{whole}")


@pytest.fixture
def cell(tmp_path, monkeypatch):
    """Runs source as a notebook does, and gives its function `f`."""
    monkeypatch.chdir(tmp_path)

    def run(source):
        name, scope = f"<cell {hash(source)}>", {"__name__": "__main__"}
        monkeypatch.setitem(linecache.cache, name, (len(source), None, source.splitlines(True), name))
        exec(compile(source, name, "exec"), scope)
        return scope["f"]

    return run


NOTEBOOK = """
import numpy as np
from math import floor as down
FRAME, BY = object(), {"a": np.pi}
def helper(x):
    return x * sum(down(BY[key]) for key in BY)
def make(shift):
    def f(x):
        return np.abs(helper(x)) + shift
    return f
f = make(1)
"""


def test_a_function_from_a_notebook_is_written_to_a_module_with_what_it_uses(cell, make, tmp_path):
    first, again, edited = (
        make("python", "x", function=cell(NOTEBOOK.replace("(1)", n))) for n in ("(1)", "(1) ", "(5)")
    )
    assert first.function == again.function != edited.function
    found = [
        fit_transform(each.defined_in(tmp_path), pa.table({"x": [-2]})).columns[0][0].as_py()
        for each in (first, edited)
    ]
    assert found == [7, 11]
    assert ["FRAME" in file.read_text() for file in Path("notebook_functions").glob("*.py")] == [False, False]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("f = lambda x: x", "plain `def`"),
        ("import pandas as pd\nrows = pd.DataFrame()\ndef f(x): return rows", "uses 'rows', a DataFrame"),
        ("def f(x): return later", "'later', which is not defined"),
        ("K = 1\ndef f(x, k=K): return k\nK = 2", "default of f has changed"),
        ("n = 0\ndef f(x):\n    global n\n    return x", "uses `global`"),
        ("exec('def f(x): return x')", "has not kept the source"),
    ],
)
def test_a_function_that_cannot_be_written_down_is_refused_with_the_reason(source, message, cell, make):
    with pytest.raises(ValidationError, match=message):
        make("python", "x", function=cell(source))
    assert not Path("notebook_functions").exists()
