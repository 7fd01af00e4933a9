"""What each version reads: its inputs, and the columns that decide which rows it sees."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from featurestore.definitions.version import Key, Version

# A version, one of its columns if it is a source, and what that is read for if it is not a plain input.
Read = tuple[Key, str | None, str | None]
_HISTORY = ("lookup", "aggregate")


class _Needs(NamedTuple):
    """What a feature leaves for its set to settle, since only a set says whose rows it is computed for."""

    # The sources whose columns it reads as the row's own. Any but the set's source is looked up.
    sources: frozenset[Key] = frozenset()
    # The row's columns that its history is matched by, and whether any of that history has a time.
    keys: frozenset[str] = frozenset()
    timed: bool = False


def reads_of(versions: Sequence[Version]) -> Iterator[tuple[Version, list[Read]]]:
    """`versions` must come after their inputs. A read that is repeated matters most the first time."""
    sources: dict[Key, dict[str, Any]] = {}
    needs: dict[Key, _Needs] = {}
    for version in versions:
        key, settings = version.key, version.settings
        if key.kind == "source":
            sources[key], needs[key] = settings, _Needs(frozenset([key]))
            yield version, []
            continue
        reads, need = _inputs(version), _together({needs[link.key] for link in version.links.values()})
        if key.kind == "set":
            reads += _row_columns(version, need, sources)
        elif settings["transform"] in _HISTORY:
            (source,) = need.sources
            pairs = _key_pairs(settings.get("by") or sources[source].get("key", ()))
            reads += [*_join(source, sources[source], pairs), *_condition(source, settings.get("where"))]
            need = _Needs(keys=frozenset(pairs.values()), timed="time" in sources[source])
        needs[key] = need
        yield version, reads


def _inputs(version: Version) -> list[Read]:
    roles = _roles_in_set(version) if version.key.kind == "set" else {}
    return [
        (key, part, roles.get(text)) if key.kind == "source" else (key, None, roles.get(text))
        for text, (key, part) in version.links.items()
    ]


def _roles_in_set(version: Version) -> dict[str, str | None]:
    """Whatever is not in the table decides the rows, through `where`, `split` or `drop`."""
    settings = version.settings
    return {
        **dict.fromkeys(version.links, "rows"),
        **dict.fromkeys(settings.get("keep", ()), "keep"),
        **dict.fromkeys(settings["features"]),
        settings.get("label", ""): "label",
    }


def _together(needs: set[_Needs]) -> _Needs:
    if len(needs) == 1:
        return needs.pop()
    sources, keys = (s for each in needs for s in each.sources), (key for each in needs for key in each.keys)
    return _Needs(frozenset(sources), frozenset(keys), any(each.timed for each in needs))


def _row_columns(version: Version, need: _Needs, sources: Mapping[Key, dict[str, Any]]) -> list[Read]:
    """The columns by which a set's rows are joined to other sources, and split."""
    own = next(key for key, part in version.links.values() if key.kind == "source" and part is None)
    settings, keys, timed, reads = version.settings, set(need.keys), need.timed, []
    for other in sorted(need.sources - {own}):
        pairs = _key_pairs(sources[other].get("key", ()))
        reads += _join(other, sources[other], pairs)
        keys, timed = keys | set(pairs), timed or "time" in sources[other]
    by_time = settings["split"].get("method") == "time" if "split" in settings else "label" in settings
    reads += [(own, name, "key") for name in sorted(keys)]
    return reads + ([(own, sources[own]["time"], "time")] if (timed or by_time) and "time" in sources[own] else [])


def _key_pairs(by: str | Sequence[str] | dict[str, str]) -> dict[str, str]:
    return by if isinstance(by, dict) else {name: name for name in ([by] if isinstance(by, str) else by)}


def _join(source: Key, settings: Mapping[str, Any], keys: Mapping[str, str]) -> list[Read]:
    times = [(source, settings[role], role) for role in ("time", "available") if role in settings]
    return [*((source, name, "key") for name in keys), *times]


def _condition(source: Key, where: str | None) -> list[Read]:
    if not where:
        return []
    from featurestore.expr.formula import Formula

    return [(source, name.removeprefix(f"{source.name}."), "where") for name in Formula(where).references]
