"""The loader of algorithms, datasets, metrics and launchers: `FILE.py:name` or `package.module:name`."""

import functools
import importlib
import inspect
import sys
import types
from collections.abc import Callable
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


def load(kind: str, spec: str, wanted: str, accepts: Callable[[Any], bool] = callable) -> Any:
    """What `spec` names. `kind` and `wanted` are for the error, as in "metric" and "a function"."""
    place, _, name = absolute(spec).rpartition(":")
    if not (place and name):
        raise refusal(kind, spec, "write it as FILE.py:name or package.module:name")
    if place.endswith(".py") and not Path(place).is_file():
        raise refusal(kind, spec, f"there is no file {place}")
    try:
        module = _run_file(stamp(Path(place))) if place.endswith(".py") else _import(place)
    except (Exception, SystemExit) as error:
        raise refusal(kind, spec, f"it could not be loaded: {type(error).__name__}: {error}") from error
    if not hasattr(module, name):
        choices = [key for key, value in vars(module).items() if not key.startswith("_") and accepts(value)]
        raise refusal(kind, spec, str(unknown("name", name, choices)))
    if not accepts(found := getattr(module, name)):
        raise refusal(kind, spec, f"it is not {wanted}")
    return found


def load_object(spec: str, kind: str = "plug-in") -> Any:
    return load(kind, spec, "anything", lambda found: True)


def load_class(spec: str, base: type, kind: str = "plug-in") -> Any:
    wanted = f"a subclass of {base.__module__}.{base.__name__}"
    return load(kind, spec, wanted, lambda found: inspect.isclass(found) and issubclass(found, base))


def refusal(kind: str, spec: str, reason: str) -> UserError:
    """The one form of error for a plug-in that cannot be used."""
    return UserError(f"cannot use the {kind} {spec}: {' '.join(reason.split())}")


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
