"""From a sweep to one model. A sweep keeps no weights, so the selected job is replayed to its chosen step."""

import dataclasses
import logging
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from domainbed_fair.data.samples import environment_index
from domainbed_fair.deploy.models import Model
from domainbed_fair.lib import devices
from domainbed_fair.lib.errors import UserError, pick
from domainbed_fair.lib.files import write_atomically
from domainbed_fair.lib.job_args import Arguments, JobArgs
from domainbed_fair.model_selection import RULES, Criterion, Selected, select
from domainbed_fair.reporting.results import find_row
from domainbed_fair.reporting.summaries import checkpoint_line
from domainbed_fair.training.jobs import Job, plan_job
from domainbed_fair.training.loop import Training

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class ExportArgs(Arguments):
    input_dir: str
    algorithm: str
    output: str
    dataset: str | None = None
    test_env: int | str | None = None
    all_domains: bool = False
    trial_seed: int | None = None  # the first
    selection: str = "training_domain"
    criterion: str = "fair"
    fairness_metric: str | None = None
    data_dir: str | None = None  # these three say where things lie now, if they have moved
    table: str | None = None
    plugin: str | None = None
    device: str | None = None


def export_model(args: ExportArgs) -> None:
    choice = _choose(args)
    run, output = choice.run, Path(args.output)
    log.info(
        "Selected draw %d of trial %d, at step %d",
        run.args["hparams_seed"],
        run.args["trial_seed"],
        choice.step,
    )
    kept = run.folder / f"model_step{choice.step}.safetensors" if run.folder else None
    if kept and kept.exists() and not args.all_domains:
        write_atomically(output, kept.read_bytes())
        return
    training = Training(_job_of(choice, args))
    with devices.cpu_threads(run.header["threads"]):
        records = training.run()
        record = next(record for record in records if record["step"] == choice.step)
        Model.of(training).save(output)
        records.close()
    log.info("%s", checkpoint_line(record))
    if args.all_domains:
        if training.job.algorithm_version != run.header["algorithm_version"]:
            log.warning(
                "Warning: %s's code has changed since the sweep, and today's trained this model.",
                run.algorithm,
            )
    elif record[f"env{choice.env}_in_counts"] != np.asarray(choice.test_counts).tolist():
        log.warning(
            "Warning: the replay's test accuracy is %.4f and the record's %.4f, as the hardware or the code "
            "differs. The file holds the metrics of the model that is in it.",
            record[f"env{choice.env}_in_acc"],
            choice.value("acc"),
        )


def _choose(args: ExportArgs) -> Selected:
    experiment, label = find_row(args.input_dir, args.dataset, args.algorithm)
    runs = experiment.rows[label]
    if runs[0].counts is None:
        raise UserError("these records were written by DomainBed, so their jobs cannot be replayed")
    if "@" in label.partition(" ")[0] and not args.plugin:
        raise UserError(f"{label} is an earlier version of the algorithm; give its code as --plugin")
    trial = min(run.args["trial_seed"] for run in runs) if args.trial_seed is None else args.trial_seed
    runs = [run for run in runs if run.args["trial_seed"] == trial]
    if args.test_env is not None:
        env, rule = (
            environment_index(args.test_env, tuple(experiment.environments)),
            pick("selection", args.selection, RULES),
        )
    elif args.all_domains:
        env, rule = (
            min((run.args["test_envs"] for run in runs), key=lambda envs: (len(envs), envs), default=[0])[0],
            "all_sources",
        )
    else:
        raise UserError(
            f"give --test_env ({', '.join(experiment.environments)}), or --all_domains for deployment"
        )
    if choice := select(runs, env, rule, Criterion(args.criterion, args.fairness_metric)):
        return choice
    raise UserError(
        f"no finished job of {label} in trial {trial} serves {rule} on {experiment.environments[env]}"
    )


def _job_of(choice: Selected, args: ExportArgs) -> Job:
    """With the recorded hyperparameters, whatever the defaults are today."""
    run = choice.run
    moved = {"data_dir": args.data_dir, "dataset": args.table, "algorithm": args.plugin}
    changes = {name: value for name, value in moved.items() if value}
    changes["device"] = args.device or ("cpu" if run.header["device"] == "cpu" else "auto")
    job = plan_job(JobArgs.of(run.args | changes))
    if job.fingerprint != run.header["fingerprint"]:
        raise UserError(f"the data of {run.dataset} has changed since the sweep; restore it, or launch again")
    job = dataclasses.replace(job, hparams=job.hparams | run.header["hparams"])
    if args.all_domains:
        return dataclasses.replace(job, args=dataclasses.replace(job.args, test_envs=()), held_out=())
    return job
