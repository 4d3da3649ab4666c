"""One column of a table, and its cells as categories."""

import dataclasses
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from domainbed_fair.data.categories import category_key, number_in
from domainbed_fair.data.samples import MISSING_CATEGORY

MISSING = frozenset(
    ["", "na", "n/a", "n.a", "nan", "null", "<na>", "?", "-", "--", "–", "—"]
    + ["#n/a", "#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!"]  # a spreadsheet's errors
)


class Categories(NamedTuple):
    """Each row's position in `names`, or -1 where it is missing."""

    codes: np.ndarray
    names: tuple[str, ...]

    def recoded(self, new_codes: Sequence[int] | np.ndarray, names: Sequence[str]) -> Categories:
        """With each category given a new code. Missing stays missing."""
        return Categories(np.array([*new_codes, -1], np.int32)[self.codes], tuple(names))

    def with_missing(self) -> Categories:
        """With missing as the last category."""
        return Categories(
            np.where(self.codes < 0, len(self.names), self.codes), (*self.names, MISSING_CATEGORY)
        )

    def counts(self, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        return np.bincount(self.codes[rows] + 1, minlength=len(self.names) + 1)[1:]


@dataclass(frozen=True, eq=False)
class Cells:
    """Text, or the numbers, truth values or dates of a file that has types."""

    values: pa.ChunkedArray
    declared: bool = False  # as categories, by the file or by a flag
    order: tuple[str, ...] = ()  # of the categories, if the file gives one
    na_is_a_name: bool = False  # as for Namibia, or North America

    def __len__(self) -> int:
        return len(self.values)

    @property
    def is_text(self) -> bool:
        return pa.types.is_string(self.values.type)

    @property
    def is_numeric(self) -> bool:
        kind = self.values.type
        return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)

    def where(self, kept: np.ndarray) -> Cells:
        return self if kept.all() else dataclasses.replace(self, values=self.values.filter(kept))

    def without(self, codes: Sequence[str]) -> Cells:
        """With the cells that hold a missing-value code emptied."""
        if not codes or not (self.is_text or self.is_numeric):
            return self
        keys = [re.escape(category_key(tidy(code))) for code in codes]
        pattern = rf'^[\s"]*({"|".join(keys)})([.,]0{{0,2}})?[\s"]*$'
        coded = pc.match_substring_regex(self.values.cast(pa.string()), pattern, ignore_case=True)
        return dataclasses.replace(self, values=pc.if_else(coded, None, self.values))

    @cached_property
    def spellings(self) -> tuple[pa.Array, np.ndarray]:
        """The distinct cells as text, and each row's position among them."""
        encoded = self.values.dictionary_encode(null_encoding="encode").combine_chunks()
        texts = encoded.dictionary.cast(pa.string()).fill_null("")
        if pa.types.is_floating(self.values.type):  # Arrow writes a long code as 1.2345e+11
            texts = pa.array([text and cell_text(float(text)) for text in texts.to_pylist()], pa.string())
        return texts, encoded.indices.to_numpy()

    def categories(self, rows: np.ndarray | slice = slice(None)) -> Categories:
        """Each is named by its commonest spelling among `rows`."""
        spelled = self.spelled(rows)
        return Categories(spelled.codes, tuple(map(category_name, spelled.names)))

    def spelled(self, rows: np.ndarray | slice = slice(None)) -> Categories:
        """The same, with names exactly as the file has them."""
        texts, positions = self.spellings
        code_of_spelling, codes = self._codes
        counts = np.bincount(positions[rows], minlength=len(texts))
        rarest_first = sorted(zip(counts.tolist(), texts.to_pylist(), code_of_spelling, strict=True))
        names = {code: text for _, text, code in rarest_first if code >= 0}
        return Categories(codes, tuple(names[code] for code in range(len(names))))

    @cached_property
    def _codes(self) -> tuple[list[int], np.ndarray]:
        """Of each spelling, and of each row. Spaces and letter case make no category of their own."""
        texts, positions = self.spellings
        keys = [category_key(tidy(text)) for text in texts.to_pylist()]
        missing = MISSING - {"na"} if self.na_is_a_name else MISSING
        code_of = {key: code for code, key in enumerate(sorted(set(keys) - missing, key=_numbers_first))}
        code_of_spelling = [code_of.get(key, -1) for key in keys]
        return code_of_spelling, np.array(code_of_spelling, np.int32)[positions]


def tidy(text: str) -> str:
    """Without stray spaces, invisible characters, or full-width forms of letters."""
    visible = re.sub(r"[\x00-\x08\x0e-\x1f\u200b\ufeff]", "", unicodedata.normalize("NFKC", text))
    return re.sub(r'^"(.*)"$', r"\1", " ".join(visible.split()))  # a reader keeps quotes that follow a space


def category_name(spelling: str) -> str:
    key = category_key(tidy(spelling))
    return tidy(spelling) if number_in(key) is None else key


def cell_text(cell: Any) -> str:
    """A workbook's or a DataFrame's cell, for a column that mixes numbers with text."""
    if not isinstance(cell, float):
        return str(cell)
    if cell.is_integer():
        return str(int(cell))
    looks_like_thousands = re.fullmatch(r"-?[1-9]\d{0,2}\.\d{3}", str(cell))
    return f"{cell}0" if looks_like_thousands else str(cell)


def _numbers_first(key: str) -> tuple[float, str]:
    number = number_in(key)
    return (np.inf if number is None else number), key
