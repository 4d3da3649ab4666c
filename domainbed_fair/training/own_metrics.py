"""Metrics from the user's files: `function(y, probabilities, z)` gives one number, or None.

Where rows have weights, it must take them too, as `weights` or `sample_weight`.
"""

import contextlib
import inspect
import math
import numbers
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from domainbed_fair.lib import plugins
from domainbed_fair.lib.errors import plain
from domainbed_fair.metrics import METRICS, Splits

Metric = Callable[..., Any]

SPLIT_KEYS = ("counts", "totals", "effective")
RECORD_KEYS = (*SPLIT_KEYS, "step", "epoch", "step_time", "loss", "args", "hparams", "dataset", "algorithm")
WEIGHT_PARAMETERS = ("weights", "sample_weight")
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


def fault_of(
    name: str, function: Metric, classes: int = 2, groups: int = 2, weighted: bool = False
) -> str | None:
    """Why the function cannot serve as a metric, judging by a made-up case."""
    if plain(name) in map(plain, [*METRICS, *(f"source_{metric}" for metric in METRICS), *RECORD_KEYS]):
        return f"the records use the name {name} already; rename it"
    if weighted and not _weight_parameters(function):
        return f"it would ignore the rows' weights; write it as {name}(y, probabilities, z, weights=None)"
    rng, rows = np.random.default_rng(0), np.arange(ROWS_A_CELL * classes * groups)
    case = rows % classes, rng.dirichlet(np.ones(classes), len(rows)), rows // classes % groups
    weights = rng.uniform(1, 2, len(rows)) if weighted else None
    values = []
    for _ in range(2):
        arguments = [argument.copy() for argument in case]
        try:
            values.append(_as_number(function(*arguments, **_weights_for(function, weights, len(rows)))))
        except Exception as error:
            return f"{name}(y, probabilities, z) fails on a made-up case: {type(error).__name__}: {error}"
        if not all(map(np.array_equal, arguments, case, strict=True)):
            return "it changes its arguments; work on copies"
    return None if values[0] == values[1] else "it gives two values for the same rows; seed what is random"


def measure(function: Metric, splits: Splits, probabilities: np.ndarray) -> list[float | None]:
    """For each split. Whatever the function does, training goes on as it would without it."""
    values: list[float | None] = [None] * len(splits.sizes)
    with _random_streams_kept():
        for split in np.flatnonzero(splits.sizes):
            rows = np.arange(*splits.bounds[split : split + 2])  # which copies, as a slice would not
            weights = _weights_for(
                function, None if splits.weights is None else splits.weights[rows], len(rows)
            )
            values[split] = _as_number(
                function(splits.y[rows], probabilities[rows], splits.z[rows], **weights)
            )
    return values


def _weight_parameters(function: Metric) -> list[inspect.Parameter]:
    parameters = plugins.parameters_of(function)
    return [parameters[name] for name in WEIGHT_PARAMETERS if name in parameters]


def _weights_for(function: Metric, weights: np.ndarray | None, rows: int) -> dict[str, np.ndarray]:
    """The keyword argument. Where rows have no weights, a function that needs some is given ones."""
    for parameter in _weight_parameters(function):
        if weights is not None:
            return {parameter.name: weights.copy()}
        if parameter.default is parameter.empty:
            return {parameter.name: np.ones(rows)}
    return {}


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
