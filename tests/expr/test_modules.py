import hashlib
import sys
from pathlib import Path

import pytest

from featurestore.errors import DefinitionError
from featurestore.expr import Invoke
from featurestore.expr.modules import code_of, find_code, load

PROJECT = {
    "shop/__init__.py": "from shop.rates import BASE",
    "shop/rates.py": "BASE = FACTOR",
    "shop/features.py": "from . import BASE\nfrom .deep import more\ndef f(x): return x * BASE + more.EXTRA",
    "shop/deep/more.py": "EXTRA = FACTOR",
    "plain.py": "import shop.deep.more, helper\ndef f(x): return x * helper.BY + shop.deep.more.EXTRA",
    "helper.py": "from shop import *\nBY = BASE",
    "late.py": "def f(x):\n    from helper import BY\n    return x * BY + BY",
    "typed.py": "from __future__ import annotations\nimport dataclasses, json, pickle\n@dataclasses.dataclass\n"
    "class Rate:\n    by: int\ndef f(x): return (x + 1) * pickle.loads(pickle.dumps(Rate(json.loads('FACTOR')))).by",
    "json/data.txt": "A folder of data hides no library.",
}


def write(folder, files, factor=2):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text.replace("FACTOR", str(factor)))
    return folder


def node(function, folder):
    return Invoke("int", (), function, find_code(function, folder).digest, (folder,))


@pytest.mark.parametrize("module", ["shop.features", "plain", "late", "typed"])
def test_two_projects_with_the_same_names_each_run_their_own_code(module, tmp_path):
    path = list(sys.path)
    functions = [load(node(f"{module}:f", write(tmp_path / str(factor), PROJECT, factor))) for factor in (2, 3)]
    assert [function(10) for function in functions] == [22, 33]
    assert sys.path == path
    assert not {"shop", "plain", "helper", "late", "typed"} & sys.modules.keys()


@pytest.mark.parametrize("module", ["shop.features", "plain", "late"])
def test_a_copy_of_the_files_runs_alone(module, tmp_path):
    original = node(f"{module}:f", write(tmp_path / "project", PROJECT))
    files = {str(path): text.decode() for path, text in code_of(original).files().items()}
    assert "typed.py" not in files
    assert load(Invoke("int", (), original.function, original.digest, (write(tmp_path / "copy", files),)))(10) == 22


def test_the_digest_covers_the_plain_modules_last_imported_first(tmp_path):
    files = {"a.py": "import b, c, b, package", "b.py": "B = 1", "c.py": "C = 1", "package/__init__.py": ""}
    expected = hashlib.sha256(b"import b, c, b, package\0C = 1\0B = 1").hexdigest()
    assert find_code("a:f", write(tmp_path, files)).digest == expected


def test_a_module_beside_the_definitions_wins_over_one_that_the_process_has(tmp_path):
    assert load(node("pytest:f", write(tmp_path, {"pytest.py": "def f(x): return x + 1"})))(1) == 2
    assert sys.modules["pytest"] is pytest


def test_an_import_inside_a_function_runs_the_text_that_was_hashed(tmp_path):
    function = load(node("late:f", write(tmp_path, PROJECT)))
    Path(tmp_path, "helper.py").write_text("BY = 100")
    assert function(10) == 22


def test_a_module_that_failed_is_tried_again(tmp_path):
    failing = node("needy:f", write(tmp_path, {"needy.py": "import shop.absent\ndef f(x): return x", "shop/a.py": ""}))
    for _ in range(2):
        with pytest.raises(DefinitionError, match=r"No module named 'shop\.absent'"):
            load(failing)
