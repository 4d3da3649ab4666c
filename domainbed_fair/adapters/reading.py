"""Which hyperparameters a class reads, where it does not declare them."""

import inspect
import sys
import types
from collections.abc import Collection, Iterable
from typing import Any


def mentions(classes: Iterable[type], skipped: Collection[str] = ()) -> set[str]:
    """The texts in these classes' code, and in the functions, classes and constants that it names, in turn.

    Their own packages, this one and the user's files are followed; libraries and `skipped` names are not.
    """
    waiting: list[Any] = list(classes)
    packages = {part.__module__.partition(".")[0] for part in waiting} | {"domainbed_fair"}
    texts, seen = set(), {}
    while waiting:
        part = waiting.pop()
        if id(part) in seen:
            continue
        seen[id(part)] = part
        if isinstance(part, str):
            texts.add(part)
        elif isinstance(part, tuple | list | set | frozenset | dict):
            waiting += part
        elif isinstance(part, classmethod | staticmethod):
            waiting.append(part.__func__)
        elif isinstance(part, property):
            waiting.append(part.fget)
        elif inspect.isclass(part) and _is_followed(part.__module__, packages):
            waiting += [value for name, value in vars(part).items() if name != "__module__"] + [
                *part.__bases__
            ]
        elif inspect.isfunction(part):
            waiting.append(getattr(part, "__wrapped__", None))
            if _is_followed(part.__module__, packages):
                waiting += [part.__defaults__, *_named_in(part.__code__, part.__globals__, skipped)]
    return texts


def is_read(key: str, texts: Collection[str]) -> bool:
    """A text such as "weight_" or "_lr" may be the fixed part of a key that the code puts together."""
    pieces = [text for text in texts if text.strip("_")]
    return (
        key in texts
        or any(key.startswith(text) for text in pieces if text.endswith("_"))
        or any(key.endswith(text) for text in pieces if text.startswith("_"))
    )


def _named_in(code: types.CodeType, scope: dict[str, Any], skipped: Collection[str]) -> list[Any]:
    names = [name for name in code.co_names if name not in skipped]
    found = [scope[name] for name in names if name in scope]
    modules = [vars(value) for value in found if inspect.ismodule(value)]
    found += [module[name] for module in modules for name in names if name in module]
    for constant in code.co_consts:
        found += _named_in(constant, scope, skipped) if inspect.iscode(constant) else [constant]
    return found


def _is_followed(module: str, packages: set[str]) -> bool:
    package, path = module.partition(".")[0], getattr(sys.modules.get(module), "__file__", None) or ""
    if module == "domainbed_fair.algorithms":  # its classes declare what they read
        return False
    return package in packages or not (package in sys.stdlib_module_names or "-packages" in path)
