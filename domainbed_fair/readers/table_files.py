"""CSV, TSV, Parquet and Excel files, compressed or not, as named columns."""

import bz2
import collections
import contextlib
import csv
import gzip
import io
import lzma
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import charset_normalizer
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet
import python_calamine

from domainbed_fair.lib.errors import UserError, pick, plain
from domainbed_fair.readers import cells

DECOMPRESSORS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".xlsb", ".ods")
ROWS_ABOVE_HEADER = 50


@dataclass
class Table:
    columns: dict[str, pa.ChunkedArray]
    decimal: str = "."
    repeated: set[str] = field(default_factory=set)  # header names of several different columns
    notes: list[str] = field(default_factory=list)

    @classmethod
    def from_frame(cls, frame: Any) -> "Table":
        return _named(
            [str(name) for name in frame.columns], [_as_arrow(column) for _, column in frame.items()]
        )

    def __len__(self) -> int:
        return len(next(iter(self.columns.values()), ()))

    def find(self, name: str) -> str:
        """The header that `name` means."""
        found = pick("column", cells.tidy(name), self.columns)
        if found in self.repeated:
            raise UserError(f"several different columns are called {found!r}; rename all but one")
        return found

    def has(self, name: str) -> bool:
        return plain(name) in map(plain, self.columns)

    def keep_rows(self, kept: np.ndarray) -> None:
        if not kept.all():
            for name in self.columns:
                self.columns[name] = self.columns[name].filter(kept)


def read_table(path: Path, expected: Sequence[str], decimal: str | None = None) -> Table:
    """The header is the early row with most of the `expected` names. Titles above it are skipped."""
    if not path.is_file():
        raise UserError(f"there is no file {path}")
    try:
        with _opened(path) as (file, suffix):
            if suffix in (".parquet", ".pq"):
                stored = pyarrow.parquet.ParquetFile(file).read()
                stored = stored.drop_columns(
                    [name for name in stored.column_names if name.startswith("__index_level_")]
                )
                return _named(stored.column_names, stored.columns)
            if suffix in WORKBOOKS:
                return _read_workbook(file, expected)
            return _read_delimited(file, expected, decimal)
    except (OSError, EOFError, UnicodeError, csv.Error, zipfile.BadZipFile, lzma.LZMAError) as error:
        raise UserError(f"{path.name} cannot be read: {error}") from error
    except (pa.ArrowException, python_calamine.CalamineError) as error:
        raise UserError(f"{path.name} cannot be read: {' '.join(str(error).split())[:300]}") from error


def _as_arrow(series: Any) -> pa.ChunkedArray:
    """What is neither a number nor a date becomes text: mixed values, categories, intervals."""
    if hasattr(series, "sparse"):
        series = series.sparse.to_dense()
    return pa.chunked_array(pa.array(series if series.dtype.kind in "biufmM" else series.astype("string")))


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[tuple[IO[bytes], str]]:
    """The uncompressed bytes, and the suffix that tells their format."""
    suffix = path.suffix.lower()
    if suffix == ".zip":
        with zipfile.ZipFile(path) as archive:
            members = [m for m in archive.namelist() if not m.endswith("/") and not m.startswith("__MACOSX")]
            if len(members) != 1:
                raise UserError(f"{path.name} holds {len(members)} files; unpack it and name the table")
            with archive.open(members[0]) as file:
                yield file, Path(members[0]).suffix.lower()
    else:
        with DECOMPRESSORS.get(suffix, open)(path, "rb") as file:
            yield file, Path(path.stem).suffix.lower() if suffix in DECOMPRESSORS else suffix


def _read_delimited(file: IO[bytes], expected: Sequence[str], decimal: str | None) -> Table:
    text = io.TextIOWrapper(file, _encoding(file), newline="")
    lines = [line for _ in range(ROWS_ABOVE_HEADER) if (line := text.readline())]
    text.detach().seek(0)
    readings = []
    for delimiter in ",;\t|":
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        readings += [(_header_score(row, expected), -reader.line_num, delimiter, row) for row in reader]
    if not readings:
        raise UserError("the file is empty")
    _, last_line, delimiter, header = max(readings)
    notes_skipped: list[str] = []

    def skip_lines_of_one_cell(row: Any) -> str:
        filled = [cell for cell in row.text.split(delimiter) if cell.strip()]
        notes_skipped.extend(filled[:1])
        return "skip" if len(filled) <= 1 else "error"

    names = [str(index) for index in range(len(header))]
    stored = pyarrow.csv.read_csv(
        file,
        pyarrow.csv.ReadOptions(
            column_names=names,
            skip_rows=-last_line,
            encoding=text.encoding,
            use_threads=False,  # so that errors know their line
            block_size=1 << 24,
        ),
        pyarrow.csv.ParseOptions(
            delimiter=delimiter, newlines_in_values=True, invalid_row_handler=skip_lines_of_one_cell
        ),
        pyarrow.csv.ConvertOptions(
            column_types=dict.fromkeys(names, pa.string()),
            null_values=[""],
            strings_can_be_null=True,
        ),
    )
    table = _without_filler(_named(header, stored.columns))
    table.decimal = decimal or cells.decimal_mark(table.columns, delimiter)
    table.notes += ["Numbers are read with a decimal comma"] * (table.decimal == ",")
    if notes_skipped:
        table.notes.append(
            f"Skipped {len(notes_skipped)} lines of one cell, such as {notes_skipped[0][:60]!r}"
        )
    return table


def _encoding(file: IO[bytes]) -> str:
    """Judged on the first block that is not plain ASCII, so that a large file is never held whole."""
    blocks = iter(lambda: file.read(1 << 20) + file.readline(), b"")
    sample = next((block for block in blocks if not block.isascii() or b"\0" in block), b"")
    file.seek(0)
    sample += b" " * (len(sample) % 2)  # a line of UTF-16 ends one byte short
    known = (
        ["utf_16", "utf_16_le", "utf_16_be"] if sample.count(0) > len(sample) / 10 else ["utf_8", "cp1252"]
    )
    matches = charset_normalizer.from_bytes(sample, cp_isolation=known, threshold=100)
    if not matches:
        raise UserError("the file is not text in UTF-8, UTF-16 or Windows-1252; save it as UTF-8")
    return min(matches, key=lambda match: "utf_8" not in match.could_be_from_charset).encoding


def _read_workbook(file: IO[bytes], expected: Sequence[str]) -> Table:
    workbook = python_calamine.CalamineWorkbook.from_filelike(file)
    sheets = {name: workbook.get_sheet_by_name(name).to_python() for name in workbook.sheet_names}
    headers = {
        name: max(
            (_header_score(row, expected), -index) for index, row in enumerate(rows[:ROWS_ABOVE_HEADER])
        )
        for name, rows in sheets.items()
        if rows
    }
    if not headers:
        raise UserError("the workbook is empty")
    sheet = max(headers, key=lambda name: headers[name][0])
    fitting = [name for name, (score, _) in headers.items() if score[0] == headers[sheet][0][0] > 0]
    if len(fitting) > 1:
        raise UserError(f"the sheets {', '.join(fitting)} all have the columns; save the right one by itself")
    header, *rows = ([_cell_text(cell) for cell in row] for row in sheets[sheet][-headers[sheet][1] :])
    columns = [
        pa.chunked_array([[row[index] or None for row in rows]], pa.string()) for index in range(len(header))
    ]
    return _without_filler(_named(header, columns))


def _cell_text(cell: object) -> str:
    return str(cell).removesuffix(".0") if isinstance(cell, float) else str(cell)


def _header_score(row: Iterable[object], expected: Sequence[str]) -> tuple[int, int]:
    names = [plain(cells.tidy(_cell_text(cell))) for cell in row]
    return len(set(names) & set(map(plain, expected))), sum(map(bool, names))


def _named(header: Sequence[str], columns: Sequence[pa.ChunkedArray]) -> Table:
    table = Table({})
    seen: dict[str, list[str]] = collections.defaultdict(list)
    for index, (name, column) in enumerate(zip(map(cells.tidy, header), columns, strict=True)):
        if pa.types.is_dictionary(column.type) or pa.types.is_large_string(column.type):
            column = column.cast(pa.string())
        twins = seen[name.casefold()]
        if not name and column.null_count == len(column):
            continue
        if name and any(column.equals(table.columns[twin]) for twin in twins):
            table.notes.append(f"Left out a second copy of column {name!r}")
            continue
        if name and twins:
            table.repeated.add(twins[0])
            name = f"{name} ({len(twins) + 1})"
        twins.append(name or f"column {index + 1}")
        table.columns[twins[-1]] = column
    return table


def _without_filler(table: Table) -> Table:
    """Drop blank rows, and the header where it stands again among the data."""
    blank, header = np.ones(len(table), bool), np.ones(len(table), bool)
    for name, column in table.columns.items():
        if blank.any() or header.any():
            trimmed = pc.utf8_trim_whitespace(column).fill_null("")
            blank &= pc.equal(trimmed, "").to_numpy()
            header &= pc.equal(pc.utf8_lower(trimmed), name.lower()).to_numpy()
    table.keep_rows(~(blank | header))
    if skipped := int((blank | header).sum()):
        table.notes.append(f"Skipped {skipped:,} rows that are blank or repeat the header")
    return table
