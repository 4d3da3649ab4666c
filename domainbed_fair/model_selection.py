"""Which (hyperparameter draw, checkpoint) stands for an algorithm on a held-out domain, in one trial.

A rule says which rows validate, and a criterion says what is best on them. Only the oracle rule reads a
held-out domain, so the other rules choose once for all the domains of a fold.
"""

import collections
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from domainbed_fair.lib.errors import UserError, unknown
from domainbed_fair.lib.job_args import LEAST_ROWS
from domainbed_fair.metrics import FAIRNESS_METRICS, METRICS, from_counts, mean_where_defined
from domainbed_fair.records.runs import IN, METRIC_INDEX, OUT, Run, least_in_cell, measured

RULES = {
    "training_domain": "training-domain validation",
    "leave_one_out": "leave-one-domain-out validation",
    "oracle": "the oracle (validation rows of the test domain; not a fair comparison)",
}
GAIN_KEPT = 0.75  # of the best candidate's accuracy over a blind guess's
CLEARLY = 2  # standard errors
ROUNDING = 1e-12


@dataclass(frozen=True)
class Criterion:
    """Under "fair" each algorithm is selected by the metric that it declares, or all by `fairness_metric`."""

    name: str = "fair"
    fairness_metric: str | None = None

    def __post_init__(self) -> None:
        if self.name not in ("fair", "acc"):
            raise unknown("criterion", self.name, ["fair", "acc"])
        if self.fairness_metric not in (None, *FAIRNESS_METRICS):
            raise unknown("fairness metric", str(self.fairness_metric), FAIRNESS_METRICS)
        if self.fairness_metric and self.name == "acc":
            raise UserError(
                "--fairness_metric has no effect under --criterion acc; use --metrics to show one"
            )

    def metric_for(self, run: Run) -> str | None:
        return self.fairness_metric or run.header.get("fairness") if self.name == "fair" else None


@dataclass(frozen=True)
class Selected:
    run: Run
    checkpoint: int
    env: int
    validation: np.ndarray  # each metric's mean over the validation domains where it is defined
    constant: bool  # it predicts one class for all validation rows
    by_balanced_accuracy: bool  # no candidate was clearly better than a blind guess
    unmeasured: bool  # its fairness metric is undefined on the validation rows
    pooled: bool  # no validation domain could measure its metric alone, so their rows were pooled
    draws: int  # how many it was chosen from

    @property
    def step(self) -> int:
        return self.run.series["step"][self.checkpoint]

    @property
    def test_counts(self) -> np.ndarray | None:
        return None if self.run.counts is None else self.run.counts[self.checkpoint, self.env, IN]

    @property
    def test_totals(self) -> np.ndarray | None:
        return None if self.run.totals is None else self.run.totals[self.checkpoint, self.env, IN]

    @property
    def test_sizes(self) -> np.ndarray | None:
        """Each group's effective sample size."""
        return None if self.run.effective is None else self.run.effective[self.checkpoint, self.env, IN]

    def splits(self, metric: str) -> list[tuple[int, int]]:
        """The test rows or, for `source_acc` and the like, the sources' validation rows."""
        if source_metric(metric):
            return [(env, OUT) for env in self.run.sources]
        return [(self.env, IN)]

    def value(self, metric: str) -> float:
        if name := source_metric(metric):
            values = self.run.metric(name)[self.checkpoint]
            return float(mean_where_defined(np.array([values[split] for split in self.splits(metric)])))
        return float(self.run.metric(metric)[self.checkpoint, self.env, IN])


def source_metric(name: str) -> str | None:
    """`acc` for `source_acc`, and None for a metric of the test rows."""
    plain = name.removeprefix("source_")
    return plain if plain != name and plain in METRICS else None


class _Splits(NamedTuple):
    run: Run
    envs: list[int]
    part: int  # IN or OUT


_Draws = list[tuple[Run, list[_Splits]]]  # each draw's job, and the splits that judge it


class _Candidates:
    """A table with one row for each (draw, checkpoint). Every array is one of its columns."""

    def __init__(self, draws: _Draws, last_only: bool = False) -> None:
        self.run, self.draws = draws[0][0], len(draws)
        self.places: list[tuple[Run, int]] = []
        spans = []
        for run, splits in draws:
            end = min(len(run.values), *(len(split.run.values) for split in splits))
            spans.append(slice(end - 1 if last_only else 0, end))
            self.places += [(run, checkpoint) for checkpoint in range(spans[-1].start, end)]

        def gathered(name: str) -> np.ndarray:
            """An array of the runs, by candidate × validation split × …"""
            return np.concatenate(
                [
                    np.hstack([getattr(run, name)[span, envs, part] for run, envs, part in splits])
                    for span, (_, splits) in zip(spans, draws, strict=True)
                ]
            )

        # Scores are averaged over domains. Pooling their rows would let opposite gaps cancel.
        self.scores = mean_where_defined(gathered("values"), 1)
        self.constant = self.untrained = np.zeros(len(self.places), bool)
        self.blind = self.margin = self.chance = 0.0  # a blind guess's accuracy, and how far it may be out
        self.pooled: list[str] = []  # metrics
        self.has_counts = self.run.counts is not None
        self.accuracy = np.nan_to_num(self.column("acc"), nan=-1)
        if self.has_counts:
            counts, totals, sizes = gathered("counts"), gathered("totals"), gathered("effective")[0].sum(1)
            large = counts[0].sum((1, 2, 3)) >= LEAST_ROWS
            if np.isnan(self.scores).all(0).any():
                _, once = np.unique(np.hstack([split.envs for split in draws[0][1]]), return_index=True)
                self._pool_what_no_split_measures(counts[0], counts[:, once].sum(1), totals[:, once].sum(1))
                if not large.any():
                    totals, sizes = totals[:, once].sum(1, keepdims=True), sizes[once].sum(keepdims=True)
                    large = np.array([True])
            self._compare_with_blind_guess(totals[:, large].sum(2), sizes[large])

    def _pool_what_no_split_measures(
        self, example: np.ndarray, counts: np.ndarray, totals: np.ndarray
    ) -> None:
        # A model that never errs is undefined only for want of rows.
        possible = measured(example.sum(-1, keepdims=True) * np.eye(example.shape[-1]), self.run.header)
        for name, values in from_counts(counts, LEAST_ROWS, least_in_cell(self.run.header), totals).items():
            if np.isnan(possible[name]).all() and np.isnan(self.column(name)).all():
                self.scores[:, METRIC_INDEX[name]] = values
                self.pooled.append(name)

    def _compare_with_blind_guess(self, totals: np.ndarray, sizes: np.ndarray) -> None:
        """For totals by candidate × split × label × prediction, and each split's effective size."""
        staked = totals * self.run.rule.stakes(totals.shape[-1])[:, None]
        labels = staked[0].sum(2)
        self.accuracy = np.nan_to_num(self.column("acc"), nan=-1)
        if self.run.rule.threshold:
            self.accuracy = (staked.trace(0, 2, 3) / labels.sum(1)).mean(1)
        shares = labels @ blind_guess(self.run) / labels.sum(1)
        self.blind, self.chance = shares.mean(), 1 / labels.shape[1]
        self.margin = CLEARLY * np.sqrt((shares * (1 - shares) / sizes).sum()) / len(labels)
        self.constant = np.count_nonzero(totals.sum((1, 2)), axis=1) < 2
        # Random weights are not constant, so they would stand for a run that collapsed, and look fair.
        steps = np.array([run.series["step"][checkpoint] for run, checkpoint in self.places])
        warming_up = steps <= [run.last_warm_up_step for run, _ in self.places]  # is not yet the method
        self.untrained = warming_up | (steps == 0) & ~self.beats_blind_guess

    def column(self, metric: str) -> np.ndarray:
        return self.scores[:, METRIC_INDEX[metric]]

    @property
    def beats_blind_guess(self) -> np.ndarray:
        return self.accuracy - self.blind > self.margin

    @property
    def none_beats_blind_guess(self) -> bool:
        return self.has_counts and not self.beats_blind_guess.any()


class _Policy:
    """How the table's best row is found. Under `balanced`, balanced accuracy stands in for accuracy."""

    def __init__(self, table: _Candidates, metric: str | None, balanced: bool) -> None:
        self.table, self.metric = table, metric
        self.accuracy, floor = table.accuracy, table.blind
        if balanced and not np.isnan(table.column("balanced_acc")).any():
            self.accuracy, floor = table.column("balanced_acc"), table.chance
        best = self.accuracy[~(table.constant | table.untrained)].max(initial=-1)
        self.bar = min(floor + GAIN_KEPT * (best - floor), best) - ROUNDING

        self.unmeasured = self.meets_level = np.zeros(len(table.places), bool)
        if metric:
            sign = 1 if METRICS[metric].higher_is_better else -1
            self.fairness = sign * table.column(metric)
            self.unmeasured = np.isnan(self.fairness)
            if metric == table.run.header.get("fairness"):
                levels = [run.header["hparams"].get("fairness_level") for run, _ in table.places]
                useful = self.accuracy - floor > table.margin  # an untrained network meets any level
                self.meets_level = useful & (self.fairness >= sign * np.array(levels, float))

    def best(self, rows: np.ndarray) -> int:
        """Each step narrows the rows, and none leaves them empty."""
        rows = _prefer(rows, ~self.table.untrained)
        rows = _prefer(rows, ~self.table.constant)
        rows = self._most_accurate_that_meet_the_level(rows)
        rows = _prefer(rows, ~self.unmeasured)
        rows = self._fairest_above_the_bar(rows)
        rows = _highest(rows, self.accuracy)
        return int(rows[0])  # the later draw, and then the earlier checkpoint, as in DomainBed

    def _most_accurate_that_meet_the_level(self, rows: np.ndarray) -> np.ndarray:
        meeting = rows[self.meets_level[rows]]
        return _highest(meeting, self.accuracy) if len(meeting) else rows

    def _fairest_above_the_bar(self, rows: np.ndarray) -> np.ndarray:
        above = rows[(self.accuracy[rows] >= self.bar) & ~self.unmeasured[rows]]
        return _highest(above, self.fairness) if self.metric and len(above) else rows


def _prefer(rows: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    kept = rows[wanted[rows]]
    return kept if len(kept) else rows


def _highest(rows: np.ndarray, column: np.ndarray) -> np.ndarray:
    return rows[column[rows] == column[rows].max()]


def select(runs: Sequence[Run], env: int, rule: str, criterion: Criterion) -> Selected | None:
    """The best of one algorithm's runs in one trial, or None if the rule has nothing to go by."""
    return next(ranking(runs, env, rule, criterion), None)


def select_all(runs: Sequence[Run], rule: str, criterion: Criterion) -> dict[int, Selected]:
    """As `select`, for every domain that the rule gives a choice."""
    jobs = _Jobs(runs)
    chosen: dict[int, Selected] = {}
    for fold in jobs.by_fold:
        for envs, table in jobs.tables(fold, rule, fold):
            choice = next(_ranked(table, envs[0], criterion))
            chosen |= {env: replace(choice, env=env) for env in envs}
    return chosen


def ranking(runs: Sequence[Run], env: int, rule: str, criterion: Criterion) -> Iterator[Selected]:
    """Every candidate, the best first."""
    jobs = _Jobs(runs)
    for fold in (fold for fold in jobs.by_fold if env in fold):
        for _, table in jobs.tables(fold, rule, [env]):
            yield from _ranked(table, env, criterion)


def _ranked(table: _Candidates, env: int, criterion: Criterion) -> Iterator[Selected]:
    balanced = criterion.name == "fair" and table.none_beats_blind_guess
    policy = _Policy(table, criterion.metric_for(table.run), balanced)
    rows = np.arange(len(table.places))
    while len(rows):
        row = policy.best(rows)
        yield Selected(
            *table.places[row],
            env,
            validation=table.scores[row],
            constant=bool(table.constant[row]),
            by_balanced_accuracy=balanced,
            unmeasured=bool(policy.unmeasured[row]),
            pooled=(policy.metric or "acc") in table.pooled and not policy.unmeasured[row],
            draws=table.draws,
        )
        rows = rows[rows != row]


def worth_keeping(run: Run) -> list[int]:
    """The steps that training-domain validation could choose, by either criterion, beside any other draws.

    The run tests a domain or a fold, and may be unfinished: a step that is left out never comes back.
    """
    table = _Candidates([(run, [_Splits(run, run.sources, OUT)])])
    rows, metric = np.arange(len(table.places)), Criterion().metric_for(run)
    kept = {_Policy(table, None, balanced=False).best(rows)}
    # Other draws can do two things: beat a blind guess where this one does not, and raise the bar.
    for balanced in {False, table.none_beats_blind_guess}:
        policy = _Policy(table, metric, balanced)
        for bar in [policy.bar, *policy.accuracy[policy.accuracy > policy.bar], np.inf]:
            policy.bar = bar
            kept.add(policy.best(rows))
    return [run.series["step"][row] for row in sorted(kept)]


def source_labels(run: Run) -> np.ndarray:
    """The totals of the sources' validation rows, by label."""
    assert run.totals is not None
    return run.totals[0, run.sources, OUT].sum((0, 1, 3))


def blind_guess(run: Run) -> np.ndarray:
    """How often each class is given by the run's decision rule at its best without a model."""
    return run.rule.blind_guess(source_labels(run))


class _Jobs:
    """One algorithm's jobs in one trial. A domain that is held out alone is a fold of one."""

    def __init__(self, runs: Sequence[Run]) -> None:
        self.by_fold: dict[tuple[int, ...], dict[int, Run]] = collections.defaultdict(dict)  # then by draw
        self.paired: dict[tuple[int, int], list[Run]] = collections.defaultdict(list)  # by draw and domain
        for run in sorted(runs, key=lambda run: (-run.args["hparams_seed"], sorted(run.args["test_envs"]))):
            draw, held_out = run.args["hparams_seed"], run.args["test_envs"]
            if run.tested:
                self.by_fold[tuple(sorted(held_out))][draw] = run
            elif run.args.get("paired") or len(held_out) == 2:
                for env in held_out:
                    self.paired[draw, env].append(run)

    def tables(
        self, fold: tuple[int, ...], rule: str, envs: Sequence[int]
    ) -> Iterator[tuple[Sequence[int], _Candidates]]:
        """The candidates for those of the fold's domains, and which domains each table serves."""
        runs = list(self.by_fold[fold].values())
        if rule == "oracle":
            for env in envs:
                yield [env], _Candidates([(run, [_Splits(run, [env], OUT)]) for run in runs], last_only=True)
        elif draws := [(run, splits) for run in runs if (splits := self._validation(run, fold, rule))]:
            yield envs, _Candidates(draws)

    def _validation(self, run: Run, fold: tuple[int, ...], rule: str) -> list[_Splits]:
        """The splits that judge a run under the rule; none if a job that it needs has not finished."""
        if rule == "training_domain":
            return [_Splits(run, run.sources, OUT)]
        if rule == "all_sources":  # for deployment, where nothing is held out
            folds = [max(self.by_fold)] if run.args.get("forward") else list(self.by_fold)
            return [_Splits(job, job.sources, OUT) for job in self._same_draw(run, folds)]
        if run.args.get("forward"):
            earlier = [other for other in self.by_fold if other < fold]
            return [_Splits(job, job.tested, IN) for job in self._same_draw(run, earlier)]
        splits = [
            _Splits(job, sorted(set(job.args["test_envs"]).difference(fold)), IN)
            for job in self.paired[run.args["hparams_seed"], fold[0]]
            if set(job.args["test_envs"]).issuperset(fold)
        ]
        splits.sort(key=lambda split: split.envs)
        return splits if sorted(env for split in splits for env in split.envs) == run.sources else []

    def _same_draw(self, run: Run, folds: Sequence[tuple[int, ...]]) -> list[Run]:
        """All or none, so that every draw is judged on the same rows."""
        draw = run.args["hparams_seed"]
        jobs = [self.by_fold[fold][draw] for fold in folds if draw in self.by_fold[fold]]
        return jobs if len(jobs) == len(folds) else []
