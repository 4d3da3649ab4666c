"""Train one algorithm on one dataset, with some domains held out."""

import sys

from domainbed_fair.lib.errors import UserError
from domainbed_fair.lib.job_args import JobArgs
from domainbed_fair.scripts import flags


@flags.command
def main(argv: flags.Argv) -> None:
    parser = flags.Parser("train", __doc__)
    flags.add_job_flags(parser, "ERM")
    parser.add_argument("--output_dir", help=f"default: {JobArgs.output_dir}")
    args = JobArgs.of(vars(parser.parse_args(argv)))

    from domainbed_fair.lib import devices
    from domainbed_fair.records import job_folders
    from domainbed_fair.sweeps import running
    from domainbed_fair.training import jobs

    devices.resolve_device(args.device)
    devices.keep_freed_memory()
    try:
        running.run_job(jobs.plan_job(args))
    except (job_folders.Busy, FloatingPointError) as error:
        raise UserError(str(error)) from error


if __name__ == "__main__":
    sys.exit(main())
