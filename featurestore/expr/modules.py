"""Users' Python functions: finding their modules by path, hashing their text, and running them.

A project's modules run under a package name of their own, and their `import` statements look in the project's folder
first. So `sys.path` is left alone, and two projects can each have a module of one name.
"""

import ast
import builtins
import hashlib
import importlib.util
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property
from importlib import machinery
from importlib.machinery import ModuleSpec
from pathlib import Path
from threading import RLock
from types import ModuleType
from typing import Any, cast

import pyarrow as pa

from featurestore.errors import DataError, DefinitionError, counted, suggest
from featurestore.expr.arrow import ARROW_TYPES, conform
from featurestore.expr.excerpts import excerpts
from featurestore.expr.nodes import Expr, Invoke, Vector, bottom_up
from featurestore.expr.plan import Plan

_STANDARD_LIBRARY = Path(ast.__file__).parent
_LOADERS = (
    (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
    (machinery.SourceFileLoader, machinery.SOURCE_SUFFIXES),
)


@dataclass(frozen=True)
class Code:
    """The module `name`, whose text is in `file`. `root` is the folder from which its name leads there."""

    name: str
    file: Path
    root: Path

    @property
    def is_installed(self) -> bool:
        """Whether it is part of a library, so that other people's modules lie beside it."""
        return self.root.name.endswith("-packages")

    @cached_property
    def texts(self) -> dict[Path, str]:
        """The module's text, then that of each plain module which it imports from its own project."""
        return self._with_imports(".py")

    @property
    def digest(self) -> str:
        """The SHA-256 of the whole texts. The first release's versions rest on it, so it must never change."""
        return _digest(self.texts.values())

    def digest_of(self, function: str) -> str:
        """The SHA-256 of what `function` (`module:name`) uses of the texts. Version hashes rest on it too.

        A library's module is large and is not edited, so it is hashed whole.
        """
        if self.is_installed or self.root == _STANDARD_LIBRARY:
            return self.digest
        return _digest(excerpts(tuple(self.texts.values()), function.partition(":")[2]))

    def has_digest(self, function: str, digest: str) -> bool:
        """Whether `digest` stands for this code, in either way."""
        return digest == self.digest or digest == self.digest_of(function)

    def files(self) -> dict[Path, bytes]:
        """By its path from the root, each file that a copy needs in order to run: the packages' own files too."""
        needed = self.texts if self.is_installed else self._with_imports(".py", "/__init__.py")
        packages = () if self.is_installed else {each / "__init__.py" for file in needed for each in file.parents}
        inside = [file for file in packages if file.parent.parent.is_relative_to(self.root) and file.is_file()]
        return {file.relative_to(self.root): file.read_bytes() for file in (*needed, *inside)}

    def _with_imports(self, *endings: str) -> dict[Path, str]:
        own = f"{self.name.partition('.')[0]}." if self.is_installed else ""
        texts, pending = dict[Path, str](), [self.file]
        while pending:
            if (file := pending.pop()) not in texts:
                texts[file] = importlib.util.decode_source(file.read_bytes())  # It gives every line ending as \n.
                names = _imports(texts[file], ".".join(file.parent.relative_to(self.root).parts))
                paths = (name.replace(".", "/") for name in names if name.startswith(own))
                pending += filter(Path.is_file, (self.root / (path + end) for path in paths for end in endings))
        return texts


def _digest(texts: Iterable[str]) -> str:
    return hashlib.sha256("\0".join(texts).encode()).hexdigest()


@cache
def _imports(source: str, package: str) -> list[str]:
    """Every name that could be a module which `source` imports, once each."""
    names = []
    with suppress(SyntaxError, ImportError):  # Running the module will report these.
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                names += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                names += [base, *(f"{base}.{alias.name}" for alias in node.names)]
    return list(dict.fromkeys(names))


def find_code(function: str, folder: Path | None = None) -> Code:
    """The module of `function` (`module:name`): the one in `folder`, or else the one that Python would import."""
    name = function.partition(":")[0]
    try:
        spec = (folder and _find_in(folder, name)) or importlib.util.find_spec(name)
    except Exception as error:  # Python runs the packages above a module to find it.
        raise DefinitionError(f"The module of {function} cannot be read: {error!r}.") from error
    if not spec or not spec.origin or not spec.origin.endswith(".py"):
        raise DefinitionError(f"The source of {function} was not found. Install its module, or put it on PYTHONPATH.")
    file = Path(spec.origin).absolute()
    return Code(name, file, file.parents[name.count(".") + bool(spec.submodule_search_locations)])


def _find_in(folder: Path, name: str, alias: str | None = None) -> ModuleSpec | None:
    """As in Python, a mere folder is a package only if no real one has its name."""
    top, *_ = parts = name.split(".")
    outermost = machinery.FileFinder(str(folder), *_LOADERS).find_spec(top)
    if not outermost or (not outermost.origin and (real := importlib.util.find_spec(top)) and real.origin):
        return None
    return machinery.FileFinder(str(folder.joinpath(*parts[:-1])), *_LOADERS).find_spec(alias or name)


class _Project:
    """One run of a module, and of those that it imports from its folder, apart from the process's own imports."""

    def __init__(self, code: Code) -> None:
        self._code = code
        self._prefix = f"_featurestore_{hashlib.sha256(f'{code.file}{code.digest}'.encode()).hexdigest()[:12]}"
        self._builtins = vars(builtins) | {"__import__": self._import}
        self._is_own = cache(self._holds)
        self._lock = RLock()
        sys.modules[self._prefix] = importlib.util.module_from_spec(ModuleSpec(self._prefix, None, is_package=True))

    def main(self) -> ModuleType:
        """The module itself. A library's is imported as usual, since its package may not bear running twice."""
        name = self._code.name
        return self._module(name) if self._is_own(name.partition(".")[0]) else importlib.import_module(name)

    def _holds(self, top: str) -> bool:
        if top in ("featurestore", *sys.builtin_module_names) or self._code.root == _STANDARD_LIBRARY:
            return False
        if self._code.is_installed:
            return top == self._code.name
        return bool(_find_in(self._code.root, top))

    def _import(
        self,
        name: str,
        globals: Mapping[str, Any] | None = None,
        locals: Mapping[str, Any] | None = None,
        fromlist: Sequence[str] = (),
        level: int = 0,
    ) -> ModuleType:
        """What an `import` statement calls, in the project's modules."""
        if level and globals:
            package = globals["__package__"].partition(".")[2]
            name, level = importlib.util.resolve_name("." * level + name, package), 0
        if not self._is_own(top := name.partition(".")[0]):
            return builtins.__import__(name, globals, locals, fromlist, level)
        module = self._module(name)
        for member in getattr(module, "__all__", ()) if "*" in (fromlist or ()) else fromlist or ():
            if not hasattr(module, member) and _find_in(self._code.root, f"{name}.{member}"):
                self._module(f"{name}.{member}")
        return module if fromlist else self._module(top)

    def _module(self, name: str) -> ModuleType:
        above, _, leaf = name.rpartition(".")
        with self._lock:
            parent = self._module(above) if above else sys.modules[self._prefix]
            if (alias := f"{self._prefix}.{name}") not in sys.modules:
                if not (spec := _find_in(self._code.root, name, alias)):
                    raise ModuleNotFoundError(f"No module named '{name}'", name=name)
                setattr(parent, leaf, self._run(spec))
            return sys.modules[alias]

    def _run(self, spec: ModuleSpec) -> ModuleType:
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        vars(module)["__builtins__"] = self._builtins
        try:
            if isinstance(spec.loader, machinery.SourceFileLoader):
                # The text that was hashed, not what the file or Python's cache of it may hold by now.
                text = self._code.texts.get(file := Path(spec.loader.path)) or file.read_bytes()
                exec(compile(text, file, "exec", dont_inherit=True), vars(module))
            elif spec.loader:
                spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[spec.name]
            raise
        return module


# By a module's name and digest, and then by its root.
_PROJECTS: dict[tuple[str, str], dict[Path, _Project]] = {}


def code_of(node: Invoke) -> Code:
    """The code that has the node's digest: in its folders, on `sys.path`, or where this process has found it before."""
    before = _PROJECTS.get((node.function.partition(":")[0], node.digest), ())
    refusal = DefinitionError(
        f"The module of {node.function} has changed since it was registered. "
        "Restore it, or register the feature again to make a new version."
    )
    errors = []
    for folder in (folders := (*node.folders, None, *(() if node.folders else before))):
        try:
            if (code := find_code(node.function, folder)).has_digest(node.function, node.digest):
                return code
        except DefinitionError as error:
            errors.append(error)
    raise errors[0] if len(errors) == len(folders) else refusal


def load(node: Invoke) -> Callable[..., Any]:
    """The function, from exactly the text that has the node's digest."""
    code, name = code_of(node), node.function.partition(":")[2]
    projects = _PROJECTS.setdefault((code.name, node.digest), {})
    try:
        module = (projects.get(code.root) or projects.setdefault(code.root, _Project(code))).main()
    except Exception as error:
        raise DefinitionError(f"Importing the module of {node.function} raised {error!r}.") from error
    if not callable(function := getattr(module, name, None)):
        names = (key for key, value in vars(module).items() if callable(value))
        raise DefinitionError(f"The module '{code.name}' has no function '{name}'.{suggest(name, names)}")
    return cast(Callable[..., Any], function)


def with_folders(plan: Plan, folders: Callable[[], Sequence[Path]], trusted: tuple[str, ...] | None = None) -> Plan:
    """A stored plan whose functions and models are looked for in `folders()`, which is called only if it has any.

    `trusted` is the store's setting of that name, if there is a store.
    """
    found = cache(lambda: tuple(folders()))

    def located(expr: Expr) -> Expr:
        if not any(isinstance(node, Invoke | Vector) for node in _within(expr)):
            return expr
        done: dict[Expr, Expr] = {}
        for node in bottom_up([expr]):
            changes: dict[str, Any] = {name: located(part) for name, part in _parts(node).items()}
            changes |= {"folders": found()} if isinstance(node, Invoke | Vector) else {}
            changes |= {"trusted": trusted} if isinstance(node, Vector) else {}
            done[node] = replace(node, args=tuple(done[arg] for arg in node.args), **changes)
        return done[expr]

    steps = (
        replace(step, outputs=tuple(replace(output, expr=located(output.expr)) for output in step.outputs))
        for step in plan.steps
    )
    return replace(plan, steps=tuple(steps))


def _parts(node: Expr) -> dict[str, Expr]:
    """The expressions that a node holds beside its arguments, such as the value that history aggregates."""
    return {name: part for name, part in vars(node).items() if isinstance(part, Expr)}


def _within(expr: Expr) -> Iterator[Expr]:
    for node in expr.walk():
        yield node
        for part in _parts(node).values():
            yield from _within(part)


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
