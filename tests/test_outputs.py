"""Only the suite's own files are ever replaced or removed, and what is shared names nobody."""

import errno
import lzma
import os
import random
import shlex
import shutil
import time
from pathlib import Path

import pytest
from helpers import ROLES, launch, refusal, run, succeed, write_table

from domainbed_fair.lib import locks, outputs
from domainbed_fair.lib.errors import UserError
from domainbed_fair.lib.escaping import write_csv
from domainbed_fair.lib.files import names_only, without_folders
from domainbed_fair.readers import synthetic
from domainbed_fair.records.job_folders import JobFolder
from domainbed_fair.records.packs import read_pack

FIRST_RELEASE = Path(__file__).parent / "formats" / "1"
PACK = "packed.jsonl.xz"
QUICK = ["--steps", 2, "--hparams", {"pretrain_steps": 2}]
JOB_FILES = ["model.safetensors", "job.json", "out.txt", "results.jsonl", "failed", "done", ".lock"]
BYSTANDERS = ["best_checkpoint.pt", "checkpoint-1.pt", ".checkpoint.pt", "samples.csv", "samples.txt"]
BYSTANDERS += ["samples.png", "plan.json", "model_best.safetensors", ".partial-notes"]
CONTENTS = ["mine", '{"id": 1, "jobs": {"a": 1}}', "id,prediction\n1,yes\n", "<!doctype html><p>Mine"]


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return write_table(synthetic.biased_frame(900, domains=3), tmp_path_factory.mktemp("small"))


@pytest.fixture(scope="module")
def finished(small, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    succeed(*launch(small, folder, "--test_envs", 0, "--algorithms", "ERM", "FEDORA", *QUICK))
    return folder


@pytest.fixture
def sweep(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "my sweep")


def export(folder, output):
    return ["export", "--input_dir", folder, "--algorithm", "ERM", "--test_env", 0, "--output", output]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("seed", range(3))
def test_no_command_changes_a_byte_of_a_file_that_the_suite_did_not_write(
    small, sweep, tmp_path, seed, monkeypatch
):
    rng, model = random.Random(seed), tmp_path / "model"
    succeed(*export(sweep, model))
    unfinished = next(sweep.glob("FEDORA-*"))
    (unfinished / "done").unlink()
    folders, theirs = [tmp_path / name for name in "abcd"], {small: small.read_bytes()}
    planted = [folder / name for folder in folders for name in rng.sample([*JOB_FILES, *BYSTANDERS, PACK], 3)]
    for path in [*planted, *(unfinished / name for name in rng.sample(BYSTANDERS, 5))]:
        path.parent.mkdir(exist_ok=True)
        theirs[path] = rng.choice(CONTENTS).encode()
        path.write_bytes(theirs[path])
    monkeypatch.setenv("DOMAINBED_FAIR_CACHE", str(rng.choice(folders)))
    (tmp_path / "link").symlink_to(small)
    files = [*theirs, tmp_path / "link"]
    commands = [
        *(
            ["train", "--dataset", small, *ROLES, "--algorithm", "FEDORA", *QUICK, "--output_dir", f]
            for f in folders
        ),
        ["train", "--dataset", small, *ROLES, "--steps", 1, "--output_dir", rng.choice(folders)],
        ["save_images", "--dataset", small, *ROLES, *QUICK, "--output_dir", rng.choice(folders)],
        launch(small, rng.choice(folders), "--test_envs", 0, "--steps", 1),
        *(
            ["sweep", verb, "--output_dir", f]
            for verb in ("pack", "delete_incomplete")
            for f in [sweep, *folders]
        ),
        export(sweep, rng.choice(files)),
        ["collect_results", "--input_dir", sweep, "--csv", rng.choice(files)],
        ["collect_results", "--input_dir", sweep, "--html", rng.choice(files)],
        ["predict", "--model", model, "--input", small, "--output", rng.choice(files)],
    ]
    for command in rng.sample(commands, len(commands)):
        assert run(*command).code in (0, 2), command
        assert {path: path.read_bytes() for path in theirs} == theirs, command


@pytest.mark.parametrize("name", JOB_FILES)
def test_train_refuses_a_folder_where_a_file_is_in_its_way(small, tmp_path, name):
    (tmp_path / name).write_text("done")
    assert f"overwrite {tmp_path / name}" in refusal(
        "train", "--dataset", small, *ROLES, "--output_dir", tmp_path
    )
    assert contents(tmp_path) == {tmp_path / name: b"done"}


def test_train_works_around_other_files_even_its_own_table(small, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in BYSTANDERS:
        shutil.copy(small, name)
    before = contents(tmp_path)
    for seed in 0, 1:  # the second job moves the first one's files aside
        flags = ["--algorithm", "FEDORA", *QUICK, "--seed", seed, "--output_dir", "."]
        assert "No samples were saved" in succeed("train", "--dataset", "samples.csv", *ROLES, *flags)
    assert before.items() <= contents(tmp_path).items() and JobFolder(tmp_path).is_done


def test_a_stray_done_is_no_finished_job(small, sweep):
    job = next(sweep.glob("ERM-*"))
    shutil.rmtree(job)
    job.mkdir()
    (job / "done").write_text("done")
    assert "1 done" in succeed("sweep", "status", "--output_dir", sweep)
    outcome = run(*launch(small, sweep, "--test_envs", 0, "--steps", 2))
    assert outcome.code == 1 and "0 finished" in outcome.out and "not a job's own" in outcome.err


def test_an_export_replaces_only_a_model_that_is_no_input(small, sweep, tmp_path):
    model, kept = tmp_path / "model", next(sweep.glob("ERM-*/model_step*"))
    for earlier in b"", (FIRST_RELEASE / "table.safetensors").read_bytes(), kept.read_bytes():
        model.write_bytes(earlier)
        succeed(*export(sweep, model))
        assert outputs.MODEL.wrote(model)
    os.link(kept, tmp_path / "second name")
    for path in small, kept, tmp_path / "second name", sweep / "plan.json":
        assert "would overwrite an input" in refusal(*export(sweep, path))
    assert "not the suite's own model" in refusal(*export(sweep, shutil.copy(FIRST_RELEASE / PACK, tmp_path)))
    assert "is a folder" in refusal(*export(sweep, tmp_path))
    assert "is not a folder" in refusal(*export(sweep, small / "model"))


@pytest.mark.parametrize(
    ("header", "kept", "ours"),
    [
        ("prediction,probability_a,probability_b", [], True),
        ("ID,prediction,probability_a,probability_b", ["id"], True),
        ("id,prediction", ["id"], False),
        ("note,prediction,probability_a,probability_b", [], False),
        ("prediction,probability_a,probability_b,note", [], False),
    ],
)
def test_scores_without_a_receipt_are_known_by_their_header(tmp_path, header, kept, ours):
    (tmp_path / "scores.csv").write_text(f"{header}\n")
    assert outputs.may_replace(tmp_path / "scores.csv", outputs.scores(kept)) == ours


def test_scores_are_ours_until_a_cell_is_edited(tmp_path):
    path = tmp_path / "scores.csv"
    write_csv(path, ["id", "prediction", "probability_no", "probability_yes"], [[1, "yes", 0.4, 0.6]])
    outputs.check(path, outputs.scores())
    path.write_text(path.read_text().replace(",yes,", ",no,"))
    with pytest.raises(UserError, match="has been edited"):
        outputs.check(path, outputs.scores(["id"]))


@pytest.mark.parametrize("release", ["first", "this"])
def test_a_damaged_pack_is_named(small, sweep, release):
    succeed("sweep", "pack", "--output_dir", sweep)
    whole = ((FIRST_RELEASE if release == "first" else sweep) / PACK).read_bytes()
    heading_only = whole[: whole.index(b"\xfd7zXZ", 1)] if release == "this" else whole[:-1]
    flipped = whole[:-200] + bytes([whole[-200] ^ 1]) + whole[-199:]
    for damaged in whole[:-100], heading_only, flipped, b"":
        (sweep / PACK).write_bytes(damaged)
        assert "is damaged" in refusal("sweep", "status", "--output_dir", sweep)
        assert "is damaged" in refusal("sweep", "pack", "--output_dir", sweep)
        assert "is damaged" in refusal(*launch(small, sweep))
        assert (sweep / PACK).read_bytes() == damaged


def test_a_pack_holds_samples_only_when_asked_and_loses_none(sweep):
    def packed(*flags):
        printed = succeed("sweep", "pack", "--output_dir", sweep, *flags)
        return printed, [run.samples() for run in read_pack(sweep / PACK)[1] if run.samples()]

    rows = next(sweep.glob("*/samples.csv")).read_bytes()
    assert packed()[1] == [] and packed("--samples")[1] == [{"samples.csv": rows}]
    shutil.rmtree(next(sweep.glob("FEDORA-*")))
    assert packed("--samples")[1] == [{"samples.csv": rows}]
    printed, samples = packed()
    (aside,) = sweep.glob("earlier-*/*")
    assert samples == [] and aside.read_bytes() == rows and str(aside.parent) in printed


def test_a_pack_holds_names_and_export_finds_the_files_by_them(small, tmp_path, monkeypatch):
    home, elsewhere = tmp_path / "private home", tmp_path / "elsewhere"
    home.mkdir()
    (home / "mine.py").write_text(
        "from domainbed_fair.algorithms import ERM\nclass Mine(ERM):\n    HPARAMS = {'notes': ''}\n"
    )
    flags = ["--algorithms", f"{home}/mine.py:Mine", "--hparams", {"notes": f"{home}/notes.txt"}]
    succeed(*launch(shutil.copy(small, home), home / "out", *flags, "--test_envs", 0, "--steps", 2))
    succeed("sweep", "pack", "--output_dir", home / "out")
    elsewhere.mkdir()
    pack = Path(shutil.copy(home / "out" / PACK, elsewhere))
    text = lzma.decompress(pack.read_bytes()).decode()
    assert "private" not in text and tmp_path.parts[1] + "/" not in text and '"people.csv"' in text

    monkeypatch.chdir(tmp_path)
    command = [*export(pack, "model"), "--algorithm", "Mine"]
    assert "give --table" in refusal(*command)
    shutil.copy(small, elsewhere)
    assert "give --plugin" in refusal(*command)
    shutil.copy(home / "mine.py", tmp_path)
    assert "Wrote" in succeed(*command)


def test_paths_of_any_system_become_names():
    values = {"a": ["/home/ann/my.py:f", r"C:\Users\ann\w.pt", "/data/photos/"], "b": "a/b", "c": 1}
    assert names_only(values) == {"a": ["my.py:f", "w.pt", "photos"], "b": "a/b", "c": 1}
    message = r"No such file: '/home/ann lee/x.csv', C:\Users\ann\y.csv; 1 / 2 of yes/no/maybe"
    assert without_folders(message) == "No such file: 'x.csv', y.csv; 1 / 2 of yes/no/maybe"


def test_the_next_command_is_quoted(small, sweep):
    printed = succeed(*launch(small, sweep, "--test_envs", 0, "--steps", 2))
    assert shlex.split(printed.rpartition("Next:")[2]) == ["collect_results", "--input_dir", str(sweep)]


def test_status_never_tries_the_lock_that_a_job_needs(sweep, monkeypatch):
    job = JobFolder(next(sweep.glob("ERM-*")))
    (job.path / "done").unlink()
    tried, take = [], locks._system_lock
    monkeypatch.setattr(
        locks, "_system_lock", lambda path, wait: tried.append((path, wait)) or take(path, wait)
    )
    assert "0 running" in succeed("sweep", "status", "--output_dir", sweep)
    (probed, _), *others = tried
    with job.claim():
        assert not others and (probed, True) in tried and tried.count((probed, False)) == 1


def test_without_flock_a_lock_ends_with_a_holder_on_another_machine(tmp_path, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "no flock here")

    monkeypatch.setattr("fcntl.flock", unsupported)
    monkeypatch.setattr(locks, "LEASE_SECONDS", 0.5)
    job, lease = JobFolder(tmp_path), tmp_path / ".lock.lease"
    with job.claim():
        left_behind = lease.read_text().replace(os.uname().nodename, "another-node")
        time.sleep(0.6)
        assert job.is_running
        with pytest.raises(locks.Busy), job.claim():
            pass
    assert not job.is_running and "another-node" in left_behind
    lease.write_text(left_behind)
    with job.claim(wait=True):
        assert job.is_running


def test_delete_incomplete_where_a_held_lock_cannot_be_removed(sweep, monkeypatch):
    def as_on_windows(path, missing_ok=False):
        if path.name.endswith(".lock"):
            raise PermissionError(path)
        unlink(path, missing_ok)

    job, unlink = next(sweep.glob("ERM-*")), Path.unlink
    (job / "done").unlink()
    monkeypatch.setattr(Path, "unlink", as_on_windows)
    assert "Deleted 1" in succeed("sweep", "delete_incomplete", "--output_dir", sweep)
    assert not list(job.glob("[!.]*"))
