"""Which rows train, validate and test. The answer depends on the trial seed alone."""

from dataclasses import dataclass

import numpy as np

from domainbed_fair.data.samples import Samples
from domainbed_fair.lib.errors import UserError


@dataclass(frozen=True)
class Split:
    """One environment's row numbers, each part in random order."""

    inside: np.ndarray  # `in`: trains in a source, tests in a target
    outside: np.ndarray  # `out`: validates in a source, serves the oracle in a target
    unlabeled: np.ndarray  # taken from a target's `in` for adaptation


def split_environment(
    samples: Samples, env: int, trial_seed: int, holdout_fraction: float, unlabeled_fraction: float = 0.0
) -> Split:
    rng = np.random.RandomState([trial_seed, env])
    rows = rng.permutation(np.flatnonzero(samples.domain == env))
    inside, outside = _stratified(samples, rows, holdout_fraction, rng)
    inside, unlabeled = _stratified(samples, inside, unlabeled_fraction, rng)
    if not len(inside) or not len(outside) or (unlabeled_fraction and not len(unlabeled)):
        raise UserError(f"domain {samples.domains[env]!r} has {len(rows)} rows, too few to split")
    return Split(inside, outside, unlabeled)


def _stratified(
    samples: Samples, rows: np.ndarray, fraction: float, rng: np.random.RandomState
) -> tuple[np.ndarray, np.ndarray]:
    """Take every (1 / fraction)-th row in cell order, so each class and cell gives its share to a row."""
    if not fraction:
        return rows, rows[:0]
    cells = (samples.y[rows] * len(samples.groups) + samples.z[rows]).astype(np.int16)
    steps = np.floor(np.arange(len(rows) + 1) * fraction + rng.random())
    taken = np.zeros(len(rows), bool)
    taken[np.argsort(cells, kind="stable")] = np.diff(steps) > 0
    return rows[~taken], rows[taken]
