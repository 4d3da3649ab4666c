import csv
import json
import os
import re
import shutil
import subprocess

import pytest
from helpers import ROLES, launch, refusal, succeed, write_table

import domainbed_fair
from domainbed_fair.lib import outputs
from domainbed_fair.readers import synthetic
from domainbed_fair.reporting.tradeoff import pareto_front

HOSTILE = ["=1+1", "<script>alert(1)</script>", r"[a] 50% & $x_1$ \input{b} #~^|", "*中文* Łódź"]


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    folder = tmp_path_factory.mktemp("results")
    frame = synthetic.biased_frame(1200)
    frame["site"] = frame["site"].map(dict(zip(["s0", "s1", "s2", "s3"], HOSTILE, strict=True)))
    table = write_table(frame, folder, "R&D_1.csv")
    flags = ["--n_trials", 2, "--hparams", {"pretrain_steps": 5, "batch_size": 32}]
    command = launch(table, folder / "main", *flags, "--algorithms", "ERM", "FEDORA_NoT", "FEDORA")
    succeed(*(flag for flag in command if flag != "--single_test_envs"))
    for weight in 0.1, 10:
        hparams = {"fair_lambda": weight, "fair_dual_lr": 0, "batch_size": 32}
        succeed(*launch(table, folder / "main", "--algorithms", "FEDORA_NoT", "--hparams", hparams))
    return folder / "main"


def csv_rows(folder, tmp_path, *flags):
    succeed("collect_results", "--input_dir", folder, "--csv", tmp_path / "out.csv", *flags)
    return list(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))


def test_text_tables(sweep):
    printed = succeed("collect_results", "--input_dir", sweep.parent, "--full")
    assert max(map(len, printed.splitlines())) <= 120
    for part in (
        "= main: ",
        "DP / AUC_fair / accuracy",
        "leave-one-domain-out",
        "oracle",
        "(majority)",
        "(true labels)",
        "Legend",
    ):
        assert part in printed
    unwrapped = " ".join(printed.split())
    assert "FEDORA_NoT [fair_dual_lr=0.0," in unwrapped
    assert "`sweep launch` without --single_test_envs" in unwrapped


def test_csv(sweep, tmp_path):
    rows = csv_rows(sweep, tmp_path)
    assert (
        ",".join(rows[0])
        == "sweep,dataset,task,selection,criterion,algorithm,test_env,metric,mean,stderr,n_trials"
    )
    assert {row["selection"] for row in rows} == {"training_domain", "leave_one_out", "oracle"}
    assert {row["test_env"] for row in rows} == {"'=1+1", *HOSTILE[1:], "Avg"}
    assert all(
        0 <= float(row["mean"] or 0) <= 1 and (row["n_trials"] != "1" or not row["stderr"]) for row in rows
    )
    assert {row["metric"] for row in csv_rows(sweep, tmp_path, "--metrics", "source_acc", "v_acc")} == {
        "source_acc",
        "v_acc",
    }


def test_with_no_input_dir_it_reads_results(sweep, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "results" in refusal("collect_results")
    shutil.copytree(sweep, tmp_path / "results" / "main")
    assert succeed("collect_results") == succeed("collect_results", "--input_dir", "results")


def test_a_pack_reads_like_the_folders_and_counts_as_finished(sweep, tmp_path):
    copy, expected = shutil.copytree(sweep, tmp_path / "main"), csv_rows(sweep, tmp_path)
    assert "Packed 68 finished jobs" in succeed("sweep", "pack", "--output_dir", copy)
    assert csv_rows(copy, tmp_path) == expected
    for folder in copy.glob("*-*"):
        shutil.rmtree(folder)
    (copy / "plan.json").unlink()
    assert csv_rows(copy, tmp_path) == expected
    command = launch(sweep.parent / "R&D_1.csv", copy, "--n_trials", 3, "--hparams", {"batch_size": 32})
    assert "8 finished, 4 to run" in succeed(*command)
    assert "Packed 72 finished jobs" in succeed("sweep", "pack", "--output_dir", copy)


def test_unfinished_and_damaged_runs_are_listed_and_a_torn_line_is_survived(table, tmp_path):
    succeed(*launch(table, tmp_path))
    unfinished, torn, damaged, _ = sorted(tmp_path.glob("ERM-*"))
    (unfinished / "done").unlink()
    (torn / "results.jsonl").write_bytes((torn / "results.jsonl").read_bytes() + b'{"step": 3')
    (damaged / "results.jsonl").write_bytes(b"x" + (damaged / "results.jsonl").read_bytes())
    printed = " ".join(succeed("collect_results", "--input_dir", tmp_path, "--full").split())
    assert "2 finished jobs" in printed and f"{unfinished.name}: not finished" in printed
    assert f"{damaged.name}: line 1 of results.jsonl is damaged" in printed


def test_records_of_a_newer_format_are_refused(table, tmp_path):
    succeed("train", "--dataset", table, *ROLES, "--steps", 1, "--output_dir", tmp_path)
    record = json.loads((tmp_path / "results.jsonl").read_text())
    (tmp_path / "results.jsonl").write_text(json.dumps(record | {"format": 99}))
    assert "newer domainbed_fair" in refusal("collect_results", "--input_dir", tmp_path)


def test_list_top_hparams(sweep):
    printed = succeed(
        "list_top_hparams",
        "--input_dir",
        sweep,
        "--dataset",
        "R&D_1",
        "--algorithm",
        "fedora",
        "--test_env",
        1,
    )
    assert printed.count("draw 0, step") == 6 and "'fair_gamma': 0.025" in printed


def test_markdown_keeps_names_as_text(sweep):
    printed = succeed("collect_results", "--input_dir", sweep, "--markdown")
    first_table = next(block for block in printed.split("\n\n") if block.startswith("|"))
    assert len({len(re.findall(r"(?<!\\)\|", line)) for line in first_table.splitlines()}) == 1
    assert "<script>" not in printed and "**" in first_table


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_latex_compiles(sweep, tmp_path):
    (tmp_path / "tables.tex").write_text(succeed("collect_results", "--input_dir", sweep, "--latex"))
    done = subprocess.run(
        ["pdflatex", "-halt-on-error", "tables.tex"], cwd=tmp_path, capture_output=True, errors="replace"
    )
    assert done.returncode == 0, done.stdout


@pytest.fixture(scope="module")
def report(sweep, tmp_path_factory):
    path = tmp_path_factory.mktemp("report") / "report.html"
    succeed("collect_results", "--input_dir", sweep, "--html", path, "--samples")
    return path


def test_the_report_is_one_page_and_its_figures_are_saved(report):
    page = report.read_text()
    assert "<script" not in page and "&lt;script&gt;" in page
    assert all(address.startswith(("data:", "#")) for address in re.findall(r'(?:src|href)="([^"]*)"', page))
    for part in (
        "The most accurate is",
        "difference from ERM",
        "TPR",
        "transformed",
        "Selected hyperparameters",
    ):
        assert part in page
    names = ["tradeoff", "tradeoff-by-domain", "transfer", "lambda", "ablations", "training"]
    expected = {f"1-R-D_1-{name}.{suffix}" for name in names for suffix in ("pdf", "png")}
    assert {path.name for path in report.with_name("report_figures").iterdir()} == expected
    assert all(outputs.FIGURE.wrote(path) for path in report.with_name("report_figures").iterdir())


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
@pytest.mark.parametrize("is_audit", [False, True])
def test_a_page_renders_with_a_silent_console(report, is_audit, tmp_path):
    """The page's content security policy turns any network request into a console error."""
    if is_audit:
        hostile, report = "<img src=x onerror=alert(1)>", tmp_path / "audit.html"
        rows = synthetic.biased_frame(400).replace({"group": {"f": hostile}, "site": {"s0": hostile}})
        rows = rows.rename(columns={"group": "<b id=bold"})
        domainbed_fair.audit(rows, prediction="label", sensitive="<b id=bold", domain="site", html=report)
        assert "<img" not in report.read_text() and "<b id" not in report.read_text()
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    flags += "--disable-component-update --disable-sync --enable-logging=stderr --dump-dom"
    flags += " --no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = ["chromium", *flags.split(), f"--user-data-dir={tmp_path}", report.as_uri()]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert "default-src 'none'" in done.stdout and "CONSOLE" not in done.stderr


def test_pareto_front():
    points = {"a": (0.4, 85), "b": (0.8, 80), "c": (0.7, 79), "d": (float("nan"), 99)}
    assert pareto_front(points, True) == ["a", "b"] and pareto_front(points, False) == ["a"]
