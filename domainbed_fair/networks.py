"""Featurizers, heads and adversaries."""

import itertools
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from domainbed_fair.data.data_info import DataInfo, HParams, with_data
from domainbed_fair.data.encoding import TableEncoding
from domainbed_fair.lib.distributions import ByKind, Choice, LogUniform
from domainbed_fair.lib.errors import UserError, unknown
from domainbed_fair.lib.hashing import seed_from

LEARNING_RATE = ByKind(
    table=LogUniform(3e-4, 1e-2, default=1e-3),
    small_image=LogUniform(10**-4.5, 10**-2.5, default=1e-3),
    image=LogUniform(1e-5, 10**-3.5, default=5e-5),
)
MANY_CATEGORIES = 500
TABLE_MLP = {"mlp_width": 64, "mlp_depth": 3, "mlp_dropout": 0.0}
# On tables `mlp_*` sizes the featurizer too, so there it stays what every other algorithm has.
DISCRIMINATOR_SIZES = {
    name: ByKind(table=TABLE_MLP[name], small_image=search, image=search)
    for name, search in {
        "mlp_width": LogUniform(64, 1024, default=256, integer=True),
        "mlp_depth": Choice([3, 4, 5], default=3),
        "mlp_dropout": Choice([0.0, 0.1, 0.5], default=0.0),
    }.items()
}


def perceptron(*widths: int, dropout: float = 0.0, norm: type[nn.Module] | None = None) -> nn.Sequential:
    """Linear layers of the given widths with ReLUs between them."""
    layers: list[nn.Module] = []
    for inputs, outputs in itertools.pairwise(widths[:-1]):
        layers.append(nn.Linear(inputs, outputs))
        if norm:
            layers.append(norm(outputs))
        if dropout:
            layers.append(nn.Dropout(dropout))
        layers.append(nn.ReLU(inplace=True))
    return nn.Sequential(*layers, nn.Linear(widths[-2], widths[-1]))


class MLP(nn.Module):
    """`mlp_depth` linear layers, the last with no activation."""

    def __init__(self, n_inputs: int, n_outputs: int, hparams: Mapping[str, Any]) -> None:
        super().__init__()
        hidden = [hparams["mlp_width"]] * (hparams["mlp_depth"] - 1)
        self.layers = perceptron(n_inputs, *hidden, n_outputs, dropout=hparams["mlp_dropout"])
        self.n_outputs = n_outputs

    def forward(self, x: Tensor) -> Tensor:
        return self.layers(x)


class PiecewiseLinear(nn.Module):
    """Expands each numeric input into one ramp for each quantile bin (Gorishniy et al., 2022)."""

    slopes: Tensor
    offsets: Tensor

    def __init__(self, encoding: TableEncoding) -> None:
        super().__init__()
        bins = torch.tensor([column.bins for column in encoding.numeric if column.bins > 1])[:, None]
        ramps = torch.arange(int(bins.max()) if len(bins) else 0)
        self.register_buffer("slopes", bins / 2, persistent=False)
        self.register_buffer("offsets", bins / 2 - ramps, persistent=False)
        self.n_outputs = encoding.width - len(bins) + self.offsets.numel()

    def forward(self, x: Tensor) -> Tensor:
        expanded = len(self.slopes)
        if not expanded:
            return x
        ramps = torch.addcmul(self.offsets, x[:, :expanded, None], self.slopes).clamp_(0, 1).flatten(1)
        return ramps if expanded == x.shape[1] else torch.cat([ramps, x[:, expanded:]], 1)


class TableFeaturizer(nn.Module):
    def __init__(self, hparams: HParams) -> None:
        super().__init__()
        self.encoding = hparams.data.encoding
        self.expand = PiecewiseLinear(self.encoding)
        self.n_outputs = hparams["mlp_width"]
        self.mlp = MLP(self.expand.n_outputs, self.n_outputs, hparams)

    def forward(self, x: Tensor) -> Tensor:
        return self.mlp(self.expand(x)) if x.shape[1] == self.encoding.width else self._of_coded(x)

    def _of_coded(self, x: Tensor) -> Tensor:
        """A category's weights are looked up, where its one-hot block would be multiplied by them all."""
        first: Any = self.mlp.layers[0]
        count = len(self.encoding.numeric)
        numbers, codes = self.expand(x[:, :count]), x[:, count:].long()
        places = (
            torch.from_numpy(self.encoding.block_starts).to(x.device) + numbers.shape[1] - count + codes - 1
        )
        looked_up = (first.weight.T[places] * (codes > 0)[..., None]).sum(1)
        return self.mlp.layers[1:](
            F.linear(numbers, first.weight[:, : numbers.shape[1]], first.bias) + looked_up
        )


def takes_codes(network: nn.Module) -> bool:
    """Whether it reads coded inputs, and has so many categories that this pays."""
    first = network[0] if type(network) is nn.Sequential else None
    return type(first) is TableFeaturizer and sum(first.encoding.block_sizes) > MANY_CATEGORIES


class Convolutional(nn.Module):
    """Runs its layers channels-last, and in bfloat16 where the job does. What comes out is float32."""

    def __init__(self, data: DataInfo, n_outputs: int, *layers: nn.Module) -> None:
        super().__init__()
        self.layers = nn.Sequential(*layers).to(memory_format=torch.channels_last)
        self.reduced, self.n_outputs = data.bfloat16, n_outputs

    def forward(self, x: Tensor) -> Tensor:
        if not self.reduced:
            return self.layers(x)
        with torch.autocast(x.device.type, torch.bfloat16):
            return self.layers(x).float()


class NarrowGroupNorm(nn.GroupNorm):
    """On a CPU, PyTorch's bfloat16 kernel is ten times slower than float32 for groups of few channels."""

    def forward(self, x: Tensor) -> Tensor:
        narrow = x.is_cpu and self.num_channels < 16 * self.num_groups
        return super().forward(x.float() if narrow else x)


def flattened(layers: list[nn.Module]) -> list[nn.Module]:
    """Before the last activation, whose backward pass is slow on a gradient in another memory layout."""
    return [*layers[:-1], nn.Flatten(), layers[-1]]


def small_cnn(data: DataInfo, width: int = 16) -> Convolutional:
    """Strided convolutions down to at most 4 × 4, then one hidden layer: sized for a CPU."""
    channels, *size = data.input_shape
    layers: list[nn.Module] = []
    while max(size) > 4 or not layers:
        outputs = min(2 * channels, 8 * width) if layers else width
        kernel = 3 if layers else 5
        layers += [
            nn.Conv2d(channels, outputs, kernel, 2, kernel // 2),
            NarrowGroupNorm(4, outputs),
            nn.ReLU(),
        ]
        channels, size = outputs, [(side + 1) // 2 for side in size]
    head = nn.Linear(channels * size[0] * size[1], 8 * width), nn.ReLU()
    return Convolutional(data, 8 * width, *flattened(layers), *head)


class SpatialMean(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.mean((2, 3))


def mnist_cnn(data: DataInfo) -> Convolutional:
    """The architecture that DomainBed uses for MNIST."""
    layers: list[nn.Module] = []
    for inputs, outputs, stride in (data.input_shape[0], 64, 1), (64, 128, 2), (128, 128, 1), (128, 128, 1):
        layers += [
            nn.Conv2d(inputs, outputs, 3, stride, 1),
            nn.ReLU(inplace=True),
            NarrowGroupNorm(8, outputs),
        ]
    return Convolutional(data, 128, *layers, SpatialMean())


def pixel_mlp(data: DataInfo, width: int = 512) -> Convolutional:
    """Two hidden layers on the pixels, as in FCR's synthetic experiment."""
    hidden = perceptron(math.prod(data.input_shape), width, width)
    return Convolutional(data, width, Centred(), nn.Flatten(), hidden, nn.ReLU())


class Centred(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x - 0.5


class Backbone(nn.Module):
    """A pretrained timm model without its head."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, hparams: HParams) -> None:
        super().__init__()
        weights = hparams["backbone_weights"] if hparams.data.load_pretrained else "random"
        model = _timm_model(backbone_name(hparams), weights, hparams.data.input_shape[1:])
        self.register_buffer("mean", torch.tensor(model.pretrained_cfg["mean"]).view(1, -1, 1, 1))
        self.register_buffer("deviation", torch.tensor(model.pretrained_cfg["std"]).view(1, -1, 1, 1))
        self.n_outputs, self.freeze_bn = model.head_hidden_size, hparams.get("freeze_bn", True)
        dropout = nn.Dropout(hparams.get("resnet_dropout", 0.0))
        self.network = Convolutional(hparams.data, self.n_outputs, model, dropout)
        self.train()

    def forward(self, x: Tensor) -> Tensor:
        return self.network((x - self.mean) / self.deviation)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for module in self.modules() if self.freeze_bn else ():
            if getattr(module, "running_var", None) is not None:  # timm has kinds that PyTorch lacks
                module.eval()
        return self


OWN_BACKBONES = {"small_cnn": small_cnn, "mnist_cnn": mnist_cnn, "mlp": pixel_mlp}
NAMED_WEIGHTS = ("pretrained", "random")  # any other is a file
TIMM_TAGS = {"resnet18": "resnet18.a1_in1k", "resnet50": "resnet50.a1_in1k"}  # timm's defaults may move


def backbone_name(hparams: Mapping[str, Any]) -> str:
    return "resnet18" if hparams.get("resnet18") else hparams["backbone"]


def check_backbone(hparams: Mapping[str, Any]) -> None:
    """Refuse a backbone, an image size or a weights file that would not work, before any job starts."""
    name, weights = backbone_name(hparams), hparams["backbone_weights"]
    if weights not in NAMED_WEIGHTS and not Path(weights).is_file():
        raise UserError(f"backbone_weights must be 'pretrained', 'random' or a file, and {weights!r} is none")
    if name in OWN_BACKBONES and hparams.get("freeze_backbone"):
        raise UserError("freeze_backbone needs a pretrained backbone, such as resnet18")
    if name in OWN_BACKBONES or (name in TIMM_TAGS and weights in NAMED_WEIGHTS):
        return
    _check_timm_name(name, weights)
    with torch.random.fork_rng([]):
        _try_timm_model(name, weights, hparams["image_size"])


def _check_timm_name(name: str, weights: str) -> None:
    import timm

    architecture, _, tag = name.partition(".")
    if not timm.is_model(name):
        raise unknown("backbone", name, [*OWN_BACKBONES, *timm.list_models()])
    tagged = timm.list_models(f"{architecture}.*", include_tags=True)
    if tag and name not in tagged:
        raise unknown("backbone", name, [architecture, *tagged])
    if weights == "pretrained" and not timm.is_model_pretrained(name):
        raise UserError(f"timm has no pretrained {name}; give backbone_weights as 'random' or a file")


@torch.no_grad()
def _try_timm_model(name: str, weights: str, size: int) -> None:
    """timm's models object in many ways, some only once they see an image. Nothing is downloaded."""
    import timm

    torch.default_generator.manual_seed(seed_from(name))
    try:
        blank = _timm_model(name, "random", (size, size)).eval()
        blank(torch.zeros(1, 3, size, size))
        if weights != "random" and _must_be_built_for(name, (size, size)):  # can its weights be resampled?
            overlay = {"state_dict": timm.create_model(name).state_dict()}
            timm.create_model(name, True, pretrained_cfg_overlay=overlay, img_size=(size, size))
    except Exception as error:
        own_size = _timm_settings(name).input_size[-1]
        raise UserError(
            f"the backbone {name} cannot take image_size {size}; its own is {own_size}"
        ) from error
    if weights in NAMED_WEIGHTS:
        return
    mismatch = UserError(
        f"{weights} does not hold the weights of timm's {name}; check backbone and backbone_weights"
    )
    torch.default_generator.manual_seed(seed_from(name))
    try:
        loaded = _timm_model(name, weights, (size, size))
    except Exception as error:
        raise mismatch from error
    # timm passes over what the file lacks, which then keeps the same random values.
    for before, after in zip(blank.parameters(), loaded.parameters(), strict=True):
        if before.dim() > 1 and before.min() < before.max() and torch.equal(before, after):
            raise mismatch


def _timm_settings(name: str) -> Any:
    import timm

    return timm.get_pretrained_cfg(name) or timm.models.PretrainedCfg()


def _must_be_built_for(name: str, size: Sequence[int]) -> bool:
    """Most transformers take only the size that they were built for. timm then resamples their weights."""
    import timm

    settings = _timm_settings(name)
    if not settings.fixed_input_size or tuple(settings.input_size[1:]) == tuple(size):
        return False
    try:
        with torch.device("meta"):  # shapes alone
            timm.create_model(name).eval()(torch.zeros(1, 3, *size))
    except Exception:
        return True
    return False


def _timm_model(name: str, weights: str, size: Sequence[int]) -> Any:
    import timm  # takes seconds, so only where it is needed

    name = TIMM_TAGS.get(name, name)
    # Left to itself, timm may take a ViT's file for Google's .npz, whatever it is.
    overlay = None if weights in NAMED_WEIGHTS else {"file": weights, "custom_load": weights.endswith(".npz")}
    sized = {"img_size": tuple(size)} if _must_be_built_for(name, size) else {}
    return timm.create_model(
        name, weights != "random", pretrained_cfg_overlay=overlay, num_classes=0, **sized
    )


def Featurizer(input_shape: Sequence[int], hparams: Mapping[str, Any]) -> Any:
    """The module that suits the input. It has `n_outputs`."""
    hparams = with_data(hparams, input_shape)
    if hparams.data.is_table:
        return TableFeaturizer(hparams)
    build = OWN_BACKBONES.get(backbone_name(hparams))
    return build(hparams.data) if build else Backbone(hparams)


def Classifier(in_features: int, out_features: int, is_nonlinear: bool = False) -> nn.Module:
    if is_nonlinear:
        return perceptron(in_features, in_features // 2, in_features // 4, out_features)
    return nn.Linear(in_features, out_features)


def Adversary(in_features: int, out_features: int, width: int, norm: type[nn.Module]) -> nn.Module:
    """FCR's adversary: two normalised hidden layers."""
    return perceptron(in_features, width, width, out_features, norm=norm)


class DomainDiscriminator(nn.Module):
    """Reads the domain from features. A conditional one first adds an embedding of the class."""

    def __init__(self, n_inputs: int, hparams: HParams, conditional: bool) -> None:
        super().__init__()
        self.mlp = MLP(n_inputs, hparams.data.num_domains, hparams)
        self.classes = nn.Embedding(hparams.data.num_classes, n_inputs) if conditional else None

    def forward(self, features: Tensor, y: Tensor, domain: Tensor) -> Tensor:
        """Each row's cross-entropy."""
        logits = self.mlp(features if self.classes is None else features + self.classes(y))
        return F.cross_entropy(logits, domain, reduction="none")
