"""A table's file, in any format and compressed or not."""

import bz2
import contextlib
import csv
import gzip
import io
import lzma
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet
import python_calamine

from domainbed_fair.lib.errors import UserError
from domainbed_fair.readers.delimited import read_delimited
from domainbed_fair.readers.table import Table
from domainbed_fair.readers.workbooks import read_workbook

DECOMPRESSORS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".xlsb", ".ods")
PARQUET = (".parquet", ".pq")
STATISTICAL = (".dta", ".sav", ".zsav", ".sas7bdat", ".xpt", ".arff")
DAMAGE = (OSError, EOFError, UnicodeError, csv.Error, zipfile.BadZipFile, lzma.LZMAError, zlib.error)


def read_table(
    path: Path,
    expected: Sequence[str],
    columns: Sequence[str] = (),
    every_row: bool = False,
    only_expected: bool = False,
) -> Table:
    """The header is the early row with most of the `expected` names, unless `columns` stands in for it.

    With `every_row`, rows that hold nothing or next to nothing keep their places. With `only_expected`, the
    other columns of a text file are not read.
    """
    if not path.is_file():
        raise UserError(f"there is no file {path}")
    try:
        with _opened(path) as (file, suffix):
            if suffix in WORKBOOKS:
                return read_workbook(file, suffix, expected, columns, every_row)
            if suffix not in PARQUET + STATISTICAL:
                return read_delimited(file, expected, columns, every_row, only_expected)
            if columns:
                raise UserError("it names its own columns; leave out --columns")
            if suffix in PARQUET:
                return Table.from_arrow(pyarrow.parquet.ParquetFile(file).read())
            return Table.from_frame(_statistical_frame(file, suffix))
    except UserError as error:
        raise UserError(f"{path.name}: {error}") from error
    except (*DAMAGE, pa.ArrowException, python_calamine.CalamineError) as error:
        raise UserError(f"{path.name} cannot be read: {' '.join(str(error).split())[:300]}") from error


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[tuple[IO[bytes], str]]:
    """The uncompressed bytes, and the suffix that tells their format."""
    suffix = path.suffix.lower()
    if suffix == ".zip":
        with zipfile.ZipFile(path) as archive:
            members = [m for m in archive.namelist() if not m.endswith("/") and not m.startswith("__MACOSX")]
            members = [member for member in members if not member.lower().endswith(".pdf")]  # a manual
            if len(members) != 1:
                raise UserError(f"it holds {len(members)} files; unpack it and name the table")
            with archive.open(members[0]) as file:
                yield file, Path(members[0]).suffix.lower()
    else:
        with DECOMPRESSORS.get(suffix, open)(path, "rb") as file:
            yield file, Path(path.stem).suffix.lower() if suffix in DECOMPRESSORS else suffix


def _statistical_frame(file: IO[bytes], suffix: str) -> Any:
    """Stata, SPSS, SAS or ARFF. Labelled and nominal columns are categories."""
    import pyreadstat  # slow to import, and few files need it

    read = {".dta": pyreadstat.read_dta, ".sas7bdat": pyreadstat.read_sas7bdat, ".xpt": pyreadstat.read_xport}
    try:
        if suffix == ".arff":
            return _arff_frame(file)
        frame, about = read.get(suffix, pyreadstat.read_sav)(io.BytesIO(file.read()))
        return pyreadstat.set_value_labels(frame, about, formats_as_category=True)
    except (ValueError, NotImplementedError, StopIteration, LookupError, pyreadstat.ReadstatError) as error:
        raise OSError(str(error) or "it is cut short") from error


def _arff_frame(file: IO[bytes]) -> Any:
    import pandas as pd
    from scipy.io import arff

    rows, about = arff.loadarff(io.TextIOWrapper(file, "utf-8-sig"))
    frame = pd.DataFrame(rows)
    for name in about.names():
        if about[name][0] == "nominal":
            frame[name] = frame[name].str.decode("utf-8").str.strip("'").astype("category")
    return frame
