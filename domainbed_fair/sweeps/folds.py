"""Which domains a sweep's jobs hold out. It depends on their number and order, and on no row."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from domainbed_fair.data.samples import environment_index
from domainbed_fair.lib.errors import UserError
from domainbed_fair.lib.job_args import FEW_DOMAINS, JobArgs, SweepShape

DEFAULT_FOLDS = 5

Fold = tuple[int, ...]


@dataclass(frozen=True)
class Layout:
    """One held-out domain is a fold of one."""

    tested: list[Fold]
    untested: list[Fold]  # the domains that --test_envs leaves out; they still validate, in pairs
    has_pairs: bool

    @property
    def folds(self) -> int | None:
        """None if domains are held out one at a time, so that those jobs are the same with any flags."""
        return len(self.tested) if len(self.tested[0]) > 1 else None

    @property
    def pair_count(self) -> int:
        tested = len(self.tested)
        return tested * (tested - 1) // 2 + tested * len(self.untested) if self.has_pairs else 0

    def pairs(self) -> Iterator[Fold]:
        """For leave-one-out selection: each tested fold, together with each other fold."""
        if self.has_pairs:
            among_tested = itertools.combinations(self.tested, 2)
            for first, second in itertools.chain(among_tested, itertools.product(self.tested, self.untested)):
                yield tuple(sorted(first + second))


def layout_of(domains: tuple[str, ...], args: JobArgs, shape: SweepShape) -> Layout:
    named = {environment_index(env, domains) for env in shape.test_envs}
    if sources := {environment_index(env, domains) for env in shape.source_envs}:
        if named or args.forward or args.folds is not None:
            raise UserError(
                "--source_envs holds out all other domains; drop --test_envs, --folds and --forward"
            )
        if len(sources) == len(domains):
            raise UserError("--source_envs names every domain, and leaves none to test on")
        return Layout([tuple(env for env in range(len(domains)) if env not in sources)], [], has_pairs=False)
    if args.forward:
        if args.folds is not None:
            raise UserError("--folds would train on later domains, which --forward forbids; give only one")
        return Layout([(env,) for env in sorted(named) or range(1, len(domains))], [], has_pairs=False)

    targets = sorted(named or range(len(domains)))
    others = sorted(set(range(len(domains))).difference(targets))
    one_at_a_time = args.folds == len(domains) or (args.folds is None and len(domains) <= FEW_DOMAINS)
    if one_at_a_time:
        folds = len(targets)
    elif args.folds is None:
        folds = len(targets) if named else DEFAULT_FOLDS
    else:
        folds = _checked(args.folds, len(targets), "--test_envs names" if named else "the data has")
    tested = _dealt(targets, folds)
    untested = _dealt(others, len(others) if one_at_a_time else min(len(others), DEFAULT_FOLDS))
    pair_leaves_a_source = len(tested) + len(untested) > 2
    return Layout(tested, untested, has_pairs=pair_leaves_a_source and not shape.single_test_envs)


def _dealt(envs: Sequence[int], folds: int) -> list[Fold]:
    """In turn, as cards are, so that neighbours in the order are in different folds."""
    return [tuple(envs[start::folds]) for start in range(folds)]


def _checked(folds: int, domains: int, origin: str) -> int:
    if not isinstance(folds, int) or folds < 2:
        raise UserError(f"--folds must be a whole number of at least 2, not {folds!r}")
    if folds > domains:
        remedy = f"give at most {domains}" if domains > 1 else "leave it out"
        raise UserError(f"--folds {folds} is more folds than domains: {origin} {domains}; {remedy}")
    return folds
