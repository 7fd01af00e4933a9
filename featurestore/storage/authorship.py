"""Who is making a change, and from which commit."""

import getpass
import os
import subprocess
from pathlib import Path


def author(folder: Path | None = None) -> str:
    """`FEATURESTORE_AUTHOR`, else git's user name, else the login name."""
    if name := os.environ.get("FEATURESTORE_AUTHOR") or _git(folder, "config", "user.name"):
        return name
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return "unknown"


def git_commit(folder: Path | None = None) -> str | None:
    return _git(folder, "rev-parse", "--verify", "HEAD")


def _git(folder: Path | None, *arguments: str) -> str | None:
    try:
        done = subprocess.run(["git", *arguments], cwd=folder, capture_output=True, text=True, errors="replace")
    except OSError:
        return None
    return done.stdout.strip() or None if done.returncode == 0 else None
