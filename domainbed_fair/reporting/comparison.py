"""An algorithm's difference from a baseline, with a 95% confidence interval.

Differences are paired by trial and held-out domain. The interval adds two variances: that between trials,
and that of drawing the test rows. Trials share most test rows, so more trials do not shrink the second.
Records do not say on which rows two models agree, so their test errors count as independent, which widens
the interval.
"""

import math
import statistics
from typing import NamedTuple

import numpy as np

from domainbed_fair import metrics
from domainbed_fair.model_selection import Selected
from domainbed_fair.reporting.results import Results, estimate_of, metric_named

RESAMPLES = 400
FEW_ROWS = 30


class Difference(NamedTuple):
    mean: float
    low: float
    high: float
    verdict: str


class Comparison:
    def __init__(self, results: Results, baseline: str) -> None:
        self.results, self.baseline = results, baseline
        self._variances: dict[tuple[str, int], dict[str, float]] = {}

    def difference(self, label: str, metric: str) -> Difference:
        """Of the average over held-out domains."""
        from scipy.special import stdtrit  # slow to import, and not every output has comparisons

        results = self.results
        pairs = [[results.values(row, env, metric) for row in (label, self.baseline)] for env in results.envs]
        trials = set.intersection(*(set(values) for pair in pairs for values in pair))
        mean, stderr, count = estimate_of(
            [statistics.fmean(a[trial] - b[trial] for a, b in pairs) for trial in trials]
        )
        if math.isnan(mean):
            return Difference(mean, mean, mean, "undefined" if trials else "no trial in common")
        if count < 2:
            return Difference(mean, math.nan, math.nan, "too few trials to tell")
        by_env = [
            self._test_variance(row, env, metric) for row in (label, self.baseline) for env in results.envs
        ]
        variance = stderr**2 + sum(by_env) / len(results.envs) ** 2
        freedom = (
            min((count - 1) * variance**2 / stderr**4, 1e6) if stderr else 1e6
        )  # Welch and Satterthwaite
        margin = float(stdtrit(freedom, 0.975)) * math.sqrt(variance)
        if math.isnan(margin) or (metric in metrics.FAIRNESS_METRICS and self._has_small_group()):
            verdict = "too few rows in a group to tell"
        elif abs(mean) <= margin:
            verdict = "no clear difference"
        else:
            verdict = "better" if (mean > 0) == metric_named(metric).higher_is_better else "worse"
        return Difference(mean, mean - margin, mean + margin, verdict)

    def _has_small_group(self) -> bool:
        return self.results.has_counts and bool((self.results.label_counts.sum(-1) < FEW_ROWS).any())

    def _test_variance(self, label: str, env: int, metric: str) -> float:
        if (label, env) not in self._variances:
            self._variances[label, env] = sampling_variances(list(self.results.cells[label][env].values()))
        return self._variances[label, env].get(metric, 0.0)


def sampling_variances(selected: list[Selected]) -> dict[str, float]:
    """How much each metric would vary over test sets of this size. Empty for records with no counts."""
    counts = [choice.test_counts for choice in selected if choice.test_counts is not None]
    if not counts:
        return {}
    typical = np.mean(counts, 0)
    resampled = np.random.default_rng(0).multinomial(
        round(typical.sum()), typical.ravel() / typical.sum(), RESAMPLES
    )
    variances = {}
    for name, values in metrics.from_counts(resampled.reshape(RESAMPLES, *typical.shape)).items():
        defined = values[~np.isnan(values)]
        variances[name] = float(defined.var(ddof=1)) if len(defined) > 0.95 * RESAMPLES else math.nan
    # The variance of the Mann-Whitney statistic between equal distributions, for the two smallest sets.
    for name, sizes in ("auc_fair", typical.sum((1, 2))), ("auroc", typical.sum((0, 2))):
        first, second = np.sort(sizes)[:2]
        variances[name] = (first + second + 1) / (12 * first * second) if first else math.nan
    return variances
