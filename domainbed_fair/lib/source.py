"""The version of a class: a digest of the code that decides what it does."""

import ast
import contextlib
import functools
import inspect
import linecache
import sys
from typing import Any

from domainbed_fair.lib.hashing import digest

LAUNCHING = "domainbed_fair.optim.replay"  # decides how steps are run, not what they compute


def source_version(cls: type) -> str:
    """Covers the class, its parents, and the functions, classes and constants that they name, in turn.

    This package, those that define the class, and the user's own files are followed; libraries are not.
    """
    return _version(cls)


@functools.cache
def _version(cls: type) -> str:
    packages = {_package(parent) for parent in cls.__mro__} - {"torch", "builtins"} | {"domainbed_fair"}
    texts: set[str] = set()
    seen: set[tuple[str, str]] = set()
    waiting = [(parent.__module__, parent.__qualname__) for parent in cls.__mro__]
    while waiting:
        place = module, name = waiting.pop()
        if place in seen or module == LAUNCHING:
            continue
        if not (module.partition(".")[0] in packages or _is_local(module)):
            continue
        seen.add(place)
        if found := _definitions(module).get(name):
            texts.add(found[0])
            waiting += [_home(module, reference) for reference in found[1]]
        elif isinstance(
            value := getattr(sys.modules.get(module), name, None), int | float
        ):  # an imported one
            texts.add(f"{name} = {value}")
    for parent in cls.__mro__:
        if _package(parent) in packages and parent.__qualname__ not in _definitions(parent.__module__):
            texts.update(_method_sources(parent))
    return digest(sorted(texts))[:12]


def forget_sources() -> None:
    """Call after a module was loaded again."""
    _definitions.cache_clear()


def _package(cls: type) -> str:
    return cls.__module__.partition(".")[0]


def _is_local(module: str) -> bool:
    path = getattr(sys.modules.get(module), "__file__", None) or ""
    installed = module.partition(".")[0] in (*sys.stdlib_module_names, "torch") or "-packages" in path
    return path.endswith(".py") and not installed


def _home(module: str, reference: tuple[str, ...]) -> tuple[str, str]:
    """Where `name` or `module_name.name`, as written in `module`, is defined."""
    value: Any = getattr(sys.modules[module], reference[0], None)
    if inspect.ismodule(value) and len(reference) == 2:
        return _home(value.__name__, reference[1:]) if value.__name__ in sys.modules else ("", "")
    if inspect.isclass(value) or inspect.isfunction(value):
        return value.__module__, value.__qualname__
    return module, reference[0]


@functools.cache
def _definitions(module: str) -> dict[str, tuple[str, set[tuple[str, ...]]]]:
    """Each top-level name's source text, and the names that this text uses."""
    path = getattr(sys.modules.get(module), "__file__", None) or ""
    linecache.checkcache(path)
    lines = linecache.getlines(path)
    found = {}
    for node in ast.parse("".join(lines)).body:
        if isinstance(node, ast.ClassDef | ast.FunctionDef):
            names = [node.name]
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            names = [name.id for target in targets for name in ast.walk(target) if isinstance(name, ast.Name)]
        else:
            continue
        first_line = min(part.lineno for part in [node, *getattr(node, "decorator_list", [])])
        text = "".join(lines[first_line - 1 : node.end_lineno]).rstrip()
        found.update(dict.fromkeys(names, (text, _references(node))))
    return found


def _references(definition: ast.AST) -> set[tuple[str, ...]]:
    references: set[tuple[str, ...]] = set()
    for node in ast.walk(definition):
        if isinstance(node, ast.Name):
            references.add((node.id,))
        elif isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
            references.add((node.value.id, node.attr))
    return references


def _method_sources(cls: type) -> list[str]:
    """A class from a notebook or a function body has no top-level source; its members stand in."""
    texts = [cls.__qualname__, repr(vars(cls).get("HPARAMS"))]
    for member in vars(cls).values():
        if inspect.isfunction(member):
            text = repr((member.__code__.co_code, member.__code__.co_names, member.__code__.co_consts))
            with contextlib.suppress(OSError):
                text = inspect.getsource(member)
            texts.append(text)
    return texts
