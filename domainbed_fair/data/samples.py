"""A whole dataset in memory, before any split."""

import dataclasses
import re
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from domainbed_fair.lib.errors import UserError, pick
from domainbed_fair.lib.hashing import digest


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
    x_digest: str = ""  # given by readers that have hashed a large `x` already
    understood: tuple[str, ...] = ()  # what the reader made of the files, for the log
    caveats: tuple[str, ...] = ()  # what every table of results must say
    schema: dict[str, object] = field(default_factory=dict)  # how to read new rows for an exported model

    @property
    def is_table(self) -> bool:
        return self.x.ndim == 2

    @cached_property
    def fingerprint(self) -> str:
        x = self.x_digest or np.ascontiguousarray(self.x)
        return digest(x, *(np.ascontiguousarray(v, np.int64) for v in (self.y, self.z, self.domain)))[:16]

    def with_domains(self, order: tuple[str, ...]) -> "Samples":
        """The same rows, with the domains counted in another order."""
        position = np.array([order.index(name) for name in self.domains])
        return dataclasses.replace(self, domain=position[self.domain], domains=order)

    def cell_counts(self, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Rows by domain × class × group."""
        shape = len(self.domains), len(self.classes), len(self.groups)
        cells = np.ravel_multi_index((self.domain[rows], self.y[rows], self.z[rows]), shape)
        return np.bincount(cells, minlength=int(np.prod(shape))).reshape(shape)


def category_key(text: str) -> str:
    """The form in which categories are compared: no letter case or final stop, and 01, 1 and 1.0 alike."""
    text = text.removesuffix(".")
    if number := re.fullmatch(r"(-?)0*(\d+)(?:[.,]0{1,2})?", text):
        return number[1] + number[2]
    return text.casefold()


def environment_index(given: int | str, names: tuple[str, ...]) -> int:
    """An environment given by name or index. Names win, since domains may be called 1, 2 and 3."""
    if isinstance(given, str) and (given in names or not given.lstrip("-").isdecimal()):
        return names.index(pick("environment", given, names))
    if not 0 <= int(given) < len(names):
        listing = ", ".join(f"{index} ({name})" for index, name in enumerate(names))
        raise UserError(f"there is no environment {given}; the choices are {listing}")
    return int(given)
