"""Classes written for DomainBed, from a small stand-in package with its layout."""

import itertools
import sys

import pytest
import torch
from helpers import launch, prepared, refusal, succeed, trained, validation, weights

import domainbed_fair
from domainbed_fair import hparams_registry, networks
from domainbed_fair.deploy.models import Model, NotStorable
from domainbed_fair.lib.errors import UserError
from domainbed_fair.optim.checkpoints import Checkpoint

PACKAGE = {
    "__init__": "",
    "networks": """
def Featurizer(input_shape, hparams):
    raise NotImplementedError(hparams["vit"])
""",
    "hparams_registry": """
import numpy as np

def default_hparams(algorithm, dataset):
    values = {"lr": 5e-5, "batch_size": 32, "vit": False, "smoothing": 0.1}
    if algorithm != "ERM":
        values |= {"spread": 1, "twice_spread": 2, "spread_iters": 2500, "mlp_width": 999}
    return values

def random_hparams(algorithm, dataset, seed):
    spread = np.random.RandomState(seed).choice(np.arange(1, 100))
    return default_hparams(algorithm, dataset) | {"spread": spread, "twice_spread": 2 * spread}
""",
    "algorithms": """
import torch
from standin import networks

class Spread(torch.nn.Module):
    def __init__(self, input_shape, num_classes, num_domains, hparams):
        super().__init__()
        self.hparams, self.taken = hparams, 0
        body = networks.Featurizer(input_shape, hparams)
        self.net = torch.nn.Sequential(body, torch.nn.Linear(body.n_outputs, num_classes).cuda())
        self.register_buffer("risks", torch.zeros(0))
        self.optimizers = [torch.optim.Adam(self.parameters(), hparams["lr"])]

    def update(self, minibatches, unlabeled=None):
        loss_of = torch.nn.CrossEntropyLoss(label_smoothing=self.hparams["smoothing"])
        risks = torch.stack([loss_of(self.net(x), y) for x, y in minibatches])
        self.taken, self.risks = self.taken + 1, risks.detach()
        loss = risks.mean() + self.hparams["spread"] * risks.var() / self.taken
        self.optimizers[0].zero_grad()
        loss.backward()
        self.optimizers[0].step()
        return {"loss": loss.item()}

    def predict(self, x):
        return self.net(x)

    def train(self):
        self.net.train()

    def eval(self):
        self.net.eval()

class Mirrored(Spread):
    def predict(self, x):
        return self.net(x) + self.net(x.flip(3))

class Centred(Spread):
    def predict(self, x):
        return self.net(x - x.mean(0))
""",
}
SPREAD = "standin.algorithms:Spread"


@pytest.fixture(scope="module", autouse=True)
def package(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fork")
    (folder / "standin").mkdir()
    for name, text in PACKAGE.items():
        (folder / "standin" / f"{name}.py").write_text(text)
    sys.path.append(str(folder))
    yield
    sys.path.remove(str(folder))


def test_it_learns_on_our_featurizer_and_leaves_its_package_alone(table):
    training = trained(table, SPREAD, 100)
    assert validation(training, "acc") > 0.75 and training.records[-1]["algorithm"] == "Spread"
    assert isinstance(training.algorithm.inner.net[0].network, networks.TableFeaturizer)
    assert sys.modules["standin.networks"].Featurizer.__module__ == "standin.networks"


def test_its_own_hyperparameters_come_from_its_registry_and_the_shared_ones_from_ours(table):
    ours, theirs = (hparams_registry.default_hparams(name, "Adult") for name in ("ERM", SPREAD))
    assert theirs == ours | {"spread": 1, "twice_spread": 2, "smoothing": 0.1, "spread_iters": 500}
    draws = [hparams_registry.random_hparams(SPREAD, "Adult", seed) for seed in range(5)]
    assert all(type(draw["spread"]) is int and draw["twice_spread"] == 2 * draw["spread"] for draw in draws)
    assert len({draw["spread"] for draw in draws}) > 1
    assert prepared(table, SPREAD, spread=0.5).algorithm.inner.hparams["spread"] == 0.5
    with pytest.raises(UserError, match="unknown hyperparameter 'vit'"):
        prepared(table, SPREAD, vit=True)


def test_a_class_that_needs_images_is_skipped_on_a_table(table, image_table, tmp_path):
    printed = succeed(
        *launch(table, tmp_path, "--algorithms", SPREAD, "standin.algorithms:Mirrored", "--test_envs", 0)
    )
    assert "fails on a table" in printed and "IndexError" in printed and not list(tmp_path.glob("Mirrored*"))
    assert trained(image_table, "standin.algorithms:Mirrored", 2).records[-1]["step"] == 1

    flags = ["--input_dir", tmp_path, "--algorithm", "Spread", "--test_env", 0]
    succeed("export", *flags, "--output", tmp_path / "model")
    flags = ["--model", tmp_path / "model", "--input", table, "--output", tmp_path / "out.csv"]
    assert f"--algorithm {SPREAD}" in refusal("predict", *flags)
    assert len(domainbed_fair.load_model(tmp_path / "model", SPREAD).predict(table)) == 4000


def test_it_resumes_exactly(table, tmp_path):
    whole, first, second = (prepared(table, SPREAD, 9, {"checkpoint_freq": 4}) for _ in range(3))
    list(whole.run())
    checkpoint = Checkpoint(tmp_path, torch.device("cpu"))
    checkpoint.due = 0
    list(itertools.islice(first.run(checkpoint), 2))
    list(second.run(checkpoint))
    assert torch.equal(weights(whole.algorithm), weights(second.algorithm))
    assert second.records[0] == first.records[0]  # with its timing, so it was not trained again


def test_a_model_that_reads_the_whole_batch_is_not_stored(table):
    with pytest.raises(NotStorable, match="depends on the other rows"):
        Model.of(trained(table, "standin.algorithms:Centred", 5))
