"""Which rows train, validate and test. The answer depends on the trial seed alone."""

from dataclasses import dataclass

import numpy as np

from domainbed_fair.data.samples import Samples
from domainbed_fair.lib.errors import UserError
from domainbed_fair.lib.job_args import LEAST_ROWS, JobArgs, source_envs

LEAST_SOURCE_ROWS = 5 * LEAST_ROWS  # the usual validation split of a smaller domain cannot be measured
LEAST_SOURCE_SHARE = 0.1  # of the sources' mean size; a source must fall under both to be left out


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


def check_splits(samples: Samples, args: JobArgs) -> None:
    """Raise what a job with these arguments would raise about its rows."""
    for env in np.flatnonzero(np.bincount(samples.domain) < 1000):  # only a small domain can fail to split
        split_environment(samples, int(env), 0, args.holdout_fraction, args.uda_holdout_fraction or 0)
    sources = trained_sources(samples.cell_counts(), args)
    samples.settled(np.flatnonzero(np.isin(samples.domain, sources)))


def trained_sources(cell_counts: np.ndarray, args: JobArgs) -> list[int]:
    """The domains that a job trains on.

    A batch has as many rows from each, so a tiny source among large ones would be learned by heart.
    """
    sizes = {env: cell_counts[env].sum() for env in source_envs(vars(args), len(cell_counts))}
    least = min(LEAST_SOURCE_ROWS, LEAST_SOURCE_SHARE * sum(sizes.values()) / len(sizes))
    return [env for env, size in sizes.items() if size >= least]


def trained_groups(sizes: np.ndarray) -> np.ndarray:
    """The number by which an algorithm knows each group, from the groups' rows in its sources.

    Groups too small to measure would set the fairness penalties. They count as one, which comes last; if even
    that is too small, they get -1 and their rows are not trained on.
    """
    large = sizes >= LEAST_ROWS
    if large.sum() < 2:
        large = sizes > 0
    small = ~large & (sizes > 0)
    numbers = np.where(large, large.cumsum() - 1, -1)
    if sizes[small].sum() >= LEAST_ROWS:
        numbers[small] = large.sum()
    return numbers


def source_counts(cell_counts: np.ndarray, args: JobArgs) -> np.ndarray:
    """Rows by source × class × group, for the sources and groups that an algorithm gets to see."""
    counts = cell_counts[trained_sources(cell_counts, args)]
    return regrouped(counts, trained_groups(counts.sum((0, 1))))


def regrouped(cell_counts: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """With the last axis counting the groups by these numbers. Algorithms expect two at least."""
    return cell_counts @ (numbers[:, None] == np.arange(max(numbers.max() + 1, 2)))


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
