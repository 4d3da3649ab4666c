"""A trained classifier with its preprocessing, in one safetensors file that loads without running code."""

import contextlib
import copy
import dataclasses
import importlib.util
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import orjson
import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from domainbed_fair import algorithms
from domainbed_fair.adapters.foreign import own_random_streams
from domainbed_fair.correction.frontier import Frontier
from domainbed_fair.data.batches import Rows
from domainbed_fair.data.data_info import DataInfo
from domainbed_fair.data.encoding import TableEncoding
from domainbed_fair.data.inputs import TableInputs, image_inputs
from domainbed_fair.data.samples import Column
from domainbed_fair.decisions import Rule
from domainbed_fair.deploy.first_format import _FirstFEDORAPlus
from domainbed_fair.lib import devices, outputs
from domainbed_fair.lib.errors import UserError
from domainbed_fair.lib.files import write_atomically
from domainbed_fair.lib.job_args import LEAST_ROWS
from domainbed_fair.metrics import METRICS
from domainbed_fair.readers import embedding
from domainbed_fair.records.runs import FORMAT_VERSION
from domainbed_fair.training.loop import Training

ESTIMATOR = "estimator"  # the architecture of a scikit-learn classifier that needs none of its user's code
_KEY = "domainbed_fair"
_ROLES = {"held_out": {"in": "test", "out": "oracle"}, "source": {"in": "train", "out": "validation"}}
# A job saves at many checkpoints, and builds the untrained classifiers that it compares with only once.
_BLANKS: weakref.WeakKeyDictionary[Training, dict[type, Any]] = weakref.WeakKeyDictionary()


class NotStorable(UserError):
    """No file could predict what the records counted, or it would hold rows that nobody asked for."""


@dataclass
class Model:
    """`info` holds the class names, the preprocessing, the hyperparameters and the measured metrics."""

    classifier: algorithms.Algorithm
    info: dict[str, Any]
    weights: dict[str, Tensor]  # the classifier's, as the file holds them
    backbone: nn.Module | None = None  # if it was frozen, and the classifier reads its features

    @classmethod
    def of(cls, training: Training, samples: bool = False, backbone: bool = True) -> Self:
        """The model as it stands. Training goes on as if this had not been called.

        `samples` allows a model that keeps training rows. `backbone=False` leaves a frozen backbone out.
        """
        job, trained, info = training.job, training.algorithm, _describe(training)
        with own_random_streams():
            if isinstance(trained, algorithms.FEDORAPlus):
                info["architecture"], weights, holds_rows = _corrected_contents(training, info)
            elif isinstance(trained, algorithms._Estimator):
                info["architecture"], weights, holds_rows = _estimator_contents(training, info)
            else:
                info["architecture"], weights, holds_rows = _network_contents(training, info)
        if holds_rows and not samples:
            raise NotStorable(
                f"{job.algorithm_name} keeps some of its training rows, which anyone with the file could "
                "read; `export --samples` writes it all the same"
            )
        info["holds_rows"] = holds_rows
        model = cls(trained, info, weights)
        if backbone and job.hparams.get("freeze_backbone"):
            model.backbone = embedding.frozen_backbone(job.hparams, False)
        return model

    def save(self, path: str | Path) -> None:
        """Write the model's file: ONNX if its name ends in `.onnx`, and otherwise safetensors."""
        if not outputs.is_graph(path):
            return write_model(Path(path), self.info, self.tensors)
        outputs.check_model(path)
        if not all(map(importlib.util.find_spec, ["onnx", "onnxruntime", "onnxscript"])):
            raise UserError("ONNX needs an extra: pip install 'domainbed_fair[onnx]'")
        from domainbed_fair.deploy.onnx_files.writing import serialized

        return write_atomically(Path(path), serialized(self))

    @property
    def tensors(self) -> dict[str, Tensor]:
        tensors = {f"classifier.{name}": value for name, value in self.weights.items()}
        if self.backbone:
            tensors |= {f"backbone.{name}": value for name, value in _copied(self.backbone).items()}
        return tensors

    @classmethod
    def load(cls, path: str | Path, algorithm: str | None = None) -> Self:
        """`algorithm` names the user's code, for a model that cannot be built without it."""
        if outputs.is_graph(path):
            raise UserError(f"{path} is for an ONNX runtime; export the model as .safetensors to use it here")
        try:
            with safetensors.safe_open(path, "pt") as file:
                info = orjson.loads((file.metadata() or {})[_KEY])
            tensors = safetensors.torch.load_file(path)
        except (OSError, KeyError, orjson.JSONDecodeError, safetensors.SafetensorError) as error:
            raise UserError(f"{path} is not a model that `export` wrote: {error}") from error
        return cls.built(info, tensors, algorithm, path)

    @classmethod
    def built(
        cls, info: dict[str, Any], tensors: Mapping[str, Tensor], algorithm: str | None, path: str | Path
    ) -> Self:
        """From what the file at `path` holds, or will hold."""
        if info["format"] > FORMAT_VERSION:
            raise UserError(f"{path} was written by a newer domainbed_fair; upgrade to read it")
        hparams, architecture = info["hparams"], info["architecture"]
        if ":" in hparams.get("backbone", ""):  # timm would fetch whatever such a name points to
            raise UserError(f"{path} names a backbone outside timm: {hparams['backbone']}")
        if architecture == ESTIMATOR:
            found: type[algorithms.Algorithm] = algorithms._Estimator
        elif architecture == "FEDORAPlus" and "frontier" not in info:
            found = _FirstFEDORAPlus
        elif architecture in algorithms.BUILT_IN:
            found = algorithms.get_algorithm_class(architecture)
        elif algorithm:
            found = algorithms.get_algorithm_class(algorithm)
        else:
            spec = info.get("plugin", f"FILE.py:{info['algorithm']}")
            raise UserError(f"this model needs its own code: give --algorithm {spec}")
        bfloat16 = "precision" in hparams and devices.uses_bfloat16(hparams["precision"], torch.device("cpu"))
        weights = _under("classifier", tensors)
        try:
            with own_random_streams():
                classifier = _blank(found, info, bfloat16)
                if isinstance(classifier, algorithms.FEDORAPlus):
                    classifier.scorer.restore(weights, algorithm if architecture else None)
                    classifier.frontier = Frontier.from_json(info["frontier"])
                elif isinstance(classifier, _FirstFEDORAPlus):
                    classifier.restore(weights)
                else:
                    _fill(classifier, weights, architecture)
        except Exception as error:
            made_with = f"; it was made with scikit-learn {info['sklearn']}" if "sklearn" in info else ""
            raise UserError(f"{path} cannot be loaded: {_one_line(error)}{made_with}") from error
        model = cls(classifier.eval(), info, weights)
        if hparams.get("freeze_backbone"):
            if not (stored := _under("backbone", tensors)):
                raise UserError(f"{path} is a sweep's own file, without the backbone; use `export`")
            model.backbone = embedding.frozen_backbone(hparams, bfloat16, False)
            model.backbone.load_state_dict(stored)
        return model

    @property
    def data(self) -> DataInfo:
        return self.classifier.hparams.data

    @property
    def encoding(self) -> TableEncoding:
        return self.data.encoding

    @property
    def image_size(self) -> int | None:
        """None for a model of tables."""
        if self.backbone:
            return self.info["hparams"]["image_size"]
        return None if self.data.is_table else self.data.input_shape[1]

    def probabilities(self, x: np.ndarray, columns: tuple[Column, ...] = ()) -> np.ndarray:
        """Rows × classes, for rows in the form that `Samples` stores."""
        return torch.from_numpy(self._outputs(x, columns, self.classifier.predict)).softmax(1).numpy()

    def scorer_outputs(self, x: np.ndarray, columns: tuple[Column, ...]) -> np.ndarray:
        """Of a FEDORAPlus, before its correction."""
        return self._outputs(x, columns, self.classifier.get_submodule("scorer"))

    def corrected_by(self, info: dict[str, Any]) -> Self:
        """A copy of a FEDORAPlus, with the corrections and the level that `info` holds."""
        classifier: Any = copy.deepcopy(self.classifier)
        classifier.frontier = Frontier.from_json(info["frontier"])
        classifier.hparams["fairness_level"] = info["hparams"]["fairness_level"]
        return dataclasses.replace(self, classifier=classifier, info=info)

    def _outputs(
        self, x: np.ndarray, columns: tuple[Column, ...], function: Callable[[Tensor], Tensor]
    ) -> np.ndarray:
        device, rows = next(self.classifier.parameters(), torch.empty(0)).device, np.arange(len(x))
        if self.backbone:
            x = embedding.embed(self.backbone, x, device)
            columns = embedding.feature_columns(x.shape[1])
        inputs = (
            TableInputs(x, columns, self.data.encoding, device) if columns else image_inputs(x, rows, device)
        )
        blank = torch.zeros(len(x), dtype=torch.long, device=device)
        with _evaluating(self.classifier):
            readable = self.classifier.readable(Rows(inputs, blank, blank, blank, str))
            return readable.map(function).cpu().double().numpy()


def write_model(path: Path, info: Mapping[str, Any], tensors: dict[str, Tensor]) -> None:
    outputs.check_model(path)
    write_atomically(path, safetensors.torch.save(tensors, {_KEY: orjson.dumps(info).decode()}))


def _describe(training: Training) -> dict[str, Any]:
    """Names no folder, and gives no count or metric of fewer than `LEAST_ROWS` rows."""
    job, data, record = training.job, training.data, training.records[-1]
    with own_random_streams():
        threshold = training.threshold()
    metrics = {}
    for env, name in enumerate(record["environments"]):
        for part, role in _ROLES["held_out" if name in job.held_out else "source"].items():
            if np.sum(record[f"env{env}_{part}_counts"]) >= LEAST_ROWS:
                metrics[f"{role} ({name})"] = {key: record[f"env{env}_{part}_{key}"] for key in METRICS}
    place, _, name = job.args.algorithm.rpartition(":")
    return {
        "format": FORMAT_VERSION,
        **{key: record[key] for key in ("dataset", "algorithm", "classes", "step")},
        "plugin": f"{Path(place).name or 'FILE.py'}:{name}",
        "groups": training.rows.public_groups,
        "hparams": {
            key: Path(value).name if isinstance(value, str) and Path(value).is_absolute() else value
            for key, value in job.hparams.items()
        },
        "held_out": list(job.held_out),
        "threshold": threshold,
        "schema": training.rows.samples.schema,
        "data": {
            **vars(data),
            "cell_counts": np.where(data.cell_counts < LEAST_ROWS, 0, data.cell_counts).tolist(),
            "encoding": dataclasses.asdict(data.encoding),
            "rule": dataclasses.asdict(data.rule),
        },
        "metrics": metrics,
    }


def _corrected_contents(
    training: Training, info: dict[str, Any]
) -> tuple[str | None, dict[str, Tensor], bool]:
    """The architecture, the weights, and whether they hold training rows."""
    trained: Any = training.algorithm
    record, public = training.records[-1], set(info["groups"])
    info["frontier"], info["outlook"] = trained.frontier.to_json(), record["outlook"]
    info["group_members"] = [[name for name in own if name in public] for own in training.rows.group_members]
    tests = {
        f"test ({name})": record["frontier"].get(f"env{env}")
        for env, name in enumerate(record["environments"])
    }
    info["frontier_tests"] = {name: figures for name, figures in tests.items() if name in info["metrics"]}
    with _refusing(training):
        weights, spec = trained.scorer.stored(), trained.hparams["scorer"]
        if ":" in spec:
            _blank(algorithms.FEDORAPlus, info).scorer.restore(weights, spec)
    return "FEDORAPlus" if _is_built_in(trained) else None, weights, trained.scorer.holds_rows


def _estimator_contents(
    training: Training, info: dict[str, Any]
) -> tuple[str | None, dict[str, Tensor], bool]:
    from domainbed_fair.adapters import storage

    trained: Any = training.algorithm
    info["sklearn"] = storage.library_version()
    with _refusing(training):
        stored = storage.dumps(trained.scorer, _own_module(type(trained)))
        weights = {"skops": torch.frombuffer(bytearray(stored), dtype=torch.uint8)}
        if _is_built_in(trained):
            return type(trained).__name__, weights, False
        own_code = (
            storage.needs_own_code(stored) or type(trained).predict is not algorithms._Estimator.predict
        )
        if own_code and not (trained.DEFINED_BY or ":" in training.args.algorithm):
            raise UserError("it is made of code that only this program has; put it in a file")
        architecture = None if own_code else ESTIMATOR
        loaded = _blank(type(trained) if own_code else algorithms._Estimator, info)
        _fill(loaded, weights, architecture)
        x = training.train.coded().map(torch.clone).cpu()
        _check_predictions(training, loaded, [training.train.subset(torch.arange(len(x))[:256])])
        return architecture, weights, storage.holds_rows(trained.scorer, x.numpy())


def _network_contents(training: Training, info: dict[str, Any]) -> tuple[str | None, dict[str, Tensor], bool]:
    trained: Any = training.algorithm
    blanks = _BLANKS.setdefault(training, {})

    def blank(algorithm: type[algorithms.Algorithm]) -> Any:
        if algorithm not in blanks:
            blanks[algorithm] = _blank(algorithm, info, training.data.bfloat16).to(training.device)
        return blanks[algorithm]

    if _predicts_as_erm(trained) and (
        _is_built_in(trained) or _same_layers(trained.network, blank(algorithms.ERM).network)
    ):
        return "ERM", _copied(trained.network), False
    if _is_built_in(trained):
        return type(trained).__name__, _copied(trained), False
    with _refusing(training):
        loaded = blank(type(trained))
        held = loaded.state_dict().keys()  # what training has added since must not be needed
        weights = {name: value for name, value in _copied(trained).items() if name in held}
        _fill(loaded, weights, None)
        _check_predictions(training, loaded, list(training.rows.measured.values()))
    buffers = [value for name, value in trained.named_buffers() if name in weights]
    return None, weights, any(value.shape[:1] == (len(training.train),) for value in buffers)


def _is_built_in(trained: algorithms.Algorithm) -> bool:
    return type(trained).__module__ == algorithms.__name__


def _predicts_as_erm(trained: Any) -> bool:
    methods = ["predict", "make_featurizer", "train", "eval"]
    return isinstance(trained, algorithms.ERM) and all(
        getattr(getattr(trained, name), "__func__", None) is getattr(algorithms.ERM, name) for name in methods
    )


def _same_layers(network: Any, reference: nn.Module) -> bool:
    """Whether only the weights differ: not a layer's class, its settings, or its hooks."""

    def layout(module: nn.Module) -> list[Any]:
        weights = module.state_dict()
        skipped = "training", "_parameters", "_buffers", "_modules", "pretrained_cfg", "default_cfg"
        return [
            [(name, value.shape, value.dtype) for name, value in weights.items()],
            [(name, value.tolist()) for name, value in module.named_buffers() if name not in weights],
            [
                (
                    name,
                    type(layer),
                    {key: repr(value) for key, value in vars(layer).items() if key not in skipped},
                )
                for name, layer in module.named_modules(remove_duplicate=False)
            ],
        ]

    return isinstance(network, nn.Module) and layout(network) == layout(reference)


@torch.no_grad()
def _check_predictions(training: Training, loaded: algorithms.Algorithm, splits: list[Rows]) -> None:
    with _evaluating(training.algorithm), _evaluating(loaded):
        for rows in filter(len, splits):
            logits = rows.map(loaded.predict)
            if not torch.allclose(logits, rows.map(training.algorithm.predict), atol=1e-6):
                raise UserError(
                    "it predicts otherwise once saved and loaded; `predict` must draw nothing at random, "
                    "and read only the parameters and buffers that the constructor makes"
                )
        together = training.train.inputs(torch.arange(len(training.train), device=training.device)[:16])
        half = len(together) // 2
        among_others = torch.cat([together[:half], together[: len(together) - half]])
        if not torch.allclose(
            loaded.predict(among_others)[:half], loaded.predict(together)[:half], atol=1e-6
        ):
            raise UserError("its prediction for a row depends on the other rows")


def _blank(algorithm: type[algorithms.Algorithm], info: Mapping[str, Any], bfloat16: bool = False) -> Any:
    """An untrained classifier, from nothing but what a file says."""
    stored = info["data"]
    data = DataInfo(
        tuple(stored["input_shape"]),
        stored["kind"],
        np.array(stored["cell_counts"]),
        stored["total_steps"],
        encoding=TableEncoding.from_json(stored["encoding"]),
        adapting=stored["adapting"],
        bfloat16=bfloat16 and stored["bfloat16"],
        rule=Rule.of(stored.get("rule", {})),
        load_pretrained=False,
    )
    with np.errstate(all="ignore"):  # small cells count as empty, and only training divides by them
        return data.construct(algorithm, info["hparams"])


def _fill(classifier: Any, weights: Mapping[str, Tensor], architecture: str | None) -> None:
    if isinstance(classifier, algorithms._Estimator):
        from domainbed_fair.adapters import storage

        own = () if architecture else (_own_module(type(classifier)), classifier.make_estimator())
        classifier.scorer = storage.loads(weights["skops"].numpy().tobytes(), classifier.hparams.data, *own)
        return
    module = classifier.network if architecture == "ERM" else classifier
    for name, buffer in module.named_buffers():  # some classes size a buffer only as they train
        if name in weights and not architecture:
            buffer.resize_(weights[name].shape)
    module.load_state_dict(weights)


def _own_module(algorithm: type[algorithms.Algorithm]) -> str | None:
    """The user's module, unless the name leads straight to a library's estimator."""
    module = algorithm.DEFINED_BY[0] if algorithm.DEFINED_BY else algorithm.__module__
    return None if module.partition(".")[0] in ("domainbed_fair", "sklearn") else module


def _copied(module: nn.Module) -> dict[str, Tensor]:
    return {name: value.detach().cpu().contiguous().clone() for name, value in module.state_dict().items()}


def _under(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    start = f"{prefix}."
    return {name.removeprefix(start): value for name, value in tensors.items() if name.startswith(start)}


def _one_line(error: Exception) -> str:
    text = " ".join(str(error).split())
    return text if isinstance(error, UserError) else f"{type(error).__name__}: {text[:300]}"


@contextlib.contextmanager
def _refusing(training: Training) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise NotStorable(f"{training.job.algorithm_name} cannot be stored: {_one_line(error)}") from error


@contextlib.contextmanager
def _evaluating(module: algorithms.Algorithm) -> Iterator[None]:
    modes = [(part, part.training) for part in module.modules()]
    module.eval()
    try:
        with module.hparams.data.as_current():
            yield
    finally:
        for part, mode in modes:
            part.training = mode
