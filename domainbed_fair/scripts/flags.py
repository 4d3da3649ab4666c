"""Flags that several commands share, and how a command ends. Their defaults live in `lib/job_args.py`."""

import argparse
import functools
import gc
import io
import logging
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from domainbed_fair.lib.errors import UserError, unknown
from domainbed_fair.lib.job_args import TASKS, DataArgs, JobArgs

Argv = Sequence[str] | None
LIST: dict[str, Any] = {"nargs": "+", "action": "extend"}


class Parser(argparse.ArgumentParser):
    def __init__(self, name: str, description: str | None) -> None:
        super().__init__(prog=f"domainbed-fair {name}", description=description, allow_abbrev=False)

    def _parse_optional(self, argument: str) -> Any:
        """Flags have two hyphens, so a domain may be called -north."""
        return super()._parse_optional(argument) if argument.startswith("--") or argument == "-h" else None

    def error(self, message: str) -> NoReturn:
        if message.startswith("unrecognized arguments: -"):
            raise unknown("flag", message.split()[2], self._option_string_actions)
        raise UserError(f"{message} (see {self.prog} --help)")


def command(function: Callable[[Argv], int | None]) -> Callable[..., int]:
    """Print the library's log, and end a user's mistake with one line."""

    @functools.wraps(function)
    def run(argv: Argv = None) -> int:
        gc.set_threshold(100_000)  # by default, a fifth of importing torch goes to looking for garbage
        if isinstance(sys.stdout, io.TextIOWrapper):  # a terminal may lack the letters of a user's names
            sys.stdout.reconfigure(errors="backslashreplace")
        logger = logging.getLogger("domainbed_fair")
        logger.setLevel(logging.INFO)
        logger.handlers, logger.propagate = [_Printer()], False
        try:
            return function(argv) or 0
        except BrokenPipeError:  # the output went to `head` or a closed pager
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 0
        except (UserError, OSError) as error:
            print(f"error: {error}", file=sys.stderr)
            return 2
        except KeyboardInterrupt:
            print("\nStopped. The same command goes on from here.", file=sys.stderr)
            return 130

    return run


class _Printer(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm  # prints above any progress bar

        tqdm.write(record.getMessage())
        sys.stdout.flush()


def add_data_flags(parser: Parser) -> None:
    parser.add_argument(
        "--data_dir", help=f"where the datasets are; may be read-only (default: {DataArgs.data_dir})"
    )
    table = parser.add_argument_group("your own table, given as the dataset")
    table.add_argument("--label", help="COL, COL=VALUE, COL=A,B, or a comparison such as 'COL>=25'")
    table.add_argument("--sensitive", **LIST, help="as --label; several give the intersections")
    table.add_argument("--domain", **LIST, help="the columns whose values are held out in turn")
    table.add_argument("--drop", **LIST, metavar="COL", help="columns that are no inputs")
    table.add_argument("--numeric", **LIST, metavar="COL", help="inputs that are quantities")
    table.add_argument("--weight", metavar="COL", help="row weights, in training and in every metric")
    table.add_argument(
        "--unit", metavar="COL", help="whose row it is; a unit never lies on both sides of a split"
    )
    table.add_argument("--domain_order", **LIST, metavar="NAME", help="every domain, the earliest first")
    table.add_argument("--image", metavar="COL", help="the column of image paths, relative to the table")
    add_file_flags(table, "columns that hold codes or names, even if they look like numbers or ids")


def add_file_flags(parser: Parser | argparse._ArgumentGroup, categorical: str) -> None:
    """Those that say how one file is written."""
    parser.add_argument("--categorical", **LIST, metavar="COL", help=categorical)
    parser.add_argument(
        "--na_values", **LIST, metavar="VALUE", help="missing-value codes: VALUE or COL=VALUE"
    )
    parser.add_argument("--columns", **LIST, metavar="NAME", help="the names, for a file with no header")
    parser.add_argument(
        "--decimal", choices=[".", ","], metavar="MARK", help=". or , where the file leaves it open"
    )


def add_model_flags(parser: Parser) -> None:
    """An exported model, and the new rows that it is given."""
    parser.add_argument("--model", required=True, type=Path, metavar="FILE")
    parser.add_argument(
        "--input",
        required=True,
        nargs="+",
        type=Path,
        help="a table, a folder of tables, or image files and folders",
    )
    parser.add_argument("--algorithm", metavar="FILE.py:name", help="for a model that needs its own code")
    add_file_flags(parser, "columns whose many unknown values really are new categories")


def add_decision_flags(parser: Parser, rows: str) -> None:
    parser.add_argument(
        "--threshold", type=float, metavar="T", help="decide positive from this probability up"
    )
    parser.add_argument(
        "--top", type=float, metavar="SHARE", help=f"decide positive for this share of {rows}"
    )


def add_training_flags(parser: Parser) -> None:
    """Those of `train` that a sweep passes to all its jobs."""
    parser.add_argument("--task", choices=TASKS, help=f"default: {JobArgs.task}")
    parser.add_argument("--hparams", metavar="JSON", help="hyperparameters to fix, such as '{\"lr\": 0.001}'")
    parser.add_argument(
        "--forward", action="store_true", help="domains are in order of time; train on the earlier ones only"
    )
    add_decision_flags(parser, "each domain")
    parser.add_argument("--seed", type=int, help="of the weights and the batches")
    parser.add_argument("--steps", type=int, help="default: the dataset's")
    parser.add_argument(
        "--checkpoint_freq", type=int, help="steps between evaluations (default: the dataset's)"
    )
    parser.add_argument(
        "--holdout_fraction", type=float, help=f"for validation (default: {JobArgs.holdout_fraction})"
    )
    parser.add_argument(
        "--uda_holdout_fraction",
        type=float,
        help="of the target, to adapt on (default: half under adaptation)",
    )
    parser.add_argument("--skip_model_save", action="store_true", help="keep no weights")
    parser.add_argument(
        "--save_model_every_checkpoint", action="store_true", help="keep the weights of every evaluation"
    )
    parser.add_argument("--device", help="auto, cpu, cuda or cuda:N")
    parser.add_argument(
        "--metric",
        **LIST,
        metavar="FILE.py:function",
        help="also record function(y, probabilities, z), under its name",
    )
    add_data_flags(parser)


def add_job_flags(parser: Parser, algorithm: str) -> None:
    parser.add_argument(
        "--dataset", help="a built-in dataset, your own table, or FILE.py:Class (default: Adult)"
    )
    parser.add_argument(
        "--algorithm", default=algorithm, help=f"a name, or FILE.py:Class (default: {algorithm})"
    )
    parser.add_argument(
        "--test_envs", "--test_env", **LIST, help="held-out domains, by name or index (default: the first)"
    )
    # A sweep's commands pass these on.
    parser.add_argument("--algorithm_name", help=argparse.SUPPRESS)
    parser.add_argument("--folds", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--paired", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--hparams_seed", type=int, help="which random draw; 0 is the defaults")
    parser.add_argument("--trial_seed", type=int, help="of the splits and the draws")
    add_training_flags(parser)


def add_selection_flags(parser: Parser) -> None:
    parser.add_argument(
        "--criterion",
        choices=["fair", "acc"],
        default="fair",
        help="fair (default): each algorithm's own metric, among accurate candidates; acc: DomainBed's",
    )
    parser.add_argument(
        "--fairness_metric", help="select all algorithms by this metric, such as dp or eo_diff"
    )


def add_row_flags(parser: Parser) -> None:
    """Those that pick one algorithm's row out of the results."""
    parser.add_argument("--input_dir", required=True, help="a sweep, or a folder of sweeps")
    add_selection_flags(parser)
    parser.add_argument("--dataset", help="as the tables name it; needed if there are several")
    parser.add_argument("--algorithm", required=True, help="as the tables name it")
