"""Users' Python functions: finding their modules, hashing their text, and running them."""

import ast
import hashlib
import importlib.util
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any, cast

import pyarrow as pa

from featurestore.errors import DataError, DefinitionError, counted, suggest
from featurestore.expr.arrow import ARROW_TYPES, conform
from featurestore.expr.nodes import Invoke


def module_digest(function: str) -> str:
    """The SHA-256 of the text behind `function` (`module:name`)."""
    return hashlib.sha256("\0".join(module_texts(function).values()).encode()).hexdigest()


@cache
def import_module(function: str, digest: str) -> ModuleType:
    """The module, run anew for each digest: an earlier import need not match the files."""
    name = function.partition(":")[0]
    (_, source), *helpers = module_texts(function).items()
    spec = cast(ModuleSpec, importlib.util.find_spec(name))
    module, names = importlib.util.module_from_spec(spec), [name, *(helper for helper, _ in helpers)]
    earlier = {each: sys.modules.pop(each) for each in names if each in sys.modules}
    sys.modules[name] = module  # A dataclass looks its module up by name.
    try:
        exec(compile(source, spec.origin or name, "exec", dont_inherit=True), vars(module))
    finally:  # Another project in this process may have modules of the same names.
        for each in names:
            sys.modules.pop(each, None)
        sys.modules.update(earlier)
    return module


def module_texts(function: str) -> dict[str, str]:
    """By name, the module and then the plain modules that it imports from its own project."""
    name = function.partition(":")[0]
    try:
        spec = importlib.util.find_spec(name)
    except Exception as error:  # Finding a module runs the packages above it.
        raise DefinitionError(f"The module of {function} cannot be read: {error!r}.") from error
    if not spec or not spec.origin or not spec.origin.endswith(".py"):
        raise DefinitionError(f"The source of {function} was not found. Install its module, or put it on PYTHONPATH.")
    root = Path(spec.origin).parents[name.count(".") + bool(spec.submodule_search_locations)]
    # Beside an installed package lie other people's.
    package = f"{name.partition('.')[0]}." if root.name.endswith("-packages") else ""
    texts, pending = {}, [(name, Path(spec.origin), spec.parent or "")]
    while pending:
        name, path, parent = pending.pop()
        if name not in texts:
            texts[name] = importlib.util.decode_source(path.read_bytes())  # It gives every line ending as \n.
            files = {each: root / f"{each.replace('.', '/')}.py" for each in _imports(texts[name], parent)}
            own = [each for each, file in files.items() if each.startswith(package) and file.is_file()]
            pending += [(each, files[each], each.rpartition(".")[0]) for each in own]
    return texts


@cache
def _imports(source: str, parent: str) -> list[str]:
    """Every name that could be a module which `source` imports."""
    names = []
    with suppress(SyntaxError, ImportError):  # Running the module will report these.
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                names += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), parent)
                names += [base, *(f"{base}.{alias.name}" for alias in node.names)]
    return names


def load(node: Invoke) -> Callable[..., Any]:
    """The function, from exactly the text that has the node's digest."""
    module_name, _, name = node.function.partition(":")
    if module_digest(node.function) != node.digest:
        raise DefinitionError(
            f"The module of {node.function} has changed since it was registered. "
            "Restore it, or register the feature again to make a new version."
        )
    try:
        module = import_module(node.function, node.digest)
    except Exception as error:
        raise DefinitionError(f"Importing the module of {node.function} raised {error!r}.") from error
    if not callable(function := getattr(module, name, None)):
        names = (key for key, value in vars(module).items() if callable(value))
        raise DefinitionError(f"The module '{module_name}' has no function '{name}'.{suggest(name, names)}")
    return cast(Callable[..., Any], function)


def invoke(node: Invoke, function: Callable[..., Any], columns: Sequence[pa.ChunkedArray]) -> pa.ChunkedArray:
    """The function's result for these columns, in the Arrow form of the node's type."""
    import pandas as pd

    # Nullable types keep integers exact, and give a column the same dtype whether or not this batch has a NULL.
    nullable = {pa.int64(): pd.Int64Dtype(), pa.bool_(): pd.BooleanDtype()}
    plain = (column.cast(ARROW_TYPES[arg.type]) for arg, column in zip(node.args, columns, strict=True))
    series = [column.to_pandas(types_mapper=nullable.get).copy() for column in plain]
    index = pd.RangeIndex(len(columns[0]))
    try:
        result = function(*series)
    except Exception as error:
        raise DataError(f"{node.function} raised {error!r}.") from error
    try:
        if isinstance(result, pd.Series) and not result.index.equals(index):
            result = _realign(result, index)
        values = pa.chunked_array([pa.array(result, from_pandas=True)])
        values = conform(values, node.type).cast(ARROW_TYPES[node.type])
    except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
        raise DataError(f"{node.function} must return a Series of {node.type} values: {error}") from error
    if len(values) != len(columns[0]):
        raise DataError(
            f"{node.function} returned {counted(len(values), 'value')} for {counted(len(columns[0]), 'row')}."
        )
    return values


def _realign(result: Any, index: Any) -> Any:
    """A Series that was sorted goes back to the order of the rows."""
    return result.sort_index() if result.index.sort_values().equals(index) else result
