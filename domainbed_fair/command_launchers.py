"""Ways to run a sweep's jobs: local, multi_gpu, slurm, dummy, or a function of shell commands."""

import dataclasses
import os
from collections.abc import Callable, Sequence

import torch

from domainbed_fair.lib import devices, plugins
from domainbed_fair.lib.errors import UserError, pick
from domainbed_fair.lib.job_args import LaunchOptions
from domainbed_fair.sweeps import machine
from domainbed_fair.sweeps.workers import Seat, run_on_workers
from domainbed_fair.training.jobs import Job, Launcher

REGISTRY: dict[str, Callable[[list[str]], object]] = {}  # for launchers in DomainBed's style


def find(name: str) -> Launcher:
    """A launcher by name, or a function of shell commands given as `file.py:function`."""
    built_in: dict[str, Launcher] = {"local": local, "multi_gpu": multi_gpu, "slurm": slurm, "dummy": dummy}
    if ":" not in name and (name := pick("launcher", name, [*built_in, *REGISTRY])) in built_in:
        return built_in[name]
    function = REGISTRY.get(name) or plugins.load_object(name)

    def through_commands(jobs: Sequence[Job], options: LaunchOptions) -> dict[str, str]:
        fresh = [job for job in jobs if not job.folder.path.exists()]
        function([job.command for job in jobs])
        begun = (job for job in fresh if job.folder.description and not job.folder.is_running)
        return {
            job.id: job.folder.failure or "its process ended first" for job in begun if not job.folder.is_done
        }

    return through_commands


def local(jobs: Sequence[Job], options: LaunchOptions) -> dict[str, str]:
    """Warm workers, one for each core that memory allows; or, with a GPU, as many as suit it."""
    if devices.resolve_device(jobs[0].args.device).type == "cuda":
        return run_on_workers(
            jobs, [Seat()] * min(options.workers or machine.workers_for_a_gpu(jobs), len(jobs))
        )
    workers = min(options.workers or machine.workers_for_cpus(jobs), len(jobs))
    only_tables = all(job.kind == "table" for job in jobs)
    return run_on_workers(
        jobs, [Seat(threads=1 if only_tables else max(machine.usable_cpus() // workers, 1))] * workers
    )


def multi_gpu(jobs: Sequence[Job], options: LaunchOptions) -> dict[str, str]:
    """Warm workers on each GPU that CUDA_VISIBLE_DEVICES allows."""
    gpus = visible_gpus()
    if not gpus:
        raise UserError("multi_gpu found no GPU; use --command_launcher local")
    each = options.workers or max(min(machine.workers_for_a_gpu(jobs), machine.usable_cpus() // len(gpus)), 1)
    jobs = [dataclasses.replace(job, args=dataclasses.replace(job.args, device="auto")) for job in jobs]
    return run_on_workers(jobs, [Seat(gpu=gpu) for gpu in gpus * each][: len(jobs)])


def slurm(jobs: Sequence[Job], options: LaunchOptions) -> dict[str, str]:
    """One job array, each task of which runs a bundle of jobs through the local launcher."""
    try:
        from domainbed_fair.sweeps.slurm import run_on_slurm
    except ImportError as error:
        raise UserError("the slurm launcher needs submitit: pip install '.[slurm]'") from error
    return run_on_slurm(jobs, options, local)


def dummy(jobs: Sequence[Job], options: LaunchOptions) -> dict[str, str]:
    """Print each job's command, and run nothing."""
    for job in jobs:
        print(job.command)
    return {}


def visible_gpus() -> list[str]:
    count, listed = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return (
        [gpu.strip() for gpu in listed.split(",")][:count] if listed else [str(gpu) for gpu in range(count)]
    )
