"""Stored rows, ready to be fetched by position as the float tensors that networks take."""

import warnings
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from domainbed_fair.data.encoding import TableEncoding
from domainbed_fair.data.samples import Column

Inputs = Callable[[Tensor], Tensor]

DENSE_TABLE_BYTES = 1 << 27


def tensor_inputs(x: Tensor) -> Inputs:
    return lambda positions: x.index_select(0, positions)


def table_inputs(
    x: np.ndarray,
    rows: np.ndarray,
    columns: tuple[Column, ...],
    encoding: TableEncoding,
    device: torch.device,
) -> Inputs:
    """One-hot blocks are expanded once where that is small, and otherwise for each batch."""
    numbers, slots = (torch.from_numpy(part).to(device) for part in encoding.encode(x[rows], columns))
    if not encoding.categorical:
        return tensor_inputs(numbers)
    width = encoding.width

    def expand(positions: Tensor) -> Tensor:
        inputs = numbers.new_zeros(len(positions), width + 1)  # the last takes unseen categories
        inputs[:, : numbers.shape[1]] = numbers.index_select(0, positions)
        return inputs.scatter_(1, slots.index_select(0, positions).long(), 1.0)[:, :width]

    if 4 * len(rows) * width > DENSE_TABLE_BYTES:
        return expand
    return tensor_inputs(expand(torch.arange(len(rows), device=device)).contiguous())


def image_inputs(pixels: np.ndarray, rows: np.ndarray, device: torch.device) -> Inputs:
    """Images from 0 to 1, channels last in memory. A GPU holds them if they fill under a quarter of it."""
    with warnings.catch_warnings(action="ignore"):  # that the shared cache is read-only
        stored, index = torch.from_numpy(pixels), torch.from_numpy(rows)
    if device.type == "cuda" and 4 * len(rows) * pixels[0].nbytes < torch.cuda.mem_get_info(device)[0]:
        stored, index = stored[index].to(device), torch.arange(len(rows), device=device)

    def fetch(positions: Tensor) -> Tensor:
        images = stored.index_select(0, index[positions.to(index.device)]).to(device, non_blocking=True)
        return images.permute(0, 3, 1, 2).float().div_(255)

    return fetch
