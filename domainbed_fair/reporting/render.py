"""Headings, tables and notes as terminal text, Markdown or LaTeX."""

import shutil
import sys
import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from tabulate import tabulate

from domainbed_fair.lib import escaping
from domainbed_fair.reporting.tables import Cell, Grid

WIDTH, NARROWEST, LATEX_WIDTH = 120, 50, 150  # the first is that of a pipe
LONGEST_LABEL, LONGEST_ENTRY = 0.37, 0.53  # as shares of the width; a longer one goes on in the next line
GAP = 2


@dataclass(frozen=True)
class Heading:
    text: str


Block = Heading | Grid


class Command(str):
    """A note that is to be copied, so it is never wrapped."""


def text(blocks: Iterable[Block], width: int | None = None) -> str:
    """Plain, so that it reads the same in a pipe. A table wider than the terminal is cut into blocks."""
    parts, width = [], width or terminal_width()
    for block in blocks:
        if isinstance(block, Heading):
            parts.append(f"\n{_wrapped(f'======== {block.text} ========', width)}")
            continue
        plain = [[escaping.terminal(entry) for entry in row] for row in _entries(block, str, ("{}", "{}"))]
        tables = (
            _aligned([[row[at] for at in columns] for row in plain], width)
            for columns in _column_blocks(block, width)
        )
        lines = [
            _wrapped(block.title, width),
            "\n\n".join(tables),
            *(_wrapped(note, width) for note in block.notes),
        ]
        parts.append("\n".join(filter(None, lines)))
    return "\n\n".join(parts).lstrip("\n")


def terminal_width() -> int:
    return max(shutil.get_terminal_size((WIDTH, 24)).columns, NARROWEST)


def width_of(grid: Grid) -> int:
    return sum(_widths(grid, WIDTH)) - GAP


def markdown(blocks: Iterable[Block]) -> str:
    parts = []
    for block in blocks:
        if isinstance(block, Heading):
            parts.append(f"## {escaping.markdown(block.text)}")
            continue
        parts.append(f"### {escaping.markdown(block.title)}")
        if block.header:
            header, *rows = _entries(block, escaping.markdown, ("**{}**", "_{}_"))
            parts.append(
                "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])
            )
        parts.append("\n".join(f"- {escaping.markdown(note.removeprefix('- '))}" for note in block.notes))
    return "\n\n".join(filter(None, parts))


def latex(blocks: Iterable[Block]) -> str:
    """A whole document, from which each table can be lifted."""
    lines = [
        r"\documentclass{article}",
        r"\usepackage[margin=1.5cm,landscape]{geometry}",
        r"\usepackage{booktabs}",
        r"\setlength{\parindent}{0pt}",
        r"\begin{document}\small",
    ]
    for block in blocks:
        if isinstance(block, Heading):
            lines.append(rf"\section*{{{escaping.latex(block.text)}}}")
            continue
        lines.append(rf"\subsection*{{{escaping.latex(block.title)}}}")
        lines += [rf"{table}\par\medskip" for table in _tabulars(block, LATEX_WIDTH)]
        lines += [rf"{escaping.latex(note)}\par" for note in block.notes]
    return "\n".join([*lines, r"\end{document}"])


def latex_table(grid: Grid) -> str:
    """For `\\input`: one `tabular` that fits the line, with its title and notes as comments."""
    comments = (f"% {escaping.latex(' '.join(line.split()))}" for line in (grid.title, *grid.notes))
    shrunk_to_fit = r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"
    return "\n".join([*comments, shrunk_to_fit, *_tabulars(grid, sys.maxsize)]) + "}"


def _tabulars(grid: Grid, width: int) -> Iterator[str]:
    entries = _entries(grid, escaping.latex, (r"\textbf{{{}}}", r"\underline{{{}}}"))
    for columns in _column_blocks(grid, width):
        header, *rows = (" & ".join(row[column] for column in columns) + r" \\" for row in entries)
        start = rf"\begin{{tabular}}{{{'l' * len(columns)}}}"
        yield "\n".join([start, r"\toprule", header, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}"])


def _entries(grid: Grid, escape: Callable[[str], str], styles: tuple[str, str]) -> list[list[str]]:
    """The header and the rows as text. `styles` set off the best and the second best."""

    def entry(cell: Cell) -> str:
        figures = (("{}", *styles)[figure.rank].format(escape(figure.text)) for figure in cell.figures)
        return " / ".join(figures) + escape(cell.marks)

    return [[escape(name) for name in grid.header], *([entry(cell) for cell in row] for row in grid.rows)]


def _column_blocks(grid: Grid, width: int) -> list[list[int]]:
    """The columns, cut evenly into blocks that fit the width. Each block starts with the labels."""
    widths = _widths(grid, width)
    labels, others = list(range(grid.label_columns)), range(grid.label_columns, len(widths))
    room = width + GAP - sum(widths[: grid.label_columns])
    for per_block in range(len(others), 0, -1):
        blocks = [list(others[start : start + per_block]) for start in range(0, len(others), per_block)]
        if per_block == 1 or all(sum(widths[column] for column in block) <= room for block in blocks):
            even = -(-len(others) // len(blocks))
            evened = [list(others[start : start + even]) for start in range(0, len(others), even)]
            fits = all(sum(widths[column] for column in block) <= room for block in evened)
            return [labels + block for block in (evened if fits else blocks)]
    return []


def _widths(grid: Grid, width: int) -> list[int]:
    """Of each column, with the gap after it."""
    columns = list(zip(*_entries(grid, str, ("{}", "{}")), strict=True))
    return [
        min(max(map(len, own)), limit) + GAP
        for own, limit in zip(columns, _limits(len(columns), width), strict=False)
    ]


def _limits(columns: int, width: int) -> list[int]:
    return [int(LONGEST_LABEL * width), *[int(LONGEST_ENTRY * width)] * (columns - 1)]


def _aligned(rows: Sequence[Sequence[str]], width: int) -> str:
    limits = _limits(len(rows[0]), width)
    folded = [
        [
            entry if len(entry) <= limit else textwrap.fill(entry, limit)
            for entry, limit in zip(row, limits, strict=True)
        ]
        for row in rows
    ]
    return tabulate(folded, tablefmt="plain", disable_numparse=True)


def _wrapped(line: str, width: int) -> str:
    plain = escaping.terminal(line)
    return plain if isinstance(line, Command) else textwrap.fill(plain, width, subsequent_indent="  ")
