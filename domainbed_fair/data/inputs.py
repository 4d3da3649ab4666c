"""Stored rows, ready to be fetched by position as the float tensors that networks take."""

import functools
import warnings
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from domainbed_fair.data.encoding import TableEncoding
from domainbed_fair.data.samples import Column
from domainbed_fair.lib.progress import progress

Inputs = Callable[[Tensor], Tensor]

DENSE_TABLE_BYTES = 1 << 27


class TableInputs:
    """One-hot blocks are expanded once where that is small, and otherwise for each batch."""

    def __init__(
        self, x: np.ndarray, columns: tuple[Column, ...], encoding: TableEncoding, device: torch.device
    ) -> None:
        self.encoding = encoding
        self.numbers, self.slots = (torch.from_numpy(part).to(device) for part in encoding.encode(x, columns))

    def __call__(self, positions: Tensor) -> Tensor:
        return self._expand(positions) if self._whole is None else self._whole.index_select(0, positions)

    def coded(self, positions: Tensor) -> Tensor:
        parts = (part.index_select(0, positions).cpu().numpy() for part in (self.numbers, self.slots))
        return torch.from_numpy(self.encoding.coded(*parts)).to(positions.device)

    @functools.cached_property
    def _whole(self) -> Tensor | None:
        if not self.encoding.categorical:
            return self.numbers
        if 4 * len(self.slots) * self.encoding.width > DENSE_TABLE_BYTES:
            return None
        return self._expand(torch.arange(len(self.slots), device=self.slots.device)).contiguous()

    def _expand(self, positions: Tensor) -> Tensor:
        width = self.encoding.width
        inputs = self.numbers.new_zeros(len(positions), width + 1)  # the last takes unseen categories
        inputs[:, : self.numbers.shape[1]] = self.numbers.index_select(0, positions)
        return inputs.scatter_(1, self.slots.index_select(0, positions).long(), 1.0)[:, :width]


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


def in_parts(
    function: Callable[[Tensor], Tensor], inputs: Inputs, positions: Tensor, at_once: int, title: str = ""
) -> Tensor:
    """`function` of the inputs, a few rows at a time. With a title, it shows its progress."""
    starts = range(0, len(positions), at_once)
    outputs = torch.empty(0)
    for start in progress(starts, title) if title else starts:
        part = function(inputs(positions[start : start + at_once]))
        if not start:  # small results that are kept between large temporaries would fragment the heap
            outputs = part.new_empty(len(positions), *part.shape[1:])
        outputs[start : start + at_once] = part
    return outputs
