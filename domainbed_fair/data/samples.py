"""A whole dataset in memory, before any split."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from domainbed_fair.data.categories import category_key
from domainbed_fair.lib.errors import UserError, listed, pick, plain
from domainbed_fair.lib.hashing import digest

MISSING_CATEGORY = "(missing)"


@dataclass(frozen=True)
class Column:
    """One input of a table. A categorical column stores each row's position in `categories`."""

    name: str
    categories: tuple[str, ...] | None = None
    sensitive: bool = False


@dataclass(frozen=True)
class Samples:
    """`x` is float32 rows × columns, with NaN for missing, or uint8 rows × height × width × 3."""

    x: np.ndarray
    y: np.ndarray
    z: np.ndarray
    domain: np.ndarray
    classes: tuple[str, ...]
    groups: tuple[str, ...]
    domains: tuple[str, ...]
    columns: tuple[Column, ...] = ()
    weight: np.ndarray | None = None
    unit: np.ndarray | None = None  # a hash of each row's unit
    in_order: bool = False  # the order of the domains is known to be one of time
    x_digest: str = ""  # given by readers that have hashed a large `x` already
    understood: tuple[str, ...] = ()  # what the reader made of the files, for the log
    caveats: tuple[str, ...] = ()  # what every table of results must say
    roles: dict[str, Any] = field(default_factory=dict)  # what the label, the group and the domain are
    schema: dict[str, Any] = field(default_factory=dict)  # how to read new rows for an exported model
    reread: Callable[[np.ndarray, Sequence[int]], Samples] | None = field(default=None, repr=False)

    @property
    def is_table(self) -> bool:
        return self.x.ndim == 2

    @cached_property
    def fingerprint(self) -> str:
        """Of the values, and of the names that records and models take over."""
        x = self.x_digest or np.ascontiguousarray(self.x)
        codes = (np.ascontiguousarray(values, np.int64) for values in (self.y, self.z, self.domain))
        columns = [[plain(c.name), *map(category_key, c.categories or ())] for c in self.columns]
        optional = (np.ascontiguousarray(values) for values in (self.weight, self.unit) if values is not None)
        return digest(x, *codes, self.classes, self.groups, self.domains, columns, *optional)[:16]

    @cached_property
    def rows_by_domain(self) -> list[np.ndarray]:
        sizes = np.bincount(self.domain, minlength=len(self.domains))
        return np.split(np.argsort(self.domain, kind="stable"), sizes.cumsum()[:-1])

    def settled(self, train: np.ndarray, test_envs: Sequence[int] = ()) -> Samples:
        """The same rows, with whatever a reader had to infer decided by the rows in `train` alone.

        Raises if that reading does not suit the domains in `test_envs`.
        """
        return self.reread(train, test_envs) if self.reread else self

    def with_rows(self, rows: np.ndarray, x: np.ndarray) -> Samples:
        """Only these rows, whose inputs are `x`."""
        per_row = {name: getattr(self, name) for name in ("y", "z", "domain", "weight", "unit")}
        kept = {name: values[rows] for name, values in per_row.items() if values is not None}
        return dataclasses.replace(self, x=x, reread=None, **kept)

    def cell_counts(self, rows: np.ndarray | slice = slice(None), weighted: bool = False) -> np.ndarray:
        """Rows by domain × class × group; if `weighted`, their weights, scaled to a mean of 1."""
        shape = len(self.domains), len(self.classes), len(self.groups)
        cells = np.ravel_multi_index((self.domain[rows], self.y[rows], self.z[rows]), shape)
        weights = (
            self.weight[rows] / self.weight[rows].mean() if weighted and self.weight is not None else None
        )
        return np.bincount(cells, weights, minlength=int(np.prod(shape))).reshape(shape)


def environment_index(given: int | str, names: tuple[str, ...]) -> int:
    """An environment given by name or index. Names win, since domains may be called 1, 2 and 3."""
    if isinstance(given, str) and (given in names or not given.lstrip("-").isdecimal()):
        return names.index(pick("environment", given, names))
    if not 0 <= int(given) < len(names):
        listing = listed([f"{index} ({name})" for index, name in enumerate(names)])
        raise UserError(f"there is no environment {given}; the choices are {listing}")
    return int(given)
