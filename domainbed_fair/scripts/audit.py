"""Judge any model's scores or predictions: is it fair to each group, in each domain?"""

import sys
from pathlib import Path

from domainbed_fair.lib import outputs
from domainbed_fair.lib.errors import UserError
from domainbed_fair.lib.job_args import FAIRNESS_LEVEL
from domainbed_fair.scripts import flags

FAILING = {"fail": ("fail",), "unclear": ("fail", "unclear")}


@flags.command
def main(argv: flags.Argv) -> int:
    parser = flags.Parser("audit", __doc__)
    parser.add_argument("--input", required=True, type=Path, help="a table, or a folder of tables")
    parser.add_argument(
        "--sensitive",
        required=True,
        **flags.LIST,
        help="each is judged by itself: COL, COL=VALUE or 'COL>=25'",
    )
    parser.add_argument("--score", metavar="COL", help="higher is more likely positive")
    parser.add_argument("--prediction", metavar="COL", help="decisions; COL=VALUE names the positive one")
    parser.add_argument("--label", help="the true outcome, if it is known")
    parser.add_argument("--domain", **flags.LIST, help="the columns whose values are judged apart")
    parser.add_argument("--intersect", action="store_true", help="also judge the attributes' intersections")
    parser.add_argument("--fairness_level", type=float, help=f"the DP to reach (default: {FAIRNESS_LEVEL})")
    parser.add_argument("--weight", metavar="COL", help="row weights")
    parser.add_argument("--unit", metavar="COL", help="whose row it is; intervals count units")
    flags.add_decision_flags(parser, "each domain")
    parser.add_argument("--csv", type=Path, metavar="FILE", help="also write every figure")
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write a page")
    parser.add_argument("--exit_on", choices=list(FAILING), help="exit with 1 if a verdict is this, or worse")
    flags.add_file_flags(parser, "columns in which NA is a name")
    given = parser.parse_args(argv)

    from domainbed_fair.auditing import findings, presenting, reading
    from domainbed_fair.lib.escaping import write_csv
    from domainbed_fair.reporting import render

    if given.csv:
        outputs.check(given.csv, outputs.audit(findings.CSV_COLUMNS), [given.input])
    if given.html:
        outputs.check(given.html, outputs.AUDIT_PAGE, [given.input])
    if given.csv and given.html and given.csv.resolve() == given.html.resolve():
        raise UserError(f"--csv and --html would both write {given.csv}; choose another name")
    args = reading.AuditArgs.of(vars(given))
    decided = reading.read_decided(given.input, args)
    found = findings.findings_of(decided)
    presentation = presenting.Presentation(decided, found, args)
    if given.csv:
        write_csv(given.csv, findings.CSV_COLUMNS, findings.csv_rows(found, args.fairness_level))
    if given.html:
        presentation.write_page(given.html, given.input.name)
    print(render.text(presentation.grids()))
    verdicts = {finding.verdict(args.fairness_level) for finding in found}
    return int(not verdicts.isdisjoint(FAILING.get(given.exit_on, ())))


if __name__ == "__main__":
    sys.exit(main())
