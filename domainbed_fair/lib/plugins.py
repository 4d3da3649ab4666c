"""The loader of algorithms, datasets, metrics and launchers: `FILE.py:name` or `package.module:name`."""

import annotationlib
import importlib
import inspect
import sys
import types
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from domainbed_fair.lib.errors import UserError, unknown
from domainbed_fair.lib.files import stamp
from domainbed_fair.lib.hashing import digest
from domainbed_fair.lib.versions import is_users

_STAMPS: dict[str, tuple[str, int, int]] = {}  # of the users' files that were loaded, by module name
_FOLDERS: list[str] = []  # that were put on the search path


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
        module = _run_file(Path(place)) if place.endswith(".py") else _import(place)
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


def module_of(spec: str) -> str:
    """The name under which the spec's file or module is loaded."""
    return load_object(f"{spec.rpartition(':')[0]}:__name__")


def load_class(spec: str, base: type, kind: str = "plug-in") -> Any:
    wanted = f"a subclass of {base.__module__}.{base.__name__}"
    return load(kind, spec, wanted, lambda found: inspect.isclass(found) and issubclass(found, base))


def refusal(kind: str, spec: str, reason: str) -> UserError:
    """The one form of error for a plug-in that cannot be used."""
    return UserError(f"cannot use the {kind} {spec}: {' '.join(reason.split())}")


def _import(name: str) -> types.ModuleType:
    _search_also(Path.cwd())  # `python -m` does, and a console command should behave alike
    return importlib.import_module(name)


def _run_file(path: Path) -> types.ModuleType:
    """Compiled from the source: cached bytecode can miss an edit made within the same second."""
    _forget_outdated(path.parent)
    _search_also(path.parent)
    name = f"plugin_{digest(str(path))[:8]}"
    if name not in _STAMPS:
        before, _STAMPS[name] = set(sys.modules), stamp(path)
        module = sys.modules[name] = types.ModuleType(name)
        vars(module).update(__file__=str(path), __source__=path.read_bytes())
        try:
            exec(compile(module.__source__, path, "exec"), vars(module))
        except BaseException:
            del _STAMPS[name]
            raise
        finally:
            for imported in set(sys.modules) - before - {name}:
                file = getattr(sys.modules[imported], "__file__", None)
                if file and is_users(imported) and Path(file).is_relative_to(path.parent):
                    _STAMPS[imported] = stamp(Path(file))
    return sys.modules[name]


def _forget_outdated(folder: Path) -> None:
    """Start afresh if a loaded file has changed, or would be taken for a file of its name in `folder`."""

    def is_current(name: str) -> bool:
        file = Path(_STAMPS[name][0])
        namesakes = folder / f"{name}.py", folder / name / "__init__.py"
        if any(other.exists() and other.resolve() != file for other in namesakes):
            return False
        return name in sys.modules and file.exists() and stamp(file) == _STAMPS[name]

    if not all(map(is_current, _STAMPS)):
        for name in _STAMPS:
            sys.modules.pop(name, None)
        _STAMPS.clear()
        importlib.invalidate_caches()


def _search_also(folder: Path) -> None:
    """After the installed packages, and before the folders of earlier plug-ins."""
    if str(folder) in _FOLDERS or str(folder) not in sys.path:
        _FOLDERS[:] = dict.fromkeys([str(folder), *_FOLDERS])
        sys.path[:] = [*(entry for entry in sys.path if entry not in _FOLDERS), *_FOLDERS]


def parameters_of(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    """Its annotations stay unread, since they may name what only a type checker imports."""
    return inspect.signature(function, annotation_format=annotationlib.Format.STRING).parameters
