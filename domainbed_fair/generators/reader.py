"""A small network that reads the label, the group and the domain from an input."""

from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from domainbed_fair.data.batches import Batch, Cells, Rows
from domainbed_fair.data.data_info import DataInfo
from domainbed_fair.generators import blocks

TABLE_WEIGHT_DECAY = 2e-3  # cells are drawn evenly, so the few rows of a small one are soon learned by heart


class Reading(NamedTuple):
    """Three sets of logits."""

    domain: Tensor
    y: Tensor
    z: Tensor

    def loss(self, batch: Batch) -> Tensor:
        return sum(F.cross_entropy(*pair) for pair in self._with_truth(batch))  # type: ignore[return-value]

    def score(self, batch: Batch) -> Tensor:
        """For a critic: one number a row, from the outputs of the row's own domain, class and group."""
        own = [logits.gather(1, truth[:, None])[:, 0] for logits, truth in self._with_truth(batch)]
        return own[0] + own[1] + own[2]

    def _with_truth(self, batch: Batch) -> list[tuple[Tensor, Tensor]]:
        return [(self.domain, batch.domain), (self.y, batch.y), (self.z, batch.z)]


class Reader(nn.Module):
    def __init__(self, data: DataInfo, width: int, expand: bool = True) -> None:
        super().__init__()
        self.sizes = list(data.cell_counts.shape)
        self.layers = blocks.input_reader(data, width, sum(self.sizes), expand)

    def forward(self, x: Tensor) -> Reading:
        return Reading(*self.layers(x).split(self.sizes, 1))


def weight_decay(data: DataInfo) -> float:
    return TABLE_WEIGHT_DECAY if data.is_table else 0.0


def balanced_cells(rows: Rows, data: DataInfo) -> Cells:
    """The (domain, class, group) cells. Drawn evenly, none of the three tells another."""
    cells = (rows.domain * data.num_classes + rows.y) * data.num_groups + rows.z
    return rows.cells(cells, data.cell_counts.size)
