"""Finds a transform by name, among our own and those that other packages add."""

from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING

from featurestore.errors import DefinitionError, suggest
from featurestore.transforms.base import Transform

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

ENTRY_POINT_GROUP = "featurestore.transforms"
# The modules of this package that hold transforms, in the order of the reference docs.
_FAMILIES = (
    "custom", "maths", "scaling", "cleaning", "bins", "categories", "target", "groups", "parts", "text", "learned",
    "estimators", "history",
)  # fmt: skip


def find_transform(name: str) -> type[Transform]:
    """The transform that `transform: name` means. A plug-in cannot replace one of ours."""
    if name in _built_in():
        return _built_in()[name]
    plug_ins = _plug_ins()
    if name not in plug_ins:
        raise DefinitionError(f"there is no transform '{name}'.{suggest(name, [*_built_in(), *plug_ins])}")
    return _load(plug_ins[name])


def all_transforms() -> dict[str, type[Transform]]:
    """Every transform by name: ours by family, then the plug-ins."""
    return _built_in() | {name: _load(entry) for name, entry in _plug_ins().items() if name not in _built_in()}


@cache
def _built_in() -> dict[str, type[Transform]]:
    modules = [import_module(f"{__package__}.{family}") for family in _FAMILIES]
    return {
        member.name: member
        for module in modules
        for member in vars(module).values()
        if _is_transform(member) and member.__module__ == module.__name__
    }


def _plug_ins() -> dict[str, "EntryPoint"]:
    from importlib.metadata import entry_points

    return {entry.name: entry for entry in entry_points(group=ENTRY_POINT_GROUP)}


def _load(entry: "EntryPoint") -> type[Transform]:
    plug_in = f"the plug-in transform '{entry.name}' ({entry.value})"
    try:
        found: type[Transform] = entry.load()
    except Exception as error:
        raise DefinitionError(f"{plug_in} failed to load: {error!r}. Reinstall or remove its package.") from error
    if not _is_transform(found) or found.name != entry.name:
        raise DefinitionError(f"{plug_in} must be a subclass of Transform whose `name` is '{entry.name}'.")
    return found


def _is_transform(member: object) -> bool:
    return isinstance(member, type) and issubclass(member, Transform) and hasattr(member, "name")
