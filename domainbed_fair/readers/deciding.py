"""Deciding what a column is: from the flags, then the file's own types, then the source training rows."""

import dataclasses
import re
from collections.abc import Collection, Mapping
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from domainbed_fair.data.categories import spell_a_number_twice
from domainbed_fair.lib.errors import UserError
from domainbed_fair.lib.job_args import LEAST_ROWS
from domainbed_fair.readers.cells import Categories, Cells, tidy
from domainbed_fair.readers.numbers import NumberFormat, Numerals, decimal_mark, plain_numbers
from domainbed_fair.readers.roles import Role, values_of
from domainbed_fair.readers.schema import MOST_NEW_VALUES, Input

ROWS_SAMPLED = 5000
MOST_CATEGORIES = 5000
MOST_NUMBERS_AMONG_CATEGORIES = 10  # as in 0, 1, 2, 3+
MOST_OWN_VALUES = 0.05  # of a source's rows; with more, each domain brings categories of its own
REPEATS_EXPECTED = 10  # among a quantity's values, beyond which having none marks an id
FREE_TEXT_CATEGORIES, FREE_TEXT_SPACES = 50, 5
DOUBTED_MARKS = {",": "", "": "", ";": ".,", "\t": ",", "|": ","}  # by delimiter

_ID_NAME = re.compile(
    r"(^|[\W_])(?i:id|uuid|key|no|nr|number)$|[a-z](Id|ID)$|^(?i:id[\W_]|index$|unnamed|column \d)"
)
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATE = re.compile(
    rf"(\d{{1,4}}[-/.]\d{{1,2}}[-/.]\d{{1,4}}|\d{{1,2}}\.?[- ]{_MONTH}[- ,]+\d{{2,4}}"
    rf"|{_MONTH} \d{{1,2}},? \d{{4}})"
    r"([ t,].*)?",
    re.IGNORECASE,
)


class Evidence:
    """The rows that may decide. Nothing here reads any other row."""

    def __init__(self, columns: Mapping[str, Cells], rows: np.ndarray, domain: np.ndarray) -> None:
        self.columns, self.rows, self.domain = columns, rows, domain
        self._sampled = self._marked(rows[:: -(-len(rows) // ROWS_SAMPLED)])
        self._samples: dict[str, Cells] = {}

    def sample(self, name: str) -> Cells:
        if name not in self._samples:
            self._samples[name] = self.columns[name].where(self._sampled)
        return self._samples[name]

    def holds_numbers(self, name: str) -> bool:
        sample = self.sample(name)
        if sample.declared or not sample.is_text:
            return sample.is_numeric and not sample.declared
        if plain_numbers(sample) is not None:
            return not _has_padded_twins(sample)
        numerals = Numerals(sample)
        if not (numbers := numerals.is_number.sum()):
            return False
        others = (~numerals.is_number & ~numerals.is_missing()).sum()
        return not others or numbers > max(others, MOST_NUMBERS_AMONG_CATEGORIES)

    def decimal_mark(self, names: Collection[str], delimiter: str) -> str:
        usual = "," if delimiter == ";" else "."
        return decimal_mark({name: self.sample(name) for name in names}, usual, DOUBTED_MARKS[delimiter])

    def number_format(self, name: str, decimal: str) -> NumberFormat:
        values, unit = plain_numbers(self.sample(name), decimal), ""
        if values is None:
            numerals = Numerals(self.sample(name))
            values, unit = numerals.values(decimal), numerals.commonest_unit()
        return NumberFormat(decimal, unit, bool(np.isin(values[~np.isnan(values)], (0, 1)).all()))

    def why_no_input(self, name: str, numeric: bool) -> str | None:
        sample = self.sample(name)
        if not (sample.is_text or sample.is_numeric or pa.types.is_boolean(sample.values.type)):
            if pa.types.is_temporal(sample.values.type):
                return "it holds dates; give a year or an age as a number instead"
            return "its cells are not single values"
        if self._is_empty(name):
            return "it is empty"
        if numeric:
            return "it looks like an id; --numeric keeps it" if self._is_id(name) else None
        texts = [tidy(text) for text in sample.spellings[0][:200].to_pylist() if text.strip()]
        if not sample.declared and texts and all(map(_DATE.fullmatch, texts)):
            return "it holds dates; give a year or an age as a number instead"
        is_prose = (
            len(texts) > FREE_TEXT_CATEGORIES and np.mean([t.count(" ") for t in texts]) > FREE_TEXT_SPACES
        )
        if is_prose or self._hardly_repeats(name):
            return "it looks like an id or free text; --categorical keeps it"
        return None

    def categorical(self, name: str, expects_new: bool) -> Input:
        found = self.columns[name].categories(self.rows)
        counts = self.counts_by_domain(found)
        totals = counts.sum(0)
        if (categories := np.count_nonzero(totals)) > MOST_CATEGORIES:
            raise UserError(
                f"column {name!r} has {categories:,} categories, and the limit is {MOST_CATEGORIES:,}; "
                "group them, leave it out with --drop, or give it as --unit if it says whose row it is"
            )
        own_rows = np.where(counts == totals, counts, 0).sum(1)
        if expects_new or (own_rows > MOST_OWN_VALUES * counts.sum(1)).any():
            return Input(name)
        return Input(name, new_share=_share_of_new(totals))

    def role(self, role: Role, decimal: str) -> Role:
        """With its number format, or with every value that the sources have."""
        if role.compares:
            return dataclasses.replace(role, number=self.number_format(role.column, decimal))
        found = values_of(self.columns[role.column], self.rows)
        counts = self.counts_by_domain(found)
        chosen = np.isin(role.known, role.values)
        if role.operator:
            if not counts[:, chosen].any():
                raise UserError(f"no row of the source domains has {str(role)!r}")
            # A domain without any named value may be spelling all of them its own way.
            counts = counts[counts[:, chosen].any(1)]
        totals, names = counts.sum(0), np.array(found.names, object)
        has_rare_values = ((totals > 0) & (totals < LEAST_ROWS) & ~chosen).any()
        return dataclasses.replace(
            role,
            values=tuple(names[chosen]),
            known=tuple(names[(totals > 0) | chosen]),
            new_share=_share_of_new(totals) if role.operator and has_rare_values else 0.0,
        )

    def counts_by_domain(self, found: Categories, rows: np.ndarray | None = None) -> np.ndarray:
        """Domains × categories, of the deciding rows unless others are given."""
        rows, width = self.rows if rows is None else rows, len(found.names) + 1
        cells = self.domain[rows].astype(np.intp) * width + found.codes[rows] + 1
        return np.bincount(cells, minlength=(self.domain.max() + 1) * width).reshape(-1, width)[:, 1:]

    @cached_property
    def _deciding(self) -> np.ndarray:
        return self._marked(self.rows)

    def _marked(self, rows: np.ndarray) -> np.ndarray:
        marks = np.zeros(len(self.domain), bool)
        marks[rows] = True
        return marks

    def _is_empty(self, name: str) -> bool:
        def is_empty(cells: Cells) -> bool:
            values = plain_numbers(cells)
            return bool(Numerals(cells).is_missing().all() if values is None else np.isnan(values).all())

        return is_empty(self.sample(name)) and is_empty(self.columns[name].where(self._deciding))

    def _is_id(self, name: str) -> bool:
        """Whole numbers that seldom repeat and are named like an id, or that never repeat though dense."""
        sample = plain_numbers(self.sample(name))
        if sample is None or not np.array_equal(sample, np.round(sample), equal_nan=True):
            return False
        if not _ID_NAME.search(name) and len(np.unique(sample)) < np.isfinite(sample).sum():
            return False
        values = plain_numbers(self.columns[name].where(self._deciding))
        if values is None or len(values := values[np.isfinite(values)]) < LEAST_ROWS:
            return False
        distinct = len(np.unique(values))
        if _ID_NAME.search(name):
            return distinct > len(values) / 2
        return distinct == len(values) and len(values) ** 2 / (2 * np.ptp(values)) > REPEATS_EXPECTED

    def _hardly_repeats(self, name: str) -> bool:
        def hardly_repeats(cells: Cells) -> bool:
            return len(cells.values.unique()) > max((len(cells) - cells.values.null_count) / 2, LEAST_ROWS)

        return hardly_repeats(self.sample(name)) and hardly_repeats(self.columns[name].where(self._deciding))


def _has_padded_twins(sample: Cells) -> bool:
    """Read as numbers, the codes 0731 and 731 would become one."""
    texts = sample.spellings[0]
    if not pc.any(pc.match_substring_regex(texts, r"^\s*0\d+\s*$")).as_py():
        return False
    return spell_a_number_twice(text for text in map(tidy, texts.to_pylist()) if text.isdecimal())


def _share_of_new(totals: np.ndarray) -> float:
    rare_share = totals[totals < LEAST_ROWS].sum() / max(totals.sum(), 1)
    return min(round(float(rare_share), 2) + MOST_NEW_VALUES, 1.0)
