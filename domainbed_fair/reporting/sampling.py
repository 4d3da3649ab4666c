"""How much a figure would vary if other rows had been drawn for its split."""

import math
import statistics

import numpy as np

from domainbed_fair import metrics
from domainbed_fair.lib.job_args import LEAST_ROWS

RESAMPLES = 256
PRIOR_ROWS = 0.5  # added to each count, so that a rate of 0 or 1 does not look certain


def sampling_variances(
    counts: np.ndarray,
    least_in_cell: int,
    totals: np.ndarray | None = None,
    effective: np.ndarray | None = None,
    average_precision: float = 0.5,
) -> dict[str, float]:
    """By metric, for counts and summed weights of trial × group × label × prediction.

    Each group keeps its weight, and is drawn again at its `effective` size, which is by trial × group.
    """
    typical, rows = counts.mean(0), counts.sum((2, 3)).max(0)
    weights = typical if totals is None else totals.mean(0)
    sizes = rows if effective is None else np.rint(effective.max(0)).astype(int)
    rows_a_draw = (rows / np.maximum(sizes, 1))[:, None, None]
    weight_a_draw = (weights.sum((1, 2)) / np.maximum(sizes, 1))[:, None, None]

    shares = weights + PRIOR_ROWS * weight_a_draw * typical.any(-1, keepdims=True)
    shares[sizes == 0] = 1
    shares = (shares / shares.sum((1, 2), keepdims=True)).reshape(len(sizes), -1)
    drawn = np.random.default_rng(0).multinomial(sizes, shares, (RESAMPLES, len(sizes)))
    drawn = drawn.reshape(RESAMPLES, *typical.shape)
    # What is large enough to measure stays as it was in the split itself.
    measurable = np.broadcast_to(counts.max(0), drawn.shape)
    figures = metrics.from_counts(measurable, LEAST_ROWS, least_in_cell, drawn * weight_a_draw)
    values = np.stack(list(figures.values()))
    variances = metrics.mean_where_defined((values - metrics.mean_where_defined(values, 1)[:, None]) ** 2, 1)
    by_label = (typical / np.maximum(rows_a_draw, 1)).sum((0, 2))
    positives = by_label[1] if len(by_label) == 2 else by_label[by_label > 0].min(initial=math.inf)
    return dict(zip(figures, variances.tolist(), strict=True)) | {
        "auc_fair": _auc_variance(sizes[rows >= LEAST_ROWS]),
        "auroc": _auc_variance(by_label),
        # As for a share of the positive rows.
        "average_precision": average_precision * (1 - average_precision) / (positives or math.nan),
    }


def _auc_variance(sizes: np.ndarray) -> float:
    """That of the Mann-Whitney statistic between equal distributions, for the two smallest sets."""
    smallest = sorted(size for size in sizes.tolist() if size)[:2]
    return (sum(smallest) + 1) / (12 * math.prod(smallest)) if len(smallest) == 2 else math.nan


def margin_of(error: float, freedom: float) -> float:
    """Half of Student's 95% interval."""
    from scipy.special import stdtrit  # slow to import, and not every output has intervals

    return float(stdtrit(freedom, 0.975)) * error


def share_interval(hits: int, trials: int) -> tuple[float, float]:
    """Wilson's, at 95%."""
    z = statistics.NormalDist().inv_cdf(0.975)
    middle, half = hits + z**2 / 2, z * math.sqrt(hits * (trials - hits) / trials + z**2 / 4)
    return max((middle - half) / (trials + z**2), 0), min((middle + half) / (trials + z**2), 1)
