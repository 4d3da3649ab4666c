"""The sweeps beneath a folder, each with its finished jobs and those that are left out."""

import logging
import os
import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from domainbed_fair.lib.errors import UserError
from domainbed_fair.lib.files import without_folders, write_atomically
from domainbed_fair.records import job_folders
from domainbed_fair.records.packs import read_pack, shared_id, write_pack
from domainbed_fair.records.runs import Run, read_records
from domainbed_fair.records.sweep_plan import PACK, PLAN, PLAN_KIND, Plan, describe_job

log = logging.getLogger(__name__)

NAMING_ARGS = "dataset", "algorithm", "metric", "hparams"


@dataclass
class Sweep:
    """A folder that holds job folders, a pack, or both."""

    name: str
    runs: list[Run]
    left_out: list[str]  # each job that is not among the runs, and why
    plan: Plan
    place: Path = Path()  # the folder, or the pack, that it was read from
    joined: list[Sweep] = field(default_factory=list)  # those that some of its runs came from

    @property
    def folder(self) -> Path:
        return self.place.parent if self.place.is_file() else self.place


def find_sweeps(input_dir: str | Path) -> list[Sweep]:
    """Every sweep beneath the folder, which may also be one job's folder or one pack. Packs come first."""
    root = Path(input_dir)
    if not root.exists():
        raise UserError(f"there is no folder {root}")
    if root.is_file():
        plan, runs = read_pack(root)
        return [_read_jobs(Sweep(root.resolve().parent.name, runs, [], plan, root), [])]
    sweeps = [read_sweep(folder, name) for folder, name in _sweep_folders(root, root.resolve().name)]
    sweeps.sort(key=lambda sweep: sweep.plan.launched)  # so that a terminal ends on the latest
    if (root / job_folders.RESULTS).exists():
        sweeps.insert(0, _read_jobs(Sweep(root.resolve().name, [], [], Plan(), root), [root]))
    if not sweeps:
        raise UserError(f"there are no records beneath {root}; run `domainbed-fair sweep launch` first")
    return sweeps


def find_together(input_dirs: Sequence[str | Path], setting: Callable[[Run], Hashable]) -> list[Sweep]:
    """A later folder's runs take in the earlier folders' runs of the same setting, from one sweep each."""
    sweeps: list[Sweep] = []
    for input_dir in dict.fromkeys(
        Path(each).resolve() if len(input_dirs) > 1 else each for each in input_dirs
    ):
        later = find_sweeps(input_dir)
        for sweep in later:
            for wanted in {setting(run) for run in sweep.runs}:
                alike = [(other, [run for run in other.runs if setting(run) == wanted]) for other in sweeps]
                other, runs = max(alike, key=lambda found: len(found[1]), default=(sweep, []))
                if runs:
                    own = {shared_id(run.id) for run in sweep.runs}
                    sweep.runs += [run for run in runs if shared_id(run.id) not in own]
                    other.runs = [run for run in other.runs if setting(run) != wanted]
                    sweep.plan.versions = other.plan.versions | sweep.plan.versions
                    sweep.name += "" if sweep.name.endswith(f" + {other.name}") else f" + {other.name}"
                    sweep.joined.append(other)
        sweeps = [sweep for sweep in sweeps if sweep.runs or sweep.left_out] + later
    return sweeps


def read_sweep(folder: Path, name: str) -> Sweep:
    packed_plan, runs = read_pack(folder / PACK) if (folder / PACK).exists() else (Plan(), [])
    plan = Plan.read(folder) if PLAN_KIND.wrote(folder / PLAN) else packed_plan
    jobs = [path for path in _subfolders(folder) if _is_job(path)]
    return _read_jobs(Sweep(name, runs, [], plan, folder), jobs)


def inputs_of(sweeps: Iterable[Sweep]) -> Iterator[Path]:
    """Every file that the sweeps rest on. A pack knows its table and plug-ins only by name."""
    for sweep in sweeps:
        yield from inputs_of(sweep.joined)
        yield from (sweep.place, sweep.folder / PACK, sweep.folder / PLAN)
        settings = {str([run.args.get(name) for name in NAMING_ARGS]): run for run in sweep.runs}
        for file in {file for run in settings.values() for file in named_files(run.args, run.overrides)}:
            yield from places_of(file, sweep)
        for run in sweep.runs:
            if run.folder:
                yield from (run.folder / job_folders.RESULTS, run.folder / job_folders.LAST_MODEL)
                yield from run.folder.glob("model_step*")


def named_files(args: Mapping[str, Any], hparams: Mapping[str, Any]) -> list[Path]:
    """Whatever in a job's settings may be the path of a file that it reads."""
    values = [args.get("dataset"), args.get("algorithm"), *(args.get("metric") or ()), *hparams.values()]
    texts = (value for value in values if isinstance(value, str) and value)
    return [Path(text.rpartition(":")[0] if ".py:" in text else text) for text in texts]


def places_of(file: Path, sweep: Sweep) -> list[Path]:
    """Where a file that a record names may lie now, the likeliest first."""
    nearby = [sweep.folder / file.name, Path(file.name)]
    return [file, *nearby] if len(file.parts) > 1 else nearby


def pack_sweep(folder: Path, samples: bool = False) -> tuple[Path, int]:
    """Put the sweep's finished jobs, and those packed before, into one file in its folder."""
    sweep = read_sweep(folder, folder.name) if folder.is_dir() else None
    if not sweep or not sweep.runs:
        raise UserError(f"there is no finished job in {folder}")
    if not samples:
        _set_samples_aside(sweep)
    write_pack(folder / PACK, sweep.plan, sweep.runs, samples)
    return folder / PACK, len(sweep.runs)


def _set_samples_aside(sweep: Sweep) -> None:
    """Those that exist only in the earlier pack."""
    aside = sweep.folder / f"earlier-samples-{time.time_ns()}"
    for run in (run for run in sweep.runs if run.packed_samples):
        if not (run.folder and job_folders.JobFolder(run.folder).samples()):
            for name, content in run.samples().items():
                write_atomically(aside / f"{shared_id(run.id)}-{Path(name).name}", content)
    if aside.exists():
        log.info(
            "The earlier pack held sample rows or images. They are now in %s, and not in the pack.", aside
        )


def _read_jobs(sweep: Sweep, folders: list[Path]) -> Sweep:
    runs, begun = {shared_id(run.id): run for run in sweep.runs}, set()
    for path in folders:
        folder = job_folders.JobFolder(path)
        try:
            # Other programs' jobs may mark their end with an empty file.
            if not folder.is_done and (folder.description or not (path / job_folders.DONE).exists()):
                raise ValueError(f"failed: {folder.failure}" if folder.failure else "not finished")
            records = read_records(path / job_folders.RESULTS)
            if not records:
                raise ValueError("it has no whole record")
            run = Run.from_records(records, path)
            if packed := runs.get(shared_id(run.id)):
                run.packed_samples = packed.packed_samples
            runs[shared_id(run.id)] = run
        except UserError:
            raise
        except (OSError, ValueError, LookupError, StopIteration, TypeError) as error:
            begun.add(path.name)
            title = f"{describe_job(folder.description)} in " if folder.description else ""
            reason = without_folders(str(error)) or "these are not records"
            sweep.left_out.append(f"{title}{path.name}: {reason}")
    waiting = (job for name, job in sweep.plan.jobs.items() if name not in begun and job["id"] not in runs)
    sweep.left_out += [f"{describe_job(job)}: not started" for job in waiting]
    sweep.runs = sorted(runs.values(), key=lambda run: (run.algorithm, run.id))
    return sweep


def _sweep_folders(folder: Path, name: str, prefix: str = "") -> Iterator[tuple[Path, str]]:
    subfolders = _subfolders(folder)
    others = [path for path in subfolders if not _is_job(path)]
    if len(others) < len(subfolders) or (folder / PACK).exists() or PLAN_KIND.wrote(folder / PLAN):
        yield folder, name
    for path in others:
        if path.resolve() not in (folder.resolve(), *folder.resolve().parents):
            yield from _sweep_folders(path, prefix + path.name, f"{prefix}{path.name}/")


def _subfolders(folder: Path) -> list[Path]:
    with os.scandir(folder) as entries:
        names = [
            entry.name for entry in entries if entry.is_dir() and not entry.name.startswith((".", "earlier-"))
        ]
    return [folder / name for name in sorted(names)]


def _is_job(folder: Path) -> bool:
    return (folder / job_folders.RESULTS).exists() or bool(job_folders.JobFolder(folder).description)
