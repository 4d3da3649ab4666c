"""The scripts in `sweep_scripts/`, and what they left in `results/`."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from domainbed_fair import algorithms
from domainbed_fair.lib.job_args import JobArgs
from domainbed_fair.records.packs import read_pack
from domainbed_fair.scripts.sweep import make_parser
from domainbed_fair.training.jobs import Pairing, refuse_unused_hparams

ROOT = Path(__file__).parent.parent
SCRIPTS = sorted(set((ROOT / "sweep_scripts").glob("*.sh")) - {ROOT / "sweep_scripts" / "common.sh"})
PACKS = [
    pack for script in SCRIPTS for pack in sorted(ROOT.glob(f"results/{script.stem}/**/packed.jsonl.xz"))
]


def launches(script, folder, *flags):
    """The parsed arguments of each launch, from a stand-in for Python that prints them."""
    (folder / "python").write_text("#!/bin/sh\nprintf '%s\\t' \"$@\"; printf '\\0'\n")
    (folder / "python").chmod(0o755)
    environment = os.environ | {"PATH": f"{folder}{os.pathsep}{os.environ['PATH']}", "ATUS": "atus.csv"}
    lines = subprocess.check_output([script, *flags], env=environment, text=True).split("\0")[:-1]
    return [make_parser().parse_args(line.split("\t")[2:-1]) for line in lines]


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: path.stem)
def test_each_launch_is_valid_and_takes_the_scripts_flags(script, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    found = launches(script, tmp_path, "--data_dir", "my data")
    folders = {Path(args.output_dir).parts[:2] for args in found}
    assert folders == {("results", "levels" if "levels" in script.stem else script.stem)}
    assert {args.data_dir for args in found} == {"my data"}
    for args in found:
        if (
            args.datasets == ["atus.csv"] or "ACSIncome" in args.datasets
        ):  # their domains come from their files
            args.datasets, args.label, args.sensitive, args.domain, args.drop = (
                ["Adult"],
                None,
                None,
                None,
                None,
            )
        jobs = [
            JobArgs.of(vars(args) | {"dataset": args.datasets[0], "algorithm": name})
            for name in args.algorithms or algorithms.BUILT_IN
        ]
        refuse_unused_hparams(jobs[0], [Pairing(job) for job in jobs])


@pytest.mark.parametrize("pack", PACKS, ids=lambda path: path.parent.name)
def test_a_published_pack_is_whole_and_names_no_folder(pack):
    plan, runs = read_pack(pack)
    assert runs and not plan.jobs
    assert len({(run.algorithm, run.header["algorithm_version"]) for run in runs}) == len(
        {run.algorithm for run in runs}
    )
    assert not [value for run in runs for value in run.args.values() if str(value).startswith("/")]


def test_the_published_results_stay_small():
    assert (
        0 < sum(file.stat().st_size for file in [*PACKS, *ROOT.glob("results/*/hyperparameters.csv")]) < 25e6
    )


def test_the_docs_have_the_tables_of_the_packs():
    checked = subprocess.run(
        [sys.executable, "-m", "sweep_scripts.tables", "--check"], cwd=ROOT, capture_output=True, text=True
    )
    assert checked.returncode == 0, checked.stderr
