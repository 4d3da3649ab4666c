"""Plain classifiers that other methods build on."""

from typing import ClassVar

import torch.nn.functional as F
from torch import Tensor, nn

from domainbed_fair import networks
from domainbed_fair.data.batches import Rows
from domainbed_fair.data.data_info import HParams
from domainbed_fair.generators.base import FirstStage
from domainbed_fair.lib.distributions import ByKind
from domainbed_fair.optim.optimization import descend


class Reference(FirstStage):
    """ERM on the pooled sources, stopped early enough to leave errors."""

    HPARAMS = {
        "pretrain_steps": 300,
        "pretrain_batch_size": ByKind(table=256, small_image=64, image=32),
        "pretrain_lr": ByKind(table=2e-3, small_image=1e-3, image=5e-5),
    }
    READS: ClassVar[tuple[str, ...]] = ("y",)
    HAS_FEATURIZER = True

    def __init__(self, hparams: HParams) -> None:
        super().__init__(hparams)
        self.featurizer = networks.Featurizer(self.data.input_shape, self.hparams)
        sizes = {"y": self.data.num_classes, "z": self.data.num_groups}
        self.heads = nn.ModuleDict(
            {name: nn.Linear(self.featurizer.n_outputs, sizes[name]) for name in self.READS}
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.heads["y"](self.featurizer(x))

    def start(self, train: Rows) -> None:
        self.optimizer = self.adam(self, betas=(0.9, 0.999))

    def update(self, train: Rows, step: int) -> Tensor:
        batch = train.sample(self.batch_size)
        features = self.featurizer(batch.x)
        loss = features.new_zeros(())
        for name, head in self.heads.items():
            loss = loss + F.cross_entropy(head(features), getattr(batch, name))
        descend(self.optimizer, loss)
        return loss


class Auxiliary(Reference):
    """Predicts the group too, so that a model which takes y and z as inputs can work from x alone."""

    HPARAMS = {"pretrain_steps": 1000}
    READS = ("y", "z")
