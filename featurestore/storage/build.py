"""Opening a stored build, and storing a plan."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from types import MappingProxyType
from typing import Any

import pyarrow.parquet as pq

from featurestore.errors import StoreError
from featurestore.expr.estimators import Trusted
from featurestore.expr.modules import with_folders
from featurestore.expr.nodes import ParamTable
from featurestore.expr.plan import Plan, Step
from featurestore.storage.files import Staging, StoredFile
from featurestore.storage.manifest import FORMAT, Manifest

# Where a file can be read, once it is known to be whole.
Locate = Callable[[StoredFile], Path]
# Where to look for the modules of `python` features.
Folders = Callable[[], Sequence[Path]]


class StoredTable(ParamTable):
    """A fitted table that is already a file."""

    def __init__(self, file: StoredFile, locate: Locate) -> None:
        super().__init__(lambda: pq.ParquetFile(locate(file)).read())
        self.file = file


class Build:
    """A finished build. Its files are read, and checked, when they are first needed."""

    def __init__(
        self, manifest_file: StoredFile, locate: Locate, folders: Folders = tuple, trusted: Trusted = None
    ) -> None:
        self.manifest_file = manifest_file
        self.locate = locate
        self.folders, self.trusted = folders, trusted
        # By key, fitted steps that have been read from other plans. Reading this one's plan leaves its own there.
        self.known_steps: dict[str, Step] = {}

    @cached_property
    def manifest(self) -> Manifest:
        data = json.loads(self.locate(self.manifest_file).read_bytes())
        if data["format"] > FORMAT:
            raise StoreError(
                f"build {data['id']} has format {data['format']}, from a newer release. Upgrade featurestore."
            )
        return Manifest.model_validate(data)

    @property
    def id(self) -> str:
        return self.manifest.id

    @cached_property
    def plan(self) -> Plan:
        plan = load_plan(self.manifest.plan, self.locate, self.folders, self.trusted, self.known_steps.copy())
        self.known_steps.clear()
        self.known_steps |= {step.key: step for step in plan.steps if step.fitted}
        return plan


def load_plan(
    file: StoredFile,
    locate: Locate,
    folders: Folders = tuple,
    trusted: Trusted = None,
    known: Mapping[str, Step] = MappingProxyType({}),
) -> Plan:
    """Steps that are `known` by their keys are not parsed again."""
    tables: dict[str, StoredTable] = {}

    def load(saved: dict[str, Any]) -> StoredTable:
        return tables.setdefault(saved["path"], StoredTable(StoredFile(**saved), locate))

    data = json.loads(locate(file).read_bytes())
    unknown = [step for step in data["steps"] if step["key"] not in known]
    plan = with_folders(Plan.from_json(data | {"steps": unknown}, load), folders, trusted)
    parsed = iter(plan.steps)
    return replace(plan, steps=tuple(known.get(step["key"]) or next(parsed) for step in data["steps"]))


def save_plan(plan: Plan, staging: Staging) -> tuple[StoredFile, tuple[StoredFile, ...]]:
    """The plan's file, and the files of its fitted tables."""
    saved: dict[ParamTable, StoredFile] = {}

    def write(table: ParamTable) -> StoredFile:
        pq.write_table(table.rows, path := staging.new_path(), use_dictionary=False)
        return staging.add("parameters", path)

    def save(table: ParamTable) -> dict[str, Any]:
        if table not in saved:
            saved[table] = table.file if isinstance(table, StoredTable) else write(table)
        return saved[table].model_dump()

    file = staging.add_json("plans", json.dumps(plan.to_json(save), allow_nan=False))
    return file, tuple(dict.fromkeys(saved.values()))
