"""Write a sweep's selected model, with its preprocessing and its metrics, to one file."""

import sys
from pathlib import Path

from domainbed_fair.lib import outputs
from domainbed_fair.scripts import flags


@flags.command
def main(argv: flags.Argv) -> None:
    parser = flags.Parser("export", __doc__)
    flags.add_row_flags(parser)
    parser.add_argument("--test_env", help="the held-out domain whose model is wanted, by name or index")
    parser.add_argument(
        "--all_domains", action="store_true", help="train the selected configuration on every domain"
    )
    parser.add_argument(
        "--retrain", action="store_true", help="train the job again, and take the model even if it differs"
    )
    parser.add_argument("--samples", action="store_true", help="allow a model that holds training rows")
    parser.add_argument("--output", required=True, metavar="FILE", help="model.safetensors, or model.onnx")
    parser.add_argument("--fairness_level", type=float, help="of FEDORAPlus; any level needs no new training")
    parser.add_argument("--trial_seed", type=int, help="default: the first trial")
    parser.add_argument(
        "--selection", choices=["training_domain", "leave_one_out", "oracle"], help="default: the first"
    )
    parser.add_argument("--device", help="default: the kind that the job ran on")
    moved = parser.add_argument_group("where things are now, if they have moved since the sweep")
    moved.add_argument("--data_dir")
    moved.add_argument("--table", metavar="FILE")
    moved.add_argument("--plugin", metavar="FILE.py:Class")
    args = parser.parse_args(argv)

    from domainbed_fair.deploy import exporting
    from domainbed_fair.lib import devices

    devices.keep_freed_memory()
    exporting.export_model(exporting.ExportArgs.of(vars(args)))
    print(f"Wrote {args.output}, and its card {outputs.card_of(Path(args.output))}")


if __name__ == "__main__":
    sys.exit(main())
