"""Ways to run a sweep's jobs: local, multi_gpu, slurm, dummy, or a function of shell commands."""

import dataclasses
import logging
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch

from domainbed_fair import datasets
from domainbed_fair.lib import devices, plugins
from domainbed_fair.lib.errors import UserError, pick
from domainbed_fair.lib.job_args import LaunchOptions
from domainbed_fair.readers import embedding
from domainbed_fair.sweeps import cards, machine
from domainbed_fair.sweeps.workers import Seat, run_on_workers
from domainbed_fair.training.jobs import Job, Launcher

log = logging.getLogger(__name__)

REGISTRY: dict[str, Callable[[list[str]], object]] = {}  # for launchers in DomainBed's style


def find(name: str) -> Launcher:
    """A launcher by name, or a function of shell commands given as `file.py:function`."""
    built_in: dict[str, Launcher] = {"local": local, "multi_gpu": multi_gpu, "slurm": slurm, "dummy": dummy}
    if ":" not in name and (name := pick("launcher", name, [*built_in, *REGISTRY])) in built_in:
        return built_in[name]
    function = REGISTRY.get(name) or plugins.load("launcher", name, "a function")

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
    name = jobs[0].args.device
    if (device := devices.present_device(name)).type == "cuda":
        try:
            card = cards.examine(cards.visible_gpus()[device.index or 0])
        except UserError as error:
            devices.fall_back(name, str(error))
        else:
            return _on_cards(jobs, [card], options)
    _embed_on_all_cores(jobs)
    workers = min(options.workers or machine.workers_for_cpus(jobs), len(jobs))
    only_tables = all(job.kind == "table" for job in jobs)
    return run_on_workers(
        jobs, [Seat(threads=1 if only_tables else max(machine.usable_cpus() // workers, 1))] * workers
    )


def multi_gpu(jobs: Sequence[Job], options: LaunchOptions) -> dict[str, str]:
    """Warm workers on each GPU that CUDA_VISIBLE_DEVICES allows."""
    with ThreadPoolExecutor() as threads:
        probes = [threads.submit(cards.examine, gpu) for gpu in cards.visible_gpus()]
    usable = []
    for probe in probes:
        try:
            usable.append(probe.result())
        except UserError as error:
            log.warning("%s", error)
    if not usable:
        raise UserError("multi_gpu found no GPU that works; use --command_launcher local")
    return _on_cards(jobs, usable, options)


def slurm(jobs: Sequence[Job], options: LaunchOptions) -> dict[str, str]:
    """One job array, each task of which runs a bundle of jobs on the cores and GPUs that it was given."""
    try:
        from domainbed_fair.sweeps.slurm import run_on_slurm
    except ImportError as error:
        raise UserError("the slurm launcher needs submitit: pip install '.[slurm]'") from error
    return run_on_slurm(jobs, options, multi_gpu if options.slurm_gpus > 1 else local)


def dummy(jobs: Sequence[Job], options: LaunchOptions) -> dict[str, str]:
    """Print each job's command, and run nothing."""
    for job in jobs:
        print(job.command)
    return {}


def _on_cards(jobs: Sequence[Job], usable: Sequence[cards.Card], options: LaunchOptions) -> dict[str, str]:
    """Each worker sees only its own card. Few jobs are spread over the cards before any takes a second."""
    room = {
        card.name: 1
        if card.exclusive
        else options.workers or machine.workers_for_a_gpu(jobs, card, len(usable))
        for card in usable
    }
    seats = [Seat(gpu=gpu) for turn in range(max(room.values())) for gpu in room if turn < room[gpu]]
    jobs = [dataclasses.replace(job, args=dataclasses.replace(job.args, device="cuda")) for job in jobs]
    return run_on_workers(jobs, seats[: len(jobs)])


def _embed_on_all_cores(jobs: Sequence[Job]) -> None:
    """Fill the cache of frozen features, which one worker would otherwise do on one core."""
    for job in {job.fingerprint: job for job in jobs if job.hparams.get("freeze_backbone")}.values():
        dataset = datasets.dataset_class_for(job.args)(job.args.data_dir, [], job.hparams)
        with devices.cpu_threads(machine.usable_cpus()):
            embedding.embedded(dataset.samples, dataset.settings, torch.device("cpu"))
