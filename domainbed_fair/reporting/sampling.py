"""How much a figure would vary if other rows had been drawn for its split."""

import math

import numpy as np

from domainbed_fair import metrics
from domainbed_fair.lib.job_args import LEAST_ROWS

RESAMPLES = 256
PRIOR_ROWS = 0.5  # added to each count, so that a rate of 0 or 1 does not look certain


def sampling_variances(counts: np.ndarray, least_in_cell: int) -> dict[str, float]:
    """By metric, for counts of trial × group × label × prediction. The groups keep their sizes."""
    typical, sizes = counts.mean(0), counts.sum((2, 3)).max(0)
    weights = (typical + PRIOR_ROWS * typical.any(-1, keepdims=True)).reshape(len(sizes), -1)
    weights[sizes == 0] = 1
    shares = weights / weights.sum(1, keepdims=True)
    drawn = np.random.default_rng(0).multinomial(sizes, shares, (RESAMPLES, len(sizes)))
    figures = metrics.from_counts(drawn.reshape(RESAMPLES, *typical.shape), LEAST_ROWS, least_in_cell)
    values = np.stack(list(figures.values()))
    variances = metrics.mean_where_defined((values - metrics.mean_where_defined(values, 1)[:, None]) ** 2, 1)
    return dict(zip(figures, variances.tolist(), strict=True)) | {
        "auc_fair": _auc_variance(sizes[sizes >= LEAST_ROWS]),
        "auroc": _auc_variance(typical.sum((0, 2))),
    }


def _auc_variance(sizes: np.ndarray) -> float:
    """That of the Mann-Whitney statistic between equal distributions, for the two smallest sets."""
    smallest = sorted(size for size in sizes.tolist() if size)[:2]
    return (sum(smallest) + 1) / (12 * math.prod(smallest)) if len(smallest) == 2 else math.nan
