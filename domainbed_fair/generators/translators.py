"""FATDM's translators between source domains (Pham et al., 2023).

One is trained on batches that share a label, the other on batches that share a label and a group.
"""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from domainbed_fair import losses
from domainbed_fair.data.batches import Batch, Cells, Rows
from domainbed_fair.data.data_info import DataInfo, HParams
from domainbed_fair.generators import blocks
from domainbed_fair.generators.base import Generator
from domainbed_fair.lib.distributions import Option
from domainbed_fair.lib.errors import UserError
from domainbed_fair.lib.job_args import FEW_DOMAINS
from domainbed_fair.networks import perceptron
from domainbed_fair.optim.optimization import descend

CRITIC_STEPS = 5  # for each of StarGAN's generator steps


class _Translator(nn.Module):
    """x and a condition → x′. On tables it is residual, with linear outputs."""

    def __init__(self, data: DataInfo, width: int, condition_size: int) -> None:
        super().__init__()
        self.residual = data.is_table
        if data.is_table:
            self.change = perceptron(data.input_shape[0] + condition_size, width, data.input_shape[0])
        else:
            self.encode = blocks.content_encoder(data, width)
            self.decode = blocks.decoder(data, width, condition_size)

    def forward(self, x: Tensor, condition: Tensor | None = None) -> Tensor:
        condition = x.new_ones(len(x), 1) if condition is None else condition
        if self.residual:
            return x + self.change(torch.cat([x, condition], 1))
        return self.decode(self.encode(x), condition)


class StarGAN(nn.Module):
    """One generator for all pairs of domains, and a Wasserstein critic with a domain head."""

    def __init__(self, data: DataInfo, width: int) -> None:
        super().__init__()
        self.num_domains = data.num_domains
        self.generators = _Translator(data, width, 2 * data.num_domains)
        self.critics = blocks.input_reader(data, width, 1 + data.num_domains)

    def forward(self, batch: Batch) -> Tensor:
        return self.translate(batch.x, batch.domain, torch.randint_like(batch.domain, self.num_domains))

    def translate(self, x: Tensor, source: Tensor, target: Tensor) -> Tensor:
        return self.generators(
            x, torch.cat([losses.indicator(d, self.num_domains) for d in (source, target)], 1)
        )

    def objectives(self, batch: Batch, step: int) -> tuple[Tensor | None, Tensor]:
        """The generator's loss, on the steps that it takes, and the critic's."""
        x, target = batch.x, batch.domain[torch.randperm(len(batch.x), device=batch.x.device)]
        generator_steps = step % CRITIC_STEPS == CRITIC_STEPS - 1
        with torch.set_grad_enabled(generator_steps):
            fake = self.translate(x, batch.domain, target)
        share = torch.rand(len(x), *[1] * (x.ndim - 1), device=x.device)
        between = torch.lerp(x, fake.detach(), share).requires_grad_()
        slopes = losses.input_gradients(self.critics(between)[:, 0], between).norm(dim=1)
        of_real, of_fake = self.critics(torch.cat([x, fake.detach()])).chunk(2)
        critic_loss = (of_fake[:, 0] - of_real[:, 0]).mean() + 10 * (slopes - 1).square().mean()
        critic_loss = critic_loss + F.cross_entropy(of_real[:, 1:], batch.domain)
        if not generator_steps:
            return None, critic_loss
        of_fake = self.critics(fake)
        cycle = F.l1_loss(self.translate(fake, target, batch.domain), x)
        return F.cross_entropy(of_fake[:, 1:], target) - of_fake[:, 0].mean() + 10 * cycle, critic_loss


class CycleGAN(nn.Module):
    """A generator for each ordered pair of domains, and a critic for each domain."""

    def __init__(self, data: DataInfo, width: int) -> None:
        super().__init__()
        self.pairs = list(itertools.combinations(range(data.num_domains), 2))
        ordered = itertools.permutations(range(data.num_domains), 2)
        self.generators = nn.ModuleDict({f"{a}-{b}": _Translator(data, width, 1) for a, b in ordered})
        self.critics = nn.ModuleList(blocks.input_reader(data, width, 1) for _ in range(data.num_domains))

    def forward(self, batch: Batch) -> Tensor:
        targets = torch.randint(len(self.critics), (len(batch),), device="cpu").tolist()
        return torch.cat([self.translate(x, source, targets[source]) for source, (x, _) in enumerate(batch)])

    def translate(self, x: Tensor, source: int, target: int) -> Tensor:
        return x if source == target else self.generators[f"{source}-{target}"](x)

    def objectives(self, batch: Batch, step: int) -> tuple[Tensor | None, Tensor]:
        pair = self.pairs[step % len(self.pairs)]
        generator_loss = critic_loss = batch.x.new_zeros(())
        for source, target in pair, pair[::-1]:
            x, real = batch[source][0], batch[target][0]
            fake = self.translate(x, source, target)
            generator_loss = generator_loss + (
                losses.least_squares(self.critics[target](fake), 1)
                + 10 * F.l1_loss(self.translate(fake, target, source), x)
                + 5 * F.l1_loss(self.translate(real, source, target), real)
            )
            critic_loss = critic_loss + losses.critic_loss(self.critics[target], real, fake)
        return generator_loss / 2, critic_loss / 2


class Translators(Generator):
    HPARAMS = {"fatdm_translator": Option(["stargan", "cyclegan"], default="stargan")}

    def __init__(self, hparams: HParams) -> None:
        super().__init__(hparams)
        self.star = hparams["fatdm_translator"] == "stargan"
        if not self.star and self.data.num_domains > FEW_DOMAINS:
            raise UserError(
                f"cyclegan needs a network for each pair, so it takes {FEW_DOMAINS} sources at most"
            )
        family = StarGAN if self.star else CycleGAN
        self.within_label, self.within_cell = family(self.data, self.width), family(self.data, self.width)

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        return self.within_label(batch), self.within_cell(batch)

    def start(self, train: Rows) -> None:
        strata = train.y, train.y * self.data.num_groups + train.z
        size = self.data.cell_counts.size
        self.samplers = [
            train.cells(stratum * self.data.num_domains + train.domain, size) for stratum in strata
        ]
        self.optimizer = self.adam(self.within_label.generators, self.within_cell.generators)
        self.critic_optimizer = self.adam(self.within_label.critics, self.within_cell.critics)

    def pure_batch(self, train: Rows, cells: Cells) -> Batch:
        """Rows of one stratum, in equal parts from each domain. Another domain fills in for an empty one."""
        domains = self.data.num_domains
        counts = cells.counts.view(-1, domains).float()
        chances = counts.sum(1) if self.star else counts.sum(1).sign()
        stratum = (chances / torch.empty_like(chances).exponential_()).argmax(0, keepdim=True)
        in_stratum = counts[stratum][0]
        wanted = torch.where(in_stratum > 0, torch.arange(domains, device=train.device), in_stratum.argmax())
        wanted = wanted.repeat_interleave(max(self.batch_size // domains, 1))
        return train.take(cells.draw(stratum * domains + wanted), domains)

    def update(self, train: Rows, step: int) -> Tensor:
        first, first_critic = self.within_label.objectives(self.pure_batch(train, self.samplers[0]), step)
        second, second_critic = self.within_cell.objectives(self.pure_batch(train, self.samplers[1]), step)
        if first is not None and second is not None:
            descend(self.optimizer, first + second)
        descend(self.critic_optimizer, first_critic + second_critic)
        return first_critic + second_critic
