"""The training loop: a job in, one record for each checkpoint out."""

import collections
import dataclasses
import functools
import logging
import math
import random
import time
from collections.abc import Generator, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from domainbed_fair import algorithms, losses, metrics
from domainbed_fair.adapters.scorers import people_of
from domainbed_fair.correction.judging import tested
from domainbed_fair.data import augment
from domainbed_fair.data.batches import Batch, Unlabeled
from domainbed_fair.decisions import Rule, threshold_for
from domainbed_fair.generators.base import FirstStage
from domainbed_fair.lib import devices
from domainbed_fair.lib.errors import UserError
from domainbed_fair.lib.hashing import digest, seed_from
from domainbed_fair.lib.job_args import LEAST_ROWS
from domainbed_fair.lib.progress import progress
from domainbed_fair.lib.versions import PROTOCOL, version_of
from domainbed_fair.optim.checkpoints import Checkpoint
from domainbed_fair.optim.optimization import cycle_rates
from domainbed_fair.records.runs import FORMAT_VERSION, OUT, Record, Run
from domainbed_fair.training import own_metrics
from domainbed_fair.training.jobs import Job
from domainbed_fair.training.rows import JobRows

log = logging.getLogger(__name__)

Batches = Iterator[tuple[Batch, Unlabeled | None]]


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
        self._run: Run | None = None
        self.rule = Rule.of(vars(self.args))
        self.algorithm_class = algorithms.get_algorithm_class(self.args.algorithm)
        self.metrics = own_metrics.load_metrics(self.args.metric)
        metric_versions = {name: version_of(function) for name, function in self.metrics.items()}
        version = algorithms.version_with(self.algorithm_class, job.hparams, version_of)
        if (version, metric_versions) != (job.algorithm_version, job.metric_versions):
            raise UserError("the algorithm or a metric has changed since this job was planned; launch again")
        self._start()

    def _start(self) -> None:
        self.rows = JobRows(self.job, self.device, self.seed)
        self.data, self.train, self.sources = self.rows.data, self.rows.train, self.rows.sources
        random.seed(self.seed)
        np.random.seed(self.seed)
        torch.manual_seed(self.seed)
        self.algorithm = self.data.construct(self.algorithm_class, self.job.hparams)
        self.algorithm.to(self.device)

    def run(self, checkpoint: Checkpoint | None = None) -> Generator[Record]:
        """Yield the record of each checkpoint, going on from the saved state if there is one."""
        with devices.cpu_threads(1 if self.data.is_table else torch.get_num_threads()):
            started = time.perf_counter()
            self._prepare()
            if self.algorithm.ITERATIVE:
                with devices.products_suited_to(self.algorithm.rows_a_step):
                    yield from self._take_steps(checkpoint)
            else:
                step_time = (time.perf_counter() - started) / self.steps
                self.records = [self._record(self.steps - 1, {}, step_time)]
                yield from self.records

    def _prepare(self) -> None:
        with self.data.as_current():
            self.algorithm.prepare(self.train)
            if self.rows.unlabeled:
                self.algorithm.adapt(self.rows.unlabeled)

    def _take_steps(self, checkpoint: Checkpoint | None) -> Iterator[Record]:
        batches, first = self._resume(checkpoint)
        yield from self.records
        self.algorithm.train()
        cycles = self.job.hparams["lr_cycles"]
        terms: dict[str, list[Any]] = collections.defaultdict(list)
        started, previous = time.perf_counter(), first - 1
        for step in progress(range(first, self.steps), self.job.algorithm_name):
            if cycles:
                cycle_rates(self.algorithm, cycles * step / self.steps)
            batch, unlabeled = next(batches)
            for name, value in self._step(batch, unlabeled).items():
                terms[name].append(_to_keep(value))
            if step % (self.args.checkpoint_freq or 1) == 0 or step == self.steps - 1:
                means = _means(terms, step)
                step_time = (time.perf_counter() - started) / (step - previous)
                self.records.append(self._record(step, means, step_time))
                yield self.records[-1]
                if checkpoint and step < self.steps - 1:
                    checkpoint.save_if_due(
                        self.algorithm, step + 1, (self.records, self._sampler_mark(batch))
                    )
                terms.clear()
                started, previous = time.perf_counter(), step

    def _resume(self, checkpoint: Checkpoint | None) -> tuple[Batches, int]:
        """The batches to come, and the next step: 0 unless the job can go on exactly as it would have."""
        batches = self._batches()
        if not (checkpoint and (state := checkpoint.load())):
            return batches, 0
        records, mark = state["progress"]
        for _ in range(state["step"]):  # brings the sampler to where it was
            batch = next(batches)[0]
        if mark == self._sampler_mark(batch) and checkpoint.restore(self.algorithm, state):
            log.info("Resuming at step %d", state["step"])
            self.records = records
            return batches, state["step"]
        log.info("Starting again, since the saved state would not give the same results")
        self._start()
        self._prepare()
        return self._batches(), 0

    def _sampler_mark(self, batch: Batch) -> str:
        """Differs on resuming if the steps had a say in the batches, or drew from the batches' stream."""
        seen = [self.train.generator.get_state()] if self.train.generator else []
        if self.algorithm.batches.__module__ != algorithms.__name__:  # a built-in's draws nothing ahead
            seen.append(Batch.of(batch).x)
        return digest(*(tensor.detach().float().cpu().contiguous().numpy() for tensor in seen))

    def evaluate(self) -> dict[str, Any]:
        """Every metric of every split."""
        splits, probabilities = self.splits, self.probabilities()
        predicted = self.rule.decide(probabilities, splits.weights, splits.sizes)
        found = splits.measure(probabilities, predicted)
        columns = {name: metrics.listed(values) for name, values in found.items()} | self._effective_sizes
        for name, function in self.metrics.items():
            columns[name] = own_metrics.measure(function, splits, probabilities)
        names = (f"env{env}_{part}" for env in range(len(splits.sizes) // 2) for part in ("in", "out"))
        return self._teacher_errors(found["counts"]) | {
            f"{split}_{name}": values[index]
            for index, split in enumerate(names)
            for name, values in columns.items()
        }

    def probabilities(self) -> np.ndarray:
        """Of the measured rows."""
        self.algorithm.eval()
        with self.data.as_current():
            logits = torch.cat(
                [
                    self.algorithm.readable(rows).map(self.algorithm.predict).cpu().double()
                    for rows in self.rows.measured.values()
                    if len(rows)
                ]
            )
        self.algorithm.train()
        if not logits.isfinite().all():
            raise FloatingPointError("the model's predictions are not finite")
        return losses.softmax(logits).numpy()

    def threshold(self) -> float | None:
        """For a row alone. Under a quota, it is the score that fills it on the validation rows."""
        if isinstance(self.algorithm, algorithms.FEDORAPlus):
            return self.algorithm.frontier.at(self.job.hparams["fairness_level"]).threshold
        if not self.rule.top:
            return self.rule.threshold
        validating = np.isin(self.splits.split, [2 * env + OUT for env in self.sources])
        weights = None if self.splits.weights is None else self.splits.weights[validating]
        return threshold_for(self.rule.top, self.probabilities()[validating, 1], weights)

    def as_run(self) -> Run:
        """The records so far. Each is read only once."""
        read = len(self._run.values) if self._run else 0
        if not self._run or read < len(self.records):
            new = Run.from_records(self.records[read:])
            self._run = self._run.followed_by(new) if self._run else new
        return self._run

    @functools.cached_property
    def splits(self) -> metrics.Splits:
        """The measured rows: each domain's `in`, then its `out`."""
        parts = list(self.rows.measured.values())

        def joined(name: str) -> Any:
            values = [getattr(rows, name) for rows in parts]
            return None if values[0] is None else torch.cat(values).cpu().numpy()

        sizes, groups = np.array([len(rows) for rows in parts]), len(self.rows.samples.groups)
        return metrics.Splits(joined("y"), joined("z"), groups, sizes, joined("weight"), joined("unit"))

    @functools.cached_property
    def _effective_sizes(self) -> dict[str, list[Any]]:
        if self.splits.weights is None and self.splits.units is None:
            return {}
        return {"effective": self.splits.effective_sizes().round(1).tolist()}

    def _step(self, batch: Batch, unlabeled: Unlabeled | None) -> Mapping[str, Any]:
        if self.job.hparams.get("data_augmentation") and self.data.photographs:
            batch = batch.with_x(augment.crop_and_flip(batch.x))
        with self.data.as_current():
            return self.algorithm.update(batch, unlabeled)

    def _batches(self) -> Batches:
        batches = self.algorithm.batches(self.train)
        unlabeled = self.rows.unlabeled
        if unlabeled is None:
            return ((batch, None) for batch in batches)
        targets = unlabeled.batches(self.job.hparams["batch_size"], unlabeled.domain)
        return ((batch, Unlabeled(t.x, t.z, len(t))) for batch, t in zip(batches, targets, strict=False))

    def _record(self, step: int, terms: Mapping[str, float], step_time: float) -> Record:
        smallest_source = int(self.data.cell_counts.sum((1, 2)).min())
        progress = {"step": step, "epoch": step * self.job.hparams.get("batch_size", 0) / smallest_source}
        return {
            **terms,
            **self._header,
            **progress,
            "step_time": step_time,
            **self.evaluate(),
            **self._frontier(),
        }

    def _teacher_errors(self, by_split: np.ndarray) -> Record:
        """Of a model that teaches itself, by group and label, on the sources' validation rows."""
        if not isinstance(self.algorithm, algorithms._FixMatch):
            return {}
        counts = by_split[[2 * env + OUT for env in self.sources]].sum(0)
        sizes = counts.sum(2)
        return {
            f"teacher_error_z{z}_y{y}": float(1 - counts[z, y, y] / sizes[z, y])
            for z, y in np.argwhere(sizes >= LEAST_ROWS)
        }

    def _frontier(self) -> Record:
        """What FEDORAPlus expects of a new domain, and how each of its corrections fares on the test rows."""
        if not isinstance(model := self.algorithm, algorithms.FEDORAPlus):
            return {}
        frontier: Record = {"held": [correction.held for correction in model.frontier.corrections]}
        for env in self.args.test_envs:
            if len(rows := self.rows.measured[f"env{env}_in"]):
                people = dataclasses.replace(people_of(rows, self.data), groups=len(self.rows.samples.groups))
                frontier[f"env{env}"] = tested(
                    model.frontier, model.chances(model.readable(rows).map(model.scorer)), people, self.rule
                )
        return {"outlook": model.frontier.outlook(self.job.hparams["fairness_level"]), "frontier": frontier}

    @functools.cached_property
    def _header(self) -> Record:
        job = self.job
        stages = (module for module in self.algorithm.children() if isinstance(module, FirstStage))
        return {
            "format": FORMAT_VERSION,
            "protocol": PROTOCOL,
            "job": job.id,
            "training": job.training_id,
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
            "own_metrics": list(self.metrics),
            "own_metric_versions": job.metric_versions,
            "fairness": self.algorithm.FAIRNESS,
            "first_stage_failed": [check for stage in stages for check in stage.report.get("failed", [])],
            "device": self.device.type,
            "precision": devices.precision_used(self.device, self.data.bfloat16),
            "threads": torch.get_num_threads(),
        }


def _to_keep(term: Any) -> Any:
    """Reading a GPU's term would wait for it. A CPU's, if kept, fragments the heap between batches."""
    if not isinstance(term, torch.Tensor):
        return term
    return term.item() if term.is_cpu and not term.ndim else term.detach()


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
