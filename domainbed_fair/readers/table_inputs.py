"""The input columns of a table, as some of its rows decide them."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from domainbed_fair.data.categories import positions_among
from domainbed_fair.data.samples import Column, Samples
from domainbed_fair.lib.errors import UserError
from domainbed_fair.lib.job_args import LEAST_ROWS
from domainbed_fair.readers import schema
from domainbed_fair.readers.cells import Categories
from domainbed_fair.readers.deciding import Evidence
from domainbed_fair.readers.flagged import FlaggedTable
from domainbed_fair.readers.numbers import NumberFormat, Numbers, read_numbers
from domainbed_fair.readers.schema import Input

NEW_VALUES_REPORTED = 0.05  # of a held-out domain's rows
GIVEAWAY_ERRORS = 0.05  # of the rows
GIVEAWAY_ERRORS_LEFT = 1 / 3  # of the majority predictor's errors
GIVEAWAY_ROWS = 20_000


class DecidedInputs(NamedTuple):
    x: np.ndarray
    inputs: list[Input]
    columns: list[Column]
    notes: list[str]
    caveats: list[str]


class TableInputs:
    """Jobs nearly always decide alike, so each reading of a column is made once and they share one `x`."""

    def __init__(self, flagged: FlaggedTable) -> None:
        self.flagged, self.cells, self.domains = flagged, flagged.table.columns, flagged.domains
        self._numbers: dict[tuple[str, NumberFormat], Numbers] = {}
        self._first: DecidedInputs | None = None

    def decided_by(
        self, evidence: Evidence, numeric: set[str], decimal: str, test_envs: Sequence[int]
    ) -> DecidedInputs:
        decided = DecidedInputs(np.empty(0), [], [], [], [])
        for name in self.flagged.candidates:
            named_by_a_flag = name in self.flagged.numeric or name in self.flagged.categorical
            if not named_by_a_flag and (reason := evidence.why_no_input(name, name in numeric)):
                decided.notes.append(f"Left out {name!r}: {reason}")
                continue
            if name in numeric:
                column = Input(name, evidence.number_format(name, decimal))
            else:
                column = evidence.categorical(name, expects_new=named_by_a_flag)
            missing, na_is_a_name = self.flagged.missing[name], self.cells[name].na_is_a_name
            decided.inputs.append(dataclasses.replace(column, missing=missing, na_is_a_name=na_is_a_name))
        if not decided.inputs:
            raise UserError("no column is left to serve as an input. " + ". ".join(decided.notes))
        values = [
            self._add_numbers(decided, column.name, column.number)
            if column.number
            else self._add_categories(decided, column, evidence, test_envs)
            for column in decided.inputs
        ]
        if self._first and _layout(self._first) == _layout(decided):
            return decided._replace(x=self._first.x)
        decided = decided._replace(x=np.stack(values, 1))
        if self._first is None:
            self._first = decided
            for key, stored in zip(_layout(decided), decided.x.T, strict=True):
                if key in self._numbers:  # so that they are held once
                    self._numbers[key] = self._numbers[key]._replace(values=stored)
        return decided

    def _add_numbers(self, decided: DecidedInputs, name: str, form: NumberFormat) -> np.ndarray:
        if (name, form) not in self._numbers:
            numbers = read_numbers(self.cells[name], name, form)
            for env in np.unique(self.domains.codes[np.concatenate([numbers.words, numbers.misfits])]):
                place = f" of domain {self.domains.names[env]!r}"
                schema.refuse_many_unread(name, self.cells[name], numbers, self.domains.codes == env, place)
            self._numbers[name, form] = numbers._replace(values=schema.stored_numbers(numbers))
            pa.default_memory_pool().release_unused()
        values, words, misfits = self._numbers[name, form]
        decided.columns.append(Column(name))
        if unread := len(words) + len(misfits):
            decided.caveats.append(f"{unread:,} cells of {name!r} are no numbers, and count as missing")
        return values

    def _add_categories(
        self, decided: DecidedInputs, column: Input, evidence: Evidence, test_envs: Sequence[int]
    ) -> np.ndarray:
        found = self.cells[column.name].categories(evidence.rows)
        counts = found.counts(evidence.rows)
        if rare := np.count_nonzero((counts > 0) & (counts < LEAST_ROWS)):
            decided.notes.append(
                f"{column.name!r}: {rare:,} or more values have under {LEAST_ROWS} training rows, "
                "and share one input"
            )
        with_missing = found.with_missing() if (found.codes < 0).any() else found
        if test_envs and not (seen := with_missing.counts(evidence.rows) > 0).all():
            decided.caveats.extend(self._new_categories(column, with_missing, seen, test_envs))
        codes, stored = schema.category_column(column.name, found)
        decided.columns.append(stored)
        return codes

    def _new_categories(
        self, column: Input, found: Categories, seen: np.ndarray, test_envs: Sequence[int]
    ) -> Iterator[str]:
        """Refuse a held-out domain that seems to spell the categories its own way, and report any other."""
        known, unseen = (list(itertools.compress(found.names, side)) for side in (seen, ~seen))
        counts = self.flagged.evidence(np.arange(len(found.codes))).counts_by_domain(found)[:, ~seen]
        sizes, is_new = self.domains.counts(), positions_among(known, unseen) < 0
        affected = False
        for env in test_envs:
            domain, rows = self.domains.names[env], sizes[env]
            new_counts = np.where(is_new, counts[env], 0)
            new_rows, value = int(new_counts.sum()), unseen[new_counts.argmax()]
            schema.refuse_many_new(column, new_rows, value, rows, f" of domain {domain!r}")
            affected |= new_rows > max(schema.FEW_CELLS, NEW_VALUES_REPORTED * rows)
        if affected:
            yield f"many held-out rows have values of {column.name!r} that their sources lack"


def missing_numbers(samples: Samples) -> Iterator[str]:
    for column, missing in zip(samples.columns, np.isnan(samples.x).sum(0), strict=True):
        if missing:
            yield f"{column.name!r} lacks a number in {missing:,} rows, which get the sources' median"


def giveaways(samples: Samples) -> Iterator[str]:
    """The columns on which a look-up table, made from the even rows, gets nearly all odd rows right."""
    every = len(samples.y) // GIVEAWAY_ROWS * 2 + 1
    labels = samples.y[::every]
    majority_errors = 1 - np.bincount(labels[1::2]).max() / len(labels[1::2])
    for column, values in zip(samples.columns, samples.x[::every].T, strict=True):
        values = np.nan_to_num(values, nan=-np.inf)
        if column.categories is None:
            values = np.searchsorted(np.unique(values[::2]), values)
        codes = values.astype(np.intp)
        counts = np.zeros((codes.max() + 1, len(samples.classes)))
        np.add.at(counts, (codes[::2], labels[::2]), 1)
        errors = (counts.argmax(1)[codes[1::2]] != labels[1::2]).mean()
        if errors < min(GIVEAWAY_ERRORS, GIVEAWAY_ERRORS_LEFT * majority_errors):
            yield f"{column.name!r} alone gives the label away in {1 - errors:.0%} of rows (see --drop)"


def _layout(decided: DecidedInputs) -> list[tuple]:
    return [(column.name, column.number) for column in decided.inputs]
