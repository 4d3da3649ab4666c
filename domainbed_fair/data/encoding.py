"""How stored table rows become a network's inputs.

Everything here is fitted on source training rows. It goes into model files, so it holds no value that rests
on fewer than `LEAST_ROWS` of them.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from domainbed_fair.data.categories import positions_among, spell_a_number_twice
from domainbed_fair.data.samples import Column
from domainbed_fair.lib.job_args import LEAST_ROWS

ROWS_FOR_FITTING = 100_000
RARE = "(rare)"
DEVIATIONS_OF_INFINITY = 10.0


@dataclass(frozen=True)
class Numeric:
    """One input. With quantile `edges` it is the value's place among them, from -1 to 1."""

    name: str
    fill: float  # for missing values: the median
    edges: tuple[float, ...] = ()
    center: float = 0.0
    scale: float = 1.0

    @property
    def bins(self) -> int:
        return max(len(self.edges) - 1, 1)

    def encode(self, values: np.ndarray) -> np.ndarray:
        values = np.where(np.isnan(values), self.fill, values)
        if self.edges:
            return np.interp(values, self.edges, np.linspace(-1, 1, len(self.edges)))
        standard = (values - self.center) / self.scale
        return np.where(np.isinf(standard), np.sign(standard) * DEVIATIONS_OF_INFINITY, standard)

    def decode(self, inputs: np.ndarray) -> np.ndarray:
        if self.edges:
            return np.interp(inputs, np.linspace(-1, 1, len(self.edges)), self.edges)
        return inputs * self.scale + self.center


@dataclass(frozen=True)
class Categorical:
    """One input for each common category. Any other sets the input `RARE`, if training had rare ones."""

    name: str
    categories: tuple[str, ...]
    sensitive: bool = False
    exact: bool = False  # training had both 0731 and 731, so neither stands for the other

    def codes_of(self, names: tuple[str, ...]) -> np.ndarray:
        """Each name's input within the block, or -1."""
        codes = positions_among(self.categories, names, self.exact)
        return np.where(codes < 0, self.categories.index(RARE), codes) if RARE in self.categories else codes


@dataclass(frozen=True)
class TableEncoding:
    """The inputs are the numeric columns, those with most bins first, then the one-hot blocks.

    In *coded* inputs one number stands for each block: which of its inputs is set, from 1, or 0 for none.
    """

    numeric: tuple[Numeric, ...]
    categorical: tuple[Categorical, ...] = ()

    @classmethod
    def fit(
        cls,
        x: np.ndarray,
        rows: np.ndarray,
        columns: tuple[Column, ...],
        bins: int,
        unit: np.ndarray | None = None,
    ) -> TableEncoding:
        """With units, a value counts once for each unit that has it, so that none rests on one person."""

        def counted(values: np.ndarray, of_rows: np.ndarray) -> np.ndarray:
            if unit is None:
                return values
            order = np.lexsort((values, unit[of_rows]))
            values, units = values[order], unit[of_rows][order]
            return values[np.r_[True, (values[1:] != values[:-1]) | (units[1:] != units[:-1])]]

        sampled = rows[:: -(-len(rows) // ROWS_FOR_FITTING)]
        sample = x[sampled]
        numeric, categorical = [], []
        for position, column in enumerate(columns):
            if column.categories is None:
                numeric.append(_fit_numeric(column.name, counted(sample[:, position], sampled), bins))
            else:
                categorical.append(_fit_categorical(column, counted(x[rows, position], rows).astype(np.intp)))
        return cls(tuple(sorted(numeric, key=lambda column: -column.bins)), tuple(categorical))

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> TableEncoding:
        return cls(
            tuple(Numeric(**{**c, "edges": tuple(c["edges"])}) for c in stored["numeric"]),
            tuple(Categorical(**{**c, "categories": tuple(c["categories"])}) for c in stored["categorical"]),
        )

    @cached_property
    def block_sizes(self) -> list[int]:
        return [len(column.categories) for column in self.categorical]

    @cached_property
    def block_starts(self) -> np.ndarray:
        return np.cumsum([len(self.numeric), *self.block_sizes])[:-1]

    @cached_property
    def has_quantiles(self) -> np.ndarray:
        """For each numeric column."""
        return np.array([bool(column.edges) for column in self.numeric], bool)

    @property
    def names(self) -> list[str]:
        return [column.name for column in self.numeric] + [column.name for column in self.categorical]

    @property
    def width(self) -> int:
        return len(self.numeric) + sum(self.block_sizes)

    def encode(self, x: np.ndarray, columns: tuple[Column, ...]) -> tuple[np.ndarray, np.ndarray]:
        """The numeric inputs, and the input that each categorical column sets (`width` for none)."""
        position = {column.name: index for index, column in enumerate(columns)}
        by_column = np.ascontiguousarray(x.T)
        numbers = np.empty((len(self.numeric), len(x)), np.float32)
        for index, numeric in enumerate(self.numeric):
            numbers[index] = numeric.encode(by_column[position[numeric.name]])
        slots = np.empty((len(self.categorical), len(x)), np.int32)
        for index, categorical in enumerate(self.categorical):
            codes = categorical.codes_of(columns[position[categorical.name]].categories or ())
            lookup = np.where(codes < 0, self.width, self.block_starts[index] + codes)
            slots[index] = lookup[by_column[position[categorical.name]].astype(np.intp)]
        return np.ascontiguousarray(numbers.T), np.ascontiguousarray(slots.T)

    def coded(self, numbers: np.ndarray, slots: np.ndarray) -> np.ndarray:
        """From what `encode` gives."""
        codes = np.where(slots == self.width, 0, slots - self.block_starts + 1)
        return np.hstack([numbers, codes], dtype=np.float32)

    def one_hot(self, inputs: np.ndarray) -> np.ndarray:
        """From inputs in either form."""
        numbers, codes = inputs[:, : len(self.numeric)], self.category_codes(inputs)
        full, (rows, columns) = np.zeros((len(inputs), self.width)), codes.nonzero()
        full[:, : len(self.numeric)] = numbers
        full[rows, self.block_starts[columns] + codes[rows, columns] - 1] = 1
        return full

    def category_codes(self, inputs: np.ndarray) -> np.ndarray:
        """Rows × categorical columns, from inputs in either form."""
        if inputs.shape[1] != self.width:
            return inputs[:, len(self.numeric) :].astype(np.intp)
        codes = np.empty((len(inputs), len(self.categorical)), np.intp)
        for index, (start, size) in enumerate(zip(self.block_starts, self.block_sizes, strict=True)):
            codes[:, index] = inputs[:, start : start + size] @ np.arange(1, size + 1, dtype=inputs.dtype)
        return codes

    def decode(self, inputs: np.ndarray) -> dict[str, list[Any]]:
        """Inputs as values that a person can read, by column."""
        values: dict[str, list[Any]] = {}
        for index, numeric in enumerate(self.numeric):
            values[numeric.name] = numeric.decode(inputs[:, index].astype(float)).round(1).tolist()
        blocks = np.split(inputs[:, len(self.numeric) :], np.cumsum(self.block_sizes), axis=1)
        for categorical, block in zip(self.categorical, blocks, strict=False):
            values[categorical.name] = [categorical.categories[code] for code in block.argmax(1)]
        return values


def _fit_categorical(column: Column, codes: np.ndarray) -> Categorical:
    names = np.array(column.categories, object)
    counts = np.bincount(codes, minlength=len(names))
    categories = [*names[counts >= LEAST_ROWS]]
    if ((counts > 0) & (counts < LEAST_ROWS)).any():
        categories.append(RARE)
    return Categorical(
        column.name, tuple(categories), column.sensitive, spell_a_number_twice(names[counts > 0])
    )


def _fit_numeric(name: str, values: np.ndarray, bins: int) -> Numeric:
    values = values[np.isfinite(values)].astype(float)
    distinct, counts = _pooled(values)
    if len(distinct) < 2:
        fill = float(distinct[0]) if len(distinct) else 0.0
        return Numeric(name, fill, edges=(fill,))
    median = float(distinct[np.searchsorted(counts.cumsum(), counts.sum() / 2, side="right")])
    if not bins:
        return Numeric(name, median, center=float(values.mean()), scale=float(values.std()))
    # A value that fills many quantiles, such as the zeros of a mostly empty column, counts as one
    # bin's worth of rows. The other values then keep their resolution.
    weights = np.minimum(counts, max((counts.sum() - counts.max()) / bins, 1)).cumsum()
    inner = distinct[np.searchsorted(weights, weights[-1] * np.arange(1, bins) / bins)]
    return Numeric(name, median, edges=tuple(np.unique([distinct[0], *inner, distinct[-1]]).tolist()))


def _pooled(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct values and their counts. Values that few rows share give way to their neighbours' mean."""
    distinct, counts = np.unique(values, return_counts=True)
    common = counts >= LEAST_ROWS
    scarce = np.repeat(distinct[~common], counts[~common])
    if len(scarce) < LEAST_ROWS:
        return distinct[common], counts[common]
    bounds = np.linspace(0, len(scarce), len(scarce) // LEAST_ROWS + 1).astype(np.intp)
    sizes = np.diff(bounds)
    means = np.add.reduceat(scarce, bounds[:-1]) / sizes
    distinct, counts = np.concatenate([distinct[common], means]), np.concatenate([counts[common], sizes])
    order = distinct.argsort()
    return distinct[order], counts[order]
