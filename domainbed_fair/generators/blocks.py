"""The parts that generators are made of, each in a form for tables and one for images of any size.

A content code is a vector for tables and a feature map for images. The image forms follow MUNIT (Huang
et al., 2018): instance norm in the content encoder, none where style is read, AdaIN in the decoder.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from domainbed_fair import losses
from domainbed_fair.data.data_info import DataInfo
from domainbed_fair.networks import Convolutional, PiecewiseLinear, SpatialMean, flattened, perceptron


def content_shape(data: DataInfo, width: int) -> tuple[int, ...]:
    if data.is_table:
        return (width,)
    halvings = _halvings(data)
    return width << (halvings - 1), *(math.ceil(side / 2**halvings) for side in data.input_shape[1:])


def content_encoder(data: DataInfo, width: int) -> nn.Module:
    """Input → content code."""
    if data.is_table:
        return nn.Sequential(perceptron(data.input_shape[0], 2 * width, width), _normalization(data, width))
    layers: list[nn.Module] = []
    channels = data.input_shape[0]
    for halving in range(_halvings(data)):
        convolution = nn.Conv2d(channels, width << halving, 5, 2, 2, padding_mode="replicate")
        channels = width << halving
        layers += [convolution, _normalization(data, channels), nn.ReLU()]
    return Convolutional(
        data, channels, *layers, _convolution(channels, channels), _normalization(data, channels)
    )


def code_encoder(data: DataInfo, width: int) -> nn.Module:
    """Content code → another of the same shape."""
    channels = content_shape(data, width)[0]
    if data.is_table:
        return nn.Sequential(perceptron(channels, 2 * channels, channels), _normalization(data, channels))
    layers = _convolution(channels, channels), nn.ReLU(), nn.Conv2d(channels, channels, 1)
    return Convolutional(data, channels, *layers, _normalization(data, channels))


def code_reader(data: DataInfo, width: int, n_outputs: int) -> nn.Module:
    """Content code → vector."""
    channels = content_shape(data, width)[0]
    if data.is_table:
        return perceptron(channels, channels, n_outputs)
    layers = nn.Conv2d(channels, channels, 3, 2, 1), nn.LeakyReLU(0.2), SpatialMean()
    return Convolutional(data, n_outputs, *layers, perceptron(channels, channels, n_outputs))


def input_reader(data: DataInfo, width: int, n_outputs: int, expand: bool = False) -> nn.Module:
    """Input → vector: style encoders, critics and classifiers. `expand` adds a table's quantile encoding."""
    if data.is_table:
        first = PiecewiseLinear(data.encoding) if expand else nn.Identity()
        inputs = first.n_outputs if isinstance(first, PiecewiseLinear) else data.input_shape[0]
        return nn.Sequential(first, perceptron(inputs, width, width, n_outputs))
    channels, *size = data.input_shape
    layers: list[nn.Module] = [_Centered()]
    while max(size) > 4:
        outputs = width if len(layers) == 1 else min(2 * channels, 8 * width)
        layers += [nn.Conv2d(channels, outputs, 3, 2, 1), nn.LeakyReLU(0.2)]
        channels, size = outputs, [(side + 1) // 2 for side in size]
    head = perceptron(channels * size[0] * size[1], 4 * width, n_outputs)
    return Convolutional(data, n_outputs, *flattened(layers), head)


class Mixer(nn.Module):
    """Content code and vector → content code."""

    def __init__(self, data: DataInfo, width: int, vector_size: int) -> None:
        super().__init__()
        channels = content_shape(data, width)[0]
        self.modulate = _Modulation(vector_size, channels)
        if data.is_table:
            self.before: nn.Module = nn.Linear(channels, channels)
            self.after: nn.Module = nn.Linear(channels, channels)
        else:
            self.before = Convolutional(
                data, channels, _convolution(channels, channels), _normalization(data, channels)
            )
            self.after = Convolutional(data, channels, nn.Conv2d(channels, channels, 1))

    def forward(self, code: Tensor, vector: Tensor) -> Tensor:
        return code + self.after(self.modulate(self.before(code), vector).relu())


class TableDecoder(nn.Module):
    """Content code and vector → rows that are valid: numbers in range, and one category a column."""

    starts: Tensor

    def __init__(self, data: DataInfo, width: int, vector_size: int) -> None:
        super().__init__()
        self.layers = perceptron(width + vector_size, 2 * width, data.input_shape[0])
        self.sizes = [len(data.encoding.numeric), *data.encoding.block_sizes]
        self.register_buffer("starts", torch.tensor(data.encoding.block_starts), persistent=False)
        self.bounded = all(column.edges for column in data.encoding.numeric)

    def forward(self, code: Tensor, vector: Tensor) -> Tensor:
        numbers, *blocks = self._parts(code, vector)
        rows = F.pad(numbers, (0, sum(self.sizes[1:])))
        if not blocks:
            return rows
        likeliest = torch.stack([block.max(1).indices for block in blocks], 1)
        rows = rows.scatter_(1, self.starts + likeliest, 1.0)
        if not rows.requires_grad:
            return rows
        soft = torch.cat([torch.zeros_like(numbers), *(losses.softmax(block) for block in blocks)], 1)
        return rows + (soft - soft.detach())  # a one-hot block takes the gradient of its softmax

    def errors(self, code: Tensor, vector: Tensor, x: Tensor) -> Tensor:
        """Each row's mean error over its columns: absolute for numbers, cross-entropy for categories."""
        numbers, *blocks = self._parts(code, vector)
        total = (numbers - x[:, : self.sizes[0]]).abs().sum(1)
        if blocks:
            log_chances = torch.cat([block.log_softmax(1) for block in blocks], 1)
            total = total - (log_chances * x[:, self.sizes[0] :]).sum(1) / 4
        return total / (self.sizes[0] + len(blocks))

    def _parts(self, code: Tensor, vector: Tensor) -> list[Tensor]:
        numbers, *blocks = self.layers(torch.cat([code, vector], 1)).split(self.sizes, 1)
        return [_ClampInwards.apply(numbers, -1.0, 1.0) if self.bounded else numbers, *blocks]


class ImageDecoder(nn.Module):
    """Content code and vector → images from 0 to 1."""

    def __init__(self, data: DataInfo, width: int, vector_size: int) -> None:
        super().__init__()
        channels = content_shape(data, width)[0]
        self.size = data.input_shape[1:]
        self.mix = Mixer(data, width, vector_size)
        layers: list[nn.Module] = []
        for _ in range(_halvings(data) - 1):
            layers += [nn.Upsample(scale_factor=2), _convolution(channels, channels // 2), nn.ReLU()]
            channels //= 2
        self.enlarge = Convolutional(data, channels, *layers, _convolution(channels, 2 * channels))
        self.modulate = _Modulation(vector_size, 2 * channels)
        subpixels = nn.Conv2d(2 * channels, 4 * data.input_shape[0], 1)
        for parameter in subpixels.parameters():  # alike at first, or they paint a chequerboard
            parameter.data = parameter.data[::4].repeat_interleave(4, 0)
        self.paint = Convolutional(data, 3, subpixels, nn.PixelShuffle(2))

    def forward(self, code: Tensor, vector: Tensor) -> Tensor:
        images = self.paint(self.modulate(self.enlarge(self.mix(code, vector)), vector).relu())
        return _ClampInwards.apply(images[..., : self.size[0], : self.size[1]] + 0.5, 0.0, 1.0)

    def errors(self, code: Tensor, vector: Tensor, x: Tensor) -> Tensor:
        """Each image's mean absolute error."""
        return (self(code, vector) - x).abs().mean((1, 2, 3))


def decoder(data: DataInfo, width: int, vector_size: int) -> TableDecoder | ImageDecoder:
    return (TableDecoder if data.is_table else ImageDecoder)(data, width, vector_size)


class _Modulation(nn.Module):
    """Scales and shifts each channel as a vector says."""

    def __init__(self, vector_size: int, channels: int) -> None:
        super().__init__()
        self.layers = perceptron(vector_size, 64, 2 * channels)

    def forward(self, code: Tensor, vector: Tensor) -> Tensor:
        scale, shift = self.layers(vector).view(len(code), -1, *[1] * (code.ndim - 2)).chunk(2, 1)
        return torch.addcmul(shift, code, 1 + scale)


class _Centered(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return 2 * x - 1


class _InstanceNorm(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return _Standardize.apply(x.float())


class _Standardize(torch.autograd.Function):
    """Each channel of each image. PyTorch's kernels take several times as long on channels-last maps."""

    @staticmethod
    def forward(context: Any, maps: Tensor) -> Tensor:
        centered = maps - maps.mean((2, 3), keepdim=True)
        scales = (centered.square().mean((2, 3), keepdim=True) + 1e-5).rsqrt()
        context.save_for_backward(centered.mul_(scales), scales)
        return centered

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Tensor:
        (standard, scales), gradient = context.saved_tensors, gradients[0]
        along = (standard * gradient).mean((2, 3), keepdim=True)
        return (standard * -along).add_(gradient).sub_(gradient.mean((2, 3), keepdim=True)).mul_(scales)


class _ClampInwards(torch.autograd.Function):
    """A clamp that lets a gradient bring a value back into range. A plain one would strand it."""

    @staticmethod
    def forward(context: Any, values: Tensor, low: float, high: float) -> Tensor:
        clamped = values.clamp(low, high)
        context.save_for_backward(values - clamped)
        return clamped

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return gradients[0] * (gradients[0] * context.saved_tensors[0] >= 0), None, None


def _halvings(data: DataInfo) -> int:
    side = max(data.input_shape[1:])
    return 1 if side <= 32 else 2 if side <= 128 else 3


def _convolution(inputs: int, outputs: int) -> nn.Module:
    return nn.Conv2d(inputs, outputs, 3, padding=1)


def _normalization(data: DataInfo, channels: int) -> nn.Module:
    if data.is_table:
        return nn.LayerNorm(channels, elementwise_affine=False)
    return _InstanceNorm()
