"""The checks that every built-in algorithm passes, and that yours can: `check_algorithm(cls)`."""

import copy
import dataclasses
import io
import json
import os
import random
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import pandas as pd
import torch
from torch import nn

from domainbed_fair import algorithms, hparams_registry
from domainbed_fair.lib import devices
from domainbed_fair.lib.job_args import JobArgs
from domainbed_fair.optim.checkpoints import load_training_state, training_state
from domainbed_fair.readers import synthetic
from domainbed_fair.training.jobs import Pairing
from domainbed_fair.training.loop import Training

QUICK = {"pretrain_steps": 5, "pretrain_batch_size": 8, "batch_size": 8, "generator_width": 8}
SMALL_IMAGES = {"backbone": "small_cnn", "image_size": 16}
DRAWS = 3


def check_algorithm(algorithm: type[algorithms.Algorithm], hparams: dict[str, Any] | None = None) -> None:
    """Run on a small table and on small images. Raises AssertionError with the first check that fails."""
    frame = synthetic.biased_frame(160)
    other_target = synthetic.biased_frame(160, seed=1).assign(kind0="new").query("site == 's0'")[:30]
    frames = frame, pd.concat([frame[frame["site"] != "s0"], other_target])
    ran = False
    with tempfile.TemporaryDirectory() as scratch, devices.cpu_threads(1):
        for as_images in False, True:
            first, second = (
                _Setup(algorithm, hparams or {}, rows, Path(scratch, f"{index}{as_images}"), as_images)
                for index, rows in enumerate(frames)
            )
            if not first.pairing.unsupported([0]):
                ran = True
                _check(first, second, f"{algorithm.__name__} on {'images' if as_images else 'a table'}")
    _require(ran, f"{algorithm.__name__} supports neither the table nor the images")


class _Setup:
    """One dataset with a cache of its own, so that first stages are really trained on it."""

    def __init__(
        self,
        algorithm: type[algorithms.Algorithm],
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
        args = dataclasses.replace(args, algorithm=algorithms.name_of(algorithm), steps=4, device="cpu")
        known = hparams_registry.search_space(algorithm, Pairing(args).dataset_class, SMALL_IMAGES)
        overrides = {name: value for name, value in (QUICK | SMALL_IMAGES).items() if name in known} | hparams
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
    weights = copy.deepcopy(training.algorithm.state_dict())
    _require(training.evaluate() == training.evaluate(), f"{title}: two evaluations differ")
    _require(_same(weights, training.algorithm), f"{title}: evaluation changes the weights or buffers")
    _require(
        _same(weights, setup.trained().algorithm), f"{title}: the same job trains different weights twice"
    )
    _require(
        _same(weights, with_other_target.trained().algorithm),
        f"{title}: the weights depend on the target's rows",
    )
    _require(
        _survives_saving(training, setup.trained()), f"{title}: its state does not survive saving and loading"
    )
    for name, values in ("group", training.train.z), ("class", training.train.y):
        for value in 0, 1:
            _require(
                _steps_finitely(training, values == value),
                f"{title}: a one-{name} batch gives non-finite values",
            )
    for draw in range(1, DRAWS + 1):
        try:
            json.dumps(setup.pairing.job((0,), draw, 0, None).hparams, allow_nan=False)
            setup.trained(draw)
        except Exception as error:
            raise AssertionError(f"{title}: hyperparameter draw {draw} fails: {error!r}") from error


def _survives_saving(training: Training, other: Training) -> bool:
    """After more steps, the state is loaded into another copy. Both must then take the same steps."""
    batches = training.algorithm.batches(training.train)
    early, late = [next(batches) for _ in range(3)], [next(batches) for _ in range(3)]
    for batch in early:
        training.algorithm.update(batch, None)
    file = io.BytesIO()
    torch.save(training_state(training.algorithm), file)
    file.seek(0)
    load_training_state(other.algorithm, torch.load(file, weights_only=True))
    for algorithm in training.algorithm, other.algorithm:
        torch.manual_seed(0)
        np.random.seed(0)
        random.seed(0)
        for batch in late:
            algorithm.update(batch, None)
    return _same(training.algorithm.state_dict(), other.algorithm)


def _steps_finitely(training: Training, allowed: torch.Tensor) -> bool:
    train, parts = training.train, len(training.sources)
    positions = torch.cat([(allowed & (train.domain == domain)).nonzero()[:4, 0] for domain in range(parts)])
    terms = training.algorithm.update(train.take(positions, parts), None)
    gradients = [
        parameter.grad for parameter in training.algorithm.parameters() if parameter.grad is not None
    ]
    tensors = [*map(torch.as_tensor, terms.values()), *gradients, *training.algorithm.state_dict().values()]
    return all(tensor.isfinite().all() for tensor in tensors)


def _same(weights: dict[str, torch.Tensor], algorithm: nn.Module) -> bool:
    others = algorithm.state_dict()
    return weights.keys() == others.keys() and all(
        torch.equal(value, others[name]) for name, value in weights.items()
    )


def _require(holds: bool, failure: str) -> None:
    if not holds:
        raise AssertionError(failure)
