"""Print a dataset's label rates by group and the shifts between its domains."""

import sys
from pathlib import Path

from domainbed_fair.lib.job_args import JobArgs
from domainbed_fair.scripts import flags


@flags.command
def main(argv: flags.Argv) -> None:
    parser = flags.Parser("describe", __doc__)
    parser.add_argument(
        "--dataset", help="a built-in dataset, or your own table (default: Adult, or the run's)"
    )
    parser.add_argument(
        "--run", "--input_dir", type=Path, help="a finished job's folder: adds the terms of Theorem 2"
    )
    parser.add_argument("--hparams", metavar="JSON", help="the dataset's, such as '{\"image_size\": 64}'")
    parser.add_argument(
        "--no_shifts", action="store_true", help="skip the distances, which take a classifier"
    )
    flags.add_data_flags(parser)
    args = parser.parse_args(argv)

    from domainbed_fair.diagnostics import description
    from domainbed_fair.lib import devices
    from domainbed_fair.reporting import render, summaries

    devices.keep_freed_memory()
    run = description.finished_run(args.run) if args.run else None
    given = {name: value for name, value in vars(args).items() if value is not None}
    described = description.Description(JobArgs.of((run.args if run else {}) | given))
    print(summaries.data_summary(described.name, described.samples), end="\n\n")
    print(render.text([described.dependence()]), flush=True)
    if not args.no_shifts:
        print(f"\n{render.text([described.shifts()])}", flush=True)
    if run:
        print(f"\n{render.text([described.bound(run)])}")


if __name__ == "__main__":
    sys.exit(main())
