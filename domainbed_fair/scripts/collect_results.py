"""Print the fairness and accuracy tables of every sweep beneath a folder."""

import sys
from pathlib import Path

from domainbed_fair.lib.errors import pick
from domainbed_fair.scripts import flags


@flags.command
def main(argv: flags.Argv) -> None:
    parser = flags.Parser("collect_results", __doc__)
    flags.add_selection_flags(parser)
    style = parser.add_mutually_exclusive_group()
    style.add_argument("--latex", action="store_true", help="print a LaTeX document")
    style.add_argument("--markdown", action="store_true", help="print Markdown")
    parser.add_argument("--csv", type=Path, metavar="FILE", help="also write every figure, as fractions")
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write a report with figures")
    parser.add_argument(
        "--metrics", nargs="+", default=[], help="the figures in a cell, such as acc eo_diff source_acc"
    )
    parser.add_argument("--baseline", help="the algorithm that the others are compared with (default: ERM)")
    args = parser.parse_args(argv)

    from domainbed_fair.lib import escaping
    from domainbed_fair.model_selection import Criterion
    from domainbed_fair.reporting import document, render, results

    shown = [pick("metric", name, results.SHOWABLE) for name in args.metrics]
    collected = results.collect(args.input_dir, Criterion(args.criterion, args.fairness_metric))
    write = render.latex if args.latex else render.markdown if args.markdown else render.text
    printed = write(document.blocks(collected, shown, args.baseline))
    if args.csv:
        escaping.write_csv(args.csv, results.CSV_COLUMNS, results.csv_rows(collected, shown))
    if args.html:
        from domainbed_fair.reporting.html import write_report

        figures = write_report(args.html, collected, shown, args.baseline)
        print(f"Wrote {args.html}, and its figures to {figures}", file=sys.stderr)
    print(printed)


if __name__ == "__main__":
    sys.exit(main())
