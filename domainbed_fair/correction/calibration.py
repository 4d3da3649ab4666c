"""Fitting a correction to one new domain, with a guarantee.

A few of the rows choose a line of corrections, along which some groups' rates rise and the others' fall. The
other rows test it from both ends. From the end where the rising groups lead, each correction must show that they
reach the level, until one fails; from the other end, the same for the falling groups. The tests are exact and
their order is fixed, so each pass errs with half the allowed risk at most. A correction must survive both.
"""

import dataclasses
import itertools
import math
import statistics

import numpy as np

from domainbed_fair.correction import exact
from domainbed_fair.correction.chances import Chances
from domainbed_fair.correction.frontier import Correction, Frontier
from domainbed_fair.correction.notions import PARITY, RATIOS, People, Rates
from domainbed_fair.correction.pricing import Penalty, Pricing
from domainbed_fair.decisions import Rule
from domainbed_fair.lib.errors import UserError
from domainbed_fair.lib.job_args import CONFIDENCE
from domainbed_fair.metrics import METRICS

FITTING_SHARE = 0.15
MOST_FITTING_VALUES, MOST_TEST_ROWS = 40_000, 100_000
TRUSTED_ROWS = 100  # with so many in a group, its rows count as much as the scorer's guess of who is in it
ROOM = 0.55  # standard errors that the line aims beyond its test, so that some correction on it passes
STIFFNESS = (1.0, 10.0, 100.0)
REACH = 0.6  # how far the log ratios move, from the line's middle to either end
LINE_POINTS, REFINEMENTS, FINE_SHARE = 65, 6, 0.004
LEAST_GAIN = 0.25  # of the scorer's expected accuracy over a blind guess's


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
        account = f"Calibrated on {rows}: with {100 * confidence:g}% confidence it holds {aim} on rows drawn like them."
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

    def unguaranteed(self, groups_known: bool) -> Correction:
        """The most accurate correction that meets the level on these rows, or as near as a useful one gets."""
        pricing = self._pricing(np.arange(len(self.people.y)), groups_known)
        prices = self._aimed(pricing, np.inf, 0)
        share = next(
            share for share in np.linspace(1, 0, 101) if not share or self._kept(share * prices) >= LEAST_GAIN
        )
        return Correction((share * prices).tolist(), 0.0, self.rule.threshold)

    def guaranteed(self, confidence: float) -> Correction:
        fitting, testing = _parted(self.people)
        chances, tested = self.chances[testing], dataclasses.replace(self.people, unit=None)[testing]
        rates, deviations = Rates(self.notion, tested), statistics.NormalDist().inv_cdf((1 + confidence) / 2)
        sizes = (tested.counts @ rates.among.T).astype(int)
        if tested.shape[0] == self.people.shape[0] == len(np.unique(self.people.domain[fitting])):
            pricing = self._pricing(fitting, groups_known=True)
            middle = self._aimed(pricing, sizes, deviations + ROOM)
            direction, rising = _direction(pricing, middle)
            line = self._line(pricing, middle, direction, self.chances[fitting])
            present = (self.people.counts.sum(2) > 0)[..., None]

            def survivors(order: range, sign: int) -> set[int]:
                """Those that pass before the first that fails, for the pairs that gain from this end."""
                leading = sign * (rising[:, :, None] - rising[:, None]) > 0
                pairs = np.argwhere(leading & present[:, :, None] & present[:, None])

                def passes(index: int) -> bool:
                    decided = tested.decided(chances.decisions(line[index], self.alone), weighted=False)
                    hits = rates.hits(decided).astype(int)
                    return all(
                        min(sizes[d, a, r], sizes[d, b, r]) > 0
                        and exact.p_value(
                            hits[d, a, r], sizes[d, a, r], hits[d, b, r], sizes[d, b, r], self.level
                        )
                        <= (1 - confidence) / 2
                        for d, a, b, r in pairs
                    )

                return set(itertools.takewhile(passes, order))

            passed = survivors(range(len(line))[::-1], 1) & survivors(range(len(line)), -1)
            kept = {index: self._kept(line[index]) for index in sorted(passed)}
            if kept and max(kept.values()) >= LEAST_GAIN:
                return Correction(
                    line[max(kept, key=kept.__getitem__)].tolist(), self.level, self.rule.threshold
                )
        raise NotShown(self._rows_needed(deviations, len(testing) / len(self.people.y)))

    def _pricing(self, rows: np.ndarray, groups_known: bool) -> Pricing:
        """Each row counts in every cell, by a blend of its own cell and the scorer's guess, which is steadier."""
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

    def _rows_needed(self, deviations: float, test_share: float) -> int | None:
        """The least, in steps of a half, at which the correction that the line aims at would be useful."""
        pricing = self._pricing(np.arange(len(self.people.y)), groups_known=True)
        of_group = pricing.rates.totals / np.maximum(pricing.people.totals.sum(2, keepdims=True), 1e-12)
        counts = self.people.counts.sum(2)
        for rows in max(counts[counts > 0].min(), 100) * 1.5 ** np.arange(1, 14):
            sizes = rows * max(test_share, 0.01) * of_group
            prices = self._aimed(pricing, sizes, deviations + 2 * ROOM)
            shortfall, _ = _shortfall_penalty(pricing.rates, sizes, self.level, deviations + ROOM, 1)(
                pricing.soft_rates(prices)
            )
            if (
                not shortfall
                and self._kept(prices) >= 2 * LEAST_GAIN
                or (rows > 1e4 and self._kept(prices) >= LEAST_GAIN)
            ):
                return int(round(rows, 1 - int(math.log10(rows))))
        return None


def _parted(people: People) -> tuple[np.ndarray, np.ndarray]:
    """The rows that fit, and those that test.

    The tests need independent draws of equal weight. So a unit gives one row, by the weights of its rows, and is
    kept with a chance in proportion to its whole weight.
    """
    rng, rows = np.random.default_rng(0), len(people.y)
    units = np.arange(rows) if people.unit is None else np.unique(people.unit, return_inverse=True)[1]
    by_luck = np.argsort(rng.exponential(size=rows) / people.weight)
    chosen = by_luck[np.unique(units[by_luck], return_index=True)[1]]
    totals = np.bincount(units, people.weight)
    is_tested = rng.permutation(len(totals)) >= FITTING_SHARE * len(totals)
    is_tested &= rng.random(len(totals)) * totals.max() < totals
    return np.flatnonzero(~is_tested[units]), rng.permutation(chosen[is_tested])[:MOST_TEST_ROWS]


def _shortfall_penalty(
    rates: Rates, sizes: np.ndarray | float, level: float, deviations: float, stiffness: float
) -> Penalty:
    """By how much each pair's log ratio, less so many standard errors at these sizes, falls under the level."""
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
    """The change of prices that lifts the rates which lag without a correction, and how much each is lifted."""
    rates, logs = pricing.rates, np.log(pricing.soft_rates())
    typical = (logs * rates.filled).sum(1, keepdims=True) / rates.filled.sum(1, keepdims=True).clip(1)
    rising = (typical - logs + 1e-9 * np.arange(logs.shape[1])[:, None]) * rates.filled  # no two may tie
    rising -= rates.filled * rising.sum(1, keepdims=True) / rates.filled.sum(1, keepdims=True).clip(1)
    pulls = rates.backward(rising / pricing.soft_rates(middle)).sum(0)  # group × label × decision
    direction = pulls[:, : middle.shape[1] // len(pulls)].reshape(middle.shape[1], -1).T
    direction = direction - direction.mean(0)
    return direction / max(np.abs(direction).max(), 1e-300), rising
