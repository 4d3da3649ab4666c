"""From a sweep to the one model that it selected: from the weights that its job kept, or by a replay."""

import contextlib
import dataclasses
import json
import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
from torch import Tensor

from domainbed_fair import datasets
from domainbed_fair.correction import frontier
from domainbed_fair.data.samples import environment_index
from domainbed_fair.deploy import models
from domainbed_fair.deploy.prediction import Predictor
from domainbed_fair.lib import devices, outputs
from domainbed_fair.lib.errors import UserError, listed, pick
from domainbed_fair.lib.hashing import without_paths
from domainbed_fair.lib.job_args import Arguments, JobArgs, check_shares
from domainbed_fair.metrics import METRICS
from domainbed_fair.model_selection import RULES, Criterion, Selected, select
from domainbed_fair.readers import embedding
from domainbed_fair.readers.table_folders import is_pattern
from domainbed_fair.records.finding import Sweep, inputs_of, named_files, places_of
from domainbed_fair.records.job_folders import LAST_MODEL, JobFolder
from domainbed_fair.records.runs import IN, OUT, Record, Run
from domainbed_fair.reporting import marks
from domainbed_fair.reporting.cards import write_card
from domainbed_fair.reporting.experiments import Experiment
from domainbed_fair.reporting.levels import at_level
from domainbed_fair.reporting.results import AVERAGE, Results, find_row
from domainbed_fair.reporting.summaries import checkpoint_line
from domainbed_fair.reporting.tables import formatted, with_error
from domainbed_fair.training.jobs import Job, plan_job
from domainbed_fair.training.loop import Training
from domainbed_fair.training.rows import TRAINING_ROWS_MEASURED

log = logging.getLogger(__name__)

SCORE_TOLERANCE = 1e-3  # of AUROC: other hardware may round otherwise, and still decide every row alike
NOT_ADAPTED = "This model was trained on every domain, and adapted to none, so those figures may flatter it."
PARTS = {"in": IN, "out": OUT}


@dataclass(frozen=True, kw_only=True)
class ExportArgs(Arguments):
    input_dir: str
    algorithm: str
    output: str
    dataset: str | None = None
    test_env: int | str | None = None
    all_domains: bool = False
    retrain: bool = False
    samples: bool = False
    fairness_level: float | None = None
    trial_seed: int | None = None  # the first
    selection: str = "training_domain"
    criterion: str = "fair"
    fairness_metric: str | None = None
    data_dir: str | None = None  # these three say where things lie now, if they have moved
    table: str | None = None
    plugin: str | None = None
    device: str | None = None


def export_model(args: ExportArgs) -> Callable[[], Predictor]:
    """Write the model and its card. The result builds the model, for whoever needs it."""
    experiment, label = find_row(args.input_dir, args.dataset, args.algorithm)
    output, sweep = Path(args.output), experiment.sweep
    moved = named_files({"dataset": args.table, "algorithm": args.plugin}, {})
    outputs.check_model(output, [*moved, *inputs_of([sweep])])
    outputs.check(outputs.card_of(output), outputs.CARD)
    choice = _choose(experiment, label, args)
    run = choice.run
    if args.fairness_level is not None:
        _check_level(run, args.fairness_level)
    log.info(
        "Selected draw %d of trial %d, at step %d",
        run.args["hparams_seed"],
        run.args["trial_seed"],
        choice.step,
    )
    doubts = {
        marks.CONSTANT: choice.constant,
        marks.BALANCED: choice.by_balanced_accuracy,
        marks.UNMEASURED: choice.unmeasured,
        marks.POOLED: choice.pooled,
    }
    for mark in (mark for mark, applies in doubts.items() if applies):
        log.warning("Note: %s.", marks.MARKS[mark])
    if not (args.all_domains or args.retrain) and (kept := _kept_model(choice, args.samples)):
        if args.table:  # it is not needed, but whoever names it takes it for the model's data
            _training_of(run, sweep, args)
        info, tensors = outputs.model_info(kept), _with_backbone(kept, run, sweep)
    elif "@" in label.partition(" ")[0] and not args.plugin:
        raise UserError(f"{label} is an earlier version of the algorithm; give its code as --plugin")
    else:
        model = _trained_again(choice, _training_of(run, sweep, args), args)
        info, tensors = model.info, model.tensors
    if args.fairness_level is not None:
        info = _at_level(info, args.fairness_level)
    for sentence in frontier.sentences(info["outlook"]) if "outlook" in info else []:
        log.log(logging.INFO if info["outlook"]["within_reach"] else logging.WARNING, "%s", sentence)

    def build() -> Predictor:
        own_code = args.plugin or (_own_code(run, sweep) if outputs.is_graph(output) else None)
        return Predictor(models.Model.built(info, tensors, own_code, output))

    if outputs.is_graph(output):
        build().save(output)
    else:
        models.write_model(output, info, tensors)
    write_card(output, info, _evidence(experiment, label, args))
    return build


def _own_code(run: Run, sweep: Sweep) -> str | None:
    spec = run.args["algorithm"]
    return _found(spec, sweep, "--plugin FILE.py:Class") if ".py:" in spec else spec if ":" in spec else None


def _evidence(experiment: Experiment, label: str, args: ExportArgs) -> list[str]:
    """What the algorithm's row showed."""
    alone = dataclasses.replace(experiment, rows={label: experiment.rows[label]})
    results = Results(alone, "training_domain", Criterion(args.criterion, args.fairness_metric))
    if results.is_empty:
        return experiment.caveats
    accuracy, ratio = (with_error(results, label, AVERAGE, metric) for metric in ("acc", "dp"))
    if args.fairness_level is not None:
        accuracy, ratio = (
            formatted(at_level(results, label, metric, args.fairness_level), metric)
            for metric in ("acc", "dp")
        )
    return [
        f"In its sweep, this algorithm had an accuracy of {accuracy}% and a DP of {ratio} on "
        f"{results.tested_on} ({results.names(results.envs)}).",
        *([NOT_ADAPTED] if args.all_domains and experiment.task == "domain_adaptation" else []),
        *experiment.caveats,
    ]


def _check_level(run: Run, level: float) -> None:
    if level:  # 0 asks for no correction
        check_shares(fairness_level=level)
    if "outlook" not in run.header:
        raise UserError(
            f"--fairness_level moves the correction of FEDORAPlus, and this {run.algorithm} has none"
        )
    if run.header["outlook"]["calibration"]:
        raise UserError("this model was calibrated to one level; export it as it is, and use `calibrate`")


def _at_level(info: dict[str, Any], level: float) -> dict[str, Any]:
    """Of its measured figures, only those of the test rows are known for every level."""
    corrections = frontier.Frontier.from_json(info["frontier"])
    index = corrections.index_for(level)
    tests = info["frontier_tests"].items()
    return info | {
        "hparams": info["hparams"] | {"fairness_level": level},
        "outlook": corrections.outlook(level),
        "threshold": corrections.at(level).threshold,
        "metrics": {
            name: {metric: values[index] for metric, values in own.items() if metric in METRICS}
            for name, own in tests
        },
    }


def origin(job: Job) -> dict[str, Any]:
    """What a kept model says of itself, for `export` to know it by."""
    return {"job": job.id, "backbone_digest": without_paths(job.hparams).get("backbone_weights")}


def _kept_model(choice: Selected, samples: bool) -> Path | None:
    """Files of the first release name no job, and may hold rare values, so they count as samples."""
    run = choice.run
    for path in [JobFolder(run.folder).model_at(choice.step), run.folder / LAST_MODEL] if run.folder else []:
        with contextlib.suppress(OSError, safetensors.SafetensorError), safetensors.safe_open(path, "pt"):
            info = outputs.model_info(path)
            is_the_jobs = info["job"] == run.id if "job" in info else samples and info.get("held_out")
            if is_the_jobs and info["step"] == choice.step:
                return path
    return None


def _with_backbone(kept: Path, run: Run, sweep: Sweep) -> dict[str, Tensor]:
    """A job keeps no copy of a frozen backbone, so the file of its weights must still be the same."""
    hparams, info, tensors = (
        run.header["hparams"],
        outputs.model_info(kept),
        safetensors.torch.load(kept.read_bytes()),
    )
    if not hparams.get("freeze_backbone") or any(name.startswith("backbone.") for name in tensors):
        return tensors
    if hparams.get("backbone_weights"):
        hparams = hparams | {"backbone_weights": _found(hparams["backbone_weights"], sweep)}
        if without_paths(hparams)["backbone_weights"] != info["backbone_digest"]:
            raise UserError(f"{hparams['backbone_weights']} has changed since the sweep; restore it")
    backbone = embedding.frozen_backbone(hparams, False).state_dict(prefix="backbone.")
    return tensors | {name: value.contiguous().clone() for name, value in backbone.items()}


def _training_of(run: Run, sweep: Sweep, args: ExportArgs) -> Training:
    training = Training(_job_of(run, sweep, args))
    if training.job.fingerprint != run.header["fingerprint"] and not _is_first_releases_data(run, training):
        raise UserError(f"the data of {run.dataset} has changed since the sweep; restore it, or launch again")
    return training


def _trained_again(choice: Selected, training: Training, args: ExportArgs) -> models.Model:
    run, job = choice.run, training.job
    with devices.cpu_threads(run.header["threads"]), contextlib.closing(training.run()) as records:
        record = next(record for record in records if record["step"] == choice.step)
        if not (args.all_domains or _matches(record, choice)):
            if not args.retrain:
                raise UserError(
                    "no weights of the selected step are at hand, and a replay differs from its record, as "
                    "the code or the hardware does; add --retrain to take the new model, with its own figures"
                )
            log.warning("This model is not the one in the tables. Its file holds its own figures.")
        if args.fairness_level is None:
            log.info("%s", checkpoint_line(record))
        if args.all_domains and job.algorithm_version != run.header["algorithm_version"]:
            log.warning("%s has changed since the sweep, and today's trained this model.", run.algorithm)
        return models.Model.of(training, args.samples)


def _matches(record: Record, choice: Selected) -> bool:
    run = choice.run
    assert run.counts is not None
    same_decisions = record["environments"] == run.environments and all(
        np.array_equal(record[f"env{env}_{name}_counts"], counts[part])
        for env, counts in enumerate(run.counts[choice.checkpoint])
        for name, part in PARTS.items()
    )
    if not same_decisions:
        return False
    replayed, recorded = np.array([record[f"env{choice.env}_in_auroc"], choice.value("auroc")], float)
    return bool(np.isclose(replayed, recorded, rtol=0, atol=SCORE_TOLERANCE, equal_nan=True))


def _is_first_releases_data(run: Run, training: Training) -> bool:
    """Its fingerprints were of another kind, so the labels that it counted must vouch for the data."""
    assert run.counts is not None
    samples = training.rows.samples
    if "protocol" in run.header or not set(samples.domains) <= set(run.environments):
        return False
    for name, labels in zip(samples.domains, samples.cell_counts().sum(-1), strict=True):
        env = run.environments.index(name)
        counted = run.counts[0, env].sum((1, 3))  # part × label
        if env in run.args["test_envs"]:
            is_whole = not run.args["uda_holdout_fraction"]
        else:
            is_whole = counted[IN].sum() < TRAINING_ROWS_MEASURED
        if is_whole and not np.array_equal(counted.sum(0), labels):
            return False
        rounding = run.counts[0, env, OUT].size  # the split is rounded for each group and label
        if abs(counted[OUT].sum() - run.args["holdout_fraction"] * labels.sum()) > rounding:
            return False
    return True


def _choose(experiment: Experiment, label: str, args: ExportArgs) -> Selected:
    runs = experiment.rows[label]
    if runs[0].counts is None:
        raise UserError("these records were written by DomainBed, so their jobs cannot be replayed")
    trial = min(run.args["trial_seed"] for run in runs) if args.trial_seed is None else args.trial_seed
    runs = [run for run in runs if run.args["trial_seed"] == trial]
    if args.test_env is not None:
        env = environment_index(args.test_env, tuple(experiment.environments))
        rule = pick("selection", args.selection, RULES)
    elif args.all_domains:
        tested = [env for run in runs for env in run.tested] or [0]
        env = max(tested) if runs and runs[0].args.get("forward") else min(tested)
        rule = "all_sources"
    else:
        raise UserError(
            f"give --test_env ({listed(experiment.environments)}), or --all_domains for deployment"
        )
    if choice := select(runs, env, rule, Criterion(args.criterion, args.fairness_metric)):
        return choice
    raise UserError(
        f"no finished job of {label} in trial {trial} serves {rule} on {experiment.environments[env]}"
    )


def _job_of(run: Run, sweep: Sweep, args: ExportArgs) -> Job:
    """With the recorded hyperparameters, whatever the defaults are today, and the files as they lie now."""
    dataset, algorithm = run.args["dataset"], run.args["algorithm"]
    if not args.table and dataset not in datasets.DATASETS and _names_a_file(dataset, "dataset"):
        dataset = _found(dataset, sweep, "--table")
    if not args.plugin and ".py:" in algorithm:
        algorithm = _found(algorithm, sweep, "--plugin FILE.py:Class")
    if run.args["algorithm"] == "FEDORAPlus" and "outlook" not in run.header:
        raise UserError("this job is of the earlier FEDORAPlus, which can no longer be trained; launch again")
    hparams = {
        name: _found(value, sweep) if _names_a_file(value, name) else value
        for name, value in run.header["hparams"].items()
    }
    changes = {
        "dataset": args.table or dataset,
        "algorithm": args.plugin or algorithm,
        "data_dir": args.data_dir or run.args.get("data_dir"),
        "hparams": json.dumps({name: hparams[name] for name in run.overrides}),
        "test_envs": [run.environments[env] for env in run.args["test_envs"]],
        "metric": (),
        "device": args.device or ("cpu" if run.header["device"] == "cpu" else "auto"),
    }
    job = plan_job(JobArgs.of(run.args | changes))
    job = dataclasses.replace(job, hparams=job.hparams | hparams)
    if args.all_domains:
        return dataclasses.replace(job, args=dataclasses.replace(job.args, test_envs=()), held_out=())
    return job


def _names_a_file(value: object, setting: str) -> bool:
    if not isinstance(value, str) or not value:
        return False
    is_module = ":" in value and not Path(value).is_absolute()
    return ".py:" in value or setting == "backbone_weights" or (setting == "dataset" and not is_module)


def _found(recorded: str, sweep: Sweep, flag: str | None = None) -> str:
    """The recorded path, or `FILE.py:name`, with the file where it lies now."""
    (file,) = named_files({"dataset": recorded}, {})
    suffix = f":{recorded.rpartition(':')[2]}" if ".py:" in recorded else ""
    for place in places_of(file, sweep):
        if place.exists() or (is_pattern(place) and place.parent.is_dir() and place.is_absolute()):
            return f"{place.resolve()}{suffix}"
    remedy = f"give {flag}" if flag else "put it in either"
    raise UserError(f"{file.name} is needed, and is neither in {sweep.folder} nor in this folder; {remedy}")
