"""A folder or a glob of tables as one table, with each file's stem in the column `file`."""

import glob
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from domainbed_fair.lib import outputs
from domainbed_fair.lib.errors import UserError, listed, plain
from domainbed_fair.readers.cells import Cells
from domainbed_fair.readers.table import Table
from domainbed_fair.readers.table_files import DECOMPRESSORS, PARQUET, STATISTICAL, WORKBOOKS, read_table

FILE_COLUMN = "file"
SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".zip", *WORKBOOKS, *PARQUET, *STATISTICAL)
NO_TABLES = (".", "~$", "readme", "license")  # how the names of hidden files, Office's locks and notes start


def is_pattern(path: Path) -> bool:
    return not path.exists() and glob.escape(str(path)) != str(path)


def files_of(path: Path) -> list[Path]:
    """The one file, those that the pattern matches, or the folder's tables."""
    if is_pattern(path):
        found = [Path(name) for name in glob.glob(str(path), recursive=True)]  # noqa: PTH207
    elif path.is_dir():
        found = [file for file in path.iterdir() if _uncompressed(file).suffix.lower() in SUFFIXES]
    elif path.exists():
        return [path]
    else:
        raise UserError(f"there is no file {path}")
    files = sorted(file for file in found if file.is_file() and not file.name.lower().startswith(NO_TABLES))
    if files:  # an output that was written beside the tables is none of them
        return [file for file in files if not outputs.is_as_written(file)] or files
    raise UserError(f"{path} holds no table" + (", and no data.json of images" if path.is_dir() else ""))


def read_tables(
    path: Path, expected: Sequence[str], columns: Sequence[str] = (), every_row: bool = False
) -> Table:
    """As `read_table`, for whatever `files_of` finds."""
    if (files := files_of(path)) == [path]:
        return read_table(path, expected, columns, every_row)
    stems = [_uncompressed(file).stem for file in files]
    if twins := [file.name for file, stem in zip(files, stems, strict=True) if stems.count(stem) > 1]:
        raise UserError(f"{listed(twins)} may be copies of one table; rename or move all but one")
    expected = [name for name in expected if plain(name) != FILE_COLUMN]
    tables = [read_table(file, expected, columns, every_row) for file in files]
    for file, table in zip(files, tables, strict=True):
        _require_alike(file.name, table, files[0].name, tables[0])
    delimiters = {
        table.delimiter: file.name for file, table in zip(files, tables, strict=True) if table.delimiter
    }
    if len(delimiters) > 1:  # which says that they may write numbers in different ways too
        raise UserError(f"{' and '.join(delimiters.values())} have different separators; save them alike")

    joined = Table({name: _joined([table[name] for table in tables]) for name in tables[0].columns})
    joined.delimiter = next(iter(delimiters), "")
    of_row = np.repeat(np.arange(len(files)), [len(table) for table in tables])
    joined.columns[FILE_COLUMN] = Cells(
        pa.chunked_array([stems]).take(of_row), declared=True, na_is_a_name=True
    )
    joined.notes = [f"Read {len(files):,} files: {listed([file.name for file in files])}"]
    joined.notes += [
        f"{file.name}: {note}" for file, table in zip(files, tables, strict=True) for note in table.notes
    ]
    return joined


def _uncompressed(file: Path) -> Path:
    return file.with_suffix("") if file.suffix.lower() in DECOMPRESSORS else file


def _require_alike(name: str, table: Table, first_name: str, first: Table) -> None:
    if table.has(FILE_COLUMN):
        raise UserError(f"{name} has a column {FILE_COLUMN!r}, which is kept for the files' names; rename it")
    for lacker, its, owner, others in (name, table, first_name, first), (first_name, first, name, table):
        if absent := [repr(column) for column in others.columns if not its.has(column)]:
            raise UserError(f"the files' columns differ: {owner} has {listed(absent)}, and {lacker} has not")


def _joined(parts: Sequence[Cells]) -> Cells:
    """Where the files give a column different types, it is text."""
    kinds = {part.values.type for part in parts}
    kind = kinds.pop() if len(kinds) == 1 else pa.string()
    values = pa.chunked_array([chunk for part in parts for chunk in part.values.cast(kind).chunks], kind)
    orders = {part.order for part in parts}
    return Cells(values, any(part.declared for part in parts), orders.pop() if len(orders) == 1 else ())
