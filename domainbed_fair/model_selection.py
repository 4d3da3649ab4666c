"""Which (hyperparameter draw, checkpoint) stands for an algorithm on a held-out domain, in one trial.

A rule says which rows validate, and a criterion says what is best on them. Only the oracle rule reads the
held-out domain.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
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
GAIN_KEPT = 0.75  # of the best candidate's accuracy over the majority predictor's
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
    by_balanced_accuracy: bool  # no candidate was clearly better than the majority predictor
    unmeasured: bool  # its fairness metric is undefined on the validation rows
    pooled: bool  # no validation domain could measure its metric alone, so their rows were pooled
    draws: int  # how many it was chosen from

    @property
    def step(self) -> int:
        return self.run.series["step"][self.checkpoint]

    @property
    def test_counts(self) -> np.ndarray | None:
        return None if self.run.counts is None else self.run.counts[self.checkpoint, self.env, IN]

    def splits(self, metric: str) -> list[tuple[int, int]]:
        """The test rows or, for `source_acc` and the like, the sources' validation rows."""
        if source_metric(metric):
            return [(env, OUT) for env in range(len(self.run.environments)) if env != self.env]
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


class _Split(NamedTuple):
    run: Run
    env: int
    part: int  # IN or OUT


class _Candidates:
    """A table with one row for each (draw, checkpoint). Every array is one of its columns."""

    def __init__(self, draws: Sequence[tuple[Run, list[_Split]]], env: int, last_only: bool) -> None:
        self.env = env
        self.places: list[tuple[Run, int]] = []
        values, counts = [], []  # candidate × validation split × …
        for run, splits in draws:
            end = min(len(run.values), *(len(split.run.values) for split in splits))
            start = end - 1 if last_only else 0
            self.places += [(run, checkpoint) for checkpoint in range(start, end)]
            values.append(np.stack([r.values[start:end, e, part] for r, e, part in splits], 1))
            if found := [r.counts[start:end, e, part] for r, e, part in splits if r.counts is not None]:
                counts.append(np.stack(found, 1))
        self.run = draws[0][0]
        # Scores are averaged over domains. Pooling their rows would let opposite gaps cancel.
        self.scores = mean_where_defined(np.concatenate(values), 1)
        self.constant = self.untrained = np.zeros(len(self.places), bool)
        self.majority = self.margin = self.chance = 0.0
        self.pooled: list[str] = []  # metrics
        self.has_counts = bool(counts)
        if self.has_counts:
            by_split = np.concatenate(counts)
            large = by_split[0].sum((1, 2, 3)) >= LEAST_ROWS
            if np.isnan(self.scores).all(0).any():
                _, once_each = np.unique([split.env for split in draws[0][1]], return_index=True)
                pooled = by_split[:, once_each].sum(1)
                self._pool_what_no_split_measures(by_split[0], pooled)
                if not large.any():
                    by_split, large = pooled[:, None], np.array([True])
            self._compare_with_majority(by_split[:, large])

    def _pool_what_no_split_measures(self, example: np.ndarray, pooled: np.ndarray) -> None:
        # A model that never errs is undefined only for want of rows.
        possible = measured(example.sum(-1, keepdims=True) * np.eye(example.shape[-1]), self.run.header)
        for name, values in from_counts(pooled, LEAST_ROWS, least_in_cell(self.run.header)).items():
            if np.isnan(possible[name]).all() and np.isnan(self.column(name)).all():
                self.scores[:, METRIC_INDEX[name]] = values
                self.pooled.append(name)

    def _compare_with_majority(self, counts: np.ndarray) -> None:
        predicted, labels = np.einsum("csglp->cp", counts), counts[0].sum((1, 3))
        shares = labels[:, majority_class(self.run, self.env)] / labels.sum(1)
        self.majority, self.chance = shares.mean(), 1 / labels.shape[1]
        self.margin = CLEARLY * np.sqrt((shares * (1 - shares) / labels.sum(1)).sum()) / len(labels)
        self.constant = np.count_nonzero(predicted, axis=1) < 2
        # Random weights are not constant, so they would stand for a run that collapsed, and look fair.
        steps = np.array([run.series["step"][checkpoint] for run, checkpoint in self.places])
        self.untrained = (steps == 0) & ~self.beats_majority

    def column(self, metric: str) -> np.ndarray:
        return self.scores[:, METRIC_INDEX[metric]]

    @property
    def accuracy(self) -> np.ndarray:
        return np.nan_to_num(self.column("acc"), nan=-1)

    @property
    def beats_majority(self) -> np.ndarray:
        return self.accuracy - self.majority > self.margin

    @property
    def none_beats_majority(self) -> bool:
        return self.has_counts and not self.beats_majority.any()


class _Policy:
    """How the table's best row is found. Under `balanced`, balanced accuracy stands in for accuracy."""

    def __init__(self, table: _Candidates, metric: str | None, balanced: bool) -> None:
        self.table, self.metric = table, metric
        self.accuracy, floor = table.accuracy, table.majority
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


def ranking(runs: Sequence[Run], env: int, rule: str, criterion: Criterion) -> Iterator[Selected]:
    """Every candidate, the best first."""
    alone = [run for run in runs if run.args["test_envs"] == [env]]
    alone.sort(key=lambda run: -run.args["hparams_seed"])
    draws = [(run, splits) for run in alone if (splits := _validation_splits(run, runs, env, rule))]
    if not draws:
        return
    table = _Candidates(draws, env, last_only=rule == "oracle")
    balanced = criterion.name == "fair" and table.none_beats_majority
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
            draws=len(draws),
        )
        rows = rows[rows != row]


def worth_keeping(run: Run) -> list[int]:
    """The steps that training-domain validation could choose, by either criterion, beside any other draws.

    The run holds out one domain and may be unfinished: a step that is left out never comes back.
    """
    (env,) = run.args["test_envs"]
    table = _Candidates([(run, _validation_splits(run, [run], env, "training_domain"))], env, last_only=False)
    rows, metric = np.arange(len(table.places)), Criterion().metric_for(run)
    kept = {_Policy(table, None, balanced=False).best(rows)}
    # Other draws can do two things: beat the majority predictor where this one does not, and raise the bar.
    for balanced in {False, table.none_beats_majority}:
        policy = _Policy(table, metric, balanced)
        for bar in [policy.bar, *policy.accuracy[policy.accuracy > policy.bar], np.inf]:
            policy.bar = bar
            kept.add(policy.best(rows))
    return [run.series["step"][row] for row in sorted(kept)]


def majority_class(run: Run, env: int) -> int:
    """The commonest label in the domains other than `env`."""
    assert run.counts is not None
    return int(np.delete(run.counts[0, :, OUT], env, 0).sum((0, 1, 3)).argmax())


def _validation_splits(run: Run, runs: Sequence[Run], env: int, rule: str) -> list[_Split]:
    """The splits that judge a run under the rule; none if a job that it needs has not finished."""
    sources = [other for other in range(len(run.environments)) if other != env]
    if rule == "oracle":
        return [_Split(run, env, OUT)]
    if rule == "training_domain":
        return [_Split(run, source, OUT) for source in sources]
    same_draw = {
        frozenset(other.args["test_envs"]): other
        for other in runs
        if other.args["hparams_seed"] == run.args["hparams_seed"]
    }
    if rule == "leave_one_out":
        pairs = {source: frozenset([env, source]) for source in sources}
        if not all(pair in same_draw for pair in pairs.values()):
            return []
        return [_Split(same_draw[pair], source, IN) for source, pair in pairs.items()]
    # "all_sources", for deployment: this draw's validation rows, whichever domain was held out.
    return [
        _Split(other, source, OUT)
        for held_out, other in same_draw.items()
        for source in [env, *sources]
        if len(held_out) == 1 and source not in held_out
    ]
