"""Names from a user's file stay text, wherever they go."""

import csv
import re
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from domainbed_fair.lib.files import replacing
from domainbed_fair.lib.outputs import keep_receipt

_LATEX = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{character: f"{{{character}}}" for character in "[]*-`'!?,"},  # no options, and no ligatures
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
}
_LATEX_ACCENTS = "\u0300\u0301\u0302\u0303\u0308\u030a\u030c\u0327"


def latex(text: str) -> str:
    """A character that pdflatex has no glyph for is written as its code point."""
    return "".join(
        _LATEX.get(character) or (character if _typesettable(character) else f"(U+{ord(character):04X})")
        for character in text
    )


def markdown(text: str) -> str:
    return re.sub(r"([\\`*\[\]<>|~&#$!@]|:(?! |$)|(?<!\w)_|_(?!\w))", r"\\\1", " ".join(text.split()))


def terminal(text: str) -> str:
    return "".join(character if character.isprintable() else "?" for character in text)


def spreadsheet(value: Any) -> Any:
    """A leading apostrophe keeps a spreadsheet from running the text as a formula."""
    if (
        isinstance(value, str)
        and re.match(r"\s*[=+\-@]|[\t\r]", value)
        and not re.fullmatch(r"-[\d.]+", value)
    ):
        return f"'{value}"
    return value


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    with replacing(path) as scratch, scratch.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(map(spreadsheet, header))
        writer.writerows(map(spreadsheet, row) for row in rows)
    keep_receipt(path)


def _typesettable(character: str) -> bool:
    letter, *accents = list(unicodedata.normalize("NFD", character))
    accented = ord(character) < 0x180 and all(accent in _LATEX_ACCENTS for accent in accents)
    return (" " <= letter <= "~" and accented) or character in "ßøØæÆœŒłŁ"
