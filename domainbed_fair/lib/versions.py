"""What makes two runs comparable: the protocol, and the version of each class. See docs/versions.md."""

import ast
import contextlib
import functools
import importlib.util
import inspect
import sys
import textwrap
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from domainbed_fair.lib import syntax
from domainbed_fair.lib.hashing import digest
from domainbed_fair.lib.released import TREES

PROTOCOL = 2  # of the splits, the encoding, the loop and the metrics
PACKAGE = "domainbed_fair"
ALGORITHMS_FILE = f"{PACKAGE}.algorithms"  # the one file of the package that users edit
_KNOWN: dict[int, tuple[Any, str]] = {}  # by id, since not every callable can be hashed


def version_of(definition: Any) -> str:
    """A number for a class of this package as it was released, and a digest for any other code."""
    if id(definition) not in _KNOWN:
        _KNOWN[id(definition)] = definition, _version(definition)
    return _KNOWN[id(definition)][1]


def current_version_of(definition: Any) -> str:
    """For planning: in a notebook, what a class names may have been defined anew since the last launch."""
    if getattr(definition, "__module__", None) == "__main__":
        _KNOWN.pop(id(definition), None)
    return version_of(definition)


def _version(definition: Any) -> str:
    if not is_built_in(definition):
        return _Reading(definition).tree
    stated, tree = stated_version(definition), tree_of(definition)
    if definition.__module__ != ALGORITHMS_FILE or tree == TREES.get(definition.__name__):
        return str(stated)
    return digest(stated, tree)[:12]


def stated_version(cls: type) -> int:
    """1, and one more for each time that it, a parent or a first stage had its `VERSION` raised."""
    family = {parent for member in (cls, *_Reading(cls).built_ins) for parent in member.__mro__}
    return 1 + sum(vars(member).get("VERSION", 1) - 1 for member in family)


def tree_of(cls: type) -> str:
    return _Reading(cls).tree


def is_built_in(definition: Any) -> bool:
    in_package = inspect.isclass(definition) and _package(definition.__module__) == PACKAGE
    return in_package and _is_top_level(definition)


def is_users(module: str) -> bool:
    """Whether it is a file of the user's, and neither this package nor a library."""
    package = _package(module)
    if not package or package in (PACKAGE, "torch", *sys.stdlib_module_names):
        return False
    if package in sys.modules:
        members = vars(sys.modules[package])
        places = [members.get("__file__"), *members.get("__path__", ())]
    else:
        spec = importlib.util.find_spec(package)
        places = [spec.origin, *(spec.submodule_search_locations or ())] if spec else []
    return any(place and "-packages" not in place for place in places)


class _Reading:
    """The trees of a definition and of all that it names, in turn.

    A built-in is followed within algorithms.py. Anything else is followed through the user's files and the
    packages that define it, and takes the versions of the built-in classes that it names.
    """

    def __init__(self, definition: Any) -> None:
        self.parts: set[str] = set()
        self.built_ins: set[type] = set()
        self.seen: set[Any] = set()
        self.inside = is_built_in(definition)
        family = inspect.getmro(definition) if inspect.isclass(definition) else [definition]
        homes = [getattr(member, "__module__", "") for member in family]
        homes += [place[0] for member in family if (place := getattr(member, "DEFINED_BY", None))]
        self.packages = {*map(_package, homes)} - {PACKAGE, "torch", *sys.stdlib_module_names}
        described = self.value(definition)
        versions = [] if self.inside else sorted((cls.__name__, version_of(cls)) for cls in self.built_ins)
        self.tree = digest(described, sorted(self.parts), versions)[:12]

    def follows(self, module: str) -> bool:
        if self.inside:
            return module == ALGORITHMS_FILE
        return _package(module) in self.packages or is_users(module) or module == "__main__"

    def name(self, module: str, chain: syntax.Chain) -> None:
        """Take in a dotted name, as it is written in a module."""
        if (module, chain) in self.seen:
            return
        self.seen.add((module, chain))
        if _package(module) == PACKAGE:
            self.note_built_ins(module, chain)
        if self.follows(module) and (loaded := _module(module)):
            self.member(loaded, chain)

    def member(self, module: ModuleType, chain: syntax.Chain) -> None:
        source = _source(module)
        if chain and chain[0].startswith("__"):  # such as the file's path
            return
        if not chain:  # the module is handed around whole
            for name in source.statements:
                self.name(module.__name__, (name,))
        elif statements := source.statements.get(chain[0]):
            self.statements(module, chain[0], statements)
        elif hasattr(module, "__path__") and _module(f"{module.__name__}.{chain[0]}"):
            self.name(f"{module.__name__}.{chain[0]}", chain[1:])
        elif chain[0] in vars(module) and not source.may_import(chain[0]):  # as in a notebook
            self.parts.add(digest(chain[0], self.value(vars(module)[chain[0]], chain[1:])))
        self.imported(module, source.imports, chain)

    def statements(self, module: ModuleType, name: str, statements: list[ast.stmt]) -> None:
        if (module, name) in self.seen:
            return
        self.seen.add((module, name))
        tree, chains, imports = _summary(*statements)
        self.parts.add(digest(name, tree))
        for chain in chains:
            self.name(module.__name__, chain)
            self.imported(module, imports, chain)

    def imported(self, module: ModuleType, imports: Iterable[syntax.Import], chain: syntax.Chain) -> None:
        for line in imports:
            home = line.module
            if home.startswith(".") and module.__package__:
                home = importlib.util.resolve_name(home, module.__package__)
            if line.name == "*":
                self.name(home, chain)
            elif (line.name,) == chain[:1]:
                self.name(home, (*line.member, *chain[1:]))
                # Where a name lies, in this package or in the user's files, is free to change.
                library = "" if _package(home) == PACKAGE or self.follows(home) else home
                if library or line.member not in ((), chain[:1]):
                    self.parts.add(digest(line.name, library, line.member))

    def note_built_ins(self, module: str, chain: syntax.Chain) -> None:
        found: Any = _module(module)
        for name in chain:
            found = getattr(found, name, None)
            if is_built_in(found) and hasattr(found, "VERSION"):
                self.built_ins.add(found)

    def value(self, value: Any, attributes: syntax.Chain = ()) -> Any:
        """As JSON. What has no top-level source, as in a notebook or a closure, counts by what it holds."""
        if inspect.ismodule(value):
            return self.name(value.__name__, attributes)
        if isinstance(value, str | bytes | int | float | None):
            return ascii(value)
        if isinstance(value, Mapping):
            return [self.value(item) for item in value.items()]
        if isinstance(value, list | tuple):
            return [self.value(item) for item in value]
        if isinstance(value, set | frozenset):
            return sorted(digest(self.value(item)) for item in value)
        if inspect.isclass(value) or inspect.isfunction(value):
            return self.definition(value)
        if isinstance(value, CodeType):
            return [value.co_code.hex(), value.co_names, self.value(value.co_consts)]
        if hasattr(value, "tolist"):
            return self.value(value.tolist())
        if id(value) in self.seen:
            return None
        self.seen.add(id(value))
        wrapped = ("__func__", "__wrapped__", "fget", "func", "args", "keywords", "__dict__")
        held = [getattr(value, name, None) for name in wrapped]
        return [
            self.definition(type(value)),
            self.value(held) if any(held) else str(value).split(" at 0x")[0],
        ]

    def definition(self, value: Any) -> Any:
        if value in self.seen:
            return None
        self.seen.add(value)
        parents = [self.definition(parent) for parent in getattr(value, "__bases__", ())]
        if "DEFINED_BY" in vars(value) and not is_built_in(value):  # an adapter
            if value.DEFINED_BY:
                self.name(value.DEFINED_BY[0], (value.DEFINED_BY[1],))
            return getattr(value, "SETTINGS", "")
        if not self.follows(value.__module__):
            self.name(value.__module__, (value.__name__,))
            return value.__name__
        if _is_top_level(value) and value.__name__ in _source(sys.modules[value.__module__]).statements:
            return self.name(value.__module__, (value.__name__,))
        if inspect.isclass(value):
            members = {name: member for name, member in vars(value).items() if name not in _BOOKKEEPING}
            return [parents, self.value(members)]
        closure = [cell.cell_contents for cell in value.__closure__ or ()]
        return [self.function(value), self.value([value.__defaults__, value.__kwdefaults__, closure])]

    def function(self, function: Any) -> Any:
        try:
            tree, chains, _ = _summary(*ast.parse(textwrap.dedent(inspect.getsource(function))).body)
        except OSError, SyntaxError, TypeError:  # it has no source, or wraps compiled code
            tree, chains = self.value(function.__code__), [(name,) for name in function.__code__.co_names]
        for chain in chains:
            self.name(function.__module__, chain)
        return tree


_BOOKKEEPING = {
    *("__module__", "__doc__", "__dict__", "__weakref__", "__firstlineno__", "__static_attributes__"),
    *("__annotations__", "__annotate_func__", "__annotations_cache__", "__slotnames__", "_abc_impl"),
}


@functools.cache
def _summary(*statements: ast.stmt) -> tuple[str, list[syntax.Chain], list[syntax.Import]]:
    """Their digest, the names that they read, and the imports inside them."""
    chains = sorted({chain for statement in statements for chain in syntax.names_read(statement)})
    imports = syntax.imports_in(node for statement in statements for node in ast.walk(statement))
    return digest(syntax.shape(list(statements))), chains, list(imports)


def _source(module: ModuleType) -> syntax.Source:
    """As it was when first asked for, since a later edit is not in the code that runs."""
    members = vars(module)
    spec, source = members.get("__syntax__", (None, None))
    if source is None or spec is not module.__spec__:  # a reload makes a new spec

        def only_reads(name: str) -> bool:
            called = members.get(name)
            home = getattr(called, "__module__", None) or getattr(called, "__name__", "")
            return name == "print" or _package(home) == PACKAGE

        path = Path(members.get("__file__") or "")
        text = members.get("__source__") or (
            path.read_bytes() if path.suffix == ".py" and path.exists() else ""
        )
        source = syntax.Source(text, only_reads, module.__name__ == "__main__")
        members["__syntax__"] = module.__spec__, source
    return source


def _module(name: str) -> ModuleType | None:
    """None if it cannot be imported, as with an import that the code itself guards or never reaches."""
    with contextlib.suppress(Exception):
        return sys.modules.get(name) or importlib.import_module(name)
    return None


def _is_top_level(definition: Any) -> bool:
    return getattr(sys.modules.get(definition.__module__), definition.__qualname__, None) is definition


def _package(module: str | None) -> str:
    return (module or "").partition(".")[0]
