"""Which (hyperparameter draw, checkpoint) stands for an algorithm on a held-out domain, in one trial.

A rule says which rows validate, and a criterion says what is best on them. Only the oracle rule reads the
held-out domain.
"""

import collections
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from domainbed_fair.lib.errors import UserError, unknown
from domainbed_fair.metrics import FAIRNESS_METRICS, METRICS
from domainbed_fair.records.runs import IN, METRIC_INDEX, OUT, Run

RULES = {
    "training_domain": "training-domain validation",
    "leave_one_out": "leave-one-domain-out validation",
    "oracle": "the oracle (validation rows of the test domain; not a fair comparison)",
}
GAIN_KEPT = 0.75  # of the best candidate's accuracy over the majority predictor's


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
    validation: np.ndarray  # each metric's mean over the validation domains
    constant: bool  # it predicts one class for all validation rows
    by_balanced_accuracy: bool  # no candidate was clearly better than the majority predictor
    unmeasured: bool  # its fairness metric is undefined on the validation rows

    @property
    def step(self) -> int:
        return self.run.series["step"][self.checkpoint]

    @property
    def test_counts(self) -> np.ndarray | None:
        return None if self.run.counts is None else self.run.counts[self.checkpoint, self.env, IN]

    def value(self, metric: str) -> float:
        """On the test rows or, as `source_acc` and the like, on the sources' validation rows."""
        values = self.run.values[self.checkpoint, ..., METRIC_INDEX[metric.removeprefix("source_")]]
        if metric.startswith("source_"):
            return float(np.delete(values[:, OUT], self.env).mean())
        return float(values[self.env, IN])


@dataclass(frozen=True)
class _Candidates:
    """One run's checkpoints, and how each did on the validation domains."""

    run: Run
    checkpoints: np.ndarray
    values: np.ndarray  # checkpoint × validation domain × metric
    counts: np.ndarray | None  # checkpoint × validation domain × group × label × prediction


def select(runs: Sequence[Run], env: int, rule: str, criterion: Criterion) -> Selected | None:
    """The best of one algorithm's runs in one trial, or None if the rule has nothing to go by."""
    return next(ranking(runs, env, rule, criterion), None)


def ranking(runs: Sequence[Run], env: int, rule: str, criterion: Criterion) -> Iterator[Selected]:
    """Every candidate, the best first."""
    found = list(_candidates(runs, env, rule))
    if not found:
        return
    # Scores are averaged over domains. Pooling their rows would let opposite gaps cancel.
    scores = np.concatenate([part.values.mean(1) for part in found])
    accuracy, first = np.nan_to_num(scores[:, METRIC_INDEX["acc"]], nan=-1), found[0]
    places = [(part.run, int(checkpoint)) for part in found for checkpoint in part.checkpoints]
    constant = untrained = np.zeros(len(scores), bool)
    balanced, floor, error = False, 0.0, 0.0
    if first.counts is not None:
        predicted = np.concatenate([part.counts.sum((1, 2, 3)) for part in found if part.counts is not None])
        constant = np.count_nonzero(predicted, axis=1) < 2
        floor, error = _majority_accuracy(first.counts[0], majority_class(first.run, env))
        beats_majority = accuracy - floor > 2 * error
        # Random weights are not constant, so they would stand for a run that collapsed, and look fair.
        untrained = np.array([run.series["step"][at] == 0 for run, at in places]) & ~beats_majority
        balanced = criterion.name == "fair" and not beats_majority.any()
        if balanced and not np.isnan(scores[:, METRIC_INDEX["balanced_acc"]]).any():
            accuracy, floor = scores[:, METRIC_INDEX["balanced_acc"]], 1 / predicted.shape[1]

    metric, unmeasured = criterion.metric_for(first.run), np.zeros(len(scores), bool)
    keys = [-accuracy]  # the last key counts most
    if metric:
        sign = -1 if METRICS[metric].higher_is_better else 1
        unfairness = sign * scores[:, METRIC_INDEX[metric]]
        unmeasured = np.isnan(unfairness)
        best = accuracy[~(constant | untrained)].max(initial=-1)
        accurate = accuracy >= min(floor + GAIN_KEPT * (best - floor), best) - 1e-12
        keys += [np.where(accurate & ~unmeasured, unfairness, np.inf), unmeasured]
        level = first.run.header["hparams"].get("fairness_level")
        if level is not None and metric == first.run.header.get("fairness"):
            useful = accuracy - floor > 2 * error  # an untrained network meets any level
            keys.append(np.where(useful & (unfairness <= sign * level), -accuracy, np.inf))
    for index in np.lexsort([*keys, constant, untrained]):
        run, checkpoint = places[index]
        yield Selected(
            run,
            checkpoint,
            env,
            scores[index],
            bool(constant[index]),
            bool(balanced),
            bool(unmeasured[index]),
        )


def majority_class(run: Run, env: int) -> int:
    """The commonest label in the domains other than `env`."""
    assert run.counts is not None
    return int(np.delete(run.counts[0, :, OUT], env, 0).sum((0, 1, 3)).argmax())


def _majority_accuracy(counts: np.ndarray, majority: int) -> tuple[float, float]:
    """Its mean over the validation domains, and the standard error of that mean."""
    labels = counts.sum((1, 3))
    shares = labels[:, majority] / labels.sum(1)
    return shares.mean(), np.sqrt((shares * (1 - shares) / labels.sum(1)).sum()) / len(labels)


def _candidates(runs: Sequence[Run], env: int, rule: str) -> Iterator[_Candidates]:
    paired: dict[int, dict[int, Run]] = collections.defaultdict(dict)
    for run in runs if rule == "leave_one_out" else ():
        if len(held_out := set(run.args["test_envs"])) == 2 and env in held_out:
            paired[run.args["hparams_seed"]][(held_out - {env}).pop()] = run
    # Exact ties go to the later draw, and then the earlier checkpoint, as in DomainBed.
    for run in sorted(
        (run for run in runs if run.args["test_envs"] == [env]), key=lambda run: -run.args["hparams_seed"]
    ):
        others = [other for other in range(run.values.shape[1]) if other != env]
        if rule == "leave_one_out":
            partners = paired[run.args["hparams_seed"]]
            if len(partners) < len(others):
                continue
            splits = [(partners[other], other, IN) for other in others]
        elif (
            rule == "all_sources"
        ):  # for deployment: this draw's validation rows, whichever domain was held out
            same_draw = [
                r
                for r in runs
                if r.args["hparams_seed"] == run.args["hparams_seed"] and len(r.args["test_envs"]) == 1
            ]
            splits = [
                (r, other, OUT)
                for r in same_draw
                for other in [env, *others]
                if [other] != r.args["test_envs"]
            ]
        else:
            splits = [(run, other, OUT) for other in ([env] if rule == "oracle" else others)]
        length = min(len(source.values) for source in [run, *(split[0] for split in splits)])
        checkpoints = np.arange(length - 1 if rule == "oracle" else 0, length)
        values = np.stack([source.values[checkpoints, other, part] for source, other, part in splits], 1)
        counts = [
            source.counts[checkpoints, other, part]
            for source, other, part in splits
            if source.counts is not None
        ]
        yield _Candidates(run, checkpoints, values, np.stack(counts, 1) if counts else None)
