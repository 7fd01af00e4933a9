"""Giving a function from a notebook a module of its own, so that it can be hashed, imported and served."""

import ast
import builtins
import hashlib
import inspect
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from textwrap import dedent
from types import FunctionType, ModuleType
from typing import Any

from featurestore.expr.excerpts import global_names

FOLDER = "notebook_functions"


def name_of(function: Callable[..., Any], project: Path) -> str:
    """`module:name` for a function. One that cannot be imported is first written to a module in `project`.

    The module is named by its text, so defining the function again leaves the builds of the old one working.
    Raises ValueError, saying why, for a function that cannot be written down.
    """
    if isinstance(function, FunctionType) and (module := _importable_from(function)):
        return f"{module}:{function.__name__}"
    text = _Module(function).text
    name = f"{function.__name__}_{hashlib.sha256(text.encode()).hexdigest()[:8]}"
    try:
        (project / FOLDER).mkdir(exist_ok=True)
        if not (file := project / FOLDER / f"{name}.py").exists():
            file.write_text(text, encoding="utf-8")
    except OSError as error:
        raise ValueError(f"the function cannot be written in {project / FOLDER}: {error.strerror}.") from None
    return f"{FOLDER}.{name}:{function.__name__}"


def _importable_from(value: Any) -> str | None:
    """The module from which another process could import a function or a class by its name."""
    name = getattr(value, "__module__", None) or "__main__"
    is_there = getattr(sys.modules.get(name), getattr(value, "__name__", ""), None) is value
    return name if is_there and name != "__main__" else None


class _Module:
    """The text of a function, after the imports, constants and other functions that it uses."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._values: dict[str, Any] = {}
        self._imports: set[str] = set()
        self._constants: dict[str, str] = {}
        self._functions: list[str] = []
        self._add_function(function)
        constants = (f"{name} = {text}" for name, text in sorted(self._constants.items()))
        head = "\n\n".join(filter(None, ["\n".join(sorted(self._imports)), "\n".join(constants)]))
        self.text = "\n\n\n".join(filter(None, [head, *self._functions])) + "\n"

    def _add_function(self, function: Any) -> None:
        source, name = _source_of(function), function.__name__
        self._values[name] = function
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        scope = function.__globals__ | {key: cell.cell_contents for key, cell in cells}
        for used in sorted(global_names(source)):
            if used in scope:
                self._add(used, scope[used], source, name)
            elif not hasattr(builtins, used):
                raise ValueError(f"the function {name} uses '{used}', which is not defined. Define it first.")
        _check_defaults(function, source, scope)
        self._functions.append(source.rstrip())

    def _add(self, name: str, value: Any, source: str, user: str) -> None:
        if name in self._values:
            if self._values[name] is not value:
                raise ValueError(f"'{name}' means two things among the functions that {user} uses. Rename one.")
            return
        self._values[name] = value
        if isinstance(value, ModuleType):
            self._imports.add(f"import {name}" if value.__name__ == name else f"import {value.__name__} as {name}")
            dotted = re.findall(rf"\b({re.escape(name)}(?:\.\w+)+)\.", source)
            self._imports |= {f"import {each}" for each in dotted if each in sys.modules and value.__name__ == name}
        elif module := _importable_from(value):
            self._imports.add(f"from {module} import {value.__name__}" + f" as {name}" * (name != value.__name__))
        elif isinstance(value, FunctionType) and value.__name__ == name:
            self._add_function(value)
        elif text := _literal(value):
            self._constants[name] = text
        else:
            raise ValueError(
                f"the function {user} uses '{name}', a {type(value).__name__}, which cannot be written as source. "
                "It may use modules, functions defined with `def`, and plain numbers, text, lists and dicts. "
                "Pass data in as an `input`, or move the function to a module."
            )


def _source_of(function: Any) -> str:
    way_out = "Write it with a plain `def`, or put it in a module and give `module:name`."
    if not isinstance(function, FunctionType) or function.__name__ == "<lambda>" or hasattr(function, "__wrapped__"):
        raise ValueError(f"{function!r:.60} has no source of its own to keep. {way_out}")
    try:
        source = dedent(inspect.getsource(function))
        (node,) = ast.parse(source).body
    except (OSError, SyntaxError, ValueError):
        raise ValueError(f"Python has not kept the source of {function.__name__}. {way_out}") from None
    changes_state = any(isinstance(each, ast.Global | ast.Nonlocal) for each in ast.walk(node))
    if not isinstance(node, ast.FunctionDef) or node.name != function.__name__ or node.decorator_list or changes_state:
        raise ValueError(f"{function.__name__} is decorated, renamed, or uses `global` or `nonlocal`. {way_out}")
    return source


def _check_defaults(function: FunctionType, source: str, scope: dict[str, Any]) -> None:
    """A default was computed when the function was defined, and what it was computed from may have changed since."""
    exec(source, again := dict(scope))
    written = again[function.__name__]
    if repr((written.__defaults__, written.__kwdefaults__)) != repr((function.__defaults__, function.__kwdefaults__)):
        raise ValueError(f"a default of {function.__name__} has changed since it was defined. Run its cell again.")


def _literal(value: Any) -> str | None:
    """Source that gives exactly this value, if it is plain data."""
    is_set = isinstance(value, set) and value
    text = f"{{{', '.join(sorted(map(repr, value)))}}}" if is_set else repr(value.item() if _is_numpy(value) else value)
    with suppress(ValueError, SyntaxError, TypeError):
        if (ast.literal_eval(text) == value) is True or _is_numpy(value):
            return text
    return None


def _is_numpy(value: Any) -> bool:
    """Whether it is a NumPy number that computes as Python's own does."""
    return type(value).__name__ in ("float64", "int64")
