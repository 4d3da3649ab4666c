"""The commands as Python functions. Keyword arguments are the commands' flags, and `hparams` is a dict."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from domainbed_fair.lib import outputs
from domainbed_fair.lib.errors import UserError
from domainbed_fair.lib.files import write_atomically
from domainbed_fair.lib.hashing import digest
from domainbed_fair.lib.job_args import (
    Arguments,
    DataArgs,
    JobArgs,
    LaunchOptions,
    SweepShape,
    refuse_unknown,
    several,
)
from domainbed_fair.model_selection import Criterion
from domainbed_fair.records.job_folders import RESULTS
from domainbed_fair.records.runs import read_records
from domainbed_fair.reporting.results import CSV_COLUMNS, collect, csv_rows

if TYPE_CHECKING:
    from domainbed_fair.deploy.prediction import Predictor

__all__ = ["UserError"]

Columns = str | int | Sequence[str | int]


@dataclass(frozen=True)
class FrameDataset:
    name: str
    parquet: bytes = dataclasses.field(repr=False)
    table_flags: dict[str, Any]

    def saved_in(self, output_dir: str | Path) -> dict[str, Any]:
        """A copy lies with the results, where workers and `export` find it."""
        path = Path(output_dir, f"{self.name}.{digest(np.frombuffer(self.parquet, np.uint8))[:8]}.parquet")
        outputs.check(path, outputs.Kind("copy of the table", lambda file: file.read_bytes() == self.parquet))
        if not path.exists() or outputs.is_empty(path):
            write_atomically(path, self.parquet)
        return {"dataset": str(path), **self.table_flags}


def from_dataframe(
    frame: pd.DataFrame,
    *,
    label: str | int,
    sensitive: Columns,
    domain: Columns,
    drop: Columns = (),
    categorical: Columns = (),
    numeric: Columns = (),
    na_values: Any = (),
    weight: str | int | None = None,
    unit: str | int | None = None,
    domain_order: Sequence[Any] = (),
    image: str | None = None,
    decimal: str | None = None,
    name: str = "table",
) -> FrameDataset:
    """A dataset for `train` and `sweep`. The arguments are the table flags.

    Columns of the `category` type are categories, whatever their values look like. Image paths may be
    relative to the working folder.
    """
    from domainbed_fair.readers.frames import without_unused

    roles = {"label": label, "sensitive": sensitive, "domain": domain, "image": image, "drop": drop}
    kinds = {"categorical": categorical, "numeric": numeric, "na_values": na_values, "decimal": decimal}
    design = {"weight": weight, "unit": unit, "domain_order": domain_order}
    table, args = without_unused(frame, DataArgs.of(roles | kinds | design))
    return FrameDataset(name, table.to_parquet(), {flag: getattr(args, flag) for flag in args.table_flags})


def train(
    dataset: str | Path | FrameDataset,
    algorithm: Any,
    *,
    output_dir: str | Path,
    **flags: Any,
) -> pd.DataFrame:
    """Run one job, and return its records. The last step's model is `output_dir/model.safetensors`.

    `algorithm` is a name, `FILE.py:name`, an algorithm class or a scikit-learn classifier.
    """
    from domainbed_fair.sweeps import running
    from domainbed_fair.training import jobs

    given = _given(dataset, output_dir, flags, JobArgs) | {"algorithm": _spec(algorithm)}
    running.run_job(jobs.plan_job(JobArgs.of(given)))
    return pd.DataFrame(read_records(Path(output_dir, RESULTS)))


def sweep(
    dataset: str | Path | FrameDataset,
    algorithms: Any,
    *,
    output_dir: str | Path,
    **flags: Any,
) -> pd.DataFrame:
    """Run a sweep's unfinished jobs, and return its `results`. Raises if a job fails."""
    from domainbed_fair import command_launchers
    from domainbed_fair.sweeps.planning import plan_sweep

    given = _given(dataset, output_dir, flags, JobArgs, SweepShape, LaunchOptions)
    by_spec: dict[str, Any] = {}
    for algorithm in several(algorithms):
        if by_spec.setdefault(spec := _spec(algorithm), algorithm) != algorithm:
            raise UserError(f"two of the algorithms are called {spec}; put them in a file, under other names")
    given |= {"datasets": [given["dataset"]], "algorithms": list(by_spec)}
    options = LaunchOptions.of(given)
    launcher = command_launchers.find(options.command_launcher)
    if failures := plan_sweep(JobArgs.of(given), SweepShape.of(given)).launch(launcher, options):
        raise RuntimeError(f"{len(failures)} jobs failed; the first: {failures[0]}")
    return results(output_dir)


def results(
    input_dir: str | Path | Sequence[str | Path], criterion: str = "fair", fairness_metric: str | None = None
) -> pd.DataFrame:
    """What `collect_results --csv` writes."""
    rows = csv_rows(collect(input_dir, Criterion(criterion, fairness_metric)))
    return pd.DataFrame(rows, columns=CSV_COLUMNS).astype({"mean": float, "stderr": float})


def export(
    input_dir: str | Path, algorithm: str, output: str | Path, test_env: int | str | None = None, **flags: Any
) -> "Predictor":
    """Write the selected model, and return it."""
    from domainbed_fair.deploy.exporting import ExportArgs, export_model

    refuse_unknown(flags, ExportArgs)
    test_env = None if test_env is None else str(test_env)
    given = {"input_dir": input_dir, "algorithm": algorithm, "output": output, "test_env": test_env}
    return export_model(ExportArgs.of(flags | given))()


def load_model(path: str | Path, algorithm: str | None = None) -> "Predictor":
    """An exported model. `algorithm` is `FILE.py:name`, for a model that needs its own code."""
    from domainbed_fair.deploy.prediction import Predictor

    return Predictor.load(path, algorithm)


def calibrate(
    model: "Predictor | str | Path", input: Any, output: str | Path | None = None, **flags: Any
) -> "Predictor":
    """Fit a FEDORAPlus, or its file, to the rows of one new domain. `output` names a file for it."""
    if output:
        outputs.check_model(output, [model] if isinstance(model, str | Path) else [])
    loaded = load_model(model, flags.pop("algorithm", None)) if isinstance(model, str | Path) else model
    calibrated = loaded.calibrate(input, **flags)
    if output:
        calibrated.save(output)
    return calibrated


def audit(input: pd.DataFrame | str | Path, **flags: Any) -> pd.DataFrame:
    """Judge any model's scores or predictions. Returns what `audit --csv` writes; `html` names a page too."""
    from domainbed_fair.auditing import findings, presenting, reading

    page = flags.pop("html", None)
    if page:
        outputs.check(page, outputs.REPORT)
    args = reading.AuditArgs.checked(flags)
    decided = reading.read_decided(input, args)
    found = findings.findings_of(decided)
    if page:
        name = "a table" if isinstance(input, pd.DataFrame) else Path(input).name
        presenting.Presentation(decided, found, args).write_page(Path(page), name)
    frame = pd.DataFrame(findings.csv_rows(found, args.fairness_level), columns=findings.CSV_COLUMNS)
    return frame.astype(dict.fromkeys(["value", "low", "high"], float))


def check_algorithm(algorithm: Any, hparams: dict[str, Any] | None = None) -> None:
    """Run the checks that every built-in passes. Raises AssertionError with the first that fails."""
    from domainbed_fair import conformance

    conformance.check_algorithm(algorithm, hparams)


def check_dataset(dataset: Any, root: str | Path = "data", hparams: dict[str, Any] | None = None) -> None:
    """Read a dataset class twice, check its rows and train on them. Raises AssertionError."""
    from domainbed_fair import conformance

    conformance.check_dataset(dataset, root, hparams)


def check_metric(function: Any) -> None:
    """Check a `function(y, probabilities, z)` as a sweep does. Raises AssertionError."""
    from domainbed_fair import conformance

    conformance.check_metric(function)


def _given(
    dataset: Any, output_dir: str | Path, flags: dict[str, Any], *kinds: type[Arguments]
) -> dict[str, Any]:
    refuse_unknown(flags, *kinds)
    data = dataset.saved_in(output_dir) if isinstance(dataset, FrameDataset) else {"dataset": str(dataset)}
    if flags.get("test_envs") is not None:  # as text, so that 1 is the domain of that name if there is one
        flags = flags | {"test_envs": [str(env) for env in several(flags["test_envs"])]}
    return data | flags | {"output_dir": output_dir}


def _spec(algorithm: Any) -> str:
    from domainbed_fair.algorithms import name_of

    return algorithm if isinstance(algorithm, str) else name_of(algorithm)
