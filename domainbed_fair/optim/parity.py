"""The correction by which FEDORAPlus makes its decisions meet a DP ratio in each source domain.

A cell is a (domain, group) pair. Each constraint, rate(cell) ≥ ratio · rate(another cell of its domain), is
linear in the decisions. So the Lagrangian's best decision adds to each class's score a price for each cell,
times P(cell | x) / P(cell), and needs no z (Menon and Williamson, 2018). Here the scores are logits, which
stay apart where probabilities round to 0 and 1.

Domains that x hardly tells apart would need large, opposite prices, which cost accuracy everywhere else. So
each domain's multipliers are drawn towards those of all.
"""

import numpy as np
import torch
from torch import Tensor, nn

from domainbed_fair import losses

SETTLING = 0.03  # how fast the prices that predictions use follow the multipliers, which jump with each batch


class ParityCorrection(nn.Module):
    shares: Tensor  # domain × group
    domain_parts: Tensor  # of each pair of groups
    constrained: Tensor  # class: of two, only the positive one
    multipliers: Tensor  # domain × group held up × group held down × class
    prices: Tensor  # cell × class

    def __init__(self, cell_counts: np.ndarray, ratio: float, step: float, pooling: float) -> None:
        """`cell_counts` is domains × classes × groups."""
        super().__init__()
        domains, classes, groups = cell_counts.shape
        self.ratio, self.step, self.pooling = ratio, step / (groups - 1), pooling
        shares = torch.tensor(cell_counts.sum(1) / cell_counts.sum()).float()
        self.register_buffer("shares", shares.where(shares > 0, 1), persistent=False)
        pairs = _pair_sizes(shares[..., None])
        self.register_buffer("domain_parts", pairs / pairs.sum(0).clamp(min=1e-12), persistent=False)
        constrained = torch.tensor([0.0, 1.0]) if classes == 2 else torch.ones(classes)
        self.register_buffer("constrained", constrained, persistent=False)
        self.register_buffer("multipliers", torch.zeros(domains, groups, groups, classes))
        self.register_buffer("prices", torch.zeros(domains * groups, classes))

    def forward(self, logits: Tensor, cell_chances: Tensor) -> Tensor:
        return logits + cell_chances @ self.prices

    @torch.no_grad()
    def ascend(self, logits: Tensor, cell_chances: Tensor, cells: Tensor) -> None:
        """One dual step on a batch's hard decisions. Linear constraints are unbiased at any batch size."""
        net = self.multipliers.sum(2) - self.ratio * self.multipliers.sum(1)
        prices = (net / self.shares[..., None]).flatten(0, 1)
        decisions = losses.indicator((logits + cell_chances @ prices).argmax(1), logits.shape[1])
        members = losses.indicator(cells, self.shares.numel())
        sizes = members.sum(0).view(*self.shares.shape, 1)
        rates = (members.T @ decisions).unflatten(0, self.shares.shape) / sizes.clamp(min=1)
        shortfalls = self.ratio * rates[:, None] - rates[:, :, None]
        apart = self.multipliers - self.domain_parts * self.multipliers.sum(0)
        slope = self.constrained * _pair_sizes(sizes / len(cells)) * shortfalls - self.pooling * apart
        self.multipliers.add_(slope, alpha=self.step).clamp_(min=0)
        self.prices.lerp_(prices, SETTLING)


def _pair_sizes(shares: Tensor) -> Tensor:
    """A pair counts about as its smaller cell, whose price then moves at one pace however rare it is."""
    return 1 / (1 / shares[:, None] + 1 / shares[:, :, None])


def independence_weights(cell_counts: np.ndarray) -> Tensor:
    """Weights of the domain × class × group cells under which, in each domain, z tells nothing of y."""
    expected = cell_counts.sum(2, keepdims=True) * cell_counts.sum(1, keepdims=True)
    return torch.tensor(
        expected / cell_counts.sum((1, 2), keepdims=True) / np.where(cell_counts, cell_counts, 1)
    ).float()
