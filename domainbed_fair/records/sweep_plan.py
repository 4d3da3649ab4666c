"""The list of jobs that launches have asked of a folder, and how far they are. It loads in no time."""

import contextlib
import lzma
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import orjson

from domainbed_fair.lib.errors import UserError
from domainbed_fair.lib.files import write_atomically
from domainbed_fair.records.job_folders import DONE, LOG, JobFolder

PLAN, PACK = "plan.json", "packed.jsonl.xz"


@dataclass
class Plan:
    jobs: dict[str, dict[str, Any]] = field(default_factory=dict)  # descriptions, by folder name
    versions: dict[str, str] = field(default_factory=dict)  # of each algorithm, at the latest launch
    skipped: list[dict[str, Any]] = field(default_factory=list)  # dataset, algorithm, paired, reason
    launched: float = 0.0

    @classmethod
    def read(cls, folder: Path) -> "Plan":
        """The next launch writes a missing or damaged plan again."""
        try:
            return cls(**orjson.loads((folder / PLAN).read_bytes()))
        except (FileNotFoundError, ValueError, TypeError):
            return cls()

    @classmethod
    @contextlib.contextmanager
    def editing(cls, folder: Path) -> Iterator["Plan"]:
        import filelock  # slow to import, and reading a plan never needs it

        folder.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(folder / ".plan.lock"):
            plan = cls.read(folder)
            yield plan
            write_atomically(folder / PLAN, orjson.dumps(plan))

    def add(self, launch: "Plan") -> None:
        """Earlier launches' jobs stay, but not those of an algorithm that has changed since."""
        changed = {name for name, version in launch.versions.items() if self.versions.get(name) != version}
        self.jobs = {
            name: job for name, job in self.jobs.items() if job["algorithm"] not in changed
        } | launch.jobs
        self.versions |= launch.versions
        self.skipped += [skip for skip in launch.skipped if skip not in self.skipped]
        self.launched = time.time()

    def portable(self, finished: set[str]) -> dict[str, Any]:
        """What a pack keeps. With the unfinished jobs, a pack of half a sweep does not look whole."""
        jobs = {name: job for name, job in self.jobs.items() if job["id"] not in finished}
        return {"jobs": jobs, "versions": self.versions, "skipped": self.skipped}


@dataclass
class Status:
    done: int = 0
    stale: int = 0  # finished with an earlier version of their algorithm
    waiting: int = 0
    running: list[str] = field(default_factory=list)
    failed: list[str] = field(default_factory=list)
    seconds_left: float | None = None


def describe_job(job: dict[str, Any]) -> str:
    return (
        f"{job['algorithm']} on {job['dataset']} (held out: {', '.join(job['held_out'])}; "
        f"draw {job['hparams_seed']}, trial {job['trial_seed']})"
    )


def packed_ids(folder: Path) -> set[str]:
    if not (folder / PACK).exists():
        return set()
    try:
        with lzma.open(folder / PACK) as file:
            return set(orjson.loads(file.readline())["jobs"])
    except (lzma.LZMAError, EOFError, ValueError) as error:
        raise UserError(f"{folder / PACK} is not a whole pack: {error}") from error


def status_of(folder: Path) -> Status:
    plan, packed = Plan.read(folder), packed_ids(folder)
    if not plan.jobs and not packed:
        raise UserError(f"no sweep was launched in {folder}")
    status, begun, finish_times = (
        Status(done=0 if plan.jobs else len(packed)),
        {path.name for path in folder.iterdir()},
        [],
    )
    for name, job in plan.jobs.items():
        finished = _modified(f"{folder}/{name}/{DONE}") if name in begun else None
        if finished or job["id"] in packed:
            status.done += 1
            finish_times += [finished] if finished and finished > plan.launched else []
        elif name not in begun:
            status.waiting += 1
        elif (job_folder := JobFolder(folder / name)).is_running:
            status.running.append(describe_job(job))
        elif reason := job_folder.failure:
            status.failed.append(f"{describe_job(job)}: {reason}; see {folder / name / LOG}")
        else:
            status.waiting += 1
    unplanned = (name for name in begun - plan.jobs.keys() if name.rpartition("-")[0] in plan.versions)
    status.stale = sum(JobFolder(folder / name).is_done for name in unplanned)
    if finish_times and status.running:
        pace = (max(finish_times) - plan.launched) / len(finish_times)
        status.seconds_left = pace * (status.waiting + len(status.running) / 2)
    return status


def incomplete_jobs(folder: Path, chosen: Callable[[dict[str, Any]], bool]) -> list[JobFolder]:
    """The chosen jobs that are neither finished nor running, whether they have begun or are only planned."""
    begun = {
        path.name: JobFolder(path).description for path in folder.iterdir() if not (path / DONE).exists()
    }
    described = Plan.read(folder).jobs | {name: job for name, job in begun.items() if job}
    packed = packed_ids(folder)
    jobs = (
        JobFolder(folder / name) for name, job in described.items() if chosen(job) and job["id"] not in packed
    )
    return [job for job in jobs if not job.is_done and not job.is_running]


def delete_jobs(folder: Path, jobs: list[JobFolder]) -> int:
    """Remove their files, and their places in the plan."""
    deleted = {job.path.name for job in jobs if not job.path.exists() or job.delete_if_incomplete()}
    if deleted and (folder / PLAN).exists():
        with Plan.editing(folder) as plan:
            plan.jobs = {name: job for name, job in plan.jobs.items() if name not in deleted}
    return len(deleted)


def _modified(path: str) -> float | None:
    try:
        return os.stat(path).st_mtime  # noqa: PTH116 - three times as fast as pathlib, over 50,000 jobs
    except FileNotFoundError:
        return None
