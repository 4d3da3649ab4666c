import multiprocessing
import os
import random
import signal
import time

import psutil
import pytest
import torch
from helpers import comparable_records, launch, run, succeed

from domainbed_fair.optim import checkpoints

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork")


def start(command):
    """The launch, as a process group of its own."""

    def main():
        os.setsid()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        os._exit(run(*command).code)

    process = multiprocessing.get_context("fork").Process(target=main)
    process.start()
    return process


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def logs(folder):
    return "".join(path.read_text() for path in folder.glob("*/out.txt"))


def test_a_sweep_killed_at_random_moments_ends_with_the_same_records(table, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "SHORTEST_INTERVAL", 0.02)
    monkeypatch.setattr(checkpoints, "INTERVAL_PER_SAVING_TIME", 3)
    hparams = {"pretrain_steps": 300, "batch_size": 32, "mlp_dropout": 0.1}
    flags = [
        "--algorithms",
        "Mixup",
        "FEDORA",
        "FTCS",
        "DANN",
        "IRM",
        "--steps",
        400,
        "--checkpoint_freq",
        20,
    ]
    flags += ["--hparams", hparams, "--test_envs", 0, 1, "--workers", 2]

    monkeypatch.setenv("DOMAINBED_FAIR_CACHE", str(tmp_path / "cache of whole"))
    started = time.monotonic()
    succeed(*launch(table, tmp_path / "whole", *flags))
    duration = time.monotonic() - started

    monkeypatch.setenv("DOMAINBED_FAIR_CACHE", str(tmp_path / "cache of killed"))
    rng, kills = random.Random(0), 0
    while True:
        process = start(launch(table, tmp_path / "killed", *flags))
        # Lives grow longer, so that a slow machine finishes too.
        process.join(rng.uniform(0.005, 0.04) * duration * 1.05 ** max(kills - 20, 0))
        if not process.is_alive():
            break
        os.killpg(process.pid, signal.SIGKILL) if os.getpgid(process.pid) == process.pid else process.kill()
        process.join()
        kills += 1
    assert process.exitcode == 0 and kills >= 20
    assert "Resuming Transformation at step" in logs(tmp_path / "killed") and "Resuming at step" in logs(
        tmp_path / "killed"
    )
    assert comparable_records(tmp_path / "killed") == comparable_records(tmp_path / "whole")
    killed, whole = (
        {path.relative_to(folder): path.read_bytes() for path in folder.glob("*/*.safetensors")}
        for folder in (tmp_path / "killed", tmp_path / "whole")
    )
    assert killed == whole != {}
    assert not list(tmp_path.rglob("*checkpoint*")) and not list(tmp_path.rglob(".partial*"))


def test_two_launches_share_the_work(table, tmp_path, monkeypatch):
    monkeypatch.setenv("DOMAINBED_FAIR_CACHE", str(tmp_path / "cache"))
    flags = [
        "--algorithms",
        "FEDORA",
        "FEDORA_NoFair",
        "--test_envs",
        0,
        "--n_hparams",
        2,
        "--hparams",
        {"pretrain_steps": 60},
    ]
    processes = [start(launch(table, tmp_path / "out", *flags)) for _ in range(2)]
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0, 0]
    assert (
        logs(tmp_path / "out").count("holding out") == 4
        and logs(tmp_path / "out").count("Trained Transformation") == 1
    )


@pytest.mark.parametrize("how", ["Ctrl-C", "the launcher alone is killed"])
def test_no_worker_outlives_the_launch(table, tmp_path, how):
    process = start(launch(table, tmp_path, "--steps", 10**7, "--workers", 2))
    wait_until(lambda: logs(tmp_path).count("step     0") == 2)
    workers = psutil.Process(process.pid).children()
    assert "2 running" in succeed("sweep", "status", "--output_dir", tmp_path)
    assert "Left out: 4 unfinished jobs" in succeed("collect_results", "--input_dir", tmp_path)
    os.killpg(process.pid, signal.SIGINT) if how == "Ctrl-C" else process.kill()
    process.join()
    wait_until(lambda: not any(worker.is_running() and worker.status() != "zombie" for worker in workers))
    assert process.exitcode == (130 if how == "Ctrl-C" else -9)
    assert "0 running, 0 failed, 4 waiting" in succeed("sweep", "status", "--output_dir", tmp_path)


def test_a_damaged_checkpoint_is_passed_over(tmp_path):
    checkpoint = checkpoints.Checkpoint(tmp_path, torch.device("cpu"))
    checkpoint.due = 0
    checkpoint.save_if_due(torch.nn.Linear(2, 2), 7)
    assert checkpoint.load()["step"] == 7
    (path,) = tmp_path.iterdir()
    path.write_bytes(path.read_bytes()[:-1] + b"!")
    assert checkpoint.load() is None
