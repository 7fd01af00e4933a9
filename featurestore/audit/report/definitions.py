"""Every version of every definition, with what can be worked out from it: its sentence, defaults and timeline."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from featurestore.audit.catalogue import NO_WORDS, location_of, words_of
from featurestore.audit.changes import with_split
from featurestore.audit.sentences import computes, outside_history
from featurestore.definitions.changes import leaves
from featurestore.definitions.graph import Graph
from featurestore.definitions.training_set import SetSettings
from featurestore.definitions.validation import validate
from featurestore.definitions.version import Head, Key, Version
from featurestore.durations import microseconds
from featurestore.errors import DefinitionError
from featurestore.storage.registry.events import Event
from featurestore.transforms.history import Aggregate, Outcome
from featurestore.transforms.wording import duration

Json = dict[str, Any]
# `discover` registers nothing, so its measurements reach the store in the descriptions that it writes.
_FOUND = "Found by discover"
_ADDED = r" added (?P<gain>-?\d+\.\d+) to (?P<metric>[^.]+) on the folds, making (?P<score>-?\d+\.\d+)"


class Definitions:
    """All of a store's versions, given oldest first with the whole log."""

    def __init__(self, versions: Sequence[Version], heads: Sequence[Head], events: Sequence[Event]) -> None:
        self.versions = {version.key: version for version in versions}
        self._graph = Graph(versions)
        self._heads = {head.version.key[:2]: head for head in heads}
        self._events: dict[tuple[str, str], list[Event]] = defaultdict(list)
        for event in events:
            self._events[event.kind, event.name].append(event)

    def by_name(self, more: Mapping[Key, Json]) -> Iterator[Json]:
        """Each name with its versions, to each of which `more` adds."""
        versions = defaultdict(list)
        for key in self.versions:
            versions[key[:2]].append(self._version(key) | more[key])
        for (kind, name), head in self._heads.items():
            today = {"current": head.version.number, "archived": head.archived}
            location = location_of(head) if kind == "source" else None
            yield {"kind": kind, "name": name, **today, "location": location, "versions": versions[kind, name]}

    def every_setting(self, key: Key) -> Json:
        """A version's settings, those at their defaults too, with dots in the names of nested ones."""
        with suppress(DefinitionError):  # a plug-in is not installed
            if key.kind == "feature":
                feature = self._graph.feature(key)
                given = feature.transform.model_dump(mode="json", by_alias=True)
                implied = {name: value for name, value in feature.transform.implied().items() if not given[name]}
                return dict(leaves(given | implied | feature.guards.model_dump(mode="json")))
            if key.kind == "source":
                return dict(leaves(self._graph.source(key).model_dump(mode="json")))
            settings = validate(SetSettings, with_split(self.versions[key], self.versions).settings)
            unused = {"split": {"test"}} if settings.split and settings.split.method in ("none", "column") else None
            return dict(leaves(settings.model_dump(mode="json", by_alias=True, exclude=unused)))
        return {}

    def _version(self, key: Key) -> Json:
        version, written = self.versions[key], dict(leaves(self.versions[key].settings))
        defaults = {name: value for name, value in self.every_setting(key).items() if value and name not in written}
        found = {"number": version.number, "hash": key.hash, "settings": version.settings, "defaults": defaults}
        found |= NO_WORDS | words_of(key, self._heads[key[:2]], self._events[key[:2]])
        if key.kind == "feature":
            found |= {"computes": computes(self._graph, key), "gain": _gain("It", self._discovered(key))}
        elif key.kind == "set":
            found["gains"] = self._gains(version)
        with suppress(DefinitionError):
            found["timeline"] = self._timeline(version)
        return found

    def _discovered(self, key: Key) -> str:
        """What `discover` wrote of this very version. A later one may keep the words, but was not measured."""
        first_with: dict[str, str] = {}
        for event in self._events[key[:2]]:
            first_with.setdefault(event.details.get("description", ""), event.hash)
        return next((text for text, hash in first_with.items() if hash == key.hash and _FOUND in text), "")

    def _gains(self, training_set: Version) -> list[Json]:
        """What each feature and raw column added, if `discover` proposed the set."""
        if not (description := self._discovered(training_set.key)):
            return []
        links = [(text, training_set.links[text].key) for text in training_set.settings.get("features", ())]
        gains = {
            text: _gain("It", self._discovered(key)) if key.kind == "feature" else _gain(text, description)
            for text, key in links
        }
        return [{"name": text, **gain} for text, gain in gains.items() if gain]

    def _timeline(self, version: Version) -> Json | None:
        """For a set whose label looks ahead, or for an outcome: the features' windows, and those of the label."""
        graph, settings, links = self._graph, version.settings, version.links

        def transforms(start: Key) -> dict[str, Any]:
            keys = (key for key in outside_history(graph, start) if key.kind == "feature")
            return {key.name: graph.feature(key).transform for key in keys}

        if settings.get("transform") == "outcome":
            behind_label, features = transforms(version.key), []
        elif version.key.kind == "set" and "label" in settings:
            behind_label, features = transforms(links[settings["label"]].key), settings.get("features", [])
        else:
            return None
        labels = [_waits(name, o.within, o.settle) for name, o in behind_label.items() if isinstance(o, Outcome)]
        if version.key.kind == "set" and "settle" in settings:
            labels.append(_waits(settings["label"], None, settings["settle"]))
        if not labels:
            return None
        read = (each for text in features for each in transforms(links[text].key).values())
        windows = {window for each in read if isinstance(each, Aggregate) for window in each.windows}
        lengths = [duration(window) for window in sorted(filter(None, windows), key=microseconds)]
        return {"windows": [*lengths, *(["all earlier time"] if None in windows else [])], "labels": labels}


def _waits(label: str, within: str | None, settle: str | None) -> Json:
    """How long a label looks ahead, and how much longer it waits, in words. Either may be None."""
    lengths = {"within": within, "settle": settle}
    return {"name": label} | {
        part: duration(text) if text and microseconds(text) else None for part, text in lengths.items()
    }


def _gain(subject: str, description: str) -> Json | None:
    """The `gain` in a `metric`, and the `score` that it led to, from a sentence that starts with `subject`."""
    found = re.search(rf"(?<!\S){re.escape(subject)}{_ADDED}", description)
    return found and {"metric": found["metric"], "gain": float(found["gain"]), "score": float(found["score"])}
