"""What a scorer says of rows, and how prices turn that into corrected scores.

Each fairness constraint is linear in the decisions. So the most accurate rule that meets it adds, to each
class's probability, a price for each cell that the row may belong to (Menon and Williamson, 2018). A cell is
a group or, for the notions about errors, a group and a label.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from domainbed_fair.decisions import Rule

# A score is p + LOG_SHARE × log p, so that rows stay apart where their probabilities round to 0 or 1.
LOG_SHARE = 0.02
NEWTON_STEPS = 8
FAMILIAR = 50.0  # the logit of a style that the sources are sure to have


@dataclass
class Chances:
    """Rows lie along the last axis, where NumPy is fastest."""

    log_classes: np.ndarray  # classes × rows: log P(y | x)
    cells: np.ndarray  # cells × rows: P(cell | x)

    @classmethod
    def of(cls, outputs: np.ndarray, classes: int, groups: int, unfamiliar_share: float = 1.0) -> Chances:
        """From a scorer's outputs. A row in a style that the sources lack pays that share of a price."""
        log_classes = _log_softmax(outputs[:, :classes].T)
        by_label = outputs[:, classes:-1].reshape(len(outputs), -1, groups)
        cells = np.exp(_log_softmax(by_label.T))  # groups × labels × rows
        if cells.shape[1] > 1:
            cells *= np.exp(log_classes)
        unfamiliar = (1 - np.tanh(outputs[:, -1] / 2)) / 2
        cells *= 1 - (1 - unfamiliar_share) * unfamiliar
        return cls(log_classes, cells.reshape(-1, len(outputs)))

    def __getitem__(self, rows: np.ndarray) -> Chances:
        return Chances(self.log_classes[:, rows], self.cells[:, rows])

    @cached_property
    def scores(self) -> np.ndarray:
        return score_of(self.log_classes)

    def corrected_scores(self, prices: np.ndarray) -> np.ndarray:
        """For prices of classes × cells. A row's result does not depend on the rows beside it."""
        return self.scores + np.einsum("kc,cn->kn", prices, self.cells)

    def decisions(
        self,
        prices: np.ndarray,
        rule: Rule,
        weights: np.ndarray | None = None,
        sizes: np.ndarray | None = None,
    ) -> np.ndarray:
        # The likeliest class is the same before and after scores are turned back into probabilities.
        scores = self.corrected_scores(prices).T if rule == Rule() else self.probabilities(prices)
        return rule.decide(scores, weights, sizes)

    def probabilities(self, prices: np.ndarray) -> np.ndarray:
        return np.exp(self.logits(prices))

    def logits(self, prices: np.ndarray) -> np.ndarray:
        """Rows × classes. With no prices they are the scorer's own."""
        scores = self.corrected_scores(prices)
        logs = np.log(np.maximum(scores, LOG_SHARE))
        for _ in range(NEWTON_STEPS):
            logs -= (score_of(logs) - scores) / (np.exp(logs) + LOG_SHARE)
        return _log_softmax(logs).T


def score_of(log_probabilities: np.ndarray) -> np.ndarray:
    return np.exp(log_probabilities) + LOG_SHARE * log_probabilities


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = np.array(logits, float, order="C")
    shifted -= shifted.max(0)
    return shifted - np.log(np.exp(shifted).sum(0))
