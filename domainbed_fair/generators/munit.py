"""MUNIT (Huang et al., 2018), as MBDG trains it: two autoencoders, both on the pooled sources.

On images, the pixels' places keep their two content codes alike. On a table nothing does, and a translation
would be an unrelated row, so there one autoencoder plays both parts.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from domainbed_fair import losses
from domainbed_fair.data.batches import Rows
from domainbed_fair.data.data_info import DataInfo, HParams
from domainbed_fair.generators import blocks
from domainbed_fair.generators.base import Generator
from domainbed_fair.lib.distributions import ByKind
from domainbed_fair.optim.optimization import descend


class _Autoencoder(nn.Module):
    def __init__(self, data: DataInfo, width: int, style_size: int) -> None:
        super().__init__()
        self.content = blocks.content_encoder(data, width)
        self.style = blocks.input_reader(data, width, style_size)
        self.decode = blocks.decoder(data, width, style_size)


class MUNIT(Generator):
    HPARAMS = {
        "munit_style_size": ByKind(table=2, small_image=2, image=8),
        "munit_recon": ByKind(table=40.0, small_image=10.0, image=10.0),  # of an input's reconstruction
    }
    VERSION = 2
    READS = ()

    def __init__(self, hparams: HParams) -> None:
        super().__init__(hparams)
        self.style_size = hparams["munit_style_size"]
        self.a = _Autoencoder(self.data, self.width, self.style_size)
        self.b = self.a if self.data.is_table else _Autoencoder(self.data, self.width, self.style_size)
        self.critic_a, self.critic_b = (blocks.input_reader(self.data, self.width, 1) for _ in range(2))

    def forward(self, x: Tensor) -> Tensor:
        """The same content with a random style."""
        return self.b.decode(self.a.content(x), torch.randn(len(x), self.style_size, device=x.device))

    def start(self, train: Rows) -> None:
        self.optimizer = self.adam(nn.ModuleList([self.a, self.b]), weight_decay=1e-4)
        self.critic_optimizer = self.adam(self.critic_a, self.critic_b, weight_decay=1e-4)

    def update(self, train: Rows, step: int) -> Tensor:
        x_a, x_b = train.sample(2 * self.batch_size).x.chunk(2)
        fake_b, loss_a = self._translate(x_a, self.a, self.b)
        fake_a, loss_b = self._translate(x_b, self.b, self.a)
        critic_loss = losses.critic_loss(self.critic_a, x_a, fake_a) + losses.critic_loss(
            self.critic_b, x_b, fake_b
        )
        descend(self.critic_optimizer, critic_loss)
        fooling = losses.least_squares(self.critic_a(fake_a), 1) + losses.least_squares(
            self.critic_b(fake_b), 1
        )
        loss = loss_a + loss_b + fooling
        descend(self.optimizer, loss)
        return loss

    def _translate(self, x: Tensor, source: _Autoencoder, target: _Autoencoder) -> tuple[Tensor, Tensor]:
        content, style = source.content(x), torch.randn(len(x), self.style_size, device=x.device)
        fake = target.decode(content, style)
        loss = self.hparams["munit_recon"] * source.decode.errors(content, source.style(x), x).mean()
        return fake, loss + F.l1_loss(target.content(fake), content) + F.l1_loss(target.style(fake), style)
