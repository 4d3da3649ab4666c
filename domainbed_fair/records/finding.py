"""The sweeps beneath a folder, each with its finished jobs and those that are left out."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from domainbed_fair.lib.errors import UserError
from domainbed_fair.records import job_folders
from domainbed_fair.records.packs import read_pack, write_pack
from domainbed_fair.records.runs import Run, read_records
from domainbed_fair.records.sweep_plan import PACK, PLAN, Plan, describe_job


@dataclass
class Sweep:
    """A folder that holds job folders, a pack, or both."""

    name: str
    runs: list[Run]
    left_out: list[str]  # each job that is not among the runs, and why
    plan: Plan


def find_sweeps(input_dir: str | Path) -> list[Sweep]:
    """Every sweep beneath the folder, which may also be one job's folder or one pack. Packs come first."""
    root = Path(input_dir)
    if not root.exists():
        raise UserError(f"there is no folder {root}")
    if root.is_file():
        plan, runs = read_pack(root)
        return [_read_jobs(Sweep(root.resolve().parent.name, runs, [], plan), [])]
    sweeps = [read_sweep(folder, name) for folder, name in _sweep_folders(root, root.resolve().name)]
    sweeps.sort(key=lambda sweep: sweep.plan.launched)  # so that a terminal ends on the latest
    if (root / job_folders.RESULTS).exists():
        sweeps.insert(0, _read_jobs(Sweep(root.resolve().name, [], [], Plan()), [root]))
    if not sweeps:
        raise UserError(f"there are no records beneath {root}; run `domainbed-fair sweep launch` first")
    return sweeps


def read_sweep(folder: Path, name: str) -> Sweep:
    packed_plan, runs = read_pack(folder / PACK) if (folder / PACK).exists() else (Plan(), [])
    plan = Plan.read(folder) if (folder / PLAN).exists() else packed_plan
    return _read_jobs(Sweep(name, runs, [], plan), [path for path in _subfolders(folder) if _is_job(path)])


def pack_sweep(folder: Path) -> tuple[Path, int]:
    """Put the sweep's finished jobs, and those packed before, into one file in its folder."""
    sweep = read_sweep(folder, folder.name) if folder.is_dir() else None
    if not sweep or not sweep.runs:
        raise UserError(f"there is no finished job in {folder}")
    write_pack(folder / PACK, sweep.plan, sweep.runs)
    return folder / PACK, len(sweep.runs)


def _read_jobs(sweep: Sweep, folders: list[Path]) -> Sweep:
    runs, begun = {run.id: run for run in sweep.runs}, set()
    for path in folders:
        folder = job_folders.JobFolder(path)
        try:
            if not folder.is_done:
                raise ValueError(f"failed: {folder.failure}" if folder.failure else "not finished")
            records = read_records(path / job_folders.RESULTS)
            if not records:
                raise ValueError("it has no whole record")
            run = Run.from_records(records, path)
            runs[run.id] = run
        except UserError:
            raise
        except (OSError, ValueError, LookupError, StopIteration, TypeError) as error:
            begun.add(path.name)
            title = f"{describe_job(folder.description)} in " if folder.description else ""
            sweep.left_out.append(f"{title}{path.name}: {error or 'these are not records'}")
    waiting = (job for name, job in sweep.plan.jobs.items() if name not in begun and job["id"] not in runs)
    sweep.left_out += [f"{describe_job(job)}: not started" for job in waiting]
    sweep.runs = sorted(runs.values(), key=lambda run: (run.algorithm, run.id))
    return sweep


def _sweep_folders(folder: Path, name: str, prefix: str = "") -> Iterator[tuple[Path, str]]:
    subfolders = _subfolders(folder)
    others = [path for path in subfolders if not _is_job(path)]
    if len(others) < len(subfolders) or (folder / PACK).exists() or (folder / PLAN).exists():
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
    return (folder / job_folders.RESULTS).exists() or (folder / job_folders.DESCRIPTION).exists()
