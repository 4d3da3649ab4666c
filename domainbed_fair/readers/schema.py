"""What each column of a table is. It is decided once, stored with the model, and then only applied."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from domainbed_fair.data.categories import positions_among
from domainbed_fair.data.samples import Column
from domainbed_fair.lib.errors import UserError
from domainbed_fair.readers.cells import Categories, Cells, tidy
from domainbed_fair.readers.numbers import NumberFormat, Numbers
from domainbed_fair.readers.roles import Role

FEW_CELLS = 5  # this many unreadable cells are never too many to count as missing, if they hold no digit
MOST_WORDS = 0.05  # of a numeric column's rows
MOST_MISFITS = 0.001  # cells such as "12 kg" or "V57" carry a meaning, so far fewer may be lost
MISFITS_IN_A_SMALL_TABLE = 0.02  # up to FEW_CELLS
MOST_NEW_VALUES = 0.25  # of the rows, beyond the share of rare values in training


@dataclass(frozen=True)
class Input:
    name: str
    number: NumberFormat | None = None  # None for categories
    missing: tuple[str, ...] = ()  # codes from --na_values
    na_is_a_name: bool = False
    new_share: float = 1.0  # of a table's rows, which may hold categories that the model does not know


@dataclass(frozen=True)
class Schema:
    """It names no column that the model does not read, and no value that only a few rows have."""

    label: Role
    sensitive: tuple[Role, ...]
    domain: tuple[Role, ...]
    inputs: tuple[Input, ...]
    class_values: tuple[Any, ...]  # the classes in the label's own type
    decimal: str = "."
    delimiter: str = ""
    image: str | None = None
    weight: str | None = None
    unit: str | None = None

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Schema:
        def rebuilt(kind: type, fields: dict[str, Any]) -> Any:
            fields = {name: tuple(part) if isinstance(part, list) else part for name, part in fields.items()}
            return kind(**fields | {"number": fields["number"] and NumberFormat(**fields["number"])})

        parts = {
            "label": rebuilt(Role, stored["label"]),
            "sensitive": tuple(rebuilt(Role, role) for role in stored["sensitive"]),
            "domain": tuple(rebuilt(Role, role) for role in stored["domain"]),
            "inputs": tuple(rebuilt(Input, column) for column in stored["inputs"]),
            "class_values": tuple(stored["class_values"]),
        }
        return cls(**stored | parts)


def category_column(name: str, found: Categories, sensitive: bool = False) -> tuple[np.ndarray, Column]:
    """The stored values of a categorical input. Missing is a category of its own."""
    codes, names = found.with_missing()
    return codes.astype(np.float32), Column(name, names, sensitive)


def stored_numbers(numbers: Numbers) -> np.ndarray:
    with np.errstate(over="ignore"):  # what is too large for float32 is as good as infinite
        return numbers.values.astype(np.float32)


def refuse_many_unread(name: str, cells: Cells, numbers: Numbers, within: np.ndarray, place: str) -> None:
    """A few cells of a numeric input that are no numbers count as missing. `within` marks the rows judged."""
    rows = int(within.sum())
    most_misfits = max(min(FEW_CELLS, MISFITS_IN_A_SMALL_TABLE * rows), MOST_MISFITS * rows)
    for unread, most in (numbers.misfits, most_misfits), (numbers.words, max(FEW_CELLS, MOST_WORDS * rows)):
        if len(unread := unread[within[unread]]) > most:
            value = tidy(str(cells.values[int(unread[0])]))
            raise UserError(
                f"column {name!r} must hold numbers, written as in its training rows, but {len(unread):,} of "
                f"{rows:,} rows{place} do not, such as {value!r}. Mend them, or give --na_values "
                f"'{name}={value}' if that means missing, or train with --categorical '{name}' if the column "
                "holds codes"
            )


def new_values(
    names: Sequence[str], counts: np.ndarray, known: Sequence[str], exact: bool = False
) -> tuple[int, str]:
    """How many rows hold a value that is not known, and the commonest such value."""
    if not len(names):
        return 0, ""
    new_counts = np.where(positions_among(known, names, exact) < 0, counts, 0)
    return int(new_counts.sum()), names[int(new_counts.argmax())]


def refuse_many_new(column: Input, new_rows: int, value: str, rows: int, place: str) -> None:
    rare = max(column.new_share - MOST_NEW_VALUES, 0)  # these look new too, and in a small batch many may
    if new_rows > max(FEW_CELLS, column.new_share * rows + 3 * (rare * (1 - rare) * rows) ** 0.5):
        raise UserError(
            f"{new_rows:,} of {rows:,} rows{place} hold values of {column.name!r} that the training rows do "
            f"not, such as {value!r}. Spell them as those do, or give --categorical '{column.name}' if they "
            "really are new categories"
        )


def refuse_unknown_values(role: Role, new_rows: int, value: str, rows: int, place: str) -> None:
    """A value of the label or the group that the sources do not have is never taken for another."""
    most = max(FEW_CELLS, role.new_share * rows) if role.new_share else 0
    if new_rows > most:
        listing = f" ({', '.join(role.known)})" if len(role.known) <= 10 else ""
        also_named = f"add it to {str(role)!r} after a comma, " if role.operator else ""
        raise UserError(
            f"{new_rows:,} rows{place} hold values of {role.column!r} that the sources do not, such as "
            f"{value!r}. Spell it as they do{listing}, {also_named}or give --na_values "
            f"'{role.column}={value}' if it means missing"
        )
