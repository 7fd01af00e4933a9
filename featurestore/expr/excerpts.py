"""The part of some modules' text that one function depends on, so that an edit to the rest leaves its hash alone.

In doubt a statement is kept. A needless new version costs little, and a change that went unseen would be a fault.
"""

import ast
import symtable
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

# Code that uses one of these can reach a name without spelling it as a name.
_DYNAMIC = {"globals", "vars", "locals", "eval", "exec", "query", "__import__", "import_module", "modules", "__dict__"}
_Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
_Import = ast.Import | ast.ImportFrom


def global_names(source: str) -> set[str]:
    """The names that some code may read from its module."""

    def read(scope: symtable.SymbolTable) -> Iterator[str]:
        is_function = isinstance(scope, symtable.Function)
        for symbol in scope.get_symbols():
            if symbol.is_referenced() and (symbol.is_global() or not is_function):
                yield symbol.get_name()
        for child in scope.get_children():
            yield from read(child)

    return set(read(symtable.symtable(source, "<source>", "exec")))


@dataclass(frozen=True, eq=False)
class _Statement:
    """One of a module's own statements. With `acts`, running it may change more than the names that it `binds`."""

    node: ast.stmt
    text: str
    binds: frozenset[str]
    acts: bool


@lru_cache(maxsize=256)
def excerpts(texts: tuple[str, ...], function: str) -> list[str]:
    """What `function`, in the first of some modules, needs of each. A module of which it needs nothing is left out.

    Statements are spaced as PEP 8 has it, so a module that holds nothing else is usually its own excerpt.
    """
    try:
        modules = [_statements(text) for text in texts]
    except SyntaxError:  # Running the module will report it.
        return list(texts)
    # For each module, the names that its kept statements read. It may take a name from any other.
    needed: list[set[str]] = [{function}, *(set() for _ in texts[1:])]
    kept: set[_Statement] = set()
    while fresh := [
        (position, each)
        for position, module in enumerate(modules)
        for each in module
        if each not in kept and (each.acts or each.binds & needed[position])
    ]:
        for position, each in fresh:
            kept.add(each)
            needed[position] |= (names := global_names(each.text))
            attributes = {node.attr for node in ast.walk(each.node) if isinstance(node, ast.Attribute)}
            if (names | attributes) & _DYNAMIC:
                return list(texts)
        for position, module in enumerate(modules):
            taken = _taken_from_others([each for each in module if each in kept], needed[position])
            for other in range(len(modules)):
                if other != position:
                    needed[other] |= (
                        taken if taken is not None else {name for each in modules[other] for name in each.binds}
                    )
    chosen = ([each for each in module if each in kept] for module in modules)
    return [_joined(statements, names) for statements, names in zip(chosen, needed, strict=True) if statements]


def _taken_from_others(statements: list[_Statement], needed: set[str]) -> set[str] | None:
    """The names that some statements may take from other modules. None if they hand a whole module on."""
    nodes = [node for each in statements for node in ast.walk(each.node)]
    taken, modules = set[str](), set[str]()
    for node in nodes:
        if isinstance(node, ast.Import):
            modules |= set(map(_bound, node.names))
        elif isinstance(node, ast.ImportFrom):
            is_nested = all(node is not each.node for each in statements)
            taken |= {alias.name for alias in node.names if is_nested or _bound(alias) in needed}
            taken |= needed if node.names[0].name == "*" else set()
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    dotted = {node.value for node in attributes}
    if any(isinstance(node, ast.Name) and node.id in {*modules, "getattr"} and node not in dotted for node in nodes):
        return None
    return taken | {node.attr for node in attributes}


def _statements(text: str) -> list[_Statement]:
    lines, body = text.split("\n"), ast.parse(text).body
    defined = {name for node in body if not isinstance(node, _Import) for name in _binds(node)}
    found = []
    for node in body:
        is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
        if not is_docstring and not (isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'"):
            first = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
            own = "\n".join(lines[first - 1 : node.end_lineno])
            found.append(_Statement(node, own, frozenset(_binds(node)), _acts(node, defined)))
    return found


def _bound(alias: ast.alias) -> str:
    return alias.asname or alias.name.partition(".")[0]


def _binds(node: ast.stmt) -> set[str]:
    if isinstance(node, _Definition):
        return {node.name}
    if isinstance(node, _Import):
        return set(map(_bound, node.names))
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store)}


def _acts(node: ast.stmt, defined: set[str]) -> bool:
    """Whether a statement may do more than bind names. `defined` holds the names of the module's own making."""
    match node:
        case ast.Import():
            return False
        case ast.ImportFrom():
            return node.names[0].name == "*" or node.module == "__future__"
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
            # A decorator or a base class may enter it in a registry.
            run: list[ast.expr] = [*node.decorator_list, *getattr(node, "bases", ())]
        case ast.Assign() | ast.AnnAssign():
            parts = list(ast.walk(node))
            if any(
                isinstance(each, ast.Attribute | ast.Subscript) and isinstance(each.ctx, ast.Store) for each in parts
            ):
                return True
            run = [each for each in parts if isinstance(each, ast.Call)]
        case _:
            return True
    return any(isinstance(each, ast.Name) and each.id in defined for part in run for each in ast.walk(part))


def _joined(statements: list[_Statement], needed: set[str]) -> str:
    text, before = "", None
    for each in statements:
        node, own = each.node, each.text
        if isinstance(node, _Import) and not each.acts:
            origin = f"from {'.' * node.level}{node.module or ''} " if isinstance(node, ast.ImportFrom) else ""
            own = f"{origin}import {', '.join(ast.unparse(name) for name in node.names if _bound(name) in needed)}"
        if isinstance(node, _Definition) or isinstance(before, _Definition):
            text += "\n\n" * bool(before)
        elif isinstance(before, _Import) and not isinstance(node, _Import):
            text += "\n"
        text, before = f"{text}{own}\n", node
    return text
