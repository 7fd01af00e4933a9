"""What several workloads share."""

import importlib
import pkgutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

OURS = "featurestore"
_UNUSED = ("contract", "ranking", "resampling", "selection")  # by any workload, like all that imports Spark


def open_store(work: Path, **settings: Any) -> Any:
    """A store in `work`, with the imports that it would make along the way already done."""
    import featurestore

    for name in ("pandas", "pyarrow.dataset", "duckdb", "sqlite3", "sqlalchemy.dialects.sqlite", "filelock"):
        importlib.import_module(name)
    for package in (
        "build",
        "engine",
        "engine/history",
        "sources",
        "storage",
        "storage/registry",
        "transforms",
        "expr",
    ):
        for module in pkgutil.iter_modules([str(Path(featurestore.__file__).parent / package)]):
            if module.name not in _UNUSED and "spark" not in module.name:
                importlib.import_module(f"featurestore.{package.replace('/', '.')}.{module.name}")
    return featurestore.FeatureStore(work / "store", **settings)


def result_in(work: Path) -> pa.Table:
    """A peer's output file, or the newest build of a store."""
    if (work / "out.parquet").exists():
        return pq.read_table(work / "out.parquet")
    from featurestore import FeatureStore

    store = FeatureStore(work / "store", tracking="off")
    return store.fetch(store.list("builds")[-1]["build"]).to_arrow()


def assert_same(name: str, got: pa.Table, want: pa.Table, columns: Sequence[str], tolerance: float = 1e-7) -> None:
    for column in columns:
        mine, theirs = (table[column].cast(pa.float64(), safe=False).to_numpy() for table in (got, want))
        np.testing.assert_allclose(mine, theirs, rtol=tolerance, atol=tolerance, err_msg=f"{name}: {column}")
