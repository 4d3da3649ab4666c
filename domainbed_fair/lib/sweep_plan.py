"""The list of jobs that launches have asked of a folder, and how far they are. It loads in no time."""

import lzma
import os
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import orjson

from domainbed_fair.lib.errors import UserError
from domainbed_fair.lib.files import write_atomically
from domainbed_fair.lib.job_folders import DONE, LOG, JobFolder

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

    def merge_into(self, folder: Path) -> None:
        """Add this launch to the earlier ones, less their jobs for an algorithm that has changed since."""
        import filelock  # slow to import, and reading a plan never needs it

        folder.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(folder / ".plan.lock"):
            earlier = Plan.read(folder)
            changed = {
                name for name, version in self.versions.items() if earlier.versions.get(name) != version
            }
            merged = Plan(
                {name: job for name, job in earlier.jobs.items() if job["algorithm"] not in changed}
                | self.jobs,
                earlier.versions | self.versions,
                self.skipped + [skip for skip in earlier.skipped if skip not in self.skipped],
                time.time(),
            )
            write_atomically(folder / PLAN, orjson.dumps(merged))

    def portable(self) -> dict[str, Any]:
        """What a pack keeps."""
        return {"versions": self.versions, "skipped": self.skipped}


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


def _modified(path: str) -> float | None:
    try:
        return os.stat(path).st_mtime  # noqa: PTH116 - three times as fast as pathlib, over 50,000 jobs
    except FileNotFoundError:
        return None
