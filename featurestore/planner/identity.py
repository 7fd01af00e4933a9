"""What the hash of a feature or a set covers. Stored versions are named by these, so their form must never change."""

from collections.abc import Mapping
from typing import Any

from featurestore.definitions.feature import FeatureSettings
from featurestore.definitions.training_set import SetSettings
from featurestore.definitions.validation import dump
from featurestore.definitions.version import Link
from featurestore.expr.formula import Formula
from featurestore.names import fold
from featurestore.planner.binder import Binder
from featurestore.planner.layout import SOURCE
from featurestore.transforms.base import canonical


def feature_identity(binder: Binder, settings: FeatureSettings, links: Mapping[str, Link]) -> dict[str, Any]:
    transform = settings.transform
    # The names of a list's columns become suffixes, so there their spelling counts.
    as_written = isinstance(getattr(transform, "input", None), tuple)
    references = {text: _stand_in(binder, link, as_written=as_written) for text, link in links.items()}
    own = transform.identity(references, binder.inputs(transform, links))
    if where := getattr(transform, "where", None):
        own["where"] = Formula(where).identity(fold)
    if transform.name == "formula":
        own["expr"] = Formula(getattr(transform, "expr", "")).identity(references.get)
    guards = canonical(dump(settings.guards))
    return {"transform": transform.name, "revision": transform.fingerprint(), "settings": own | guards}


def set_identity(binder: Binder, settings: SetSettings, links: Mapping[str, Link]) -> dict[str, Any]:
    references = {text: _stand_in(binder, link, as_written=True) for text, link in links.items()}

    def linked(value: Any, name: str = "") -> Any:
        if isinstance(value, dict):
            return {key: linked(item, key) for key, item in value.items()}
        if isinstance(value, list):
            return [linked(item, name) for item in value]
        return references[value] if isinstance(value, str) and name in _REFERENCE_SETTINGS else value

    identity: dict[str, Any] = linked(canonical(dump(settings))) | {"source": references[SOURCE]}
    if settings.where:
        identity["where"] = Formula(settings.where).identity(lambda text: _stand_in(binder, links[text]))
    return identity


_REFERENCE_SETTINGS = {"features", "label", "keep", "column", "by", "duplicates", "missing", "columns"}


def _stand_in(binder: Binder, link: Link, *, as_written: bool = False) -> list[str | None]:
    key, part = link
    if key.kind == "source" and part is not None and not as_written:
        part = binder.names(key).identity(part)
    return [key.name, key.hash, part]
