"""From arguments to jobs. Every mistake in them is found here, before anything runs."""

import dataclasses
import json
import math
import shlex
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from domainbed_fair import algorithms, datasets, hparams_registry
from domainbed_fair.data.data_info import DataInfo
from domainbed_fair.data.samples import environment_index
from domainbed_fair.data.splits import check_splits, source_counts
from domainbed_fair.lib import plugins
from domainbed_fair.lib.distributions import Kind
from domainbed_fair.lib.errors import UserError, unknown
from domainbed_fair.lib.hashing import digest, seed_from, without_paths
from domainbed_fair.lib.job_args import UNLABELED_FRACTION, JobArgs, LaunchOptions
from domainbed_fair.lib.source import source_version
from domainbed_fair.metrics import FAIRNESS_METRICS
from domainbed_fair.records.job_folders import JobFolder

FROZEN_FEATURE_BYTES = 4 * 2048  # of one image, under a ResNet-50


@dataclass(frozen=True)
class Job:
    """Plain data, so that it can go to any process. `id` covers what decides the result, and no path."""

    args: JobArgs
    hparams: dict[str, Any]
    id: str
    dataset_name: str
    algorithm_name: str
    algorithm_version: str
    fingerprint: str
    held_out: tuple[str, ...]
    kind: Kind
    memory_needed: int  # bytes, roughly

    @property
    def folder(self) -> JobFolder:
        return JobFolder(Path(self.args.output_dir))

    @property
    def description(self) -> dict[str, Any]:
        return {
            "id": self.id,
            "dataset": self.dataset_name,
            "algorithm": self.algorithm_name,
            "held_out": self.held_out,
            "hparams_seed": self.args.hparams_seed,
            "trial_seed": self.args.trial_seed,
        }

    @property
    def command(self) -> str:
        flags = dataclasses.replace(self.args, test_envs=self.held_out).as_flags()
        return shlex.join([sys.executable, "-m", "domainbed_fair.scripts.train", *flags])


# Runs the jobs, and gives the failures that it saw, by job id.
Launcher = Callable[[Sequence[Job], LaunchOptions], dict[str, str]]


class Pairing:
    """One algorithm on one dataset: what all their jobs share."""

    def __init__(self, args: JobArgs) -> None:
        args.check()
        self.algorithm = algorithms.get_algorithm_class(args.algorithm)
        if self.algorithm.FAIRNESS not in (None, *FAIRNESS_METRICS):
            raise unknown("FAIRNESS metric", str(self.algorithm.FAIRNESS), FAIRNESS_METRICS)
        self.dataset_class = datasets.dataset_class_for(args)
        self.overrides = hparams_registry.applicable(self.algorithm, self.dataset_class, args.overrides)
        self.kind = self.dataset_class.kind(self.overrides)
        self.version = source_version(self.algorithm)
        lengths = (
            self.dataset_class if self.kind == self.dataset_class.KIND else datasets.lengths_for(self.kind)
        )
        unlabeled = args.uda_holdout_fraction
        self.args = dataclasses.replace(
            args,
            dataset=str(Path(args.dataset).resolve())
            if self.dataset_class.IS_FILE
            else self.dataset_class.__name__,
            data_dir=str(Path(args.data_dir).resolve()),
            algorithm=plugins.absolute(args.algorithm) if ":" in args.algorithm else self.algorithm.__name__,
            hparams=json.dumps(self.overrides, sort_keys=True) if self.overrides else None,
            steps=args.steps or lengths.N_STEPS,
            checkpoint_freq=args.checkpoint_freq or lengths.CHECKPOINT_FREQ,
            uda_holdout_fraction=float(
                UNLABELED_FRACTION * args.adapting if unlabeled is None else unlabeled
            ),
        )
        self._draws: dict[tuple[int, int], tuple[dict[str, Any], str]] = {}

    def load_data(self) -> None:
        self.samples = self.dataset_class(self.args.data_dir, [], self.overrides).samples
        self.counts = self.samples.cell_counts()

    def check_data(self, test_envs: Sequence[int]) -> None:
        """Raise now what a job that holds these domains out would raise about its rows."""
        check_splits(self.samples, self.args, test_envs)

    def unsupported(self, test_envs: Sequence[int]) -> str | None:
        if len(test_envs) == len(self.counts):
            raise UserError("every environment is held out, so none is left to train on")
        return self.algorithm.unsupported(
            DataInfo((), self.kind, source_counts(self.counts, test_envs), adapting=self.args.adapting)
        )

    def job(
        self, test_envs: tuple[int, ...], hparams_seed: int, trial_seed: int, sweep_dir: str | None
    ) -> Job:
        """In a sweep, the job's folder is named by its id."""
        hparams, settings_digest = self._draw(hparams_seed, trial_seed)
        job_id = digest(settings_digest, test_envs)[:16]
        output_dir = f"{sweep_dir}/{self.algorithm.__name__}-{job_id}" if sweep_dir else self.args.output_dir
        own: dict[str, Any] = {
            "test_envs": test_envs,
            "hparams_seed": hparams_seed,
            "trial_seed": trial_seed,
            "output_dir": output_dir,
        }
        return Job(
            JobArgs(**vars(self.args) | own),
            hparams,
            job_id,
            self.dataset_class.__name__,
            self.algorithm.__name__,
            self.version,
            self.samples.fingerprint,
            tuple(self.samples.domains[env] for env in test_envs),
            self.kind,
            self._memory_needed(hparams),
        )

    def _memory_needed(self, hparams: dict[str, Any]) -> int:
        """A table is copied as it is encoded. A ResNet-50 keeps some 600 bytes a value of its batch."""
        if self.samples.is_table:
            return (1 << 28) + 4 * self.samples.x.nbytes
        if self.kind == "table":
            return (1 << 29) + 4 * FROZEN_FEATURE_BYTES * len(self.samples.y)
        return (1 << 29) + 600 * hparams["batch_size"] * len(self.counts) * math.prod(
            self.samples.x.shape[1:]
        )

    def _draw(self, hparams_seed: int, trial_seed: int) -> tuple[dict[str, Any], str]:
        if (hparams_seed, trial_seed) not in self._draws:
            seed = seed_from(hparams_seed, trial_seed) if hparams_seed else None
            hparams, args = (
                hparams_registry.draw(self.algorithm, self.dataset_class, seed, self.overrides),
                self.args,
            )
            identity = digest(
                without_paths(hparams),
                sorted(self.overrides),
                [self.algorithm.__name__, self.version, self.samples.fingerprint],
                [
                    args.task,
                    args.steps,
                    args.checkpoint_freq,
                    args.holdout_fraction,
                    args.uda_holdout_fraction,
                ],
                [args.seed, hparams_seed, trial_seed],
            )
            self._draws[hparams_seed, trial_seed] = hparams, identity
        return self._draws[hparams_seed, trial_seed]


def refuse_unused_hparams(args: JobArgs, pairings: Sequence[Pairing]) -> None:
    for name in args.overrides:
        if not any(name in pairing.overrides for pairing in pairings):
            spaces = (
                hparams_registry.search_space(p.algorithm, p.dataset_class, p.overrides) for p in pairings
            )
            raise unknown("hyperparameter", name, {known for space in spaces for known in space})


def plan_job(args: JobArgs) -> Job:
    pairing = Pairing(args)
    refuse_unused_hparams(args, [pairing])
    pairing.load_data()
    test_envs = tuple(sorted({environment_index(env, pairing.samples.domains) for env in args.test_envs}))
    if reason := pairing.unsupported(test_envs):
        raise UserError(f"{pairing.algorithm.__name__} {reason}")
    pairing.check_data(test_envs)
    return pairing.job(test_envs, args.hparams_seed, args.trial_seed, None)
