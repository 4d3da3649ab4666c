"""What a model file holds, and that it predicts what its job did."""

import random

import numpy as np
import pytest
import torch
from helpers import prepared, trained, write_table

from domainbed_fair import algorithms, networks
from domainbed_fair.deploy.models import Model, NotStorable
from domainbed_fair.lib.errors import UserError
from domainbed_fair.readers import synthetic

SPEC = f"{__name__}:"


class OtherLoss(algorithms.ERM):
    def objective(self, batch):
        return {"loss": 2 * super().objective(batch)["loss"]}


class RarelyOtherwise(algorithms.ERM):
    def predict(self, x):
        return torch.where(x[:, :1] > 0.97, -1, 1) * super().predict(x)


class OtherLayer(algorithms.ERM):
    def build(self, data):
        self.featurizer.mlp.layers[1] = torch.nn.ReLU6()


class Hooked(algorithms.ERM):
    def build(self, data):
        self.classifier.register_forward_hook(lambda module, inputs, logits: logits.clamp(max=50))


class StateOutsideItsWeights(algorithms.ERM):
    shift = 0

    def prepare(self, train):
        self.shift = torch.tensor([0, 0.1])

    def predict(self, x):
        return super().predict(x) + self.shift


class KeepsItsRows(algorithms.ERM):
    def build(self, data):
        self.register_buffer("rows", torch.zeros(0))

    def prepare(self, train):
        self.rows = train.map(torch.clone)

    def predict(self, x):
        return super().predict(x) + self.rows.mean()


class OwnFeaturizer(algorithms.ERM):
    def make_featurizer(self):
        return networks.Featurizer(self.hparams.data.input_shape, self.hparams)


def temperature(hparams):
    return hparams.get("temperature", 1)


class ReadsItsOwnKeys(algorithms.ERM):
    def objective(self, batch):
        scale = self.hparams[f"scale_{len(batch)}"] / temperature(self.hparams)
        return {"loss": scale * super().objective(batch)["loss"]}


@pytest.mark.parametrize(
    ("name", "architecture"),
    [("OtherLoss", "ERM"), ("RarelyOtherwise", None), ("OtherLayer", None), ("Hooked", None)],
)
def test_only_a_model_with_erms_structure_is_stored_as_erm(table, tmp_path, name, architecture):
    training = trained(table, SPEC + name, 5)
    Model.of(training).save(tmp_path / "model")
    loaded = Model.load(tmp_path / "model", None if architecture else SPEC + name)
    assert (loaded.info["architecture"], loaded.info["format"]) == (architecture, 2)
    assert torch.equal(
        training.train.map(loaded.classifier.predict), training.train.map(training.algorithm.predict)
    )


@pytest.mark.parametrize(
    ("name", "reason"), [("StateOutsideItsWeights", "buffers"), ("KeepsItsRows", "--samples")]
)
def test_a_model_that_would_not_work_or_would_leak_is_refused(table, name, reason):
    with pytest.raises(NotStorable, match=reason):
        Model.of(trained(table, SPEC + name, 2))


@pytest.mark.parametrize("name", ["ERM", "FEDORAPlus", SPEC + "OtherLoss", SPEC + "RarelyOtherwise"])
def test_saving_disturbs_no_stream_and_no_mode(table, name):
    training = trained(table, name, 2, mlp_dropout=0.5)

    def state():
        streams = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
        return streams, [module.training for module in training.algorithm.modules()]

    before = state()
    Model.of(training)
    assert state() == before


def test_a_file_holds_no_small_count_or_its_metrics(tmp_path):
    frame = synthetic.biased_frame(1200)
    frame = frame[(frame["site"] != "s1") | (frame.groupby("site").cumcount() < 70)]
    training = trained(write_table(frame, tmp_path), "FEDORAPlus", 2)
    Model.of(training).save(tmp_path / "model")
    info, counts = Model.load(tmp_path / "model").info, training.data.cell_counts
    assert ((counts > 0) & (counts < 20)).any() and "validation (s1)" not in info["metrics"]
    assert info["data"]["cell_counts"] == np.where(counts < 20, 0, counts).tolist()
    assert "validation (s2)" in info["metrics"]


def test_a_file_names_no_folder(image_table, tmp_path):
    training = trained(image_table, "ERM", 1)
    training.job.hparams["backbone_weights"] = str(tmp_path / "weights.safetensors")
    Model.of(training).save(tmp_path / "model")
    assert tmp_path.parent.name.encode() not in (tmp_path / "model").read_bytes()
    assert isinstance(Model.load(tmp_path / "model").classifier.featurizer, networks.Convolutional)


def test_a_plug_in_without_hparams_takes_only_the_keys_that_it_reads(table):
    assert trained(table, SPEC + "ReadsItsOwnKeys", 1, scale_3=0, temperature=2).records[0]["loss"] == 0
    for name in "ReadsItsOwnKeys", "OtherLoss":
        with pytest.raises(UserError, match="unknown hyperparameter 'vit'"):
            prepared(table, SPEC + name, vit=True)
    with pytest.raises(UserError, match="unknown hyperparameter 'resnet18'"):
        prepared(table, SPEC + "OwnFeaturizer", resnet18=True)
