"""Running an unchanged class of DomainBed, or of a fork, with its package's hyperparameter registry."""

import contextlib
import dataclasses
import functools
import importlib.util
import inspect
import io
import random
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor, nn

from domainbed_fair import networks
from domainbed_fair.adapters import reading
from domainbed_fair.data.data_info import DataInfo, HParams, with_data
from domainbed_fair.lib import devices
from domainbed_fair.lib.distributions import Distribution, Kind
from domainbed_fair.lib.errors import UserError

# Registries choose learning rates by the dataset's name. Tables take those of small networks.
DATASET_NAMES = {"table": "ColoredMNIST", "small_image": "ColoredMNIST", "image": "VLCS"}
THEIR_STEPS = 5001  # the length of job that their schedules are meant for
REPLACED = ["Featurizer", "ResNet"]
TRIAL_ROWS = 16
TRIAL_HPARAMS = networks.TABLE_MLP | {
    "backbone": "small_cnn",
    "batch_size": TRIAL_ROWS,
    "lr": 1e-3,
    "weight_decay": 0.0,
    "nonlinear_classifier": False,
    "class_balanced": False,
}


class Featurizer(nn.Module):
    """Ours, in place of the package's. Some classes set an `activation` on theirs."""

    def __init__(self, ours: HParams, input_shape: Sequence[int], *_: Any, **__: Any) -> None:
        super().__init__()
        if ours.data.kind == "image" and tuple(input_shape) != ours.data.input_shape:
            raise ValueError("a pretrained backbone takes three channels")
        self.network, self.activation = networks.Featurizer(input_shape, ours), nn.Identity()
        self.n_outputs = self.network.n_outputs

    def forward(self, x: Tensor) -> Tensor:
        return self.activation(self.network(x))


@dataclass(frozen=True)
class Registered(Distribution):
    """A registry draws all its values from one seed, so that they may depend on each other."""

    values_for: Callable[[int], Mapping[str, Any]]

    def draw(self, seed: int, name: str) -> Any:
        return self.values_for(seed).get(name, self.default)


class Foreign:
    """One such class, with what its package knows of it."""

    def __init__(self, cls: type) -> None:
        self.cls = cls
        self.parents = [
            parent
            for parent in cls.__mro__
            if parent.__module__.partition(".")[0] not in ("torch", "builtins")
        ]
        found = ((parent.__name__, _sibling(parent, "hparams_registry")) for parent in self.parents)
        self.name, self.registry = next((pair for pair in found if pair[1]), (cls.__name__, None))
        modules = {sys.modules.get(parent.__module__) for parent in self.parents}
        modules |= {_sibling(parent, "networks") for parent in self.parents}
        self.places = [
            (module, name)
            for module in modules - {networks}
            for name in REPLACED
            if getattr(getattr(module, name, None), "__module__", "").endswith("networks")
        ]
        self.texts = reading.mentions(self.parents, skipped=REPLACED)

    def search_space(self, kind: Kind, steps: int, ours: Mapping[str, Any]) -> dict[str, Distribution]:
        """The registry's entries for it. What it gives all classes stays ours, as do the MLP's sizes.

        A schedule that would start in the second half of a shorter job, or never, shrinks with the job.
        """
        defaults, common = self._values(self.name, kind, None), self._values("ERM", kind, None)
        late = [
            name
            for name, value in defaults.items()
            if name.endswith("iters") and steps / 2 < value < THEIR_STEPS
        ]

        @functools.cache
        def values_for(seed: int | None) -> dict[str, Any]:
            values = self._values(self.name, kind, seed)
            return values | {name: int(values[name] * min(steps / THEIR_STEPS, 1)) for name in late}

        def is_theirs(name: str) -> bool:
            if name in ours:
                return name in common and defaults[name] != common[name]
            return name not in common or name in self.texts

        return {
            name: Registered(values_for, default=value)
            for name, value in values_for(None).items()
            if is_theirs(name)
        }

    def build(self, hparams: HParams) -> Any:
        data = hparams.data
        values = self._values(self.name, data.kind, None) | hparams
        with self.adapted(hparams):
            return self.cls(data.input_shape, data.num_classes, data.num_domains, values)

    def adapted(self, hparams: HParams) -> contextlib.ExitStack:
        """While the class runs, its package makes our featurizer, and `.cuda()` follows the job's device."""
        made = type(
            "Featurizer", (Featurizer,), {"__init__": functools.partialmethod(Featurizer.__init__, hparams)}
        )
        patches = contextlib.ExitStack()
        for module, name in self.places:
            patches.enter_context(mock.patch.object(module, name, made))
        if not torch.cuda.is_initialized():  # a job on a GPU has put its rows there by now
            patches.enter_context(mock.patch.object(Tensor, "cuda", lambda tensor, *_, **__: tensor))
        return patches

    def failure(self, data: DataInfo) -> str | None:
        """Why a few steps on made-up rows of this kind fail, if they do."""
        shape = (8,) if data.is_table else (3, 16, 16)
        given = with_data(HParams(TRIAL_HPARAMS, dataclasses.replace(data, bfloat16=False)), shape)
        y = torch.arange(TRIAL_ROWS) % data.num_classes
        try:
            with own_random_streams(), devices.cpu_threads(1), contextlib.redirect_stdout(io.StringIO()):
                learner = self.build(given)
                with self.adapted(given):
                    for _ in range(2):
                        parts = [(torch.rand(TRIAL_ROWS, *shape), y) for _ in range(data.num_domains)]
                        learner.update(parts, [parts[0][0]] if data.adapting else None)
                    learner.eval()
                    learner.predict(parts[0][0])
        except Exception as error:
            rows = f"{'a table' if data.is_table else 'images'} with {data.num_domains} source domains"
            return f"fails on {rows} ({type(error).__name__}: {' '.join(str(error).split())[:200]})"
        return None

    def _values(self, name: str, kind: Kind, seed: int | None) -> dict[str, Any]:
        if not self.registry:
            return {}
        try:
            if seed is None:
                values = self.registry.default_hparams(name, DATASET_NAMES[kind])
            else:
                values = self.registry.random_hparams(name, DATASET_NAMES[kind], seed)
        except Exception as error:
            raise UserError(f"{self.registry.__name__} gives {name} no hyperparameters: {error!r}") from error
        return {
            key: value.item() if isinstance(value, np.generic) else value for key, value in values.items()
        }


def is_foreign(found: Any) -> bool:
    is_module = inspect.isclass(found) and issubclass(found, nn.Module)
    return is_module and hasattr(found, "update") and hasattr(found, "predict")


@contextlib.contextmanager
def own_random_streams() -> Iterator[None]:
    """Whatever is drawn inside leaves the job's streams where they were."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([torch.cuda.current_device()] if torch.cuda.is_initialized() else []):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def _sibling(cls: type, name: str) -> ModuleType | None:
    """The module of this name in the class's package, or in a package around it."""
    package = getattr(sys.modules.get(cls.__module__), "__package__", None)
    while package:
        if importlib.util.find_spec(f"{package}.{name}"):
            return importlib.import_module(f"{package}.{name}")
        package = package.rpartition(".")[0]
    return None
