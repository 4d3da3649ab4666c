"""Which columns give the label, the group and the domain, and how."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from domainbed_fair.data.samples import category_key
from domainbed_fair.lib.errors import UserError, unknown
from domainbed_fair.readers.cells import Categories, as_categories, as_numbers, tidy
from domainbed_fair.readers.table_files import Table

_RULE = re.compile(r"(.+?)\s*(=|>(?!=))\s*(.+)")


@dataclass(frozen=True)
class Role:
    """`COL` (its values are the classes), `COL=VALUE` or `COL>NUMBER`."""

    spec: str

    @property
    def possible_columns(self) -> list[str]:
        """A header may itself hold = or >, so the whole spec is tried first."""
        rule = _RULE.fullmatch(self.spec)
        return [self.spec, rule[1]] if rule else [self.spec]

    def column(self, table: Table) -> str:
        return table.find(self.spec if table.has(self.spec) else self.possible_columns[-1])

    def read(self, table: Table, value_must_occur: bool = True) -> Categories:
        column, rule = self.column(table), _RULE.fullmatch(self.spec)
        if not rule or table.has(self.spec):
            return as_categories(table.columns[column])
        _, operator, value = rule.groups()
        if operator == ">":
            if not re.fullmatch(r"-?\d+(\.\d+)?([eE][+-]?\d+)?", value):
                raise UserError(f"in {self.spec!r}, {value!r} is not a plain number such as 50000 or 0.5")
            numbers = as_numbers(table.columns[column], column, table.decimal, required=True)
            assert numbers is not None
            return Categories(
                np.where(np.isnan(numbers), -1, numbers > float(value)), (f"<={value}", f">{value}")
            )
        found = as_categories(table.columns[column])
        chosen = [category_key(name) == category_key(tidy(value)) for name in found.names]
        if value_must_occur and not any(chosen):
            raise unknown(f"value of column {column!r}:", value, found.names)
        return Categories(np.array([*chosen, -1])[found.codes], (f"not {value}", value))


def intersections(parts: Sequence[Categories]) -> Categories:
    """One category for each combination that occurs."""
    if len(parts) == 1:
        return parts[0]
    codes = np.stack([part.codes for part in parts], 1)
    known = (codes >= 0).all(1)
    combined = np.zeros(known.sum(), np.int64)
    for part in parts:
        combined = np.unique(combined * len(part.names) + part.codes[known], return_inverse=True)[1]
    first_rows = codes[known][np.unique(combined, return_index=True)[1]]
    result = np.full(len(codes), -1)
    result[known] = combined
    names = (
        " & ".join(part.names[code] for part, code in zip(parts, row, strict=True)) for row in first_rows
    )
    return Categories(result, tuple(names))


def occurring(categories: Categories, rows: np.ndarray) -> Categories:
    """The categories of these rows, without the names that none of them has."""
    present, codes = np.unique(categories.codes[rows], return_inverse=True)
    return Categories(codes, tuple(categories.names[code] for code in present))
