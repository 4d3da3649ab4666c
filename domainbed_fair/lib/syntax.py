"""What a module's source says of each top-level name. Comments, docstrings and layout are left out."""

import ast
import collections
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

Chain = tuple[str, ...]  # a dotted name, in parts

_FUNCTIONS = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
_DEFINITIONS = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
_COMPREHENSIONS = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
_NOT_CODE = {"kind", "type_comment", "ctx", "is_lazy"}


class Import(NamedTuple):
    name: str  # that it binds; "*" for all
    module: str  # with its leading dots, if relative
    member: Chain


class Source:
    """`only_reads` says of a called name that it leaves its arguments alone."""

    def __init__(self, text: bytes | str, only_reads: Callable[[str], bool], as_script: bool) -> None:
        self.statements: dict[str, list[ast.stmt]] = collections.defaultdict(list)  # that bind or change it
        self.imports: list[Import] = []
        body = [part for statement in ast.parse(text).body for part in _as_run(statement, as_script)]
        self._functions = {node.name: node for node in body if isinstance(node, ast.FunctionDef)}
        self._variables = {name for statement in body for name in _assigned(statement)}
        self._only_reads = only_reads
        for statement in body:
            self.imports += imports_in(_own_scope(statement))
            for name in set(self._affected(statement)):
                self.statements[name].append(statement)

    def may_import(self, name: str) -> bool:
        return any(line.name in (name, "*") for line in self.imports)

    def _affected(self, statement: ast.stmt) -> Iterator[str]:
        yield from _assigned(statement)
        for node in _own_scope(statement):
            if isinstance(node, _DEFINITIONS):
                yield node.name
                for decorator in node.decorator_list:
                    yield from self._changed_by_calling(decorator)
            elif isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
                yield _root(node)
            elif isinstance(node, ast.Call):
                yield from self._changed_by_calling(node)
            elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
                # A call whose result is dropped is made for what it changes.
                call = node.value
                if not self._only_reads(_root(call)):
                    yield from map(_root, [*call.args, *(keyword.value for keyword in call.keywords)])
                    if isinstance(call.func, ast.Attribute):
                        yield _root(call)

    def _changed_by_calling(self, call: ast.expr) -> set[str]:
        """The variable whose method is called, or those that a function of this file may change."""
        changed, seen, waiting = {_root(call)}, set(), [_root(call)]
        while waiting:
            if (name := waiting.pop()) in self._functions and name not in seen:
                seen.add(name)
                waiting += [chain[0] for chain in names_read(self._functions[name])]
                for node in ast.walk(self._functions[name]):
                    changed.update(_changed_in_function(node))
        return changed & self._variables


def shape(node: Any) -> Any:
    """The tree as JSON. Empty fields are left out, since newer Pythons add some."""
    if isinstance(node, list):
        return [shape(item) for item in node if not _does_nothing(item)]
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if isinstance(node, ast.AST):
        fields = {name: shape(value) for name, value in ast.iter_fields(node) if name not in _NOT_CODE}
        filled = {name: value for name, value in fields.items() if value not in (None, [])}
        return {type(node).__name__: filled}
    return node


def names_read(node: ast.AST, local: frozenset[str] = frozenset()) -> Iterator[Chain]:
    """The dotted names that `node` takes from outside its functions."""
    if chain := _chain(node):
        if chain[0] not in local:
            yield chain
        return
    inner = local
    body: list[Any] = []
    if isinstance(node, _FUNCTIONS):
        body = node.body if isinstance(node.body, list) else [node.body]
        inner |= {part.arg for part in ast.walk(node.args) if isinstance(part, ast.arg)}
        inner |= {name for statement in body for name in _assigned(statement)}
        inner -= {name for part in ast.walk(node) if isinstance(part, ast.Global) for name in part.names}
    for child in ast.iter_child_nodes(node):
        yield from names_read(child, inner if child in body else local)


def imports_in(nodes: Iterator[ast.AST]) -> Iterator[Import]:
    for node in nodes:
        if isinstance(node, ast.Import):
            for alias in node.names:
                package = alias.name.partition(".")[0]
                yield Import(alias.asname, alias.name, ()) if alias.asname else Import(package, package, ())
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                yield Import(
                    alias.asname or alias.name, "." * node.level + (node.module or ""), (alias.name,)
                )


def _own_scope(node: ast.AST) -> Iterator[ast.AST]:
    yield node
    if not isinstance(node, _FUNCTIONS | ast.ClassDef | _COMPREHENSIONS):
        for child in ast.iter_child_nodes(node):
            yield from _own_scope(child)


def _assigned(statement: ast.AST) -> Iterator[str]:
    for node in _own_scope(statement):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            yield node.id


def _changed_in_function(node: ast.AST) -> list[str]:
    if isinstance(node, ast.Global):
        return node.names
    if isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
        return [_root(node)]
    return [_root(node)] if isinstance(node, ast.Call) else []


def _chain(node: ast.AST) -> Chain:
    if isinstance(node, ast.Attribute) and (owner := _chain(node.value)):
        return *owner, node.attr
    return (node.id,) if isinstance(node, ast.Name) else ()


def _root(node: ast.AST) -> str:
    """The `a` of `a.b[0].c()`."""
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
        node = node.func if isinstance(node, ast.Call) else node.value
    return node.id if isinstance(node, ast.Name) else ""


def _does_nothing(node: Any) -> bool:
    return isinstance(node, ast.Pass) or (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant))


def _as_run(node: ast.stmt, as_script: bool) -> list[ast.stmt]:
    if isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'":
        return node.body if as_script else node.orelse
    return [node]
