"""Giving definitions their versions: each reference is linked, each type checked, and the result hashed."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from featurestore import limits
from featurestore.definitions.binder import Binder, Schema
from featurestore.definitions.feature import FeatureSettings
from featurestore.definitions.graph import Graph
from featurestore.definitions.hashes import version_hash
from featurestore.definitions.joins import OVER, check_event_columns, event_source, refuse_expiry
from featurestore.definitions.layout import SOURCE, SetLayout
from featurestore.definitions.review import Review, review_set, review_source
from featurestore.definitions.selectors import Selector
from featurestore.definitions.sketch import sketch, sketch_all
from featurestore.definitions.training_set import SetSettings
from featurestore.definitions.validation import dump, validate
from featurestore.definitions.version import KINDS, Key, Kind, Link, Name, Version
from featurestore.errors import DefinitionError, LeakError, about, listed, suggest
from featurestore.expr.formula import Formula
from featurestore.names import ColumnNames, fold
from featurestore.transforms.history import HistoryTransform

# The name under which a grid's version links to the source of its keys.
KEYS_OF = "#keys_of"


class Reference(NamedTuple):
    """`source.part`, or `feature[_part][@pin]`."""

    is_column: bool
    name: str
    part: str | None
    pin: str | None = None


class Namespace:
    """The names of today's sources and features."""

    def __init__(self, sources: Collection[str], features: Collection[str]) -> None:
        self._sources = sources
        self._features = features

    def read(self, text: str) -> Reference:
        """A reference in a feature, or among a set's features."""
        source, dot, column = text.partition(".")
        if dot and source in self._sources:
            return Reference(True, source, column)
        if feature := next(self._features_named(text), None):
            return feature
        if dot:
            raise DefinitionError(f"there is no source '{source}'.{suggest(source, self._sources)}")
        raise self.no_feature(text)

    def read_in_set(self, text: str, source: str, columns: ColumnNames, gives: Callable[[str, str], bool]) -> Reference:
        """A reference in which a bare name can also be a column of the set's source.

        `gives` tells whether a feature is known to have an output with some suffix.
        """
        if text in columns:
            if any(
                not each.pin and (not each.part or gives(each.name, each.part)) for each in self._features_named(text)
            ):
                raise DefinitionError(
                    f"'{text}' is both a feature and a column of '{source}'. "
                    f"Write {source}.{text} for the column, or give the feature another name."
                )
            return Reference(True, source, text)
        if "." in text or any(self._features_named(text)):
            return self.read(text)
        options = [*columns, *self._features]
        raise DefinitionError(f"'{text}' is neither a column of '{source}' nor a feature.{suggest(text, options)}")

    def find(self, text: str) -> Reference | None:
        """As `read`, but None for text that is neither a feature nor written as a column of a source."""
        source, dot, _ = text.partition(".")
        return self.read(text) if (dot and source in self._sources) or any(self._features_named(text)) else None

    def no_feature(self, text: str) -> DefinitionError:
        nearest = suggest(text, self._features)
        hint = nearest if "Did you mean" in nearest else " A column is written source.column."
        return DefinitionError(f"there is no feature '{text}'.{hint}")

    def _features_named(self, text: str) -> Iterator[Reference]:
        """The features that `text` could be, or be one column of, the longest name first."""
        pinned = re.fullmatch(r"(.+)@([0-9a-f]+)", text)
        name, pin = pinned.groups() if pinned else (text, None)
        if name in self._features:
            yield Reference(False, name, None, pin)
        for end in range(len(name) - 1, 0, -1):
            if name[end] == "_" and name[:end] in self._features:
                yield Reference(False, name[:end], name[end + 1 :], pin)


@dataclass(frozen=True)
class Proposed:
    """A definition that is to be given a version. `subject` names it in messages."""

    settings: dict[str, Any]
    subject: str


def dependents(graph: Graph, current: Mapping[Name, Key], names: Iterable[Name]) -> set[Name]:
    """The current definitions that read any of `names`, however indirectly."""
    readers = defaultdict(list)
    for reader, key in current.items():
        for read in graph.inputs(key):
            readers[read.kind, read.name].append(reader)
    found: set[Name] = set()
    pending = list(names)
    while pending:
        fresh = set(readers[pending.pop()]) - found
        found |= fresh
        pending += fresh
    return found


class Linker:
    """Links `proposed` against each other and the `current` versions, all of which `graph` holds.

    `pinned` finds the version of a feature that a number or a hash stands for, and adds it to the graph.
    """

    def __init__(
        self,
        graph: Graph,
        current: Mapping[Name, Key],
        proposed: Mapping[Name, Proposed],
        pinned: Callable[[str, str], Key],
        snapshot_of: Callable[[Key], Schema],
    ) -> None:
        self._graph = graph
        self._current = current
        self._proposed = dict(proposed)
        self._pinned = pinned
        self._binder = Binder(graph, snapshot_of)
        self._sources = {name for kind, name in (*current, *proposed) if kind == "source"}
        self._features = {name for kind, name in (*current, *proposed) if kind == "feature"}
        self._namespace = Namespace(self._sources, self._features)
        self._linked: dict[Name, Key] = {}
        self._parsed: dict[str, FeatureSettings] = {}
        self._depths: dict[Key, int] = {}
        self.reviews: dict[Key, Review] = {}  # of the sets that have been linked

    def link(self) -> dict[Name, Key]:
        """The version of each proposed definition, inputs first. New ones are added to the graph."""
        self._refuse_takeovers()
        for kind in KINDS:
            names = [name for of_kind, name in self._proposed if of_kind == kind]
            link = {"source": self._link_source, "feature": self._link_feature, "set": self._link_set}[kind]
            if kind == "source":
                names.sort(key=lambda name: "keys_of" in self._proposed["source", name].settings)
            for name in self._in_order(names) if kind == "feature" else names:
                written = self._proposed[kind, name]
                with about(written.subject):
                    self._linked[kind, name] = link(name, written.settings)
        return self._linked

    def _refuse_takeovers(self) -> None:
        """A new feature must not change what a registered reference to one column of another means."""
        for name, key in self._current.items():
            for text, link in self._graph[key].links.items() if name not in self._proposed else ():
                if (
                    link.key.kind == "feature"
                    and link.part
                    and (taker := self._namespace.read(text).name) != link.key.name
                ):
                    raise DefinitionError(
                        f"{key.kind} '{key.name}' reads '{text}', a column of '{link.key.name}', "
                        f"so no feature can be named '{taker}'. Choose another name."
                    )

    def _link_source(self, name: str, settings: dict[str, Any]) -> Key:
        body: dict[str, Any] = {"settings": settings}
        if keys_of := settings.get("keys_of"):
            body["inputs"] = self._to_json({KEYS_OF: Link(self._source_of_grid(keys_of))})
        key = self._add("source", name, body)
        review_source(self._binder, key)
        check_event_columns(self._binder, key)
        return key

    def _source_of_grid(self, name: str) -> Key:
        self._require_source(name, "`keys_of`: ")
        written = self._proposed.get(("source", name))
        if "keys_of" in (written or self._graph[self._key("source", name)]).settings:
            raise DefinitionError(f"`keys_of`: '{name}' is itself a grid. Name the source that holds the events.")
        return self._key("source", name)

    def _require_source(self, name: str, setting: str = "") -> None:
        if name not in self._sources:
            raise DefinitionError(f"{setting}there is no source '{name}'.{suggest(name, self._sources)}")

    def _parse_feature(self, name: str, written: Proposed) -> None:
        """Read a feature's settings, with the columns that its selectors pick in their place."""
        parsed = self._graph.parse(name, written.settings)
        if (expanded := self._expand(parsed.choices)) != list(parsed.choices):
            settings = self._graph.parse(name, written.settings | {"input": expanded}).dump()
            self._proposed["feature", name] = Proposed(settings, written.subject)
            parsed = self._graph.parse(name, settings)
        self._parsed[name] = parsed

    def _expand(self, choices: Sequence[str | Selector], skipped: Collection[tuple[str, str]] = ()) -> list[str]:
        """References, with each selector's columns in its place. A column that is also named is not repeated."""
        read = [self._as_selector(each) or each for each in choices]
        named = (each.partition(".") for each in read if isinstance(each, str))
        taken, expanded = {(source, fold(column)) for source, _, column in named}, list[str]()
        for each in read:
            if isinstance(each, str):
                expanded.append(each)
                continue
            self._require_source(each.source)
            key, others = self._key("source", each.source), {name for of, name in skipped if of == each.source}
            picked = each.pick(self._binder.snapshot_of(key).columns, self._graph.source(key), others)
            expanded += [f"{each.source}.{name}" for name in picked if (each.source, fold(name)) not in taken]
            taken |= {(each.source, fold(name)) for name in picked}
        return expanded

    def _as_selector(self, choice: str | Selector) -> Selector | None:
        """Text with a `*` is a selector, unless a column has that very name."""
        if isinstance(choice, Selector):
            return choice
        source, _, pattern = choice.partition(".")
        if "*" not in pattern or source not in self._sources or pattern in self._columns_of(source):
            return None
        return validate(Selector, {"source": source, "match": pattern})

    def _columns_of(self, source: str) -> ColumnNames:
        return self._binder.names(self._key("source", source))

    def _link_feature(self, name: str, settings: dict[str, Any]) -> Key:
        parsed = self._parsed[name]
        links = self._links(parsed, self._references(parsed))
        if isinstance(transform := parsed.transform, HistoryTransform):
            source = event_source(self._binder, transform, links)
            named = self._named_in_history(transform, source)
            links |= {text: self._link(text, reference) for text, reference in named.items()}
            if self._is_by_key(transform, source) and named.keys().isdisjoint(transform.key_pairs(())):
                settings = {setting: value for setting, value in settings.items() if setting != "by"}
                parsed = self._graph.parse(name, settings)
        if not parsed.guards.allow_leak:
            self._refuse_expiries(links.values())
        body = {"settings": settings, "revision": self._fingerprint(name, settings), "inputs": self._to_json(links)}
        key = self._add("feature", name, body, parsed)
        if self._depth(key) > limits.GRAPH_DEPTH:
            raise DefinitionError(f"it ends a chain of more than {limits.GRAPH_DEPTH} features, which is the limit.")
        sketch(self._binder, key)
        return key

    def _fingerprint(self, name: str, settings: dict[str, Any]) -> int | str:
        """What stands for a feature's code. A function that has not changed keeps the form that its version has."""
        transform, current = self._parsed[name].transform, self._current.get(("feature", name))
        if current and (body := self._graph[current].body)["settings"] == settings:
            recorded: int | str = body["revision"]
            if transform.has_fingerprint(recorded):
                return recorded
        return transform.fingerprint()

    def _links(self, settings: FeatureSettings, references: Mapping[str, Reference]) -> dict[str, Link]:
        """The links of a feature's inputs, and of the source that it names in `over`."""
        links = {text: self._link(text, reference) for text, reference in references.items()}
        if isinstance(settings.transform, HistoryTransform) and (over := settings.transform.over):
            self._require_source(over, "`over`: ")
            links[OVER] = Link(self._key("source", over))
        return links

    def _named_in_history(self, transform: HistoryTransform, source: Key) -> dict[str, Reference]:
        """The names in `where`, `by` and `per` that are not plain columns. A column wins over a feature of its name."""
        columns = self._binder.names(source)
        spellings = {name: (name, name.removeprefix(f"{source.name}.")) for name in transform.event_names()}
        on_events = [name for name, either in spellings.items() if not any(each in columns for each in either)]
        on_rows = [name for name in transform.key_pairs(()).values() if self._namespace.find(name)]
        names = [*on_events, *(name for name in on_rows if not self._is_column_of_a_set(name))]
        return {name: found for name in names if (found := self._namespace.find(name))}

    def _is_column_of_a_set(self, name: str) -> bool:
        """A feature does not know its rows, so every source that gives a set its rows is asked."""
        sets = {each: self._graph[key].settings for each, key in self._current.items() if key.kind == "set"}
        sets |= {each: written.settings for each, written in self._proposed.items() if each[0] == "set"}
        sources = self._sources & {settings.get("source") for settings in sets.values()}
        return any(name in self._columns_of(source) for source in sources)

    def _is_by_key(self, transform: HistoryTransform, source: Key) -> bool:
        """Whether `by` only spells out its default."""
        key = self._graph.source(source).key
        return [*transform.key_pairs(key).items()] == [(name, name) for name in key]

    def _refuse_expiries(self, links: Iterable[Link]) -> None:
        for key, part in links:
            if key.kind == "source" and part:
                refuse_expiry(self._binder, key, part)

    def _link_set(self, name: str, written: dict[str, Any]) -> Key:
        settings = validate(SetSettings, written)
        self._require_source(settings.source)
        if settings.acts_as:
            self._require_source(settings.acts_as, "`acts_as`: ")
        if settings.acts_as == settings.source:
            raise DefinitionError(f"`acts_as` names the set's own source, '{settings.source}'. Remove it.")
        source = self._key("source", settings.source)
        if settings.split and dump(settings.split) == dump(settings.default_split(self._graph.source(source))):
            settings = settings.model_copy(update={"split": None})
        columns = self._binder.names(source)
        in_set = [*settings.named_columns(), *(Formula(settings.where).references if settings.where else ())]
        references = {text: self._namespace.read_in_set(text, source.name, columns, self._gives) for text in in_set}
        if any(map(self._as_selector, settings.choices)):
            expanded = self._expand(settings.choices, self._not_for_x(settings, references))
            settings = settings.model_copy(update={"choices": tuple(expanded)})
        for text in settings.features:
            if text in columns and text not in self._features:
                raise DefinitionError(f"'{text}' is a column. Among `features`, write it {source.name}.{text}.")
            references[text] = self._namespace.read(text)
        links = {SOURCE: Link(source)} | {text: self._link(text, reference) for text, reference in references.items()}
        self._refuse_expiries(links[text] for text in settings.features)
        key = self._add("set", name, {"settings": dump(settings), "inputs": self._to_json(links)})
        layout = SetLayout(self._graph, key)
        try:
            self.reviews[key] = review_set(self._graph, layout, self._binder.snapshot_of)
        except LeakError as error:
            raise LeakError(f"{error}{self._advice_on_lists(layout)}") from None
        return key

    def _not_for_x(self, settings: SetSettings, references: Mapping[str, Reference]) -> set[tuple[str, str]]:
        """The columns that a set's selectors skip: the label's, and those that split, weigh or are kept."""
        split = settings.split
        others = [settings.weight, *settings.keep, *((split.column, *split.by) if split else ())]
        named = (references[text] for text in others if text)
        skipped = {(each.name, fold(each.part or "")) for each in named if each.is_column}
        if label := settings.label:
            skipped |= self._graph.columns_behind(self._link(label, references[label]))
        alike = {settings.source, settings.acts_as or settings.source}
        return skipped | {(other, name) for source, name in skipped if source in alike for other in alike}

    def _advice_on_lists(self, layout: SetLayout) -> str:
        """A feature's selector knows no set, so it may have picked the label."""
        label = layout.settings.label
        secret = self._graph.columns_behind(layout.link(label)) if label else set()
        for key in self._graph.closure(layout.keys(layout.settings.features)):
            texts = self._graph[key].settings.get("input")
            links = [self._graph[key].links[text] for text in texts] if isinstance(texts, list) else []
            if picked := [part for read, part in links if part and (read.name, fold(part)) in secret]:
                return f" If a selector in '{key.name}' picked it, give that `except: [{listed(picked)}]`."
        return ""

    def _gives(self, feature: str, suffix: str) -> bool:
        sketch_all(self._binder, [key := self._key("feature", feature)])
        return suffix in self._binder.outputs[key]

    def _add(self, kind: Kind, name: str, body: dict[str, Any], parsed: FeatureSettings | None = None) -> Key:
        return self._graph.add(Version(Key(kind, name, version_hash(kind, name, body, parsed)), body), parsed).key

    def _to_json(self, links: Mapping[str, Link]) -> dict[str, Any]:
        def twinned(link: Link) -> bool:
            return link.key.kind == "source" and bool(link.part and self._binder.names(link.key).has_twin(link.part))

        return {text: link.to_json() | ({"twinned": True} if twinned(link) else {}) for text, link in links.items()}

    def _references(self, settings: FeatureSettings) -> dict[str, Reference]:
        texts = [text for texts in settings.transform.references().values() for text in texts]
        return {text: self._namespace.read(text) for text in texts}

    def _key(self, kind: Kind, name: str) -> Key:
        return self._linked.get((kind, name)) or self._current[kind, name]

    def _link(self, text: str, reference: Reference) -> Link:
        if reference.is_column:
            return Link(self._key("source", reference.name), reference.part)
        if (
            reference.pin
            and ("feature", reference.name) not in self._current
            and ("feature", reference.name) in self._proposed
        ):
            raise DefinitionError(f"'{text}' pins a version that this store lacks. Register '{reference.name}' first.")
        key = self._pinned(reference.name, reference.pin) if reference.pin else self._key("feature", reference.name)
        if key not in self._binder.outputs:
            sketch_all(self._binder, [key])
        if reference.part is not None and None in self._binder.outputs[key] and key not in self._binder.elastic:
            raise self._namespace.no_feature(text)
        return Link(key, reference.part)

    def _depth(self, key: Key) -> int:
        if key not in self._depths:
            self._depths[key] = (key.kind == "feature") + max(map(self._depth, self._graph.inputs(key)), default=0)
        return self._depths[key]

    def _in_order(self, names: list[str]) -> Iterator[str]:
        """The proposed features, each after those that it reads. Each must be linked before the next is taken."""
        for name in names:
            written = self._proposed["feature", name]
            with about(written.subject):
                self._parse_feature(name, written)
        for first in names:
            chain = {} if ("feature", first) in self._linked else {first: None}
            while chain:
                name = next(reversed(chain))
                with about(self._proposed["feature", name].subject):
                    needed = self._next_needed(name)
                if needed is None:
                    yield chain.popitem()[0]
                elif needed in chain:
                    cycle = [*[*chain][[*chain].index(needed) :], needed]
                    subject = self._proposed["feature", needed].subject
                    raise DefinitionError(f"{subject} reads itself: {' -> '.join(cycle)}.")
                else:
                    chain[needed] = None

    def _next_needed(self, name: str) -> str | None:
        """A feature that must be linked before this one. What `where` and `by` name depends on what `input` reads."""
        parsed = self._parsed[name]
        references = self._references(parsed)
        for text, reference in references.items():
            if reference.name == name and reference.part and not reference.is_column:
                raise self._namespace.no_feature(text)
        needed = self._first_unlinked(references.values())
        if needed or not isinstance(parsed.transform, HistoryTransform):
            return needed
        source = event_source(self._binder, parsed.transform, self._links(parsed, references))
        return self._first_unlinked(self._named_in_history(parsed.transform, source).values())

    def _first_unlinked(self, references: Iterable[Reference]) -> str | None:
        names = (each.name for each in references if not each.is_column and not each.pin)
        waiting = (name for name in names if ("feature", name) in self._proposed)
        return next((name for name in waiting if ("feature", name) not in self._linked), None)
