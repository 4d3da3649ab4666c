"""An algorithm's difference from a baseline, with a 95% confidence interval.

Differences are paired by trial and held-out domain. The interval adds two variances: that between trials,
and that of drawing the test rows. Trials share most test rows, so more trials do not shrink the second.
Records do not say on which rows two models agree, so their test errors count as independent, which widens
the interval. Many domains are themselves the sample, and their spread holds both variances.
"""

import math
from typing import NamedTuple

import numpy as np

from domainbed_fair.metrics import FAIRNESS_METRICS
from domainbed_fair.model_selection import source_metric
from domainbed_fair.reporting.marks import Marks
from domainbed_fair.reporting.results import AVERAGE, Results, estimate_of, metric_named
from domainbed_fair.reporting.sampling import margin_of

MOST_FREEDOM = 1e6


class Difference(NamedTuple):
    mean: float
    low: float
    high: float
    verdict: str


class Comparison:
    def __init__(self, results: Results, baseline: str, marks: Marks | None = None) -> None:
        self.results, self.baseline = results, baseline
        self.marks = marks or Marks(results)

    def difference(self, label: str, metric: str) -> Difference:
        """Of the average over the held-out domains where both figures are defined."""
        results, rows = self.results, (label, self.baseline)
        trials = set.intersection(*(set(cell) for row in rows for cell in results.cells[row].values()))
        envs = sorted(
            set(results.domains(label, metric)).intersection(results.domains(self.baseline, metric))
        )
        if not trials or not envs:
            return Difference(math.nan, math.nan, math.nan, "undefined" if trials else "no trial in common")
        pairs = [[results.values(row, env, metric) for row in rows] for env in envs]
        differences = np.array([[a[trial] - b[trial] for trial in trials] for a, b in pairs])
        over_domains = results.has_many_domains and not source_metric(metric)
        mean, stderr, count = estimate_of(differences.mean(1 if over_domains else 0).tolist())
        if math.isnan(mean) or count < 2:
            return Difference(mean, math.nan, math.nan, "too few trials to tell")
        variance = stderr**2
        if results.has_counts and not over_domains:
            variance += sum(results.sampling_variance(row, envs, metric) for row in rows)
        freedom = (count - 1) * variance**2 / stderr**4 if stderr else MOST_FREEDOM  # Welch and Satterthwaite
        margin = margin_of(math.sqrt(variance), min(freedom, MOST_FREEDOM))
        if math.isnan(margin):
            verdict = "too few rows to tell"
        elif abs(mean) <= margin:
            verdict = "no clear difference"
        elif (mean > 0) != metric_named(metric).higher_is_better:
            verdict = "worse"
        elif metric in FAIRNESS_METRICS and self.marks.objection(label, AVERAGE, metric):
            verdict = "not a candidate"
        else:
            verdict = "better"
        return Difference(mean, mean - margin, mean + margin, verdict)
