"""A table and its roles → `Samples`, with an account of what was understood and what was left out."""

import dataclasses
import re
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from domainbed_fair.data.samples import Column, Samples
from domainbed_fair.lib.errors import UserError
from domainbed_fair.lib.job_args import DataArgs
from domainbed_fair.readers import cells, images
from domainbed_fair.readers.cells import Categories
from domainbed_fair.readers.roles import Role, intersections, occurring
from domainbed_fair.readers.table_files import Table, read_table

LIMITS = {"classes": 100, "groups": 100, "domains": 100}
MOST_CATEGORIES = 5000
SENSITIVE_INPUT = "(sensitive group)"
MISSING_CATEGORY = "(missing)"
_ID_NAME = re.compile(
    r"(^|[\W_])(?i:id|uuid|key|index|no|nr|number)$|[a-z](Id|ID)$|^(?i:id[\W_]|unnamed|column \d)"
)


def read_user_table(args: DataArgs) -> Samples:
    """With `--image`, `x` holds each row's path for now; `with_images` decodes them."""
    if not (args.label and args.sensitive and args.domain):
        raise UserError("a table of your own needs --label, --sensitive and --domain")
    roles = [Role(spec) for spec in (args.label, *args.sensitive, args.domain)]
    table = read_table(
        Path(args.dataset), [name for role in roles for name in role.possible_columns], args.decimal
    )
    if not len(table):
        raise UserError(f"{Path(args.dataset).name} has no rows")
    for name in {table.find(name) for name in args.drop} - {role.column(table) for role in roles}:
        table.notes.append(f"Left out {name!r}: --drop")
        del table.columns[name]
    return table_samples(table, args.label, args.sensitive, args.domain, image=args.image)


def image_path(folder: Path, text: str) -> Path:
    return folder / text.strip().replace("\\", "/")


def with_images(samples: Samples, folder: Path, size: int) -> Samples:
    paths = [image_path(folder, text) for text in samples.x]
    return images.attach(samples, [images.Source(path) if path.is_file() else None for path in paths], size)


def table_samples(
    table: Table,
    label: str,
    sensitive: Sequence[str],
    domain: str,
    categorical: Collection[str] = (),
    image: str | None = None,
) -> Samples:
    """Every column with no role is an input, unless it cannot be one. This empties `table`."""
    y, group_roles, home = Role(label), [Role(spec) for spec in sensitive], Role(domain)
    with_roles = [role.column(table) for role in (y, *group_roles, home)]
    if len(set(with_roles)) < len(with_roles):
        raise UserError("--label, --sensitive and --domain must name different columns")
    found = {
        "classes": y.read(table),
        "groups": intersections([role.read(table) for role in group_roles]),
        "domains": home.read(table),
    }
    kept = np.ones(len(table), bool)
    for role, categories in zip(("label", "group", "domain"), found.values(), strict=True):
        if lacking := int((kept & (categories.codes < 0)).sum()):
            table.notes.append(f"Dropped {lacking:,} rows with no {role}")
        kept &= categories.codes >= 0
    found = {what: occurring(categories, kept) for what, categories in found.items()}
    for (what, categories), spec in zip(found.items(), (label, " ".join(sensitive), domain), strict=True):
        if not 2 <= len(categories.names) <= LIMITS[what]:
            raise UserError(
                f"{spec!r} gives {len(categories.names):,} {what}; there must be 2 to {LIMITS[what]}"
            )
    for name in with_roles:
        del table.columns[name]
    table.keep_rows(kept)

    classes, groups, domains = found.values()
    columns: tuple[Column, ...]
    if image:
        x, columns = np.array(table.columns[table.find(image)].fill_null("").to_pylist(), object), ()
    else:
        x, columns = _inputs(table, categorical, classes)
    return Samples(
        x,
        classes.codes,
        groups.codes,
        domains.codes,
        classes.names,
        groups.names,
        domains.names,
        columns,
        understood=tuple(table.notes),
        schema={"label": label, "sensitive": list(sensitive), "image": image},
    )


def category_column(name: str, found: Categories) -> tuple[np.ndarray, Column]:
    """Missing is a category of its own."""
    return np.where(found.codes < 0, len(found.names), found.codes), Column(
        name, (*found.names, MISSING_CATEGORY)
    )


def with_sensitive_input(samples: Samples) -> Samples:
    column = Column(SENSITIVE_INPUT, samples.groups, sensitive=True)
    x = np.column_stack([samples.x, samples.z.astype(np.float32)])
    return dataclasses.replace(samples, x=x, columns=(*samples.columns, column))


def _inputs(
    table: Table, categorical: Collection[str], y: Categories
) -> tuple[np.ndarray, tuple[Column, ...]]:
    """Columns go in the order of their names, so that rearranging a file changes no result."""
    values, columns = [], []
    for name in sorted(table.columns, key=str.casefold):
        result = _input(table.columns.pop(name), name, table.decimal, name in categorical)
        pa.default_memory_pool().release_unused()
        if isinstance(result, str):
            table.notes.append(f"Left out {name!r}: {result}")
            continue
        values.append(result[0].astype(np.float32))
        columns.append(result[1])
        if missing := int(np.isnan(values[-1]).sum()):
            table.notes.append(f"{name!r} lacks a number in {missing:,} rows, which get the sources' median")
        if _gives_label_away(values[-1], y, numeric=columns[-1].categories is None):
            table.notes.append(f"Warning: {name!r} alone gives the label away; to leave it out, use --drop")
    if not columns:
        raise UserError("no column is left to serve as an input. " + ". ".join(table.notes))
    return np.stack(values, 1), tuple(columns)


def _input(
    raw: pa.ChunkedArray, name: str, decimal: str, categorical: bool
) -> tuple[np.ndarray, Column] | str:
    """The stored values, or the reason for leaving the column out."""
    if pa.types.is_nested(raw.type) or pa.types.is_binary(raw.type):
        return "its cells are not single values"
    numbers = None if categorical else cells.as_numbers(raw, name, decimal)
    if numbers is not None:
        if np.isnan(numbers).all():
            return "it is empty"
        return "it looks like an id" if _is_id(numbers, name) else (numbers, Column(name))
    filled, distinct = len(raw) - raw.null_count, pc.count_distinct(raw).as_py()
    if cells.are_dates(cells.as_categories(raw.drop_null()[:1000]).names):
        return "it holds dates; give a year or an age as a number instead"
    if distinct > max(filled / 2, 20):
        return "it looks like an id or free text"
    found = cells.as_categories(raw)
    if not found.names:
        return "it is empty"
    if len(found.names) > 50 and np.mean([text.count(" ") for text in found.names]) > 5:
        return "it looks like free text"
    if len(found.names) > MOST_CATEGORIES:
        raise UserError(
            f"column {name!r} has {len(found.names):,} categories, and the limit is {MOST_CATEGORIES:,}; "
            "group them, or leave it out with --drop"
        )
    return category_column(name, found)


def _is_id(numbers: np.ndarray, name: str) -> bool:
    """Whole numbers that never repeat, and are either named like an id or nearly consecutive."""
    numbers = numbers[~np.isnan(numbers)]
    if len(numbers) < 20 or (numbers[:1000] % 1).any():
        return False
    distinct = len(np.unique(numbers))
    if _ID_NAME.search(name):
        return distinct > len(numbers) / 2
    return distinct == len(numbers) and np.ptp(numbers) < 2 * len(numbers)


def _gives_label_away(values: np.ndarray, y: Categories, numeric: bool) -> bool:
    """Whether a look-up table on this column, made from the even rows, gets nearly all odd rows right."""
    every = len(values) // 20_000 * 2 + 1
    values, labels = np.nan_to_num(values[::every], nan=-np.inf), y.codes[::every]
    if numeric:
        values = np.searchsorted(np.unique(values[::2]), values)
    codes = values.astype(np.intp)
    counts = np.zeros((codes.max() + 1, len(y.names)))
    np.add.at(counts, (codes[::2], labels[::2]), 1)
    errors = (counts.argmax(1)[codes[1::2]] != labels[1::2]).sum()
    return bool(errors <= 0.03 * (len(labels[1::2]) - np.bincount(labels[1::2]).max()))
