"""Putting the page together: its markup, style and scripts, and the store's data as JSON."""

import base64
import hashlib
import json
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Any

from featurestore.audit.report.content import content
from featurestore.errors import DataError
from featurestore.storage.backend import Backend

_SCRIPTS = ("elements.js", "charts.js", "lineage.js", "catalogue.js", "builds.js", "app.js")
_LARGEST_EXACT = 2**53


def write_report(backend: Backend, output: Path) -> Path:
    if not output.parent.is_dir():
        raise DataError(f"cannot write {output}: there is no folder {output.parent}.")
    page = _page(content(backend))
    try:
        output.write_bytes(page.encode())
    except OSError as error:
        raise DataError(f"cannot write {output}: {error.strerror}.") from None
    return output


def _page(data: dict[str, Any]) -> str:
    style, script = _asset("style.css"), "\n".join(['"use strict";', *map(_asset, _SCRIPTS)])
    return Template(_asset("page.html")).substitute(
        style=style,
        script=script,
        style_hash=_digest(style),
        script_hash=_digest(script),
        # With no `<` in it, nothing that a user wrote can end the element that holds the data.
        data=json.dumps(_exact(data), separators=(",", ":"), allow_nan=False).replace("<", "\\u003c"),
    )


def _asset(name: str) -> str:
    return (files("featurestore.audit.report") / "assets" / name).read_text(encoding="utf-8")


def _digest(text: str) -> str:
    """How a content security policy names the one script, and the one style, that may run."""
    return "sha256-" + base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()


def _exact(value: Any) -> Any:
    """Integers that JavaScript would round become text."""
    if isinstance(value, dict):
        return {name: _exact(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_exact(item) for item in value]
    return str(value) if isinstance(value, int) and abs(value) > _LARGEST_EXACT else value
