"""From scores to decisions: the likeliest class, a threshold, or a quota of the highest scores."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from domainbed_fair.lib.errors import UserError
from domainbed_fair.lib.job_args import check_shares


@dataclass(frozen=True)
class Rule:
    """With neither field it takes the likeliest class. Both read the probability of the second of two."""

    threshold: float | None = None  # a score that reaches it is positive
    top: float | None = None  # the share of each set of rows that is positive

    @classmethod
    def of(cls, args: Mapping[str, Any]) -> Self:
        return cls(args.get("threshold"), args.get("top"))

    @classmethod
    def checked(cls, threshold: float | None, top: float | None, classes: int) -> Self:
        check_shares(threshold=threshold, top=top)
        if threshold and top:
            raise UserError("--threshold and --top are two decision rules; give one")
        if classes != 2 and (threshold or top):
            raise UserError(
                f"--threshold and --top need two classes, and there are {classes}; leave them out"
            )
        return cls(threshold, top)

    def __str__(self) -> str:
        if self.top:
            return f"positive for the top {100 * self.top:g}% of scores in each domain"
        return (
            f"positive from a probability of {self.threshold:g}" if self.threshold else "the likeliest class"
        )

    def stakes(self, classes: int) -> np.ndarray:
        """What a right answer is worth, by label. A threshold is the best rule for exactly these stakes."""
        return np.array([self.threshold, 1 - self.threshold]) if self.threshold else np.ones(classes)

    def blind_guess(self, labels: np.ndarray) -> np.ndarray:
        """How often each class is given by the best rule that reads no input, for these totals by label."""
        if self.top:
            return np.array([1 - self.top, self.top])
        return np.eye(len(labels))[(self.stakes(len(labels)) * labels).argmax()]

    def gains(self, guess: np.ndarray) -> np.ndarray:
        """By label × decision: what a row wins or loses against that blind guess."""
        return self.stakes(len(guess))[:, None] * (np.eye(len(guess)) - guess[:, None])

    def decide(
        self, probabilities: np.ndarray, weights: np.ndarray | None = None, sizes: np.ndarray | None = None
    ) -> np.ndarray:
        """Each row's class. Sets of rows lie end to end, with these `sizes`, and each has its own quota."""
        scores = probabilities[:, 1]
        if self.threshold is not None:
            return (scores >= self.threshold).astype(np.intp)
        if self.top is None:
            is_binary = probabilities.shape[1] == 2  # which is far faster than `argmax`
            return (scores > probabilities[:, 0]).astype(np.intp) if is_binary else probabilities.argmax(1)
        weights = np.ones(len(scores)) if weights is None else weights
        chosen = np.zeros(len(scores), np.intp)
        for start, end in itertools.pairwise([0, len(scores)] if sizes is None else [0, *sizes.cumsum()]):
            chosen[start + _highest(scores[start:end], weights[start:end], self.top)] = 1
        return chosen


def threshold_for(share: float, scores: np.ndarray, weights: np.ndarray | None = None) -> float:
    """The threshold that comes nearest to the share. It lies between two scores, so it is no row's own."""
    levels, level_of_row = np.unique(-scores, return_inverse=True)
    taken = _places(np.bincount(level_of_row, weights), share) if len(levels) > 1 else 0
    edges = np.r_[1.0, -levels, 0.0]
    return float(edges[taken] + edges[taken + 1]) / 2


def _highest(scores: np.ndarray, weights: np.ndarray, share: float) -> np.ndarray:
    """The positions of the rows that fill the quota.

    Scores that are all alike choose nobody: a lottery among everyone would look like a fair model.
    """
    if not len(scores) or scores.min() == scores.max():
        return np.zeros(0, np.intp)
    order = (-scores).argsort()
    last = scores[order[min(_places(weights[order], share), len(order) - 1)]]
    # Files are often sorted by label or by group, so a fixed lottery orders the rows that tie at the edge.
    tied = np.flatnonzero(scores == last)
    if len(tied) > 1:
        order[scores[order] == last] = np.random.default_rng(0).permutation(tied)
    return order[: _places(weights[order], share)]


def _places(weights: np.ndarray, share: float) -> int:
    """How many of the first come nearest to the share of all the weight."""
    running = weights.cumsum()
    return int(np.count_nonzero(running - weights / 2 < share * running[-1]))
