"""Which settings differ between two versions of a definition."""

from collections.abc import Iterator, Mapping
from typing import Any

from featurestore.definitions.version import Version
from featurestore.errors import DefinitionError
from featurestore.expr.formula import Formula
from featurestore.transforms.catalogue import find_transform


def setting_changes(before: Version, after: Version) -> list[dict[str, Any]]:
    """The settings that differ, with None for one that is absent. `revision` stands for the transform's code."""
    old, new = before.settings, after.settings
    if "transform" in old and old["transform"] == new["transform"]:
        defaults = _defaults(old["transform"])
        old, new = (defaults | each.settings | {"revision": each.body["revision"]} for each in (before, after))
    formulas = {"where", *(["expr"] if new.get("transform") == "formula" else [])}
    return [each for each in differences(old, new) if each["name"] not in formulas or not _is_respelled(each)]


def _is_respelled(change: Mapping[str, Any]) -> bool:
    a, b = change["before"], change["after"]
    return bool(a and b) and Formula(a).identity(str) == Formula(b).identity(str)


def _defaults(transform: str) -> dict[str, Any]:
    try:
        fields = find_transform(transform).model_fields
    except DefinitionError:  # its plugin is not installed
        return {}
    return {name: field.default for name, field in fields.items() if isinstance(field.default, str | int | float)}


def differences(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The entries that differ, with dots in the names of nested ones."""
    old, new = dict(leaves(before)), dict(leaves(after))
    pairs = ((name, old.get(name), new.get(name)) for name in old | new)
    return [{"name": name, "before": a, "after": b} for name, a, b in pairs if a != b]


def leaves(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each value in nested mappings, under its dotted name."""
    for name, value in values.items():
        if isinstance(value, Mapping) and value:
            yield from leaves(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value
