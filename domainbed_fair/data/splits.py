"""Which rows train, validate and test. The answer depends on the trial seed alone."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from domainbed_fair.data.samples import Samples
from domainbed_fair.lib.errors import UserError
from domainbed_fair.lib.job_args import JobArgs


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


def check_splits(samples: Samples, args: JobArgs, test_envs: Sequence[int]) -> None:
    """Raise what a job that holds these domains out would raise about its rows."""
    for env in np.flatnonzero(np.bincount(samples.domain) < 1000):  # only a small domain can fail to split
        split_environment(samples, int(env), 0, args.holdout_fraction, args.uda_holdout_fraction or 0)


def trained_sources(cell_counts: np.ndarray, test_envs: Sequence[int]) -> list[int]:
    """The domains that a job trains on."""
    return [env for env in range(len(cell_counts)) if env not in test_envs]


def source_counts(cell_counts: np.ndarray, test_envs: Sequence[int]) -> np.ndarray:
    """Rows by source × class × group, for the sources and groups that an algorithm gets to see."""
    return cell_counts[trained_sources(cell_counts, test_envs)]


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
