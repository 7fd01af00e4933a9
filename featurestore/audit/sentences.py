"""The plain sentence that says what a feature computes. Its transform words it, from the definition alone."""

from collections.abc import Iterator

from featurestore.definitions.graph import Graph
from featurestore.definitions.joins import OVER
from featurestore.definitions.version import Key
from featurestore.errors import DefinitionError
from featurestore.transforms.history import HistoryTransform


def computes(graph: Graph, feature: Key) -> str:
    """The sentence for a version of a feature. `graph` holds all that it reads."""
    try:
        transform = graph.feature(feature).transform
        if not isinstance(transform, HistoryTransform):
            return transform.describe()
        links = graph[feature].links
        start = links.get(OVER) or links[transform.references()["input"][0]]
        events = graph.source(next(key for key in outside_history(graph, start.key) if key.kind == "source"))
        return transform.describe(events.key, timed=bool(events.time))
    except DefinitionError:  # a plug-in is not installed
        return f"The result of the transform {graph[feature].settings['transform']}."


def outside_history(graph: Graph, start: Key) -> Iterator[Key]:
    """`start` and the versions that it reads for the same row. History is among them, but not what history reads."""
    found, seen = [start], {start}
    for key in found:  # it grows as it is read
        yield key
        if key.kind != "feature" or not isinstance(graph.feature(key).transform, HistoryTransform):
            found += [each for each in graph.inputs(key) if each not in seen]
            seen.update(graph.inputs(key))
