"""What the benchmark times, each in a process of its own, and the inputs that it is timed on."""

import importlib
import itertools
import multiprocessing
import os
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import orjson
import torch
import torch.nn.functional as F

from domainbed_fair import networks
from domainbed_fair.lib import devices
from domainbed_fair.lib.job_args import JobArgs
from domainbed_fair.readers import synthetic
from domainbed_fair.records.job_folders import DONE, RESULTS
from domainbed_fair.records.runs import read_records
from domainbed_fair.training.jobs import plan_job
from domainbed_fair.training.loop import Training

ROWS, COLUMNS, DOMAINS, BATCH = 42_361, 51, 5, 128
Megabytes = int | None  # None on Windows, which has no `resource` to ask


def apart(
    function: Callable[..., Sequence[float]], *arguments: Any, copies: int = 1
) -> list[tuple[Sequence[float], Megabytes]]:
    """What each of several simultaneous calls returns, and its peak memory in MB."""
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    with ProcessPoolExecutor(copies, context) as pool:
        return [
            call.result()
            for call in [pool.submit(_with_peak_memory, function, *arguments) for _ in range(copies)]
        ]


def _with_peak_memory(
    function: Callable[..., Sequence[float]], *arguments: Any
) -> tuple[Sequence[float], Megabytes]:
    torch.set_num_threads(1)
    if sys.platform == "win32":
        return function(*arguments), None
    import resource

    return function(*arguments), _megabytes(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)


def time_command(command: list[str]) -> tuple[float, Megabytes]:
    """Its seconds and peak memory. A small go-between starts it, as a child inherits its parent's peak."""
    if sys.platform == "win32":
        started = time.perf_counter()
        subprocess.run(command, check=True, capture_output=True)
        return time.perf_counter() - started, None
    go_between = (
        "import resource, subprocess, sys, time; started = time.perf_counter();"
        "subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL);"
        "print(time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    done = subprocess.run([sys.executable, "-c", go_between, *command], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr)
    seconds, peak = done.stdout.split()
    return float(seconds), _megabytes(int(peak))


def _megabytes(peak: int) -> int:
    return peak >> (20 if sys.platform == "darwin" else 10)


def time_loading(args: JobArgs) -> list[float]:
    started = time.perf_counter()
    Training(plan_job(args))
    return [time.perf_counter() - started]


def time_fit(args: JobArgs) -> list[float]:
    importlib.import_module("sklearn.ensemble")  # start-up is timed elsewhere
    training = Training(plan_job(args))
    return [list(training.run())[-1]["step_time"] * training.steps]


def time_algorithm(job: Any, cache: Path) -> list[float]:
    os.environ["DOMAINBED_FAIR_CACHE"] = str(cache)  # so that no other algorithm has trained its first stage
    devices.keep_freed_memory()
    training = Training(job)
    started = time.perf_counter()
    training.algorithm.prepare(training.train)
    first_stage = time.perf_counter() - started
    return [list(training.run())[-1]["step_time"], first_stage]


def bare_loop(rows: int, steps: int) -> list[float]:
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


def write_table(path: Path, rows: int, domains: int, numeric: int, categories: int) -> list[float]:
    """With `categories`, three more columns have that many each."""
    import pyarrow as pa
    import pyarrow.csv

    frame, rng = synthetic.biased_frame(rows, numeric, 0, domains), np.random.default_rng(0)
    for column in range(3 if categories else 0):
        frame[f"code{column}"] = np.char.add("c", rng.integers(categories, size=rows).astype(str))
    pyarrow.csv.write_csv(pa.Table.from_pandas(frame), path)
    return []


def copied_runs(sweep: Path, folder: Path, count: int) -> Path:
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
