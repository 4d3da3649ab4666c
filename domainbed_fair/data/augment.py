"""Random views of a whole batch at once, on its device. Evaluation never calls these."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from domainbed_fair.data.data_info import DataInfo
from domainbed_fair.data.encoding import TableEncoding
from domainbed_fair.lib.errors import UserError

View = Callable[[Tensor, DataInfo], Tensor]


def crop_and_flip(x: Tensor) -> Tensor:
    """A crop of 70 to 100% of the area, mirrored half of the time."""
    side = _uniform(x, 0.7, 1).sqrt()
    mirror = _uniform(x, -1, 1).sign()
    shift_x, shift_y = ((1 - side) * _uniform(x, -1, 1) for _ in range(2))
    return _warp(x, side * mirror, 0 * side, shift_x, 0 * side, side, shift_y)


def color_jitter(x: Tensor, strength: float) -> Tensor:
    """Brightness, contrast and saturation times 1 ± strength; hue turned by up to that share of a circle."""
    if not strength:
        return x
    x = _blend(x, 0.0, strength)
    x = _blend(x, _grey(x).mean((2, 3), keepdim=True), strength)
    return turn_hue(_blend(x, _grey(x), strength), strength)


def turn_hue(x: Tensor, strength: float) -> Tensor:
    """A rotation of the colours about the grey axis, by up to `strength` of a circle either way."""
    angle = _uniform(x, -strength, strength).view(-1, 1, 1, 1) * 2 * math.pi
    grey, across = x.mean(1, keepdim=True), (x.roll(1, 1) - x.roll(-1, 1)) / math.sqrt(3)
    return (grey + (x - grey) * angle.cos() + across * angle.sin()).clamp(0, 1)


def weak_view(x: Tensor, data: DataInfo) -> Tensor:
    """FCR's weak view: a shift of up to a twelfth of the side and, for photographs, a flip."""
    if data.is_table:
        return x
    one = _uniform(x, 1, 1)
    mirror = _uniform(x, -1, 1).sign() if data.photographs else one
    return _warp(x, mirror, 0 * one, _uniform(x, -1 / 6, 1 / 6), 0 * one, one, _uniform(x, -1 / 6, 1 / 6))


def strong_view(x: Tensor, data: DataInfo) -> Tensor:
    """FCR's strong view: three of eleven operations and a cutout. Only photographs change colour."""
    if data.is_table:
        return _redraw_columns(x, data.encoding)
    chosen = torch.rand(11, len(x), device=x.device).argsort(0).argsort(0) < 3  # the last is the identity
    x = weak_view(x, data)
    if data.photographs:
        x = _photometric(x, chosen[5:10, :, None, None, None])
    angle = chosen[0] * _uniform(x, -math.pi / 6, math.pi / 6)
    shear_x, shear_y, shift_x, shift_y = (on * _uniform(x, -0.3, 0.3) for on in chosen[1:5])
    cos, sin = angle.cos(), angle.sin()
    return _cutout(_warp(x, cos, shear_x - sin, 2 * shift_x, shear_y + sin, cos, 2 * shift_y))


def zoomed_view(x: Tensor, data: DataInfo) -> Tensor:
    """FCR's view for shapes: padded by up to an eighth a side, then cropped by up to a sixteenth."""
    if data.is_table:  # a launch refuses it in --hparams, but a class may have it as its default
        raise UserError("the views zoom need images")
    side = _uniform(x, 1, 1.25) * _uniform(x, 7 / 8, 1)
    return _warp(x, side, 0 * side, 0 * side, 0 * side, side, 0 * side)


class Views(NamedTuple):
    """A self-training model learns labels on the weak view, and teaches them from there to the strong one."""

    weak: View
    strong: View


VIEWS = {"fixmatch": Views(weak_view, strong_view), "zoom": Views(zoomed_view, lambda x, data: x)}


def _redraw_columns(x: Tensor, encoding: TableEncoding) -> Tensor:
    """Half of each row's columns take the value of a random other row; a sensitive column never does."""
    sizes = [1] * len(encoding.numeric) + encoding.block_sizes
    kept = [False] * len(encoding.numeric) + [column.sensitive for column in encoding.categorical]
    own = torch.arange(len(x), device=x.device)[:, None]
    donors = torch.randint(len(x), (len(x), len(sizes)), device=x.device)
    donors = torch.where(torch.rand(donors.shape, device=x.device) < 0.5, donors, own)
    numbers = len(encoding.numeric)
    blocks = [
        (own if keep else donors[:, column, None]).expand(-1, size)
        for column, (size, keep) in enumerate(zip(sizes, kept, strict=True))
        if column >= numbers
    ]
    return x.gather(0, torch.cat([donors[:, :numbers], *blocks], 1))


def _photometric(x: Tensor, chosen: Tensor) -> Tensor:
    from torchvision.transforms.v2 import functional as vision  # takes a second, so only where needed

    x = torch.where(chosen[0], vision.autocontrast(x), x)
    x = torch.where(chosen[1], _blend(x, 0.0, 0.5), x)
    x = torch.where(chosen[2], vision.equalize(x), x)
    x = torch.where(chosen[3], vision.posterize(x, 4), x)
    return torch.where(chosen[4], _blend(x, F.avg_pool2d(x, 3, 1, 1, count_include_pad=False), 0.9), x)


def _cutout(x: Tensor) -> Tensor:
    half_side = _uniform(x, 0, 0.25)[:, None]
    rows, columns = (
        (torch.linspace(0, 1, side, device=x.device) - _uniform(x, 0, 1)[:, None]).abs() < half_side
        for side in x.shape[2:]
    )
    return torch.where(rows[:, None, :, None] & columns[:, None, None, :], x.mean((2, 3), keepdim=True), x)


def _warp(x: Tensor, *matrix: Tensor) -> Tensor:
    """Apply each image's own 2 × 3 affine matrix, given row by row."""
    grid = F.affine_grid(torch.stack(matrix, 1).view(-1, 2, 3), list(x.shape), align_corners=False)
    warped = F.grid_sample(x, grid, padding_mode="border", align_corners=False)
    return warped.contiguous(memory_format=torch.channels_last)


def _blend(x: Tensor, base: Tensor | float, strength: float) -> Tensor:
    factor = _uniform(x, max(1 - strength, 0), 1 + strength).view(-1, 1, 1, 1)
    return (base + factor * (x - base)).clamp(0, 1)


def _grey(x: Tensor) -> Tensor:
    return 0.299 * x[:, 0:1] + 0.587 * x[:, 1:2] + 0.114 * x[:, 2:3]


def _uniform(x: Tensor, low: float, high: float) -> Tensor:
    return low + (high - low) * torch.rand(len(x), device=x.device)
