"""Finished jobs, read back from their folders or from a pack. Nothing here needs torch or the data."""

import base64
import json
import lzma
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import orjson

from domainbed_fair import metrics
from domainbed_fair.lib import job_folders
from domainbed_fair.lib.errors import UserError
from domainbed_fair.lib.files import replacing
from domainbed_fair.lib.sweep_plan import PACK, PLAN, Plan, describe_job

Record = dict[str, Any]

FORMAT_VERSION = 1
IN, OUT = 0, 1
METRIC_INDEX = {name: index for index, name in enumerate(metrics.METRICS)}
_HEADER = {"format", "threads"}  # numbers that do not change between checkpoints
_MEASUREMENT = re.compile(r"env\d+_(in|out)_")


@dataclass
class Run:
    """One finished job. DomainBed's own records are runs too, with accuracy alone."""

    header: Record  # what all its lines share
    series: dict[str, list[Any]]  # step, epoch, step_time, and the means of what `update` returned
    values: np.ndarray  # checkpoint × environment × (in, out) × metric; NaN where undefined
    counts: np.ndarray | None  # checkpoint × environment × (in, out) × group × label × prediction
    folder: Path | None = None
    packed_samples: dict[str, str] = field(default_factory=dict)  # base64, by file name

    @classmethod
    def from_records(cls, records: list[Record], folder: Path | None = None) -> "Run":
        last = records[-1]
        _check_format(last.get("format", 0), folder)
        plain = {
            name: value
            for name, value in last.items()
            if not name.startswith("env") or not _MEASUREMENT.match(name)
        }
        varying = [
            name for name, value in plain.items() if isinstance(value, int | float) and name not in _HEADER
        ]
        num_envs = next(env for env in range(len(last)) if f"env{env}_in_acc" not in last)
        splits = [f"env{env}_{part}" for env in range(num_envs) for part in ("in", "out")]
        keys = [f"{split}_{metric}" for split in splits for metric in metrics.METRICS]
        values = np.array([list(map(record.get, keys)) for record in records], float)
        counts = None
        if "env0_in_counts" in last:
            counts = np.array(
                [[record[f"{split}_counts"] for split in splits] for record in records], np.int32
            )
            counts = counts.reshape(len(records), num_envs, 2, *counts.shape[2:])
        return cls(
            {name: value for name, value in plain.items() if name not in varying},
            {name: [record.get(name) for record in records] for name in varying},
            values.reshape(len(records), num_envs, 2, -1),
            counts,
            folder,
        )

    @property
    def args(self) -> Record:
        return self.header["args"]

    @property
    def dataset(self) -> str:
        return self.header.get("dataset") or self.args["dataset"]

    @property
    def algorithm(self) -> str:
        return self.header.get("algorithm") or self.args["algorithm"]

    @property
    def environments(self) -> list[str]:
        return self.header.get("environments") or [str(env) for env in range(self.values.shape[1])]

    @property
    def id(self) -> str:
        return self.header.get("job") or str(self.args.get("output_dir") or self.folder) + str(self.args)

    @cached_property
    def overrides(self) -> Record:
        return json.loads(self.args.get("hparams") or "{}")

    def samples(self) -> dict[str, bytes]:
        """The pictures or table of T's samples, for the runs that kept them."""
        files = self.folder.glob("samples.*") if self.folder else []
        stored = {name: base64.b64decode(text) for name, text in self.packed_samples.items()}
        return stored | {path.name: path.read_bytes() for path in files}

    def packed(self) -> Record:
        """Metrics that follow from the counts are not stored, nor are the folders that it ran in."""
        stored = metrics.METRICS if self.counts is None else metrics.SCORE_METRICS
        args = {name: value for name, value in self.args.items() if name not in ("data_dir", "output_dir")}
        return {
            "header": self.header | {"args": args, "job": self.id},
            "series": self.series,
            "values": {name: self.values[..., METRIC_INDEX[name]].tolist() for name in stored},
            "counts": None if self.counts is None else self.counts.tolist(),
            "samples": {name: base64.b64encode(content).decode() for name, content in self.samples().items()},
        }

    @classmethod
    def unpacked(cls, stored: Record) -> "Run":
        counts = None if stored["counts"] is None else np.array(stored["counts"], np.int32)
        values = {} if counts is None else metrics.from_counts(counts)
        values |= {name: np.array(value, float) for name, value in stored["values"].items()}
        stacked = np.stack([values[name] for name in metrics.METRICS], -1)
        return cls(stored["header"], stored["series"], stacked, counts, None, stored["samples"])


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


def read_pack(path: Path) -> tuple[Plan, list[Run]]:
    try:
        with lzma.open(path) as file:
            heading = orjson.loads(file.readline())
            _check_format(heading["format"], path)
            return Plan(**heading["plan"]), [Run.unpacked(orjson.loads(line)) for line in file]
    except (lzma.LZMAError, EOFError, orjson.JSONDecodeError, KeyError) as error:
        raise UserError(f"{path} is not a whole pack: {error}") from error


def write_pack(folder: Path) -> tuple[Path, int]:
    """Put the sweep's finished jobs, and those packed before, into one file in its folder."""
    sweep = read_sweep(folder, folder.name) if folder.is_dir() else None
    if not sweep or not sweep.runs:
        raise UserError(f"there is no finished job in {folder}")
    finished = [run.id for run in sweep.runs]
    heading = {"format": FORMAT_VERSION, "plan": sweep.plan.portable(set(finished)), "jobs": finished}
    with replacing(folder / PACK) as scratch, lzma.open(scratch, "wb") as file:
        file.write(orjson.dumps(heading, option=orjson.OPT_APPEND_NEWLINE))
        for run in sweep.runs:
            file.write(orjson.dumps(run.packed(), option=orjson.OPT_APPEND_NEWLINE))
    return folder / PACK, len(sweep.runs)


def read_records(path: Path) -> list[Record]:
    """The whole lines of a results file. Only the last may be torn."""
    lines = [line for line in path.read_bytes().splitlines() if line.strip()]
    records = []
    for number, line in enumerate(lines, 1):
        try:
            records.append(_parse(line))
        except ValueError as error:
            if number < len(lines):
                raise ValueError(f"line {number} of {path.name} is damaged") from error
    return records


def _parse(line: bytes) -> Record:
    try:
        return orjson.loads(line)
    except orjson.JSONDecodeError:
        return json.loads(line)  # DomainBed writes NaN, which is not strict JSON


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


def _check_format(version: int, place: Path | None) -> None:
    if version > FORMAT_VERSION:
        raise UserError(
            f"{place} was written by a newer domainbed_fair (format {version}); upgrade to read it"
        )
