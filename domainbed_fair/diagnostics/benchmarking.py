"""The benchmark's tables."""

import dataclasses
import functools
import importlib.util
import itertools
import json
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from domainbed_fair import algorithms
from domainbed_fair.diagnostics import timing
from domainbed_fair.diagnostics.timing import BATCH, COLUMNS, DOMAINS, ROWS
from domainbed_fair.diagnostics.workbench import ROLES, Cost, Workbench, command
from domainbed_fair.lib.job_args import JobArgs
from domainbed_fair.reporting.tables import Cell, Grid
from domainbed_fair.sweeps import machine
from domainbed_fair.training.jobs import Job, Pairing

SAME_NETWORK = {"batch_size": BATCH, "quantile_bins": 0}  # as the bare loop and DomainBed have
SMALL_CNN = {"backbone": "small_cnn", "image_size": 28, "batch_size": 32}
DOMAINBEDS_CNN = SMALL_CNN | {"backbone": "mnist_cnn"}  # its network for MNIST
RESNET: dict[str, Any] = {
    "backbone": "resnet50",
    "backbone_weights": "random",
    "image_size": 224,
    "batch_size": 32,
}
PRECISIONS = "bfloat16", "float32"
DOMAINBEDS = ("ERM", "IRM", "GroupDRO", "Mixup", "MLDG", "CORAL", "MMD", "DANN", "CDANN")
TRIALS = 6
PARITY_BOUNDS = (0.002, 0.005, 0.01, 0.015, 0.02, 0.03, 0.04, 0.06, 0.08, 0.1)
SOURCES, ROWS_A_STEP = (10, 100), 1000


class Benchmark:
    def __init__(self, bench: Workbench, names: Sequence[str] | None, data_dir: str | None) -> None:
        self.bench, self.names, self.data_dir = bench, names or algorithms.BUILT_IN, data_dir
        self.folder, self.steps = bench.folder, bench.steps
        self.table_sizes, self.image_counts = bench.sizes(ROWS), bench.sizes(1000)

    def sweep(self) -> Grid:
        cpus, jobs = machine.usable_cpus(), TRIALS * DOMAINS
        title = f"{jobs} ERM jobs of {self.steps:,} steps, start-up included"
        grid = Grid(title, ["Rows", "seconds", "a job", "bare loop", "ratio", "peak MB"])
        grid.notes = [f"The bare loop is timed warm, with a copy on each of {cpus} cores."]
        for rows in self.table_sizes:
            seconds, memory = self.bench.launch_on_a_table(
                rows, f"sweep{rows}", n_trials=TRIALS, hparams=json.dumps(SAME_NETWORK)
            )
            copies = timing.apart(timing.bare_loop, rows, self.steps, copies=cpus)
            bare = max(times[0] for times, _ in copies) / cpus
            grid.rows.append(
                _cells(f"{rows:,}", seconds, seconds / jobs, bare, seconds / jobs / bare, memory)
            )
        return grid

    def tables(self) -> Grid:
        inputs = {rows: self.bench.table(rows) for rows in self.table_sizes}
        return self._algorithms("a table", inputs, SAME_NETWORK, self.bench.scaled(100, 2))

    def domains(self) -> Grid:
        """Both sizes have the same rows in all, and the same rows a step."""
        grid = Grid(
            f"Milliseconds a step on one core, with {ROWS_A_STEP:,} rows a step",
            ["Algorithm", *(f"{count} sources" for count in SOURCES), "ratio"],
        )
        steps = self.bench.scaled(100, 2)
        for name in (name for name in self.names if algorithms.get_algorithm_class(name).ITERATIVE):
            times = []
            for sources in SOURCES:
                args = self.bench.table(max(self.table_sizes[0], 40 * SOURCES[-1]), sources + 1)
                if job := _job(name, args, {"batch_size": ROWS_A_STEP // sources}, steps):
                    times.append(
                        1000 * timing.apart(timing.time_algorithm, job, self.folder / job.id)[0][0][0]
                    )
            grid.rows += [_cells(name, *times, times[1] / times[0])] if times else []
        return grid

    def precision(self) -> Grid:
        grid = Grid(
            "ERM with mnist_cnn on one core, 128 images a step", ["Precision", "ms a step", "peak MB"]
        )
        for precision in PRECISIONS:
            hparams = DOMAINBEDS_CNN | {"precision": precision}
            if job := _job("ERM", self.bench.images(self.image_counts[0]), hparams, self.bench.scaled(20, 2)):
                (step, _), memory = timing.apart(timing.time_algorithm, job, self.folder / job.id)[0]
                grid.rows.append(_cells(precision, 1000 * step, memory))
        return grid

    def images(self) -> Grid:
        inputs = {rows: self.bench.images(rows) for rows in self.image_counts}
        return self._algorithms("28-pixel images", inputs, SMALL_CNN, self.bench.scaled(10, 2))

    def loading(self) -> Grid:
        grid = Grid("From files to the first step", ["Input", "seconds", "peak MB"])
        inputs = {
            f"CSV of {rows:,} × {COLUMNS}": self.bench.table(rows) for rows in self.bench.sizes(100_000)
        }
        for rows, state in itertools.product(self.image_counts, ("first time", "cached")):
            hparams = json.dumps(SMALL_CNN | {"image_size": 64})
            inputs[f"{rows:,} images, {state}"] = dataclasses.replace(
                self.bench.images(rows), hparams=hparams
            )
        for title, args in inputs.items():
            (seconds,), memory = timing.apart(timing.time_loading, args)[0]
            grid.rows.append(_cells(title, seconds, memory))
        return grid

    def domainbed(self) -> Grid:
        """The sweeps that docs/speed.md sets beside DomainBed's. ResNet-50 would take a CPU an hour."""
        bench, shared = self.bench, [name for name in DOMAINBEDS if name in self.names]
        launches: dict[str, Callable[[], Cost]] = {
            "DomainBed's algorithms on a table": lambda: bench.launch_on_a_table(
                ROWS, "shared", algorithms=shared, n_trials=1, hparams=json.dumps(SAME_NETWORK)
            )
        }
        jobs = {"a small network": (bench.images(self.image_counts[1]), DOMAINBEDS_CNN)}
        if bench.device != "cpu":
            jobs["ResNet-50"] = bench.images(bench.scaled(2000, 100), RESNET["image_size"]), RESNET
        for (title, (images, hparams)), precision in itertools.product(jobs.items(), PRECISIONS):
            name = f"ERM with {title}, in {precision}"
            launches[name] = functools.partial(
                self._image_job, name, images, hparams | {"precision": precision}
            )
        return self._whole_sweeps(launches)

    def experiments(self) -> Grid:
        bench = self.bench
        on_adult = functools.partial(bench.launch, datasets="Adult", n_trials=1)
        launches = {
            "The quick start": lambda: command(
                "sweep launch", output_dir=self.folder / "quick", device=bench.device
            ),
            "FEDORA on Adult, three draws": lambda: on_adult("fedora", algorithms="FEDORA", n_hparams=3),
            "Every algorithm on Adult, one domain": lambda: on_adult(
                "all", algorithms=[*self.names], test_envs=0
            ),
        }
        if self.data_dir and Path(self.data_dir, "MNIST").exists():
            digits = {"datasets": "ccMNIST", "data_dir": self.data_dir, "test_envs": "B", "steps": None}
            launches["FEDORA on ccMNIST"] = lambda: bench.launch(
                "digits", algorithms="FEDORA", n_trials=1, **digits
            )
        return self._whole_sweeps(launches)

    def _whole_sweeps(self, launches: Mapping[str, Callable[[], Cost]]) -> Grid:
        grid = Grid("Whole sweeps, each from an empty cache", ["Sweep", "seconds", "peak MB"])
        for title, launch in launches.items():
            self.bench.empty_the_cache()
            grid.rows.append(_cells(title, *launch()))
        return grid

    def _image_job(self, name: str, images: JobArgs, hparams: dict[str, Any]) -> Cost:
        steps = self.bench.scaled(300, 2)
        return self.bench.launch(
            name,
            datasets=images.dataset,
            image=images.image,
            hparams=json.dumps(hparams),
            **{"n_trials": 1, "test_envs": 0, "steps": steps + 1, "checkpoint_freq": steps, **ROLES},
        )

    def frontier(self) -> Grid:
        grid = Grid("On one core, without loading or evaluation", ["Table", "fit", "seconds", "peak MB"])
        fits: dict[str, list[dict[str, Any]]] = {"FEDORAPlus, every level": [{"algorithm": "FEDORAPlus"}]}
        if importlib.util.find_spec("fairlearn"):
            fits["Fairlearn, one level"] = [{"algorithm": "Fairlearn"}]
            fits["Fairlearn, ten levels"] = [
                {"algorithm": "Fairlearn", "hparams": {"parity_bound": bound}} for bound in PARITY_BOUNDS
            ]
        for table, title in itertools.product(["Adult", "ACSIncome"] if self.data_dir else ["Adult"], fits):
            data = {"dataset": table, "data_dir": self.data_dir, "test_envs": [1]}
            costs = [timing.apart(timing.time_fit, JobArgs.of(data | fit))[0] for fit in fits[title]]
            grid.rows.append(_cells(table, title, sum(times[0] for times, _ in costs), costs[0][1]))
        return grid

    def wide(self) -> Grid:
        bench, steps = self.bench, self.bench.scaled(100, 2)
        tables = {}
        for columns in bench.sizes(500, 4):
            tables[f"{columns:,} numeric columns"] = bench.table(bench.scaled(10_000, 500), numeric=columns)
        for rows in bench.sizes(100_000, 5000):
            tables[f"{rows:,} rows with codes"] = bench.table(
                rows, numeric=10, categories=bench.scaled(5000, 5)
            )
        grid = Grid("`train`, start-up included", ["Table", "algorithm", "seconds", "peak MB"])
        grid.notes = [f"ERM takes {steps} steps."]
        for (title, args), name in itertools.product(tables.items(), ("ERM", "FEDORAPlus")):
            job = {"algorithm": name, "test_envs": 0, "steps": steps, "device": bench.device}
            cost = command(
                "train", dataset=args.dataset, output_dir=self.folder / f"{name} {title}", **job, **ROLES
            )
            grid.rows.append(_cells(title, name, *cost))
        return grid

    def commands(self) -> Grid:
        found = {"sweep --help": command("sweep --help")}
        page = self.folder / "report.html"
        for rows in self.table_sizes:
            found |= {f"{title}, {rows:,} rows": cost for title, cost in self._commands_on(rows)}
        sweep = self.folder / f"ERM{self.table_sizes[0]}"
        for runs in self.bench.scaled(100, 5), self.bench.scaled(10_000, 5):
            copies = timing.copied_runs(sweep, self.folder / f"runs{runs}", runs)
            found[f"collect_results, {runs:,} runs"] = command("collect_results", input_dir=copies)
            found[f"with --html, {runs:,} runs"] = command("collect_results", input_dir=copies, html=page)
            found[f"sweep pack, {runs:,} runs"] = command("sweep pack", output_dir=copies)
        for jobs in self.bench.sizes(5000):
            shape = {"n_trials": 5, "n_hparams": jobs // (5 * DOMAINS), "command_launcher": "builtins:id"}
            found[f"planning {jobs:,} jobs"] = self.bench.launch_on_a_table(
                self.table_sizes[0], f"plan{jobs}", **shape
            )
            found[f"sweep status, {jobs:,} jobs"] = command(
                "sweep status", output_dir=self.folder / f"plan{jobs}"
            )
        lines = [_cells(title, *figures) for title, figures in found.items()]
        return Grid("Commands, start-up included", ["Command", "seconds", "peak MB"], lines)

    def _commands_on(self, rows: int) -> Iterator[tuple[str, Cost]]:
        table, one_row = self.bench.table(rows).dataset, self.bench.table(1).dataset
        model, scores = self.folder / "model.safetensors", self.folder / "scores.csv"
        for name in "ERM", "FEDORAPlus":
            self.bench.launch_on_a_table(rows, f"{name}{rows}", algorithms=name, n_trials=1, test_envs=0)
            chosen = {"input_dir": self.folder / f"{name}{rows}", "algorithm": name, "test_env": 0}
            yield f"export {name}", command("export", **chosen, output=model)
            yield (
                f"predict one row with {name}",
                command("predict", model=model, input=one_row, output=scores),
            )
            yield f"predict with {name}", command("predict", model=model, input=table, output=scores)
        one_domain = self.bench.table(rows, domains=1).dataset
        in_python = f"import domainbed_fair; domainbed_fair.load_model({str(model)!r}).predict({table!r})"
        yield "the same in Python", timing.time_command([sys.executable, "-c", in_python])
        yield (
            "calibrate",
            command("calibrate", model=model, input=one_domain, output=self.folder / "local.safetensors"),
        )
        yield "audit", command("audit", input=table, score="x0", threshold=0.5, **ROLES)
        yield "describe", command("describe", dataset=table, **ROLES)

    def _algorithms(
        self, title: str, inputs: dict[int, JobArgs], hparams: dict[str, Any], steps: int
    ) -> Grid:
        names = "step", "first stage", "peak MB"
        columns = [f"{name} ({size:,})" for size in inputs for name in names]
        grid = Grid(f"Milliseconds a step on one core, on {title}", ["Algorithm", *columns])
        grid.notes = [
            "In brackets are the dataset's rows.",
            "A first stage, such as FEDORA's T, is timed with its set-up and its quality report.",
        ]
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


def _job(name: str, args: JobArgs, hparams: dict[str, Any], steps: int) -> Job | None:
    """None if the algorithm does not take this data."""
    lengths = {"hparams": hparams | {"pretrain_steps": steps}, "steps": steps + 1, "checkpoint_freq": steps}
    pairing = Pairing(JobArgs.of(vars(args) | lengths | {"algorithm": name}))
    pairing.load_data()
    return None if pairing.unsupported([0]) else pairing.job((0,), 0, 0, None)


def _cells(*values: Any) -> list[Cell]:
    known = ("-" if value is None else value for value in values)
    return [Cell.of(f"{value:.2f}" if isinstance(value, float) else str(value)) for value in known]
