"""Files for a paper: LaTeX tables that can be input, and training curves for TensorBoard."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from domainbed_fair.lib import outputs
from domainbed_fair.lib.errors import UserError
from domainbed_fair.lib.files import write_atomically
from domainbed_fair.metrics import mean_where_defined
from domainbed_fair.records.runs import IN, OUT, Run
from domainbed_fair.reporting import render
from domainbed_fair.reporting.results import Collected
from domainbed_fair.reporting.tables import Grid


def file_name(text: str) -> str:
    return re.sub(r"\W+", "-", text).strip("-")[:80]


def latex_files(folder: Path, blocks: Iterable[render.Block]) -> dict[Path, str]:
    """One for each table, named after its title."""
    files: dict[Path, str] = {}
    for grid in (block for block in blocks if isinstance(block, Grid) and block.header):
        name = file_name(re.sub(r"selected by |( validation|, averaged| \(validation).*", "", grid.title))
        names = (
            f"{name}-{number}.tex" if number > 1 else f"{name}.tex" for number in range(1, len(files) + 2)
        )
        files[next(path for each in names if (path := folder / each) not in files)] = render.latex_table(grid)
    return files


def write_latex(files: dict[Path, str]) -> None:
    for path, table in files.items():
        write_atomically(path, outputs.sealed(table, "%", ""))


def write_curves(folder: Path, collected: Collected) -> None:
    try:
        from tensorboardX import SummaryWriter
    except ImportError:
        raise UserError("--tensorboard needs an extra: pip install 'domainbed_fair[tensorboard]'") from None
    experiments = {
        id(results.experiment): results.experiment for _, all_results in collected for results in all_results
    }
    for experiment in experiments.values():
        for label, runs in experiment.rows.items():
            for run in runs:
                held_out = file_name(" ".join(run.environments[env] for env in run.args["test_envs"]))[:40]
                draw, trial = run.args["hparams_seed"], run.args["trial_seed"]
                job = f"{held_out}-draw{draw}-trial{trial}-{file_name(run.id)[-6:]}"
                place = folder.joinpath(*map(file_name, [experiment.sweep.name, experiment.name, label]), job)
                if not any(place.glob("events.out.tfevents.*")):
                    # An absolute path, or the library would take a folder called s3 or gs for a cloud's.
                    with SummaryWriter(str(place.resolve())) as writer:
                        for tag, values in _curves(run):
                            for step, value in zip(run.series["step"], values, strict=True):
                                if not np.isnan(value):
                                    writer.add_scalar(tag, value, step)


def _curves(run: Run) -> Iterator[tuple[str, np.ndarray]]:
    for name, values in run.series.items():
        if name != "step":
            yield f"training/{name}", np.array(values, float)
    splits = {
        "train": (run.sources, IN),
        "validation": (run.sources, OUT),
        "test": (run.args["test_envs"], IN),
    }
    for metric in [*run.metric_names, *run.own]:
        for split, (envs, part) in splits.items():
            yield f"{split}/{metric}", mean_where_defined(run.metric(metric)[:, envs, part], 1)
