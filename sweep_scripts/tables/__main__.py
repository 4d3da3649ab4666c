"""Write every table of results in the README and the docs, the chosen hyperparameters, and the figure.

A page asks for a table with the line `<!-- table: NAME -->`, and the table follows it.
"""

import argparse
import re
import sys
from pathlib import Path

from sweep_scripts.tables import benchmark, figure, findings, hyperparameters, levels, papers
from sweep_scripts.tables.packs import ROOT

TABLES = findings.TABLES | benchmark.TABLES | levels.TABLES | papers.TABLES
PLACE = re.compile(r"^<!-- table: (.+) -->\n(?:\|.*\n)*", re.MULTILINE)


def filled(place: re.Match[str]) -> str:
    header, *rows = TABLES[place[1]]()
    lines = [f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *rows]]
    return f"<!-- table: {place[1]} -->\n{''.join(lines)}"


def text_of(path: Path) -> str:
    return path.read_text(encoding="utf-8") if path.exists() else ""


def main() -> None:
    parser = argparse.ArgumentParser("python -m sweep_scripts.tables", description=__doc__)
    parser.add_argument("--check", action="store_true", help="write nothing, and fail if a file would change")
    args = parser.parse_args()

    pages = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    wanted = {page: PLACE.sub(filled, text_of(page)) for page in pages} | hyperparameters.files()
    outdated = [path for path, text in wanted.items() if text != text_of(path)]
    if not args.check:
        for path in outdated:
            path.write_text(wanted[path], encoding="utf-8")
        figure.draw(ROOT / "docs" / "images" / "findings.png")
    elif outdated:
        sys.exit(f"These differ from the packs; run `make tables`: {', '.join(map(str, outdated))}")


if __name__ == "__main__":
    main()
