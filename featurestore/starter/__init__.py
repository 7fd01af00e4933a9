"""Starting a project: from made-up data, or from the user's own file."""

from collections.abc import Mapping
from pathlib import Path

from featurestore.errors import FeatureStoreError, listed


def write_project(folder: Path, files: Mapping[str, str]) -> list[Path]:
    """Write each file under `folder`, unless that would replace any."""
    if taken := [str(folder / name) for name in files if (folder / name).exists()]:
        raise FeatureStoreError(f"init would replace {listed(taken)}. Choose another folder, or move what is there.")
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8")
    return [folder / name for name in files]
