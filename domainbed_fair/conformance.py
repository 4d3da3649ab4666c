"""The checks that the built-in algorithms, datasets and metrics pass, and that yours can."""

import dataclasses
import io
import json
import os
import random
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import pandas as pd
import torch

from domainbed_fair import algorithms, datasets, hparams_registry
from domainbed_fair.data.samples import Samples
from domainbed_fair.lib import devices, plugins
from domainbed_fair.lib.errors import UserError
from domainbed_fair.lib.job_args import JobArgs
from domainbed_fair.optim.states import Unsaveable, load_training_state, training_state
from domainbed_fair.readers import synthetic
from domainbed_fair.training import own_metrics
from domainbed_fair.training.jobs import Pairing, plan_job
from domainbed_fair.training.loop import Training

QUICK = {"pretrain_steps": 5, "pretrain_batch_size": 8, "batch_size": 8, "generator_width": 8, "trees": 2}
SMALL_IMAGES = {"backbone": "small_cnn", "image_size": 16}
DRAWS = 3
STEPS = 4
ROWS = 200
ROWS_OF_A_NEW_CATEGORY = 3


def check_algorithm(algorithm: Any, hparams: dict[str, Any] | None = None) -> None:
    """Run a class, an estimator or a `FILE.py:name` on a small table and on small images.

    Raises AssertionError with the first check that fails.
    """
    name = algorithm if isinstance(algorithm, str) else algorithms.name_of(algorithm)
    title = algorithms.get_algorithm_class(name).__name__
    frame = synthetic.biased_frame(ROWS)
    other_target = (
        synthetic.biased_frame(ROWS - 20, seed=1).astype({"kind0": str}).query("site == 's0'").copy()
    )
    other_target.loc[other_target.index[:ROWS_OF_A_NEW_CATEGORY], "kind0"] = "new"
    frames = frame, pd.concat([frame[frame["site"] != "s0"], other_target])
    ran = False
    with tempfile.TemporaryDirectory() as scratch, devices.cpu_threads(1):
        for kind in "a table", "images":
            first, second = (
                _Setup(name, hparams or {}, rows, Path(scratch, f"{kind} {index}"), kind == "images")
                for index, rows in enumerate(frames)
            )
            if not first.pairing.unsupported([0]):
                ran = True
                _check(first, second, f"{title} on {kind}")
    _require(ran, f"{title} supports neither the table nor the images")


def check_metric(function: own_metrics.Metric | str) -> None:
    """Check a `function(y, probabilities, z)`, or a `FILE.py:function`, as a sweep does before its jobs.

    It must give one number or None, the same each time, leave its arguments alone, and have a free name.
    """
    if isinstance(function, str):
        ((name, function),) = own_metrics.load_metrics([function]).items()
    else:
        name = getattr(function, "__name__", "metric")
    fault = own_metrics.fault_of(name, function)
    _require(not fault, f"{name}: {fault}")


def check_dataset(dataset: Any, root: str | Path = "data", hparams: dict[str, Any] | None = None) -> None:
    """Read a dataset class, or a `FILE.py:Class`, twice; check its rows; and train ERM for a few steps.

    Raises AssertionError with the first check that fails.
    """
    if isinstance(dataset, str):
        spec, dataset = dataset, plugins.load_class(dataset, datasets.MultipleDomainDataset, "dataset")
    else:
        spec = plugins.spec_of(dataset) or dataset.__name__
        found = datasets.dataset_class_for(JobArgs(dataset=spec))
        _require(found.__module__ == dataset.__module__, f"another dataset is called {spec}; rename yours")
    title, settings = dataset.__name__, dataset.data_settings(hparams or {})
    first, second = (dataset.read(Path(root).resolve(), settings) for _ in range(2))
    _require(isinstance(first, Samples), f"{title}: `read` must return Samples, not {type(first).__name__}")
    fault = _fault_in_rows(first, dataset.ENVIRONMENTS)
    _require(not fault, f"{title}: {fault}")
    _require(first.fingerprint == second.fingerprint, f"{title}: two readings give different rows")
    args = JobArgs(
        dataset=spec, data_dir=str(root), hparams=json.dumps(hparams or {}), steps=STEPS, device="cpu"
    )
    try:
        list(Training(plan_job(args)).run())
    except (UserError, FloatingPointError) as error:
        raise AssertionError(f"{title}: ERM cannot train on it: {error}") from error


def _fault_in_rows(samples: Samples, environments: Sequence[str]) -> str | None:
    x = samples.x
    is_table = x.ndim == 2 and x.dtype == np.float32 and x.shape[1] == len(samples.columns)
    if not (is_table or (x.ndim == 4 and x.dtype == np.uint8 and x.shape[3] == 3)):
        return "x must be float32 rows × columns, or uint8 rows × height × width × 3"
    for field, listing in ("y", "classes"), ("z", "groups"), ("domain", "domains"):
        values, names = getattr(samples, field), getattr(samples, listing)
        if not all(isinstance(name, str) for name in names) or len(set(names)) < max(len(names), 2):
            return f"`{listing}` must hold two or more different texts"
        if values.shape != (len(x),) or values.dtype.kind not in "iu":
            return f"`{field}` must hold one whole number for each row of x"
        if not np.isin(values, range(len(names))).all():
            return f"`{field}` must count the {listing} from 0 to {len(names) - 1}"
    if environments and tuple(environments) != tuple(samples.domains):
        return f"ENVIRONMENTS must list the domains in their order, {list(samples.domains)}"
    if len({column.name for column in samples.columns}) < len(samples.columns):
        return "two columns have one name"
    for index, column in enumerate(samples.columns):
        values = x[~np.isnan(x[:, index]), index]
        if column.categories is not None and not np.isin(values, range(len(column.categories))).all():
            return f"the column {column.name!r} must count its categories from 0"
    return None


class _Setup:
    """One dataset with a cache of its own, so that first stages are really trained on it."""

    def __init__(
        self,
        name: str,
        hparams: dict[str, Any],
        frame: pd.DataFrame,
        folder: Path,
        as_images: bool,
    ) -> None:
        folder.mkdir()
        path, self.cache = folder / "table.csv", {"DOMAINBED_FAIR_CACHE": str(folder / "cache")}
        if as_images:
            path = synthetic.write_images(frame, folder)
        else:
            frame.to_csv(path, index=False)
        args = JobArgs(dataset=str(path), image="image" if as_images else None, **synthetic.TABLE_FLAGS)
        args = dataclasses.replace(args, algorithm=name, steps=STEPS, device="cpu")
        pairing = Pairing(args)
        known = hparams_registry.search_space(pairing.algorithm, pairing.dataset_class, SMALL_IMAGES)
        overrides = {key: value for key, value in (QUICK | SMALL_IMAGES).items() if key in known} | hparams
        self.pairing = Pairing(dataclasses.replace(args, hparams=json.dumps(overrides)))
        with mock.patch.dict(os.environ, self.cache):
            self.pairing.load_data()

    def trained(self, draw: int = 0) -> Training:
        with mock.patch.dict(os.environ, self.cache):
            training = Training(self.pairing.job((0,), draw, 0, None))
            list(training.run())
        return training


def _check(setup: _Setup, with_other_target: _Setup, title: str) -> None:
    training = setup.trained()
    learned = _learned(training)
    _require(training.evaluate() == training.evaluate(), f"{title}: two evaluations differ")
    _require(_same(learned, training), f"{title}: evaluation changes the weights or buffers")
    again = setup.trained()
    _require(_same(learned, again), f"{title}: the same job trains different weights twice")
    _require(_same(learned, with_other_target.trained()), f"{title}: the weights depend on the target's rows")
    if training.algorithm.ITERATIVE:
        with training.data.as_current():
            _check_steps(training, again, title)
    for draw in range(1, DRAWS + 1):
        try:
            json.dumps(setup.pairing.job((0,), draw, 0, None).hparams, allow_nan=False)
            setup.trained(draw)
        except Exception as error:
            raise AssertionError(f"{title}: hyperparameter draw {draw} fails: {error!r}") from error


def _check_steps(training: Training, other: Training, title: str) -> None:
    failure = f"{title}: its state does not survive saving and loading"
    try:
        _require(_survives_saving(training, other), failure)
    except Unsaveable as error:
        raise AssertionError(f"{failure}, as {error}") from error
    for name, values in ("group", training.train.z), ("class", training.train.y):
        for value in 0, 1:
            finite = _steps_finitely(training, values == value)
            _require(finite, f"{title}: a one-{name} batch gives non-finite values")


def _survives_saving(training: Training, other: Training) -> bool:
    """After more steps, the state is loaded into another copy. Both must then take the same steps."""
    batches = training.algorithm.batches(training.train)
    early, late = [next(batches) for _ in range(3)], [next(batches) for _ in range(3)]
    for batch in early:
        training.algorithm.update(batch, None)
    file = io.BytesIO()
    torch.save(training_state(training.algorithm), file)
    file.seek(0)
    if not load_training_state(other.algorithm, torch.load(file, weights_only=True)):
        return False
    for algorithm in training.algorithm, other.algorithm:
        torch.manual_seed(0)
        np.random.seed(0)
        random.seed(0)
        for batch in late:
            algorithm.update(batch, None)
    return _same(_learned(training), other)


def _steps_finitely(training: Training, allowed: torch.Tensor) -> bool:
    train, parts = training.train, len(training.sources)
    positions = torch.cat([(allowed & (train.domain == domain)).nonzero()[:4, 0] for domain in range(parts)])
    terms = training.algorithm.update(train.take(positions, parts), None)
    gradients = [
        parameter.grad for parameter in training.algorithm.parameters() if parameter.grad is not None
    ]
    tensors = [*map(torch.as_tensor, terms.values()), *gradients, *training.algorithm.state_dict().values()]
    return all(tensor.isfinite().all() for tensor in tensors)


def _learned(training: Training) -> list[torch.Tensor]:
    """The weights or, of a learner that is fitted at once, what it predicts for the training rows."""
    if training.algorithm.ITERATIVE:
        return [value.clone() for value in training.algorithm.state_dict().values()]
    return [training.train.map(training.algorithm.predict)]


def _same(learned: list[torch.Tensor], training: Training) -> bool:
    others = _learned(training)
    return len(learned) == len(others) and all(map(torch.equal, learned, others, strict=True))


def _require(holds: bool, failure: str) -> None:
    if not holds:
        raise AssertionError(failure)
