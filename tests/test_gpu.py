"""What only a card can show. A few cases also run on the CPU, so that the tests themselves stay sound."""

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import FOR_IMAGES, VARIANTS, launch, prepared, succeed, weights

import domainbed_fair
from domainbed_fair import hparams_registry
from domainbed_fair.optim.checkpoints import Checkpoint

needs_gpu = pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]
CASES = [
    pytest.param(dataset, *variant, "cuda", marks=needs_gpu)
    for dataset in ("table", "image_table")
    for variant in VARIANTS
    if dataset != "table" or variant[0] not in FOR_IMAGES
]


def short_job(dataset, name, hparams, device, steps=14):
    quick = {"pretrain_steps": 16, "ftcs_update_every": 3, "irm_penalty_anneal_iters": 6}
    known = hparams_registry.default_hparams(name, "Adult")
    hparams = hparams | {key: value for key, value in quick.items() if key in known}
    flags = {"task": "domain_adaptation", "device": device, "checkpoint_freq": 7}
    return prepared(dataset, name, steps, flags, **hparams)


@pytest.mark.parametrize(("dataset", "name", "hparams", "device"), [("table", "FEDORA", {}, "cpu"), *CASES])
def test_every_algorithm_runs(dataset, name, hparams, device, request):
    training = short_job(request.getfixturevalue(dataset), name, hparams, device)
    last = list(training.run())[-1]
    assert last["device"] == device and 0 < last["env0_in_acc"] <= 1


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["FEDORA", "IRM", "FTCS", "LAFTR"])
def test_a_job_resumes(name, device, table, tmp_path, monkeypatch):
    monkeypatch.setattr("domainbed_fair.optim.checkpoints.SHORTEST_INTERVAL", 0)
    monkeypatch.setattr("domainbed_fair.optim.checkpoints.INTERVAL_PER_SAVING_TIME", 0)
    whole = short_job(table, name, {}, device, steps=22)
    list(whole.run(Checkpoint(tmp_path, whole.device)))
    resumed = short_job(table, name, {}, device, steps=22)
    assert Checkpoint(tmp_path, resumed.device).load()["step"] == 15
    list(resumed.run(Checkpoint(tmp_path, resumed.device)))
    torch.testing.assert_close(weights(resumed.algorithm), weights(whole.algorithm))


@pytest.mark.parametrize("device", DEVICES)
def test_a_sweeps_model_scores_on_the_cpu_as_in_its_record(device, table, tmp_path):
    succeed(*launch(table, tmp_path, "--device", device, "--steps", 101))
    model = domainbed_fair.export(tmp_path, "ERM", tmp_path / "m.safetensors", test_env="s0")
    rows = pd.read_csv(table).query("site == 's0'")
    found = domainbed_fair.results(tmp_path).query("selection == 'training_domain' and algorithm == 'ERM'")
    recorded = found.set_index(["test_env", "metric"])["mean"]["s0", "acc"]
    assert np.mean(model.predict(rows)["prediction"] == rows["label"]) == pytest.approx(recorded, abs=0.04)
