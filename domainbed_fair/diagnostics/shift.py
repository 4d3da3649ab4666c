"""How far apart domains are: Jensen-Shannon distances, in the square root of nats (0 to 0.83)."""

import itertools
import math

import numpy as np
import torch
import torch.nn.functional as F
from scipy.spatial.distance import jensenshannon
from torch import Tensor

from domainbed_fair.data.batches import Cells, Rows
from domainbed_fair.data.data_info import DataInfo
from domainbed_fair.generators.blocks import input_reader
from domainbed_fair.lib.progress import progress
from domainbed_fair.optim.optimization import adam, descend

ROWS_MEASURED = 4000  # of each domain


def estimated_distances(
    rows: Rows, data: DataInfo, with_labels: bool = False, steps: int = 600
) -> np.ndarray:
    """Between each pair of domains, of x or, `with_labels`, of (x, z, y).

    The divergence is ln 2 less the cross-entropy of the best classifier between the two. A real classifier,
    scored on rows that it has not seen, does worse than the best, so these are estimates from below.
    """
    domains, num_cells = data.num_domains, data.cell_counts[0].size if with_labels else 1
    cell = (rows.y * data.num_groups + rows.z) % num_cells
    parts: list[list[Tensor]] = [[], [], []]
    for domain in range(domains):
        own = (rows.domain == domain).nonzero()[:, 0]
        own, held = own[torch.randperm(len(own))], min(max(len(own) // 5, 1), ROWS_MEASURED)
        for part, positions in zip(parts, (own[2 * held :], own[:held], own[held : 2 * held]), strict=True):
            part.append(positions)
    fitting, stopping, scoring = map(torch.cat, parts)
    network = input_reader(data, 64 if data.is_table else 16, num_cells * domains, expand=True)
    optimizer, sampler = adam([network], lr=2e-3), Cells(rows.domain[fitting], domains)

    def own_logits(outputs: Tensor, positions: Tensor) -> Tensor:
        return outputs.view(len(positions), num_cells, domains)[torch.arange(len(positions)), cell[positions]]

    def divergences(positions: Tensor) -> np.ndarray:
        return _divergences(own_logits(rows.map(network, positions), positions), rows.domain[positions])

    best, chosen = np.full((domains, domains), -np.inf), np.zeros((domains, domains))
    for step in progress(range(1, steps + 1), "Telling domains apart"):
        positions = fitting[sampler.draw_evenly(512 if data.is_table else 64)]
        optimizer.param_groups[0]["lr"] = 2e-3 * min(1, 2 * (1 - step / steps) + 0.01)
        descend(
            optimizer,
            F.cross_entropy(own_logits(network(rows.inputs(positions)), positions), rows.domain[positions]),
        )
        if step % (steps // 10) == 0:  # each pair stops at its own best step
            current = divergences(stopping)
            chosen, best = np.where(current > best, divergences(scoring), chosen), np.maximum(current, best)
    return np.sqrt(chosen.clip(0))


def label_distances(cell_counts: np.ndarray) -> np.ndarray:
    """Between each pair of domains' (y, z) shares. These are counted, not estimated."""
    shares = cell_counts.reshape(len(cell_counts), -1).astype(float)
    return np.nan_to_num(np.array([jensenshannon(own[None], shares, axis=1) for own in shares]))


def bound_terms(
    source_gaps: list[float], distances: np.ndarray, sources: list[int], target: int
) -> list[float]:
    """The three summands of FEDORA's Theorem 2."""
    among_sources = max((distances[pair] for pair in itertools.combinations(sources, 2)), default=0.0)
    return [
        float(np.mean(source_gaps)),
        math.sqrt(2) * distances[target, sources].min(),
        math.sqrt(2) * among_sources,
    ]


def _divergences(logits: Tensor, domain: Tensor) -> np.ndarray:
    # At [a, b], the mean loss on rows of a of the classifier between a and b alone.
    row_losses = F.softplus(logits - logits.gather(1, domain[:, None]))
    means = (
        torch.stack([row_losses[domain == own].mean(0) for own in range(logits.shape[1])]).double().numpy()
    )
    return (math.log(2) - (means + means.T) / 2) * (1 - np.eye(len(means)))
