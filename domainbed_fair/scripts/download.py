"""Fetch datasets, or say which file to put where when a licence is in the way."""

import sys
from pathlib import Path

from domainbed_fair.lib.errors import pick
from domainbed_fair.lib.job_args import DataArgs
from domainbed_fair.scripts import flags

OPEN_DATASETS = ["ccMNIST", "NYSF", "NYSF2014", "ACSExcerpts", "CensusKDD"]


@flags.command
def main(argv: flags.Argv) -> int:
    parser = flags.Parser("download", __doc__)
    parser.add_argument(
        "--datasets", nargs="+", default=OPEN_DATASETS, help=f"default: {' '.join(OPEN_DATASETS)}"
    )
    parser.add_argument(
        "--data_dir", type=Path, default=DataArgs.data_dir, help=f"default: {DataArgs.data_dir}"
    )
    parser.add_argument(
        "--mirror", metavar="URL", help="a server laid out like a data folder, in the publishers' place"
    )
    args = parser.parse_args(argv)

    from domainbed_fair.readers import downloads

    ready = True
    for name in [pick("dataset", name, downloads.FILES) for name in args.datasets]:
        if instructions := downloads.download(name, args.data_dir, args.mirror):
            print("\n  ".join([f"{name} is not ready:", *instructions]), file=sys.stderr)
            ready = False
        else:
            print(f"{name} is ready.")
    return 0 if ready else 1


if __name__ == "__main__":
    sys.exit(main())
