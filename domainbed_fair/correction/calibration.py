"""Fitting a correction to one new domain, with a guarantee.

A few of the rows choose a line of corrections, along which some groups' rates rise and the others' fall. The
other rows test it from both ends. From the end where the rising groups lead, each correction must show that
they reach the level, until one fails; from the other end, the same for the falling groups. The tests are
exact and their order is fixed, so each pass errs with half the allowed risk at most. A correction must
survive both.
"""

import dataclasses
import math
import statistics

import numpy as np

from domainbed_fair.correction import exact
from domainbed_fair.correction.chances import Chances
from domainbed_fair.correction.frontier import Correction, Frontier
from domainbed_fair.correction.notions import PARITY, RATIOS, People, Rates, rate_masks
from domainbed_fair.correction.pricing import Penalty, Pricing
from domainbed_fair.decisions import Rule
from domainbed_fair.lib.errors import UserError
from domainbed_fair.lib.job_args import CONFIDENCE
from domainbed_fair.metrics import METRICS

FITTING_SHARE, FITTING_SHARE_FOR_MANY = 0.15, 0.4  # with one gap to close, and with several
MOST_FITTING_VALUES, MOST_TEST_ROWS = 40_000, 100_000
TRUSTED_ROWS = 100  # with so many in a group, its rows count as much as the scorer's guess of who is in it
ROOM = 0.55  # standard errors that the line aims beyond its test, so that some correction on it passes
STIFFNESS = (1.0, 10.0, 100.0)
REACH = 0.6  # how far the log ratios move, from the line's middle to either end
LINE_POINTS, REFINEMENTS, FINE_SHARE = 65, 6, 0.004
LEAST_GAIN = 0.25  # of the scorer's expected accuracy over a blind guess's
SPARE_GAIN = 0.35  # the same, for an estimate of the rows needed


class NotShown(UserError):
    """No useful correction passed. `rows_needed` is for each group, and None if no number would do."""

    def __init__(self, rows_needed: int | None) -> None:
        super().__init__("no useful correction passed")
        self.rows_needed = rows_needed


def calibrated(
    frontier: Frontier,
    chances: Chances,
    people: People,
    rule: Rule,
    level: float,
    confidence: float,
    groups_known: bool = True,
) -> Frontier:
    """Raises `NotShown` if the rows are too few. Without their groups, nothing is guaranteed."""
    calibration = Calibration(chances, people, frontier.notion, rule, level)
    rows, aim = f"{len(people.y):,} rows of one domain", f"{METRICS[RATIOS[frontier.notion]].title} {level:g}"
    if groups_known:
        correction = calibration.guaranteed(confidence)
        account = (
            f"Calibrated on {rows}: with {100 * confidence:g}% confidence it holds {aim} on rows drawn "
            "like them."
        )
    else:
        correction = calibration.unguaranteed(groups_known=False)
        account = (
            f"Calibrated on {rows} towards {aim}, with no guarantee, since their groups were only guessed."
        )
    return Frontier(frontier.notion, [correction], calibration=account)


def adapted(frontier: Frontier, chances: Chances, people: People, rule: Rule, level: float) -> Frontier:
    """For the adaptation task, where there are no labels and a job must end with a model."""
    if frontier.notion != PARITY or not level:
        return frontier
    try:
        return calibrated(frontier, chances, people, rule, level, CONFIDENCE)
    except NotShown:
        correction = Calibration(chances, people, PARITY, rule, level).unguaranteed(groups_known=True)
        account = f"Fitted to {len(people.y):,} target rows, which do not show that it holds DP {level:g}."
        return Frontier(PARITY, [correction], calibration=account)


class Calibration:
    """Parity reads no label."""

    def __init__(self, chances: Chances, people: People, notion: str, rule: Rule, level: float) -> None:
        self.chances, self.people, self.notion, self.rule, self.level = chances, people, notion, rule, level
        self.alone = Rule(rule.threshold)  # what decides a row in the model that is written
        rates = len(rate_masks(notion, people.classes)[0])
        self.has_one_gap = rates == 1 and np.count_nonzero(people.counts.sum(2)) == 2

    def unguaranteed(self, groups_known: bool) -> Correction:
        """The most accurate correction that meets the level here, or as near as a useful one gets."""
        pricing = self._pricing(np.arange(len(self.people.y)), groups_known)
        prices = self._aimed(pricing, np.inf, 0)
        share = next(
            share for share in np.linspace(1, 0, 101) if not share or self._kept(share * prices) >= LEAST_GAIN
        )
        return Correction((share * prices).tolist(), 0.0, self.rule.threshold)

    def guaranteed(self, confidence: float) -> Correction:
        risk, people = (1 - confidence) / 2, self.people
        deviations = statistics.NormalDist().inv_cdf(1 - risk)
        fitting, testing = _parted(people, FITTING_SHARE if self.has_one_gap else FITTING_SHARE_FOR_MANY)
        # The line can take up the fit's error in one gap. Any others must have room for it too.
        sizes_share = len(testing) / len(people.y) * (1 if self.has_one_gap else FITTING_SHARE_FOR_MANY)
        if all(len(np.unique(people.domain[rows])) == people.shape[0] for rows in (fitting, testing)):
            pricing = self._pricing(fitting, groups_known=True)
            sizes = sizes_share * (people.counts @ pricing.rates.among.T)
            middle = self._aimed(pricing, sizes, deviations + ROOM)
            direction, rising = _direction(pricing, middle)
            line = self._line(pricing, middle, direction, self.chances[fitting])
            from_high = self._passing(line[::-1], rising, testing, risk)
            from_low = self._passing(line, -rising, testing, risk)
            best = max(line[len(line) - from_high : from_low], key=self._kept, default=None)
            if best is not None and self._kept(best) >= LEAST_GAIN:
                return Correction(best.tolist(), self.level, self.rule.threshold)
        raise NotShown(self._rows_needed(deviations, sizes_share))

    def _passing(self, line: np.ndarray, leads: np.ndarray, rows: np.ndarray, risk: float) -> int:
        """How many corrections in a row show that each group reaches the level of those that it leads."""
        chances, people = self.chances[rows], dataclasses.replace(self.people, unit=None)[rows]
        rates = Rates(self.notion, people)
        sizes, present = (
            (people.counts @ rates.among.T).astype(int),
            self.people.counts.sum(2, keepdims=True) > 0,
        )
        pairs = np.argwhere((leads[:, :, None] > leads[:, None]) & present[:, :, None] & present[:, None])
        for count, prices in enumerate(line):
            hits = rates.hits(people.decided(chances.decisions(prices, self.alone), weighted=False)).astype(
                int
            )
            for domain, group, other, rate in pairs:
                own, others = (domain, group, rate), (domain, other, rate)
                if exact.p_value(hits[own], sizes[own], hits[others], sizes[others], self.level) > risk:
                    return count
        return len(line)

    def _pricing(self, rows: np.ndarray, groups_known: bool) -> Pricing:
        """A row counts in every cell, by a blend of its own cell and the scorer's steadier guess."""
        cells = len(self.chances.cells)
        rows = rows[:: len(rows) * cells // MOST_FITTING_VALUES + 1]
        chances, people = self.chances[rows], self.people[rows]
        z, y = np.divmod(np.arange(cells)[:, None], cells // people.groups)
        shares = chances.cells
        if groups_known:
            own = (people.z == z) & ((people.y == y) | (cells == people.groups))
            sizes = own.sum(1, keepdims=True)
            known = np.isin(z, self.people.z)
            shares = known * (sizes * own + TRUSTED_ROWS * shares) / (sizes + TRUSTED_ROWS)
        cell, row = np.nonzero(shares > 1e-9)
        spread = People(
            y[cell, 0],
            z[cell, 0],
            people.domain[row],
            people.classes,
            people.groups,
            (people.weight * shares)[cell, row],
        )
        return Pricing(chances[row], spread, self.notion, self.rule)

    def _aimed(self, pricing: Pricing, sizes: np.ndarray | float, deviations: float) -> np.ndarray:
        prices = None
        for stiffness in STIFFNESS:
            penalty = _shortfall_penalty(pricing.rates, sizes, self.level, deviations, stiffness)
            prices = pricing.solve(penalty, prices)
        assert prices is not None
        return prices

    def _line(
        self, pricing: Pricing, middle: np.ndarray, direction: np.ndarray, chances: Chances
    ) -> np.ndarray:
        """Its corrections lie closest together where decisions change fastest."""

        def end(sign: int) -> float:
            for step in sign * 0.002 * 1.3 ** np.arange(30):
                moved = np.log(pricing.soft_rates(middle + step * direction) / pricing.soft_rates(middle))
                if np.ptp(moved, axis=1).max() >= REACH:
                    break
            return step

        steps = np.union1d(np.linspace(end(-1), end(1), LINE_POINTS), [0])
        least = max(FINE_SHARE * len(chances.scores.T), 1)
        for _ in range(REFINEMENTS):
            decisions = np.array([chances.decisions(middle + step * direction, self.alone) for step in steps])
            coarse = (decisions[1:] != decisions[:-1]).sum(1) > least
            steps = np.union1d(steps, (steps[1:] + steps[:-1])[coarse] / 2)
        steps = np.union1d(steps, (steps[1:] + steps[:-1]) / 2)
        return middle + steps[:, None, None] * direction

    def _kept(self, prices: np.ndarray) -> float:
        """The share of the gain over a blind guess that is left, by the scorer's own probabilities."""
        expected = np.exp(self.chances.log_classes) * self.people.weight
        gains = self.rule.gains(self.rule.blind_guess(expected.sum(1))).T @ expected
        before, after = (
            np.take_along_axis(gains, self.chances.decisions(each, self.alone)[None], 0).sum()
            for each in (0 * prices, prices)
        )
        return after / before if before > 0 else float(after >= before)

    def _rows_needed(self, deviations: float, sizes_share: float) -> int | None:
        """The least, in steps of a half, at which a useful correction would pass with room to spare."""
        pricing = self._pricing(np.arange(len(self.people.y)), groups_known=True)
        of_group = pricing.rates.totals / np.maximum(pricing.people.totals.sum(2, keepdims=True), 1e-12)
        counts = self.people.counts.sum(2)
        for rows in max(counts[counts > 0].min(), 100) * 1.5 ** np.arange(1, 14):
            sizes = rows * max(sizes_share, 0.01) * of_group
            prices = self._aimed(pricing, sizes, deviations + 2 * ROOM)
            shortfall = _shortfall_penalty(pricing.rates, sizes, self.level, deviations + ROOM, 1)
            if not shortfall(pricing.soft_rates(prices))[0] and self._kept(prices) >= SPARE_GAIN:
                return int(round(rows, 1 - int(math.log10(rows))))
        return None


def _parted(people: People, fitting_share: float) -> tuple[np.ndarray, np.ndarray]:
    """The rows that fit, and those that test.

    The tests need independent draws of equal weight. So a unit gives one row, by the weights of its rows, and
    is kept with a chance in proportion to its whole weight.
    """
    rng, rows = np.random.default_rng(0), len(people.y)
    units = np.arange(rows) if people.unit is None else np.unique(people.unit, return_inverse=True)[1]
    by_luck = np.argsort(rng.exponential(size=rows) / people.weight)
    chosen = by_luck[np.unique(units[by_luck], return_index=True)[1]]
    totals = np.bincount(units, people.weight)
    is_tested = rng.permutation(len(totals)) >= fitting_share * len(totals)
    is_tested &= rng.random(len(totals)) * totals.max() < totals
    return np.flatnonzero(~is_tested[units]), rng.permutation(chosen[is_tested])[:MOST_TEST_ROWS]


def _shortfall_penalty(
    rates: Rates, sizes: np.ndarray | float, level: float, deviations: float, stiffness: float
) -> Penalty:
    """How far each pair's log ratio, less so many standard errors at these sizes, is under the level."""
    pairs = (
        rates.filled[:, :, None]
        & rates.filled[:, None]
        & ~np.eye(rates.filled.shape[1], dtype=bool)[..., None]
    )
    sizes = np.maximum(sizes, 1)

    def penalty(values: np.ndarray) -> tuple[float, np.ndarray]:
        logs, variances = np.log(values), (1 - values) / (values * sizes)
        errors = np.sqrt(variances[:, :, None] + variances[:, None] + 1e-12)
        short = pairs * np.maximum(
            math.log(level) - logs[:, :, None] + logs[:, None] + deviations * errors, 0
        )
        by_log = 2 * (short.sum(1) - short.sum(2))
        by_variance = deviations * ((short / errors).sum(1) + (short / errors).sum(2))
        return stiffness * (short**2).sum(), stiffness * (by_log / values - by_variance / (values**2 * sizes))

    return penalty


def _direction(pricing: Pricing, middle: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The change of prices that lifts the rates which lag uncorrected, and how much it lifts each."""
    rates, logs = pricing.rates, np.log(pricing.soft_rates())
    typical = (logs * rates.filled).sum(1, keepdims=True) / rates.filled.sum(1, keepdims=True).clip(1)
    rising = (typical - logs + 1e-9 * np.arange(logs.shape[1])[:, None]) * rates.filled  # no two may tie
    rising -= rates.filled * rising.sum(1, keepdims=True) / rates.filled.sum(1, keepdims=True).clip(1)
    pulls = rates.backward(rising / pricing.soft_rates(middle)).sum(0)  # group × label × decision
    direction = pulls[:, : middle.shape[1] // len(pulls)].reshape(middle.shape[1], -1).T
    direction = direction - direction.mean(0)
    return direction / max(np.abs(direction).max(), 1e-300), rising
