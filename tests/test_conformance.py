import contextlib
import functools

import pytest
import torch
import torch.nn.functional as F
from helpers import FOR_IMAGES, VARIANTS, first_batch, prepared

from domainbed_fair import algorithms, check_algorithm, hparams_registry
from domainbed_fair.conformance import check_dataset, check_metric
from domainbed_fair.data.batches import Batch, Cells, Partners, Rows, Unlabeled
from domainbed_fair.generators.base import FirstStage


@pytest.mark.parametrize(("name", "hparams"), VARIANTS)
def test_every_built_in_conforms(name, hparams):
    assert check_algorithm(algorithms.get_algorithm_class(name), hparams) is None


class DividesByGroupSize(algorithms.ERM):
    def objective(self, batch):
        row_losses = F.cross_entropy(self.predict(batch.x), batch.y, reduction="none")
        return {"loss": ((row_losses * batch.z).sum() / batch.z.sum())}


class NoisyPredictions(algorithms.ERM):
    def predict(self, x):
        return F.dropout(self.network(x), 0.5)


class LearnsWhileEvaluating(algorithms.ERM):
    def build(self, data):
        self.register_buffer("rows_seen", torch.tensor(0))

    def predict(self, x):
        self.rows_seen += len(x)
        return self.network(x)


class HidesItsState(algorithms.ERM):
    def build(self, data):
        self.countdown = iter(range(1, 10**6))

    def objective(self, batch):
        return {"loss": super().objective(batch)["loss"] * next(self.countdown)}


class BadDraws(algorithms.ERM):
    HPARAMS = {"power": hparams_registry.Choice([float("nan")], default=1.0)}


@pytest.mark.parametrize(
    ("algorithm", "complaint"),
    [
        (DividesByGroupSize, "one-group"),
        (NoisyPredictions, "two evaluations differ"),
        (LearnsWhileEvaluating, "evaluation changes"),
        (HidesItsState, "saving and loading"),
        (BadDraws, "draw 1 fails"),
    ],
)
def test_faults_are_found(algorithm, complaint):
    with pytest.raises(AssertionError, match=complaint):
        check_algorithm(algorithm)


def test_an_estimator_is_checked_as_an_object_or_by_its_spec(tmp_path):
    from sklearn.linear_model import LogisticRegression

    assert check_algorithm(LogisticRegression()) is None
    (tmp_path / "unseeded.py").write_text(
        "import numpy as np\nfrom sklearn.linear_model import LogisticRegression\n"
        "class Noisy(LogisticRegression):\n    def fit(self, x, y):\n"
        "        return super().fit(x, np.random.default_rng().permutation(y))\n"
    )
    with pytest.raises(AssertionError, match="different weights twice"):
        check_algorithm(f"{tmp_path}/unseeded.py:Noisy")


def test_a_metric_is_checked():
    assert check_metric(lambda y, probabilities, z: (probabilities[:, 1] - y).std()) is None
    with pytest.raises(AssertionError, match="one number"):
        check_metric(lambda y, probabilities, z: "0.5")


DATASET = """
from dataclasses import replace
import numpy as np
from domainbed_fair.datasets import MultipleDomainDataset
from domainbed_fair.readers import synthetic

class Sites(MultipleDomainDataset, register=False):
    ENVIRONMENTS = ["s0", "s1", "s2", "s3"]

    @classmethod
    def read(cls, root, settings):
        rows = cls.from_frame(synthetic.biased_frame(400), **synthetic.TABLE_FLAGS)
        return {}
"""


@pytest.mark.parametrize(
    ("returned", "complaint"),
    [
        ("rows", None),
        ("rows.x", "must return Samples"),
        ("replace(rows, y=np.random.permutation(rows.y))", "two readings"),
        ("replace(rows, y=rows.y + 1)", "count the classes from 0"),
        ("replace(rows, z=rows.z[1:])", "for each row"),
        ("replace(rows, x=rows.x.astype(float))", "float32"),
        ("replace(rows, groups=('f', 'f'))", "different texts"),
        ("replace(rows, domains=rows.domains[::-1])", "ENVIRONMENTS"),
        ("replace(rows, x=rows.x - 1)", "its categories"),
    ],
)
def test_a_dataset_is_checked(returned, complaint, tmp_path):
    (tmp_path / "sites.py").write_text(DATASET.format(returned))
    with pytest.raises(AssertionError, match=complaint) if complaint else contextlib.nullcontext():
        assert check_dataset(f"{tmp_path}/sites.py:Sites") is None


def on_meta(value):
    if isinstance(value, torch.Tensor):
        return value.to("meta")
    if isinstance(value, Rows):
        inputs = functools.partial(value.inputs(torch.arange(len(value))).to("meta").index_select, 0)
        return Rows(inputs, on_meta(value.y), on_meta(value.z), on_meta(value.domain), str)
    if isinstance(value, Cells | Partners | Batch | torch.nn.Module):
        vars(value).update({name: on_meta(part) for name, part in vars(value).items()})
    return [on_meta(part) for part in value] if isinstance(value, list) else value


@pytest.mark.parametrize(("name", "hparams"), VARIANTS)
@pytest.mark.parametrize("dataset", ["table", "image_table"])
def test_no_step_reads_from_the_device(name, hparams, dataset, request, monkeypatch):
    """The meta device holds no values, so it refuses whatever would make a GPU wait or copy to the host."""
    if name in FOR_IMAGES and dataset == "table":
        pytest.skip("needs images")
    known = hparams_registry.default_hparams(name, "Adult")
    quick = {"pretrain_steps": 2, "ftcs_update_every": 1, "d_steps_per_g_step": 1}
    hparams = hparams | {key: value for key, value in quick.items() if key in known}
    hparams |= {"precision": "float32"} if dataset == "image_table" else {}
    training = prepared(
        request.getfixturevalue(dataset), name, flags={"task": "domain_adaptation"}, **hparams
    )
    algorithm, train = training.algorithm, training.train
    algorithm.prepare(train)
    batch, stages = first_batch(training), [m for m in algorithm.children() if isinstance(m, FirstStage)]
    for stage in stages:
        stage.requires_grad_(True).start(train)
    algorithm.to("meta")
    for module in algorithm.modules():
        on_meta(module)
        for optimizer in (
            value for value in vars(module).values() if isinstance(value, torch.optim.Optimizer)
        ):
            optimizer.param_groups = [{"params": list(algorithm.parameters())}]
            monkeypatch.setattr(optimizer, "step", lambda: None)
    monkeypatch.setattr(torch.Tensor, "backward", lambda loss, **_: None)

    for stage in stages:
        assert stage.update(on_meta(train), 4).is_meta
    terms = algorithm.update(on_meta(batch), Unlabeled(batch.x, batch.z))
    assert all(value.is_meta for value in terms.values())
