"""Planning a sweep, and seeing it through a launcher."""

import dataclasses
import itertools
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from domainbed_fair import algorithms, hparams_registry
from domainbed_fair.data.samples import environment_index
from domainbed_fair.lib.devices import parse_device
from domainbed_fair.lib.errors import UserError, plain
from domainbed_fair.lib.job_args import JobArgs, LaunchOptions, SweepShape
from domainbed_fair.records.job_folders import LOG, finished_at
from domainbed_fair.records.sweep_plan import Plan, describe_job, packed_ids
from domainbed_fair.reporting.summaries import data_summary
from domainbed_fair.training.jobs import Job, Launcher, Pairing, name_apart, refuse_unused_hparams

log = logging.getLogger(__name__)

MOST_JOBS = 1_000_000


@dataclass
class PlannedSweep:
    folder: Path
    jobs: list[Job]
    plan: Plan

    def unfinished(self) -> list[Job]:
        packed = packed_ids(self.folder)
        return [job for job in self.jobs if job.id not in packed and not finished_at(job.args.output_dir)]

    def launch(self, launcher: Launcher, options: LaunchOptions) -> list[str]:
        """Run what is unfinished, and return a line for each job that failed."""
        jobs = self.unfinished()
        if plain(options.command_launcher) == "dummy":  # it runs nothing, so it leaves no plan
            launcher(jobs, options)
            return []
        with Plan.editing(self.folder) as plan:
            plan.add(self.plan)
        for job in jobs:
            job.folder.forget_failure()
        reasons = launcher(jobs, options) if jobs else {}
        failures = ((job, reasons.get(job.id) or job.folder.failure) for job in self.unfinished())
        return [
            f"{describe_job(job.description)}: {why}; see {job.folder.path / LOG}"
            for job, why in failures
            if why
        ]


def plan_sweep(args: JobArgs, shape: SweepShape) -> PlannedSweep:
    """`args` holds what all jobs share; its `output_dir` is the sweep's folder."""
    shape.check()
    parse_device(args.device)
    folder = Path(args.output_dir).resolve()
    Plan.check(folder)
    pairings = [
        Pairing(dataclasses.replace(args, dataset=dataset, algorithm=algorithm))
        for dataset in shape.datasets
        for algorithm in shape.algorithms or algorithms.BUILT_IN
    ]
    name_apart(pairings, Plan.read(folder))
    refuse_unused_hparams(args, pairings)
    plan, jobs, summaries = Plan(), {}, {}
    for pairing in pairings:
        pairing.load_data()
        name = pairing.dataset_class.__name__
        summaries[name, pairing.samples.fingerprint] = data_summary(name, pairing.samples)
        plan.versions[pairing.name] = pairing.version
    for summary in summaries.values():
        log.info("%s", summary)

    for pairing in {(p.dataset_class, p.samples.fingerprint): p for p in pairings}.values():
        for env in _targets(pairing, shape):
            pairing.check_data([env])
    held_out = [_held_out_sets(pairing, shape, plan) for pairing in pairings]
    draws, trials = range(shape.n_hparams_from, shape.n_hparams), range(shape.n_trials)
    if (total := sum(map(len, held_out)) * len(draws) * len(trials)) > MOST_JOBS:
        raise UserError(f"that is {total:,} jobs, and the limit is {MOST_JOBS:,}; try --single_test_envs")
    # Neighbours in this order differ in their splits, so workers seldom wait for the same first stage.
    for draw, (pairing, sets), trial in itertools.product(
        draws, zip(pairings, held_out, strict=True), trials
    ):
        is_searched = hparams_registry.draws_differ(
            pairing.algorithm, pairing.dataset_class, pairing.overrides
        )
        for test_envs in sets:
            job = pairing.job(test_envs, draw if is_searched else 0, trial, str(folder))
            jobs[job.id] = job
            plan.jobs[job.args.output_dir.rpartition("/")[2]] = job.description
    if not jobs:
        raise UserError("no algorithm of the sweep can run on this data")
    return PlannedSweep(folder, list(jobs.values()), plan)


def _targets(pairing: Pairing, shape: SweepShape) -> list[int]:
    domains = pairing.samples.domains
    return sorted({environment_index(env, domains) for env in shape.test_envs} or range(len(domains)))


def _held_out_sets(pairing: Pairing, shape: SweepShape, plan: Plan) -> list[tuple[int, ...]]:
    """Each environment, and each pair for leave-one-domain-out. What cannot run is noted in the plan."""
    domains, targets = pairing.samples.domains, _targets(pairing, shape)
    pairs = (
        [] if shape.single_test_envs or len(domains) < 3 else itertools.combinations(range(len(domains)), 2)
    )
    kinds: list[Sequence[tuple[int, ...]]] = [
        [(env,) for env in targets],
        [p for p in pairs if set(p) & set(targets)],
    ]
    kept: list[tuple[int, ...]] = []
    for paired, sets in enumerate(kinds):
        reasons = [pairing.unsupported(test_envs) for test_envs in sets]
        kept += [test_envs for test_envs, reason in zip(sets, reasons, strict=True) if not reason]
        if reason := next(filter(None, reasons), None):
            names = {"dataset": pairing.dataset_class.__name__, "algorithm": pairing.name}
            plan.skipped.append(names | {"paired": bool(paired), "reason": reason})
            where = f"{names['dataset']} with two held out" if paired else names["dataset"]
            log.info("Skipping %s on %s: it %s", names["algorithm"], where, reason)
        if not kept:
            break
    return kept
