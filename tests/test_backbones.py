import weakref

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from helpers import trained

from domainbed_fair import networks
from domainbed_fair.data.data_info import DataInfo, HParams
from domainbed_fair.deploy.models import Model
from domainbed_fair.lib.errors import UserError
from domainbed_fair.readers.embedding import embed


def settings(name, size=32, weights="random"):
    return {"backbone": name, "backbone_weights": str(weights), "image_size": size}


def backbone(name, size=32, weights="random"):
    networks.check_backbone(hparams := settings(name, size, weights))
    return networks.Backbone(HParams(hparams, DataInfo((3, size, size), "image", np.ones((1, 2, 2)))))


def saved(name, path):
    safetensors.torch.save_file(weights := timm.create_model(name).state_dict(), path)
    return weights


@pytest.mark.parametrize("frozen", [False, True])
def test_a_vit_at_another_size_is_trained_saved_and_loaded(image_table, tmp_path, frozen):
    saved("test_vit", file := tmp_path / "vit.safetensors")
    hparams = settings("test_vit", 32, file) | {"freeze_backbone": frozen, "precision": "float32"}
    model = Model.of(trained(image_table, "ERM", 2, **hparams))
    model.save(tmp_path / "model.safetensors")
    file.unlink()
    pixels = np.random.default_rng(0).integers(256, size=(5, 32, 32, 3), dtype=np.uint8)
    scores = Model.load(tmp_path / "model.safetensors").probabilities(pixels)
    assert scores == pytest.approx(model.probabilities(pixels)) and scores[:, 0].std() > 0


def test_dinov2_at_another_size():
    assert backbone("vit_small_patch14_dinov2", 28)(torch.rand(2, 3, 28, 28)).shape == (2, 384)


def test_a_vits_safetensors_file_is_read(tmp_path):
    weights = saved("vit_tiny_patch16_224", tmp_path / "vit.safetensors")
    model = backbone("vit_tiny_patch16_224", 32, tmp_path / "vit.safetensors").network.layers[0]
    assert torch.equal(model.blocks[3].attn.qkv.weight, weights["blocks.3.attn.qkv.weight"])


@pytest.mark.parametrize(
    ("hparams", "cause"),
    [
        (settings("resnet18.a9_in1k"), "unknown backbone 'resnet18.a9_in1k'; the nearest is 'resnet18.a"),
        (settings("resnet81"), "unknown backbone"),
        (settings("test_vit", 8), "cannot take image_size 8; its own is 160"),
        (settings("gmlp_s16_224", 32, "pretrained"), "cannot take image_size 32; its own is 224"),
        (settings("small_cnn") | {"freeze_backbone": True}, "needs a pretrained backbone"),
        (settings("resnet200", weights="pretrained"), "no pretrained resnet200"),
        (settings("test_resnet", weights=__file__), "does not hold the weights"),
    ],
)
def test_what_would_fail_in_every_job_is_refused(hparams, cause):
    with pytest.raises(UserError, match=cause):
        networks.check_backbone(hparams)


def test_another_models_weights_are_refused(tmp_path):
    saved("test_vit", tmp_path / "vit.safetensors")
    with pytest.raises(UserError, match="does not hold the weights of timm's test_resnet"):
        backbone("test_resnet", 32, tmp_path / "vit.safetensors")


@pytest.mark.parametrize(
    "norm", [torch.nn.BatchNorm1d, torch.nn.BatchNorm3d, torch.nn.SyncBatchNorm, timm.layers.EvoNorm2dB0]
)
def test_every_kind_of_batch_norm_is_frozen(norm):
    model = backbone("test_resnet.r160_in1k")
    model.extra = norm(4)
    model.train()
    assert not model.extra.training and not model.network.layers[0].bn1.training
    assert model.network.layers[1].training


def test_embedding_lets_go_of_each_part():
    """Kept parts fragment the heap, which then grows by half a megabyte for each photograph."""
    parts, held = [], []

    def note(_network, _inputs, part):
        held.append(sum(earlier() is not None for earlier in parts))
        parts.append(weakref.ref(part))

    network = torch.nn.Flatten()
    network.register_forward_hook(note)
    pixels = np.random.default_rng(0).integers(256, size=(50, 1, 1, 3), dtype=np.uint8)
    assert embed(network, pixels, torch.device("cpu")) == pytest.approx(pixels[:, 0, 0] / 255)
    assert len(parts) > 3 and max(held) <= 1
