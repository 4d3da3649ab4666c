"""All that a model holds, as tensors and plain values that load without running code.

Objects (modules, parameters, optimisers, helpers) are known by the path that leads to them, and are filled
in where they stand. Values (numbers, tensors, arrays, and lists and dicts of anything) are made anew.
"""

import collections
import enum
import functools
import inspect
import logging
import random
import types
import weakref
from collections.abc import Callable
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from domainbed_fair.data.batches import Rows
from domainbed_fair.data.data_info import DataInfo, HParams
from domainbed_fair.lib.hashing import digest

State = dict[str, tuple[str, Any]]  # by path: what the object is, and what it holds

_PLAIN = (types.NoneType, bool, int, float, complex, str, bytes)
_SEQUENCES = {kind.__name__: kind for kind in (list, tuple, set, frozenset, torch.Size)}
_MAPPINGS = {kind.__name__: kind for kind in (dict, collections.OrderedDict, collections.Counter)}
_CONSTANT = (type, enum.Enum, range, slice, PurePath, np.dtype, torch.dtype, torch.device, logging.Logger)
_UNCHANGING = (DataInfo, types.ModuleType, types.BuiltinFunctionType, weakref.ref)
_WRITTEN_IN_C = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE


class Unsaveable(Exception):
    """The model holds something whose state cannot be read, such as an iterator."""


def training_state(model: nn.Module) -> State:
    return _Walk(model).state


def load_training_state(model: nn.Module, state: State) -> bool:
    """False, with nothing changed, if the state has objects that the model lacks."""
    try:
        walk = _Walk(model)
    except Unsaveable:
        return False
    if any(path not in walk.state or walk.state[path][0] != kind for path, (kind, _) in state.items()):
        return False
    for path, (_, contents) in state.items():
        walk.fillers[path](walk.decoded(contents))
    return True


class _Walk:
    def __init__(self, model: nn.Module) -> None:
        self.state: State = {}
        self.objects: dict[str, Any] = {}
        self.fillers: dict[str, Callable[[Any], object]] = {}
        self.done: dict[int, tuple[Any, Any]] = {}  # by id, so that what was shared stays shared
        self.waiting: collections.deque[str] = collections.deque()  # the shortest paths come first
        self.encoded(model, "self")
        self.encoded(dict(model.named_parameters()), "parameters")
        while self.waiting:
            path = self.waiting.popleft()
            kind, contents, self.fillers[path] = _opened(self.objects[path], path)
            self.state[path] = kind, self.encoded(contents, path)

    def encoded(self, value: Any, path: str) -> Any:
        if type(value) in _PLAIN:
            return value
        if id(value) not in self.done:
            self.done[id(value)] = value, self._encode(value, path)
        return self.done[id(value)][1]

    def decoded(self, value: Any) -> Any:
        if not isinstance(value, list):
            return value
        if id(value) not in self.done:
            self.done[id(value)] = value, self._decode(*value)
        return self.done[id(value)][1]

    def _encode(self, value: Any, path: str) -> Any:
        kind = type(value)
        if kind is Tensor and not (value.is_leaf and value.requires_grad):
            return value.detach()
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
            return ["array" if kind is np.ndarray else "number", torch.from_numpy(np.array(value))]
        if kind in _SEQUENCES.values() or kind is collections.deque:
            items = [self.encoded(item, f"{path}[{index}]") for index, item in enumerate(value)]
            return [kind.__name__, items, getattr(value, "maxlen", None)]
        if kind in _MAPPINGS.values() or kind is collections.defaultdict:
            pairs = []
            for index, (key, item) in enumerate(value.items()):
                place = f"{path}.{key}" if isinstance(key, str) else f"{path}[{index}]"
                pairs.append((self.encoded(key, f"{place} key"), self.encoded(item, place)))
            return [kind.__name__, pairs, self.encoded(getattr(value, "default_factory", None), f"{path}()")]
        if path in self.objects:
            raise Unsaveable(f"two objects lie at {path}")
        self.objects[path] = value
        self.waiting.append(path)
        return ["object", path]

    def _decode(self, kind: str, contents: Any, option: Any = None) -> Any:
        if kind == "object":
            return self.objects[contents]
        if kind in ("array", "number"):
            return contents.numpy() if kind == "array" else contents.numpy()[()]
        if kind in _SEQUENCES or kind == "deque":
            items = [self.decoded(item) for item in contents]
            return collections.deque(items, option) if kind == "deque" else _SEQUENCES[kind](items)
        pairs = {self.decoded(key): self.decoded(item) for key, item in contents}
        if kind == "defaultdict":
            return collections.defaultdict(self.decoded(option), pairs)
        return _MAPPINGS[kind](pairs)


def _opened(value: Any, path: str) -> tuple[str, Any, Callable[[Any], object]]:
    """What the object is, what it holds, and the function that puts that back."""
    kind = type(value).__qualname__
    if isinstance(value, Tensor):
        return kind, [value.data, value.requires_grad, value.grad], functools.partial(_fill_tensor, value)
    if isinstance(value, torch.Generator):
        return kind, value.get_state(), value.set_state
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return kind, value.getstate(), value.setstate
    if isinstance(value, np.random.RandomState):
        return kind, value.get_state(legacy=False), value.set_state
    if isinstance(value, np.random.Generator):
        return kind, value.bit_generator.state, functools.partial(setattr, value.bit_generator, "state")
    if isinstance(value, torch.optim.Optimizer):  # its groups come first, since a new one has no state yet
        return kind, {"param_groups": None} | vars(value), functools.partial(_refill, vars(value))
    if isinstance(value, HParams):
        return kind, dict(value), functools.partial(_refill, value)
    if isinstance(value, types.CellType):
        if value == types.CellType():
            return "empty cell", None, _nothing
        return kind, [value.cell_contents], lambda contents: setattr(value, "cell_contents", contents[0])
    if type(value) is functools.partial:
        return kind, value.__reduce__()[2], value.__setstate__  # type: ignore[attr-defined]
    if inspect.ismethod(value):
        return kind, [value.__func__, value.__self__], _nothing
    if inspect.isfunction(value):
        return f"{value.__qualname__} {digest(value.__code__.co_code.hex())}", value.__closure__, _nothing
    if isinstance(value, Rows):
        return digest(*(column.cpu().contiguous().numpy() for column in (value.y, value.z))), None, _nothing
    if isinstance(value, _CONSTANT):
        return getattr(value, "__qualname__", None) or repr(value), None, _nothing
    if isinstance(value, _UNCHANGING):
        return getattr(value, "__name__", kind), None, _nothing
    parents = type(value).__mro__[:-1]
    hidden = any(parent.__flags__ & _WRITTEN_IN_C or vars(parent).get("__slots__") for parent in parents)
    if isinstance(value, types.SimpleNamespace) or (hasattr(value, "__dict__") and not hidden):
        return kind, dict(vars(value)), functools.partial(_refill, vars(value))
    raise Unsaveable(f"{path} is a {kind}")


def _fill_tensor(tensor: Tensor, contents: list[Any]) -> None:
    tensor.data, tensor.requires_grad, tensor.grad = contents


def _refill(mapping: dict[str, Any], contents: dict[str, Any]) -> None:
    mapping.clear()
    mapping.update(contents)


def _nothing(contents: Any) -> None:
    pass
