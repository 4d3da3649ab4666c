"""95% intervals for every metric, which keep their coverage with as few as 20 rows in a group.

A rate gets Clopper and Pearson's interval, at the effective sample size. Ratios and differences are put
together from those of their rates (Zou and Donner, 2008). The worst of several pairs shares the risk out
among them.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import betaincinv, ndtri

from domainbed_fair.correction.notions import PARITY, rate_masks

RISK = 0.025  # on each side
BISECTIONS = 30
Bounds = tuple[np.ndarray, np.ndarray]


class Shares(NamedTuple):
    values: np.ndarray
    sizes: np.ndarray  # effective; 0 for a share that is not measured

    @classmethod
    def of(cls, hits: np.ndarray, totals: np.ndarray, squares: np.ndarray) -> Shares:
        """`squares` sums the squared weights of the rows, or of the units, in `totals`."""
        filled = totals > 0
        values = np.where(filled, hits / np.where(filled, totals, 1), np.nan).clip(0, 1)
        return cls(values, totals**2 / np.where(filled, squares, 1))

    def bounds(self, risk: np.ndarray | float = RISK) -> Bounds:
        hits, misses = self.values * self.sizes, (1 - self.values) * self.sizes
        low = np.where(hits == 0, 0, betaincinv(hits, misses + 1, risk))
        high = np.where(misses == 0, 1, betaincinv(hits + 1, misses, 1 - risk))
        return np.where(self.sizes > 0, low, np.nan), np.where(self.sizes > 0, high, np.nan)


class Sample:
    """Some domains' decisions, as totals by domain × group × label × decision."""

    def __init__(self, totals: np.ndarray, squares: np.ndarray, compared: np.ndarray) -> None:
        """`squares` is by domain × group × label, and `compared` says which groups are large enough."""
        self.totals, self.squares, self.compared = totals, squares, compared
        self.labels, self.classes = totals.sum(3), totals.shape[3]

    def rates(self, among: np.ndarray, counted: np.ndarray) -> Shares:
        """By domain × group × rate, for masks as `rate_masks` gives them."""
        hits = ((self.totals @ counted.T) * among.T).sum(2)
        return Shares.of(hits, (self.labels @ among.T) * self.compared[..., None], self.squares @ among.T)

    def parity(self) -> Bounds:
        return _lowest_ratio(self.rates(*rate_masks(PARITY, self.classes)))

    @np.errstate(invalid="ignore", divide="ignore")
    def bounds(self) -> dict[str, Bounds]:
        """Of each metric of decisions, by domain."""
        own, _ = rate_masks("equal_opportunity", self.classes)
        selected, hits, alarms = (self.rates(among, own) for among in (np.ones_like(own), own, 1 - own))
        hit_gaps, alarm_gaps = _widest_gap(hits), _widest_gap(alarms)
        pooled, squares = self.totals.sum(1), self.squares.sum(1)
        right, labels = pooled.diagonal(0, 1, 2), pooled.sum(2)
        recalls = Shares.of(right, labels, squares)
        squares_of_decided = (pooled * np.nan_to_num(squares / labels)[..., None]).sum(1)
        precisions = Shares.of(right, pooled.sum(1), squares_of_decided)
        cells = self.rates(np.eye(self.classes), np.eye(self.classes))
        cells = Shares(*(values.reshape(len(pooled), -1) for values in cells))
        positive = own.any(0)
        return {
            "acc": Shares.of(right.sum(1), labels.sum(1), squares.sum(1)).bounds(),
            "balanced_acc": _mean(recalls),
            "worst_group_acc": _lowest(cells),
            "dp": self.parity(),
            "dp_diff": _worst_class(_widest_gap(selected)),
            "eopp_diff": _worst_class(hit_gaps),
            "eo_diff": _worst_class(((hit_gaps[0] + alarm_gaps[0]) / 2, (hit_gaps[1] + alarm_gaps[1]) / 2)),
            "eopp_ratio": _lowest_ratio(hits),
            "eo_ratio": _lowest_ratio(self.rates(*rate_masks("equalized_odds", self.classes))),
            "v_acc": _variance(cells),
            "precision": _lowest(Shares(*(values[:, positive] for values in precisions))),
            "recall": _lowest(Shares(*(values[:, positive] for values in recalls))),
            "selection_rate": Shares.of(pooled[..., 1].sum(1), labels.sum(1), squares.sum(1)).bounds(),
        }

    @np.errstate(invalid="ignore", divide="ignore")
    def score_bounds(self, values: dict[str, np.ndarray]) -> dict[str, Bounds]:
        """Of the metrics of a ranking of two classes, whose `values` the totals do not give."""
        by_label = self.labels.sum(1) ** 2 / self.squares.sum(1)
        by_group = np.where(self.compared, self.labels.sum(2) ** 2 / self.squares.sum(2), np.inf)
        pairs = np.maximum(self.compared.sum(1) * (self.compared.sum(1) - 1) / 2, 1)
        low, high = _auc_bounds(values["auc_fair"], np.sort(by_group, 1)[:, :2], RISK / pairs)
        return {
            "auroc": _auc_bounds(values["auroc"], by_label, RISK),
            "auc_fair": (np.maximum(low, 0.5), high),
            # As a share of the positive rows.
            "average_precision": Shares(values["average_precision"], by_label[:, 1]).bounds(),
        }


def _shared_risk(measured: np.ndarray) -> np.ndarray:
    """For each pair of groups and each rate, from domain × group × rate."""
    groups = measured.sum(1)
    return RISK / np.maximum((groups * (groups - 1) / 2).sum(1), 1)[:, None, None]


def _pairs(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For domain × group × other group × rate. A group is no pair with itself."""
    itself = np.eye(values.shape[1], dtype=bool)[..., None]
    return np.where(itself, np.nan, values[:, :, None]), values[:, None]


@np.errstate(invalid="ignore", divide="ignore")
def _lowest_ratio(rates: Shares) -> Bounds:
    def lowest_possible(risk: np.ndarray | float) -> np.ndarray:
        """For each pair, the least r at which the first rate less r times the second could be 0."""
        low, high = rates.bounds(risk)
        (first, second), (first_low, _), (_, second_high) = _pairs(rates.values), _pairs(low), _pairs(high)
        product, own = first * second, first_low * (2 * first - first_low)
        root = np.sqrt(np.maximum(product**2 - own * second_high * (2 * second - second_high), 0))
        return np.where(own == 0, 0, own / (product + root)) + 0 * second

    low = np.fmin.reduce(lowest_possible(RISK), (1, 2, 3))
    return low, np.minimum(1 / np.fmax.reduce(lowest_possible(_shared_risk(rates.sizes > 0)), (1, 2, 3)), 1)


def _widest_gap(rates: Shares) -> Bounds:
    """By domain × rate."""

    def end(risk: np.ndarray | float, sign: int) -> np.ndarray:
        below, above = (np.abs(bound - rates.values) for bound in rates.bounds(risk))
        first, second = _pairs(rates.values)
        own, other = (above, below) if sign > 0 else (below, above)
        return np.fmax.reduce(first - second + sign * np.hypot(own[:, :, None], other[:, None]), (1, 2))

    return np.maximum(end(_shared_risk(rates.sizes > 0), -1), 0), end(RISK, 1)


def _worst_class(gaps: Bounds) -> Bounds:
    return np.fmax.reduce(gaps[0], 1), np.fmax.reduce(gaps[1], 1)


def _each_at_once(shares: Shares) -> Bounds:
    return shares.bounds(RISK / np.maximum((shares.sizes > 0).sum(1, keepdims=True), 1))


def _lowest(shares: Shares) -> Bounds:
    return np.fmin.reduce(shares.bounds()[0], 1), np.fmin.reduce(_each_at_once(shares)[1], 1)


def _mean(shares: Shares) -> Bounds:
    below, above = (np.linalg.norm(bound - shares.values, axis=1) for bound in shares.bounds())
    total, count = shares.values.sum(1), shares.values.shape[1]
    return (total - below) / count, (total + above) / count


def _variance(shares: Shares) -> Bounds:
    """The least and the most that shares within their intervals can vary about any centre."""
    low, high = (bound[..., None] for bound in _each_at_once(shares))
    centres, count = np.linspace(0, 1, 1001), (shares.sizes > 0).sum(1)
    nearest, farthest = centres.clip(low, high) - centres, np.maximum(centres - low, high - centres)
    least, most = (np.nansum(distances**2, 1).min(1) / count for distances in (nearest, farthest))
    return np.maximum(least - centres[1] ** 2, 0), most


def _auc_bounds(auc: np.ndarray, sizes: np.ndarray, risk: np.ndarray | float) -> Bounds:
    """Newcombe's (2006): the values whose own standard error would leave the estimate within reach."""
    ends, mean_size, pairs = [], sizes.mean(1), sizes.prod(1)
    for limit in 0.0, 1.0:
        inside, outside = auc, np.full_like(auc, limit)
        for _ in range(BISECTIONS):
            at = (inside + outside) / 2
            variance = at * (1 - at) * (1 + (mean_size - 1) * ((1 - at) / (2 - at) + at / (1 + at)))
            # Half a pair allows for the steps in an AUC.
            near = (np.abs(at - auc) - 0.5 / pairs).clip(0) ** 2 <= ndtri(risk) ** 2 * variance / pairs
            inside, outside = np.where(near, at, inside), np.where(near, outside, at)
        ends.append(outside)
    return ends[0] + 0 * auc, ends[1] + 0 * auc


def verdict_of(low: float, high: float, level: float) -> str:
    return "pass" if low >= level else "fail" if high < level else "unclear"
