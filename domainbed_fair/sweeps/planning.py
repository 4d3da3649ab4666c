"""Planning a sweep, and seeing it through a launcher."""

import dataclasses
import itertools
import logging
from dataclasses import dataclass
from pathlib import Path

from domainbed_fair import algorithms, hparams_registry
from domainbed_fair.lib.devices import parse_device
from domainbed_fair.lib.errors import UserError, plain
from domainbed_fair.lib.job_args import FEW_DOMAINS, JobArgs, LaunchOptions, SweepShape
from domainbed_fair.records.job_folders import LOG, finished_at
from domainbed_fair.records.sweep_plan import Plan, describe_job, packed_ids, shortened
from domainbed_fair.reporting.summaries import data_summary
from domainbed_fair.sweeps.folds import Fold, Layout, layout_of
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
        Pairing(dataclasses.replace(args, dataset=dataset, algorithm=algorithm, paired=False))
        for dataset in shape.datasets
        for algorithm in shape.algorithms or algorithms.BUILT_IN
    ]
    name_apart(pairings, Plan.read(folder))
    refuse_unused_hparams(args, pairings)
    plan, jobs = Plan(), {}
    layouts: dict[str, Layout] = {}
    for pairing in pairings:
        pairing.load_data()
        plan.versions[pairing.name] = pairing.version
        if pairing.data_key not in layouts:
            log.info("%s", data_summary(pairing.dataset_class.__name__, pairing.samples))
            layouts[pairing.data_key] = layout_of(pairing.samples.domains, args, shape)
            _check_data(pairing, layouts[pairing.data_key].tested)
            if pairing.samples.in_order and not (args.forward or shape.source_envs):
                log.info("If these domains are times, --forward tests each on a model of the earlier ones.")
        pairing.args = dataclasses.replace(pairing.args, folds=layouts[pairing.data_key].folds)

    trials = range(shape.n_trials)
    draws = [_draws(pairing, shape) for pairing in pairings]
    sizes = (len(layouts[p.data_key].tested) + layouts[p.data_key].pair_count for p in pairings)
    total = len(trials) * sum(size * len(own) for size, own in zip(sizes, draws, strict=True))
    if total > MOST_JOBS:
        remedy = "--folds 5, --single_test_envs or fewer --n_hparams"
        raise UserError(f"that is {total:,} jobs, and the limit is {MOST_JOBS:,}; try {remedy}")
    held_out = [_held_out_sets(pairing, layouts[pairing.data_key], plan) for pairing in pairings]
    # Neighbours in this order differ in their splits, so workers seldom wait for the same first stage.
    for turn, (pairing, own, sets), trial in itertools.product(
        range(max(map(len, draws))), zip(pairings, draws, held_out, strict=True), trials
    ):
        for test_envs, paired in sets.items() if turn < len(own) else ():
            job = pairing.job(test_envs, own[turn], trial, str(folder), paired)
            jobs[job.id] = job
            name = job.args.output_dir.rpartition("/")[2]
            plan.jobs[name] = job.description | {"held_out": shortened(job.held_out)}
    if not jobs:
        raise UserError("no algorithm of the sweep can run on this data")
    return PlannedSweep(folder, list(jobs.values()), plan)


def _draws(pairing: Pairing, shape: SweepShape) -> range:
    if hparams_registry.draws_differ(pairing.algorithm, pairing.dataset_class, pairing.overrides):
        return range(shape.n_hparams_from, shape.n_hparams)
    return range(1)


def _check_data(pairing: Pairing, folds: list[Fold]) -> None:
    """Each check reads the table. Of many folds a few are checked here, and the others by their own jobs."""
    spread = {turn * (len(folds) - 1) // (FEW_DOMAINS - 1) for turn in range(FEW_DOMAINS)}
    for index in sorted(spread):
        pairing.check_data(folds[index])


def _held_out_sets(pairing: Pairing, layout: Layout, plan: Plan) -> dict[Fold, bool]:
    """Those that the algorithm can run with, each with its job's `paired`."""
    tested = _supported(pairing, layout.tested, plan, paired=False)
    pairs = _supported(pairing, sorted(layout.pairs()), plan, paired=True) if tested else []
    # Two domains that are held out one at a time are a pair without the mark, as in DomainBed.
    return dict.fromkeys(tested, False) | {pair: bool(layout.folds) or len(pair) > 2 for pair in pairs}


def _supported(pairing: Pairing, sets: list[Fold], plan: Plan, paired: bool) -> list[Fold]:
    """What cannot run is noted in the plan."""
    reasons = {test_envs: pairing.unsupported(test_envs) for test_envs in sets}
    kept = [test_envs for test_envs in sets if not reasons[test_envs]]
    dataset = pairing.dataset_class.__name__
    for reason in dict.fromkeys(filter(None, reasons.values())):
        plan.skipped.append(
            {"dataset": dataset, "algorithm": pairing.name, "paired": paired, "reason": reason}
        )
        where = dataset
        if paired:
            where += " with two held out"
        elif kept:
            names = [pairing.samples.domains[env] for envs in sets if reasons[envs] == reason for env in envs]
            where += f" for {', '.join(shortened(names))}"
        log.info("Skipping %s on %s: it %s", pairing.name, where, reason)
    return kept
