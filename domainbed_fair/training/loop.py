"""The training loop: a job in, one record for each checkpoint out."""

import collections
import functools
import logging
import math
import random
import time
from collections.abc import Generator, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from domainbed_fair import algorithms, metrics
from domainbed_fair.data import augment
from domainbed_fair.data.batches import Batch, Unlabeled
from domainbed_fair.data.data_info import HParams
from domainbed_fair.generators.base import FirstStage
from domainbed_fair.lib import devices
from domainbed_fair.lib.errors import UserError
from domainbed_fair.lib.hashing import seed_from
from domainbed_fair.lib.progress import progress
from domainbed_fair.lib.source import source_version
from domainbed_fair.optim.checkpoints import Checkpoint
from domainbed_fair.optim.replay import Replayer
from domainbed_fair.records.runs import FORMAT_VERSION, Record
from domainbed_fair.training.jobs import Job
from domainbed_fair.training.rows import JobRows

log = logging.getLogger(__name__)


class Training:
    """A job's rows and its algorithm. The algorithm is handed source training rows and nothing else."""

    def __init__(self, job: Job) -> None:
        self.job, self.args = job, job.args
        self.steps: int = job.args.steps or 0
        self.device = devices.resolve_device(self.args.device)
        self.seed = seed_from(
            self.args.seed, self.args.test_envs, self.args.hparams_seed, self.args.trial_seed
        )
        self.records: list[Record] = []
        self.rows = JobRows(job, self.device, self.seed)
        self.data, self.train, self.sources = self.rows.data, self.rows.train, self.rows.sources

        random.seed(self.seed)
        np.random.seed(self.seed)
        torch.manual_seed(self.seed)
        algorithm = algorithms.get_algorithm_class(self.args.algorithm)
        if source_version(algorithm) != job.algorithm_version:
            raise UserError("the algorithm or the data has changed since this job was planned; launch again")
        hparams = HParams(job.hparams, self.data)
        self.algorithm = algorithm(self.data.input_shape, self.data.num_classes, len(self.sources), hparams)
        self.algorithm.to(self.device)

    def run(self, checkpoint: Checkpoint | None = None) -> Generator[Record, None, None]:
        """Yield the record of each checkpoint, going on from the saved state if there is one."""
        with devices.cpu_threads(1 if self.data.is_table else torch.get_num_threads()):
            started = time.perf_counter()
            self.algorithm.prepare(self.train)
            if not getattr(self.algorithm, "ITERATIVE", True):
                self.records = [
                    self._record(self.steps - 1, {}, (time.perf_counter() - started) / self.steps)
                ]
                yield from self.records
                return
            batches, first = self._batches(), 0
            if checkpoint and (state := checkpoint.load()):
                first, self.records = state["step"], state["progress"]
                for _ in range(first):  # brings any sampler to where it was
                    next(batches)
                checkpoint.restore(self.algorithm, state)
                log.info("Resuming at step %d", first)
                yield from self.records
            self.algorithm.train()
            # A large network keeps a GPU busy as it is, and a graph would hold its activations twice.
            replayed = self.data.cuda_graphs and self.algorithm.REPLAYED and self.data.kind != "image"
            replayer = Replayer(self.algorithm, self.device, enabled=replayed)
            terms: dict[str, list[Any]] = collections.defaultdict(list)
            started, previous = time.perf_counter(), first - 1
            for step in progress(range(first, self.steps), self.job.algorithm_name):
                phase = self.algorithm.phase() if replayer.enabled else None
                for name, value in replayer(phase, self._step, *next(batches)).items():
                    terms[name].append(value.detach() if isinstance(value, torch.Tensor) else value)
                if step % (self.args.checkpoint_freq or 1) == 0 or step == self.steps - 1:
                    means = _means(terms, step)
                    self.records.append(
                        self._record(step, means, (time.perf_counter() - started) / (step - previous))
                    )
                    if checkpoint and step < self.steps - 1:
                        checkpoint.save_if_due(self.algorithm, step + 1, self.records)
                    yield self.records[-1]
                    terms.clear()
                    started, previous = time.perf_counter(), step

    def evaluate(self) -> dict[str, Any]:
        """Every metric of every split, from one forward pass over each."""
        self.algorithm.eval()
        values, groups = {}, len(self.rows.samples.groups)
        for name, rows in self.rows.measured.items():
            logits = rows.map(self.algorithm.predict).cpu().double()
            if not logits.isfinite().all():
                raise FloatingPointError("the model's predictions are not finite")
            y, probabilities, z = rows.y.cpu().numpy(), logits.T.softmax(0).T.numpy(), rows.z.cpu().numpy()
            values[name] = (
                metrics.count(y, probabilities, z, groups),
                metrics.from_scores(y, probabilities, z, groups),
            )
        self.algorithm.train()
        of_counts = metrics.from_counts(np.stack([counts for counts, _ in values.values()]))
        record: dict[str, Any] = {}
        for index, (name, (counts, of_scores)) in enumerate(values.items()):
            for metric in metrics.METRICS:
                value = float(of_scores[metric] if metric in of_scores else of_counts[metric][index])
                record[f"{name}_{metric}"] = None if math.isnan(value) else value
            record[f"{name}_counts"] = counts.tolist()
        return record

    def _step(self, batch: Batch, unlabeled: Unlabeled | None) -> Mapping[str, Any]:
        if self.job.hparams.get("data_augmentation") and self.data.photographs:
            batch = batch.with_x(augment.crop_and_flip(batch.x))
        return self.algorithm.update(batch, unlabeled)

    def _batches(self) -> Iterator[tuple[Batch, Unlabeled | None]]:
        batches = self.algorithm.batches(self.train)
        unlabeled = self.rows.unlabeled
        if unlabeled is None:
            return ((batch, None) for batch in batches)
        targets = unlabeled.batches(self.job.hparams["batch_size"], unlabeled.domain)
        return ((batch, Unlabeled(t.x, t.z, len(t))) for batch, t in zip(batches, targets, strict=False))

    def _record(self, step: int, terms: Mapping[str, float], step_time: float) -> Record:
        smallest_source = int(self.data.cell_counts.sum((1, 2)).min())
        progress = {"step": step, "epoch": step * self.job.hparams["batch_size"] / smallest_source}
        return {**terms, **self._header, **progress, "step_time": step_time, **self.evaluate()}

    @functools.cached_property
    def _header(self) -> Record:
        job = self.job
        stages = (module for module in self.algorithm.children() if isinstance(module, FirstStage))
        return {
            "format": FORMAT_VERSION,
            "job": job.id,
            "args": {
                name: list(value) if isinstance(value, tuple) else value
                for name, value in vars(self.args).items()
            },
            "hparams": job.hparams,
            "dataset": job.dataset_name,
            "fingerprint": job.fingerprint,
            **self.rows.account,
            "algorithm": job.algorithm_name,
            "algorithm_version": job.algorithm_version,
            "fairness": self.algorithm.FAIRNESS,
            "first_stage_failed": [check for stage in stages for check in stage.report.get("failed", [])],
            "device": self.device.type,
            "precision": devices.precision_used(self.device, self.data.bfloat16),
            "threads": torch.get_num_threads(),
        }


def _means(terms: Mapping[str, list[Any]], step: int) -> dict[str, float]:
    """The one moment at which a job waits for its device."""
    means = {}
    for name, values in terms.items():
        on_device = all(isinstance(value, torch.Tensor) for value in values)
        means[name] = float(
            torch.stack(values).float().mean() if on_device else np.mean([*map(float, values)])
        )
        if not math.isfinite(means[name]):
            raise FloatingPointError(f"{name} is not finite by step {step}")
    return means
