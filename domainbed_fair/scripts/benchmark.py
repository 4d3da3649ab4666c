"""Time sweeps, algorithms, data loading and commands, at two sizes. docs/speed.md explains each part."""

import logging
import sys
import tempfile
from pathlib import Path

from domainbed_fair.scripts import flags

PARTS = ["sweep", "tables", "domains", "images", "precision", "loading", "commands"]
LONG_PARTS = ["domainbed", "experiments", "frontier", "wide"]


@flags.command
def main(argv: flags.Argv) -> None:
    parser = flags.Parser("benchmark", __doc__)
    parser.add_argument(
        "--only", nargs="+", choices=PARTS + LONG_PARTS, default=PARTS, help="default: all but the last four"
    )
    parser.add_argument("--algorithms", nargs="+", help="names, or FILE.py:Class (default: all)")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies all sizes and lengths")
    parser.add_argument("--device", default="cpu", help="cpu (default) or cuda")
    parser.add_argument("--data_dir", help="adds ccMNIST to experiments, and ACSIncome to frontier")
    parser.add_argument("--markdown", action="store_true")
    args = parser.parse_args(argv)
    if args.scale <= 0:
        parser.error("--scale must be above 0")

    from domainbed_fair.diagnostics.benchmarking import Benchmark
    from domainbed_fair.diagnostics.workbench import Workbench
    from domainbed_fair.lib import devices
    from domainbed_fair.reporting import render

    device = devices.present_device(args.device)
    logging.getLogger("domainbed_fair").setLevel(logging.WARNING)
    with tempfile.TemporaryDirectory() as scratch:
        benchmark = Benchmark(
            Workbench(Path(scratch), args.scale, str(device)), args.algorithms, args.data_dir
        )
        for part in args.only:
            print(
                (render.markdown if args.markdown else render.text)([getattr(benchmark, part)()]),
                end="\n\n",
                flush=True,
            )


if __name__ == "__main__":
    sys.exit(main())
