"""`freeze_backbone`: images embedded once, so that algorithms can treat them as a table."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from domainbed_fair import networks
from domainbed_fair.data.data_info import DataInfo, HParams
from domainbed_fair.data.inputs import image_inputs, in_parts
from domainbed_fair.data.samples import Column, Samples
from domainbed_fair.lib.cache import cached
from domainbed_fair.lib.devices import precision_used, uses_bfloat16
from domainbed_fair.lib.hashing import digest, without_paths


def frozen_backbone(
    hparams: Mapping[str, Any], bfloat16: bool, load_pretrained: bool = True
) -> networks.Backbone:
    shape = 3, hparams["image_size"], hparams["image_size"]
    data = DataInfo(shape, "image", np.ones((1, 2, 2)), bfloat16=bfloat16, load_pretrained=load_pretrained)
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)  # for random weights
        return networks.Backbone(HParams(hparams, data)).eval()


@torch.no_grad()
def embed(backbone: torch.nn.Module, pixels: np.ndarray, device: torch.device) -> np.ndarray:
    inputs = image_inputs(pixels, np.arange(len(pixels)), device)
    positions, at_once = torch.arange(len(pixels), device=device), 128 if device.type == "cuda" else 8
    return in_parts(backbone.to(device), inputs, positions, at_once, "Embedding images").cpu().numpy()


def feature_columns(count: int) -> tuple[Column, ...]:
    return tuple(Column(f"feature {index}") for index in range(count))


def embedded(samples: Samples, hparams: Mapping[str, Any], device: torch.device) -> Samples:
    name = networks.backbone_name(hparams)
    bfloat16 = uses_bfloat16(hparams["precision"], device)
    precision = precision_used(device, bfloat16)
    identity = digest(samples.fingerprint, name, without_paths(hparams)["backbone_weights"])

    def build(folder: Path) -> None:
        np.save(folder / "features.npy", embed(frozen_backbone(hparams, bfloat16), samples.x, device))

    features = np.load(
        cached("features", digest(identity, precision, device.type), build) / "features.npy", "r"
    )
    return dataclasses.replace(
        samples,
        x=features,
        columns=feature_columns(features.shape[1]),
        x_digest=identity,
        caveats=(*samples.caveats, f"frozen {name} features, computed in {precision}"),
    )
