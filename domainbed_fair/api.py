"""The commands as Python functions. Keyword arguments are the commands' flags, and `hparams` is a dict."""

import dataclasses
import io
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from domainbed_fair.lib.errors import UserError, unknown
from domainbed_fair.lib.files import write_atomically
from domainbed_fair.lib.hashing import digest
from domainbed_fair.lib.job_args import Arguments, JobArgs, LaunchOptions, SweepShape
from domainbed_fair.model_selection import Criterion
from domainbed_fair.records.job_folders import RESULTS
from domainbed_fair.records.runs import read_records
from domainbed_fair.reporting.results import CSV_COLUMNS, collect, csv_rows

if TYPE_CHECKING:
    from domainbed_fair.algorithms import Algorithm
    from domainbed_fair.deploy.prediction import Predictor

__all__ = ["UserError"]


@dataclass(frozen=True)
class FrameDataset:
    name: str
    parquet: bytes = dataclasses.field(repr=False)
    table_flags: dict[str, Any]

    def saved_in(self, output_dir: str | Path) -> dict[str, Any]:
        """A copy lies with the results, where workers and `export` find it."""
        path = Path(output_dir, f"{self.name}.{digest(np.frombuffer(self.parquet, np.uint8))[:8]}.parquet")
        if not path.exists():
            write_atomically(path, self.parquet)
        return {"dataset": str(path), **self.table_flags}


def from_dataframe(
    frame: pd.DataFrame,
    *,
    label: str,
    sensitive: str | Sequence[str],
    domain: str,
    drop: Sequence[str] = (),
    image: str | None = None,
    name: str = "table",
) -> FrameDataset:
    """A dataset for `train` and `sweep`. Image paths may be relative to the working folder."""
    import pyarrow as pa
    import pyarrow.parquet

    from domainbed_fair.readers.table_files import Table

    table = Table.from_frame(frame)
    if image:
        paths = table.columns[table.find(image)].to_pylist()
        table.columns[table.find(image)] = pa.chunked_array(
            [[path and str(Path(path).resolve()) for path in paths]]
        )
    file = io.BytesIO()
    pyarrow.parquet.write_table(pa.table(table.columns), file)
    flags = {
        "label": label,
        "sensitive": _several(sensitive),
        "domain": domain,
        "drop": _several(drop),
        "image": image,
    }
    return FrameDataset(name, file.getvalue(), flags)


def train(
    dataset: str | Path | FrameDataset,
    algorithm: "str | type[Algorithm]",
    *,
    output_dir: str | Path,
    test_envs: int | str | Sequence[int | str] = 0,
    **flags: Any,
) -> pd.DataFrame:
    """Run one job, and return its records. The last step's model is `output_dir/model.safetensors`."""
    from domainbed_fair.sweeps import running
    from domainbed_fair.training import jobs

    own = {"algorithm": _spec(algorithm), "test_envs": _several(test_envs)}
    running.run_job(jobs.plan_job(JobArgs.of(_given(dataset, output_dir, flags, JobArgs) | own)))
    return pd.DataFrame(read_records(Path(output_dir, RESULTS)))


def sweep(
    dataset: str | Path | FrameDataset,
    algorithms: "Sequence[str | type[Algorithm]]",
    *,
    output_dir: str | Path,
    **flags: Any,
) -> pd.DataFrame:
    """Run a sweep's unfinished jobs, and return its `results`. Raises if a job fails."""
    from domainbed_fair import command_launchers
    from domainbed_fair.sweeps.planning import plan_sweep

    given = _given(dataset, output_dir, flags, JobArgs, SweepShape, LaunchOptions)
    given |= {
        "datasets": [given["dataset"]],
        "algorithms": [_spec(algorithm) for algorithm in _several(algorithms)],
    }
    options = LaunchOptions.of(given)
    launcher = command_launchers.find(options.command_launcher)
    if failures := plan_sweep(JobArgs.of(given), SweepShape.of(given)).launch(launcher, options):
        raise RuntimeError(f"{len(failures)} jobs failed; the first: {failures[0]}")
    return results(output_dir)


def results(
    input_dir: str | Path, criterion: str = "fair", fairness_metric: str | None = None
) -> pd.DataFrame:
    """What `collect_results --csv` writes."""
    rows = csv_rows(collect(input_dir, Criterion(criterion, fairness_metric)))
    return pd.DataFrame(rows, columns=CSV_COLUMNS).astype({"mean": float, "stderr": float})


def export(
    input_dir: str | Path, algorithm: str, output: str | Path, test_env: int | str | None = None, **flags: Any
) -> "Predictor":
    """Write the selected model, and return it."""
    from domainbed_fair.deploy.exporting import ExportArgs, export_model

    _refuse_unknown(flags, ExportArgs)
    export_model(
        ExportArgs.of(
            flags | {"input_dir": input_dir, "algorithm": algorithm, "output": output, "test_env": test_env}
        )
    )
    return load_model(output, flags.get("plugin"))


def load_model(path: str | Path, algorithm: str | None = None) -> "Predictor":
    from domainbed_fair.deploy.prediction import Predictor

    return Predictor.load(path, algorithm)


def check_algorithm(algorithm: "type[Algorithm]", hparams: dict[str, Any] | None = None) -> None:
    """Run the checks that every built-in passes. Raises AssertionError with the first that fails."""
    from domainbed_fair import conformance

    conformance.check_algorithm(algorithm, hparams)


def _given(
    dataset: Any, output_dir: str | Path, flags: dict[str, Any], *kinds: type[Arguments]
) -> dict[str, Any]:
    _refuse_unknown(flags, *kinds)
    data = dataset.saved_in(output_dir) if isinstance(dataset, FrameDataset) else {"dataset": str(dataset)}
    lists = {name: _several(flags[name]) for name in ("sensitive", "drop", "test_envs") if name in flags}
    return data | flags | lists | {"output_dir": output_dir}


def _refuse_unknown(flags: dict[str, Any], *kinds: type[Arguments]) -> None:
    known = {field.name for kind in kinds for field in dataclasses.fields(kind)}
    for name in flags.keys() - known:
        raise unknown("argument", name, known)


def _spec(algorithm: "str | type[Algorithm]") -> str:
    from domainbed_fair.algorithms import name_of

    return algorithm if isinstance(algorithm, str) else name_of(algorithm)


def _several(value: Any) -> list[Any]:
    return [value] if isinstance(value, str | int | type) else list(value)
