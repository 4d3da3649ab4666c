"""Each notion of fairness as rates that the groups must share, and the rows on which those are counted."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from domainbed_fair.lib.job_args import LEAST_ROWS

MOST_CELLS = 200  # classes × groups
PARITY = "demographic_parity"
RATIOS = {
    PARITY: "dp",
    "equal_opportunity": "eopp_ratio",
    "equalized_odds": "eo_ratio",
}  # what a level bounds


def rate_masks(notion: str, classes: int) -> tuple[np.ndarray, np.ndarray]:
    """For each rate, the labels of the rows that it is among, and the decision that it counts."""
    own = np.eye(classes)[1:] if classes == 2 else np.eye(classes)
    if notion == "equalized_odds":
        return np.vstack([own, 1 - own]), np.vstack([own, own])
    return np.ones_like(own) if notion == PARITY else own, own


@dataclass
class People:
    """Who some rows are. Domains and groups count from 0."""

    y: np.ndarray
    z: np.ndarray
    domain: np.ndarray
    classes: int
    groups: int
    weight: np.ndarray
    unit: np.ndarray | None = None

    def __getitem__(self, rows: np.ndarray) -> People:
        unit = None if self.unit is None else self.unit[rows]
        domain = np.unique(self.domain[rows], return_inverse=True)[1]
        return People(self.y[rows], self.z[rows], domain, self.classes, self.groups, self.weight[rows], unit)

    @cached_property
    def shape(self) -> tuple[int, int, int]:
        return int(self.domain.max()) + 1, self.groups, self.classes

    @cached_property
    def cell(self) -> np.ndarray:
        return np.ravel_multi_index((self.domain, self.z, self.y), self.shape)

    @cached_property
    def counts(self) -> np.ndarray:
        """Rows by domain × group × label."""
        return self.sums(None)

    @cached_property
    def totals(self) -> np.ndarray:
        return self.sums(self.weight)

    def sums(self, values: np.ndarray | None) -> np.ndarray:
        return np.bincount(self.cell, values, np.prod(self.shape)).reshape(self.shape)

    def decided(self, decisions: np.ndarray, weighted: bool = True) -> np.ndarray:
        """Totals by domain × group × label × decision."""
        cells, weight = self.cell * self.classes + decisions, self.weight if weighted else None
        return np.bincount(cells, weight, np.prod(self.shape) * self.classes).reshape(*self.shape, -1)

    @cached_property
    def squares(self) -> np.ndarray:
        """Of the units' weights, summed as `totals` is."""
        if self.unit is None:
            return self.sums(self.weight**2)
        pairs, pair_of_row = np.unique(np.stack([self.cell, self.unit]), axis=1, return_inverse=True)
        squares = np.bincount(pair_of_row.ravel(), self.weight) ** 2
        return np.bincount(pairs[0], squares, np.prod(self.shape)).reshape(self.shape)


class Rates:
    """The rates of a notion, by domain × group × rate."""

    def __init__(self, notion: str, people: People) -> None:
        self.among, self.counted = rate_masks(notion, people.classes)
        totals = people.totals @ self.among.T
        self.measured = people.counts @ self.among.T >= LEAST_ROWS
        self.filled, self.totals = totals > 0, np.where(totals > 0, totals, 1)
        squares = people.squares @ self.among.T
        self.sizes = np.maximum(totals**2 / np.where(squares > 0, squares, 1), 1)  # Kish's effective ones

    def hits(self, decided: np.ndarray) -> np.ndarray:
        return ((decided @ self.counted.T) * self.among.T).sum(2)

    def of(self, decided: np.ndarray) -> np.ndarray:
        """Half a row is added to each side, so that a rate has a logarithm."""
        return (self.hits(decided) / self.totals * self.sizes + 0.5) / (self.sizes + 1)

    def backward(self, slopes: np.ndarray) -> np.ndarray:
        """The slopes of a function of the rates, with respect to `decided`."""
        slopes = slopes * self.sizes / (self.sizes + 1) / self.totals
        return (slopes[:, :, None] * self.among.T) @ self.counted

    def log_variances(self, rates: np.ndarray) -> np.ndarray:
        """Of their logarithms, from the drawing of the rows."""
        return (1 - rates) / (rates * (self.sizes + 1))

    def highest_ratios(self, decided: np.ndarray, deviations: float) -> np.ndarray:
        """By domain: the worst pair's ratio, raised by so many standard errors; 1 if none is measured."""
        values = self.of(decided)
        variances = np.where(self.measured, self.log_variances(values), np.inf)
        logs = np.log(values[:, :, None] / values[:, None])
        return np.exp(
            (logs + deviations * np.sqrt(variances[:, :, None] + variances[:, None])).min(
                (1, 2, 3), initial=0
            )
        )
