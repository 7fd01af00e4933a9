"""A set's definitions, apart from any fit."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

from featurestore.build.drafts import heads_behind
from featurestore.build.job import Job, start_job
from featurestore.definitions.feature import FeatureSettings
from featurestore.definitions.graph import Graph
from featurestore.definitions.layout import SetLayout
from featurestore.definitions.objects import Definition, Recorded
from featurestore.definitions.training_set import Select
from featurestore.definitions.validation import dump, validate
from featurestore.definitions.version import Key, Version
from featurestore.errors import DefinitionError, about
from featurestore.settings import Settings
from featurestore.storage.backend import Backend
from featurestore.storage.draft import DraftBackend
from featurestore.storage.manifest import Manifest, Snapshot

# What parameters call the set's own step.
_SELECT = "select"


@dataclass(frozen=True, eq=False, repr=False)
class Recipe:
    """It can be sent to another process, which opens the store again."""

    store: Settings
    key: Key
    versions: Mapping[Key, Version]
    # They say how each source's columns are typed and read.
    snapshots: Mapping[Key, Snapshot] = field(default_factory=dict)
    # The build whose snapshots hold the sources' rows too, in place of today's data.
    built: Manifest | None = None
    # The draft of the store that the definitions are in, if any.
    draft: DraftBackend | None = None

    @classmethod
    def find(cls, backend: Backend, reference: str) -> Self:
        """Of a set on today's data, or of a build on its own."""
        if entry := backend.registry.builds.get(reference):
            return cls.of_build(backend, backend.open(entry).manifest)
        recipe = cls._of(backend, backend.registry.versions.find(reference, "set").key)
        with recipe.job() as job:
            return replace(recipe, snapshots={key: job.snapshot_of(key) for key in recipe.sources})

    @classmethod
    def of_build(cls, backend: Backend, manifest: Manifest) -> Self:
        recipe = cls._of(backend, manifest.set_key)
        return replace(recipe, snapshots=manifest.snapshots, built=manifest)

    @classmethod
    def _of(cls, backend: Backend, key: Key) -> Self:
        versions = {each.key: each for each in backend.registry.versions.upstream([key])}
        return cls(backend.settings, key, versions, draft=backend if isinstance(backend, DraftBackend) else None)

    def __repr__(self) -> str:
        return f"<{self.versions[self.key]}>"

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_store"}

    @cached_property
    def _store(self) -> Backend:
        return Backend(self.store)

    @property
    def _backend(self) -> Backend:
        """A transformer may outlive its draft."""
        return self.draft if self.draft and self.draft.is_open else self._store

    @property
    def sources(self) -> list[Key]:
        return [key for key in self.versions if key.kind == "source"]

    def layout(self) -> SetLayout:
        return SetLayout(Graph(self.versions.values()), self.key)

    @contextmanager
    def job(self, changes: Mapping[str, Any] | None = None) -> Iterator[Job]:
        """A job that knows the definitions, with `changes` to some of their `parameters`."""
        with start_job(self._backend) as job, about(f"set {self.versions[self.key]}"):
            # A changed version keeps its key, so it must never meet the store's earlier fits.
            for version in self._changed(changes or {}):
                job.graph.add(version)
            job.load([self.key])
            if self.built:
                job.read_as_built(self.built)
            yield job
            job.keep_ingests()

    @cached_property
    def parameters(self) -> dict[str, Any]:
        """Each setting that can be tuned, as `feature__setting` or `select__setting`."""
        found: dict[str, Any] = {}
        for key in (key for key in self.versions if key.kind == "feature"):
            transform = FeatureSettings.parse(self.versions[key].settings).transform
            settings = transform.model_dump(by_alias=True, exclude=set(transform.reference_settings))
            found |= {f"{key.name}__{name}": value for name, value in settings.items()}
        select = self.layout().settings.select
        return found | {f"{_SELECT}__{name}": value for name, value in select or ()}

    def definitions(self, changes: Mapping[str, Any]) -> list[Definition]:
        """The set and its features, with `changes` to some of their `parameters`, ready to be registered."""
        heads = heads_behind(self._backend, Graph(self.versions.values()), [self.key])
        for version in self._changed(changes):
            key, before = version.key, self.versions[version.key].settings
            if version.settings == before:
                continue
            if key not in heads:
                raise DefinitionError(f"set {self} pins {version}, whose settings cannot change. Remove the pin.")
            # What was not tuned stays as it was written, such as a selector.
            tuned = {name for name in {*before, *version.settings} if before.get(name) != version.settings.get(name)}
            kept = {name: value for name, value in heads[key].settings.items() if name not in tuned}
            heads[key] = replace(heads[key], settings=kept | {n: v for n, v in version.settings.items() if n in tuned})
        return [Recorded(head) for key, head in heads.items() if key.kind != "source"]

    def _changed(self, changes: Mapping[str, Any]) -> Iterator[Version]:
        for key, version in self.versions.items():
            owner = _SELECT if key.kind == "set" else key.name
            parts = ((*name.rpartition("__"), value) for name, value in changes.items())
            own = {setting: value for name, _, setting, value in parts if name == owner}
            if own and key.kind == "feature":
                with about(f"feature '{key.name}'"):
                    yield replace(version, body=version.body | {"settings": _with_changes(version.settings, own)})
            elif own and key.kind == "set" and (select := version.settings.get(_SELECT)):
                settings = version.settings | {_SELECT: dump(validate(Select, select | own))}
                yield replace(version, body=version.body | {"settings": settings})


def _with_changes(settings: dict[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    before, after = FeatureSettings.parse(settings), FeatureSettings.parse({**settings, **changes})
    if after.transform.references() != before.transform.references():
        raise DefinitionError("a parameter cannot change what a feature reads. Register another version instead.")
    return after.dump()
