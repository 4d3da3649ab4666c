"""What the text in a table's cells means: missing, a category, or a number."""

import re
import unicodedata
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from domainbed_fair.data.samples import category_key
from domainbed_fair.lib.errors import UserError

MISSING = frozenset(
    ["", "na", "n/a", "n.a", "nan", "null", "<na>", "?", "-", "--", "–", "—"]
    + ["#n/a", "#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!"]  # a spreadsheet's errors
)

_SIGN = r"^[+-]?"
_NUMBER = {
    ".": _SIGN + r"(([1-9]\d{0,2}(,\d{2})*(,\d{3})+|\d+)(\.\d*)?|\.\d+)([eE][+-]?\d+)?$",
    ",": _SIGN + r"(([1-9]\d{0,2}(\.\d{3})+|\d+)(,\d*)?|,\d+)([eE][+-]?\d+)?$",
}
_DECORATION = r"""^[\s"]+|[\s"]+$|\s*([$€£¥%]|\b(USD|EUR|GBP)\b)\s*|^#DIV/0!$"""
_USUAL_MARK = {",": ".", ";": ","}  # by delimiter
_COMMON_MISSING = pa.array(["", "NA", "N/A", "?", "null", "NULL", "-", "#N/A"])
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATE = re.compile(
    rf"(\d{{1,4}}[-/.]\d{{1,2}}[-/.]\d{{1,4}}|\d{{1,2}}\.?[- ]{_MONTH}[- ,]+\d{{2,4}}"
    rf"|{_MONTH} \d{{1,2}},? \d{{4}})"
    r"([ t,].*)?",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Categories:
    """Each row's position in `names`, or -1 where it is missing."""

    codes: np.ndarray
    names: tuple[str, ...]


def tidy(text: str) -> str:
    """Without stray spaces, invisible characters, or full-width forms of letters."""
    visible = re.sub(r"[\x00-\x08\x0e-\x1f\u200b\ufeff]", "", unicodedata.normalize("NFKC", text))
    return re.sub(r'^"(.*)"$', r"\1", " ".join(visible.split()))  # a reader keeps quotes that follow a space


def as_categories(column: pa.ChunkedArray) -> Categories:
    """Values that differ only in spaces or letter case are one category, named by its commonest spelling."""
    spellings, positions = _distinct(column)
    texts = [tidy(text) for text in spellings.to_pylist()]
    keys = [category_key(text) for text in texts]
    names: dict[str, str] = {}
    for index in np.argsort(-np.bincount(positions, minlength=len(texts)), kind="stable"):
        if keys[index] not in MISSING:
            names.setdefault(keys[index], keys[index] if _is_number(keys[index]) else texts[index])
    ordered = sorted(names, key=lambda key: (0, float(key), "") if _is_number(key) else (1, 0, key))
    code_of = {key: code for code, key in enumerate(ordered)}
    codes = np.array([code_of.get(key, -1) for key in keys], np.int32)
    return Categories(codes[positions], tuple(names[key] for key in ordered))


def as_numbers(column: pa.ChunkedArray, name: str, decimal: str, required: bool = False) -> np.ndarray | None:
    """The column as floats with NaN for missing, or None if it is not a column of numbers.

    A few words among many numbers, such as "unknown", are missing values.
    """
    if pa.types.is_temporal(column.type):
        column = column.cast(pa.string())
    if (values := _plain_numbers(column, decimal)) is not None:
        return _finite(values)

    spellings, positions = _distinct(column)
    bare = _undecorated(spellings)
    has_digits = _matches(bare, r"\d")
    readable = {mark: _matches(bare, pattern) for mark, pattern in _NUMBER.items()}
    other = "," if decimal == "." else "."
    if (has_digits & ~readable[decimal]).any() and (readable[other] == has_digits).all():
        decimal = other
    parsed = readable[decimal]
    words = {category_key(tidy(word)) for word in spellings.filter(~has_digits).to_pylist()} - MISSING
    many = parsed.sum() > 10
    words_are_values = len(words) > 3 * many or (len(words) > 1 and parsed[positions].mean() < 0.5)
    unreadable = has_digits & ~parsed
    if unreadable.any() and (required or (many and unreadable[positions].mean() < 0.1)):
        row = int(unreadable[positions].argmax())
        raise UserError(
            f"column {name!r} holds numbers, but {column[row].as_py()!r} in data row {row + 1} is not one; "
            f"mend it, or leave the column out with --drop"
        )
    if required and words and not parsed.any():
        raise UserError(f"column {name!r} must hold numbers, not {min(words)!r}")
    if not required and (unreadable.any() or not parsed.any() or words_are_values):
        return None
    digits = pc.replace_substring(bare.filter(parsed), "," if decimal == "." else ".", "")
    values = np.full(len(spellings), np.nan)
    values[parsed] = pc.cast(pc.replace_substring(digits, ",", "."), pa.float64()).to_numpy()
    values[_matches(spellings, "%")] /= 100
    return _finite(values)[positions]


def decimal_mark(columns: dict[str, pa.ChunkedArray], delimiter: str) -> str:
    """The file's decimal mark, from numbers that can be read one way only. `1.234` alone is ambiguous."""
    votes, doubtful = {".": 0, ",": 0}, []
    for name, column in columns.items():
        bare = _undecorated(_distinct(column[:5000])[0])
        point, comma = (_matches(bare, _NUMBER[mark]) for mark in votes)
        if ((point | comma) == _matches(bare, r"\d")).all():
            votes["."] += (point & ~comma).any()
            votes[","] += (comma & ~point).any()
            either = point & comma & _matches(bare, r"[.,]" if delimiter == ";" else ",")
            if either.any() and (point == comma).all():
                doubtful.append((name, bare.filter(either)[0].as_py()))
    mark = "," if votes[","] > votes["."] else "."
    # One column alone, which may hold days or lists, does not overrule what is usual with this delimiter.
    enough = 2 if mark != _USUAL_MARK.get(delimiter, mark) else int(delimiter != ",")
    if doubtful and votes[mark] < enough:
        name, value = doubtful[0]
        raise UserError(
            f"{value!r} in column {name!r} could be a fraction or thousands; say which with --decimal . or ,"
        )
    return mark


def are_dates(names: tuple[str, ...]) -> bool:
    return bool(names) and all(_DATE.fullmatch(name) for name in names[:200])


def _plain_numbers(column: pa.ChunkedArray, decimal: str) -> np.ndarray | None:
    """The quick way, for the columns that need no pattern matched."""
    if pa.types.is_boolean(column.type):
        return None
    try:
        for part in column[:100], column:  # the first fails at once for most text
            if pa.types.is_string(part.type):
                part = pc.ascii_trim_whitespace(part)
                part = pc.if_else(pc.is_in(part, _COMMON_MISSING), None, part)
                if decimal == ",":
                    part = pc.replace_substring(pc.replace_substring(part, ".", "?"), ",", ".")
            numbers = pc.cast(part, pa.float64(), safe=False)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        return None
    return numbers.to_numpy()


def _distinct(column: pa.ChunkedArray) -> tuple[pa.Array, np.ndarray]:
    """The distinct texts, and each row's position among them."""
    encoded = column.cast(pa.large_string()).fill_null("").dictionary_encode().combine_chunks()
    return encoded.dictionary, encoded.indices.to_numpy()


def _undecorated(texts: pa.Array) -> pa.Array:
    bare = pc.replace_substring_regex(pc.utf8_normalize(texts, "NFKC"), _DECORATION, "")
    bare = pc.replace_substring_regex(pc.replace_substring(bare, "−", "-"), r"[ '’](\d{3})\b", r"\1")
    return pc.replace_substring_regex(bare, r"^\((.*)\)$|^([\d.,]+)-$", r"-\1\2")  # accountants' negatives


def _matches(texts: pa.Array, pattern: str) -> np.ndarray:
    return pc.match_substring_regex(texts, pattern).to_numpy(zero_copy_only=False)


def _finite(values: np.ndarray) -> np.ndarray:
    return np.where(np.abs(values) < np.finfo(np.float32).max, values, np.nan)


def _is_number(key: str) -> bool:
    return bool(re.fullmatch(r"-?\d+(\.\d+)?", key))
