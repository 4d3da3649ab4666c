"""The benchmark. Every measurement has a process of its own, whose peak memory is reported with it."""

import dataclasses
import itertools
import json
import multiprocessing
import os
import resource
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import orjson
import torch
import torch.nn.functional as F

from domainbed_fair import algorithms, networks
from domainbed_fair.lib import devices, machine, synthetic
from domainbed_fair.lib.job_args import JobArgs
from domainbed_fair.lib.job_folders import DONE, RESULTS
from domainbed_fair.lib.jobs import Pairing, plan_job
from domainbed_fair.lib.records import read_records
from domainbed_fair.reporting.tables import Cell, Grid
from domainbed_fair.training import Training

ROWS, COLUMNS, DOMAINS, BATCH = 42_361, 51, 5, 128
SAME_NETWORK = {"batch_size": BATCH, "quantile_bins": 0}  # as the bare loop and DomainBed have
TABLE_FLAGS = ["--label", "label", "--sensitive", "group", "--domain", "site"]


class Benchmark:
    def __init__(self, folder: Path, names: Sequence[str] | None, scale: float, device: str) -> None:
        self.folder, self.names, self.scale, self.device = folder, names or algorithms.BUILT_IN, scale, device
        os.environ["DOMAINBED_FAIR_CACHE"] = str(folder / "cache")
        torch.optim.Adam([torch.zeros(1)])  # so that forked measurements start warm

    def sweep(self) -> Grid:
        cpus, steps = machine.usable_cpus(), self._scaled(1000) + 1
        grid = Grid(
            f"ERM sweeps of {steps:,} steps a job, start-up included",
            ["Rows", "jobs", "seconds", "a job", "bare loop", "ratio", "peak MB"],
        )
        for rows, trials in (self._scaled(ROWS, 200), 6), (self._scaled(10 * ROWS, 200), 6):
            flags = [
                "--algorithms",
                "ERM",
                "--n_trials",
                trials,
                "--steps",
                steps,
                "--hparams",
                json.dumps(SAME_NETWORK),
            ]
            seconds, memory = self._command(*self._launch(rows, f"sweep{rows}"), *flags)
            bare, jobs = (
                max(times[0] for times, _ in _apart(_bare_loop, rows, steps, copies=cpus)) / cpus,
                trials * DOMAINS,
            )
            grid.rows.append(
                _cells(f"{rows:,}", jobs, seconds, seconds / jobs, bare, seconds / jobs / bare, memory)
            )
        grid.notes = [
            f"The bare loop's figure is its warm time for one job with all {cpus} cores busy, over {cpus}."
        ]
        return grid

    def tables(self) -> Grid:
        sizes = self._scaled(ROWS, 200), self._scaled(10 * ROWS, 200)
        return self._algorithms("a table", [self._table(rows) for rows in sizes], sizes, SAME_NETWORK, 100)

    def images(self) -> Grid:
        sizes = self._scaled(1000, 100), self._scaled(10_000, 100)
        hparams = {"backbone": "small_cnn", "image_size": 28, "batch_size": 32}
        return self._algorithms("28-pixel images", [self._images(rows) for rows in sizes], sizes, hparams, 10)

    def loading(self) -> Grid:
        grid = Grid("From files to the first step", ["Input", "seconds", "peak MB"])
        inputs = [
            (f"CSV of {rows:,} × {COLUMNS}", self._table(rows))
            for rows in (self._scaled(100_000, 200), self._scaled(1_000_000, 200))
        ]
        for rows in self._scaled(1000, 100), self._scaled(10_000, 100):
            args = dataclasses.replace(
                self._images(rows), hparams='{"backbone": "small_cnn", "image_size": 64}'
            )
            inputs += [(f"{rows:,} images, {state}", args) for state in ("first time", "cached")]
        for title, args in inputs:
            (seconds,), memory = _apart(_time_loading, args)[0]
            grid.rows.append(_cells(title, seconds, memory))
        return grid

    def commands(self) -> Grid:
        grid = Grid("Commands, start-up included", ["Command", "seconds", "peak MB"])

        def add(title: str, *command: Any) -> None:
            grid.rows.append(_cells(title, *self._command(*command)))

        add("sweep --help", "sweep", "--help")
        for rows in self._scaled(ROWS, 200), self._scaled(10 * ROWS, 200):
            table, sweep, model = self._table(rows).dataset, self.folder / f"one{rows}", self.folder / "model"
            self._command(
                *self._launch(rows, sweep.name),
                "--algorithms",
                "ERM",
                "--n_trials",
                1,
                "--steps",
                self._scaled(1000) + 1,
            )
            add(
                f"export, {rows:,} rows",
                "export",
                "--input_dir",
                sweep,
                "--algorithm",
                "ERM",
                "--test_env",
                0,
                "--output",
                model,
            )
            add(
                f"predict, {rows:,} rows",
                "predict",
                "--model",
                model,
                "--input",
                table,
                "--output",
                self.folder / "scores.csv",
            )
            add(f"describe, {rows:,} rows", "describe", "--dataset", table, *TABLE_FLAGS)
        for runs in self._scaled(100, 5), self._scaled(10_000, 5):
            copies = _copied_runs(sweep, self.folder / f"runs{runs}", runs)
            add(f"collect_results, {runs:,} runs", "collect_results", "--input_dir", copies)
            add(
                f"collect_results --html, {runs:,} runs",
                "collect_results",
                "--input_dir",
                copies,
                "--html",
                self.folder / "report.html",
            )
            add(f"sweep pack, {runs:,} runs", "sweep", "pack", "--output_dir", copies)
        for jobs in self._scaled(5000, 50), self._scaled(50_000, 50):
            launch = self._launch(self._scaled(ROWS, 200), f"plan{jobs}")
            flags = [
                "--algorithms",
                "ERM",
                "IRM",
                "--n_trials",
                5,
                "--n_hparams",
                jobs // 50,
                "--command_launcher",
                "builtins:len",
            ]
            add(f"planning {jobs:,} jobs", *launch, *flags)
            add(
                f"sweep status, {jobs:,} jobs", "sweep", "status", "--output_dir", self.folder / f"plan{jobs}"
            )
        return grid

    def _algorithms(
        self, title: str, inputs: Sequence[JobArgs], sizes: Sequence[int], hparams: dict[str, Any], steps: int
    ) -> Grid:
        columns = [
            f"{name}, {size:,} rows" for size in sizes for name in ("step", "first-stage step", "peak MB")
        ]
        grid = Grid(f"Milliseconds on one core, on {title}", ["Algorithm", *columns])
        grid.notes = ["A first stage's time includes its set-up and its quality report."]
        steps = self._scaled(steps, 2)
        rows: dict[str, list[Any]] = {name: [name] for name in self.names}
        for args in inputs:
            for name in self.names:
                overrides = json.dumps(hparams | {"pretrain_steps": steps})
                pairing = Pairing(
                    dataclasses.replace(
                        args, algorithm=name, hparams=overrides, steps=steps + 1, checkpoint_freq=steps
                    )
                )
                pairing.load_data()
                if not pairing.unsupported([0]):
                    (step, stage), memory = _apart(
                        _time_algorithm, pairing.job((0,), 0, 0, None), self.folder / name
                    )[0]
                    rows[name] += [
                        1000 * step,
                        1000 * stage / steps if "pretrain_steps" in pairing.overrides else "-",
                        memory,
                    ]
        grid.rows = [_cells(*row) for row in rows.values() if len(row) > 1]
        return grid

    def _table(self, rows: int) -> JobArgs:
        path = self.folder / f"table{rows}.csv"
        if not path.exists():
            _apart(_write_table, path, rows)
        return JobArgs(dataset=str(path), device=self.device, **synthetic.TABLE_FLAGS)

    def _images(self, rows: int) -> JobArgs:
        path = self.folder / f"images{rows}" / "images.csv"
        if not path.exists():
            synthetic.write_images(synthetic.biased_frame(rows, domains=DOMAINS), path.parent, 28)
        return JobArgs(dataset=str(path), image="image", device=self.device, **synthetic.TABLE_FLAGS)

    def _launch(self, rows: int, name: str) -> list[Any]:
        flags = ["--n_hparams", 1, "--single_test_envs", "--skip_confirmation", "--device", self.device]
        return [
            "sweep",
            "launch",
            "--datasets",
            self._table(rows).dataset,
            *TABLE_FLAGS,
            *flags,
            "--output_dir",
            self.folder / name,
        ]

    def _command(self, name: str, *flags: Any) -> tuple[float, int]:
        (seconds,), memory = _apart(
            _time_command, [sys.executable, "-m", f"domainbed_fair.scripts.{name}", *map(str, flags)]
        )[0]
        return seconds, memory

    def _scaled(self, size: int, least: int = 1) -> int:
        return max(round(size * self.scale), least)


def _apart(
    function: Callable[..., Sequence[float]], *arguments: Any, copies: int = 1
) -> list[tuple[Sequence[float], int]]:
    """What each of several simultaneous calls returns, and its peak memory in MB."""
    with ProcessPoolExecutor(copies, multiprocessing.get_context("fork")) as pool:
        return [
            call.result()
            for call in [pool.submit(_with_peak_memory, function, *arguments) for _ in range(copies)]
        ]


def _with_peak_memory(
    function: Callable[..., Sequence[float]], *arguments: Any
) -> tuple[Sequence[float], int]:
    torch.set_num_threads(1)
    result = function(*arguments)
    peak = (
        resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
        or resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    )
    return result, peak >> (20 if sys.platform == "darwin" else 10)


def _time_command(command: list[str]) -> list[float]:
    started = time.perf_counter()
    subprocess.run(command, check=True, capture_output=True)
    return [time.perf_counter() - started]


def _time_loading(args: JobArgs) -> list[float]:
    started = time.perf_counter()
    Training(plan_job(args))
    return [time.perf_counter() - started]


def _time_algorithm(job: Any, cache: Path) -> list[float]:
    os.environ["DOMAINBED_FAIR_CACHE"] = str(cache)  # so that no other algorithm has trained its first stage
    devices.keep_freed_memory()
    training = Training(job)
    started = time.perf_counter()
    training.algorithm.prepare(training.train)
    first_stage = time.perf_counter() - started
    return [list(training.run())[-1]["step_time"], first_stage]


def _bare_loop(rows: int, steps: int) -> list[float]:
    """The same network, batch, steps and checkpoints in plain PyTorch, with accuracy as the only metric."""
    x, y = torch.randn(rows, COLUMNS), torch.randint(2, (rows,))
    network = torch.nn.Sequential(networks.perceptron(COLUMNS, 64, 64, 64), torch.nn.Linear(64, 2))
    optimizer, started = torch.optim.Adam(network.parameters()), time.perf_counter()
    for step in range(steps):
        batch = torch.randint(rows, ((DOMAINS - 1) * BATCH,))
        optimizer.zero_grad()
        F.cross_entropy(network(x[batch]), y[batch]).backward()
        optimizer.step()
        if step % 100 == 0:
            with torch.no_grad():
                for part, labels in zip(x.split(4096), y.split(4096), strict=True):
                    (network(part).argmax(1) == labels).float().mean().item()
    return [time.perf_counter() - started]


def _write_table(path: Path, rows: int) -> list[float]:
    import pyarrow as pa
    import pyarrow.csv

    pyarrow.csv.write_csv(pa.Table.from_pandas(synthetic.biased_frame(rows, COLUMNS, 0, DOMAINS)), path)
    return []


def _copied_runs(sweep: Path, folder: Path, count: int) -> Path:
    """Real records under other names: up to 20 algorithms, 5 trials, and as many draws as it takes."""
    originals = [read_records(path) for path in sorted(sweep.glob(f"*/{RESULTS}"))]
    places = itertools.product(range(count), ["ERM", *(f"Copy{n}" for n in range(19))], range(5), originals)
    for index, (draw, name, trial, records) in enumerate(itertools.islice(places, count)):
        changes = {
            "job": str(index),
            "algorithm": name,
            "args": records[0]["args"] | {"hparams_seed": draw, "trial_seed": trial},
        }
        (folder / str(index)).mkdir(parents=True)
        (folder / str(index) / RESULTS).write_bytes(
            b"\n".join(orjson.dumps(record | changes) for record in records)
        )
        (folder / str(index) / DONE).touch()
    return folder


def _cells(*values: Any) -> list[Cell]:
    return [Cell.of(f"{value:.2f}" if isinstance(value, float) else str(value)) for value in values]
