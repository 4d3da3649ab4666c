"""What a sweep will roughly cost, from its jobs alone. The rates are those of one core of a server CPU."""

import math
from collections.abc import Sequence

from domainbed_fair import networks
from domainbed_fair.lib.job_args import FEW_DOMAINS, SweepShape, tested_envs
from domainbed_fair.sweeps.folds import DEFAULT_FOLDS
from domainbed_fair.training.jobs import Job

START_SECONDS = 0.1
STEP_SECONDS = 1e-3  # before any row
TRAINING_SECONDS = {"table": 1.2e-6, "small_image": 4e-4, "image": 0.25}  # for each row of a step
FULL_SIZE, RESNET18_SHARE = 224, 0.3  # the rate for images is ResNet-50's at this size
SCORING_SHARE = 0.4  # of the time that it takes to train on a row
TREE_SECONDS = 2e-5  # for each training row
MANY_FITS = 5  # of a fair tree method, against plain boosting
FIRST_STAGE_FACTOR = 3  # a step with a generator, or of one, against a plain step
RECORD_BYTES = 1200  # for each domain and checkpoint
KEPT_BYTES = {"table": 2e5, "small_image": 3e6, "image": 2e8}
WORTH_SHRINKING = 600  # seconds


def cost_of(jobs: Sequence[Job], shape: SweepShape, cores: int) -> str:
    """A sentence on the time and the disk and, for a long sweep, one on the flags that shrink it."""
    seconds = math.fsum(map(_seconds, jobs)) / min(cores, len(jobs))
    megabytes = math.fsum(map(_bytes, jobs)) / 1e6
    disk = f"{megabytes / 1000:,.0f} GB" if megabytes > 2000 else f"{math.ceil(megabytes):,} MB"
    machine = f"{cores} CPU cores" if cores > 1 else "1 CPU core"
    text = f"Very roughly {_duration(seconds)} on {machine}, and {disk} of disk."
    if seconds > WORTH_SHRINKING and (flags := _shrinking_flags(jobs, shape)):
        text += f" To shrink it: {', '.join(flags)}."
    return text


def _seconds(job: Job) -> float:
    if "batch_size" not in job.hparams and job.kind == "table":
        fits = MANY_FITS if "fair_notion" in job.hparams else 1
        return START_SECONDS + fits * TREE_SECONDS * job.rows
    a_row, sources = TRAINING_SECONDS[job.kind], job.domains - len(job.held_out)
    if job.kind == "image":
        a_row *= (job.hparams["image_size"] / FULL_SIZE) ** 2
        a_row *= RESNET18_SHARE if networks.backbone_name(job.hparams) == "resnet18" else 1
    rows = (
        job.hparams["batch_size"] * sources
        if "batch_size" in job.hparams
        else job.hparams.get("pretrain_batch_size", 0)
    )
    step = STEP_SECONDS + a_row * rows
    steps = job.args.steps or 0
    if stage_steps := job.hparams.get("pretrain_steps"):
        step *= FIRST_STAGE_FACTOR
        steps += 0 if job.args.hparams_seed else stage_steps  # the other draws share it
    return START_SECONDS + steps * step + _checkpoints(job) * SCORING_SHARE * a_row * job.rows


def _bytes(job: Job) -> float:
    keeps_weights = not job.args.skip_model_save and tested_envs(vars(job.args))
    return _checkpoints(job) * job.domains * RECORD_BYTES + (KEPT_BYTES[job.kind] if keeps_weights else 0)


def _checkpoints(job: Job) -> int:
    return 1 + (job.args.steps or 0) // (job.args.checkpoint_freq or 1) if "batch_size" in job.hparams else 1


def _shrinking_flags(jobs: Sequence[Job], shape: SweepShape) -> list[str]:
    tested = {job.held_out for job in jobs if tested_envs(vars(job.args))}
    helps = {
        "--single_test_envs": any(job.held_out not in tested for job in jobs),
        f"--folds {DEFAULT_FOLDS}": len(tested) > FEW_DOMAINS and not jobs[0].args.forward,
        "fewer --n_hparams": shape.n_hparams - shape.n_hparams_from > 1,
        "fewer --n_trials": shape.n_trials > 1,
        "fewer --algorithms": len({job.algorithm_name for job in jobs}) > 1,
    }
    return [flag for flag, applies in helps.items() if applies]


def _duration(seconds: float) -> str:
    for unit, length in ("days", 86_400), ("hours", 3600), ("minutes", 60):
        if seconds >= 2 * length:
            return f"{seconds / length:,.0f} {unit}"
    return f"{max(round(seconds, -1), 10):.0f} seconds"
