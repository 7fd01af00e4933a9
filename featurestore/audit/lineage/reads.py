"""What each stored version reads: its inputs, and the columns that decide which rows it sees.

It is worked out from the registry's settings alone, without the planner, which is slow to load and needs the data.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from featurestore.definitions.version import Key, Version

# A version, one of its columns if it is a source, and what that is read for if it is not a plain input.
Read = tuple[Key, str | None, str | None]
_HISTORY = ("lookup", "aggregate", "outcome")
# The links to the source in a feature's `over` and in a grid's `keys_of`. The modules that name them are slow to load.
_OVER, _KEYS_OF = "#over", "#keys_of"


class _Needs(NamedTuple):
    """What a feature leaves for its set to settle, since only a set says whose rows it is computed for."""

    # The sources whose columns it reads as the row's own. Any but the set's source is looked up.
    sources: frozenset[Key] = frozenset()
    # The row's columns that its history is matched by, and whether any of that history has a time.
    keys: frozenset[str] = frozenset()
    timed: bool = False


def reads_of(versions: Sequence[Version]) -> Iterator[tuple[Version, list[Read]]]:
    """What each version reads: its inputs, then the columns that decide which rows it sees.

    `versions` must come after their inputs. A column that is read twice keeps the role of its first read.
    """
    known: dict[Key, Version] = {}
    needs: dict[Key, _Needs] = {}
    for version in versions:
        key, reads = version.key, _inputs(version)
        known[key] = version
        if key.kind == "source":
            needs[key] = _Needs(frozenset([key]))
            if link := version.links.get(_KEYS_OF):  # a grid's columns are named after its source's key and time
                reads = _named_columns(events := known[link.key], "key", "time")
                own = {name: events.settings[name] for name in ("key", "time") if name in events.settings}
                known[key] = replace(version, body=version.body | {"settings": own})
        elif version.settings.get("transform") in _HISTORY:
            needs[key], joined = _history_reads(version, needs, known)
            reads += joined
        else:
            needs[key] = _together({needs[link.key] for link in version.links.values()})
            reads += _row_columns(version, needs[key], known) if key.kind == "set" else []
        yield version, reads


def _inputs(version: Version) -> list[Read]:
    roles = _roles_in_set(version) if version.key.kind == "set" else {_OVER: "rows"}
    return [
        (key, part, roles.get(text)) if key.kind == "source" else (key, None, roles.get(text))
        for text, (key, part) in version.links.items()
    ]


def _roles_in_set(version: Version) -> dict[str, str | None]:
    """The role of each of a set's inputs. One that is not in the table decides the rows, as through `where`."""
    settings = version.settings
    return {
        **dict.fromkeys(version.links, "rows"),
        **dict.fromkeys(settings.get("keep", ()), "keep"),
        **dict.fromkeys(settings.get("features", ())),
        settings.get("label", ""): "label",
    }


def _together(needs: set[_Needs]) -> _Needs:
    if len(needs) == 1:
        return needs.pop()
    sources, keys = (s for each in needs for s in each.sources), (key for each in needs for key in each.keys)
    return _Needs(frozenset(sources), frozenset(keys), any(each.timed for each in needs))


def _history_reads(
    version: Version, needs: Mapping[Key, _Needs], known: Mapping[Key, Version]
) -> tuple[_Needs, list[Read]]:
    """What a lookup, an aggregate or an outcome needs of the rows that ask it, and what it reads of its source."""
    settings, links = version.settings, version.links

    def needs_of(names: Iterable[str]) -> set[_Needs]:
        return {needs[links[name].key] for name in names if name in links}

    inputs = [settings["input"]] if isinstance(settings["input"], str) else settings["input"]
    source = min(_together(needs_of([_OVER]) or needs_of(inputs) or needs_of(links)).sources)
    pairs = _key_pairs(settings.get("by") or known[source].settings.get("key", ()))
    filters = [*_references(settings.get("where")), *settings.get("per", ())]
    # A name is a column of the source, unless it links to a feature. That feature is worked out for the source's rows.
    reads = _join(
        known[source], [name for name in pairs if name not in links], is_lookup=settings["transform"] == "lookup"
    )
    reads += [(source, name.removeprefix(f"{source.name}."), "where") for name in filters if name not in links]
    reads += _joins_of(known[source], _together(needs_of([*inputs, *pairs, *filters])), known)
    keys = frozenset(name for name in pairs.values() if name not in links)
    return _together({_Needs(keys=keys, timed="time" in known[source].settings), *needs_of(pairs.values())}), reads


def _row_columns(version: Version, need: _Needs, known: Mapping[Key, Version]) -> list[Read]:
    """The columns by which a set's rows are chosen, joined to other sources, and split."""
    own = known[next(key for key, part in version.links.values() if key.kind == "source" and part is None)]
    settings = version.settings
    by_time = settings["split"].get("method") == "time" if "split" in settings else "label" in settings
    looked_up = frozenset(key for key in need.sources if key.name != settings.get("acts_as"))
    reads = _joins_of(own, _Needs(looked_up, need.keys, need.timed or by_time), known)
    if "acts_as" in settings:
        reads += [(own.key, name, None) for name in _columns_read(version, settings["acts_as"], known)]
    return reads + (_named_columns(own, "id", "deleted", "available") if own.settings.get("id") else [])


def _joins_of(rows: Version, need: _Needs, known: Mapping[Key, Version]) -> list[Read]:
    """The columns, on both sides, by which the rows of a source get what `need` asks for."""
    keys, timed, reads = set(need.keys), need.timed, []
    for other in (known[key] for key in sorted(need.sources - {rows.key})):
        pairs = _key_pairs(other.settings.get("key", ()))
        reads += _join(other, pairs, is_lookup=True)
        keys, timed = keys | set(pairs), timed or "time" in other.settings
    return [
        *reads,
        *((rows.key, name, "key") for name in sorted(keys)),
        *(_named_columns(rows, "time") if timed else ()),
    ]


def _columns_read(version: Version, source: str, known: Mapping[Key, Version]) -> list[str]:
    """The columns of a source that a set and its features read outside any history."""
    pending, seen, names = [version], set[Key](), set[str]()
    while pending:
        for key, part in pending.pop().links.values():
            if key.kind == "source":
                names.update([part] if part and key.name == source else ())
            elif key not in seen and known[key].settings["transform"] not in _HISTORY:
                seen.add(key)
                pending.append(known[key])
    return sorted(names)


def _key_pairs(by: str | Sequence[str] | dict[str, str]) -> dict[str, str]:
    return by if isinstance(by, dict) else {name: name for name in ([by] if isinstance(by, str) else by)}


def _join(source: Version, keys: Iterable[str], *, is_lookup: bool) -> list[Read]:
    """The columns that decide which of a source's rows a join sees."""
    roles = ["time", "available", "id", "deleted", *(["valid_to"] if is_lookup else [])]
    return [*((source.key, name, "key") for name in keys), *_named_columns(source, *roles)]


def _named_columns(source: Version, *settings: str) -> list[Read]:
    """The columns that some of a source's settings name. Each setting is its columns' role."""
    return [(source.key, name, role) for role in settings for name in _key_pairs(source.settings.get(role) or ())]


def _references(formula: str | None) -> list[str]:
    if not formula:
        return []
    from featurestore.expr.formula import Formula

    return list(Formula(formula).references)
