"""Headings, tables and notes as terminal text, Markdown or LaTeX."""

import textwrap
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from domainbed_fair.lib import escaping
from domainbed_fair.reporting.tables import Cell, Grid

WIDTH = 120
LONGEST_LABEL = 44


@dataclass(frozen=True)
class Heading:
    text: str


Block = Heading | Grid


def text(blocks: Iterable[Block]) -> str:
    parts = []
    for block in blocks:
        if isinstance(block, Heading):
            parts.append(f"\n{_wrapped(f'======== {block.text} ========')}")
            continue
        lines = [_wrapped(block.title)]
        plain = [[escaping.terminal(entry) for entry in row] for row in _entries(block, str, ("{}", "{}"))]
        for columns in _column_blocks(block, WIDTH):
            lines += [*_aligned([[row[column] for column in columns] for row in plain]), ""]
        parts.append("\n".join([*(lines[:-1] if block.header else lines), *map(_wrapped, block.notes)]))
    return "\n\n".join(parts).lstrip("\n")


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
        entries = _entries(block, escaping.latex, (r"\textbf{{{}}}", r"\underline{{{}}}"))
        for columns in _column_blocks(block, 150):
            header, *rows = (" & ".join(row[column] for column in columns) + r" \\" for row in entries)
            lines += [
                rf"\begin{{tabular}}{{{'l' * len(columns)}}}",
                r"\toprule",
                header,
                r"\midrule",
            ]
            lines += [*rows, r"\bottomrule", r"\end{tabular}\par\medskip"]
        lines += [rf"{escaping.latex(note)}\par" for note in block.notes]
    return "\n".join([*lines, r"\end{document}"])


def _entries(grid: Grid, escape: Callable[[str], str], styles: tuple[str, str]) -> list[list[str]]:
    """The header and the rows as text. `styles` set off the best and the second best."""

    def entry(cell: Cell) -> str:
        figures = (("{}", *styles)[figure.rank].format(escape(figure.text)) for figure in cell.figures)
        return " / ".join(figures) + escape(cell.marks)

    return [[escape(name) for name in grid.header], *([entry(cell) for cell in row] for row in grid.rows)]


def _column_blocks(grid: Grid, width: int) -> list[list[int]]:
    """The columns, cut evenly into blocks that fit the width. Each block starts with the labels."""
    widths = [
        min(max(map(len, column)), LONGEST_LABEL + 20) + 2
        for column in zip(*_entries(grid, str, ("{}", "{}")), strict=True)
    ]
    labels, others = list(range(grid.label_columns)), range(grid.label_columns, len(widths))
    room = width + 2 - sum(min(size, LONGEST_LABEL + 2) for size in widths[: grid.label_columns])
    for per_block in range(len(others), 0, -1):
        blocks = [list(others[start : start + per_block]) for start in range(0, len(others), per_block)]
        if per_block == 1 or all(sum(widths[column] for column in block) <= room for block in blocks):
            even = -(-len(others) // len(blocks))
            evened = [list(others[start : start + even]) for start in range(0, len(others), even)]
            fits = all(sum(widths[column] for column in block) <= room for block in evened)
            return [labels + block for block in (evened if fits else blocks)]
    return []


def _aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """A long entry continues on the next line."""
    limits = [LONGEST_LABEL, *[LONGEST_LABEL + 20] * (len(rows[0]) - 1)]
    folded = [
        [textwrap.wrap(entry, limit) or [""] for entry, limit in zip(row, limits, strict=True)]
        for row in rows
    ]
    widths = [max(len(line) for entry in column for line in entry) for column in zip(*folded, strict=True)]
    return [
        "  ".join(
            (entry[line] if line < len(entry) else "").ljust(width)
            for entry, width in zip(row, widths, strict=True)
        ).rstrip()
        for row in folded
        for line in range(max(map(len, row)))
    ]


def _wrapped(line: str) -> str:
    return textwrap.fill(escaping.terminal(line), WIDTH, subsequent_indent="  ")
