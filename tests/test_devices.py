"""GPUs, clusters and other systems, through stand-ins."""

import ctypes
import re
import subprocess
import sys
import types

import pytest
import submitit
import torch
from helpers import comparable_records, launch, refusal, run, succeed

from domainbed_fair import command_launchers
from domainbed_fair.diagnostics import timing
from domainbed_fair.lib import devices, shell
from domainbed_fair.lib.errors import UserError
from domainbed_fair.readers import embedding
from domainbed_fair.sweeps import cards, machine, slurm, workers

pytestmark = pytest.mark.skipif(torch.cuda.device_count() > 0, reason="the stand-ins would meet a real GPU")

GB = 1 << 30
PLUGINS = """
import os
from domainbed_fair.algorithms import ERM

class Spoils(ERM):
    def objective(self, batch):
        os.environ["SPOILED"] = "yes"
        raise RuntimeError("CUDA error: device-side assert triggered")

class Sound(ERM):
    def objective(self, batch):
        assert "SPOILED" not in os.environ
        return super().objective(batch) | {"sees": int(os.environ["CUDA_VISIBLE_DEVICES"])}
"""


@pytest.fixture
def two_cards(monkeypatch):
    """They are counted, but no kernel runs on them."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "57, 59")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)


@pytest.fixture
def working_cards(two_cards, monkeypatch):
    """Kernels run. The list gets each card that is made current, and the device of each kernel."""
    calls, ones = [], torch.ones
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: calls.append(("current", str(device))))
    monkeypatch.setattr(torch, "ones", lambda n, device: calls.append(("kernel", str(device))) or ones(n))
    monkeypatch.setattr(torch.cuda, "is_tf32_supported", lambda: True)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    return calls


@pytest.fixture
def seats_of(table, tmp_path, two_cards, monkeypatch):
    """The card of each worker that a sweep of eight jobs would start."""
    monkeypatch.setattr(machine, "workers_for_cpus", lambda jobs: 16)

    def seats(*flags, free=80 * GB, exclusive=False, broken=()):
        def examine(gpu):
            if gpu in broken:
                raise UserError(f"GPU {gpu} cannot be used")
            return cards.Card(gpu, free, exclusive)

        def run_on_workers(jobs, seats):
            assert {job.args.device for job in jobs} == {"cuda"}
            found.extend(seat.gpu for seat in seats)
            return {}

        found = []
        monkeypatch.setattr(cards, "examine", examine)
        monkeypatch.setattr(command_launchers, "run_on_workers", run_on_workers)
        succeed(*launch(table, tmp_path, "--n_trials", 2, *flags))
        return found

    return seats


def test_auto_takes_a_card_only_if_a_kernel_runs(two_cards):
    assert devices.resolve_device("auto") == torch.device("cpu")
    with pytest.raises(UserError, match=r"GPU cannot be used: .+; give --device cpu"):
        devices.resolve_device("cuda")


def test_a_card_is_made_current_before_its_first_kernel(working_cards):
    assert devices.resolve_device("cuda:1") == torch.device("cuda:1")
    assert working_cards == [("current", "cuda:1"), ("kernel", "cuda:1")]


def test_records_name_the_precision_that_runs(working_cards):
    card = torch.device("cuda")
    assert devices.precision_used(card, bfloat16=False) == "tf32"
    assert devices.precision_used(torch.device("cpu"), bfloat16=False) == "float32"
    assert devices.resolve_device("auto") == card and not torch.backends.cudnn.allow_tf32
    assert devices.precision_used(card, bfloat16=False) == "float32"
    assert devices.precision_used(card, bfloat16=True) == "bfloat16"


def test_the_probe_says_why_a_card_cannot_be_used():
    with pytest.raises(UserError, match=r"GPU 57 cannot be used: .*(NVIDIA|CUDA)"):
        cards.examine("57")


def test_the_probe_reads_the_memory_and_the_compute_mode(monkeypatch):
    def attribute(mode, which, card):
        mode._obj.value = 3 if which == 20 else 0

    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(ctypes, "CDLL", lambda _: types.SimpleNamespace(cuDeviceGetAttribute=attribute))
    monkeypatch.setattr(cards, "PROBE", ["sh", "-c", f"echo $CUDA_VISIBLE_DEVICES {cards._compute_mode()}"])
    assert cards.examine("57") == cards.Card("57", free_bytes=57, exclusive=True)


def test_a_sweep_runs_on_forked_cpu_workers_if_the_card_is_too_old(table, tmp_path, two_cards, monkeypatch):
    monkeypatch.setattr(cards, "PROBE", ["sh", "-c", "echo no kernel image is available >&2; exit 1"])
    succeed(*launch(table, tmp_path / "auto", "--test_envs", 0))
    assert [records[0]["device"] for records in comparable_records(tmp_path / "auto").values()] == ["cpu"]
    outcome = run(*launch(table, tmp_path / "cuda", "--device", "cuda"))
    assert outcome.code == 2 and "no kernel image is available" in outcome.err


@pytest.mark.parametrize(("algorithm", "method"), [("ERM", "fork"), ("mine.py:Mine", "spawn")])
def test_cpu_workers_beside_a_card_are_forked_unless_planning_ran_a_users_class(two_cards, algorithm, method):
    job = types.SimpleNamespace(args=types.SimpleNamespace(algorithm=algorithm))
    assert workers._context([job], [workers.Seat()]).get_start_method() == method


def test_with_no_card_nothing_is_probed(table, tmp_path, monkeypatch):
    monkeypatch.delattr(cards, "examine")
    monkeypatch.delattr(devices, "start_gpu")
    succeed(*launch(table, tmp_path, "--test_envs", 0))
    assert "no device cuda" in refusal("train", "--dataset", "Adult", "--device", "cuda")
    assert "--device cpu" in refusal(*launch(table, tmp_path / "none", "--device", "cuda"))
    assert not (tmp_path / "none").exists()


def test_workers_follow_the_cards(seats_of):
    assert seats_of() == ["57"] * 4
    assert seats_of("--device", "cuda:1") == ["59"] * 4
    assert seats_of(free=3 * GB) == ["57"] * 2
    assert seats_of(free=GB) == seats_of("--workers", 3, exclusive=True) == ["57"]
    assert seats_of("--command_launcher", "multi_gpu", "--workers", 2) == ["57", "59"] * 2
    assert seats_of("--command_launcher", "multi_gpu", broken=["57"]) == ["59"] * 4


@pytest.mark.parametrize("gpu", [workers.NO_GPU, "57"])
def test_a_worker_sees_only_its_card_and_is_replaced_after_a_cuda_error(table, tmp_path, monkeypatch, gpu):
    (plugin := tmp_path / "mine.py").write_text(PLUGINS)
    forking = workers._context([], [workers.Seat()])
    monkeypatch.setattr(workers, "_context", lambda *_: forking)
    monkeypatch.setattr(command_launchers, "Seat", lambda threads: workers.Seat(gpu=gpu))
    names = f"{plugin}:Spoils", f"{plugin}:Sound"
    outcome = run(*launch(table, tmp_path / "out", "--algorithms", *names, "--workers", 1, "--test_envs", 0))
    assert outcome.code == 1 and "device-side assert" in outcome.out + outcome.err
    finished = [records for records in comparable_records(tmp_path / "out").values() if records]
    assert [records[-1]["sees"] for records in finished] == [int(gpu)]


@pytest.fixture
def frozen(image_table):
    hparams = {"freeze_backbone": True, "backbone": "test_resnet", "backbone_weights": "random"}
    return ["--image", "image", "--hparams", hparams | {"image_size": 32}, "--test_envs", 0]


def test_a_local_sweep_embeds_once_on_all_cores(image_table, frozen, tmp_path, monkeypatch):
    def noting(*arguments):
        with (tmp_path / "threads").open("a") as file:
            print(torch.get_num_threads(), file=file)
        return embed(*arguments)

    embed = embedding.embed
    monkeypatch.setenv("DOMAINBED_FAIR_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(embedding, "embed", noting)
    monkeypatch.setattr(machine, "usable_cpus", lambda: 2)
    succeed(*launch(image_table, tmp_path / "out", *frozen, "--n_trials", 2))
    assert (tmp_path / "threads").read_text() == "2\n"


def test_a_login_node_needs_no_card_and_embeds_nothing(image_table, frozen, tmp_path, monkeypatch):
    def submit(executor, *_):
        scripts.append(executor._make_submission_file_text("work", "id"))
        return [types.SimpleNamespace(job_id="1_0")]

    scripts = []
    monkeypatch.delattr(embedding, "embedded")
    monkeypatch.setattr(slurm.shutil, "which", lambda name: name)
    monkeypatch.setattr(slurm, "_ask", lambda *command: subprocess.CompletedProcess(command, 0, "", ""))
    monkeypatch.setattr(submitit.SlurmExecutor, "map_array", submit)
    flags = ["--command_launcher", "slurm", "--device", "cuda", "--slurm_cpus", 6]
    outcome = run(*launch(image_table, tmp_path, *frozen, *flags))
    assert scripts, outcome
    assert "#SBATCH --gpus-per-node=1" in scripts[0]
    assert re.search(r"^srun .* --cpus-per-task=6 work$", scripts[0], re.MULTILINE)


def test_commands_for_windows(monkeypatch):
    monkeypatch.setattr(shell, "sys", types.SimpleNamespace(platform="win32"))
    line = shell.command_line(
        r"C:\My Python\python.exe", "--label=age>60", '--hparams={"a": 1}', r"C:\R&D\%x%"
    )
    assert line == r'"C:\My Python\python.exe" --label=age^>60 ^"--hparams={\^"a\^": 1}^" C:\R^&D\^%x^%'


def test_the_benchmark_needs_no_resource_module_on_windows(monkeypatch):
    monkeypatch.setattr(timing, "sys", types.SimpleNamespace(platform="win32"))
    monkeypatch.setitem(sys.modules, "resource", None)
    seconds, memory = timing.time_command([sys.executable, "-c", "import time; time.sleep(0.05)"])
    assert seconds > 0.05 and memory is None and not hasattr(timing, "resource")
    assert timing._with_peak_memory(list, [1.0]) == ([1.0], None)
