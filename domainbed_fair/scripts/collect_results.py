"""Say which algorithm to take, from the sweeps beneath a folder; or print all their tables."""

import sys
from pathlib import Path

from domainbed_fair.lib import outputs
from domainbed_fair.lib.errors import UserError, pick
from domainbed_fair.lib.job_args import FAIRNESS_LEVEL, check_shares
from domainbed_fair.scripts import flags


@flags.command
def main(argv: flags.Argv) -> None:
    args = make_parser().parse_args(argv)
    check_shares(fairness_level=args.fairness_level)
    if args.samples and not args.html:
        raise UserError("--samples has no effect without --html")

    from domainbed_fair.lib import escaping
    from domainbed_fair.model_selection import RULES, Criterion
    from domainbed_fair.records.finding import inputs_of
    from domainbed_fair.reporting import answers, document, kit, render, results

    rules = [pick("selection", args.selection, RULES)] if args.selection else list(RULES)
    criterion = Criterion(args.criterion, args.fairness_metric)
    input_dirs = args.input_dir or ["results"]
    collected = results.collect(input_dirs, criterion, args.fairness_level, rules, args.algorithms)
    sweeps = [sweep for sweep, _ in collected]
    own = sorted({name for sweep in sweeps for run in sweep.runs for name in run.own})
    shown = [pick("metric", name, results.SHOWABLE + own) for name in args.metrics]
    is_domainbeds = all(run.counts is None for sweep in sweeps for run in sweep.runs)
    is_full = args.full or args.latex or args.markdown or args.baseline or is_domainbeds
    everything = list(document.blocks(collected, shown, args.baseline)) if is_full or args.latex_dir else []
    latex_files = kit.latex_files(args.latex_dir, everything) if args.latex_dir else {}

    written = dict.fromkeys(latex_files, outputs.LATEX_TABLE)
    if args.html:
        from domainbed_fair.reporting import html

        written |= {args.html: outputs.REPORT} | dict.fromkeys(
            html.figure_paths(args.html, collected), outputs.FIGURE
        )
        taken = (path.resolve() for path in (*written, html.figure_folder(args.html)))
        if args.csv and args.csv.resolve() in taken:
            raise UserError(f"--csv and --html would both write {args.csv}; choose another name")
    if args.csv:
        written[args.csv] = outputs.results(results.CSV_COLUMNS)
    for path, kind in written.items():
        outputs.check(path, kind, inputs_of(sweeps))

    if is_full:
        printed = (render.latex if args.latex else render.markdown if args.markdown else render.text)(
            everything
        )
    else:
        printed = render.text(answers.blocks(collected, shown, render.terminal_width()))
    if args.tensorboard:
        outputs.check_folder(args.tensorboard)
        kit.write_curves(args.tensorboard, collected)
    kit.write_latex(latex_files)
    if args.csv:
        escaping.write_csv(args.csv, results.CSV_COLUMNS, results.csv_rows(collected, shown))
    if args.html:
        html.write_report(args.html, collected, shown, args.baseline, args.samples)
    print(printed, flush=True)
    if args.latex_dir:
        print(f"Wrote {len(latex_files)} tables to {args.latex_dir}", file=sys.stderr)
    if args.html:
        print(
            f"The report is {args.html}, and its figures are in {html.figure_folder(args.html)}",
            file=sys.stderr,
        )


def make_parser() -> flags.Parser:
    parser = flags.Parser("collect_results", __doc__)
    parser.add_argument("--input_dir", **flags.LIST, help="sweeps, or folders of sweeps (default: results)")
    flags.add_selection_flags(parser)
    parser.add_argument("--selection", metavar="RULE", help="training_domain, leave_one_out or oracle")
    parser.add_argument("--algorithms", **flags.LIST, default=[], metavar="NAME", help="show only these")
    parser.add_argument(
        "--metrics", nargs="+", default=[], help="the figures to show, such as acc eo_diff source_acc"
    )
    parser.add_argument(
        "--fairness_level", type=float, default=FAIRNESS_LEVEL, help="the DP to reach (default: %(default)s)"
    )
    parser.add_argument("--baseline", help="what the full tables compare with (default: ERM)")
    style = parser.add_argument_group("every table, under every selection rule")
    style.add_argument("--full", action="store_true", help="as text")
    one = style.add_mutually_exclusive_group()
    one.add_argument("--latex", action="store_true", help="as a LaTeX document")
    one.add_argument("--markdown", action="store_true", help="as Markdown")
    files = parser.add_argument_group("files to write as well")
    files.add_argument("--html", type=Path, metavar="FILE", help="a report with figures")
    files.add_argument("--samples", action="store_true", help="let it show source rows beside T's versions")
    files.add_argument("--csv", type=Path, metavar="FILE", help="every figure, as fractions")
    files.add_argument("--latex_dir", type=Path, metavar="DIR", help="each table, for LaTeX to input")
    files.add_argument("--tensorboard", type=Path, metavar="DIR", help="the training curves")
    return parser


if __name__ == "__main__":
    sys.exit(main())
