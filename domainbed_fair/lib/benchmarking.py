"""The benchmark's tables."""

import dataclasses
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from domainbed_fair import algorithms
from domainbed_fair.lib import machine, synthetic, timing
from domainbed_fair.lib.job_args import JobArgs
from domainbed_fair.lib.jobs import Pairing
from domainbed_fair.lib.timing import BATCH, COLUMNS, DOMAINS, ROWS
from domainbed_fair.reporting.tables import Cell, Grid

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
                max(times[0] for times, _ in timing.apart(timing.bare_loop, rows, steps, copies=cpus)) / cpus,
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
            (seconds,), memory = timing.apart(timing.time_loading, args)[0]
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
            copies = timing.copied_runs(sweep, self.folder / f"runs{runs}", runs)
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
                    (step, stage), memory = timing.apart(
                        timing.time_algorithm, pairing.job((0,), 0, 0, None), self.folder / name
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
            timing.apart(timing.write_table, path, rows)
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
        (seconds,), memory = timing.apart(
            timing.time_command, [sys.executable, "-m", f"domainbed_fair.scripts.{name}", *map(str, flags)]
        )[0]
        return seconds, memory

    def _scaled(self, size: int, least: int = 1) -> int:
        return max(round(size * self.scale), least)


def _cells(*values: Any) -> list[Cell]:
    return [Cell.of(f"{value:.2f}" if isinstance(value, float) else str(value)) for value in values]
