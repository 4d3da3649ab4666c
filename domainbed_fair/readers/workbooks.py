"""Excel and OpenDocument workbooks."""

import itertools
import zipfile
from collections.abc import Sequence
from typing import IO, Any

import pyarrow as pa
import python_calamine

from domainbed_fair.lib.errors import UserError, plain
from domainbed_fair.readers.cells import Cells, cell_text
from domainbed_fair.readers.table import (
    HEADER_SEARCH_ROWS,
    Table,
    header_score,
    require_header,
    require_width,
)

Rows = list[list[Any]]


def read_workbook(
    file: IO[bytes], suffix: str, expected: Sequence[str], columns: Sequence[str], every_row: bool
) -> Table:
    knows_merges = suffix != ".ods"
    if not knows_merges and b"number-rows-spanned" in zipfile.ZipFile(file).read("content.xml"):
        raise UserError("the sheet has merged cells, which can be read from .xlsx only; save it as that")
    file.seek(0)
    workbook = python_calamine.CalamineWorkbook.from_filelike(file)
    sheets = {
        name: sheet
        for name in workbook.sheet_names
        if (sheet := workbook.get_sheet_by_name(name, load_merged_cells=knows_merges)).start
    }
    if not sheets:
        raise UserError("the workbook is empty")
    name, above = (_only(list(sheets)), -1) if columns else _header_place(sheets, expected)
    rows = sheets[name].to_python()
    header = list(columns or map(cell_text, rows[above]))
    require_width(header, len(rows[0]))
    if knows_merges:
        _fill_merged(rows, sheets[name], above + 1)
    rows = [row for row in rows[above + 1 :] if list(map(cell_text, row)) != header]
    if not every_row:
        rows = [row for row in rows if any(cell != "" for cell in row)]
    return Table.of(header, [_cells([row[index] for row in rows]) for index in range(len(header))])


def _header_place(sheets: dict[str, Any], expected: Sequence[str]) -> tuple[str, int]:
    """The sheet, and its earliest row, with the most of the expected names."""
    wanted = set(map(plain, expected))
    scores = {
        name: [header_score(map(cell_text, row), wanted) for row in sheet.to_python(nrows=HEADER_SEARCH_ROWS)]
        for name, sheet in sheets.items()
    }
    best = max(max(rows) for rows in scores.values())
    require_header(best, expected)
    name = _only([name for name, rows in scores.items() if max(rows)[0] == best[0]])
    return name, scores[name].index(best)


def _only(fitting: list[str]) -> str:
    if len(fitting) > 1:
        raise UserError(f"the sheets {', '.join(fitting)} all have the columns; save the right one by itself")
    return fitting[0]


def _fill_merged(rows: Rows, sheet: Any, first_data_row: int) -> None:
    """Only the first cell of a merged block holds its value."""
    top, left = sheet.start
    for (first_row, first_column), (last_row, last_column) in sheet.merged_cell_ranges:
        down = range(len(rows))[first_row - top : last_row - top + 1]
        across = range(len(rows[0]))[first_column - left : last_column - left + 1]
        if down and down[0] >= first_data_row and len(across) < len(rows[0]):  # a whole row is a heading
            for row, column in itertools.product(down, across):
                rows[row][column] = rows[down[0]][across[0]]


def _cells(cells: list[Any]) -> Cells:
    cells = [None if cell == "" else cell for cell in cells]
    filled = [cell for cell in cells if cell is not None]
    if not filled or not all(type(cell) in (int, float) for cell in filled):
        return Cells(
            pa.chunked_array([[cell if cell is None else cell_text(cell) for cell in cells]], pa.string())
        )
    if all(cell % 1 == 0 and abs(cell) < 2**53 for cell in filled):
        return Cells(pa.chunked_array([cells], pa.float64()).cast(pa.int64()))
    return Cells(pa.chunked_array([cells], pa.float64()))
