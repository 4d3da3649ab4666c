"""How many workers this process may really use: affinity, container limits and free memory all count."""

import math
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil

from domainbed_fair.sweeps.cards import Card
from domainbed_fair.training.jobs import Job

CGROUPS, OWN_CGROUP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
MOST_ON_WINDOWS = 61  # it cannot wait for more pipes at once
MOST_ON_A_GPU = 4
CUDA_CONTEXT_BYTES = 1 << 30  # allowed for what each process takes of a card before its first tensor


def usable_cpus() -> int:
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = [*_limits("", "cpu.max"), *_limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")]
    return min([cpus, *(math.ceil(quota / period) for quota, period in quotas)])


def usable_memory() -> int:
    limits = [*_limits("", "memory.max"), *_limits("memory", "memory.limit_in_bytes")]
    in_use = psutil.Process().memory_info().rss
    return min([psutil.virtual_memory().available, *(limit - in_use for (limit,) in limits)])


def workers_for_cpus(jobs: Sequence[Job]) -> int:
    workers = max(min(usable_cpus(), usable_memory() // max(job.memory_needed for job in jobs)), 1)
    return min(workers, MOST_ON_WINDOWS) if sys.platform == "win32" else workers


def workers_for_a_gpu(jobs: Sequence[Job], card: Card, cards: int) -> int:
    """A small network leaves a GPU mostly idle, and a large one fills it. All `cards` share the host."""
    if any(job.kind == "image" for job in jobs):
        return 1
    fitting = card.free_bytes // (CUDA_CONTEXT_BYTES + max(job.memory_needed for job in jobs))
    return max(min(fitting, workers_for_cpus(jobs) // cards, MOST_ON_A_GPU), 1)


def _limits(controller: str, *names: str) -> Iterator[list[int]]:
    """These files' numbers in our control group and those above it. `controller` is "" for version 2."""
    for line in OWN_CGROUP.read_text().splitlines() if OWN_CGROUP.exists() else []:
        _, controllers, place = line.split(":", 2)
        if controller in controllers.split(","):
            for group in Path(place), *Path(place).parents:
                files = [CGROUPS / controller / group.relative_to("/") / name for name in names]
                words = [word for file in files if file.exists() for word in file.read_text().split()]
                if words and all(word.isdecimal() for word in words):
                    yield [int(word) for word in words]
