"""What domains that a model was not fitted to say about the next one."""

import bisect

import numpy as np
from scipy.special import ndtr

from domainbed_fair.correction.frontier import COVERAGE, DOMAINS_THAT_HOLD, LEAST_DOMAINS
from domainbed_fair.correction.notions import Rates

LEVELS = (np.arange(1, 200) / 200).tolist()
# How far a log ratio varies between domains has an exponential prior.
USUAL_SPREAD = 0.1
SPREADS = np.geomspace(0.005, 1.5, 24)
SPREAD_PRIOR = SPREADS * np.exp(-SPREADS / USUAL_SPREAD)
OUTLYING = 3.0  # standard deviations, as the median absolute deviation estimates them
DEVIATIONS_A_MEDIAN = 1.4826


def forecast(by_domain: np.ndarray) -> list[float]:
    """Low end, median and high end: a conformal range or, with too few domains, all that they span."""
    if not len(defined := by_domain[~np.isnan(by_domain)]):
        return []
    tail = (1 - COVERAGE) / 2 if len(defined) >= LEAST_DOMAINS else 0
    return np.quantile(defined, [tail, 0.5, 1 - tail], method="weibull").tolist()


def level_held(rates: Rates, decided: np.ndarray) -> float:
    """The highest ratio that `DOMAINS_THAT_HOLD` of new domains would reach, given rows enough to measure it.

    Each pair of groups has a log ratio that is normal over domains, and is seen through sampling noise.
    """
    values = rates.of(decided)
    logs, noise = np.log(values), np.where(rates.measured, rates.log_variances(values), np.inf)
    first, second = np.triu_indices(values.shape[1], 1)
    gaps = (logs[:, first] - logs[:, second]).reshape(len(values), -1)
    noise = (noise[:, first] + noise[:, second]).reshape(len(values), -1)
    seen = np.isfinite(noise).any(0)
    if not seen.any():
        return 0.0
    gaps, noise = gaps[:, seen], noise[:, seen]
    # One odd domain fails once, and must not widen the spread of all.
    middle = np.nanmedian(measured := np.where(np.isfinite(noise), gaps, np.nan), 0)
    usual = np.maximum(DEVIATIONS_A_MEDIAN * np.nanmedian(np.abs(measured - middle), 0), np.sqrt(noise))
    gaps = gaps.clip(middle - OUTLYING * usual, middle + OUTLYING * usual)

    means, deviations, evidence = np.empty((3, len(SPREADS), seen.sum()))
    for index, spread in enumerate(SPREADS):
        precisions = 1 / (noise + spread**2)
        total = precisions.sum(0)
        means[index], deviations[index] = (precisions * gaps).sum(0) / total, np.sqrt(spread**2 + 1 / total)
        misfit = (precisions * (gaps - means[index]) ** 2).sum(0)
        evidence[index] = (
            np.log(np.where(precisions > 0, precisions, 1)).sum(0) - np.log(total) - misfit
        ) / 2
    posterior = SPREAD_PRIOR[:, None] * np.exp(evidence - evidence.max(0))
    posterior /= posterior.sum(0)

    def is_held(level: float) -> bool:
        """Any pair may fail, either way round, and their chances are added."""
        failing = ndtr((np.log(level) - means) / deviations) + ndtr((np.log(level) + means) / deviations)
        return (posterior * failing).sum() <= 1 - DOMAINS_THAT_HOLD

    held = bisect.bisect(LEVELS, False, key=lambda level: not is_held(level))
    return LEVELS[held - 1] if held else 0.0
