"""The mean of FEDORAPlus's tree scorers over their folds. It needs NumPy alone."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from domainbed_fair.adapters.forest import Columns, Forest
from domainbed_fair.correction.chances import FAMILIAR


def mean_outputs(
    label_logits: Sequence[np.ndarray], groups: Sequence[Forest], table: Columns, conditions: int
) -> np.ndarray:
    """A scorer's outputs, from each member's logits of the label and its trees of the group."""
    tables = [table]
    if conditions > 1:
        tables = [table.with_category(label, conditions) for label in range(conditions)]
    by_member = [
        np.hstack([logits, *map(group.logits, tables)])
        for logits, group in zip(label_logits, groups, strict=True)
    ]
    return np.c_[np.mean(by_member, 0), np.full(len(by_member[0]), FAMILIAR)]


def as_arrays(target: str, forests: Sequence[Forest]) -> dict[str, np.ndarray]:
    return {
        f"{target}.{fold}.{name}": np.ascontiguousarray(values)
        for fold, forest in enumerate(forests)
        for name, values in vars(forest).items()
    }


def forests_in(target: str, arrays: Mapping[str, np.ndarray]) -> list[Forest]:
    names = [field.name for field in dataclasses.fields(Forest)]
    count = sum(name.startswith(f"{target}.") for name in arrays) // len(names)
    return [Forest(*(arrays[f"{target}.{fold}.{name}"] for name in names)) for fold in range(count)]
