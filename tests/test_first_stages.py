import math

import numpy as np
import pytest
import scipy.integrate
import scipy.stats
import torch
from helpers import ROLES, SMALL_IMAGES, first_batch, prepared, succeed, trained, weights
from PIL import Image

from domainbed_fair.data.batches import Rows
from domainbed_fair.data.data_info import with_data
from domainbed_fair.diagnostics import shift
from domainbed_fair.generators import blocks, quality
from domainbed_fair.generators.transformation import Transformation
from domainbed_fair.hparams_registry import default_hparams


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("DOMAINBED_FAIR_CACHE", str(tmp_path))
    return tmp_path / "first_stages"


def test_draws_and_ablations_share_one_t_and_a_cache_hit_changes_nothing(table, cache):
    first, second = (trained(table, "FEDORA", 10, pretrain_steps=10) for _ in range(2))
    trained(table, "FEDORA_NoFair", 10, flags={"hparams_seed": 3, "seed": 5}, pretrain_steps=10)
    assert (
        torch.equal(weights(first.algorithm), weights(second.algorithm)) and len(list(cache.iterdir())) == 1
    )
    trained(table, "FEDORA", 10, flags={"trial_seed": 1}, pretrain_steps=10)
    assert len(list(cache.iterdir())) == 2


def test_a_damaged_cache_entry_is_rebuilt(table, cache):
    first = trained(table, "FEDORA", 10, pretrain_steps=10)
    (stored,) = cache.glob("*/weights.safetensors")
    stored.write_bytes(stored.read_bytes()[:-400] + bytes(400))
    assert torch.equal(
        weights(first.algorithm), weights(trained(table, "FEDORA", 10, pretrain_steps=10).algorithm)
    )


def test_the_anchors_tie_the_group_to_the_sample(table):
    anchored, papers = (trained(table, "FEDORA", 1, pretrain_steps=400, t_anchor=weight) for weight in (1, 0))
    report, papers_report = anchored.algorithm.generator.report, papers.algorithm.generator.report
    assert report["group_read"] > 0.8 and report["label_kept"] > 0.8 and 0.4 < report["group_shares"][1] < 0.6
    assert papers_report["group_read"] < report["group_read"] - 0.1 and "FAILS" in papers_report["summary"]
    assert "group_read" in papers.records[-1]["first_stage_failed"]


def test_the_report_catches_a_t_that_changes_nothing(table):
    training = prepared(table, "FEDORA", pretrain_steps=400)
    model = training.algorithm.generator
    model.forward, model.compose = (lambda x, z: (x, torch.randint_like(z, 2))), (lambda x, *_: x)
    assert quality.assess(model, training.train, training.data, True)["failed"] == [
        "group_read",
        "style_changes_domain",
    ]


def test_samples_of_a_table_are_valid_rows(table):
    training = trained(table, "FEDORA", 1, pretrain_steps=10)
    batch = first_batch(training)
    numbers, *blocks = training.algorithm.generator(batch.x, batch.z)[0].split([4, 5, 5], 1)
    assert numbers.abs().max() <= 1
    assert all((block.sum(1) == 1).all() and (block.amax(1) == 1).all() for block in blocks)


def test_without_a_sensitive_factor_a_sample_keeps_its_group(table):
    training = trained(table, "FEDORA_NoEa", 1, pretrain_steps=2)
    batch = first_batch(training)
    assert torch.equal(training.algorithm.generator(batch.x, batch.z)[1], batch.z)


@pytest.mark.parametrize("size", [(28, 28), (33, 47), (224, 224)])
def test_t_takes_images_of_any_size(size):
    hparams = default_hparams("FEDORA", "ccMNIST") | {"pretrain_batch_size": 2, "generator_width": 4}
    model, labels = Transformation(with_data(hparams, (3, *size), 2, 2, 2)), torch.tensor([0, 1])
    rows = Rows(torch.rand(2, 3, *size).__getitem__, labels, labels, labels, str)
    model.start(rows)
    assert model.update(rows, 0).isfinite()
    samples = model(rows.inputs(labels), labels)[0]
    assert samples.shape == (2, 3, *size) and samples.min() >= 0 and samples.max() <= 1


def test_save_images(table, image_table, tmp_path):
    flags = [*ROLES, "--output_dir", tmp_path, "--hparams"]
    succeed(
        "save_images",
        "--dataset",
        image_table,
        "--image",
        "image",
        *flags,
        SMALL_IMAGES | {"pretrain_steps": 2},
    )
    assert [Image.open(tmp_path / name).width // 88 for name in ("samples.png", "factors.png")] == [7, 4]
    assert "quality checks" in succeed("save_images", "--dataset", table, *flags, {"pretrain_steps": 2})
    assert (tmp_path / "samples.csv").read_text().count("transformed") == 8


def test_estimated_distances_are_just_below_those_of_gaussians():
    torch.manual_seed(0)
    means, domain = [0, 0, 1, 3], torch.arange(4).repeat_interleave(20_000)
    x = torch.randn(len(domain), 1) + torch.tensor(means)[domain, None]
    rows = Rows(x.__getitem__, 0 * domain, 0 * domain, domain, str)
    found = shift.estimated_distances(rows, with_data({}, (1,), 2, 4, 2).data)[0]
    for mean, estimate in zip(means, found, strict=True):
        p, q = scipy.stats.norm(0).pdf, scipy.stats.norm(mean).pdf
        divergence = scipy.integrate.quad(
            lambda t, p=p, q=q: p(t) * math.log(2 * p(t) / (p(t) + q(t))), -9, 9
        )[0]
        assert -0.04 < estimate - np.sqrt(max(divergence, 0)) < 0.02


def test_describe(table, tmp_path):
    printed = succeed("describe", "--dataset", "Adult", "--no_shifts")
    assert "private 33,906 0.09 0.28 0.33 0.19 0.78" in " ".join(printed.split())
    succeed("train", "--dataset", table, *ROLES, "--steps", 20, "--output_dir", tmp_path)
    printed = " ".join(succeed("describe", "--run", tmp_path).split())
    assert "not a guarantee" in printed and "estimates from below" in printed
    near, far = (float(printed.split(f"s0 - {site}")[1].split()[0]) for site in ("s1", "s3"))
    assert near < far


def test_the_generators_instance_norm_is_pytorchs():
    torch.manual_seed(0)
    maps, weights = torch.randn(2, 3, 4, 5, 6)
    results = []
    for normalise in blocks._InstanceNorm(), torch.nn.InstanceNorm2d(4):
        found = normalise(given := maps.clone().requires_grad_())
        results.append((found, *torch.autograd.grad(found, given, weights)))
    torch.testing.assert_close(*results)
