import contextlib
import io
import json
from typing import NamedTuple

import numpy as np
import torch

from domainbed_fair import algorithms, metrics
from domainbed_fair.__main__ import main
from domainbed_fair.lib.job_args import JobArgs
from domainbed_fair.readers import synthetic
from domainbed_fair.records.runs import read_records
from domainbed_fair.training.jobs import plan_job
from domainbed_fair.training.loop import Training

ROLES = ["--label", "label", "--sensitive", "group", "--domain", "site"]
SMALL_IMAGES = {"backbone": "small_cnn", "image_size": 16, "batch_size": 16}
NETWORKS = [name for name in algorithms.BUILT_IN if algorithms.get_algorithm_class(name).ITERATIVE]
FOR_IMAGES = ("ColorJitter", "ERM_WeakView")
VARIANTS = [(name, {}) for name in NETWORKS] + [
    ("FATDM", {"fatdm_translator": "cyclegan"}),
    ("FEDORA", {"t_anchor": 0, "fair_gap": "pooled", "fair_notion": "equalized_odds", "hue_turn": 0.5}),
    ("DANN", {"grad_penalty": 1}),
]


class Outcome(NamedTuple):
    code: int
    out: str
    err: str


def run(*arguments):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        code = main([json.dumps(value) if isinstance(value, dict) else str(value) for value in arguments])
    return Outcome(code, out.getvalue(), err.getvalue())


def succeed(*arguments):
    outcome = run(*arguments)
    assert outcome.code == 0, outcome
    return outcome.out


def refusal(*arguments):
    """The one line with which the command stops."""
    outcome = run(*arguments)
    assert outcome.code == 2 and outcome.err.count("\n") == 1, outcome
    return outcome.err


def launch(table, folder, *flags):
    """The arguments of a small sweep. Later flags replace these."""
    shape = ["--algorithms", "ERM", "--n_hparams", 1, "--n_trials", 1, "--single_test_envs", "--steps", 21]
    return [
        "sweep",
        "launch",
        "--datasets",
        table,
        *ROLES,
        *shape,
        "--checkpoint_freq",
        10,
        "--output_dir",
        folder,
        *flags,
    ]


def write_table(frame, folder, name="people.csv"):
    frame.to_csv(folder / name, index=False)
    return folder / name


def prepared(dataset, algorithm, steps=200, flags=None, **hparams):
    """A `Training` on a synthetic table, with the first site held out."""
    is_images = dataset.name == "images.csv"
    small = SMALL_IMAGES if is_images else {"batch_size": 64}
    if not algorithms.get_algorithm_class(algorithm).ITERATIVE:
        small = {name: value for name, value in small.items() if name != "batch_size"}
    args = {
        "dataset": dataset,
        "algorithm": algorithm,
        "steps": steps,
        "checkpoint_freq": steps,
        "hparams": small | hparams,
        "image": "image" if is_images else None,
        "device": "cpu",
    }
    return Training(plan_job(JobArgs.of(synthetic.TABLE_FLAGS | args | (flags or {}))))


def trained(*arguments, **options):
    training = prepared(*arguments, **options)
    list(training.run())
    return training


def validation(training, metric, last=1):
    """Averaged over the sources and the last checkpoints."""
    records = training.records[-last:]
    return np.mean([record[f"env{env}_out_{metric}"] for env in training.sources for record in records])


def first_batch(training):
    return next(training.algorithm.batches(training.train))


def measure(y, probabilities, z, num_groups):
    """What a record says of one split."""
    rows = metrics.Splits(y, z, num_groups, np.array([len(y)]))
    found = rows.measure(probabilities, probabilities.argmax(1))
    return {name: metrics.listed(values)[0] for name, values in found.items()}


def weights(module):
    return torch.cat([parameter.detach().flatten() for parameter in module.parameters()])


def comparable_records(sweep):
    """By job, without timings and folders."""
    found = {}
    for path in sweep.glob("*/results.jsonl"):
        found[path.parent.name] = records = read_records(path)
        for record in records:
            del record["step_time"], record["args"]["output_dir"]
    return found
