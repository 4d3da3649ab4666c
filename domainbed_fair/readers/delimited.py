"""CSV, TSV and other delimited text."""

import contextlib
import csv
import io
import itertools
from collections.abc import Iterator, Sequence
from typing import IO, Any

import charset_normalizer
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from domainbed_fair.lib.errors import UserError, plain
from domainbed_fair.readers.cells import Cells, tidy
from domainbed_fair.readers.table import (
    HEADER_SEARCH_ROWS,
    Table,
    header_score,
    require_header,
    require_width,
)

DELIMITERS = ",;\t|"
csv.field_size_limit(2**31 - 1)  # under a wrong delimiter, a wide table's whole line is one field


def read_delimited(
    file: IO[bytes], expected: Sequence[str], columns: Sequence[str], every_row: bool, only_expected: bool
) -> Table:
    encoding = _encoding(file)
    with _lines(file, encoding) as text:
        lines = list(itertools.islice(text, HEADER_SEARCH_ROWS))
    if not any(line.strip() for line in lines):
        raise UserError("the file is empty")
    delimiter, skipped, header = _first_full_row(lines, columns) if columns else _header_row(lines, expected)
    short_lines: list[Any] = []

    def skip_lines_of_one_cell(row: Any) -> str:
        short_lines.append(row)
        return "skip" if sum(bool(cell.strip()) for cell in row.text.split(delimiter)) <= 1 else "error"

    def check_lines() -> None:
        with _lines(file, encoding) as text:
            _check_lines(text, delimiter, skipped, len(header))

    names = [str(index) for index in range(len(header))]
    wanted = set(map(plain, expected))
    read = [index for index, name in enumerate(header) if not only_expected or plain(tidy(name)) in wanted]
    file.seek(0)
    try:
        stored = pyarrow.csv.read_csv(
            file,
            pyarrow.csv.ReadOptions(
                column_names=names,
                skip_rows=skipped,
                encoding=encoding,
                use_threads=False,  # so that short lines know their place
                block_size=1 << 24,
            ),
            pyarrow.csv.ParseOptions(
                delimiter=delimiter,
                newlines_in_values=True,
                ignore_empty_lines=len(header) > 1,
                invalid_row_handler=skip_lines_of_one_cell,
            ),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.string()),
                null_values=[""],
                strings_can_be_null=True,
                include_columns=[names[index] for index in read],
            ),
        )
    except pa.ArrowInvalid:
        check_lines()
        raise
    if any(map(_has_line_breaks, stored.columns)) or any("\n" in row.text for row in short_lines):
        check_lines()
    if every_row and short_lines:
        stored = _with_short_lines(stored, short_lines, delimiter, skipped)
    table = Table.of(
        [header[index] for index in read], [Cells(values) for values in stored.columns], delimiter
    )
    if not every_row and (notes := sum(bool(row.text.strip(f"{delimiter} \t")) for row in short_lines)):
        table.notes.append(f"Skipped {notes:,} lines of one cell")
    _drop_filler(table, every_row)
    return table


@contextlib.contextmanager
def _lines(file: IO[bytes], encoding: str) -> Iterator[Iterator[str]]:
    file.seek(0)
    text = io.TextIOWrapper(file, encoding, newline="")
    try:
        yield iter(text.readline, "")
    finally:
        text.detach()  # or it would close the file


def _encoding(file: IO[bytes]) -> str:
    """Judged on the first block that is not plain ASCII, so that a large file is never held whole."""
    blocks = iter(lambda: file.read(1 << 20) + file.readline(), b"")
    sample = next((block for block in blocks if not block.isascii() or b"\0" in block), b"")
    sample += b" " * (len(sample) % 2)  # a line of UTF-16 ends one byte short
    known = (
        ["utf_16", "utf_16_le", "utf_16_be"] if sample.count(0) > len(sample) / 10 else ["utf_8", "cp1252"]
    )
    matches = charset_normalizer.from_bytes(sample, cp_isolation=known, threshold=100)
    if not matches:
        raise UserError("the file is not text in UTF-8, UTF-16 or Windows-1252; save it as UTF-8")
    return min(matches, key=lambda match: "utf_8" not in match.could_be_from_charset).encoding


def _early_rows(lines: list[str]) -> Iterator[tuple[str, int, list[str]]]:
    """Under each delimiter, each row and the number of its last line."""
    for delimiter in DELIMITERS:
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        for row in reader:
            yield delimiter, reader.line_num, row


def _header_row(lines: list[str], expected: Sequence[str]) -> tuple[str, int, list[str]]:
    """The delimiter, the lines up to the data, and the earliest row with the most of the expected names."""
    wanted = set(map(plain, expected))
    best = max(_early_rows(lines), key=lambda found: (header_score(found[2], wanted), -found[1]))
    require_header(header_score(best[2], wanted), expected)
    return best


def _first_full_row(lines: list[str], columns: Sequence[str]) -> tuple[str, int, list[str]]:
    """The same for a file with no header."""
    delimiter, line, row = max(
        _early_rows(lines), key=lambda found: (len(found[2]) == len(columns), len(found[2]), -found[1])
    )
    require_width(columns, len(row))
    titles = itertools.takewhile(lambda text: delimiter not in text, lines[: line - 1])
    return delimiter, len(list(titles)), list(columns)


def _has_line_breaks(values: pa.ChunkedArray) -> bool:
    characters = (np.frombuffer(chunk.buffers()[2] or b"", np.uint8) for chunk in values.chunks)
    return any(((part == ord("\n")) | (part == ord("\r"))).any() for part in characters)


def _check_lines(lines: Iterator[str], delimiter: str, skipped: int, width: int) -> None:
    """Name the line with a wrong number of cells, or with a quote that swallows the rows after it."""
    lines, again = itertools.tee(itertools.islice(lines, skipped, None))
    reader, before = csv.reader(lines, delimiter=delimiter), 0
    for row in reader:
        own_lines = [line for line in itertools.islice(again, reader.line_num - before) if line.strip()]
        whole_rows = sum(line.count(delimiter) == width - 1 for line in own_lines)
        number, before = skipped + before + 1, reader.line_num
        if len(own_lines) > 1 and (len(row) != width or whole_rows > len(own_lines) / 2):
            raise UserError(
                f"a quotation mark in line {number} swallows the {len(own_lines) - 1:,} lines after it; "
                "remove it, or save the file with such cells quoted"
            )
        if len(row) != width and sum(bool(cell.strip()) for cell in row) > 1:
            raise UserError(f"line {number} has {len(row)} cells, and the table has {width} columns")


def _with_short_lines(stored: pa.Table, short_lines: list[Any], delimiter: str, skipped: int) -> pa.Table:
    """A line such as an id alone is a row whose other cells are empty. A line of spaces is no row."""
    places = np.array([row.number for row in short_lines]) - skipped - 1 - np.arange(len(short_lines))
    is_row = [bool(row.text.strip(" ")) for row in short_lines]
    rows = csv.reader((row.text for row in itertools.compress(short_lines, is_row)), delimiter=delimiter)
    cells = [dict(zip(stored.column_names, row, strict=False)) for row in rows]
    order = np.insert(np.arange(len(stored)), places[is_row], len(stored) + np.arange(len(cells)))
    return pa.concat_tables([stored, pa.Table.from_pylist(cells, stored.schema)]).take(order)


def _drop_filler(table: Table, every_row: bool) -> None:
    """The header where it stands again among the data and, unless `every_row` counts, blank rows."""
    blank, header = np.full(len(table), not every_row), np.ones(len(table), bool)
    for name, cells in table.columns.items():
        if blank.any() or header.any():
            trimmed = pc.utf8_trim_whitespace(cells.values).fill_null("")
            blank &= pc.equal(trimmed, "").to_numpy()
            header &= pc.equal(pc.utf8_lower(trimmed), tidy(name).lower()).to_numpy()
    table.keep_rows(~(blank | header))
    if skipped := int((blank | header).sum()):
        table.notes.append(f"Skipped {skipped:,} rows that are blank or repeat the header")
