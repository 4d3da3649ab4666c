"""FarconVAE's autoencoder (Oh et al., 2022): (x, z, y) → a task code u and a sensitive code v."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from domainbed_fair import losses
from domainbed_fair.data.batches import Rows
from domainbed_fair.data.data_info import HParams
from domainbed_fair.generators.base import FirstStage
from domainbed_fair.generators.reference import Auxiliary
from domainbed_fair.lib.distributions import LogUniform, Option, Uniform, declared_hparams
from domainbed_fair.optim.optimization import descend

CODE_SIZE = 15
Gaussian = tuple[Tensor, Tensor]  # mean and log-variance


class FarconAutoencoder(FirstStage):
    HPARAMS = declared_hparams(Auxiliary) | {
        "farcon_alpha": LogUniform(0.5, 2, default=1.0),  # contrastive terms
        "farcon_beta": LogUniform(0.05, 0.2, default=0.2),  # KL from the prior
        "farcon_gamma": Uniform(0.5, 1.5, default=1.0),  # swap reconstruction
        "farcon_kernel": Option(["gaussian", "student"], default="gaussian"),
    }
    READS = ("y", "z")
    HAS_FEATURIZER = True

    def __init__(self, hparams: HParams) -> None:
        super().__init__(hparams)
        self.auxiliary = Auxiliary(hparams)
        self.size = self.data.input_shape[0] if self.data.is_table else self.auxiliary.featurizer.n_outputs
        known = self.size + self.data.num_groups
        self.encoder = nn.Sequential(
            nn.Linear(known + self.data.num_classes, 64), nn.GELU(), nn.Linear(64, 4 * CODE_SIZE)
        )
        self.decoder = nn.Sequential(nn.Linear(2 * CODE_SIZE, 64), nn.GELU(), nn.Linear(64, known))
        self.head = nn.Linear(CODE_SIZE, self.data.num_classes)
        self.n_outputs = CODE_SIZE

    def forward(self, x: Tensor) -> Tensor:
        """The mean of u, with the auxiliary classifier's guesses in place of y and z."""
        features = self.auxiliary.featurizer(x)
        y, z = (head(features).argmax(1) for head in self.auxiliary.heads.values())
        return self.encode(self._rescale(x if self.data.is_table else features), z, y)[0][0]

    def encode(self, x: Tensor, z: Tensor, y: Tensor) -> tuple[Gaussian, Gaussian]:
        known = losses.indicator(z, self.data.num_groups), losses.indicator(y, self.data.num_classes)
        u_mean, u_spread, v_mean, v_spread = self.encoder(torch.cat([x, *known], 1)).chunk(4, 1)
        return (u_mean, u_spread.clamp(-8, 8)), (v_mean, v_spread.clamp(-8, 8))

    def vectors(self, x: Tensor) -> Tensor:
        """What the autoencoder rebuilds: a table's inputs, or an image's frozen features."""
        return self._rescale(x if self.data.is_table else self.auxiliary.featurizer(x))

    def start(self, train: Rows) -> None:
        self.auxiliary.fit(train)
        self.cells = train.cells(train.y * self.data.num_groups + train.z, self.data.cell_counts[0].size)
        self.optimizer = self.adam(
            self.encoder, self.decoder, self.head, weight_decay=1e-4, amsgrad=True, betas=(0.9, 0.999)
        )

    def learning_rate(self, done: float) -> float:
        """The autoencoder is a small MLP even where `pretrain_lr` is a backbone's."""
        return super().learning_rate(done) * max(1, 1e-3 / self.hparams["pretrain_lr"])

    def fading(self, step: int) -> float:
        """How far the contrastive and swap terms have faded in."""
        return 1 / (1 + math.exp(min(self.hparams["pretrain_steps"] / 20 - step, 50)))

    def update(self, train: Rows, step: int) -> Tensor:
        batch, groups = train.sample(self.batch_size), self.data.num_groups
        other_z = (batch.z + torch.randint_like(batch.z, 1, groups)) % groups
        partners = (
            batch.x if self.data.is_table else train.inputs(self.cells.draw(batch.y * groups + other_z))
        )
        x, z, y = (
            self.vectors(torch.cat([batch.x, partners])),
            torch.cat([batch.z, other_z]),
            batch.y.repeat(2),
        )
        u, v = self.encode(x, z, y)
        u_drawn, v_drawn = (mean + torch.randn_like(mean) * (spread / 2).exp() for mean, spread in (u, v))
        prior = sum((mean.square() + spread.exp() - spread - 1).mean() for mean, spread in (u, v)) / 4
        swap = self._rebuilding(u_drawn.roll(len(batch.x), 0), v_drawn, x, z)
        loss = (
            self._rebuilding(u_drawn, v_drawn, x, z)
            + F.cross_entropy(self.head(u_drawn), y)
            + self.hparams["farcon_beta"] * prior
            + self.fading(step)
            * (self.hparams["farcon_alpha"] * self._contrast(u, v) + self.hparams["farcon_gamma"] * swap)
        )
        descend(self.optimizer, loss, max_norm=2)
        return loss

    def _contrast(self, u: Gaussian, v: Gaussian) -> Tensor:
        """Partners share u; their v differ, and differ from u."""
        (own_u, other_u), (own_v, other_v) = (
            zip(mean.chunk(2), spread.chunk(2), strict=True) for mean, spread in (u, v)
        )
        pairs = (own_v, other_v), (own_u, own_v), (other_u, other_v)
        apart = torch.stack([losses.gaussian_divergence(*pair) for pair in pairs])
        closeness = (-apart).exp() if self.hparams["farcon_kernel"] == "gaussian" else 1 / (1 + apart)
        return losses.gaussian_divergence(own_u, other_u) + closeness.sum()

    def _rebuilding(self, u: Tensor, v: Tensor, x: Tensor, z: Tensor) -> Tensor:
        x_logits, z_logits = self.decoder(torch.cat([u, v], 1)).split([self.size, self.data.num_groups], 1)
        return F.binary_cross_entropy_with_logits(x_logits, x) + F.cross_entropy(z_logits, z)

    def _rescale(self, vectors: Tensor) -> Tensor:
        """To the range from 0 to 1, for the cross-entropy."""
        if not self.data.is_table:
            return vectors.sigmoid()
        numbers = len(self.data.encoding.numeric)
        return torch.cat([(vectors[:, :numbers].clamp(-1, 1) + 1) / 2, vectors[:, numbers:]], 1)
