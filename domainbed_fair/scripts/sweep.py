"""Run many jobs. After any interruption, the same `launch` goes on where it stopped."""

import argparse
import datetime
import sys
from pathlib import Path

from domainbed_fair.lib import shell
from domainbed_fair.lib.errors import UserError, plain
from domainbed_fair.lib.job_args import JobArgs, LaunchOptions, SweepShape
from domainbed_fair.records.sweep_plan import delete_jobs, incomplete_jobs, status_of
from domainbed_fair.scripts import flags

QUICK_START = (
    "--datasets Adult --algorithms ERM FEDORA_NoT FEDORA FEDORAPlus --n_hparams 1 --n_trials 2 "
    "--single_test_envs --output_dir results/quickstart --skip_confirmation"
)
ADAPTATION_START = (
    "--datasets Shapes3D --algorithms ERM LAFTR FCR --n_hparams 1 --n_trials 1 --test_envs target "
    "--output_dir results/quickstart --skip_confirmation"
)
LINES_SHOWN = 20


@flags.command
def main(argv: flags.Argv) -> int | None:
    parser, argv = make_parser(), list(sys.argv[1:] if argv is None else argv)
    args = parser.parse_args(argv)
    if args.command == "launch" and not args.datasets:
        argv.remove("launch")
        start = ADAPTATION_START if args.task == "domain_adaptation" else QUICK_START
        argv = ["launch", *start.split(), *argv]
        print(f"The quick start: {shell.command_line('domainbed-fair', 'sweep', *argv)}")
        args = parser.parse_args(argv)
    if not args.output_dir and args.datasets:
        raise UserError("give --output_dir, such as results/my_sweep")
    if args.samples and args.command != "pack":
        raise UserError("--samples is a flag of `sweep pack`")
    folder = Path(args.output_dir or "results/quickstart")
    return {"launch": launch, "status": status, "delete_incomplete": delete_incomplete, "pack": pack}[
        args.command
    ](args, folder)


def make_parser() -> flags.Parser:
    parser = flags.Parser("sweep", __doc__)
    parser.add_argument("command", choices=["launch", "status", "delete_incomplete", "pack"])
    parser.add_argument("--output_dir", "--input_dir", help="the sweep's folder")
    parser.add_argument(
        "--datasets",
        "--dataset",
        nargs="+",
        help="built-in ones, your own table, or FILE.py:Class (default: the quick start)",
    )
    parser.add_argument(
        "--algorithms", "--algorithm", nargs="+", help="names, or FILE.py:Class (default: all)"
    )
    parser.add_argument("--n_hparams_from", type=int, help="the first hyperparameter draw; 0 is the defaults")
    parser.add_argument(
        "--n_hparams", type=int, help=f"the draw to stop before (default: {SweepShape.n_hparams})"
    )
    parser.add_argument("--n_trials", type=int, help=f"default: {SweepShape.n_trials}")
    parser.add_argument(
        "--single_test_envs", action="store_true", help="no paired runs, so no leave-one-domain-out"
    )
    parser.add_argument(
        "--test_envs", "--test_env", nargs="+", help="hold out only these, in turn (default: each)"
    )
    parser.add_argument("--source_envs", nargs="+", help="train on these alone, and test on all the others")
    parser.add_argument(
        "--folds", type=int, metavar="K", help="hold the domains out in K sets (default: 5, above 8 domains)"
    )
    parser.add_argument("--samples", action="store_true", help="pack also the sample rows or images")
    parser.add_argument("--skip_confirmation", action="store_true")
    parser.add_argument(
        "--command_launcher", help="local (default), multi_gpu, slurm, dummy, or FILE.py:function"
    )
    parser.add_argument(
        "--workers", type=int, help="jobs at a time, for each GPU under multi_gpu (default: what fits)"
    )
    flags.add_training_flags(parser)
    slurm = parser.add_argument_group("the slurm launcher")
    slurm.add_argument("--slurm_partition")
    slurm.add_argument("--slurm_account")
    for name, meaning in {
        "time": f"minutes for each array task (default: {LaunchOptions.slurm_time})",
        "cpus": "for each task",
        "gpus": "for each task",
        "mem_gb": "for each task",
        "bundle": "jobs in each task (default: by the kind of data)",
        "parallelism": f"tasks at a time (default: {LaunchOptions.slurm_parallelism})",
    }.items():
        slurm.add_argument(f"--slurm_{name}", type=int, metavar="N", help=meaning)
    return parser


def launch(args: argparse.Namespace, folder: Path) -> int:
    from domainbed_fair import command_launchers
    from domainbed_fair.lib import devices
    from domainbed_fair.sweeps import costs, machine
    from domainbed_fair.sweeps.planning import plan_sweep

    options = LaunchOptions.of(vars(args))
    launcher = command_launchers.find(options.command_launcher)
    shape, job_args = SweepShape.of(vars(args)), JobArgs.of(vars(args))
    if launcher is command_launchers.local:  # any other may run its jobs on another machine
        devices.present_device(job_args.device)
    sweep = plan_sweep(job_args, shape)
    waiting = sweep.unfinished()
    print(f"{len(sweep.jobs):,} jobs: {len(sweep.jobs) - len(waiting):,} finished, {len(waiting):,} to run.")
    if waiting:
        print(costs.cost_of(waiting, shape, options.workers or machine.usable_cpus()), flush=True)
    if waiting and not confirmed(args):
        return 1
    if failures := sweep.launch(launcher, options):
        print(f"{len(failures):,} jobs failed. The same command tries them again.", file=sys.stderr)
        print(listing(failures), file=sys.stderr)
        return 1
    if left := len(sweep.unfinished()):
        print(f"{left:,} jobs have not finished. `sweep status` follows those that run elsewhere.")
    else:
        print(f"All finished. Next: {shell.command_line('collect_results', '--input_dir', str(folder))}")
    return 0


def status(args: argparse.Namespace, folder: Path) -> None:
    found = status_of(folder)
    stale = f", {found.stale:,} stale (a later launch has replaced them)" if found.stale else ""
    print(
        f"{found.done:,} done, {len(found.running):,} running, "
        f"{len(found.failed):,} failed, {found.waiting:,} waiting{stale}"
    )
    for title, lines in ("Running", found.running), ("Failed", found.failed):
        if lines:
            print(f"{title}:\n{listing(lines)}")
    if found.seconds_left is not None:
        print(f"Time left: about {datetime.timedelta(seconds=round(found.seconds_left))}")
    elif not found.running and (found.waiting or found.failed):
        print("Nothing is running here. The same `sweep launch` goes on from here.")


def delete_incomplete(args: argparse.Namespace, folder: Path) -> int:
    """Flags that are given narrow the jobs, as in DomainBed."""

    def chosen(job: dict) -> bool:
        return (
            (not args.datasets or plain(job["dataset"]) in map(_dataset_name, args.datasets))
            and (not args.algorithms or any(_is_algorithm_of(job, spec) for spec in args.algorithms))
            and (args.n_hparams_from or 0) <= job["hparams_seed"] < (args.n_hparams or sys.maxsize)
            and job["trial_seed"] < (args.n_trials or sys.maxsize)
        )

    jobs = incomplete_jobs(folder, chosen)
    print(f"{len(jobs):,} jobs are incomplete and not running.")
    if jobs and not confirmed(args):
        return 1
    print(f"Deleted {delete_jobs(folder, jobs):,}.")
    return 0


def _dataset_name(spec: str) -> str:
    return plain(Path(spec.rpartition(":")[2]).name.split(".")[0])


def _is_algorithm_of(job: dict, spec: str) -> bool:
    """A plug-in's row may be called `Name` or `file.Name`."""
    place, _, name = spec.rpartition(":")
    if place and "source" in job:
        return job["algorithm"].rpartition(".")[2] == name and job["source"] is not None
    return plain(job["algorithm"]) == plain(name)


def pack(args: argparse.Namespace, folder: Path) -> None:
    from domainbed_fair.records.finding import pack_sweep

    path, count = pack_sweep(folder, args.samples)
    print(f"Packed {count:,} finished jobs into {path} ({path.stat().st_size / 1000:,.0f} kB).")


def confirmed(args: argparse.Namespace) -> bool:
    return (
        args.skip_confirmation
        or not sys.stdin.isatty()
        or input("Go on? [y/N] ").strip().lower() in ("y", "yes")
    )


def listing(lines: list[str]) -> str:
    if len(lines) > LINES_SHOWN:
        lines = [*lines[:LINES_SHOWN], f"and {len(lines) - LINES_SHOWN:,} more"]
    return "\n".join(f"  {line}" for line in lines)


if __name__ == "__main__":
    sys.exit(main())
