"""Content hashes. Stored versions and builds are named by these, so their form must never change."""

import hashlib
import json


def canonical_json(value: object) -> str:
    """One spelling for each JSON value: sorted keys, no spaces, ASCII only."""
    return json.dumps(value, sort_keys=True, separators=(",", ":"), allow_nan=False)


def content_hash(value: object) -> str:
    """The SHA-256 of a JSON value, in hexadecimal."""
    return hashlib.sha256(canonical_json(value).encode()).hexdigest()
