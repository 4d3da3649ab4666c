"""The search spaces that all algorithms share, and seeded draws from them.

A job's hyperparameters are, from weakest to strongest: the shared ones below, the algorithm's `HPARAMS`,
the dataset's `HPARAMS` (for names that the job has), and `--hparams`.
"""

import math
from collections.abc import Mapping
from typing import Any

from torch import nn

from domainbed_fair import algorithms, datasets, networks
from domainbed_fair.adapters import foreign, reading
from domainbed_fair.lib.distributions import (
    ByKind,
    Choice,
    Distribution,
    Kind,
    LogUniform,
    Option,
    Uniform,
    as_distribution,
    declared_hparams,
)
from domainbed_fair.lib.errors import UserError, unknown
from domainbed_fair.lib.job_args import LEAST_ROWS

__all__ = ["ByKind", "Choice", "LogUniform", "Option", "Uniform", "default_hparams", "random_hparams"]

AlgorithmClass = type[algorithms.Algorithm]
DatasetClass = type[datasets.MultipleDomainDataset]

TABLE_ROWS_A_STEP = 1024
FROZEN_ROWS_A_STEP = 128  # thousands of features let a network learn its rows by heart within a few steps
FULL_IMAGE_SOURCES = 7  # more sources share the images of a step, which would otherwise outgrow the memory
LEAST_BATCH = 2  # IRM halves each source's rows
AT_LEAST = {
    **dict.fromkeys(["batch_size", "pretrain_batch_size", "mlp_width", "adversary_width"], 1),
    **dict.fromkeys(["n_meta_test", "ftcs_update_every", "ftcs_update_rows", "t_code_size"], 1),
    "trees": 1,
    "tree_leaves": 2,
    "leaf_rows": LEAST_ROWS,
    "mlp_depth": 2,
    "generator_width": 4,
    "image_size": 16,
}
BELOW_ONE = (
    *("mlp_dropout", "resnet_dropout", "beta1", "fair_momentum"),
    *("fairness_level", "warm_up", "confidence"),
)


def default_hparams(algorithm: str, dataset: str) -> dict[str, Any]:
    """Those of draw 0."""
    return draw(algorithms.get_algorithm_class(algorithm), datasets.get_dataset_class(dataset), None, {})


def random_hparams(algorithm: str, dataset: str, seed: int) -> dict[str, Any]:
    """One draw of the random search."""
    return draw(algorithms.get_algorithm_class(algorithm), datasets.get_dataset_class(dataset), seed, {})


def draw(
    algorithm: AlgorithmClass,
    dataset: DatasetClass,
    seed: int | None,
    overrides: Mapping[str, Any],
    sources: int | None = None,
) -> dict[str, Any]:
    """The defaults if `seed` is None. The batch size suits so many `sources`, or all domains but one."""
    return {
        name: declared.default if seed is None else declared.draw(seed, name)
        for name, declared in search_space(algorithm, dataset, overrides, sources).items()
    } | dict(overrides)


def draws_differ(algorithm: AlgorithmClass, dataset: DatasetClass, overrides: Mapping[str, Any]) -> bool:
    """False for a learner that takes no steps and has nothing left to search: one draw is then enough."""
    space = search_space(algorithm, dataset, overrides)
    searched = {name for name, declared in space.items() if type(declared) not in (Distribution, Option)}
    return algorithm.ITERATIVE or bool(searched - overrides.keys())


def search_space(
    algorithm: AlgorithmClass, dataset: DatasetClass, overrides: Mapping[str, Any], sources: int | None = None
) -> dict[str, Distribution]:
    kind = dataset.kind(overrides)
    shared = _shared(kind, dataset, sources or len(dataset.ENVIRONMENTS) - 1) if algorithm.ITERATIVE else {}
    space = shared | dataset.DATA_HPARAMS | declared_hparams(algorithm)
    if issubclass(algorithm, algorithms._Foreign):
        steps = dataset.N_STEPS if kind == dataset.KIND else datasets.lengths_for(kind).N_STEPS
        space |= algorithm.FOREIGN.search_space(kind, steps, space)
    if kind == dataset.KIND:  # a dataset's own defaults are not meant for its frozen features
        space |= {name: value for name, value in dataset.HPARAMS.items() if name in space}
    return {name: as_distribution(declared, kind) for name, declared in space.items()}


def applicable(
    algorithm: AlgorithmClass, dataset: DatasetClass, overrides: Mapping[str, Any]
) -> dict[str, Any]:
    """The overrides that this algorithm has on this dataset, checked."""
    space = search_space(algorithm, dataset, overrides)
    texts = _undeclared_texts(algorithm) if overrides.keys() - space.keys() else set()
    return {
        name: _checked(name, value, space[name]) if name in space else value
        for name, value in overrides.items()
        if name in space or reading.is_read(name, texts)
    }


def _undeclared_texts(algorithm: AlgorithmClass) -> set[str]:
    """A plug-in with no HPARAMS may be written for DomainBed: it takes the keys that its code reads."""
    if issubclass(algorithm, algorithms._Foreign):
        return algorithm.FOREIGN.texts
    own = [parent for parent in algorithm.__mro__ if parent.__module__ != algorithms.__name__]
    if algorithm not in own or any("HPARAMS" in vars(parent) for parent in own):
        return set()
    # What the featurizer reads on this kind of data is in the search space already.
    return reading.mentions(set(own) - set(nn.Module.__mro__), skipped=["Featurizer"])


def _batch_size(kind: Kind, dataset: DatasetClass, sources: int) -> LogUniform:
    """Rows from each source domain."""
    if kind == "table":
        in_all = TABLE_ROWS_A_STEP if dataset.KIND == "table" else FROZEN_ROWS_A_STEP
        rows = max(in_all // sources, LEAST_BATCH)
        return LogUniform(max(rows / 2, LEAST_BATCH), rows * 1.5, default=rows, integer=True)
    sizes = (8, 64, 512) if kind == "small_image" else (8, 32, 2**5.5)
    share = min(FULL_IMAGE_SOURCES / sources, 1)
    low, default, high = (max(size * share, LEAST_BATCH) for size in sizes)
    return LogUniform(low, high, default=int(default), integer=True)


def _shared(kind: Kind, dataset: DatasetClass, sources: int) -> dict[str, Any]:
    shared = {
        "lr": networks.LEARNING_RATE,
        "weight_decay": ByKind(
            table=LogUniform(1e-5, 1e-2, default=1e-3),
            small_image=0.0,
            image=LogUniform(1e-6, 1e-2, default=0.0),
        ),
        "lr_cycles": 0,  # of the rate's rising and falling; 0 holds it constant
        "batch_size": _batch_size(kind, dataset, sources),
        "class_balanced": False,
        "nonlinear_classifier": False,
    }
    if kind == "table":
        return shared | networks.TABLE_MLP
    shared["data_augmentation"] = kind == "image"  # random crops and flips; colours are ColorJitter's
    if kind == "image":
        shared |= {"resnet_dropout": Choice([0.0, 0.1, 0.5], default=0.0), "freeze_bn": True}
    return shared


def _checked(name: str, value: Any, declared: Distribution) -> Any:
    default = declared.default
    if default is None and value is not None and name in BELOW_ONE:
        default = 0.0
    if isinstance(declared, Option) and value not in declared.values:
        raise unknown(f"value of {name}:", str(value), map(str, declared.values))
    if isinstance(default, bool | str):
        if not isinstance(value, type(default)):
            wanted = "true or false" if isinstance(default, bool) else "text"
            raise UserError(f"hyperparameter {name} must be {wanted}, not {value!r}")
    elif isinstance(default, int | float):
        least = AT_LEAST.get(name, 0 if min(default, getattr(declared, "low", 0)) >= 0 else -math.inf)
        if isinstance(value, bool) or not isinstance(value, int | float) or not least <= value < math.inf:
            raise UserError(f"hyperparameter {name} must be a number of at least {least}, not {value!r}")
        if name in BELOW_ONE and value >= 1:
            raise UserError(f"hyperparameter {name} must be below 1, not {value!r}")
        searched_over_reals = isinstance(declared, Uniform | LogUniform) and not getattr(
            declared, "integer", False
        )
        if isinstance(declared, foreign.Registered):  # a whole default says nothing of what it allows
            return value
        if isinstance(default, float) or searched_over_reals:
            return float(value)
        if value != int(value):
            raise UserError(f"hyperparameter {name} must be a whole number, not {value!r}")
        return int(value)
    return value
