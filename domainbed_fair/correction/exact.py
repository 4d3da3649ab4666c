"""An exact test that one group's rate is at least a given share of another's."""

import functools

import numpy as np
from scipy.special import bdtrc, betaincinv, gammaln, xlog1py, xlogy

NUISANCE_RISK = 0.001
NUISANCE_POINTS = 9


@functools.lru_cache(maxsize=4096)
def p_value(hits: int, rows: int, other_hits: int, other_rows: int, level: float) -> float:
    """Of "the rate is under `level` times the other rate", for two independent binomial counts.

    It is the chance of so large a lead over that share, at its highest among the other rates that the counts
    allow, plus the risk that they mislead (Berger and Boos, 1994).
    """
    if not (rows and other_rows):
        return 1.0
    low = betaincinv(other_hits, other_rows - other_hits + 1, NUISANCE_RISK / 2) if other_hits else 0
    high = (
        betaincinv(other_hits + 1, other_rows - other_hits, 1 - NUISANCE_RISK / 2)
        if other_hits < other_rows
        else 1
    )
    rates, reach = np.linspace(low, high, NUISANCE_POINTS)[:, None], 3 * np.sqrt(other_rows) + 1
    counts = np.arange(
        max(int(low * other_rows - reach), 0), min(int(high * other_rows + reach), other_rows) + 1
    )
    ways = gammaln(other_rows + 1) - gammaln(counts + 1) - gammaln(other_rows - counts + 1)
    chances = np.exp(ways + xlogy(counts, rates) + xlog1py(other_rows - counts, -rates))
    needed = np.ceil(hits + level * (counts - other_hits) * rows / other_rows - 1e-9).astype(int)
    as_large = np.where(needed > 0, bdtrc((needed - 1).clip(0, rows), rows, level * rates), 1)
    return float(((chances * as_large).sum(1) + 1 - chances.sum(1)).max() + NUISANCE_RISK)
