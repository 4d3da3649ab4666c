"""Fitting a correction to one new domain, with a guarantee.

Some of the rows put corrections in an order. The others test them in that order, exactly, until one fails.
The first correction that misses the level then passes with no more than the test's own risk, and none after
it is reached otherwise.

With two groups and one rate, few rows can order a line of corrections, but cannot say where parity lies on
it. So the line is tested from each end, for the group that leads there, with half the risk. A correction must
survive both.
"""

import dataclasses
import functools
import math
import statistics
from collections.abc import Sequence

import numpy as np

from domainbed_fair.correction import exact
from domainbed_fair.correction.candidates import Candidates
from domainbed_fair.correction.chances import Chances
from domainbed_fair.correction.forecasting import USUAL_SPREAD
from domainbed_fair.correction.frontier import Correction, Frontier
from domainbed_fair.correction.notions import PARITY, People, Rates, rate_masks
from domainbed_fair.correction.usefulness import Usefulness
from domainbed_fair.decisions import Rule
from domainbed_fair.lib.job_args import CONFIDENCE

LINE_SHARE, LADDER_SHARE = 0.15, 0.4  # of the rows, that choose the corrections; a quota needs the larger
MOST_TEST_ROWS = 100_000
ROOM = 0.55  # standard errors that the corrections aim beyond their test
LEAST_GAIN = 0.25  # of the scorer's expected accuracy over a blind guess's
AIMS = 6  # from the level up to parity, where nothing can be guaranteed
TRIES = 3  # that must all succeed, for an estimate of the rows needed
MOST_ROWS_TRIED = 60_000
SPARE_ROWS = 1.5


def adapted(frontier: Frontier, chances: Chances, people: People, rule: Rule, level: float) -> Frontier:
    """For the adaptation task, where there are no labels and a job must end with a model."""
    if frontier.notion != PARITY or not level:
        return frontier
    calibration, rows = Calibration(chances, people, PARITY, rule, level), f"{len(people.y):,} target rows"
    if correction := calibration.guaranteed(CONFIDENCE):
        account = f"Calibrated on {rows}: with {CONFIDENCE:.0%} confidence it holds DP {level:g} there."
    else:
        correction = calibration.unguaranteed()
        account = f"Fitted to {rows}, which do not show that it holds DP {level:g}."
    return Frontier(PARITY, [correction], calibration=account)


@dataclasses.dataclass
class Calibration:
    """Parity reads no label."""

    chances: Chances
    people: People
    notion: str
    rule: Rule
    level: float

    def guaranteed(self, confidence: float) -> Correction | None:
        """The most accurate correction that is shown to hold the level, if a useful one is."""
        people, (among, _) = self.people, rate_masks(self.notion, self.people.classes)
        has_line = len(among) == 1 and np.count_nonzero(people.counts.sum(2)) == 2
        risk = (1 - confidence) / 2 if has_line else 1 - confidence
        deviations = statistics.NormalDist().inv_cdf(1 - risk) + ROOM
        fitting, testing = _parted(people, LINE_SHARE if has_line and not self.rule.top else LADDER_SHARE)
        if any(len(np.unique(people.domain[rows])) < people.shape[0] for rows in (fitting, testing)):
            return None
        candidates = Candidates(self.chances[fitting], people[fitting], self.notion, self.rule)
        sizes, present = people.counts @ among.T * len(testing) / len(people.y), people.counts.sum(2) > 0
        pairs = present[:, :, None, None] & present[:, None, :, None]
        passed: Sequence[np.ndarray]
        if has_line:
            line, rising = candidates.line(self.level, sizes, deviations)
            leading = rising[:, :, None] - rising[:, None]
            from_high = self._passing(list(line[::-1]), pairs & (leading > 0), testing, risk)
            passed = list(
                line[len(line) - from_high : self._passing(list(line), pairs & (leading < 0), testing, risk)]
            )
        else:
            # The fitting rows' error adds to that of the test.
            ladder = candidates.ladder(self.level, sizes * LADDER_SHARE, deviations)
            pairs = (pairs & ~np.eye(people.groups, dtype=bool)[..., None]).repeat(len(among), 3)
            passed = ladder[: self._passing(ladder, pairs, testing, risk)]
        best = max(passed, key=self._usefulness.kept, default=None)
        if best is None or self._usefulness.kept(best) < LEAST_GAIN:
            return None
        return Correction(best.tolist(), self.level, self.rule.threshold)

    def unguaranteed(self) -> Correction:
        """The correction that meets the level on these rows, or comes as near as a useful one can."""
        candidates = Candidates(self.chances, self.people, self.notion, self.rule)
        # Smoothed rates meet an aim, and flatter a group with few positives. So higher aims are tried too.
        tried = [self._useful(candidates, aim) for aim in np.linspace(self.level, 1, AIMS)]
        best = max(tried, key=lambda prices: min(self._ratio(prices), self.level))
        return Correction(best.tolist(), 0.0, self.rule.threshold)

    def guessed(self, current: Correction) -> Correction:
        """With the groups only guessed, it aims higher, and never takes a correction that looks less fair."""
        candidates = Candidates(self.chances, self.people, self.notion, self.rule, groups_known=False)
        aimed = self._useful(candidates, min(self.level * math.exp(USUAL_SPREAD), (1 + self.level) / 2))
        prices = max(candidates.at_quota(np.array(current.prices)), aimed, key=candidates.margin)
        return Correction(prices.tolist(), 0.0, self.rule.threshold)

    def rows_needed(self, confidence: float) -> int | None:
        """In each group, by trying it on ever larger resamples. None if no number within reason would do."""
        rng, people = np.random.default_rng(0), self.people
        members = [np.flatnonzero(people.z == group) for group in np.unique(people.z)]
        # A resample's rows count as independent, so a unit's several rows must be allowed for.
        rows_a_unit = 1 if people.unit is None else len(people.y) / len(np.unique(people.unit))
        independent = dataclasses.replace(people, unit=None)

        def succeeds(size: int) -> bool:
            rows = np.concatenate([rng.choice(own, size) for own in members])
            resampled = dataclasses.replace(self, chances=self.chances[rows], people=independent[rows])
            return resampled.guaranteed(confidence) is not None

        size = max(int(min(map(len, members)) / rows_a_unit), 200)
        while size * len(members) <= MOST_ROWS_TRIED:
            if all(succeeds(size) for _ in range(TRIES)):
                return int(float(f"{size * rows_a_unit * SPARE_ROWS:.2g}"))
            size *= 2
        return None

    def _useful(self, candidates: Candidates, level: float) -> np.ndarray:
        prices = candidates.aimed(level)
        weaker = (candidates.at_quota(share * prices) for share in np.linspace(1, 0, 101))
        return next((each for each in weaker if self._usefulness.kept(each) >= LEAST_GAIN), 0 * prices)

    def _ratio(self, prices: np.ndarray) -> float:
        """The worst pair's, as counted on these rows."""
        rates = Rates(self.notion, self.people)
        decided = self.people.decided(self.chances.decisions(prices, Rule(self.rule.threshold)))
        values = np.ma.array(rates.hits(decided) / rates.totals, mask=~rates.filled)
        return float((values.min(1) / values.max(1)).filled(1).min())

    def _passing(
        self, corrections: Sequence[np.ndarray], pairs: np.ndarray, rows: np.ndarray, risk: float
    ) -> int:
        """How many in a row pass, for every pair that is marked by domain × group × other group × rate."""
        chances, people = self.chances[rows], dataclasses.replace(self.people, unit=None)[rows]
        rates = Rates(self.notion, people)
        sizes = (people.counts @ rates.among.T).astype(int)
        for count, prices in enumerate(corrections):
            decided = people.decided(chances.decisions(prices, Rule(self.rule.threshold)), weighted=False)
            hits = rates.hits(decided).astype(int)
            for domain, group, other, rate in np.argwhere(pairs):
                own, others = (domain, group, rate), (domain, other, rate)
                if exact.p_value(hits[own], sizes[own], hits[others], sizes[others], self.level) > risk:
                    return count
        return len(corrections)

    @functools.cached_property
    def _usefulness(self) -> Usefulness:
        return Usefulness(self.chances, self.people, self.rule)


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
