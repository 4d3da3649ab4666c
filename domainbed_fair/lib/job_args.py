"""The arguments of a job, with their defaults. The commands and the Python API both fill these in."""

import dataclasses
import json
import numbers
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self, get_origin

from domainbed_fair.lib.errors import UserError, unknown

TASKS = ("domain_generalization", "domain_adaptation")
UNLABELED_FRACTION = 0.5
FEW_DOMAINS = 8  # up to so many are held out one at a time, paired exactly, and shown side by side
FAIRNESS_LEVEL = 0.8  # the four-fifths rule
CONFIDENCE = 0.9  # of a calibration's guarantee
LEAST_ROWS = 20  # fewer are too few to measure, and too few to hide a person among


@dataclass(frozen=True)
class Arguments:
    @classmethod
    def of(cls, values: dict[str, Any]) -> Self:
        """From flags or a record. Names that are not fields are ignored, and None means the default."""
        given = (field for field in dataclasses.fields(cls) if values.get(field.name) is not None)
        return cls(**{field.name: _as_type(values[field.name], field.type) for field in given})

    @classmethod
    def checked(cls, values: dict[str, Any]) -> Self:
        """From keyword arguments, all of which must be fields."""
        refuse_unknown(values, cls)
        return cls.of(values)


@dataclass(frozen=True, kw_only=True)
class DataArgs(Arguments):
    dataset: str = "Adult"  # a name, or the path of a table or an image folder
    data_dir: str = "data"
    label: str | None = None
    sensitive: tuple[str, ...] = ()
    domain: tuple[str, ...] = ()
    drop: tuple[str, ...] = ()
    categorical: tuple[str, ...] = ()
    numeric: tuple[str, ...] = ()
    na_values: tuple[str, ...] = ()
    columns: tuple[str, ...] = ()
    weight: str | None = None
    unit: str | None = None
    domain_order: tuple[str, ...] = ()
    image: str | None = None
    decimal: str | None = None

    @property
    def table_flags(self) -> list[str]:
        """The names of those that are given."""
        names = (field.name for field in dataclasses.fields(DataArgs))
        return [name for name in names if name not in ("dataset", "data_dir") and getattr(self, name)]


@dataclass(frozen=True, kw_only=True)
class JobArgs(DataArgs):
    algorithm: str = "ERM"
    algorithm_name: str | None = None  # of its row, where two plug-ins share a name
    task: str = TASKS[0]
    hparams: str | None = None  # JSON
    hparams_seed: int = 0
    trial_seed: int = 0
    seed: int = 0
    steps: int | None = None
    checkpoint_freq: int | None = None
    test_envs: tuple[Any, ...] = (0,)
    folds: int | None = None  # of its sweep; `test_envs` is then one fold
    paired: bool = False  # it holds out two folds, and serves leave-one-out selection alone
    forward: bool = False  # only the domains before `test_envs` are sources
    threshold: float | None = None
    top: float | None = None
    output_dir: str = "train_output"
    holdout_fraction: float = 0.2
    uda_holdout_fraction: float | None = None
    skip_model_save: bool = False
    save_model_every_checkpoint: bool = False
    device: str = "auto"
    metric: tuple[str, ...] = ()  # each `FILE.py:function`

    @property
    def adapting(self) -> bool:
        return self.task == "domain_adaptation"

    @property
    def overrides(self) -> dict[str, Any]:
        try:
            overrides = json.loads(self.hparams or "{}")
        except ValueError as error:
            raise UserError(f"--hparams must be JSON, such as '{{\"lr\": 0.001}}': {error}") from error
        if not isinstance(overrides, dict):
            raise UserError("--hparams must be a JSON object, such as '{\"lr\": 0.001}'")
        return overrides

    def check(self) -> None:
        if self.task not in TASKS:
            raise UserError(f"--task must be {' or '.join(TASKS)}")
        for name, least in ("steps", 1), ("checkpoint_freq", 1), ("trial_seed", 0), ("hparams_seed", 0):
            if (value := getattr(self, name)) is not None and value < least:
                raise UserError(f"--{name} must be at least {least}, not {value}")
        check_shares(holdout_fraction=self.holdout_fraction)
        if not 0 <= (self.uda_holdout_fraction or 0) < 1 or (
            self.adapting and self.uda_holdout_fraction == 0
        ):
            raise UserError("--uda_holdout_fraction must be below 1, and above 0 for domain adaptation")

    def as_flags(self) -> list[str]:
        """The flags that make `train` run this job."""
        flags = []
        for name, value in vars(self).items():
            if isinstance(value, tuple):
                flags += [f"--{name}={part}" for part in value]  # a part may begin with a hyphen
            elif value is not None and value is not False:
                flags += [f"--{name}"] if value is True else [f"--{name}={value}"]
        return flags


@dataclass(frozen=True, kw_only=True)
class SweepShape(Arguments):
    """Which jobs a sweep has."""

    datasets: tuple[str, ...]
    algorithms: tuple[str, ...] = ()  # all that are built in
    n_hparams_from: int = 0
    n_hparams: int = 20
    n_trials: int = 3
    single_test_envs: bool = False
    test_envs: tuple[Any, ...] = ()  # each in turn
    source_envs: tuple[Any, ...] = ()  # all others are then held out together

    def check(self) -> None:
        if self.n_trials < 1 or not 0 <= self.n_hparams_from < self.n_hparams:
            raise UserError("--n_trials must be at least 1, and --n_hparams above --n_hparams_from")


@dataclass(frozen=True, kw_only=True)
class LaunchOptions(Arguments):
    """Where a sweep's jobs run. None of this changes a job's identity."""

    command_launcher: str = "local"
    workers: int | None = None  # in all, or for each GPU
    slurm_partition: str | None = None
    slurm_account: str | None = None
    slurm_time: int = 240  # minutes
    slurm_cpus: int = 1
    slurm_gpus: int = 0
    slurm_mem_gb: int | None = None
    slurm_bundle: int | None = None  # jobs in each array task
    slurm_parallelism: int = 256

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if isinstance(value, int) and value < (least := int(name != "slurm_gpus")):
                raise UserError(f"--{name} must be at least {least}, not {value}")


def check_shares(**flags: float | None) -> None:
    for name, value in flags.items():
        if value is not None and not (isinstance(value, numbers.Real) and 0 < value < 1):
            raise UserError(f"--{name} must lie between 0 and 1, not {value!r}")


def source_envs(args: Mapping[str, Any], num_envs: int) -> list[int]:
    """The domains that a job with these arguments may train and validate on."""
    if args.get("forward") and args["test_envs"]:
        return list(range(min(args["test_envs"])))
    return sorted(set(range(num_envs)) - set(args["test_envs"]))


def tested_envs(args: Mapping[str, Any]) -> list[int]:
    """The domains whose cells in the tables come from a job with these arguments."""
    is_one_fold = args.get("folds") and not args.get("paired")
    return list(args["test_envs"]) if is_one_fold or len(args["test_envs"]) == 1 else []


def refuse_unknown(values: dict[str, Any], *kinds: type[Arguments]) -> None:
    known = {field.name for kind in kinds for field in dataclasses.fields(kind)}
    for name in values.keys() - known:
        raise unknown("argument", name, known)


def several(value: Any) -> list[Any]:
    """Where a flag takes a list, Python may give one item alone."""
    is_one = isinstance(value, str) or hasattr(value, "fit") or not isinstance(value, Iterable)
    return [value] if is_one else list(value)


def _as_type(value: Any, declared: Any) -> Any:
    """Hashable, and with text for a column or a value that Python gives as a number."""
    if isinstance(value, dict):
        return json.dumps(value, default=lambda number: number.item())  # NumPy's
    if declared == tuple[str, ...]:
        return tuple(map(str, several(value)))
    if get_origin(declared) is tuple:
        return tuple(several(value))
    return str(value) if declared in (str, str | None) else value
