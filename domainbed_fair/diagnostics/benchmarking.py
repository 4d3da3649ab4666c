"""The benchmark's tables."""

import dataclasses
import itertools
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from domainbed_fair import algorithms
from domainbed_fair.diagnostics import timing
from domainbed_fair.diagnostics.timing import BATCH, COLUMNS, DOMAINS, ROWS
from domainbed_fair.lib.job_args import JobArgs
from domainbed_fair.readers import synthetic
from domainbed_fair.reporting.tables import Cell, Grid
from domainbed_fair.sweeps import machine
from domainbed_fair.training.jobs import Job, Pairing

SAME_NETWORK = {"batch_size": BATCH, "quantile_bins": 0}  # as the bare loop and DomainBed have
SMALL_CNN = {"backbone": "small_cnn", "image_size": 28, "batch_size": 32}
ROLES = {"label": "label", "sensitive": "group", "domain": "site"}
TRIALS = 6
SOURCES, ROWS_A_STEP = (10, 100), 1000


class Benchmark:
    def __init__(self, folder: Path, names: Sequence[str] | None, scale: float, device: str) -> None:
        self.folder, self.names, self.scale, self.device = folder, names or algorithms.BUILT_IN, scale, device
        self.steps, self.table_sizes, self.image_counts = (
            self._scaled(1000) + 1,
            self._sizes(ROWS),
            self._sizes(1000),
        )
        os.environ["DOMAINBED_FAIR_CACHE"] = str(folder / "cache")
        torch.optim.Adam([torch.zeros(1)])  # so that forked measurements start warm

    def sweep(self) -> Grid:
        cpus, jobs = machine.usable_cpus(), TRIALS * DOMAINS
        title = f"{jobs} ERM jobs of {self.steps:,} steps, start-up included"
        grid = Grid(title, ["Rows", "seconds", "a job", "bare loop", "ratio", "peak MB"])
        grid.notes = [f"The bare loop is timed warm, with a copy on each of {cpus} cores."]
        for rows in self.table_sizes:
            seconds, memory = self._launch(
                rows, f"sweep{rows}", n_trials=TRIALS, hparams=json.dumps(SAME_NETWORK)
            )
            copies = timing.apart(timing.bare_loop, rows, self.steps, copies=cpus)
            bare = max(times[0] for times, _ in copies) / cpus
            grid.rows.append(
                _cells(f"{rows:,}", seconds, seconds / jobs, bare, seconds / jobs / bare, memory)
            )
        return grid

    def tables(self) -> Grid:
        inputs = {rows: self._table(rows) for rows in self.table_sizes}
        return self._algorithms("a table", inputs, SAME_NETWORK, self._scaled(100, 2))

    def domains(self) -> Grid:
        """Both sizes have the same rows in all, and the same rows a step."""
        grid = Grid(
            f"Milliseconds a step on one core, with {ROWS_A_STEP:,} rows a step",
            ["Algorithm", *(f"{count} sources" for count in SOURCES), "ratio"],
        )
        steps = self._scaled(100, 2)
        for name in (name for name in self.names if algorithms.get_algorithm_class(name).ITERATIVE):
            times = []
            for sources in SOURCES:
                args = self._table(max(self.table_sizes[0], 40 * SOURCES[-1]), sources + 1)
                if job := _job(name, args, {"batch_size": ROWS_A_STEP // sources}, steps):
                    times.append(
                        1000 * timing.apart(timing.time_algorithm, job, self.folder / job.id)[0][0][0]
                    )
            grid.rows += [_cells(name, *times, times[1] / times[0])] if times else []
        return grid

    def images(self) -> Grid:
        inputs = {rows: self._images(rows) for rows in self.image_counts}
        return self._algorithms("28-pixel images", inputs, SMALL_CNN, self._scaled(10, 2))

    def loading(self) -> Grid:
        grid = Grid("From files to the first step", ["Input", "seconds", "peak MB"])
        inputs = {f"CSV of {rows:,} × {COLUMNS}": self._table(rows) for rows in self._sizes(100_000)}
        for rows, state in itertools.product(self.image_counts, ("first time", "cached")):
            hparams = json.dumps(SMALL_CNN | {"image_size": 64})
            inputs[f"{rows:,} images, {state}"] = dataclasses.replace(self._images(rows), hparams=hparams)
        for title, args in inputs.items():
            (seconds,), memory = timing.apart(timing.time_loading, args)[0]
            grid.rows.append(_cells(title, seconds, memory))
        return grid

    def commands(self) -> Grid:
        found = {"sweep --help": _command("sweep --help")}
        model, scores, page = (self.folder / name for name in ("model", "scores.csv", "report.html"))
        for rows in self.table_sizes:
            table, sweep = self._table(rows).dataset, self.folder / f"one{rows}"
            self._launch(rows, sweep.name, n_trials=1)
            chosen = {"input_dir": sweep, "algorithm": "ERM", "test_env": 0}
            found[f"export, {rows:,} rows"] = _command("export", **chosen, output=model)
            found[f"predict, {rows:,} rows"] = _command("predict", model=model, input=table, output=scores)
            found[f"describe, {rows:,} rows"] = _command("describe", dataset=table, **ROLES)
        for runs in self._scaled(100, 5), self._scaled(10_000, 5):
            copies = timing.copied_runs(sweep, self.folder / f"runs{runs}", runs)
            found[f"collect_results, {runs:,} runs"] = _command("collect_results", input_dir=copies)
            found[f"with --html, {runs:,} runs"] = _command("collect_results", input_dir=copies, html=page)
            found[f"sweep pack, {runs:,} runs"] = _command("sweep pack", output_dir=copies)
        for jobs in self._sizes(5000):
            shape = {"n_trials": 5, "n_hparams": jobs // (5 * DOMAINS), "command_launcher": "builtins:id"}
            found[f"planning {jobs:,} jobs"] = self._launch(self.table_sizes[0], f"plan{jobs}", **shape)
            found[f"sweep status, {jobs:,} jobs"] = _command(
                "sweep status", output_dir=self.folder / f"plan{jobs}"
            )
        lines = [_cells(title, *figures) for title, figures in found.items()]
        return Grid("Commands, start-up included", ["Command", "seconds", "peak MB"], lines)

    def _algorithms(
        self, title: str, inputs: dict[int, JobArgs], hparams: dict[str, Any], steps: int
    ) -> Grid:
        columns = [f"{name}, {size:,} rows" for size in inputs for name in ("step", "first stage", "MB")]
        grid = Grid(f"Milliseconds a step on one core, on {title}", ["Algorithm", *columns])
        grid.notes = ["A first stage's time includes its set-up and its quality report."]
        for name in self.names:
            if not algorithms.get_algorithm_class(name).ITERATIVE:
                grid.notes.append(f"{name} takes no steps.")
                continue
            figures: list[Any] = []
            for args in inputs.values():
                if job := _job(name, args, hparams, steps):
                    (step, stage), memory = timing.apart(timing.time_algorithm, job, self.folder / job.id)[0]
                    has_stage = "pretrain_steps" in job.hparams
                    figures += [1000 * step, 1000 * stage / steps if has_stage else None, memory]
            grid.rows += [_cells(name, *figures)] if figures else []
        return grid

    def _table(self, rows: int, domains: int = DOMAINS) -> JobArgs:
        path = self.folder / f"table{rows}-{domains}.csv"
        if not path.exists():
            timing.apart(timing.write_table, path, rows, domains)
        return JobArgs(dataset=str(path), device=self.device, **synthetic.TABLE_FLAGS)

    def _images(self, rows: int) -> JobArgs:
        path = self.folder / f"images{rows}" / "images.csv"
        if not path.exists():
            synthetic.write_images(synthetic.biased_frame(rows, domains=DOMAINS), path.parent, 28)
        return JobArgs(dataset=str(path), image="image", device=self.device, **synthetic.TABLE_FLAGS)

    def _launch(self, rows: int, name: str, **flags: Any) -> tuple[float, timing.Megabytes]:
        data = {"datasets": self._table(rows).dataset, "output_dir": self.folder / name, **ROLES}
        defaults = {"algorithms": "ERM", "n_hparams": 1, "steps": self.steps, "device": self.device}
        return _command("sweep launch --single_test_envs --skip_confirmation", **data | defaults | flags)

    def _scaled(self, size: int, least: int = 1) -> int:
        return max(round(size * self.scale), least)

    def _sizes(self, small: int) -> tuple[int, int]:
        return self._scaled(small, 100), 10 * self._scaled(small, 100)


def _job(name: str, args: JobArgs, hparams: dict[str, Any], steps: int) -> Job | None:
    """None if the algorithm does not take this data."""
    lengths = {"hparams": hparams | {"pretrain_steps": steps}, "steps": steps + 1, "checkpoint_freq": steps}
    pairing = Pairing(JobArgs.of(vars(args) | lengths | {"algorithm": name}))
    pairing.load_data()
    return None if pairing.unsupported([0]) else pairing.job((0,), 0, 0, None)


def _command(words: str, **flags: Any) -> tuple[float, timing.Megabytes]:
    command = [sys.executable, "-m", "domainbed_fair", *words.split()]
    command += [f"--{name}={value}" for name, value in flags.items()]
    return timing.time_command(command)


def _cells(*values: Any) -> list[Cell]:
    known = ("-" if value is None else value for value in values)
    return [Cell.of(f"{value:.2f}" if isinstance(value, float) else str(value)) for value in known]
