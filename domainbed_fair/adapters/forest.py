"""Boosted trees as plain arrays. scikit-learn fits them; storing them and predicting need NumPy alone."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from domainbed_fair.data.encoding import TableEncoding
from domainbed_fair.lib.job_args import LEAST_ROWS
from domainbed_fair.lib.threads import one_thread

LEVELS = 254  # an input is a byte from 0 to this
DEVIATIONS = 4  # that the levels span on each side, for a column without quantiles
MOST_ORDERS = 3  # of one column's categories, where there are many classes
DEPTH, DEEPER_FROM_ROWS = 5, 100_000
SETTINGS = {"learning_rate": 0.15, "max_features": 0.5, "l2_regularization": 3.0, "max_leaf_nodes": None}
STOPPING_ROWS = 20_000
BYTES_AT_ONCE = 1 << 19  # so that predicting stays in the processor's cache


@dataclass
class Columns:
    """A table as trees read it, with the rows along the last axis."""

    levels: np.ndarray  # of the numeric columns
    codes: np.ndarray  # of the categorical ones, from 1
    sizes: list[int]  # their numbers of categories

    @classmethod
    def of(cls, x: np.ndarray, encoding: TableEncoding) -> Self:
        """From inputs, coded or not."""
        numbers = x[:, : len(encoding.numeric)] / np.where(encoding.has_quantiles, 1, DEVIATIONS)
        levels = np.rint((numbers.clip(-1, 1) + 1) * (LEVELS / 2)).astype(np.uint8)
        return cls(levels.T, encoding.category_codes(x).T.astype(np.int32), encoding.block_sizes)

    def __getitem__(self, rows: np.ndarray) -> Columns:
        return Columns(self.levels[:, rows], self.codes[:, rows], self.sizes)

    def with_category(self, codes: np.ndarray | int, size: int) -> Columns:
        added = np.broadcast_to(np.int32(1) + codes, self.levels.shape[1])
        return Columns(self.levels, np.vstack([self.codes, added]), [*self.sizes, size])


@dataclass
class Forest:
    """Complete trees, with their splits level by level. A row goes right if its input is above the cut."""

    ranks: np.ndarray  # orders × every category of every column: what stands for it among the inputs
    inputs: np.ndarray  # splits × trees
    cuts: np.ndarray
    leaves: np.ndarray  # classes × rounds × leaves; of two classes, only the second has trees
    intercepts: np.ndarray

    @classmethod
    def fit(
        cls,
        table: Columns,
        target: np.ndarray,
        classes: int,
        weights: np.ndarray | None,
        fitting: np.ndarray,
        stopping: np.ndarray,
        rounds: int,
    ) -> Forest:
        """On the rows in `fitting`, until more rounds no longer help on those in `stopping`."""
        from sklearn.ensemble import HistGradientBoostingClassifier

        ranks = _category_ranks(table[fitting], target[fitting], classes)
        x, present = _inputs(table, ranks).T, np.unique(target[fitting])
        stopping = stopping[np.isin(target[stopping], present)]
        stopping = stopping[:: len(stopping) // STOPPING_ROWS + 1]
        depth = DEPTH + 1 if len(fitting) >= DEEPER_FROM_ROWS else DEPTH
        model = HistGradientBoostingClassifier(
            max_iter=rounds,
            max_depth=depth,
            min_samples_leaf=LEAST_ROWS,
            early_stopping=bool(len(stopping)),
            tol=1e-4,
            random_state=np.random.randint(1 << 31),
            **SETTINGS,
        )
        given = {"sample_weight": None if weights is None else weights[fitting]}
        if len(stopping):
            given |= {"X_val": x[stopping], "y_val": target[stopping]}
            given["sample_weight_val"] = None if weights is None else weights[stopping]
        with one_thread():
            model.fit(x[fitting], target[fitting], **given)
            forest = cls._of(model, ranks, depth, classes)
            some = fitting[:100]
            logits, expected = forest.logits(table[some])[:, present], model.predict_proba(x[some])
        if len(present) > 1 and not np.allclose(
            logits - logits[:, :1], np.log(expected / expected[:, :1]), atol=1e-2
        ):
            raise RuntimeError("this version of scikit-learn lays its trees out in a way that is not known")
        return forest

    @classmethod
    def _of(cls, model: Any, ranks: np.ndarray, depth: int, classes: int) -> Forest:
        first = 1 if classes == 2 else 0
        present, rounds = model.classes_, len(model._predictors)
        with_trees = present[1:] if len(present) <= 2 else present
        intercepts = np.full(classes, -30.0)  # for a class that it never saw
        intercepts[present] = 0
        inputs = np.zeros((2**depth - 1, classes - first, rounds), np.int32)
        cuts, leaves = (
            np.zeros(inputs.shape, np.uint8),
            np.zeros((classes - first, rounds, 2**depth), np.float32),
        )
        for own, label in enumerate(with_trees):
            intercepts[label] = model._baseline_prediction[0, own]
            for turn, trees in enumerate(model._predictors):
                place = label - first, turn
                inputs[:, *place], cuts[:, *place], leaves[place] = _completed(trees[own].nodes, depth)
        return cls(ranks, inputs.reshape(len(inputs), -1), cuts.reshape(len(cuts), -1), leaves, intercepts)

    def logits(self, table: Columns) -> np.ndarray:
        """Rows × classes."""
        x, (outputs, rounds, width) = _inputs(table, self.ranks), self.leaves.shape
        logits, at_once = np.tile(self.intercepts, (x.shape[1], 1)), min(x.shape[1], 2048)
        trees_at_once = max(BYTES_AT_ONCE // (width * max(at_once, 1)), 1)
        for start in range(0, x.shape[1], max(at_once, 1)):
            part = np.ascontiguousarray(x[:, start : start + at_once])
            for output in range(outputs):
                total = logits[start : start + at_once, output - outputs]
                for first in range(0, rounds, trees_at_once):
                    turns = np.arange(first, min(first + trees_at_once, rounds))
                    reached = self._reached(part, output * rounds + turns) + (width * turns)[:, None]
                    total += self.leaves[output].ravel().take(reached).sum(0, dtype=float)
        return logits

    def _reached(self, x: np.ndarray, trees: np.ndarray) -> np.ndarray:
        """Each row's leaf. Taking every split for every row is far faster than following one path."""
        goes_right = (x[self.inputs[:, trees]] > self.cuts[:, trees, None]).view(np.uint8)
        splits = (len(goes_right) + 1) // 2
        reached = goes_right[splits - 1 :] + np.arange(0, 2 * splits, 2, dtype=np.uint8)[:, None, None]
        while splits := splits // 2:
            left, right = reached[::2], reached[1::2]
            reached = left + goes_right[splits - 1 : 2 * splits - 1] * (right - left)
        return reached[0]


def _completed(nodes: np.ndarray, depth: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """One tree's inputs, cuts and leaves. An early leaf stands for all its descendants."""
    levels = [np.zeros(1, np.intp)]
    for _ in range(depth):
        level = nodes[levels[-1]]
        children = np.where(level["is_leaf"], levels[-1], [level["left"], level["right"]])
        levels.append(children.T.ravel())
    splits = nodes[np.concatenate(levels[:-1])]
    return splits["feature_idx"], splits["num_threshold"].clip(0, LEVELS), nodes["value"][levels[-1]]


def _inputs(table: Columns, ranks: np.ndarray) -> np.ndarray:
    starts = np.cumsum([0, *(size + 1 for size in table.sizes)])[:-1]
    return np.vstack([table.levels, *ranks[:, table.codes + starts[:, None].astype(np.intp)]])


def _category_ranks(table: Columns, target: np.ndarray, classes: int) -> np.ndarray:
    """Categories in the order of their share of each class, so that one split can part many from the rest.

    A category with few rows is drawn towards the middle, where one that training never saw lies too.
    """
    overall, ranks = np.bincount(target, minlength=classes) / len(target), []
    for codes, size in zip(table.codes, table.sizes, strict=True):
        counts = np.bincount(codes * classes + target, minlength=(size + 1) * classes).reshape(-1, classes)
        rows = counts.sum(1, keepdims=True)
        excess = (counts - rows * overall) / (rows + LEAST_ROWS)
        directions = np.linalg.eigh((rows * excess).T @ excess)[1][:, :0:-1][:, :MOST_ORDERS]
        places = (excess @ directions).argsort(0, kind="stable").argsort(0)
        ranks.append(places * min(LEVELS / max(size, 1), 1))
    return np.vstack(ranks).T.astype(np.uint8) if ranks else np.zeros((0, 0), np.uint8)
