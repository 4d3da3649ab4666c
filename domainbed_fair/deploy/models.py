"""A trained classifier with its preprocessing, in one safetensors file that loads without running code."""

import contextlib
import dataclasses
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
from domainbed_fair.data.batches import Rows
from domainbed_fair.data.data_info import DataInfo, HParams
from domainbed_fair.data.encoding import TableEncoding
from domainbed_fair.data.inputs import image_inputs, table_inputs
from domainbed_fair.data.samples import Column
from domainbed_fair.lib import devices
from domainbed_fair.lib.errors import UserError
from domainbed_fair.lib.files import write_atomically
from domainbed_fair.metrics import METRICS
from domainbed_fair.readers import embedding
from domainbed_fair.training.loop import Training

FORMAT_VERSION = 1
_KEY = "domainbed_fair"


@dataclass
class Model:
    """`info` holds the class names, the preprocessing, the hyperparameters and the measured metrics."""

    classifier: algorithms.Algorithm
    info: dict[str, Any]
    backbone: nn.Module | None = None  # if it was frozen, and the classifier reads its features

    @classmethod
    def of(cls, training: Training) -> Self:
        """The model as it stands. Where ERM's network gives the same predictions, only that is kept."""
        job, data, record = training.job, training.data, training.records[-1]
        roles = {True: {"in": "test", "out": "oracle"}, False: {"in": "train", "out": "validation"}}
        info = {
            "format": FORMAT_VERSION,
            **{
                name: record[name]
                for name in ("dataset", "algorithm", "classes", "groups", "hparams", "step")
            },
            "held_out": list(job.held_out),
            "schema": training.rows.samples.schema,
            "data": {
                **vars(data),
                "cell_counts": data.cell_counts.tolist(),
                "encoding": dataclasses.asdict(data.encoding),
            },
            "metrics": {
                f"{role} ({name})": {metric: record[f"env{env}_{part}_{metric}"] for metric in METRICS}
                for env, name in enumerate(record["environments"])
                for part, role in roles[name in job.held_out].items()
            },
        }
        with torch.random.fork_rng([]):
            plain = _as_erm(training)
            backbone = (
                embedding.frozen_backbone(job.hparams, False) if job.hparams.get("freeze_backbone") else None
            )
        built_in = type(training.algorithm).__module__ == algorithms.__name__
        info["architecture"] = "ERM" if plain else job.algorithm_name if built_in else None
        return cls(plain or training.algorithm, info, backbone)

    def save(self, path: str | Path) -> None:
        weights = {
            f"{prefix}.{name}": value.detach().cpu().contiguous().clone()
            for prefix, module in self._parts().items()
            for name, value in module.state_dict().items()
        }
        write_atomically(
            Path(path), safetensors.torch.save(weights, {_KEY: orjson.dumps(self.info).decode()})
        )

    @classmethod
    def load(cls, path: str | Path, algorithm: str | None = None) -> Self:
        """`algorithm` names the plug-in class, for the few models that ERM's network cannot hold."""
        try:
            with safetensors.safe_open(path, "pt") as file:
                info = orjson.loads((file.metadata() or {})[_KEY])
        except (OSError, KeyError, safetensors.SafetensorError) as error:
            raise UserError(f"{path} is not a model that `export` wrote: {error}") from error
        if info["format"] > FORMAT_VERSION:
            raise UserError(f"{path} was written by a newer domainbed_fair; upgrade to read it")
        if info["architecture"] not in algorithms.BUILT_IN and not algorithm:
            raise UserError(f"this model needs its own class: give --algorithm FILE.py:{info['algorithm']}")
        hparams, stored, cpu = info["hparams"], info["data"], torch.device("cpu")
        if ":" in hparams.get("backbone", ""):  # timm would fetch whatever such a name points to
            raise UserError(f"{path} names a backbone outside timm: {hparams['backbone']}")
        bfloat16 = "precision" in hparams and devices.uses_bfloat16(hparams["precision"], cpu)
        data = DataInfo(
            tuple(stored["input_shape"]),
            stored["kind"],
            np.array(stored["cell_counts"]),
            encoding=TableEncoding.from_json(stored["encoding"]),
            adapting=stored["adapting"],
            bfloat16=bfloat16 and stored["bfloat16"],
            load_pretrained=False,
        )
        name = info["architecture"] if info["architecture"] in algorithms.BUILT_IN else str(algorithm)
        with torch.random.fork_rng([]):
            classifier = _instance(algorithms.get_algorithm_class(name), hparams, data)
        backbone = (
            embedding.frozen_backbone(hparams, bfloat16, False) if hparams.get("freeze_backbone") else None
        )
        model, weights = cls(classifier.eval(), info, backbone), safetensors.torch.load_file(path)
        for prefix, module in model._parts().items():
            own = {
                name.removeprefix(f"{prefix}."): value
                for name, value in weights.items()
                if name.startswith(prefix)
            }
            module.load_state_dict(own)
        return model

    @property
    def data(self) -> DataInfo:
        return self.classifier.hparams.data

    @property
    def image_size(self) -> int | None:
        """None for a model of tables."""
        if self.backbone:
            return self.info["hparams"]["image_size"]
        return None if self.data.is_table else self.data.input_shape[1]

    def probabilities(self, x: np.ndarray, columns: tuple[Column, ...] = ()) -> np.ndarray:
        """Rows × classes, for rows in the form that `Samples` stores."""
        device, rows = next(self.classifier.parameters()).device, np.arange(len(x))
        if self.backbone:
            x = embedding.embed(self.backbone, x, device)
            columns = embedding.feature_columns(x.shape[1])
        inputs = (
            table_inputs(x, rows, columns, self.data.encoding, device)
            if columns
            else image_inputs(x, rows, device)
        )
        blank = torch.zeros(len(x), dtype=torch.long, device=device)
        logits = Rows(inputs, blank, blank, blank, str).map(self.classifier.eval().predict)
        return logits.cpu().double().softmax(1).numpy()

    def _parts(self) -> dict[str, nn.Module]:
        classifier = self.classifier.network if type(self.classifier) is algorithms.ERM else self.classifier
        return {"classifier": classifier} | ({"backbone": self.backbone} if self.backbone else {})


def _instance(algorithm: type[algorithms.Algorithm], hparams: dict[str, Any], data: DataInfo) -> Any:
    return algorithm(data.input_shape, data.num_classes, data.num_domains, HParams(hparams, data))


@torch.no_grad()
def _as_erm(training: Training) -> algorithms.ERM | None:
    trained = training.algorithm
    data = dataclasses.replace(training.data, load_pretrained=False)
    plain = _instance(algorithms.ERM, training.job.hparams, data).to(training.device).eval()
    x: Tensor = training.train.inputs(torch.arange(min(len(training.train), 16), device=training.device))
    with contextlib.suppress(AttributeError, RuntimeError):  # it has no such parts, or they are other ones
        plain.featurizer.load_state_dict(trained.get_submodule("featurizer").state_dict())
        plain.classifier.load_state_dict(trained.get_submodule("classifier").state_dict())
        expected = trained.eval().predict(x)
        trained.train()
        if torch.equal(plain.predict(x), expected):
            return plain
    return None
