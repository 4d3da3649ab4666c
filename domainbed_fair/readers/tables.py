"""A table and its flags → `Samples`, with an account of what was understood and what was left out."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from domainbed_fair.data.categories import category_key
from domainbed_fair.data.samples import Samples
from domainbed_fair.lib.errors import UserError, listed, plain
from domainbed_fair.lib.job_args import LEAST_ROWS, DataArgs
from domainbed_fair.readers import images, schema
from domainbed_fair.readers.cells import Categories, Cells
from domainbed_fair.readers.deciding import Evidence
from domainbed_fair.readers.flagged import FlaggedTable
from domainbed_fair.readers.roles import Role, readings_of, values_of
from domainbed_fair.readers.survey import weights_of
from domainbed_fair.readers.table import Table
from domainbed_fair.readers.table_folders import FILE_COLUMN, read_tables
from domainbed_fair.readers.table_inputs import DecidedInputs, TableInputs, giveaways, missing_numbers

SENSITIVE_INPUT = "(sensitive group)"


def read_user_table(args: DataArgs) -> Samples:
    """With `--image`, `x` holds each row's path for now; `with_images` decodes them."""
    if not (args.label and args.sensitive and args.domain):
        raise UserError("a table of your own needs --label, --sensitive and --domain")
    specs = args.label, *args.sensitive, *args.domain
    expected = [column for spec in specs for column, _, _ in reversed(readings_of(spec))]
    path = Path(args.dataset)
    table = read_tables(path, expected, args.columns)
    if not path.is_file() and FILE_COLUMN not in map(plain, args.categorical):  # new rows come in other files
        if FILE_COLUMN not in map(plain, [*expected, *args.drop]):
            del table.columns[FILE_COLUMN]
    elif FILE_COLUMN in map(plain, args.domain) and not table.has(FILE_COLUMN):
        raise UserError(
            "--domain file needs a folder of tables, or a pattern in quotes, such as 'states/*.csv'"
        )
    return table_samples(table, args)


def table_samples(table: Table, args: DataArgs, domain_order: Sequence[str] = ()) -> Samples:
    """Every column with no role is an input, unless it cannot be one.

    All rows decide what is returned, which serves `describe`, planning and the splits. A job takes its
    `settled` form, in which no held-out row has had a say.
    """
    if not len(table):
        raise UserError("the table has no rows")
    flagged = FlaggedTable(table, args, domain_order)
    decided_on = functools.partial(_samples, flagged, TableInputs(flagged))
    whole = decided_on(np.arange(len(table)), ())
    notes = tuple(missing_numbers(whole)) if whole.is_table else ()
    caveats = tuple(giveaways(whole)) if whole.is_table else ()

    def with_account(samples: Samples) -> Samples:
        return dataclasses.replace(
            samples, understood=samples.understood + notes, caveats=samples.caveats + caveats
        )

    def reread(train: np.ndarray, test_envs: Sequence[int]) -> Samples:
        samples = decided_on(np.sort(train), test_envs)
        if not (np.array_equal(samples.y, whole.y) and np.array_equal(samples.z, whole.z)):
            raise UserError("the domains write the label or the group in different ways; write them alike")
        return with_account(samples)

    return dataclasses.replace(with_account(whole), reread=reread)


def image_path(folder: Path, text: str) -> Path:
    return folder / text.strip().replace("\\", "/")


def with_images(rows: Samples, folder: Path, size: int) -> Samples:
    paths = [image_path(folder, text) for text in rows.x]
    samples = images.attach(rows, [images.Source(path) if path.is_file() else None for path in paths], size)

    def reread(train: np.ndarray, test_envs: Sequence[int]) -> Samples:
        """The rows with no image are gone, so the table's own are found by their domains."""
        names = rows.settled(np.flatnonzero(np.isin(rows.domain, samples.domain[train])))
        return dataclasses.replace(samples, classes=names.classes, groups=names.groups, schema=names.schema)

    return dataclasses.replace(samples, reread=reread)


def with_sensitive_input(samples: Samples) -> Samples:
    groups = Categories(samples.z, samples.groups)
    codes, column = schema.category_column(SENSITIVE_INPUT, groups, sensitive=True)
    x = np.column_stack([samples.x, codes])
    return dataclasses.replace(samples, x=x, columns=(*samples.columns, column))


def _samples(
    flagged: FlaggedTable, inputs: TableInputs, rows: np.ndarray, test_envs: Sequence[int]
) -> Samples:
    table, domains, evidence = flagged.table, flagged.domains, flagged.evidence(rows)
    numeric, decimal = flagged.numbers(evidence)
    if flagged.image:
        paths = table[flagged.image].values.cast(pa.string()).fill_null("")
        decided = DecidedInputs(np.array(paths.to_pylist(), object), [], [], [], [])
    else:
        decided = inputs.decided_by(evidence, numeric, decimal, test_envs)
    if decimal == ",":
        decided.notes.append("Numbers are read with a decimal comma")

    # Rows are split by their labels and groups, so whole source domains decide how those are read.
    sources = flagged.evidence(np.flatnonzero(domains.counts(rows)[domains.codes]))
    label = _checked(flagged.label, flagged, sources, decimal)
    sensitive = [
        _checked(role, flagged, sources, decimal) if role.operator else role for role in flagged.sensitive
    ]
    classes, groups = flagged.read([label], sources.rows), flagged.read(sensitive, sources.rows)
    if label.operator == "=" and len(label.known) > 2:
        others = [value for value in label.known if value not in label.values]
        decided.notes.append(f"The negative class holds {listed(others)}")
    stored = schema.Schema(
        _without_rare_values(label, sources) if label.operator else label,
        tuple(_without_rare_values(role, sources) for role in sensitive),
        tuple(dataclasses.replace(role, known=()) for role in flagged.homes),
        tuple(decided.inputs),
        _class_values(classes.names, table[label.column], sources.rows, untyped=bool(table.delimiter)),
        decimal,
        table.delimiter,
        flagged.image,
        flagged.weight,
        flagged.unit,
    )
    return Samples(
        decided.x,
        classes.codes,
        groups.codes,
        domains.codes,
        classes.names,
        groups.names,
        domains.names,
        tuple(decided.columns),
        weight=weights_of(table[flagged.weight], flagged.weight, decimal) if flagged.weight else None,
        unit=flagged.units,
        in_order=flagged.in_order,
        understood=(*table.notes, *decided.notes),
        caveats=(*flagged.caveats, *decided.caveats),
        roles={
            "label": str(label),
            "sensitive": [*map(str, sensitive)],
            "domain": [*map(str, flagged.homes)],
            "weight": flagged.weight,
            "unit": flagged.unit,
        },
        schema=stored.to_json(),
    )


def _checked(role: Role, flagged: FlaggedTable, sources: Evidence, decimal: str) -> Role:
    """The role as the sources decide it, if it can read every domain."""
    role = sources.role(role, decimal)
    if not role.compares:
        found = values_of(flagged.table[role.column], sources.rows)
        by_domain = sources.counts_by_domain(found, np.arange(len(flagged.table)))
        for domain, counts in zip(flagged.domains.names, by_domain, strict=True):
            new_rows, value = schema.new_values(found.names, counts, role.known, exact=True)
            schema.refuse_unknown_values(role, new_rows, value, counts.sum(), f" of domain {domain!r}")
    return role


def _without_rare_values(role: Role, sources: Evidence) -> Role:
    if role.compares:
        return role
    found = values_of(sources.columns[role.column], sources.rows)
    common = itertools.compress(found.names, found.counts(sources.rows) >= LEAST_ROWS)
    return dataclasses.replace(role, known=tuple(dict.fromkeys([*common, *role.values])))


def _class_values(classes: Sequence[str], cells: Cells, rows: np.ndarray, untyped: bool) -> tuple[Any, ...]:
    """A class that is one value of the label is that value, in the type that pandas gives the column."""
    names = cells.categories(rows).names
    keys = [category_key(name) for name in names]
    values: Sequence[Any] = cells.spelled(rows).names
    if (untyped or pa.types.is_boolean(cells.values.type)) and set(keys) <= {"true", "false"}:
        values = [key == "true" for key in keys]
    elif pa.types.is_floating(cells.values.type):
        values = [float(key) for key in keys]
    elif (untyped or cells.is_numeric) and all(key.removeprefix("-").isdecimal() for key in keys):
        values = [int(key) for key in keys] if len(set(map(int, keys))) == len(keys) else values
    own = dict(zip(names, values, strict=True))
    return tuple(own.get(name, name) for name in classes)
