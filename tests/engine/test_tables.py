"""Exported files."""

import csv
import signal
import subprocess
import sys
from datetime import UTC, date, datetime

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

from featurestore.engine.tables import write_file

FORMULAS = ["=1+1", "@SUM(A1)", "+A1", "-2+3", " =1", "\n=1", "\tx", "\rx", "\uff1d1", '=HYPERLINK("a","b")', "-5\n=1"]
HARMLESS = ["a=b", "-5", "+1.5e-3", "-", "", "'=1", 'a,"b"\nc']


def cells(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


@pytest.mark.parametrize("encode", [pa.array, lambda texts: pa.array(texts).dictionary_encode()])
def test_text_that_a_spreadsheet_would_run_is_escaped_and_counted(tmp_path, caplog, encode):
    table = pa.table({"=name": encode([*FORMULAS, *HARMLESS, None]), "n": [-5] * 19})
    assert write_file([table[:3], table[3:]], tmp_path / "t.csv") == 19
    expected = ["'=name", *(f"'{text}" for text in FORMULAS), *HARMLESS, ""]
    assert cells(tmp_path / "t.csv") == [[text, "n" if text == "'=name" else "-5"] for text in expected]
    assert "escaped 12 cells" in caplog.text


def test_exact_files_and_parquet_keep_text_as_it_is(tmp_path, caplog):
    table = pa.table({"=name": FORMULAS})
    write_file([table], tmp_path / "t.csv", exact=True)
    write_file([table], tmp_path / "t.parquet")
    assert cells(tmp_path / "t.csv") == [[text] for text in ["=name", *FORMULAS]]
    assert pq.read_table(tmp_path / "t.parquet").equals(table)
    assert not caplog.text


@pytest.mark.parametrize("rows", [0, 2_500])
def test_every_value_survives_a_csv_file(tmp_path, resources, monkeypatch, rows):
    monkeypatch.setattr("featurestore.engine.tables._CSV_VALUES", 1)
    random = np.random.default_rng(0)

    def drawn(*values):
        return pa.array([*values, None]).take(random.integers(len(values) + 1, size=rows))

    columns = {
        "wide": random.normal(size=rows) * 10.0 ** random.integers(-300, 300, rows),
        "float": drawn(0.1, 1.0, 1e16, 5e-324),
        "whole": random.integers(-(2**63), 2**63 - 1, rows),
        "code": random.integers(2, size=rows, dtype=np.int8),
        "gap": drawn(None, 0.5),
        "digit": random.integers(10, size=rows),
        "other_digit": random.integers(10, size=rows, dtype=np.int8),
        "int": drawn(2**63 - 1, -7),
        "text": drawn("", "null", "],[", 'a,"b"', "ü"),
        "flag": drawn(True, False),
        "day": drawn(date(2024, 2, 29)),
        "time": drawn(datetime(2024, 2, 29, 1, 2, 3, 4, UTC)),
    }
    table = pa.table(columns)
    assert write_file([table], tmp_path / "t.csv", resources.budget) == rows
    nulls = {"null_values": [""], "strings_can_be_null": True, "quoted_strings_can_be_null": False}
    options = pyarrow.csv.ConvertOptions(column_types=table.schema, **nulls)
    assert pyarrow.csv.read_csv(tmp_path / "t.csv", convert_options=options).equals(table)
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL


def test_sigterm_leaves_no_partial_file(tmp_path):
    program = """
import signal, pyarrow as pa
from featurestore.engine.tables import write_file

def batches():
    yield pa.table({"x": [1]})
    signal.raise_signal(signal.SIGTERM)

write_file(batches(), "t.csv")
"""
    assert subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=False).returncode == -signal.SIGTERM
    assert not list(tmp_path.iterdir())
