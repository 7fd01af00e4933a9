"""Checking that each stored version still has the hash that names it. It reads no data."""

from collections.abc import Iterator, Sequence

from featurestore.audit.logbook import Finding
from featurestore.definitions.feature import FeatureSettings
from featurestore.definitions.hashes import version_hash
from featurestore.definitions.version import Version
from featurestore.errors import FeatureStoreError
from featurestore.storage.backend import Backend
from featurestore.storage.locations import code_folders
from featurestore.transforms.base import Transform
from featurestore.transforms.catalogue import find_transform


def check_hashes(backend: Backend, versions: Sequence[Version]) -> Iterator[Finding]:
    for version in versions:
        subject = f"{version.key.kind} {version}"
        try:
            if version.key.kind == "feature" and (reason := _why_unknown(backend, version)):
                yield Finding(subject, "definition", reason, damage=False)
            elif version_hash(version.key.kind, version.key.name, version.body) != version.key.hash:
                yield Finding(subject, "definition", "its stored settings or inputs no longer give its hash.")
        except (FeatureStoreError, LookupError, TypeError) as error:
            yield Finding(subject, "definition", f"its stored definition cannot be read: {error}")


def _why_unknown(backend: Backend, version: Version) -> str | None:
    """Only the code that made a hash can make it again."""
    name = version.settings["transform"]
    has_module, folder = "function" in version.settings, code_folders(backend, [version]).get(version.key.name)
    try:
        transform = find_transform(name)
        is_plain = not has_module and transform.fingerprint is Transform.fingerprint
        parsed = None if is_plain else FeatureSettings.parse(version.settings, folder)
        revision = parsed.transform.fingerprint() if parsed else transform.revision
    except FeatureStoreError as error:
        return f"its code is not at hand: {error}"
    return None if revision == version.body["revision"] else f"the code of {name} has changed since it was registered."
