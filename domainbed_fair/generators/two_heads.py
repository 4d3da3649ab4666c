"""FEDORAPlus's network, which reads the label and the group from the same features.

Images also get a synthetic domain: each with its hue turned at random, and weighted so that the group tells
nothing of the label. So an image in a new style is read for its content. A last output tells that domain from
the sources, so that their correction is not applied in full to a style that they lack.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from domainbed_fair import losses, networks
from domainbed_fair.correction.chances import FAMILIAR
from domainbed_fair.correction.notions import PARITY, RATIOS
from domainbed_fair.data import augment
from domainbed_fair.data.batches import Batch, Rows
from domainbed_fair.data.data_info import HParams
from domainbed_fair.generators.base import FirstStage
from domainbed_fair.lib.distributions import ByKind, Option
from domainbed_fair.optim.optimization import descend

TABLE_WEIGHT_DECAY = 1e-3


class TwoHeads(FirstStage):
    HPARAMS = {
        "fair_notion": Option(list(RATIOS), default=PARITY),
        "pretrain_steps": 0,  # the job's steps
        "pretrain_batch_size": ByKind(table=256, small_image=128, image=64),
        "pretrain_lr": ByKind(table=3e-3, small_image=2e-3, image=5e-5),
        "synthetic_hue": 0.5,  # the largest turn, as a share of a circle; 0 makes no synthetic domain
        "synthetic_independence": True,
        **networks.TABLE_MLP,
    }
    HAS_FEATURIZER = True

    def __init__(self, hparams: HParams) -> None:
        super().__init__(hparams)
        self.conditions = 1 if hparams["fair_notion"] == PARITY else self.data.num_classes
        self.sizes = [self.data.num_classes, self.conditions * self.data.num_groups, 1]
        self.turn = 0 if self.data.is_table else hparams["synthetic_hue"]
        self.featurizer = networks.Featurizer(self.data.input_shape, self.hparams)
        self.head = nn.Linear(self.featurizer.n_outputs, sum(self.sizes))

    def forward(self, x: Tensor) -> Tensor:
        outputs = self.head(self.featurizer(x))
        return outputs if self.turn else F.pad(outputs[:, :-1], (0, 1), value=FAMILIAR)

    def start(self, train: Rows) -> None:
        decay = TABLE_WEIGHT_DECAY if self.data.is_table else 0
        self.optimizer = self.adam(self, betas=(0.9, 0.999), weight_decay=decay)
        self.independence = losses.independence_weights(self.data.cell_counts).to(train.device)

    def update(self, train: Rows, step: int) -> Tensor:
        batch = train.sample(self.batch_size)
        if self.data.photographs and self.data.kind == "image":
            batch = batch.with_x(augment.crop_and_flip(batch.x))
        loss = self.loss(batch, is_real=True)
        if self.turn:
            loss = loss + self.loss(batch.with_x(augment.turn_hue(batch.x, self.turn)), is_real=False)
        descend(self.optimizer, loss)
        return loss

    def loss(self, batch: Batch, is_real: bool) -> Tensor:
        labels, groups, style = self(batch.x).split(self.sizes, 1)
        groups = groups.unflatten(1, (self.conditions, -1))
        own = (losses.indicator(batch.y % self.conditions, self.conditions)[..., None] * groups).sum(1)
        nll = F.cross_entropy(labels, batch.y, reduction="none")
        if not is_real and self.hparams["synthetic_independence"]:
            nll = nll * self.independence[batch.domain, batch.y, batch.z]
        of_style = F.binary_cross_entropy_with_logits(style, torch.full_like(style, float(is_real)))
        return nll.mean() + F.cross_entropy(own, batch.z) + of_style
