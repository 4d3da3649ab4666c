"""The exported model is the selected one, or nothing is written."""

import json
import lzma
import shutil
from pathlib import Path

import pytest
import timm
import torch
from helpers import ROLES, launch, refusal, run, succeed, write_table
from safetensors.torch import load_file, save_file

import domainbed_fair
from domainbed_fair.model_selection import worth_keeping
from domainbed_fair.optim import checkpoints
from domainbed_fair.readers import synthetic
from domainbed_fair.records.finding import find_sweeps
from domainbed_fair.sweeps import running
from domainbed_fair.training.jobs import Pairing

SHAPE = ["--algorithms", "FEDORA_NoT", "--test_envs", 0, "--steps", 41, "--checkpoint_freq", 4]


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return write_table(synthetic.biased_frame(900, domains=3), tmp_path_factory.mktemp("small"))


@pytest.fixture
def unkept(small, tmp_path):
    succeed(*launch(small, tmp_path / "unkept", *SHAPE, "--skip_model_save"))
    assert not list(tmp_path.rglob("*.safetensors"))
    return tmp_path / "unkept"


def export(folder, output, *flags):
    row = ["--algorithm", "FEDORA_NoT", "--test_env", "s0"]
    return ["export", "--input_dir", folder, *row, "--output", output, *flags]


def same_weights(first, second):
    first, second = load_file(first), load_file(second)
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def edit_records(sweep, change):
    (path,) = sweep.glob("*/results.jsonl")
    records = [json.loads(line) for line in path.read_text().splitlines()]
    for record in records:
        change(record)
    path.write_text("".join(f"{json.dumps(record)}\n" for record in records))


def test_the_usual_export_needs_no_data_and_equals_a_replay(small, tmp_path):
    table, folder = Path(shutil.copy(small, tmp_path)), tmp_path / "out"
    command = launch(table, folder, *SHAPE, "--n_hparams", 2)
    command.remove("--single_test_envs")
    succeed(*command)
    for job in find_sweeps(folder)[0].runs:
        steps = worth_keeping(job) if len(job.args["test_envs"]) == 1 else []
        assert {path.stem for path in job.folder.glob("*.safetensors")} == {f"model_step{s}" for s in steps}
        assert len(steps) < len(job.series["step"])
    table.unlink()
    for criterion in "fair", "acc":
        succeed(*export(folder, tmp_path / "kept", "--criterion", criterion))
        succeed(*export(folder, tmp_path / "again", "--criterion", criterion, "--retrain", "--table", small))
        assert same_weights(tmp_path / "kept", tmp_path / "again")
    succeed(*export(folder, tmp_path / "other rule", "--selection", "leave_one_out", "--table", small))


def test_kept_weights_survive_an_interruption_at_every_step(small, tmp_path, monkeypatch):
    def interrupted(training):
        step = training.records[-1]["step"]
        if step not in seen:
            seen.add(step)
            raise KeyboardInterrupt
        keep(training)

    flags = ["train", "--dataset", small, *ROLES, "--steps", 13, "--checkpoint_freq", 3, "--output_dir"]
    succeed(*flags, tmp_path / "whole")
    seen, keep = set(), running._keep_weights
    monkeypatch.setattr(checkpoints, "SHORTEST_INTERVAL", 0)
    monkeypatch.setattr(checkpoints, "INTERVAL_PER_SAVING_TIME", 0)
    monkeypatch.setattr(running, "_keep_weights", interrupted)
    assert [run(*flags, tmp_path / "broken").code for _ in range(6)] == [130] * 5 + [0]
    whole, broken = (sorted((tmp_path / name).glob("*.safetensors")) for name in ("whole", "broken"))
    assert [path.name for path in whole] == [path.name for path in broken] and len(whole) > 1
    assert all(map(same_weights, whole, broken, strict=True))
    assert domainbed_fair.load_model(tmp_path / "whole" / "model.safetensors").info["step"] == 12
    succeed(*export(tmp_path / "broken", tmp_path / "model", "--algorithm", "ERM"))


def test_a_damaged_or_foreign_kept_file_is_not_exported(small, tmp_path):
    for seed in 0, 1:
        succeed(*launch(small, tmp_path / str(seed), *SHAPE, "--seed", seed))
    succeed(*export(tmp_path / "0", tmp_path / "expected"))
    foreign = next(tmp_path.glob("1/*/*.safetensors")).read_bytes()
    for content in foreign, (tmp_path / "expected").read_bytes()[:-9]:
        for kept in tmp_path.glob("0/*/*.safetensors"):
            kept.write_bytes(content)
        succeed(*export(tmp_path / "0", tmp_path / "model"))
        assert same_weights(tmp_path / "model", tmp_path / "expected")


def test_a_replay_that_differs_in_any_split_is_written_only_with_retrain(unkept, tmp_path):
    def one_training_row_decided_otherwise(record):
        predicted = record["env1_in_counts"][0][0]
        predicted[:] = predicted[0] - 1, predicted[1] + 1

    succeed(*export(unkept, tmp_path / "matching"))
    edit_records(unkept, one_training_row_decided_otherwise)
    assert "add --retrain" in refusal(*export(unkept, tmp_path / "model"))
    assert not (tmp_path / "model").exists()
    assert "not the one in the tables" in succeed(*export(unkept, tmp_path / "model", "--retrain"))


def test_other_data_is_refused_whichever_release_wrote_the_records(unkept, tmp_path):
    def as_in_the_first_release(record):
        record["fingerprint"] = "of another kind"
        del record["protocol"]

    other = write_table(synthetic.biased_frame(900, domains=3, seed=1), tmp_path)
    command = export(unkept, tmp_path / "model", "--retrain")
    assert "has changed" in refusal(*command, "--table", other)
    edit_records(unkept, as_in_the_first_release)
    assert "has changed" in refusal(*command, "--table", other)
    assert "Wrote" in succeed(*command)


@pytest.mark.parametrize("name", ["m.PT", "m.json"])
def test_the_name_of_another_format_is_refused(unkept, tmp_path, name):
    assert "name it .safetensors or .onnx" in refusal(*export(unkept, tmp_path / name))
    assert not (tmp_path / name).exists()


def test_a_model_that_holds_rows_is_written_only_for_samples(small, tmp_path):
    (tmp_path / "near.py").write_text(
        "from sklearn.neighbors import KNeighborsClassifier\nnear = KNeighborsClassifier()\n"
    )
    succeed(*launch(small, tmp_path / "out", *SHAPE, "--algorithms", f"{tmp_path}/near.py:near"))
    command = export(tmp_path / "out", tmp_path / "model.safetensors", "--algorithm", "near")
    assert "--samples" in refusal(*command) and not list(tmp_path.rglob("*.safetensors"))
    succeed(*command, "--samples")
    assert len(domainbed_fair.load_model(tmp_path / "model.safetensors").predict(small)) == 900


def test_export_tells_a_plug_in_from_the_built_in_of_its_name(small, tmp_path):
    (tmp_path / "my.py").write_text(
        "from domainbed_fair import algorithms\nclass ERM(algorithms.ERM):\n"
        "    def objective(self, batch):\n        return {'loss': -super().objective(batch)['loss']}\n"
    )
    spec = f"{tmp_path}/my.py:ERM"
    succeed(*launch(small, tmp_path / "out", *SHAPE, "--algorithms", "ERM", spec))
    for given, expected in {"ERM": "ERM", "my.ERM": "my.ERM", spec: "my.ERM"}.items():
        for retrain in False, True:
            model = domainbed_fair.export(tmp_path / "out", given, tmp_path / "model", "s0", retrain=retrain)
            assert model.info["algorithm"] == expected


def test_a_held_out_domain_is_checked_once_for_all_algorithms(small, tmp_path, monkeypatch):
    checked = []
    monkeypatch.setattr(Pairing, "check_data", lambda _, envs: checked.append(list(envs)))
    succeed(*launch(small, tmp_path, "--algorithms", "ERM", "IRM", "CORAL", "--command_launcher", "dummy"))
    assert checked == [[0], [1], [2]]


def test_a_frozen_backbone_is_added_by_export_if_it_is_still_the_same(image_table, tmp_path):
    weights, folder = tmp_path / "weights.safetensors", tmp_path / "out"
    save_file(timm.create_model("test_resnet").state_dict(), weights)
    hparams = {"backbone": "test_resnet", "image_size": 32, "freeze_backbone": True}
    hparams["backbone_weights"] = str(weights)
    succeed(*launch(image_table, folder, *SHAPE, "--image", "image", "--steps", 3, "--hparams", hparams))
    assert {name.partition(".")[0] for name in load_file(next(folder.glob("*/model*")))} == {"classifier"}
    succeed(*export(folder, tmp_path / "kept"))
    succeed(*export(folder, tmp_path / "again", "--retrain"))
    assert same_weights(tmp_path / "kept", tmp_path / "again")
    succeed("sweep", "pack", "--output_dir", folder)
    for shared in (
        lzma.decompress((folder / "packed.jsonl.xz").read_bytes()),
        (tmp_path / "kept").read_bytes(),
    ):
        assert weights.name.encode() in shared and tmp_path.name.encode() not in shared
    save_file(timm.create_model("test_resnet").state_dict(), weights)
    assert "has changed" in refusal(*export(folder, tmp_path / "kept"))
