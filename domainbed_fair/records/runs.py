"""One finished job, read back from its records. Nothing here needs the data."""

import base64
import dataclasses
import json
import re
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import orjson

from domainbed_fair import metrics
from domainbed_fair.decisions import Rule
from domainbed_fair.lib.errors import UserError
from domainbed_fair.lib.job_args import LEAST_ROWS, source_envs, tested_envs
from domainbed_fair.records.job_folders import JobFolder

Record = dict[str, Any]

FORMAT_VERSION = 2
IN, OUT = 0, 1
METRIC_INDEX = {name: index for index, name in enumerate(metrics.METRICS)}
SMALL_CELL_DIGITS = 2  # that are kept of the summed weights of fewer than LEAST_ROWS rows
_SINCE_FORMAT_2 = ("eopp_ratio", "eo_ratio", "precision", "recall", "selection_rate", "average_precision")
_HEADER = {"format", "protocol", "threads"}  # numbers that do not change between checkpoints
_SUMS = {"counts": np.int32, "totals": np.float64, "effective": np.float64}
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
    own: dict[str, np.ndarray] = field(default_factory=dict)  # a user's metrics, each shaped as one of ours
    weight_sums: np.ndarray | None = None  # see `totals`
    effective_sizes: np.ndarray | None = None  # see `effective`

    @classmethod
    def from_records(cls, records: list[Record], folder: Path | None = None) -> Run:
        last = records[-1]
        check_format(last.get("format", 0), folder)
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
        header = {name: value for name, value in plain.items() if name not in varying}

        def gathered(name: str, dtype: type = float) -> np.ndarray:
            keys = [f"{split}_{name}" for split in splits]
            found: np.ndarray = np.array([list(map(record.get, keys)) for record in records], dtype)
            return found.reshape(len(records), num_envs, 2, *found.shape[2:])

        sums = {name: gathered(name, dtype) for name, dtype in _SUMS.items() if f"env0_in_{name}" in last}
        if "totals" in sums:
            sources = source_envs(header["args"], num_envs)
            sums["totals"] = _shareable_totals(sums["totals"], sums["counts"], sources)
        names = _stored_metrics(has_counts="counts" in sums, weighted="totals" in sums)
        run = cls._of(
            header,
            {name: [record.get(name) for record in records] for name in varying},
            {name: gathered(name) for name in [*names, *last.get("own_metrics", [])]},
            sums,
        )
        run.folder = folder
        return run

    @classmethod
    def _of(cls, header: Record, series: Record, stored: Record, sums: dict[str, np.ndarray]) -> Run:
        """Folders and packs are both read through here, so they give the same figures."""
        values = {name: np.array(value, float) for name, value in stored.items()}
        counts, totals = sums.get("counts"), sums.get("totals")
        if counts is not None:
            sizes = counts.sum((-2, -1))
            for value in values.values():
                value[sizes.sum(-1) < LEAST_ROWS] = np.nan
            if "protocol" not in header and "auc_fair" in values:  # version 1 compared groups of any size
                values["auc_fair"][((sizes > 0) & (sizes < LEAST_ROWS)).any(-1)] = np.nan
            values = measured(counts, header, totals) | values
        missing = np.full_like(values["acc"], np.nan)
        stacked = np.stack([values.get(name, missing) for name in metrics.METRICS], -1)
        own = {name: values.get(name, missing) for name in header.get("own_metrics", [])}
        effective = sums.get("effective")
        return cls(header, series, stacked, counts, own=own, weight_sums=totals, effective_sizes=effective)

    def followed_by(self, later: Run) -> Run:
        """With the later checkpoints of the same job."""
        arrays: Record = {
            name: np.concatenate([values, getattr(later, name)])
            for name, values in vars(self).items()
            if isinstance(values, np.ndarray) and name in self.__dataclass_fields__
        }
        blank = [None] * len(self.values)
        return dataclasses.replace(
            later,
            series={name: self.series.get(name, blank) + values for name, values in later.series.items()},
            own={name: np.concatenate([self.own[name], values]) for name, values in later.own.items()},
            **arrays,
        )

    @property
    def totals(self) -> np.ndarray | None:
        """The summed weights of the rows in `counts`. A source's validation row weighs 1 on average."""
        return self.counts if self.weight_sums is None else self.weight_sums

    @cached_property
    def effective(self) -> np.ndarray | None:
        """By checkpoint × environment × (in, out) × group: the sample size that weights and units leave."""
        if self.effective_sizes is None and self.counts is not None:
            return self.counts.sum((-2, -1))
        return self.effective_sizes

    @property
    def metric_names(self) -> list[str]:
        """The built-in metrics that its records were written with."""
        if self.counts is None:
            return ["acc"]
        is_first_format = self.header.get("format", 1) < 2
        return [name for name in metrics.METRICS if not (is_first_format and name in _SINCE_FORMAT_2)]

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
    def tested(self) -> list[int]:
        return tested_envs(self.args)

    @cached_property
    def sources(self) -> list[int]:
        return source_envs(self.args, len(self.environments))

    @cached_property
    def rule(self) -> Rule:
        return Rule.of(self.args)

    @cached_property
    def last_warm_up_step(self) -> float:
        """After which a self-training method teaches itself. It is -1 for any other."""
        is_self_training = any(name.startswith("teacher_error_") for name in self.series)
        return self.header["hparams"]["warm_up"] * self.args["steps"] if is_self_training else -1

    @cached_property
    def overrides(self) -> Record:
        return json.loads(self.args.get("hparams") or "{}")

    def metric(self, name: str) -> np.ndarray:
        """By checkpoint × environment × (in, out). A metric that the run lacks is undefined."""
        if name in METRIC_INDEX:
            return self.values[..., METRIC_INDEX[name]]
        return self.own.get(name, np.full(self.values.shape[:-1], np.nan))

    def samples(self) -> dict[str, bytes]:
        """The pictures or table of T's samples, for the runs that kept them."""
        files = JobFolder(self.folder).samples() if self.folder else []
        stored = {name: base64.b64decode(text) for name, text in self.packed_samples.items()}
        return stored | {path.name: path.read_bytes() for path in files}

    def packed(self, samples: bool = False) -> Record:
        """Metrics that follow from the counts are not stored, nor are the folders that it ran in."""
        args = {name: value for name, value in self.args.items() if name not in ("data_dir", "output_dir")}
        files = self.samples() if samples else {}
        names = _stored_metrics(has_counts=self.counts is not None, weighted=self.weight_sums is not None)
        optional = {"totals": self.weight_sums, "effective": self.effective_sizes}
        return {
            "header": self.header | {"args": args, "job": self.id},
            "series": self.series,
            "values": {name: self.metric(name).tolist() for name in [*names, *self.own]},
            "counts": None if self.counts is None else self.counts.tolist(),
            **{name: sums.tolist() for name, sums in optional.items() if sums is not None},
            "samples": {name: base64.b64encode(content).decode() for name, content in files.items()},
        }

    @classmethod
    def unpacked(cls, stored: Record) -> Run:
        sums: dict[str, np.ndarray] = {
            name: np.array(stored[name], dtype) for name, dtype in _SUMS.items() if stored.get(name)
        }
        run = cls._of(stored["header"], stored["series"], stored["values"], sums)
        run.packed_samples = stored["samples"]
        return run


def measured(counts: np.ndarray, header: Record, totals: np.ndarray | None = None) -> dict[str, np.ndarray]:
    """The figures that a run's counts give. A split that is too small gives none."""
    values = metrics.from_counts(counts, LEAST_ROWS, least_in_cell(header), totals)
    small = counts.sum((-3, -2, -1)) < LEAST_ROWS
    if small.any():
        return {name: np.where(small, np.nan, value) for name, value in values.items()}
    return values


def least_in_cell(header: Record) -> int:
    """Version 1 states no protocol, and its error rates stay as they were released."""
    return LEAST_ROWS if "protocol" in header else 0


def _stored_metrics(has_counts: bool, weighted: bool) -> tuple[str, ...]:
    """Those that the counts do not give exactly."""
    return metrics.SCORE_METRICS if has_counts and not weighted else tuple(metrics.METRICS)


def _shareable_totals(totals: np.ndarray, counts: np.ndarray, sources: list[int]) -> np.ndarray:
    """Without the weights' scale, and rounded in small cells, so that a pack gives nobody's weight away."""
    if rows := counts[0, sources, OUT].sum():
        totals = totals * (rows / totals[0, sources, OUT].sum())
    small = (counts > 0) & (counts < LEAST_ROWS)
    exact, scale = totals.copy(), 10 ** (SMALL_CELL_DIGITS - 1 - np.floor(np.log10(totals[small])))
    totals[small] = np.round(totals[small] * scale) / scale
    # A large cell of the same group and label takes up the difference, so the labels' shares stay exact.
    takers = np.where(counts >= LEAST_ROWS, exact, 0)
    shares = np.divide(takers, takers.sum(-1, keepdims=True), out=np.zeros_like(takers), where=takers > 0)
    return np.maximum(totals + shares * (exact - totals).sum(-1, keepdims=True), takers / 2)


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


def check_format(version: int, place: Path | None) -> None:
    if version > FORMAT_VERSION:
        raise UserError(
            f"{place} was written by a newer domainbed_fair (format {version}); upgrade to read it"
        )
