"""Score new rows or images with an exported model."""

import sys
from pathlib import Path

from domainbed_fair.lib.errors import UserError
from domainbed_fair.scripts import flags


@flags.command
def main(argv: flags.Argv) -> None:
    parser = flags.Parser("predict", __doc__)
    parser.add_argument("--model", required=True, type=Path, metavar="FILE")
    parser.add_argument(
        "--input", required=True, nargs="+", type=Path, help="a table, or image files and folders"
    )
    parser.add_argument(
        "--output", required=True, type=Path, metavar="FILE", help="a CSV file, in the input's order"
    )
    parser.add_argument(
        "--keep", nargs="+", default=[], metavar="COL", help="columns to copy over, such as an id"
    )
    parser.add_argument(
        "--decimal", choices=[".", ","], metavar="MARK", help=". or , where the file leaves it open"
    )
    parser.add_argument(
        "--algorithm", metavar="FILE.py:Class", help="for a plug-in with a network of its own"
    )
    args = parser.parse_args(argv)
    if args.output.resolve() in [path.resolve() for path in (*args.input, args.model)]:
        raise UserError("--output would overwrite the input or the model")
    if args.output.suffix.lower() in (".xlsx", ".parquet", ".tsv", ".json"):
        raise UserError("--output is written as CSV, so name it .csv")

    from domainbed_fair.deploy.prediction import Predictor
    from domainbed_fair.lib.escaping import write_csv
    from domainbed_fair.metrics import METRICS

    scores, measured = Predictor.load(args.model, args.algorithm).score(args.input, args.keep, args.decimal)
    cells = scores.astype(object).where(scores.notna(), None)
    write_csv(args.output, list(scores.columns), cells.itertuples(index=False))
    print(f"Wrote {len(scores):,} predictions to {args.output}")
    for name, value in measured.items():
        print(f"  {name:16} {'n/a' if value is None else format(value, '.4f'):7} {METRICS[name].meaning}")


if __name__ == "__main__":
    sys.exit(main())
