"""A small project with history and a fitted table, whose values are worked out by hand."""

import os
import subprocess
import sys

from featurestore.storage.files import AREAS

ROWS = "id,at,x,city\n1,2024-01-10,1,a\n2,2024-01-10,2,a\n1,2024-01-20,5,b\n"
PAYMENTS = "id,at,amount\n1,2024-01-05,10\n1,2024-01-15,30\n2,2024-01-11,7\n"
DEFINITIONS = """
sources:
  rows: {path: rows.csv, key: id, time: at}
  payments: {path: payments.csv, key: id, time: at}
features:
  doubled: {transform: formula, expr: "rows.x * 2"}
  common: {transform: count_encode, input: rows.city}
  spent: {transform: aggregate, input: payments.amount, agg: sum}
training_sets:
  small: {source: rows, features: [doubled, common]}
  large: {source: rows, features: [doubled, common, spent]}
"""
SMALL = {"_split": ["train"] * 3, "doubled": [2, 4, 10], "common": [2, 2, 1]}
LARGE = SMALL | {"spent": [10, 0, 40]}


def write_project(folder):
    folder.mkdir(exist_ok=True)
    for name, text in {"rows.csv": ROWS, "payments.csv": PAYMENTS, "features.yaml": DEFINITIONS}.items():
        (folder / name).write_text(text)
    return folder / "features.yaml"


def table(store, reference):
    return store.fetch(reference).to_arrow().to_pydict()


def stored(home):
    """The size of each stored file in a store's folder."""
    return {f"{area}/{path.name}": path.stat().st_size for area in AREAS for path in home.glob(f"{area}/*")}


def contents(folder):
    """Everything under a folder, byte for byte."""
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def read_only(home, *args):
    """Run a command in a process that cannot write to the store."""
    paths = [home, *home.rglob("*")]
    # Root ignores a file's mode, unless it gives that power up.
    humble = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-all"] if os.geteuid() == 0 else []
    try:
        for path in paths:
            path.chmod(path.stat().st_mode & ~0o222)
        command = [*humble, sys.executable, "-m", "featurestore", "--store", home, *args]
        return subprocess.run(command, capture_output=True, text=True)
    finally:
        for path in paths:
            path.chmod(path.stat().st_mode | 0o200)
