"""Fit an exported FEDORAPlus to the unlabeled rows of one new domain, with a guarantee."""

import sys
from pathlib import Path

from domainbed_fair.lib import outputs
from domainbed_fair.lib.job_args import CONFIDENCE
from domainbed_fair.scripts import flags


@flags.command
def main(argv: flags.Argv) -> None:
    parser = flags.Parser("calibrate", __doc__)
    flags.add_model_flags(parser)
    parser.add_argument("--output", required=True, type=Path, metavar="FILE", help="the calibrated model")
    parser.add_argument("--fairness_level", type=float, help="default: the model's")
    parser.add_argument("--confidence", type=float, help=f"that the level holds (default: {CONFIDENCE})")
    args = parser.parse_args(argv)
    outputs.check_model(args.output, [*args.input, args.model, (args.algorithm or "").rpartition(":")[0]])
    outputs.check(outputs.card_of(args.output), outputs.CARD)

    from domainbed_fair.deploy.calibrating import CalibrateArgs, calibrate
    from domainbed_fair.deploy.prediction import Predictor
    from domainbed_fair.reporting.cards import write_card

    model = calibrate(Predictor.load(args.model, args.algorithm), args.input, CalibrateArgs.of(vars(args)))
    model.save(args.output)
    write_card(args.output, model.info, [])
    print(
        f"{model.info['outlook']['calibration']}\nWrote {args.output}, and its card "
        f"{outputs.card_of(args.output)}"
    )


if __name__ == "__main__":
    sys.exit(main())
