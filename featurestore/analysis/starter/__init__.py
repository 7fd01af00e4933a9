"""Starting a project: from made-up data, or from the user's own file."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from featurestore.errors import FeatureStoreError, listed
from featurestore.settings import Settings

DEFINITIONS = "features.yaml"


@dataclass(frozen=True)
class Project:
    """The files that `init` wrote, and the set that they define."""

    files: list[Path]
    training_set: str


def start(
    folder: Path, data: Path | None, label: str | None, reading: Mapping[str, object], settings: Settings
) -> Project:
    if data is None:
        if label is not None:
            raise FeatureStoreError("a label is a column of your own data. Name the file too, as in `--from rows.csv`.")
        if reading:
            raise FeatureStoreError(f"{listed(reading)} can be set only for your own data, as in `--from rows.csv`.")
        from featurestore.analysis.starter.sample import sample_project

        return Project(_write(folder, sample_project()), "churn")
    _refuse_to_replace(folder, [DEFINITIONS])  # before a large file is read
    from featurestore.analysis.starter.proposal import propose

    text, training_set = propose(data, label, folder, reading, settings)
    return Project(_write(folder, {DEFINITIONS: text}), training_set)


def _refuse_to_replace(folder: Path, names: Iterable[str]) -> None:
    if taken := [str(folder / name) for name in names if (folder / name).exists()]:
        raise FeatureStoreError(f"init would replace {listed(taken)}. Choose another folder, or move what is there.")


def _write(folder: Path, files: Mapping[str, str]) -> list[Path]:
    _refuse_to_replace(folder, files)
    try:
        for name, text in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text, encoding="utf-8")
    except OSError as error:
        raise FeatureStoreError(f"cannot write {error.filename}: {error.strerror}. Choose another folder.") from None
    return [folder / name for name in files]
