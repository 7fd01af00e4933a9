"""The hash of a version. Stored versions are named by it, so its form must never change."""

from collections.abc import Mapping
from typing import Any

from featurestore.definitions.feature import FeatureSettings
from featurestore.definitions.layout import SOURCE
from featurestore.definitions.training_set import SetSettings
from featurestore.definitions.validation import dump, validate
from featurestore.definitions.version import Kind
from featurestore.expr.formula import Formula
from featurestore.hashing import content_hash
from featurestore.names import fold
from featurestore.transforms.base import canonical

Body = Mapping[str, Any]
_REFERENCE_SETTINGS = {"features", "label", "weight", "keep", "column", "by", "duplicates", "missing", "columns"}


def version_hash(kind: Kind, name: str, body: Body, parsed: FeatureSettings | None = None) -> str:
    """It depends on the body alone, so anyone can check it without the data. `parsed` saves parsing a feature again."""
    if kind == "source":
        of_grid = {"inputs": _stand_ins(body, as_written=True)} if "inputs" in body else {}
        return content_hash({"name": name, "settings": canonical(body["settings"])} | of_grid)
    if kind == "set":
        return content_hash(_of_set(body))
    return content_hash(_of_feature(body, parsed or FeatureSettings.parse(body["settings"])))


def _of_feature(body: Body, settings: FeatureSettings) -> dict[str, Any]:
    transform = settings.transform
    # The names of a list's columns become suffixes, so there their spelling counts.
    as_written = isinstance(getattr(transform, "input", None), tuple)
    own = transform.identity(_stand_ins(body, as_written=as_written)) | canonical(dump(settings.guards))
    return {"transform": transform.name, "revision": body["revision"], "settings": own}


def _of_set(body: Body) -> dict[str, Any]:
    settings, references = validate(SetSettings, body["settings"]), _stand_ins(body, as_written=True)

    def linked(value: Any, name: str = "") -> Any:
        if isinstance(value, dict):
            return {key: linked(item, key) for key, item in value.items()}
        if isinstance(value, list):
            return [linked(item, name) for item in value]
        return references[value] if isinstance(value, str) and name in _REFERENCE_SETTINGS else value

    identity: dict[str, Any] = linked(canonical(dump(settings))) | {"source": references[SOURCE]}
    if settings.where:
        identity["where"] = Formula(settings.where).identity(_stand_ins(body, as_written=False).get)
    return identity


def _stand_ins(body: Body, *, as_written: bool) -> dict[str, list[Any]]:
    """What each reference is hashed as. A column's letter case counts only if its source had a twin of it."""

    def stand_in(link: Body) -> list[Any]:
        if link.get("twinned"):
            return [link["name"], link["hash"], link["part"], "exactly"]
        is_folded = link["kind"] == "source" and link["part"] and not as_written
        return [link["name"], link["hash"], fold(link["part"]) if is_folded else link["part"]]

    return {text: stand_in(link) for text, link in body["inputs"].items()}
