import json
import shutil
import subprocess
import sys

import pytest
from helpers import ROLES, comparable_records, launch, refusal, run, succeed

from domainbed_fair.records.job_folders import JobFolder
from domainbed_fair.records.sweep_plan import Plan
from domainbed_fair.sweeps import machine
from domainbed_fair.sweeps.slurm import bundles

FAULTY = """
import errno, os, signal
from domainbed_fair.algorithms import ERM

class Raises(ERM):
    def objective(self, batch):
        raise KeyError("no such thing")

class Diverges(ERM):
    def objective(self, batch):
        return {"loss": super().objective(batch)["loss"] * float("inf")}

class Killed(ERM):
    def objective(self, batch):
        os.kill(os.getpid(), signal.SIGKILL)

class FillsTheDisk(ERM):
    def objective(self, batch):
        with open("/dev/full", "w") as file:
            file.write("more")
"""

WRITTEN_FOR_DOMAINBED = """
import torch
import torch.nn.functional as F
from domainbed_fair import networks
from domainbed_fair.algorithms import Algorithm

def shrink(logits):
    return logits.pow(2).mean()

class IRM(Algorithm):
    def __init__(self, input_shape, num_classes, num_domains, hparams):
        super(IRM, self).__init__(input_shape, num_classes, num_domains, hparams)
        self.featurizer = networks.Featurizer(input_shape, self.hparams)
        self.head = networks.Classifier(self.featurizer.n_outputs, num_classes, False)
        self.optimizer = torch.optim.Adam(self.parameters(), lr=self.hparams["lr"])

    def update(self, minibatches, unlabeled=None):
        all_x = torch.cat([x for x, y in minibatches])
        all_y = torch.cat([y for x, y in minibatches])
        logits = self.predict(all_x)
        loss = F.cross_entropy(logits, all_y) + self.hparams["shrinkage"] * shrink(logits)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return {"loss": loss.item(), "domains": len(minibatches[1:]) + 1}

    def predict(self, x):
        return self.head(self.featurizer(x))
"""


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--algorithms", "FEDRA"], "unknown algorithm 'FEDRA'; the nearest is 'FEDORA'"),
        (["--datasets", "Adlt"], "the nearest is 'Adult'"),
        (["--hparams", {"learning_rate": 1}], "unknown hyperparameter 'learning_rate'"),
        (["--hparams", {"irm_lambda": 1}], "unknown hyperparameter 'irm_lambda'"),
        (["--hparams", {"lr": "fast"}], "lr must be a number"),
        (["--hparams", {"batch_size": 0}], "at least 1"),
        (["--hparams", {"mlp_dropout": 20}], "must be below 1"),
        (["--hparams", "{lr: 1}"], "must be JSON"),
        (["--algorithms", "FEDORA", "--hparams", {"fair_gap": "poled"}], "the nearest is 'pooled'"),
        (["--test_envs", "privat"], "the nearest is 'private'"),
        (["--test_envs", 4], "there is no environment 4"),
        (["--datasets", "NYSF"], "sqf-2011-csv.zip"),
        (["--datasets", "FairFace", "--hparams", {"backbone": "resnet5O"}], "unknown backbone"),
        (["--datasets", "people.csv"], "there is no file"),
        (["--command_launcher", "slrum"], "the nearest is 'slurm'"),
        (["--n_trial", 2], "the nearest is '--n_trials'"),
        (["--steps", 0], "--steps must be at least 1"),
        (["--workers", -1], "--workers must be at least 1"),
        (["--algorithms", "nowhere.py:Mine"], "there is no file"),
        (["--algorithms", "ColorJitter"], "no algorithm of the sweep can run"),
    ],
)
def test_a_mistake_stops_the_sweep_before_any_job(tmp_path, flags, cause):
    start = [
        "--datasets",
        "Adult",
        "--algorithms",
        "ERM",
        "--data_dir",
        tmp_path,
        "--output_dir",
        tmp_path / "out",
    ]
    assert cause in refusal("sweep", "launch", *start, *flags)
    assert not (tmp_path / "out").exists()


def test_domainbeds_defaults_and_pairs(tmp_path):
    flags = ["--datasets", "Adult", "--output_dir", tmp_path, "--command_launcher", "dummy"]
    printed = succeed("sweep", "launch", *flags, "--algorithms", "ERM", "ColorJitter")
    assert (
        printed.count("scripts.train") == 20 * 3 * (4 + 6)
        and "Skipping ColorJitter on Adult: it needs images" in printed
    )
    assert not list(tmp_path.iterdir())


def test_pairs_that_leave_one_source_are_skipped_with_their_reason(image_table, tmp_path):
    flags = [
        "--datasets",
        image_table,
        *ROLES,
        "--image",
        "image",
        "--hparams",
        {"backbone": "small_cnn", "image_size": 16},
    ]
    shape = ["--algorithms", "ERM", "CORAL", "--n_hparams", 1, "--n_trials", 1, "--steps", 2]
    assert "9 jobs" in succeed("sweep", "launch", *flags, *shape, "--output_dir", tmp_path)
    assert "CORAL has no result for s0, s1, s2: it needs 2 source domains" in succeed(
        "collect_results", "--input_dir", tmp_path, "--selection", "leave_one_out"
    )


def test_a_launch_adds_only_what_is_new_wherever_things_lie(table, tmp_path):
    assert "0 finished, 4 to run" in succeed(*launch(table, tmp_path / "a"))
    moved, copy = (tmp_path / "a").rename(tmp_path / "b"), shutil.copy(table, tmp_path)
    assert "4 finished, 28 to run" in succeed(
        *launch(copy, moved, "--n_trials", 2, "--n_hparams", 2, "--algorithms", "ERM", "IRM")
    )
    assert "8 finished, 8 to run" in succeed(
        *launch(copy, moved, "--n_trials", 2, "--algorithms", "ERM", "IRM", "--hparams", {"irm_lambda": 3})
    )
    assert "40 done, 0 running, 0 failed, 0 waiting" in succeed("sweep", "status", "--output_dir", moved)


def test_records_are_strict_json_with_domainbeds_keys(table, tmp_path):
    succeed(
        "train",
        "--dataset",
        table,
        *ROLES,
        "--test_env",
        "s2",
        "--steps",
        12,
        "--checkpoint_freq",
        5,
        "--output_dir",
        tmp_path,
    )
    records = [
        json.loads(line, parse_constant=pytest.fail)
        for line in (tmp_path / "results.jsonl").read_text().splitlines()
    ]
    assert [record["step"] for record in records] == [0, 5, 10, 11] and records[0]["args"]["test_envs"] == [2]
    assert {
        "hparams",
        "epoch",
        "step_time",
        "loss",
        "env3_out_acc",
        "env0_in_auc_fair",
        "fingerprint",
    } <= records[0].keys()
    assert sum(count for group in records[0]["env2_in_counts"] for label in group for count in label) == 800


def test_train_keeps_what_another_job_left_in_its_folder(table, tmp_path):
    for steps in 3, 4:
        succeed("train", "--dataset", table, *ROLES, "--steps", steps, "--output_dir", tmp_path)
    assert len(list(tmp_path.glob("earlier-*/model.safetensors"))) == 1
    assert json.loads((tmp_path / "results.jsonl").read_text().splitlines()[-1])["step"] == 3


def test_failures_are_recorded_and_the_rest_go_on(table, tmp_path):
    (tmp_path / "faulty.py").write_text(FAULTY)
    names = [f"{tmp_path}/faulty.py:{name}" for name in ("Raises", "Diverges", "Killed", "FillsTheDisk")]
    outcome = run(*launch(table, tmp_path / "out", "--test_envs", 0, "--algorithms", *names, "ERM"))
    status = succeed("sweep", "status", "--output_dir", tmp_path / "out")
    collected = " ".join(succeed("collect_results", "--input_dir", tmp_path / "out", "--full").split())
    assert outcome.code == 1 and outcome.err.count("out.txt") == 4 and "1 done, 0 running, 4 failed" in status
    for reason in "no such thing", "not finite", "SIGKILL", "No space left":
        assert reason in outcome.err and reason in status and reason in collected
    assert "faulty.py" in next((tmp_path / "out").glob("Raises-*/out.txt")).read_text()


def test_delete_incomplete_removes_only_what_a_sweep_made_and_is_not_running(table, tmp_path):
    succeed(*launch(table, tmp_path))
    finished, running, annotated, plain = sorted(tmp_path.glob("ERM-*"))
    for folder in running, annotated, plain:
        (folder / "done").unlink()
    (tmp_path / "mine").mkdir()
    for path in tmp_path / "mine" / "results.jsonl", annotated / "notes.txt":
        path.write_text("mine")
    with JobFolder(running).claim():
        assert "1 done, 1 running, 0 failed, 2 waiting" in succeed(
            "sweep", "status", "--output_dir", tmp_path
        )
        assert "Deleted 0" in succeed(
            "sweep", "delete_incomplete", "--output_dir", tmp_path, "--algorithms", "IRM"
        )
        assert "Deleted 2" in succeed(
            "sweep", "delete_incomplete", "--output_dir", tmp_path, "--datasets", table
        )
    assert not plain.exists() and [path.name for path in annotated.iterdir()] == ["notes.txt"]
    assert all((folder / "results.jsonl").exists() for folder in (finished, running, tmp_path / "mine"))


def test_a_class_written_for_domainbed_and_edits_to_it(table, tmp_path):
    plugin, folder = tmp_path / "my algorithms.py", tmp_path / "out"
    plugin.write_text(WRITTEN_FOR_DOMAINBED)
    command = launch(table, folder, "--algorithms", f"{plugin}:IRM", "--hparams", {"shrinkage": 0.1})
    succeed(*command)
    assert {records[-1]["domains"] for records in comparable_records(folder).values()} == {3}
    plugin.write_text(WRITTEN_FOR_DOMAINBED + "\ndef unrelated():\n    pass\n")
    assert "4 finished, 0 to run" in succeed(*command)
    plugin.write_text(WRITTEN_FOR_DOMAINBED.replace("pow(2)", "pow(4)"))
    assert "0 finished, 4 to run" in succeed(*command)
    assert "4 done, 0 running, 0 failed, 0 waiting, 4 stale" in succeed(
        "sweep", "status", "--output_dir", folder
    )
    printed = succeed("collect_results", "--input_dir", folder)
    assert "algorithms.IRM " in printed and "algorithms.IRM@" in printed

    model, flags = tmp_path / "model", ["--input", table, "--output", tmp_path / "scores.csv"]
    succeed(
        "export", "--input_dir", folder, "--algorithm", f"{plugin}:IRM", "--test_env", 0, "--output", model
    )
    assert "needs its own code" in refusal("predict", "--model", model, *flags)
    assert "4,000 predictions" in succeed("predict", "--model", model, *flags, "--algorithm", f"{plugin}:IRM")


def test_an_edit_during_a_sweep_never_passes_for_the_planned_version(table, tmp_path):
    (tmp_path / "edits.py").write_text(
        "from pathlib import Path\nfrom domainbed_fair.algorithms import ERM\nclass Edits(ERM):\n"
        "    def build(self, data):\n"
        "        Path(__file__).write_text(Path(__file__).read_text() + '        self.edited = 1\\n')\n"
    )
    outcome = run(
        *launch(table, tmp_path / "out", "--algorithms", f"{tmp_path}/edits.py:Edits", "--workers", 1)
    )
    assert outcome.err.count("has changed since this job was planned") == 3


def test_jobs_that_never_started_are_listed_by_a_pack_until_they_are_deleted(table, tmp_path):
    succeed(*launch(table, tmp_path))
    assert "4 jobs have not finished" in succeed(
        *launch(table, tmp_path, "--n_trials", 2, "--command_launcher", "builtins:len")
    )
    for expected in True, False:
        succeed("sweep", "pack", "--output_dir", tmp_path)
        assert (
            "4 unfinished" in succeed("collect_results", "--input_dir", tmp_path / "packed.jsonl.xz")
        ) == expected
        succeed("sweep", "delete_incomplete", "--output_dir", tmp_path)


def test_a_users_launcher_gets_commands_that_survive_a_shell(table, tmp_path):
    awkward = tmp_path / """it's a "folder" $HOME; `x`"""
    awkward.mkdir()
    (awkward / "mine.py").write_text(
        WRITTEN_FOR_DOMAINBED + "\nimport subprocess\ndef each(commands):\n"
        "    for command in commands:\n        subprocess.run(command, shell=True, check=True)\n"
    )
    flags = ["--algorithms", f"{awkward}/mine.py:IRM", "--hparams", {"shrinkage": 1}, "--test_envs", "s1"]
    copy = shutil.copy(table, awkward)
    succeed(*launch(copy, awkward / "shell", *flags, "--command_launcher", f"{awkward}/mine.py:each"))
    succeed(*launch(copy, awkward / "local", *flags))
    assert comparable_records(awkward / "shell") == comparable_records(awkward / "local") != {}


@pytest.mark.parametrize(
    ("own", "files"),
    [
        (
            "0::/a/b",
            {"a/cpu.max": "100000 100000", "a/b/cpu.max": "max 100000", "a/b/memory.max": str(3 << 30)},
        ),
        (
            "2:cpu,cpuacct:/a\n1:memory:/",
            {
                "cpu/a/cpu.cfs_quota_us": "50000",
                "cpu/a/cpu.cfs_period_us": "100000",
                "memory/memory.limit_in_bytes": str(3 << 30),
            },
        ),
    ],
)
def test_container_limits_bound_the_workers(tmp_path, monkeypatch, own, files):
    for name, content in (files | {"own": own}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    monkeypatch.setattr(machine, "CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "OWN_CGROUP", tmp_path / "own")
    assert machine.usable_cpus() == 1 and machine.usable_memory() < 3 << 30


@pytest.mark.parametrize(("size", "limit", "count"), [(10, 1000, 11), (1, 7, 7), (500, 7, 1)])
def test_slurm_bundles_hold_every_job_within_the_array_limit(size, limit, count):
    found = bundles(list(range(101)), size, limit)
    assert len(found) == count and sorted(job for bundle in found for job in bundle) == list(range(101))


def test_light_commands_never_import_torch(table, tmp_path):
    succeed(*launch(table, tmp_path))
    script = f"""
import sys
from domainbed_fair.__main__ import main
assert main(["--help"]) == main(["sweep", "status", "--output_dir", {str(tmp_path)!r}]) == 0
assert "numpy" not in sys.modules
page = {str(tmp_path / "report.html")!r}
assert main(["collect_results", "--input_dir", {str(tmp_path)!r}, "--html", page]) == 0
assert "torch" not in sys.modules
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).returncode == 0


def test_a_launch_replaces_planned_jobs_of_another_protocol_or_other_metrics():
    def job(name, protocol, training):
        return {name: {"algorithm": "ERM", "protocol": protocol, "training": training}}

    versions = {"ERM": "1"}
    first_release = {"a": {"algorithm": "ERM"}}
    plan = Plan(first_release | job("b", 1, "x") | job("c", 2, "y") | job("d", 2, "z"), versions)
    plan.add(Plan(job("e", 2, "z"), versions))
    assert list(plan.jobs) == ["c", "e"]


def test_a_sweep_of_all_algorithms_skips_one_whose_extra_is_missing(table, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "fairlearn", None)
    flags = ["--datasets", table, *ROLES, "--n_hparams", 1, "--n_trials", 1, "--single_test_envs"]
    printed = succeed("sweep", "launch", *flags, "--output_dir", tmp_path, "--command_launcher", "dummy")
    assert "Skipping Fairlearn on people: it needs" in printed and "--algorithm=Fairlearn" not in printed
    assert "--algorithm=GradientBoosting" in printed
