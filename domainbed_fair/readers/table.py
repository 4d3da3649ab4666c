"""Named columns, whatever file or DataFrame they came from."""

import collections
import io
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.parquet

from domainbed_fair.lib.errors import UserError, pick, plain
from domainbed_fair.readers.cells import Cells, cell_text, tidy

HEADER_SEARCH_ROWS = 50
NO_HEADER = "If the file has no header, name its columns with --columns"
_ORDER = b"categories"  # marks a Parquet field, since the format keeps the type only for categories of text


@dataclass
class Table:
    columns: dict[str, Cells]
    delimiter: str = ""  # of a text file, which has no types of its own
    repeated: set[str] = field(default_factory=set)  # header names of several different columns
    notes: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, header: Sequence[str], columns: Sequence[Cells], delimiter: str = "") -> Table:
        """Empty columns with no name, and second copies of a column, are left out."""
        table = cls({}, delimiter)
        seen: dict[str, list[str]] = collections.defaultdict(list)
        for index, (name, cells) in enumerate(zip(map(tidy, header), columns, strict=True)):
            twins = seen[name.casefold()]
            if not name and cells.values.null_count == len(cells):
                continue
            if name and any(cells.values.equals(table.columns[twin].values) for twin in twins):
                table.notes.append(f"Left out a second copy of column {name!r}")
                continue
            if name and twins:
                table.repeated.add(twins[0])
                name = f"{name} ({len(twins) + 1})"
            twins.append(name or f"column {index + 1}")
            table.columns[twins[-1]] = cells
        return table

    @classmethod
    def from_frame(cls, frame: Any) -> Table:
        return cls.of([str(name) for name in frame.columns], [_of_series(part) for _, part in frame.items()])

    @classmethod
    def from_arrow(cls, stored: pa.Table) -> Table:
        described = (stored.schema.pandas_metadata or {}).get("columns", [])
        categorical = {column["field_name"] for column in described if column["pandas_type"] == "categorical"}
        header, columns = [], []
        for column, values in zip(stored.schema, stored.columns, strict=True):
            if column.name.startswith("__index_level_"):
                continue
            declared, order = column.name in categorical, []
            if pa.types.is_dictionary(values.type):
                if values.type.ordered and values.num_chunks:
                    order = values.chunk(0).dictionary.to_pylist()
                declared, values = True, values.cast(values.type.value_type)
            if _ORDER in (column.metadata or {}):
                declared, order = True, orjson.loads(column.metadata[_ORDER])
            header.append(column.name)
            columns.append(Cells(_common_type(values), declared, tuple(map(cell_text, order))))
        return cls.of(header, columns)

    def to_parquet(self) -> bytes:
        fields = [
            pa.field(name, cells.values.type, metadata={_ORDER: orjson.dumps(cells.order)})
            if cells.declared
            else pa.field(name, cells.values.type)
            for name, cells in self.columns.items()
        ]
        file = io.BytesIO()
        values = [cells.values for cells in self.columns.values()]
        pyarrow.parquet.write_table(pa.Table.from_arrays(values, schema=pa.schema(fields)), file)
        return file.getvalue()

    def __len__(self) -> int:
        return len(next(iter(self.columns.values()), ()))

    def __getitem__(self, name: str) -> Cells:
        return self.columns[self.find(name)]

    def find(self, name: str) -> str:
        """The header that `name` means."""
        try:
            found = tidy(name) if tidy(name) in self.columns else pick("column", tidy(name), self.columns)
        except UserError as error:
            if self.delimiter and any(header[0].isdigit() for header in self.columns):
                raise UserError(f"{error}. {NO_HEADER}") from None
            raise
        if found in self.repeated:
            raise UserError(f"several different columns are called {found!r}; rename all but one")
        return found

    def has(self, name: str) -> bool:
        return name in self.columns or plain(tidy(name)) in map(plain, self.columns)

    def keep_rows(self, kept: np.ndarray) -> None:
        for name, cells in self.columns.items():
            self.columns[name] = cells.where(kept)

    def missing_codes(self, na_values: Iterable[str]) -> dict[str, tuple[str, ...]]:
        """Each column's codes, from `VALUE` for all columns and `COL=VALUE` for one."""
        codes: dict[str, tuple[str, ...]] = dict.fromkeys(self.columns, ())
        for spec in na_values:
            column, equals, value = spec.partition("=")
            for name in [self.find(column)] if equals else self.columns:
                codes[name] += (value if equals else spec,)
        return codes


def header_score(row: Iterable[str], expected: set[str]) -> tuple[int, int]:
    """Higher for a row with more of the expected names, which are given in their `plain` form."""
    names = [plain(tidy(cell)) for cell in row]
    return len(set(names) & expected), sum(map(bool, names))


def require_header(score: tuple[int, int], expected: Sequence[str]) -> None:
    if not score[0]:
        raise UserError(f"no header with the column {expected[0]!r} was found. {NO_HEADER}")


def require_width(columns: Sequence[str], width: int) -> None:
    if len(columns) != width:
        raise UserError(f"--columns has {len(columns)} names, but the file has {width} columns")


def _of_series(series: Any) -> Cells:
    if hasattr(series, "sparse"):
        series = series.sparse.to_dense()
    if series.dtype == "category":
        categories, codes = _of_series(series.cat.categories.to_series()), series.cat.codes.to_numpy()
        order = categories.values.cast(pa.string()).to_pylist() if series.cat.ordered else ()
        return Cells(categories.values.take(pa.array(codes, mask=codes < 0)), True, tuple(order))
    try:
        if series.dtype.kind in "biufmM" or series.dtype in (object, "str", "string"):
            values = pa.array(series, from_pandas=True)
            return Cells(
                _common_type(values if isinstance(values, pa.ChunkedArray) else pa.chunked_array([values]))
            )
    except pa.ArrowException, OverflowError:  # it mixes kinds of values
        pass
    texts = [
        None if missing else cell_text(cell) for cell, missing in zip(series, series.isna(), strict=True)
    ]
    return Cells(pa.chunked_array([texts], pa.string()))


def _common_type(values: pa.ChunkedArray) -> pa.ChunkedArray:
    if values.type in (pa.large_string(), pa.string_view(), pa.null()):
        return values.cast(pa.string())
    return values.cast(pa.float32()) if values.type == pa.float16() else values
