"""How much of a scorer's worth a correction keeps. Saying yes, or no, to everyone keeps nothing."""

import numpy as np

from domainbed_fair.correction.chances import Chances
from domainbed_fair.correction.notions import People
from domainbed_fair.decisions import Rule


class Usefulness:
    """By the scorer's own probabilities: they need no labels, and are steady where its gain is small."""

    def __init__(self, chances: Chances, people: People, rule: Rule) -> None:
        self.chances, self.people, self.rule = chances, people, rule
        stakes = Rule(top=rule.top) if rule.top else rule  # a quota's threshold is not one of stakes
        expected = np.exp(chances.log_classes) * people.weight / people.totals.sum((1, 2))[people.domain]
        self.gains = stakes.gains(stakes.blind_guess(expected.sum(1))).T @ expected  # decision × row
        self.plain_gain = self._gain(np.zeros((people.classes, len(chances.cells))))

    def kept(self, prices: np.ndarray) -> float:
        """The share of the gain over a blind guess that is left."""
        gain = self._gain(prices)
        return gain / self.plain_gain if self.plain_gain > 0 else float(gain >= self.plain_gain)

    def _gain(self, prices: np.ndarray) -> float:
        decisions = self.chances.decisions(
            prices, self.rule, self.people.weight, self.people.counts.sum((1, 2))
        )
        return float(np.take_along_axis(self.gains, decisions[None], 0).sum())
