"""Applying a model's schema to new rows. Nothing about a column is decided again."""

import dataclasses
import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from domainbed_fair.data.categories import positions_among
from domainbed_fair.data.encoding import Categorical, TableEncoding
from domainbed_fair.data.samples import Column
from domainbed_fair.lib.errors import UserError
from domainbed_fair.lib.job_args import DataArgs
from domainbed_fair.readers import schema
from domainbed_fair.readers.cells import Categories, Cells
from domainbed_fair.readers.deciding import Evidence
from domainbed_fair.readers.numbers import NumberFormat, decimal_mark, read_numbers
from domainbed_fair.readers.roles import Role, intersections, readings_of, values_of
from domainbed_fair.readers.schema import Input, Schema
from domainbed_fair.readers.survey import weights_of
from domainbed_fair.readers.table import Table

log = logging.getLogger(__name__)

USUAL_MARKS = {",": ".", ";": ","}  # by delimiter


class NewRows:
    def __init__(self, table: Table, stored: Schema, flags: DataArgs) -> None:
        self.table, self.schema = table, stored
        names = [column.name for column in stored.inputs]
        table.repeated -= {name for name in table.repeated if f"{name} (2)" in names}  # as in training
        if absent := [name for name in names if not table.has(name)]:
            raise UserError(f"the input lacks the model's columns {', '.join(map(repr, absent))}")
        self.missing = table.missing_codes(flags.na_values)
        self.open_columns = set(map(table.find, flags.categorical))
        self.decimal = flags.decimal or self._decimal_mark()

    def inputs(self, encoding: TableEncoding) -> tuple[np.ndarray, tuple[Column, ...]]:
        """The rows in the form that `Samples` stores."""
        known = {column.name: column for column in encoding.categorical}
        found = [
            (self._numbers(column, column.number), Column(column.name))
            if column.number
            else self._categories(column, known[column.name])
            for column in self.schema.inputs
        ]
        for column in (column for column in encoding.categorical if column.sensitive):
            if (groups := self.groups()) is None:
                raise UserError(f"the model reads the group, so it needs {self.schema.sensitive[0].column!r}")
            self._report_new(
                Input(self.schema.sensitive[0].column, new_share=schema.MOST_NEW_VALUES), groups, column
            )
            found.append(schema.category_column(column.name, groups, sensitive=True))
        values, columns = zip(*found, strict=True)
        return np.stack(values, 1), columns

    def labels(self, classes: Sequence[str]) -> np.ndarray | None:
        """Each row's class, or -1. None if the table has no label."""
        role = self.schema.label
        if not self.table.has(role.column):
            return None
        if role.operator:
            return self._read(role).codes
        found = self._read(dataclasses.replace(role, known=tuple(classes), new_share=0.0))
        return found.recoded(positions_among(classes, found.names), classes).codes

    def groups(self) -> Categories | None:
        return self._intersections(self.schema.sensitive)

    def domains(self) -> Categories | None:
        return self._intersections(self.schema.domain)

    def weights(self) -> np.ndarray | None:
        """None if no row has one, as where new rows come from no survey."""
        name = self.schema.weight
        return weights_of(self.table[name], name, self.decimal) if name and self._is_filled(name) else None

    def units(self) -> np.ndarray | None:
        """A row with no unit is one of its own."""
        name = self.schema.unit
        if not (name and self._is_filled(name)):
            return None
        codes = self.table[name].categories().codes
        return np.where(codes < 0, -1 - np.arange(len(codes)), codes)

    def _is_filled(self, name: str) -> bool:
        return self.table.has(name) and self.table[name].values.null_count < len(self.table)

    def _intersections(self, roles: Sequence[Role]) -> Categories | None:
        if not roles or not all(self.table.has(role.column) for role in roles):
            return None
        return intersections([self._read(role) for role in roles])

    def _read(self, role: Role) -> Categories:
        cells = self._cells(role.column, role.missing, role.na_is_a_name)
        if not role.compares and role.new_share < 1:
            found = values_of(cells)
            new_rows, value = schema.new_values(found.names, found.counts(), role.known)
            schema.refuse_unknown_values(role, new_rows, value, len(cells), "")
        number = dataclasses.replace(role.number, decimal=self.decimal)
        return dataclasses.replace(role, number=number).read(cells)

    def _cells(self, name: str, missing: Sequence[str], na_is_a_name: bool = False) -> Cells:
        cells = self.table[name].without([*missing, *self.missing[self.table.find(name)]])
        return dataclasses.replace(cells, na_is_a_name=na_is_a_name)

    def _decimal_mark(self) -> str:
        """The schema's, unless the file plainly has the other. Another delimiter alone only raises doubt."""
        stored, delimiter = self.schema, self.table.delimiter
        roles = (role for role in (stored.label, *stored.sensitive, *stored.domain) if role.compares)
        names = [column.name for column in stored.inputs if column.number]
        names += [role.column for role in roles if self.table.has(role.column)]
        suggests_other = USUAL_MARKS.get(delimiter, stored.decimal) != stored.decimal
        doubted = ".," if suggests_other and delimiter != stored.delimiter else ""
        return decimal_mark({name: self.table[name] for name in names}, stored.decimal, doubted)

    def _numbers(self, column: Input, form: NumberFormat) -> np.ndarray:
        cells = self._cells(column.name, column.missing)
        numbers = read_numbers(cells, column.name, dataclasses.replace(form, decimal=self.decimal))
        schema.refuse_many_unread(column.name, cells, numbers, np.ones(len(cells), bool), "")
        if len(unread := np.concatenate([numbers.words, numbers.misfits])):
            example = cells.values[int(unread[0])].as_py()
            log.warning("%r has %d cells that are no numbers, such as %r", column.name, len(unread), example)
        if missing := np.isnan(numbers.values).sum():
            log.warning("%r lacks a number in %d rows, which get the training median", column.name, missing)
        return schema.stored_numbers(numbers)

    def _categories(self, column: Input, known: Categorical) -> tuple[np.ndarray, Column]:
        found = self._cells(column.name, column.missing, column.na_is_a_name).categories()
        self._report_new(column, found.with_missing(), known)
        return schema.category_column(column.name, found)

    def _report_new(self, column: Input, found: Categories, known: Categorical) -> None:
        new_rows, value = schema.new_values(found.names, found.counts(), known.categories, known.exact)
        if self.table.find(column.name) not in self.open_columns:
            schema.refuse_many_new(column, new_rows, value, len(self.table), "")
        if new_rows:
            log.warning(
                "%r has values in %d rows that the model does not know, such as %r",
                column.name,
                new_rows,
                value,
            )


def schema_from_rows(
    info: dict[str, Any], encoding: TableEncoding, table: Table, decimal: str | None
) -> Schema:
    """For a model that holds only its columns' kinds, as format 1 does. The table gives their formats."""
    stored, every_row = info["schema"], np.arange(len(table))
    is_table = not stored.get("image") and not info["hparams"].get("freeze_backbone")
    evidence = Evidence(table.columns, every_row, np.zeros_like(every_row))
    numeric = [column.name for column in encoding.numeric if is_table]
    present = [table.find(name) for name in numeric if table.has(name)]
    mark = decimal or evidence.decimal_mark(present, table.delimiter)

    def number(name: str) -> NumberFormat:
        return evidence.number_format(table.find(name), mark) if table.has(name) else NumberFormat()

    def role(spec: str) -> Role:
        if not any(table.has(column) for column, _, _ in readings_of(spec)):
            return Role(spec)
        parsed = Role.parse(spec, table)
        if parsed.compares:
            return dataclasses.replace(parsed, number=number(parsed.column))
        return parsed.among(table[parsed.column], must_occur=False)

    inputs = [Input(name, number(name), missing=("inf", "-inf")) for name in numeric]
    inputs += [Input(column.name) for column in encoding.categorical if not column.sensitive]
    sensitive = tuple(map(role, stored.get("sensitive", ())))
    return Schema(
        role(stored.get("label", "")),
        sensitive,
        (),
        tuple(inputs),
        tuple(info["classes"]),
        mark,
        table.delimiter,
    )
