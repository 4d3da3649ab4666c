"""Classes from outside the package, named as `file.py:Class` or `package.module:Class`."""

import functools
import importlib
import inspect
import sys
import types
from pathlib import Path
from typing import Any

from domainbed_fair.lib.errors import UserError, unknown
from domainbed_fair.lib.files import stamp
from domainbed_fair.lib.hashing import digest
from domainbed_fair.lib.source import forget_sources


def absolute(spec: str) -> str:
    """The same spec, valid from any folder."""
    place, _, name = spec.rpartition(":")
    return f"{Path(place).expanduser().resolve()}:{name}" if place.endswith(".py") else spec


def spec_of(cls: type) -> str | None:
    """None for a class that no other process can import, such as one from a notebook."""
    module = sys.modules.get(cls.__module__)
    if cls.__module__ == "__main__" or getattr(module, cls.__name__, None) is not cls:
        return None
    return f"{cls.__module__ if getattr(module, '__spec__', None) else inspect.getfile(cls)}:{cls.__name__}"


def load_object(spec: str) -> Any:
    place, _, name = absolute(spec).rpartition(":")
    if place.endswith(".py") and not Path(place).is_file():
        raise UserError(f"there is no file {place}")
    try:
        module = _run_file(stamp(Path(place))) if place.endswith(".py") else _import(place)
    except Exception as error:
        raise UserError(f"{place} could not be loaded: {type(error).__name__}: {error}") from error
    if not hasattr(module, name):
        own = [
            key for key, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__
        ]
        raise unknown(f"name in {place}:", name, own)
    return getattr(module, name)


def load_class(spec: str, base: type) -> Any:
    found = load_object(spec)
    if not (inspect.isclass(found) and issubclass(found, base)):
        raise UserError(f"{spec} is not a subclass of {base.__module__}.{base.__name__}")
    return found


def _import(name: str) -> types.ModuleType:
    _search_also(Path.cwd())  # `python -m` does, and a console command should behave alike
    return importlib.import_module(name)


@functools.cache
def _run_file(file_stamp: tuple[str, int, int]) -> types.ModuleType:
    """Compiled from the source each time: cached bytecode can miss an edit made within the same second."""
    path = Path(file_stamp[0])
    module = types.ModuleType(f"plugin_{digest(str(path))[:8]}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    _search_also(path.parent)
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    forget_sources()
    return module


def _search_also(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
