"""Running contenders in turn, each in a process of its own, and checking that they agree before any time counts."""

import json
import os
import shutil
import statistics
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

CACHE = Path(os.environ.get("BENCHMARK_CACHE", Path(__file__).with_name(".cache"))).resolve()
ENVIRONMENT = {"FEATURESTORE_TRACKING": "off", "MLFLOW_DISABLE_TELEMETRY": "true", "FEAST_USAGE": "False"}
# Given the input folder and a folder to work in, it imports what it needs and returns the work to time.
Entrant = Callable[..., Callable[[], Any]]


@dataclass(frozen=True)
class Contender:
    name: str
    run: Entrant
    arguments: dict[str, Any] = field(default_factory=dict)
    # Untimed, in an earlier process and the same folder.
    before: Entrant | None = None
    python: str = sys.executable
    # For a peer that is many times slower than another, and so decides no ratio.
    once: bool = False


@dataclass(frozen=True)
class Options:
    repeats: int
    scale: float  # of each workload's rows


def race(
    contenders: Sequence[Contender],
    data: Path,
    options: Options,
    agree: Callable[[dict[str, Path]], None] | None = None,
) -> dict[str, dict[str, float]]:
    """Each contender's median seconds and highest memory. `agree` gets their folders after the first round."""
    runs: dict[str, list[dict[str, float]]] = {contender.name: [] for contender in contenders}
    folders = {contender.name: CACHE / "work" / str(number) for number, contender in enumerate(contenders)}
    for repeat in range(options.repeats):
        for contender in (each for each in contenders if not (repeat and each.once)):
            shutil.rmtree(work := folders[contender.name], ignore_errors=True)
            work.mkdir(parents=True)
            if contender.before:
                _run(contender, contender.before, data, work)
            _cache(data)
            os.sync()  # so that nobody pays for another's writes
            runs[contender.name].append(measured := _run(contender, contender.run, data, work))
            print(f"  {contender.name}: {measured['seconds']:.4g} s, {measured['peak_gb']:.2f} GB", file=sys.stderr)
        if agree and not repeat:
            agree(folders)
    shutil.rmtree(CACHE / "work")
    return {
        name: {key: statistics.median(run[key] for run in each) for key in each[0]}
        | {"peak_gb": max(run["peak_gb"] for run in each), "runs": len(each)}
        for name, each in runs.items()
    }


def dataset(name: str, make: Callable[[Path], None]) -> Path:
    """A folder of input files, made once."""
    if not (folder := CACHE / "data" / name).is_dir():
        shutil.rmtree(partial := folder.with_name("partial"), ignore_errors=True)
        partial.mkdir(parents=True)
        make(partial)
        partial.rename(folder)
    return folder


def feast_python() -> str:
    """Feast pins older releases of pandas and DuckDB, so it gets an environment of its own."""
    if not (CACHE / "feast" / "bin" / "feast").exists():
        subprocess.run([sys.executable, "-m", "venv", CACHE / "feast"], check=True)
        subprocess.run(
            [CACHE / "feast" / "bin" / "pip", "install", "--quiet", "feast[duckdb,redis]~=0.69.0"], check=True
        )
    return str(CACHE / "feast" / "bin" / "python")


def _cache(data: Path) -> None:
    """Read the input, or whoever ran first would fetch it from the disk for the others."""
    for path in data.iterdir():
        with path.open("rb") as file:
            while file.read(2**24):
                pass


def _run(contender: Contender, entrant: Entrant, data: Path, work: Path) -> dict[str, float]:
    task = [entrant.__module__, entrant.__name__, str(data), str(work), json.dumps(contender.arguments)]
    command = [contender.python, "-m", "benchmarks.entrant", *task]
    done = subprocess.run(command, env=os.environ | ENVIRONMENT, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{contender.name} failed:\n{done.stderr[-3000:]}")
    return json.loads((work / "measured.json").read_text())
