"""Starting a project: from made-up data, or from the user's own."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from featurestore.display import Shown
from featurestore.errors import DefinitionError, FeatureStoreError, listed, suggest
from featurestore.settings import Settings

DEFINITIONS = "features.yaml"
MODELS = ("linear", "trees")


@dataclass(frozen=True, repr=False)
class Project(Shown):
    """The files of definitions and of made-up data that `init` wrote, and the set that they define."""

    files: list[Path]
    training_set: str


def start(
    folder: Path, data: Any, label: str | None, model: str, reading: Mapping[str, object], settings: Settings
) -> Project:
    if model not in MODELS:
        raise DefinitionError(f"`init` knows no model '{model}'.{suggest(str(model), MODELS)}")
    if data is None:
        if label is not None:
            raise FeatureStoreError("a label is a column of your own data. Name the file too, as in `--from rows.csv`.")
        if given := [*reading, *["model"] * (model != MODELS[0])]:
            raise FeatureStoreError(f"{listed(given)} can be set only for your own data, as in `--from rows.csv`.")
        from featurestore.analysis.starter.sample import sample_project

        return Project(_write(folder, sample_project()), "churn")
    _refuse_to_replace(folder, [DEFINITIONS])  # before a large file is read
    from featurestore.analysis.starter.proposal import propose

    draft = propose(_named(data), label, folder, reading, settings, for_trees=model == "trees")
    definitions, *_ = _write(folder, {DEFINITIONS: draft.text, **draft.frames})
    return Project([definitions], draft.training_set)


def _named(data: Any) -> list[tuple[str, Any]]:
    """Each file or frame, with a name for its source."""
    if isinstance(data, Mapping):
        named = [(str(name), each) for name, each in data.items()]
    else:
        tables = data if isinstance(data, list | tuple) else [data]
        named = [(Path(t).name.partition(".")[0] if isinstance(t, str | os.PathLike) else "rows", t) for t in tables]
    if not named:
        raise FeatureStoreError("`data` is empty. Give a file or a frame, or several.")
    return named


def _refuse_to_replace(folder: Path, names: Iterable[str]) -> None:
    if taken := [str(folder / name) for name in names if (folder / name).exists()]:
        raise FeatureStoreError(f"init would replace {listed(taken)}. Choose another folder, or move what is there.")


def _write(folder: Path, files: Mapping[str, str | bytes]) -> list[Path]:
    _refuse_to_replace(folder, files)
    try:
        for name, content in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    except OSError as error:
        raise FeatureStoreError(f"cannot write {error.filename}: {error.strerror}. Choose another folder.") from None
    return [folder / name for name in files]
