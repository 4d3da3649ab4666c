"""Running jobs as one Slurm job array, through submitit."""

import math
import re
import shutil
import subprocess
import time
from collections.abc import Sequence

import submitit

from domainbed_fair.lib import outputs
from domainbed_fair.lib.errors import UserError
from domainbed_fair.lib.job_args import LaunchOptions
from domainbed_fair.lib.progress import progress
from domainbed_fair.training.jobs import Job, Launcher

BUNDLE_SIZES = {"table": 100, "small_image": 4, "image": 1}


class Bundle(submitit.helpers.Checkpointable):
    """Being checkpointable gets it requeued when it is pre-empted or times out. Its jobs then resume."""

    def __init__(self, run: Launcher, options: LaunchOptions) -> None:
        self.run, self.options = run, options

    def __call__(self, jobs: Sequence[Job]) -> None:
        self.run(jobs, self.options)


def bundles(jobs: Sequence[Job], size: int | None, array_limit: int) -> list[Sequence[Job]]:
    """Dealt out in turn, so that slow algorithms are spread over all bundles."""
    size = size or min(BUNDLE_SIZES[job.kind] for job in jobs)
    count = min(math.ceil(len(jobs) / size), array_limit)
    return [jobs[start::count] for start in range(count)]


def run_on_slurm(jobs: Sequence[Job], options: LaunchOptions, run: Launcher) -> dict[str, str]:
    """Submit, and wait. Ctrl-C cancels the array; a launch that dies otherwise leaves it running."""
    if not shutil.which("sbatch"):
        raise UserError("sbatch is not on the PATH, so this is no Slurm cluster")
    logs = jobs[0].folder.path.parent / ".slurm"
    outputs.check_folder(logs)
    executor = submitit.SlurmExecutor(logs, max_num_timeout=100)
    least_gpus = 1 if jobs[0].args.device.startswith("cuda") else 0
    optional = {
        "partition": options.slurm_partition,
        "account": options.slurm_account,
        "gpus_per_node": max(options.slurm_gpus, least_gpus),
        "mem": options.slurm_mem_gb and f"{options.slurm_mem_gb}G",
    }
    executor.update_parameters(
        job_name="domainbed_fair",
        time=options.slurm_time,
        cpus_per_task=options.slurm_cpus,
        srun_args=[f"--cpus-per-task={options.slurm_cpus}"],  # Slurm 22.05 to 23.02 does not hand it down
        array_parallelism=options.slurm_parallelism,
        additional_parameters={"requeue": True},
        **{name: value for name, value in optional.items() if value},
    )
    limit = re.search(r"MaxArraySize\s*=\s*(\d+)", _ask("scontrol", "show", "config").stdout)
    parts = bundles(jobs, options.slurm_bundle, max(int(limit[1]), 1) if limit else 1000)
    try:
        tasks = executor.map_array(Bundle(run, options), parts)
    except submitit.core.utils.FailedJobError as error:
        raise UserError(f"Slurm refused the sweep: {' '.join(str(error).split())}") from error
    _wait(tasks[0].job_id.partition("_")[0], jobs)
    unfinished = (job for job in jobs if not job.folder.is_done and not job.folder.failure)
    return {job.id: f"its Slurm task ended first (logs in {logs})" for job in unfinished}


def _wait(array: str, jobs: Sequence[Job]) -> None:
    started, left = time.monotonic(), list(jobs)
    try:
        with progress(None, f"Slurm job {array}", total=len(jobs), smoothing=0) as bar:
            while _is_queued(array):
                time.sleep(min(1 + (time.monotonic() - started) / 30, 60))
                left = [job for job in left if not job.folder.is_done]
                bar.update(len(jobs) - len(left) - bar.n)
    except KeyboardInterrupt:
        _ask("scancel", array)
        raise


def _is_queued(array: str) -> bool:
    """A controller that does not answer says nothing about the array, so the wait goes on."""
    answer = _ask("squeue", "--noheader", "--jobs", array)
    return bool(answer.stdout.strip()) if answer.returncode == 0 else "Invalid job id" not in answer.stderr


def _ask(*command: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(command, capture_output=True, text=True, check=False)
