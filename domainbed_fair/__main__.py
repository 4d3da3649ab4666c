"""`domainbed-fair NAME` is `python -m domainbed_fair.scripts.NAME`."""

import importlib
import sys

from domainbed_fair.lib.errors import pick
from domainbed_fair.scripts import flags

COMMANDS = (
    *("train", "sweep", "collect_results", "list_top_hparams", "export", "predict", "calibrate", "audit"),
    *("describe", "save_images", "download", "benchmark"),
)


@flags.command
def main(argv: flags.Argv) -> int:
    name, *rest = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if name in ("-h", "--help"):
        print("usage: domainbed-fair COMMAND [--help]\n")
        for command in COMMANDS:
            print(f"  {command:18}{importlib.import_module(f'domainbed_fair.scripts.{command}').__doc__}")
        return 0
    return importlib.import_module(f"domainbed_fair.scripts.{pick('command', name, COMMANDS)}").main(rest)


if __name__ == "__main__":
    sys.exit(main())
