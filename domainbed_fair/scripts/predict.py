"""Score new rows or images with an exported model."""

import sys
from pathlib import Path

from domainbed_fair.lib import outputs
from domainbed_fair.lib.errors import UserError
from domainbed_fair.scripts import flags


@flags.command
def main(argv: flags.Argv) -> None:
    parser = flags.Parser("predict", __doc__)
    flags.add_model_flags(parser)
    parser.add_argument(
        "--output", required=True, type=Path, metavar="FILE", help="a CSV file, in the input's order"
    )
    parser.add_argument(
        "--keep", **flags.LIST, default=[], metavar="COL", help="columns to copy over, such as an id"
    )
    flags.add_decision_flags(parser, "the input")
    args = parser.parse_args(argv)
    if args.output.suffix.lower() in (".xlsx", ".parquet", ".tsv", ".json"):
        raise UserError("--output is written as CSV, so name it .csv")
    plugin = (args.algorithm or "").rpartition(":")[0]
    outputs.check(args.output, outputs.scores(args.keep), [*args.input, args.model, plugin])

    from domainbed_fair.deploy.prediction import PredictArgs, Predictor
    from domainbed_fair.lib.escaping import write_csv
    from domainbed_fair.metrics import METRICS
    from domainbed_fair.reporting import render, summaries

    model = Predictor.load(args.model, args.algorithm)
    scored = model.score(args.input, args.keep, PredictArgs.of(vars(args)))
    scores = model.as_frame(scored, model.info["classes"])
    cells = scores.astype(object).where(scores.notna(), None)
    write_csv(args.output, list(scores.columns), cells.itertuples(index=False))
    print(f"Wrote {len(scores):,} {'prediction' if len(scores) == 1 else 'predictions'} to {args.output}")
    for name, value in scored.pooled.items():
        print(f"  {name:16} {summaries.figure(value):7} {METRICS[name].meaning}")
    if len(scored.by_domain) > 1:
        print(f"\n{render.text([summaries.domains_grid(scored.by_domain)])}")


if __name__ == "__main__":
    sys.exit(main())
