"""The errors that a user can cause. Each names the object, what was found, and the way out."""

import difflib
import shlex
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class FeatureStoreError(Exception):
    """A refusal. The command line prints its message and exits 1. With `--json`, `kind` is its `error`."""

    kind = "refused"


class DefinitionError(FeatureStoreError):
    """A definition is wrong whatever the data."""

    kind = "definition"


class UnsuitableError(DefinitionError):
    """A transform or an operation does not suit its column."""

    kind = "unsuitable"


class LeakError(DefinitionError):
    """A feature would show a model the label or the future."""

    kind = "leak"


class DataError(FeatureStoreError):
    """The data cannot be read, or cannot support what was asked of it."""

    kind = "data"


class NotFoundError(FeatureStoreError):
    """A name, a version or a build is unknown."""

    kind = "not_found"


class StoreError(FeatureStoreError):
    """The store, or a service behind it, is misconfigured, damaged or out of reach."""

    kind = "store"


def missing_package(subject: str, requirement: str) -> StoreError:
    """The refusal for an optional library that is not installed, as in `missing_package("UMAP", "umap-learn")`.

    It names the library, and not one of this project's extras: on PyPI, the project's name is not ours.
    """
    return StoreError(f"{subject} needs a library that is not installed. Run `pip install {shlex.quote(requirement)}`.")


@contextmanager
def about(subject: str) -> Iterator[None]:
    """Put `subject` in front of the message of any refusal raised inside."""
    try:
        yield
    except FeatureStoreError as error:
        said = f"{subject.rpartition(': ')[2]}: "  # work further in may have named it already
        error.args = (f"{subject}: {str(error).removeprefix(said)}",)
        raise


def suggest(name: str, options: Iterable[str]) -> str:
    """A sentence, with a leading space, that offers the nearest of `options` or else lists a few."""
    by_folded = {option.casefold(): option for option in options}
    if close := difflib.get_close_matches(name.casefold(), by_folded, n=1):
        return f" Did you mean '{by_folded[close[0]]}'?"
    return f" Choose from: {listed(sorted(by_folded.values()), most=12)}." if by_folded else ""


def listed(items: Iterable[object], most: int = 5) -> str:
    """The first `most` items, and how many were left out."""
    texts = [str(item) for item in items]
    more = f" and {len(texts) - most:,} more" if len(texts) > most else ""
    return ", ".join(texts[:most]) + more


def counted(count: int, noun: str) -> str:
    """`1 row`, `1,200 rows`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
