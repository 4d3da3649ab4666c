"""Which rows train, validate and test. A domain's split depends on its rows and the trial alone."""

from typing import NamedTuple

import numpy as np
import xxhash

from domainbed_fair.data.samples import Samples
from domainbed_fair.lib.errors import UserError
from domainbed_fair.lib.job_args import LEAST_ROWS, JobArgs, source_envs

LEAST_SOURCE_ROWS = 5 * LEAST_ROWS  # the usual validation split of a smaller domain cannot be measured
LEAST_SOURCE_SHARE = 0.1  # of the sources' mean size; a source must fall under both to be left out


class Split(NamedTuple):
    """One environment's row numbers, each part in random order."""

    inside: np.ndarray  # `in`: trains in a source, tests in a target
    outside: np.ndarray  # `out`: validates in a source, serves the oracle in a target
    unlabeled: np.ndarray  # taken from a target's `in` for adaptation


def split_environment(
    samples: Samples, env: int, trial_seed: int, holdout_fraction: float, unlabeled_fraction: float = 0.0
) -> Split:
    rng = np.random.RandomState([trial_seed, env])
    rows = rng.permutation(samples.rows_by_domain[env])
    if samples.unit is not None:
        place = _places(samples.unit[rows], trial_seed)
        outside = place < holdout_fraction
        unlabeled = ~outside & (place < holdout_fraction + unlabeled_fraction * (1 - holdout_fraction))
        return Split(rows[~outside & ~unlabeled], rows[outside], rows[unlabeled])
    inside, outside = _stratified(samples, rows, holdout_fraction, rng)
    inside, unlabeled = _stratified(samples, inside, unlabeled_fraction, rng)
    if not len(inside) or not len(outside) or (unlabeled_fraction and not len(unlabeled)):
        raise UserError(f"domain {samples.domains[env]!r} has {len(rows)} rows, too few to split")
    return Split(inside, outside, unlabeled)


def split_for_job(samples: Samples, args: JobArgs) -> list[Split]:
    """Of every domain. Those that are neither sources nor held out, as later ones, get no rows.

    A unit that a source has is not tested on. Its source rows stay, or the held-out domain would decide
    what is trained on.
    """
    sources, nothing = source_envs(vars(args), len(samples.domains)), np.zeros(0, np.intp)
    splits = [Split(nothing, nothing, nothing)] * len(samples.domains)
    for env in sources:
        splits[env] = split_environment(samples, env, args.trial_seed, args.holdout_fraction)
    is_seen = np.zeros(len(samples.y), bool)
    if samples.unit is not None:
        is_seen = np.isin(samples.unit, samples.unit[np.isin(samples.domain, sources)])
    for env in args.test_envs:
        split = split_environment(
            samples, env, args.trial_seed, args.holdout_fraction, args.uda_holdout_fraction or 0
        )
        splits[env] = Split(*(rows[~is_seen[rows]] for rows in split))
    return splits


def check_splits(samples: Samples, args: JobArgs) -> None:
    """Raise what a job with these arguments would raise about its rows."""
    if args.forward and not samples.in_order:
        raise UserError(
            f"--forward needs the domains in order of time, and names such as {samples.domains[0]!r} do not "
            "plainly give one; list them with --domain_order, the earliest first"
        )
    splits, sources = split_for_job(samples, args), trained_sources(samples.cell_counts(), args)
    if args.test_envs and not any(len(splits[env].inside) for env in args.test_envs):
        raise UserError(
            f"every unit of {samples.domains[args.test_envs[0]]!r} is in a source too, so no row is left to "
            "test on; leave out --unit to test on people whom the model has seen"
        )
    samples.settled(np.concatenate([splits[env].inside for env in sources]), args.test_envs)


def trained_sources(cell_counts: np.ndarray, args: JobArgs) -> list[int]:
    """The domains that a job trains on.

    A batch has as many rows from each, so a tiny source among large ones would be learned by heart.
    """
    sources = np.array(source_envs(vars(args), len(cell_counts)))
    if not len(sources):
        raise UserError("no domain is left to train on; under --forward, the first cannot be tested")
    sizes = cell_counts.sum((1, 2))[sources]
    return sources[sizes >= min(LEAST_SOURCE_ROWS, LEAST_SOURCE_SHARE * sizes.mean())].tolist()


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


def _places(units: np.ndarray, trial_seed: int) -> np.ndarray:
    """From 0 to 1, by the unit and the trial alone. So a unit lies on the same side in every domain."""
    distinct, of_row = np.unique(units, return_inverse=True)
    hashes = (xxhash.xxh3_64_intdigest(b"%d" % unit, trial_seed) for unit in distinct.tolist())
    return np.fromiter(hashes, np.uint64, len(distinct))[of_row] / 2.0**64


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
