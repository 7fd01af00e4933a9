"""The part of a build that serving needs, which can be saved to a folder or packed into an MLflow model."""

import json
import shutil
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self
from zipfile import ZipFile

from pydantic import Field

from featurestore.engine.model_frames import Levels
from featurestore.errors import StoreError
from featurestore.expr.embeddings import copy_of
from featurestore.expr.modules import code_of
from featurestore.expr.nodes import Invoke, Vector
from featurestore.expr.plan import Plan, upstream
from featurestore.storage.build import Build, Locate, load_plan
from featurestore.storage.files import Files, Record, StoredFile
from featurestore.storage.manifest import FORMAT, Pin

_INDEX = "pipeline.json"
# Within a model. MLflow uploads files one by one, so a bundle with many fitted tables is zipped.
_FOLDER, _ARCHIVE = "pipeline", "pipeline.zip"
_MOST_LOOSE_TABLES = 4


class BundleIndex(Record):
    """The content of `pipeline.json`: which build this is, where its files are, and how its rows were read."""

    format: int = FORMAT
    build: str
    set: Pin
    plan: StoredFile
    parameters: tuple[StoredFile, ...]
    # By the id of each of the row's own columns, how its text became values in training.
    reading: dict[str, dict[str, Any]]
    # Unused, but the first release wrote it.
    markers: tuple[str, ...] = ()
    # The ids of the row's columns that held only dates, which a `timezone` turned into its midnights.
    dates: tuple[str, ...] = ()
    # By the id of each of the row's columns that held words such as `No` and `Yes`, those for false and for true.
    flags: dict[str, tuple[str, str]] = Field(default_factory=dict)
    # By feature of text, its values in the train rows. They are filled in when the bundle is saved.
    levels: dict[str, tuple[str, ...]] = Field(default_factory=dict)


class Bundle:
    """A build's plan and its index. `locate` gives the path of each file that the index names."""

    def __init__(
        self, index: BundleIndex, plan: Plan, locate: Locate, levels: Callable[[], Levels] | None = None
    ) -> None:
        self.index = index
        self.plan = plan
        self._locate = locate
        self._find_levels = levels

    @cached_property
    def levels(self) -> Levels:
        """Only a pandas frame needs them, so a build's train rows are not read until then."""
        return self._find_levels() if self._find_levels else self.index.levels

    @classmethod
    def load(cls, folder: Path) -> Self:
        try:
            data = json.loads((folder / _INDEX).read_bytes())
            if data["format"] > FORMAT:
                raise StoreError(f"the pipeline in {folder} is from a newer release. Upgrade featurestore.")
            index = BundleIndex.model_validate(data)
        except (OSError, ValueError, LookupError, TypeError):
            raise StoreError(f"{folder} holds no readable {_INDEX}. Name a folder that `save` wrote.") from None
        files = Files(folder.absolute())
        for file in (index.plan, *index.parameters):
            if fault := files.fault(file):
                raise StoreError(f"the pipeline's file {folder / file.path} is {fault}. Save the pipeline again.")

        def locate(file: StoredFile) -> Path:
            return files.home / file.path

        return cls(index, load_plan(index.plan, locate), locate)

    def save(self, folder: Path) -> None:
        """Copy the files to `folder`. The index goes last, so a pipeline that is there stays whole until then."""
        index = self.index.model_copy(update={"levels": {name: (*each,) for name, each in self.levels.items()}})
        try:
            for file in (self.index.plan, *self.index.parameters):
                if Files(folder).fault(file):
                    (target := folder / file.path).parent.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(self._locate(file), target)
            (unfinished := folder / f"{_INDEX}.partial").write_bytes(index.model_dump_json(indent=1).encode())
            unfinished.replace(folder / _INDEX)
        except OSError as error:
            raise StoreError(f"cannot save the pipeline in {folder}: {error.strerror or error}.") from None


def bundle_of(build: Build) -> Bundle:
    """Take from a stored build what serving needs."""
    from featurestore.build.dataset import train_levels  # a saved model has this module, but not that package

    manifest = build.manifest
    reading: dict[str, dict[str, Any]] = {}
    flags: dict[str, tuple[str, str]] = {}
    dates = []
    for id, raw in build.plan.raw.items():
        if raw.source_name == build.plan.source:
            recorded = manifest.sources[raw.source].snapshot.reading
            reading[id] = recorded.get("columns", {}).get(raw.name, {}) | {"trimmed": recorded.get("trimmed", False)}
            dates += [id] if raw.name in recorded.get("dates", ()) else []
            flags |= {id: words} if (words := recorded.get("flags", {}).get(raw.name)) else {}
    index = BundleIndex(
        build=manifest.id,
        set=manifest.set,
        plan=manifest.plan,
        parameters=manifest.parameters,
        reading=reading,
        dates=tuple(dates),
        flags=flags,
    )
    return Bundle(index, build.plan, build.locate, partial(train_levels, build))


def pack(bundle: Bundle, data: Path) -> None:
    """Save a bundle in a model's data folder."""
    if len(bundle.index.parameters) <= _MOST_LOOSE_TABLES:
        bundle.save(data / _FOLDER)
        return
    data.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix="featurestore-") as folder, ZipFile(data / _ARCHIVE, "w") as archive:
        bundle.save(Path(folder))
        for path in sorted(Path(folder).rglob("*.*")):
            archive.write(path, path.relative_to(folder))


def unpack(data: Path) -> Bundle:
    """Load the bundle that `pack` saved."""
    if not (data / _ARCHIVE).exists():
        return Bundle.load(data / _FOLDER)
    with TemporaryDirectory(prefix="featurestore-") as folder, ZipFile(data / _ARCHIVE) as archive:
        archive.extractall(folder)
        bundle = Bundle.load(Path(folder))
        # A table is kept once it has been read, and the files are about to go.
        bundle.plan.to_json(lambda table: table.rows)
    return bundle


def modules_of(plan: Plan) -> dict[Path, bytes]:
    """The files that the plan's `python` and `text_embed` features need, each by its path from the project's folder."""
    definitions = plan.definitions(new_rows=True)
    exprs = (definitions[id] for id in upstream(plan.features.values(), definitions) if id in definitions)
    nodes = [node for expr in exprs for node in expr.walk()]
    models = {
        node.options["digest"]: node for node in nodes if isinstance(node, Vector) and node.method == "text_embed"
    }
    copies = [*(code_of(node).files() for node in nodes if isinstance(node, Invoke)), *map(copy_of, models.values())]
    return {path: content for files in copies for path, content in files.items()}


def write_modules(modules: dict[Path, bytes], folder: Path) -> None:
    for path, content in modules.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(content)
