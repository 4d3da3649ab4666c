"""From arguments to jobs. Every mistake in them is found here, before anything runs."""

import dataclasses
import itertools
import json
import math
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from domainbed_fair import algorithms, datasets, hparams_registry
from domainbed_fair.adapters import scorers
from domainbed_fair.data.data_info import DataInfo
from domainbed_fair.data.samples import environment_index
from domainbed_fair.data.splits import check_splits, source_counts
from domainbed_fair.decisions import Rule
from domainbed_fair.lib import plugins, shell
from domainbed_fair.lib.distributions import Kind
from domainbed_fair.lib.errors import UserError, plain, unknown
from domainbed_fair.lib.hashing import digest, seed_from, without_paths
from domainbed_fair.lib.job_args import UNLABELED_FRACTION, JobArgs, LaunchOptions
from domainbed_fair.lib.versions import PROTOCOL, current_version_of, is_built_in
from domainbed_fair.metrics import FAIRNESS_METRICS
from domainbed_fair.records.job_folders import JobFolder
from domainbed_fair.records.sweep_plan import Plan
from domainbed_fair.training import own_metrics

FROZEN_FEATURE_BYTES = 4 * 2048  # of one image, under a ResNet-50
ACTIVATION_BYTES = 600  # that a ResNet-50 keeps for each value of its batch
TABLE_JOB_BYTES, IMAGE_JOB_BYTES = 1 << 28, 1 << 29  # before any data
COPIES = 4  # of a table, while it is encoded
IDENTIFYING_IF_SET = "folds", "paired", "forward", "threshold", "top"


@dataclass(frozen=True)
class Job:
    """Plain data, so that it can go to any process. `id` covers what decides the result, and no path."""

    args: JobArgs
    hparams: dict[str, Any]
    id: str
    training_id: str  # the id that it would have without the user's metrics
    dataset_name: str
    algorithm_name: str
    algorithm_version: str
    metric_versions: dict[str, str]  # of the user's metrics, by name
    fingerprint: str
    held_out: tuple[str, ...]
    kind: Kind
    rows: int  # of the whole dataset
    domains: int
    memory_needed: int  # bytes, roughly

    @property
    def folder(self) -> JobFolder:
        return JobFolder(Path(self.args.output_dir))

    @property
    def description(self) -> dict[str, Any]:
        return {
            "id": self.id,
            "training": self.training_id,
            "protocol": PROTOCOL,
            "dataset": self.dataset_name,
            "algorithm": self.algorithm_name,
            "source": _source(self.args.algorithm)[-1] if ":" in self.args.algorithm else None,
            "held_out": self.held_out,
            "hparams_seed": self.args.hparams_seed,
            "trial_seed": self.args.trial_seed,
        }

    @property
    def command(self) -> str:
        flags = dataclasses.replace(self.args, test_envs=self.held_out).as_flags()
        return shell.command_line(sys.executable, "-m", "domainbed_fair.scripts.train", *flags)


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
        if "scorer" in self.overrides and issubclass(self.algorithm, algorithms.FEDORAPlus):
            self.overrides["scorer"] = scorers.checked(self.overrides["scorer"], self.kind == "table")
        if self.kind == "table" and self.overrides.get("views") == "zoom":
            raise UserError("the views zoom need images")
        self.version = algorithms.version_with(self.algorithm, self.overrides, current_version_of)
        metric_specs = tuple(dict.fromkeys(map(plugins.absolute, args.metric)))
        self.metrics = own_metrics.load_metrics(metric_specs)
        self.metric_versions = {name: current_version_of(function) for name, function in self.metrics.items()}
        is_plugin = ":" in args.algorithm and not is_built_in(self.algorithm)
        lengths = (
            self.dataset_class if self.kind == self.dataset_class.KIND else datasets.lengths_for(self.kind)
        )
        unlabeled = args.uda_holdout_fraction
        if unlabeled is None:
            unlabeled = UNLABELED_FRACTION if args.adapting else 0
        self.args = dataclasses.replace(
            args,
            dataset=datasets.spec_for(args),
            data_dir=str(Path(args.data_dir).resolve()),
            algorithm=plugins.absolute(args.algorithm) if is_plugin else self.algorithm.__name__,
            metric=metric_specs,
            hparams=json.dumps(self.overrides, sort_keys=True) if self.overrides else None,
            steps=args.steps or lengths.N_STEPS,
            checkpoint_freq=args.checkpoint_freq or lengths.CHECKPOINT_FREQ,
            uda_holdout_fraction=float(unlabeled),
        )
        self._draws: dict[tuple[int, int, int], tuple[dict[str, Any], str]] = {}

    @property
    def name(self) -> str:
        """Of its row in the tables, and of its jobs' folders."""
        return self.args.algorithm_name or next(self.possible_names())

    def possible_names(self) -> Iterator[str]:
        """`Name`, `file.Name`, `folder.file.Name` and so on. No plug-in has a built-in's name."""
        name = self.algorithm.__name__
        if is_built_in(self.algorithm) or plain(name) not in map(plain, [*algorithms.BUILT_IN, "gdro"]):
            yield name
        for part in reversed(_source(self.args.algorithm)):
            name = re.sub(r"[^\w.-]", "_", f"{part}.{name}")
            yield name
        yield from (f"{name}.{number}" for number in itertools.count(2))

    def load_data(self) -> None:
        self.samples = self.dataset_class(self.args.data_dir, [], self.overrides).samples
        self.counts = self.samples.cell_counts()
        _, classes, groups = self.counts.shape
        Rule.checked(self.args.threshold, self.args.top, classes)
        for spec, (name, function) in zip(self.args.metric, self.metrics.items(), strict=True):
            if fault := own_metrics.fault_of(
                name, function, classes, groups, self.samples.weight is not None
            ):
                raise plugins.refusal("metric", spec, fault)

    @property
    def data_key(self) -> str:
        return f"{self.dataset_class.__name__} {self.samples.fingerprint}"

    def check_data(self, test_envs: Sequence[int]) -> None:
        """Raise now what a job that holds these domains out would raise about its rows."""
        check_splits(self.samples, self._holding_out(test_envs))

    def _holding_out(self, test_envs: Sequence[int]) -> JobArgs:
        if len(test_envs) == len(self.counts):
            raise UserError("every environment is held out, so none is left to train on")
        if self.args.forward and (0 in test_envs or len(test_envs) > 1):
            raise UserError(
                f"under --forward a job tests one domain, and {self.samples.domains[0]!r} is the first, with "
                "nothing earlier to train on; give a later one as --test_envs"
            )
        return dataclasses.replace(self.args, test_envs=tuple(test_envs))

    def unsupported(self, test_envs: Sequence[int]) -> str | None:
        counts = source_counts(self.counts, self._holding_out(test_envs))
        weighted, rule = self.samples.weight is not None, Rule.of(vars(self.args))
        return self.algorithm.unsupported(
            DataInfo((), self.kind, counts, adapting=self.args.adapting, weighted=weighted, rule=rule)
        )

    def job(
        self,
        test_envs: tuple[int, ...],
        hparams_seed: int,
        trial_seed: int,
        sweep_dir: str | None,
        paired: bool = False,
    ) -> Job:
        """In a sweep, the job's folder is named by its id."""
        values: dict[str, Any] = vars(self.args) | {"test_envs": test_envs, "paired": paired}
        sources = self._usual_sources(test_envs)
        hparams, settings_digest = self._draw(hparams_seed, trial_seed, sources)
        options = [[name, values[name]] for name in IDENTIFYING_IF_SET if values[name]]
        job_id = training_id = digest(settings_digest, test_envs, *options)[:16]
        if self.metric_versions:
            job_id = digest(training_id, self.metric_versions)[:16]
        output_dir = f"{sweep_dir}/{self.name}-{job_id}" if sweep_dir else self.args.output_dir
        values |= {"hparams_seed": hparams_seed, "trial_seed": trial_seed, "output_dir": output_dir}
        return Job(
            JobArgs(**values),
            hparams,
            job_id,
            training_id,
            self.dataset_class.__name__,
            self.name,
            self.version,
            self.metric_versions,
            self.samples.fingerprint,
            tuple(self.samples.domains[env] for env in test_envs),
            self.kind,
            len(self.samples.y),
            len(self.counts),
            self._memory_needed(hparams, sources),
        )

    def _usual_sources(self, test_envs: tuple[int, ...]) -> int:
        """What the batch size follows. A fold and its pairs share one, and later domains have no say."""
        domains = len(self.counts)
        if self.args.forward and test_envs:
            return min(test_envs)
        return domains - (domains // self.args.folds if self.args.folds else 1)

    def _memory_needed(self, hparams: dict[str, Any], sources: int) -> int:
        if self.samples.is_table:
            return TABLE_JOB_BYTES + COPIES * self.samples.x.nbytes
        if self.kind == "table":
            return IMAGE_JOB_BYTES + COPIES * FROZEN_FEATURE_BYTES * len(self.samples.y)
        batch_values = hparams.get("batch_size", 1) * (sources + 1) * math.prod(self.samples.x.shape[1:])
        return IMAGE_JOB_BYTES + ACTIVATION_BYTES * batch_values

    def _draw(self, hparams_seed: int, trial_seed: int, sources: int) -> tuple[dict[str, Any], str]:
        if (key := (hparams_seed, trial_seed, sources)) not in self._draws:
            seed = seed_from(hparams_seed, trial_seed) if hparams_seed else None
            hparams = hparams_registry.draw(self.algorithm, self.dataset_class, seed, self.overrides, sources)
            args = self.args
            identity = digest(
                without_paths(hparams),
                sorted(self.overrides),
                [PROTOCOL, self.name, self.version, self.samples.fingerprint],
                [args.task, args.steps, args.checkpoint_freq],
                [args.holdout_fraction, args.uda_holdout_fraction],
                [args.seed, hparams_seed, trial_seed],
            )
            self._draws[key] = hparams, identity
        return self._draws[key]


def name_apart(pairings: Sequence[Pairing], earlier: Plan) -> None:
    """Give each plug-in the shortest name that no other has, in this launch or in the folder's earlier ones.

    A file that was edited, moved or renamed keeps its row.
    """
    sources = {job["algorithm"]: job.get("source") for job in earlier.jobs.values()}
    holders: dict[str, str] = {}  # the spec that has each name

    def is_free(name: str, pairing: Pairing) -> bool:
        spec = pairing.args.algorithm
        if plain(name) in holders:
            return holders[plain(name)] == spec
        return sources.get(name) in (None, _source(spec)[-1]) or had(name, pairing)

    def had(name: str, pairing: Pairing) -> bool:
        return earlier.versions.get(name) == pairing.version

    def candidates(pairing: Pairing) -> Iterator[str]:
        return (name for name in pairing.possible_names() if is_free(name, pairing))

    # Those that come back unchanged choose first, so that the order of the arguments reruns nothing.
    for pairing in sorted(pairings, key=lambda pairing: pairing.version not in earlier.versions.values()):
        if ":" in pairing.args.algorithm:
            near = list(itertools.islice(candidates(pairing), len(pairings) + len(sources)))
            name = next((name for name in near if had(name, pairing)), near[0])
            holders[plain(name)] = pairing.args.algorithm
            if name != pairing.name:
                pairing.args = dataclasses.replace(pairing.args, algorithm_name=name)


def _source(spec: str) -> list[str]:
    """The folders and the stem of a plug-in's file, or the package that holds it."""
    place = spec.rpartition(":")[0]
    if place.endswith(".py"):
        return list(Path(place).with_suffix("").parts[1:])
    return [place.partition(".")[0] or "my"]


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
        raise UserError(f"{pairing.name} {reason}")
    pairing.check_data(test_envs)
    return pairing.job(test_envs, args.hparams_seed, args.trial_seed, None, args.paired)
