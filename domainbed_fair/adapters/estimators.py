"""Fitting a scikit-learn classifier on encoded rows, and scoring with it."""

import inspect
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import sklearn
from sklearn.base import BaseEstimator, clone
from sklearn.pipeline import Pipeline

from domainbed_fair.data.encoding import TableEncoding
from domainbed_fair.lib import plugins
from domainbed_fair.lib.errors import UserError
from domainbed_fair.lib.hashing import digest
from domainbed_fair.lib.job_args import LEAST_ROWS
from domainbed_fair.lib.threads import one_thread

LEVELS = 254  # steps from a column's lowest quantile to its highest: with both ends, boosting's 255 bins
LEAST_PROBABILITY = 1e-12
WINNING_MARGIN = 1e-4  # of logits
MOST_ONE_HOT_VALUES = 500_000_000  # rows × inputs, at 8 bytes each
LOTTERIES = 32
LOTTERY_TURNS = 50  # how often a row's ticket may go round when one input grows by 1


@dataclass
class Scorer:
    """Fitted estimators, each of which scores its share of the rows. Only a reduction has more than one."""

    members: list[Any]
    shares: np.ndarray
    encoding: TableEncoding
    num_classes: int
    lottery: int = 0  # the seed by which rows are shared out
    coded: bool = False  # categories are given as codes, and not as a column each

    def inputs(self, x: np.ndarray) -> Any:
        return _inputs(x, self.encoding, self.members[0], self.coded)

    def logits(self, x: np.ndarray) -> np.ndarray:
        """Rows × classes. A row's logits do not depend on the other rows."""
        chosen = self.chosen(x, self.lottery)
        logits = np.empty((len(x), self.num_classes))
        with one_thread():
            for index in np.unique(chosen):
                rows = chosen == index
                logits[rows] = _logits(self.members[index], self.inputs(x[rows]), self.num_classes)
        return logits

    def chosen(self, x: np.ndarray, lottery: int) -> np.ndarray:
        """Each row's member, by a ticket from 0 to 1 that is spread as evenly in every group as a random one.

        Unlike a hash, it hardly moves when an input's last digit does, as image features' do between
        machines.
        """
        encoding, count = self.encoding, len(self.encoding.numeric)
        stream = np.random.RandomState(lottery)  # which never changes
        turns, codes = stream.uniform(0, LOTTERY_TURNS, encoding.width), encoding.category_codes(x)
        tickets = (x[:, :count] * turns[:count]).sum(1)
        tickets += (turns[encoding.block_starts + codes - 1] * (codes > 0)).sum(1)
        return np.searchsorted(self.shares.cumsum()[:-1], tickets % 1, side="right")


def fit(
    estimator: Any,
    x: np.ndarray,
    y: np.ndarray,
    encoding: TableEncoding,
    num_classes: int,
    *,
    seed: int,
    groups: np.ndarray | None = None,
    weights: np.ndarray | None = None,
    coded: bool = False,
) -> Scorer:
    """Fit a copy of `estimator`. It gets the groups and the weights wherever a `fit` takes them."""
    estimator = clone(estimator, safe=False)
    _settle(estimator, seed)
    given = {"sensitive_features": groups, "sample_weight": weights}
    extras = {
        keyword: values
        for name, values in given.items()
        if values is not None
        for keyword in _keywords(estimator, name)
    }
    if weights is not None and not takes_weights(estimator):
        raise UserError(
            f"{type(final_step(estimator)).__name__}.fit takes no sample_weight, so it cannot use weights"
        )
    if not coded and encoding.categorical and len(x) * encoding.width > MOST_ONE_HOT_VALUES:
        raise UserError(
            f"{type(estimator).__name__} takes a column for each category, and {len(x):,} rows of "
            f"{encoding.width:,} inputs are too many; --drop the columns of many categories, or take "
            "GradientBoosting or FEDORAPlus"
        )
    inputs = _inputs(x, encoding, estimator, coded)
    try:
        with one_thread(), sklearn.config_context(enable_metadata_routing=False):
            estimator.fit(inputs, y, **extras)
        shares, members = zip(*_members(estimator), strict=True)
        scorer = Scorer(list(members), np.array(shares), encoding, num_classes, coded=coded)
        if len(members) > 1 and groups is not None:
            scorer.lottery = _truest_lottery(scorer, x, groups * num_classes + y)
        scorer.logits(x[:1])
    except (ValueError, KeyError, TypeError, IndexError, AttributeError) as error:
        raise UserError(
            f"{type(estimator).__name__} failed on the encoded table ({type(error).__name__}: "
            f"{' '.join(str(error).split())[:300]}). Its inputs are all numbers, with no missing values: "
            "numeric columns keep their names, and each category is a 0/1 column called COLUMN=VALUE"
        ) from error
    return scorer


def made_by(found: Any, spec: str) -> Any:
    """The classifier that `found` is, or that it returns when called."""
    try:
        estimator = found() if inspect.isclass(found) or inspect.isfunction(found) else found
    except Exception as error:
        raise plugins.refusal("algorithm", spec, f"calling it with no arguments gave {error!r}") from error
    last = final_step(estimator)
    name = type(last).__name__
    kind = last.__sklearn_tags__().estimator_type if isinstance(last, BaseEstimator) else None
    if not (hasattr(last, "fit") and hasattr(last, "predict")) or kind not in (None, "classifier"):
        raise plugins.refusal("algorithm", spec, f"{name} is not a classifier")
    if "sensitive_features" in plugins.parameters_of(last.predict):
        raise plugins.refusal("algorithm", spec, f"{name} needs each row's group to predict, and gets none")
    return estimator


def settings(estimator: Any) -> str:
    """A digest of all its parameters."""
    with sklearn.config_context(print_changed_only=False):
        texts = [repr(part) for part in _parts(estimator) if not hasattr(part, "get_params")]
        if hasattr(estimator, "get_params"):
            texts += [f"{name}={value!r}" for name, value in estimator.get_params().items()]
    return digest(type(estimator).__name__, [re.sub(r" at 0x\w+", "", text) for text in texts])


def takes_weights(estimator: Any) -> bool:
    return any(_keywords(final_step(estimator), "sample_weight"))


def final_step(estimator: Any) -> Any:
    return final_step(estimator.steps[-1][1]) if isinstance(estimator, Pipeline) else estimator


def _parts(estimator: Any) -> list[Any]:
    """The estimator, and those that it is made of."""
    nested = estimator.get_params().values() if hasattr(estimator, "get_params") else ()
    return [estimator, *(part for part in nested if hasattr(part, "fit") and not inspect.isclass(part))]


def _settle(estimator: Any, seed: int) -> None:
    """Seed whatever has no seed, and keep it to one process."""
    seeds = np.random.default_rng(seed)
    for part in _parts(estimator):
        if getattr(part, "random_state", 0) is None:
            part.random_state = int(seeds.integers(1 << 31))
        if getattr(part, "n_jobs", None) is not None:
            part.n_jobs = 1


def _keywords(estimator: Any, name: str) -> Iterator[str]:
    """The keywords by which `fit` hands `name` to each part that takes it."""
    if isinstance(estimator, Pipeline):
        for step, part in estimator.steps:
            yield from (f"{step}__{keyword}" for keyword in _keywords(part, name))
    elif hasattr(estimator, "fit") and _takes(estimator, name):
        yield name
    elif hasattr(estimator, "estimator") and _takes_any(estimator) and not _is_fairlearns(estimator):
        yield from _keywords(estimator.estimator, name)  # a search or a wrapper passes them on


def _takes(estimator: Any, name: str) -> bool:
    if name in plugins.parameters_of(estimator.fit):
        return True
    if name == "sensitive_features":
        return _is_fairlearns(estimator) and _takes_any(estimator)
    voters = getattr(estimator, "estimators", ())
    return bool(voters) and all(name in _keywords(voter, name) for _, voter in voters)


def _takes_any(estimator: Any) -> bool:
    parameters = plugins.parameters_of(estimator.fit).values()
    return any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)


def _is_fairlearns(estimator: Any) -> bool:
    return any(parent.__module__.startswith("fairlearn.") for parent in type(estimator).__mro__)


def _members(fitted: Any) -> list[tuple[float, Any]]:
    """A reduction gives way to the estimators that it mixes: it predicts at random, and keeps every row."""
    if isinstance(fitted, Pipeline):
        *steps, (name, last) = fitted.steps
        if _is_fairlearns(final_step(last)):
            return [(share, type(fitted)([*steps, (name, member)])) for share, member in _members(last)]
    elif _is_fairlearns(fitted) and hasattr(fitted, "weights_"):
        return [(share, fitted.predictors_[index]) for index, share in fitted.weights_.items() if share > 0]
    elif _is_fairlearns(fitted) and hasattr(fitted, "best_idx_"):
        return [(1.0, fitted.predictors_[fitted.best_idx_])]
    return [(1.0, fitted)]


def _truest_lottery(scorer: Scorer, x: np.ndarray, cells: np.ndarray) -> int:
    """The one whose rates in these cells are nearest the mixture's. It matters where many rows are alike."""
    with one_thread():
        decisions = np.stack([member.predict(scorer.inputs(x)) for member in scorer.members])
    expected, sizes = scorer.shares @ decisions, np.bincount(cells).clip(LEAST_ROWS)

    def distance(lottery: int) -> float:
        drawn = decisions[scorer.chosen(x, lottery), np.arange(len(x))]
        return np.abs(np.bincount(cells, drawn - expected) / sizes).max()

    return min(range(LOTTERIES), key=distance)


def coded_columns(encoding: TableEncoding) -> list[int]:
    """Which inputs are categories, for a `coded` scorer."""
    count = sum(len(range(0, size, LEVELS)) for size in encoding.block_sizes)
    return list(range(len(encoding.numeric), len(encoding.numeric) + count))


def _coded(x: np.ndarray, encoding: TableEncoding) -> np.ndarray:
    """Boosting takes 255 categories in a column, so a larger one is spread over several."""
    columns = [x[:, : len(encoding.numeric)]]
    for codes, size in zip(encoding.category_codes(x).T, encoding.block_sizes, strict=True):
        shifted = codes[:, None] - np.arange(0, size, LEVELS)
        columns.append(np.where((shifted > 0) & (shifted <= LEVELS), shifted, 0))
    return np.hstack(columns, dtype=float)


def _inputs(x: np.ndarray, encoding: TableEncoding, estimator: Any, coded: bool) -> Any:
    """Quantiles are rounded, so that no split point is a training value. Pipelines get column names."""
    x = _coded(x, encoding) if coded else encoding.one_hot(x)
    steps = np.array([max(LEVELS, column.bins) / 2 for column in encoding.numeric])
    numbers = x[:, : len(steps)]
    np.divide(np.round(numbers * steps), steps, out=numbers, where=encoding.has_quantiles)
    if not any(isinstance(part, Pipeline) for part in _parts(estimator)):
        return x
    names = [column.name for column in encoding.numeric]
    names += [f"{block.name}={category}" for block in encoding.categorical for category in block.categories]
    return pd.DataFrame(x, columns=names, copy=False)


def _logits(estimator: Any, inputs: Any, num_classes: int) -> np.ndarray:
    """The class that `predict` gives comes first, even where it is not the likeliest."""
    rows, decisions = np.arange(len(inputs)), np.asarray(estimator.predict(inputs)).astype(int).ravel()
    logits = np.full((len(inputs), num_classes), np.log(LEAST_PROBABILITY))
    classes = np.asarray(getattr(estimator, "classes_", range(num_classes))).astype(int)
    if hasattr(estimator, "predict_proba"):
        logits[:, classes] = np.log(np.maximum(estimator.predict_proba(inputs), LEAST_PROBABILITY))
    elif hasattr(estimator, "decision_function"):
        margins = estimator.decision_function(inputs)
        margins = np.stack([-margins, margins], 1) / 2 if margins.ndim == 1 else margins
        logits += margins.min(1, keepdims=True)  # for classes that it never saw
        logits[:, classes] = margins
    else:
        logits[rows, decisions] = 0
    best, own = logits.max(1), logits[rows, decisions]
    lifted = best + WINNING_MARGIN * (1 + np.exp(own - best))  # keeps such rows in their order
    logits[rows, decisions] = np.where(logits.argmax(1) == decisions, own, lifted)
    return logits
