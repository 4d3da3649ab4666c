"""The list of jobs that launches have asked of a folder, and how far they are. It loads in no time."""

import contextlib
import lzma
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import orjson

from domainbed_fair.lib import locks, outputs
from domainbed_fair.lib.errors import UserError
from domainbed_fair.lib.files import write_atomically
from domainbed_fair.records.job_folders import LOG, JobFolder, finished_at

PLAN, PLAN_LOCK, PACK = "plan.json", ".plan.lock", "packed.jsonl.xz"
MOST_NAMED = 8
PLAN_KIND = outputs.starting_with(
    "plan", rb'\{\s*"jobs":\s*\{\s*(\},\s*"versions":|"[^"]+-[0-9a-f]{16}":\s*\{\s*"id":)'
)


@dataclass
class Plan:
    jobs: dict[str, dict[str, Any]] = field(default_factory=dict)  # descriptions, by folder name
    versions: dict[str, str] = field(default_factory=dict)  # of each algorithm, at the latest launch
    skipped: list[dict[str, Any]] = field(default_factory=list)  # dataset, algorithm, paired, reason
    launched: float = 0.0

    @classmethod
    def read(cls, folder: Path) -> Plan:
        """The next launch writes a missing or damaged plan again."""
        if PLAN_KIND.wrote(folder / PLAN):
            with contextlib.suppress(ValueError, TypeError):
                return cls(**orjson.loads((folder / PLAN).read_bytes()))
        return cls()

    @staticmethod
    def check(folder: Path) -> None:
        outputs.check(folder / PLAN, PLAN_KIND)
        if not (folder / PLAN).exists():
            outputs.check(folder / PLAN_LOCK, outputs.Kind("lock", outputs.is_empty))

    @classmethod
    @contextlib.contextmanager
    def editing(cls, folder: Path) -> Iterator[Plan]:
        cls.check(folder)
        folder.mkdir(parents=True, exist_ok=True)
        with locks.holding(folder / PLAN_LOCK):
            plan = cls.read(folder)
            yield plan
            write_atomically(folder / PLAN, orjson.dumps(plan))

    def add(self, launch: Plan) -> None:
        """Earlier launches' jobs stay, unless their algorithm or the protocol has changed since.

        A job that is launched again with other metrics of the user's gives way too.
        """
        changed = {name for name, version in launch.versions.items() if self.versions.get(name) != version}
        protocols = {job["protocol"] for job in launch.jobs.values()}
        trainings = {job["training"] for job in launch.jobs.values()}
        current = {
            name: job
            for name, job in self.jobs.items()
            if job["algorithm"] not in changed and job.get("protocol") in protocols
        }
        self.jobs = {
            name: job for name, job in current.items() if job["training"] not in trainings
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
    stale: int = 0  # finished with an earlier version of their algorithm or of the protocol
    waiting: int = 0
    running: list[str] = field(default_factory=list)
    failed: list[str] = field(default_factory=list)
    seconds_left: float | None = None


def shortened(names: Sequence[str]) -> Sequence[str]:
    if len(names) <= MOST_NAMED:
        return names
    shown = names[: MOST_NAMED // 2]
    return [*shown, f"and {len(names) - len(shown):,} more"]


def describe_job(job: dict[str, Any]) -> str:
    return (
        f"{job['algorithm']} on {job['dataset']} (held out: {', '.join(shortened(job['held_out']))}; "
        f"draw {job['hparams_seed']}, trial {job['trial_seed']})"
    )


def damaged_pack(path: Path) -> UserError:
    return UserError(
        f"{path} is damaged, or is not a whole pack; restore it, or move it away to run its jobs again"
    )


def pack_parts(path: Path) -> tuple[dict[str, Any], bytes, bytes]:
    """A whole pack's heading, and its jobs' lines: unpacked if it is of one stream, or else compressed."""
    stream = lzma.LZMADecompressor()
    try:
        first, _, lines = stream.decompress(path.read_bytes()).partition(b"\n")
        heading = orjson.loads(first)
        # The checksum of no bytes is 0.
        if stream.eof and "jobs" in heading and heading.get("crc32", 0) == zlib.crc32(stream.unused_data):
            return heading, lines, stream.unused_data
    except (lzma.LZMAError, ValueError, TypeError, AttributeError) as error:
        raise damaged_pack(path) from error
    raise damaged_pack(path)


def packed_ids(folder: Path) -> set[str]:
    return set(pack_parts(folder / PACK)[0]["jobs"]) if (folder / PACK).exists() else set()


def status_of(folder: Path) -> Status:
    plan, packed = Plan.read(folder), packed_ids(folder)
    if not plan.jobs and not packed:
        raise UserError(f"no sweep was launched in {folder}")
    status = Status(done=0 if plan.jobs else len(packed))
    begun, finish_times = {path.name for path in folder.iterdir()}, []
    for name, job in plan.jobs.items():
        finished = finished_at(f"{folder}/{name}") if name in begun else None
        if finished or job["id"] in packed:
            status.done += 1
            if finished and finished > plan.launched:
                finish_times.append(finished)
        elif name not in begun:
            status.waiting += 1
        elif (job_folder := JobFolder(folder / name)).is_running:
            status.running.append(describe_job(job))
        elif reason := job_folder.failure:
            status.failed.append(f"{describe_job(job)}: {reason}; see {folder / name / LOG}")
        else:
            status.waiting += 1
    unplanned = (JobFolder(folder / name) for name in begun - plan.jobs.keys())
    status.stale = sum(job.is_done and job.description.get("algorithm") in plan.versions for job in unplanned)
    if finish_times and status.running:
        pace = (max(finish_times) - plan.launched) / len(finish_times)
        status.seconds_left = pace * (status.waiting + len(status.running) / 2)
    return status


def incomplete_jobs(folder: Path, chosen: Callable[[dict[str, Any]], bool]) -> list[JobFolder]:
    """The chosen jobs that are neither finished nor running, whether they have begun or are only planned."""
    folders = (JobFolder(path) for path in folder.iterdir())
    begun = {job.path.name: job.description for job in folders if not job.is_done}
    described = Plan.read(folder).jobs | {name: job for name, job in begun.items() if job}
    packed = packed_ids(folder)
    jobs = (
        JobFolder(folder / name) for name, job in described.items() if chosen(job) and job["id"] not in packed
    )
    return [job for job in jobs if not job.is_done and not job.is_running]


def delete_jobs(folder: Path, jobs: list[JobFolder]) -> int:
    """Remove their files, and their places in the plan."""
    deleted = {job.path.name for job in jobs if not job.description or job.delete_if_incomplete()}
    if deleted and PLAN_KIND.wrote(folder / PLAN):
        with Plan.editing(folder) as plan:
            plan.jobs = {name: job for name, job in plan.jobs.items() if name not in deleted}
    return len(deleted)
