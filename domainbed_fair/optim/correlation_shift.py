"""The steps of FTCS (Roh et al., 2023). Proportions are 2 × 2 arrays, by label and group."""

import numpy as np
import torch
from torch import Tensor

from domainbed_fair import losses
from domainbed_fair.lib.errors import UserError


def dependence(proportions: np.ndarray) -> float:
    """P(y=1 | z=1) − P(y=1 | z=0)."""
    rates = proportions[1] / proportions.sum(0)
    return float(rates[1] - rates[0])


def shifted_proportions(proportions: np.ndarray, wanted: float, slack: float) -> np.ndarray:
    """The nearest proportions with the wanted dependence whose P(y=1) and P(z=1) move by at most `slack`."""
    from scipy.optimize import minimize  # slow to import, and only FTCS needs it

    def table(marginals: np.ndarray) -> np.ndarray:
        label, group = marginals
        positives = np.array([(1 - group) * (label - group * wanted), group * (label + (1 - group) * wanted)])
        return np.array([[1 - group, group] - positives, positives])

    start = np.array([proportions[1].sum(), proportions[:, 1].sum()])
    result = minimize(
        lambda marginals: np.square(table(marginals) - proportions).sum(),
        start,
        method="SLSQP",
        bounds=[(max(value - slack, 1e-6), min(value + slack, 1 - 1e-6)) for value in start],
        constraints={"type": "ineq", "fun": lambda marginals: table(marginals).ravel()},
        options={"ftol": 1e-12},
    )
    if table(result.x).min() < -1e-6:
        raise UserError(f"FTCS cannot reach a dependence of {wanted:.2f} within ftcs_slack={slack}")
    return table(result.x).clip(0)


def subsample(cells: Tensor, kappa: float, slack: float, weights: Tensor | None = None) -> Tensor:
    """Positions of the most rows whose dependence is `kappa` times that of all. `cells` is 2y + z."""
    counts, totals = (torch.bincount(cells, each, minlength=4).cpu().numpy() for each in (None, weights))
    if not counts.all():
        raise UserError("FTCS needs training rows of both labels in both groups")
    proportions = (totals / totals.sum()).reshape(2, 2)
    kept = (shifted_proportions(proportions, kappa * dependence(proportions), slack) / proportions).ravel()
    order = torch.randperm(len(cells), device=cells.device)
    sizes = np.maximum(np.rint(counts * kept / kept.max()).astype(int), 1)
    return torch.cat([order[cells[order] == cell][:size] for cell, size in enumerate(sizes)])


def fairbatch_direction(logits: Tensor, y: Tensor, z: Tensor, notion: str) -> Tensor:
    """Which way FairBatch moves each class's share of group 1: one entry is ±1, the other 0."""
    log_chances, cells = logits.log_softmax(1), 2 * y + z
    if notion == "demographic_parity":
        totals = (-log_chances[:, 1] @ losses.indicator(cells, 4)).view(2, 2)
        means = totals / losses.indicator(z, 2).sum(0).clamp(min=1)
        signs = 2 * torch.arange(2, device=y.device) - 1
    else:
        means = losses.cell_means(-log_chances.gather(1, y[:, None])[:, 0], cells, 4)[0].view(2, 2)
        signs = torch.ones(2, device=y.device)
    gaps = means[:, 1] - means[:, 0]
    return losses.indicator(gaps.abs().argmax(0, keepdim=True), 2)[0] * signs * gaps.sign()
