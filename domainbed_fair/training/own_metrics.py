"""Metrics from the user's files: `function(y, probabilities, z)` gives one number, or None."""

import contextlib
import math
import numbers
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from domainbed_fair.lib import plugins
from domainbed_fair.lib.errors import plain
from domainbed_fair.metrics import METRICS

Metric = Callable[[np.ndarray, np.ndarray, np.ndarray], Any]

RECORD_KEYS = ("counts", "step", "epoch", "step_time", "loss", "args", "hparams", "dataset", "algorithm")
ROWS_A_CELL = 25  # of the made-up case


def load_metrics(specs: Sequence[str]) -> dict[str, Metric]:
    """By the name that each is recorded under."""
    found: dict[str, Metric] = {}
    for spec in specs:
        function, name = plugins.load("metric", spec, "a function"), spec.rpartition(":")[2]
        if name in found:
            raise plugins.refusal("metric", spec, f"another metric is called {name}; rename one")
        found[name] = function
    return found


def fault_of(name: str, function: Metric, classes: int = 2, groups: int = 2) -> str | None:
    """Why the function cannot serve as a metric, judging by a made-up case."""
    if plain(name) in map(plain, [*METRICS, *(f"source_{metric}" for metric in METRICS), *RECORD_KEYS]):
        return f"the records use the name {name} already; rename it"
    rng, rows = np.random.default_rng(0), np.arange(ROWS_A_CELL * classes * groups)
    case = rows % classes, rng.dirichlet(np.ones(classes), len(rows)), rows // classes % groups
    values = []
    for _ in range(2):
        arguments = [argument.copy() for argument in case]
        try:
            values.append(_as_number(function(*arguments)))
        except Exception as error:
            return f"{name}(y, probabilities, z) fails on a made-up case: {type(error).__name__}: {error}"
        if not all(map(np.array_equal, arguments, case)):
            return "it changes its arguments; work on copies"
    return None if values[0] == values[1] else "it gives two values for the same rows; seed what is random"


def measure(function: Metric, y: np.ndarray, probabilities: np.ndarray, z: np.ndarray) -> float | None:
    """Whatever the function does, training goes on as it would without it."""
    with _random_streams_kept():
        return _as_number(function(y.copy(), probabilities.copy(), z.copy()))


def _as_number(value: Any) -> float | None:
    if getattr(value, "shape", None) == ():
        value = value.item()
    if not isinstance(value, numbers.Real | None):
        raise TypeError(f"a metric must return one number or None, not a {type(value).__name__}")
    return float(value) if value is not None and math.isfinite(value) else None


@contextlib.contextmanager
def _random_streams_kept() -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state()
    with torch.random.fork_rng([torch.cuda.current_device()] if torch.cuda.is_initialized() else []):
        yield
    random.setstate(python_state)
    np.random.set_state(numpy_state)
