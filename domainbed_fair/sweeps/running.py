"""Running a job in its folder: the claim, the log, the records, and how it ended."""

import contextlib
import logging
import os
import traceback
from collections.abc import Iterator
from pathlib import Path

import orjson

from domainbed_fair.correction import frontier
from domainbed_fair.deploy import exporting, models
from domainbed_fair.generators import pictures
from domainbed_fair.lib.errors import UserError
from domainbed_fair.lib.job_args import tested_envs
from domainbed_fair.model_selection import worth_keeping
from domainbed_fair.optim.checkpoints import Checkpoint
from domainbed_fair.records import job_folders
from domainbed_fair.records.finding import named_files
from domainbed_fair.records.sweep_plan import shortened
from domainbed_fair.reporting.summaries import checkpoint_line, data_summary
from domainbed_fair.training.jobs import Job
from domainbed_fair.training.loop import Training

log = logging.getLogger(__name__)


def run_job(job: Job, wait: bool = False, quiet: bool = False) -> None:
    """Finish the job, wherever it stood. With `quiet`, all that it prints goes to its log.

    Raises `Busy` if another process has it, unless told to `wait`.
    """
    folder, inputs = job.folder, named_files(vars(job.args), job.hparams)
    folder.check(not job.args.skip_model_save or job.args.save_model_every_checkpoint, inputs)
    with folder.claim(wait):
        folder.begin(job.description, inputs)
        try:
            if folder.is_done:
                log.info("This job has finished already; its records are in %s", folder.path)
                if _keeps_last_step(job) and not (folder.path / job_folders.LAST_MODEL).exists():
                    log.warning("It kept no model. `domainbed-fair export` makes one from the records.")
                return
            with _logging_to(folder.path / job_folders.LOG, quiet):
                _train(job, inputs)
            folder.finish()
        except Exception as error:
            folder.fail(reason_of(error))
            raise


def reason_of(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"[:500]


def _train(job: Job, inputs: list[Path]) -> None:
    training, folder = Training(job), job.folder.path
    log.info("%s", data_summary(job.dataset_name, training.rows.samples))
    held_out = ", ".join(shortened(job.held_out))
    log.info("%s, holding out %s. Hyperparameters: %s", job.algorithm_name, held_out, job.hparams)
    checkpoint = Checkpoint(folder, training.device)
    with (folder / job_folders.RESULTS).open("wb") as results:
        for record in training.run(checkpoint):
            results.write(orjson.dumps(record, option=orjson.OPT_APPEND_NEWLINE))
            results.flush()
            log.info("%s", checkpoint_line(record))
            for sentence in frontier.sentences(record["outlook"]) if "outlook" in record else []:
                log.info("%s", sentence)
            if record is training.records[-1]:  # the others are from before an interruption
                _keep_weights(training)
        os.fsync(results.fileno())
    if _keeps_last_step(job):
        _save_model(training, folder / job_folders.LAST_MODEL)
    if job.args.hparams_seed == job.args.trial_seed == 0 and tested_envs(vars(job.args)):
        _save_samples(training, inputs)
    checkpoint.remove()


def _keeps_last_step(job: Job) -> bool:
    """A sweep's job does not. It is known by its folder, since a launcher may run it through `train`."""
    return not job.args.skip_model_save and not job.folder.path.name.endswith(f"-{job.id}")


def _keep_weights(training: Training) -> None:
    """Save this step's if selection may choose them, and drop those that it no longer can."""
    job, step = training.job, training.records[-1]["step"]
    if job.args.save_model_every_checkpoint:
        _save_model(training, job.folder.model_at(step))
    elif not job.args.skip_model_save and tested_envs(vars(job.args)):
        steps = worth_keeping(training.as_run())
        if step in steps:
            _save_model(training, job.folder.model_at(step), backbone=False)
        job.folder.keep_only(steps)


def _save_model(training: Training, path: Path, backbone: bool = True) -> None:
    try:
        model = models.Model.of(training, backbone=backbone)
    except models.NotStorable as error:
        log.warning("No model is kept: %s", error)
    else:
        model.info |= exporting.origin(training.job)
        model.save(path)


def _save_samples(training: Training, inputs: list[Path]) -> None:
    folder = training.job.folder.path
    if pictures.transformation_of(training.algorithm):
        try:
            pictures.check_samples(folder, training.data.is_table, inputs)
        except UserError as refusal:
            log.info("No samples were saved: %s", refusal)
        else:
            pictures.save_samples(training.algorithm, training.train, training.rows.group_names, folder)


@contextlib.contextmanager
def _logging_to(path: Path, quiet: bool) -> Iterator[None]:
    logger = logging.getLogger("domainbed_fair")
    before = logger.level, logger.handlers, logger.propagate
    with path.open("a", buffering=1, encoding="utf-8") as file, contextlib.ExitStack() as stack:
        if quiet:
            stack.enter_context(contextlib.redirect_stdout(file))
            stack.enter_context(contextlib.redirect_stderr(file))
        logger.setLevel(logging.INFO)
        logger.handlers = [logging.StreamHandler(file), *([] if quiet else logger.handlers)]
        logger.propagate = False
        try:
            yield
        except Exception:
            traceback.print_exc(file=file)
            raise
        finally:
            logger.setLevel(before[0])
            logger.handlers, logger.propagate = before[1:]
