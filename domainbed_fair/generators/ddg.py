"""DDG's generator (Zhang et al., 2022): x ≈ G(v(x), φ(x)), with φ a featurizer that stays fixed here."""

import bisect
import math

import torch
from torch import Tensor, nn

from domainbed_fair import losses, networks
from domainbed_fair.data.batches import Rows
from domainbed_fair.data.data_info import DataInfo, HParams
from domainbed_fair.generators import blocks
from domainbed_fair.generators.base import Generator
from domainbed_fair.optim.optimization import descend

VARIATION_SIZE = 64

RATE_DROPS = (0.6, 0.9)  # shares of the steps, after each of which the learning rate falls to a tenth


class Painter(nn.Module):
    """v and G. On large images v is a map of the grey image; elsewhere it is a vector of the whole input."""

    def __init__(self, data: DataInfo, width: int, semantic_size: int) -> None:
        super().__init__()
        self.spatial = data.kind == "image"
        self.shape = blocks.content_shape(data, width)
        self.decode = blocks.decoder(data, width, semantic_size)
        if self.spatial:
            self.encode = blocks.content_encoder(data, width)
        else:
            self.encode = blocks.input_reader(data, width, VARIATION_SIZE)
            self.unfold = nn.Linear(VARIATION_SIZE + semantic_size, math.prod(self.shape))

    def forward(self, variation_from: Tensor, semantics: Tensor) -> Tensor:
        return self.decode(self._code(variation_from, semantics), semantics)

    def errors(self, variation_from: Tensor, semantics: Tensor, x: Tensor) -> Tensor:
        return self.decode.errors(self._code(variation_from, semantics), semantics, x)

    def _code(self, x: Tensor, semantics: Tensor) -> Tensor:
        if self.spatial:
            return self.encode(x.mean(1, keepdim=True).expand_as(x))
        return self.unfold(torch.cat([self.encode(x), semantics], 1)).view(-1, *self.shape)


class Swapper(Generator):
    HPARAMS = {"gan_w": 1.0, "recon_x_w": 0.5}
    READS = ()
    HAS_FEATURIZER = True

    def __init__(self, hparams: HParams) -> None:
        super().__init__(hparams)
        self.featurizer = networks.Featurizer(self.data.input_shape, self.hparams)
        self.painter = Painter(self.data, self.width, self.featurizer.n_outputs)
        self.critic = blocks.input_reader(self.data, self.width, 1)

    def forward(self, variation_from: Tensor, semantics_from: Tensor) -> Tensor:
        return self.painter(variation_from, self.featurizer(semantics_from))

    def learning_rate(self, done: float) -> float:
        return 0.1 ** bisect.bisect(RATE_DROPS, done)

    def start(self, train: Rows) -> None:
        self.featurizer.requires_grad_(False).eval()
        self.optimizer = self.adam(self.painter, betas=(0.0, 0.999))
        self.critic_optimizer = self.adam(self.critic, betas=(0.0, 0.999))

    def cycle_weight(self, step: int) -> float:
        return min(max(0.005 * (step - 0.2 * self.hparams["pretrain_steps"]), 0), 2)

    def update(self, train: Rows, step: int) -> Tensor:
        x = train.sample(2 * math.ceil(self.batch_size / 2)).x
        half = len(x) // 2  # rolling by it swaps batches a and b
        semantics = self.featurizer(x)
        swaps = self.painter(x, semantics.roll(half, 0))

        real = x.detach().requires_grad_()
        scores = self.critic(real)
        smoothness = losses.input_gradients(scores, real).square().sum(1).mean()
        critic_loss = losses.least_squares(scores, 1) + losses.least_squares(self.critic(swaps.detach()), 0)
        descend(self.critic_optimizer, critic_loss + 0.01 * smoothness)

        loss = self.hparams["gan_w"] * losses.least_squares(self.critic(swaps), 1)
        loss = loss + self.hparams["recon_x_w"] * self.painter.errors(x, semantics, x).mean()
        if cycle_weight := self.cycle_weight(step):
            loss = (
                loss
                + cycle_weight * self.painter.errors(swaps, self.featurizer(swaps).roll(half, 0), x).mean()
            )
        descend(self.optimizer, loss)
        return loss
