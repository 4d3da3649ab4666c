"""Cells as numbers: decimal marks, thousands, units, and the cells that are none."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from domainbed_fair.data.categories import TRUTHS, category_key
from domainbed_fair.lib.errors import UserError
from domainbed_fair.readers.cells import MISSING, Cells, tidy

OTHER_MARK = {".": ",", ",": "."}
LEAST_SHARE_THAT_SHOWS_A_MARK = 0.05  # of the cells with a mark; fewer may be strays
_PATTERNS = {
    ".": r"^[+-]?((([1-9]\d{0,2}(,\d{2})*(,\d{3})+|\d+)(\.\d*)?|\.\d+)(e[+-]?\d+)?|inf|infinity)$",
    ",": r"^[+-]?((([1-9]\d{0,2}(\.\d{3})+|\d+)(,\d*)?|,\d+)(e[+-]?\d+)?|inf|infinity)$",
}
_UNIT = r"[$€£¥₹%]|\bUSD\b|\bEUR\b|\bGBP\b"
_SIGN_OF_CODE = {"USD": "$", "EUR": "€", "GBP": "£"}
_COMMON_MISSING = pa.array(["", "NA", "N/A", "?", "null", "NULL", "-", "#N/A"])
_NO_ROWS = np.zeros(0, np.intp)


@dataclass(frozen=True)
class NumberFormat:
    decimal: str = "."
    unit: str = ""  # a currency's sign, or %
    binary: bool = False  # it holds 0 and 1 alone, which some formats write as False and True


class Numbers(NamedTuple):
    values: np.ndarray  # NaN where missing or unreadable
    words: np.ndarray = _NO_ROWS  # the rows with no digit, such as "unknown"
    misfits: np.ndarray = _NO_ROWS  # the rows with digits that fit no format, such as "12 kg"


class Numerals:
    """A column's distinct cells, and under which decimal mark each is a number."""

    def __init__(self, cells: Cells) -> None:
        self.texts, self.positions = cells.spellings
        self.counts = np.bincount(self.positions, minlength=len(self.texts))
        self._normal = pc.utf8_normalize(self.texts, "NFKC")
        bare = pc.replace_substring_regex(self._normal, rf'^[\s"]+|[\s"]+$|\s*({_UNIT})\s*|^#DIV/0!$', "")
        bare = pc.replace_substring_regex(pc.replace_substring(bare, "−", "-"), r"[ '’](\d{3})\b", r"\1")
        self.bare = pc.replace_substring_regex(
            bare, r"^\((.*)\)$|^([\d.,]+)-$", r"-\1\2"
        )  # accountants' minus
        self.fits = {mark: _matches(self.bare, pattern) for mark, pattern in _PATTERNS.items()}
        self.is_number = self.fits["."] | self.fits[","]
        self.has_digits = _matches(self.bare, r"\d")

    def only_under(self, mark: str) -> np.ndarray:
        return self.fits[mark] & ~self.fits[OTHER_MARK[mark]]

    def ambiguous(self, marks: str = ".,") -> np.ndarray:
        """Such as 1.234, which is a fraction under one mark and thousands under the other."""
        return self.fits["."] & self.fits[","] & _matches(self.bare, rf"[{marks}]")

    def is_missing(self) -> np.ndarray:
        return np.array([key in MISSING for key in self.keys_of_words()], bool)

    def keys_of_words(self) -> np.ndarray:
        """None for the cells that are no words."""
        is_word = ~self.has_digits & ~self.is_number
        keys = np.full(len(self.texts), None, object)
        keys[is_word] = [category_key(tidy(word)) for word in self.texts.filter(is_word).to_pylist()]
        return keys

    def units(self) -> np.ndarray:
        found = pc.struct_field(pc.extract_regex(self._normal, f"(?P<unit>{_UNIT})"), "unit").fill_null("")
        for code, sign in _SIGN_OF_CODE.items():
            found = pc.replace_substring(found, code, sign)
        return np.where(self.is_number, found.to_numpy(zero_copy_only=False), "").astype(str)

    def commonest_unit(self) -> str:
        units, kinds = np.unique(self.units(), return_inverse=True)
        return str(units[np.bincount(kinds, self.counts * self.is_number).argmax()])

    def values(self, decimal: str) -> np.ndarray:
        """A cell that fits the other mark alone is read by that one."""
        values = np.full(len(self.texts), np.nan)
        for mark in OTHER_MARK[decimal], decimal:
            digits = pc.replace_substring(self.bare.filter(self.fits[mark]), OTHER_MARK[mark], "")
            values[self.fits[mark]] = pc.cast(pc.replace_substring(digits, ",", "."), pa.float64()).to_numpy()
        return values

    def example(self, chosen: np.ndarray) -> str:
        return self.texts.filter(chosen)[0].as_py().strip()


def read_numbers(cells: Cells, name: str, form: NumberFormat) -> Numbers:
    if pa.types.is_duration(cells.values.type):
        raise UserError(f"column {name!r} holds durations, whose unit would be a guess; give it as numbers")
    if form.unit != "%" and (plain := plain_numbers(cells, form.decimal)) is not None:
        return Numbers(plain)
    numerals = Numerals(cells)
    ambiguous, foreign = numerals.ambiguous(), numerals.only_under(OTHER_MARK[form.decimal])
    if ambiguous.any() and foreign.any():
        raise UserError(
            f"column {name!r} is read with the decimal mark {form.decimal!r} but holds "
            f"{numerals.example(foreign)!r}, so {numerals.example(ambiguous)!r} could be a fraction or "
            "thousands; give the right mark with --decimal, or write the whole column one way"
        )
    values, units, keys = numerals.values(form.decimal), numerals.units(), numerals.keys_of_words()
    values[units == "%"] /= 100
    values[~_in_unit(units, form.unit) & (values != 0)] = np.nan
    if form.binary:
        for word, truth in TRUTHS.items():
            values[keys == word] = truth
    unread, rows = np.isnan(values) & ~numerals.is_missing(), numerals.positions
    words, misfits = unread & ~numerals.has_digits, unread & numerals.has_digits
    return Numbers(values[rows], np.flatnonzero(words[rows]), np.flatnonzero(misfits[rows]))


def plain_numbers(cells: Cells, decimal: str = ".") -> np.ndarray | None:
    """The quick way, for a column in which no pattern needs matching."""
    if cells.is_numeric:
        values = cells.values
        if pa.types.is_float32(values.type):  # by its digits, or 0.3 would lie above 0.3
            values = values.cast(pa.string())
        return values.cast(pa.float64(), safe=False).to_numpy()
    if not cells.is_text:
        return None
    try:
        for part in cells.values[:100], cells.values:  # the first fails at once for most text
            part = pc.ascii_trim_whitespace(part)
            part = pc.if_else(pc.is_in(part, _COMMON_MISSING), None, part)
            if decimal == ",":
                part = pc.replace_substring(pc.replace_substring(part, ".", "?"), ",", ".")
            numbers = pc.cast(part, pa.float64())
    except pa.ArrowInvalid:
        return None
    return numbers.to_numpy()


def decimal_mark(columns: Mapping[str, Cells], expected: str, doubted: str = "") -> str:
    """The mark of these numeric columns: `expected`, unless their cells plainly show the other one.

    A cell such as 1.234 shows nothing. If it holds one of the `doubted` marks and no other cell settles the
    matter, the user is asked.
    """
    texts = {name: cells for name, cells in columns.items() if cells.is_text}
    point_is_sure = expected == "." and "." not in doubted
    if point_is_sure and all(plain_numbers(cells) is not None for cells in texts.values()):
        return expected
    numerals = {name: Numerals(cells) for name, cells in texts.items()}
    other = OTHER_MARK[expected]
    for_expected, for_other = (
        {name: found.counts[found.only_under(mark)].sum() for name, found in numerals.items()}
        for mark in (expected, other)
    )
    open_cells = {name: found.counts[found.ambiguous()].sum() for name, found in numerals.items()}
    if not any(open_cells.values()):
        return other if sum(for_other.values()) > sum(for_expected.values()) else expected
    if not any(for_other.values()):
        doubts = doubted and any(found.ambiguous(doubted).any() for found in numerals.values())
        if any(for_expected.values()) or not doubts:
            return expected
    elif not any(for_expected.values()):
        witnesses = {
            name
            for name, cells in for_other.items()
            if cells > LEAST_SHARE_THAT_SHOWS_A_MARK * (cells + open_cells[name])
        }
        # One column, which may hold lists such as 1,2, does not speak for the others.
        if len(witnesses) > 1 or all(name in witnesses for name, cells in open_cells.items() if cells):
            return other
    name = max(open_cells, key=lambda name: open_cells[name])
    raise UserError(
        f"{numerals[name].example(numerals[name].ambiguous())!r} in column {name!r} could be a fraction or "
        "thousands; say which with --decimal . or ,"
    )


def _in_unit(units: np.ndarray, unit: str) -> np.ndarray:
    """An amount is the same with or without its currency's sign. 5.2 and 5.2% may be the same, or not."""
    if unit == "%":
        return units == "%"
    currencies = set(units) - {"", "%"}
    if not unit and len(currencies) == 1:
        unit = currencies.pop()
    return (units == unit) | (units == "")


def _matches(texts: pa.Array, pattern: str) -> np.ndarray:
    return pc.match_substring_regex(texts, pattern, ignore_case=True).to_numpy(zero_copy_only=False)
