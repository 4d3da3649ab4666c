"""Penalties as pure functions. This is the only place that handles empty groups in training.

A term over an empty group is skipped. Groups are handled by masks, so shapes never depend on the data and
no function here waits for the device, except `group_means`.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from domainbed_fair.lib.job_args import FEW_DOMAINS

NOTIONS = {"demographic_parity": "dp", "equal_opportunity": "eopp_diff", "equalized_odds": "eo_diff"}


def indicator(groups: Tensor, num_groups: int) -> Tensor:
    """n → n × num_groups, as floats."""
    return (groups == torch.arange(num_groups, device=groups.device)[:, None]).float().T


def softmax(logits: Tensor) -> Tensor:
    """Of n × classes. PyTorch's kernels are several times as fast with the long axis last."""
    return logits.T.softmax(0).T


def group_means(values: Tensor, groups: Tensor) -> Tensor:
    """The mean of n values in each group that has rows. Its length makes a GPU wait; see `cell_means`."""
    means, filled = cell_means(values, groups, int(groups.max()) + 1)
    return means[filled]


def cell_means(values: Tensor, cells: Tensor, num_cells: int) -> tuple[Tensor, Tensor]:
    """The mean of n values in each cell (0 where it is empty), and which cells have rows."""
    members = indicator(cells, num_cells)
    sizes = members.sum(0)
    return values @ members / sizes.clamp(min=1), sizes > 0


def balanced_mean(values: Tensor, cells: Tensor, num_cells: int) -> Tensor:
    """The mean of the cells' means."""
    means, filled = cell_means(values, cells, num_cells)
    return means.sum() / filled.sum()


def spread(values: Tensor, filled: Tensor) -> Tensor:
    """Highest minus lowest of the filled entries along the first axis; 0 with fewer than two."""
    highest = values.masked_fill(~filled, -torch.inf).amax(0)
    lowest = values.masked_fill(~filled, torch.inf).amin(0)
    return (highest - lowest).clamp(min=0)


def group_totals(probabilities: Tensor, y: Tensor, z: Tensor, num_groups: int, notion: str) -> Tensor:
    """What `gap_of_totals` needs from a batch: 2 (score sums, row counts) × groups × conditions × classes.

    The conditions are all rows for demographic parity, the class's own rows for equal opportunity, and
    those and the other rows for equalized odds. Of two classes only the positive one is kept.
    """
    classes, members = probabilities.shape[1], indicator(z, num_groups).T
    first = 1 if classes == 2 else 0
    if notion == "demographic_parity":
        sums = members @ probabilities[:, first:]
        return torch.stack([sums, members.sum(1, keepdim=True).expand_as(sums)])[:, :, None]
    own = indicator(y, classes).T[first:]
    conditions = torch.stack([own, 1 - own]) if notion == "equalized_odds" else own[None]
    per_row = torch.stack([conditions * probabilities.T[first:], conditions])
    return (per_row @ members.T).movedim(3, 1)


def gap_of_totals(totals: Tensor) -> Tensor:
    """The range of the groups' mean scores, averaged over the conditions, for the worst class."""
    sums, sizes = totals
    return spread(sums / sizes.clamp(min=1e-6), sizes > 0).mean(0).amax()


def fairness_gap(
    probabilities: Tensor, y: Tensor, z: Tensor, num_groups: int = 2, notion: str = "demographic_parity"
) -> Tensor:
    """Definition 1 of FEDORA (Zhao et al., 2024) on n × classes probabilities, for any number of groups."""
    return gap_of_totals(group_totals(probabilities, y, z, num_groups, notion))


def prediction_divergence(logits: Tensor, other_logits: Tensor) -> Tensor:
    """Mean KL(p ‖ p′) of two n × classes logits (Robey et al., 2021). Gradients reach both."""
    log_p, log_other = logits.T.log_softmax(0), other_logits.T.log_softmax(0)
    return (log_p.exp() * (log_p - log_other)).sum() / len(logits)


def scale_gradients(logits: Tensor, y: Tensor) -> Tensor:
    """Each row's derivative of CE(w · logits) at w = 1 (Arjovsky et al., 2019), in closed form."""
    return ((softmax(logits) - indicator(y, logits.shape[1])) * logits).sum(1)


def irm_penalty(gradients: Tensor) -> Tensor:
    """The unbiased estimate of a domain's squared `scale_gradients` mean, from even and odd rows.

    For domains × rows, it is averaged over the domains.
    """
    if gradients.shape[-1] < 2:
        return gradients.sum() * 0
    return (gradients[..., ::2].mean(-1) * gradients[..., 1::2].mean(-1)).mean()


def coral_penalty(features: Tensor) -> Tensor:
    """Mean squared difference of two domains' means plus that of their covariances (Sun and Saenko, 2016).

    For domains × rows × d. The mean over all pairs is twice the variance over domains, so no pair is formed.
    """
    means = features.mean(1, keepdim=True)
    covariances = (features - means).mT @ ((features - means) / max(features.shape[1] - 1, 1))
    return 2 * (_mean_variance(means) + _mean_variance(covariances))


def mmd_penalty(features: Tensor) -> Tensor:
    """The unbiased MMD² with Gaussian kernels of γ = 1e-3 to 1e3 (Li et al., 2018), averaged over pairs.

    For domains × rows × d. Above `FEW_DOMAINS`, the neighbours on a random circle stand for all pairs.
    """
    domains, rows = features.shape[:2]
    if rows < 2:
        return features.sum() * 0
    if domains > FEW_DOMAINS:
        first = torch.randperm(domains, device=features.device)
        second = first.roll(1)
    else:
        first, second = torch.triu_indices(domains, domains, 1, device=features.device).unbind()
    # Each row's likeness to itself would be a penalty that only collapsed features escape.
    to_itself = torch.eye(rows, device=features.device) * 1e9
    within = _KernelMean.apply(_squared_distances(features, features) + to_itself) * (rows / (rows - 1))
    return 2 * (within - _KernelMean.apply(_squared_distances(features[first], features[second])))


def least_squares(scores: Tensor, target: float) -> Tensor:
    """The least-squares GAN loss (Mao et al., 2017): the target is 1 for real and 0 for fake."""
    return (scores - target).square().mean()


def critic_loss(critic: Callable[[Tensor], Tensor], real: Tensor, fake: Tensor) -> Tensor:
    """A least-squares critic's own loss. No gradient reaches whatever made the two batches."""
    scores = critic(torch.cat([real, fake]).detach())
    return least_squares(scores[: len(real)], 1) + least_squares(scores[len(real) :], 0)


def input_gradients(scores: Tensor, inputs: Tensor) -> Tensor:
    """n × features derivatives of the summed scores, themselves differentiable, for gradient penalties."""
    return torch.autograd.grad(scores.sum(), inputs, create_graph=True)[0].flatten(1)


def standard_moments(codes: Tensor) -> Tensor:
    """How far n × d codes are from mean 0 and standard deviation 1."""
    deviation = (codes.var(0, correction=0) + 1e-6).sqrt()
    return codes.mean(0).square().mean() + (deviation - 1).square().mean()


def between_group_variance(codes: Tensor, groups: Tensor, num_groups: int) -> Tensor:
    """The variance of n × … codes that the groups' means explain, averaged over the coordinates.

    What random groups would explain is taken off, or the penalty would be met by making all codes alike.
    """
    members, centered = indicator(groups, num_groups), codes.flatten(1) - codes.flatten(1).mean(0)
    sizes = members.sum(0)
    explained = ((members.T @ centered).square().mean(1) / sizes.clamp(min=1)).sum() / len(codes)
    by_chance = ((sizes > 0).sum() - 1) / max(len(codes) - 1, 1) * centered.square().mean()
    return explained - by_chance


def gaussian_divergence(a: tuple[Tensor, Tensor], b: tuple[Tensor, Tensor]) -> Tensor:
    """KL of diagonal Gaussians given as (mean, log-variance), averaged over directions, rows and axes."""
    distance = (a[0] - b[0]).square()
    return (
        ((a[1].exp() + distance) * (-b[1]).exp() + (b[1].exp() + distance) * (-a[1]).exp()) / 4 - 0.5
    ).mean()


def pseudo_labels(
    weak_logits: Tensor, strong_logits: Tensor, threshold: float
) -> tuple[Tensor, Tensor, Tensor]:
    """FixMatch (Sohn et al., 2020): each row's masked loss, pseudo-label and mask."""
    confidence, labels = softmax(weak_logits.detach()).max(1)
    confident = (confidence >= threshold).float()
    return confident * F.cross_entropy(strong_logits, labels, reduction="none"), labels, confident


def fair_consistency(masked_losses: Tensor, confident: Tensor, cells: Tensor, num_cells: int) -> Tensor:
    """FCR (An et al., 2022): cells weigh 1 / their confident rows. If one has none, this is FixMatch."""
    counts = confident @ indicator(cells, num_cells)
    weights = 1 / counts.clamp(min=1)
    weighted = cell_means(masked_losses, cells, num_cells)[0] @ weights / weights.sum()
    return torch.where((counts > 0).all(), weighted, masked_losses.mean())


def log_odds_gap(logits: Tensor, y: Tensor, z: Tensor, num_groups: int) -> Tensor:
    """FATDM (Pham et al., 2023): the squared difference of two groups' mean log p₁, summed over the labels.

    It is averaged over the pairs of groups. The means' sampling variance is taken off, or small cells would
    punish confidence itself. With more than two classes, each row's own class takes the place of class 1.
    """
    classes = logits.shape[1]
    scores = logits.log_softmax(1).gather(1, (torch.ones_like(y) if classes == 2 else y)[:, None])[:, 0]
    members = indicator(z * classes + y, num_groups * classes)
    sums, squares = (torch.stack([scores, scores.square()]) @ members).view(2, num_groups, classes)
    sizes = members.sum(0).view(num_groups, classes)
    counted = sizes > 1
    means = counted * sums / sizes.clamp(min=1)
    squared_means = counted * (sums.square() - squares) / (sizes * (sizes - 1)).clamp(min=1)  # unbiased
    groups = counted.sum(0)
    over_pairs = (groups - 1) * squared_means.sum(0) - means.sum(0) ** 2 + means.square().sum(0)
    return (over_pairs / (groups * (groups - 1) / 2).clamp(min=1)).sum()


def independence_weights(cell_counts: np.ndarray) -> Tensor:
    """Weights of the domain × class × group cells under which, in each domain, z tells nothing of y."""
    expected = cell_counts.sum(2, keepdims=True) * cell_counts.sum(1, keepdims=True)
    return torch.tensor(
        expected / cell_counts.sum((1, 2), keepdims=True) / np.where(cell_counts, cell_counts, 1)
    ).float()


def reverse_gradient(features: Tensor, strength: Tensor | float) -> Tensor:
    """The same values, with the gradient times -strength (Ganin et al., 2016)."""
    return features.detach() + strength * (features.detach() - features)


def _mean_variance(values: Tensor) -> Tensor:
    """The unbiased variance along the first axis, averaged over the others."""
    return F.mse_loss(values, values.detach().mean(0).expand_as(values)) * (len(values) / (len(values) - 1))


def _squared_distances(a: Tensor, b: Tensor) -> Tensor:
    squares = a.square().sum(2)[:, :, None] + b.square().sum(2)[:, None]
    return torch.baddbmm(squares, a, b.mT, alpha=-2).clamp(min=0)


class _KernelMean(torch.autograd.Function):
    """Keeps one matrix for the backward pass, where autograd would keep and revisit seven."""

    @staticmethod
    def forward(context: torch.autograd.function.FunctionCtx, distances: Tensor) -> Tensor:
        total, slope = distances.new_zeros(()), torch.zeros_like(distances)
        at_once = 1 << 16 if distances.is_cpu else distances.numel()  # so that they stay in the cache
        for part, slopes in zip(
            distances.flatten().split(at_once), slope.view(-1).split(at_once), strict=True
        ):
            for gamma in (1e-3, 1e-2, 1e-1, 1.0, 1e1, 1e2, 1e3):
                kernel = (part * (-gamma / math.log(2))).clamp_(min=-72).exp2_()  # exp and denormals are slow
                total += kernel.sum()
                slopes.add_(kernel, alpha=-gamma / distances.numel())
        context.save_for_backward(slope)
        return total / distances.numel()

    @staticmethod
    def backward(context: torch.autograd.function.BackwardCFunction, *gradients: Tensor) -> Tensor:
        return context.saved_tensors[0] * gradients[0]
