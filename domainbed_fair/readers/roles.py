"""Which columns give the label, the group and the domain, and how."""

import csv
import dataclasses
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from domainbed_fair.data.categories import TRUTHS, are_yes_and_no, category_key, number_in, positions_among
from domainbed_fair.lib.errors import UserError, unknown
from domainbed_fair.readers.cells import Categories, Cells, tidy
from domainbed_fair.readers.numbers import NumberFormat, read_numbers
from domainbed_fair.readers.table import Table

COMPARISONS = {">": np.greater, ">=": np.greater_equal, "<": np.less, "<=": np.less_equal}
OPPOSITES = {">": "<=", ">=": "<", "<": ">=", "<=": ">"}
ALL_ROWS = slice(None)


@dataclass(frozen=True)
class Role:
    """`COL`, whose values are the classes; `COL=A,B`, against the rest; or a comparison such as `COL>=25`."""

    column: str
    operator: str = ""
    values: tuple[str, ...] = ()  # those named, or the number compared with
    number: NumberFormat = NumberFormat()
    missing: tuple[str, ...] = ()  # codes from --na_values
    na_is_a_name: bool = False
    known: tuple[str, ...] = ()  # the values that the sources have
    new_share: float = 1.0  # of a table's rows, which may hold other values

    @classmethod
    def parse(cls, spec: str, table: Table) -> Role:
        """A header may itself hold = or >, so the longest name that the table has is taken."""
        readings = readings_of(spec)
        column, operator, value = next((found for found in readings if table.has(found[0])), readings[-1])
        if operator in COMPARISONS and not re.fullmatch(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", value):
            raise UserError(f"in {spec!r}, {value!r} is not a plain number such as 50000 or 0.5")
        return cls(table.find(column), operator, (value,) if operator else ())

    @property
    def compares(self) -> bool:
        return self.operator in COMPARISONS

    def __str__(self) -> str:
        return f"{self.column}{self.operator}{','.join(self.values)}"

    def among(self, cells: Cells, must_occur: bool = True) -> Role:
        """With the named values as these cells spell them. A value may itself hold a comma."""
        if self.compares:
            return self
        known = values_of(cells).names
        named = [tidy(value) for value in self.values]
        if named and positions_among(known, named)[0] < 0:
            named = [tidy(value) for value in next(csv.reader(self.values, skipinitialspace=True))]
        values = []
        for value, position in zip(named, positions_among(known, named), strict=True):
            if position < 0 and must_occur:
                raise unknown(f"value of column {self.column!r}:", value, known)
            values.append(value if position < 0 else known[position])
        return dataclasses.replace(self, values=tuple(dict.fromkeys(values)), known=known)

    def read(self, cells: Cells, rows: np.ndarray | slice = ALL_ROWS) -> Categories:
        """The classes or groups, named as `rows` spell them."""
        if self.compares:
            return self._compared(cells)
        found = values_of(cells, rows)
        if not self.operator:
            return found
        known = list(dict.fromkeys([*self.values, *self.known]))
        positions = positions_among(known, found.names)
        chosen = (positions >= 0) & (positions < len(self.values))
        present = found.counts(rows) > 0
        named, others = (np.array(found.names, object)[side & present] for side in (chosen, ~chosen))
        title = named[0] if len(named) == len(self.values) == 1 else " or ".join(self.values)
        return found.recoded(chosen, (others[0] if len(others) == 1 else f"not {title}", title))

    def _compared(self, cells: Cells) -> Categories:
        numbers, limit = read_numbers(cells, self.column, self.number), self.values[0]
        if len(unread := np.concatenate([numbers.misfits, numbers.words])):
            value = tidy(str(cells.values[int(unread.min())]))
            raise UserError(
                f"column {self.column!r} must hold numbers in one unit, and {len(unread):,} rows do not, "
                f"such as {value!r}; mend them, or give --na_values '{self.column}={value}'"
            )
        holds = COMPARISONS[self.operator](numbers.values, float(limit))
        names = f"{OPPOSITES[self.operator]}{limit}", f"{self.operator}{limit}"
        return Categories(np.where(np.isnan(numbers.values), -1, holds).astype(np.int32), names)


def readings_of(spec: str) -> list[tuple[str, str, str]]:
    """Each way to cut a spec into a column, an operator and a value, the longest column first."""
    cuts = [cut for cut in re.finditer(r">=|<=|[=<>]", spec) if cut.start() and spec[cut.end() :].strip()]
    return [(spec, "", "")] + [
        (spec[: cut.start()].strip(), cut[0], spec[cut.end() :].strip()) for cut in reversed(cuts)
    ]


def values_of(cells: Cells, rows: np.ndarray | slice = ALL_ROWS) -> Categories:
    """The categories. In a column of nothing but yes and no, all ways to write them count as those two."""
    found = cells.categories(rows)
    if not are_yes_and_no(found.names):
        return found
    truths = [TRUTHS[category_key(name)] for name in found.names]
    rarest_first = sorted(zip(found.counts(rows), found.names, truths, strict=True))
    names = {truth: name for _, name, truth in rarest_first}
    return found.recoded(truths, (names[False], names[True]))


def with_positive_last(role: Role, cells: Cells, flag: str = "label") -> Role:
    """Two classes need a positive one. If the values do not plainly say which, the user is asked."""
    if role.operator or len(role.known) != 2 or are_yes_and_no(role.known):
        return role
    keys = tuple(map(category_key, role.known))
    places = positions_among(cells.order, role.known)
    if (places >= 0).all():
        return dataclasses.replace(role, operator="=", values=(role.known[places.argmax()],))
    if keys in [("-1", "1"), ("negative", "positive"), ("neg", "pos")]:
        return role
    first, second = (f"--{flag} '{role.column}={value}'" for value in role.known)
    raise UserError(f"say which class of {role.column!r} is the positive one: give {first} or {second}")


def are_in_order_of_time(names: Sequence[str]) -> bool:
    """Whether the names plainly say so: as 2019, wave 2, 2019-03 and 2019B do, and Q1 2019 or May do not."""
    keys = [category_key(name) for name in names]
    if all(number_in(key) is not None for key in keys):
        return True
    # A letter after a year counts by the alphabet, but an S is a season.
    keys = [re.sub(r"(?<=\d{4})[a-rt-z]$", lambda letter: f" {ord(letter[0])}", key) for key in keys]
    numbers = [re.findall(r"\d+", key) for key in keys]
    have_one_form = len({re.sub(r"\d+", "0", key) for key in keys}) == 1
    year_leads = all(len(parts) == 1 or (parts and len(parts[0]) == 4) for parts in numbers)
    moments = [tuple(map(int, parts)) for parts in numbers]
    return have_one_form and year_leads and moments == sorted(moments)


def intersections(parts: Sequence[Categories]) -> Categories:
    """One category for each combination that occurs."""
    combined = occurring(parts[0])
    for part in parts[1:]:
        known = (combined.codes >= 0) & (part.codes >= 0)
        pairs, codes = np.unique(
            combined.codes[known].astype(np.int64) * len(part.names) + part.codes[known], return_inverse=True
        )
        firsts, seconds = np.divmod(pairs, len(part.names))
        names = [f"{combined.names[a]} & {part.names[b]}" for a, b in zip(firsts, seconds, strict=True)]
        combined = Categories(np.full(len(known), -1, np.int32), tuple(names))
        combined.codes[known] = codes
    return combined


def occurring(categories: Categories) -> Categories:
    """Without the names that no row has."""
    present = categories.counts() > 0
    return categories.recoded(present.cumsum() - 1, list(np.array(categories.names, object)[present]))
