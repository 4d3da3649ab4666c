"""Print the fairness and accuracy tables of every sweep beneath a folder."""

import sys
from pathlib import Path

from domainbed_fair.lib.errors import UserError, pick
from domainbed_fair.lib.job_args import FAIRNESS_LEVEL, check_shares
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
        "--samples", action="store_true", help="let the report show source rows beside T's versions of them"
    )
    parser.add_argument(
        "--metrics", nargs="+", default=[], help="the figures in a cell, such as acc eo_diff source_acc"
    )
    parser.add_argument("--baseline", help="the algorithm that the others are compared with (default: ERM)")
    parser.add_argument(
        "--fairness_level",
        type=float,
        default=FAIRNESS_LEVEL,
        help="the DP that domains are held against (default: %(default)s)",
    )
    args = parser.parse_args(argv)
    check_shares(fairness_level=args.fairness_level)

    from domainbed_fair.lib import escaping, outputs
    from domainbed_fair.model_selection import Criterion
    from domainbed_fair.records.finding import inputs_of
    from domainbed_fair.reporting import document, render, results

    if args.samples and not args.html:
        raise UserError("--samples has no effect without --html")
    collected = results.collect(
        args.input_dir, Criterion(args.criterion, args.fairness_metric), args.fairness_level
    )
    sweeps = [sweep for sweep, _ in collected]
    own = sorted({name for sweep in sweeps for run in sweep.runs for name in run.own})
    shown = [pick("metric", name, results.SHOWABLE + own) for name in args.metrics]
    if args.csv:
        outputs.check(args.csv, outputs.results(results.CSV_COLUMNS), inputs_of(sweeps))
    if args.html:
        from domainbed_fair.reporting import html

        outputs.check(args.html, outputs.REPORT, inputs_of(sweeps))
        figures = list(html.figure_paths(args.html, collected))
        for path in figures:
            outputs.check(path, outputs.FIGURE, inputs_of(sweeps))
        taken = (path.resolve() for path in (args.html, html.figure_folder(args.html), *figures))
        if args.csv and args.csv.resolve() in taken:
            raise UserError(f"--csv and --html would both write {args.csv}; choose another name")

    write = render.latex if args.latex else render.markdown if args.markdown else render.text
    printed = write(document.blocks(collected, shown, args.baseline))
    if args.csv:
        escaping.write_csv(args.csv, results.CSV_COLUMNS, results.csv_rows(collected, shown))
    if args.html:
        html.write_report(args.html, collected, shown, args.baseline, args.samples)
        print(f"Wrote {args.html}, and its figures to {html.figure_folder(args.html)}", file=sys.stderr)
    print(printed)


if __name__ == "__main__":
    sys.exit(main())
