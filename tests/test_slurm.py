"""Run through tests/local_slurm.sh, so that these never reach a cluster that other people use."""

import os
import subprocess

import pytest
from helpers import comparable_records, launch, run, succeed
from test_interruptions import logs, start, wait_until

pytestmark = pytest.mark.skipif(not os.environ.get("DOMAINBED_FAIR_TEST_SLURM"), reason="see local_slurm.sh")

SLURM = ["--command_launcher", "slurm", "--slurm_partition", "main", "--slurm_time", 10]


def test_the_same_records_as_the_local_launcher_within_the_array_limit(table, tmp_path):
    flags = ["--algorithms", "ERM", "FEDORA", "--hparams", {"pretrain_steps": 20}]
    succeed(*launch(table, tmp_path / "on slurm", *flags, *SLURM, "--slurm_bundle", 1, "--slurm_mem_gb", 1))
    succeed(*launch(table, tmp_path / "local", *flags))
    assert comparable_records(tmp_path / "on slurm") == comparable_records(tmp_path / "local")
    assert len(list(tmp_path.glob("on slurm/.slurm/*_log.out"))) == 3


def test_a_pre_empted_task_is_requeued_and_resumes(table, tmp_path):
    flags = ["--steps", 8000, "--checkpoint_freq", 400, "--test_envs", 0]
    process = start(launch(table, tmp_path / "slurm", *flags, *SLURM))
    wait_until(lambda: any(tmp_path.glob("slurm/*/checkpoint-*")))
    subprocess.run(["scancel", "--name", "domainbed_fair", "--signal", "USR2"], check=True)  # Slurm's warning
    process.join()
    succeed(*launch(table, tmp_path / "local", *flags))
    assert process.exitcode == 0 and "Resuming at step" in logs(tmp_path / "slurm")
    assert comparable_records(tmp_path / "slurm") == comparable_records(tmp_path / "local")


def test_a_wrong_partition_is_named(table, tmp_path):
    outcome = run(*launch(table, tmp_path, *SLURM, "--slurm_partition", "nowhere"))
    assert outcome.code == 2 and "Slurm refused the sweep" in outcome.err and "partition" in outcome.err
