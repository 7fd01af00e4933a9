"""Analyses, kept with the run of the build that they describe."""

import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from featurestore.audit.tracking.builds import Experiment
from featurestore.audit.tracking.connection import connect, copying, is_resting
from featurestore.hashing import content_hash
from featurestore.storage.backend import Backend

# A table up to this long is also saved as CSV, which MLflow's pages can show.
_PREVIEW_ROWS = 10_000


def log_analysis(
    backend: Backend, build_id: str, name: str, table: pa.Table, figure: Path | None, settings: dict[str, Any]
) -> None:
    """Save an analysis under `analyses/{name}/`, in a folder for its settings. A failure is only a warning."""
    if not backend.settings.tracking or is_resting(backend):
        return
    with (
        copying(backend, f"The result of {name} is not logged."),
        connect(backend) as mlflow,
        tempfile.TemporaryDirectory(prefix="featurestore-") as root,
    ):
        text = json.dumps(settings, default=str, indent=1, sort_keys=True)
        (folder := Path(root, "analyses", name, content_hash(text)[:8])).mkdir(parents=True)
        (folder / "settings.json").write_text(text)
        pq.write_table(table, folder / "table.parquet")
        if table.num_rows <= _PREVIEW_ROWS and not any(map(pa.types.is_nested, table.schema.types)):
            pyarrow.csv.write_csv(table, folder / "table.csv")
        if figure:
            shutil.copyfile(figure, folder / f"figure{Path(figure).suffix}")
        mlflow.upload(Experiment(backend, mlflow).run_of(backend.find_build(build_id)), Path(root))
