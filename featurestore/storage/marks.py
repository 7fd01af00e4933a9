"""Each commit leaves, among the files, an empty one named after the registry's latest event.

A registry that lacks a marked event is not the one that these files belong to, or not all of it. To such a registry
everything looks unused, so gc checks the marks before it deletes.
"""

from featurestore.storage.files import Files

MARKS = "marks"


def leave_mark(files: Files, chain: str) -> None:
    if files.bucket:
        files.bucket.touch(f"{MARKS}/{chain}")
    (files.home / MARKS).mkdir(exist_ok=True)
    (files.home / MARKS / chain).touch()
