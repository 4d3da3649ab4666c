"""FEDORA's transformation model T (Zhao et al., 2024, Appendix A).

Outer level: m = E_m(x), s = E_s(x), x̂ = G_o(m, s). Inner level: c = E_c(m), a = E_a(m), m̂ = G_i(c, a).

Nothing in the paper's Eq. 10 keeps the group out of c and s, or the domain out of m. The anchoring terms
do; `t_anchor` weighs them all, and 0 gives the paper's T:
- a reader trained on real inputs must find the promised group, domain and label in each sample;
- D_o judges a sample as a member of that group, domain and class;
- s must tell the domain, as a tells the group;
- a and s are pulled towards the N(0, I) from which they are later drawn;
- training rows are drawn evenly from the (domain, class, group) cells, so none stands in for another.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from domainbed_fair import losses
from domainbed_fair.generators import blocks, quality
from domainbed_fair.generators.base import Generator
from domainbed_fair.generators.reader import Reader, balanced_cells
from domainbed_fair.lib.batches import Batch, Rows
from domainbed_fair.lib.data_info import HParams
from domainbed_fair.lib.distributions import ByKind
from domainbed_fair.lib.optimization import descend


class StyleTransformation(Generator):
    """The outer level alone: a sample has a new style and keeps its group."""

    HPARAMS = {
        "t_recon": 10.0,  # β₁
        "t_factor": 1.0,  # β₂
        "t_sensitive": 1.0,  # β₃
        "t_adversarial": 1.0,  # β₄
        "t_anchor": 1.0,
        "t_label": ByKind(table=10.0, small_image=1.0, image=1.0),  # of keeping the label, among the anchors
        "t_code_size": 2,  # of a and of s
    }

    def __init__(self, hparams: HParams) -> None:
        super().__init__(hparams)
        self.code_size, self.anchor = hparams["t_code_size"], hparams["t_anchor"]
        self.encode_content = blocks.content_encoder(self.data, self.width)
        self.encode_style = blocks.input_reader(self.data, self.width, self.code_size)
        self.decode = blocks.decoder(self.data, self.width, self.code_size)
        self.domain_head = nn.Linear(self.code_size, self.data.num_domains)
        self.reader = Reader(self.data, self.width)
        self.critics = nn.ModuleDict({"outer": Reader(self.data, self.width, expand=False)})

    def forward(self, x: Tensor, z: Tensor) -> tuple[Tensor, Tensor]:
        """(x′, z′): the same content in a synthetic domain."""
        content, z = self.resample_group(self.encode_content(x), z)
        return self.decode(content, self.noise(x)), z

    def resample_group(self, content: Tensor, z: Tensor) -> tuple[Tensor, Tensor]:
        return content, z

    def compose(self, semantic_from: Tensor, sensitive_from: Tensor, style: Tensor) -> Tensor:
        """An input with the semantic factor of one input, the sensitive factor of another, and a style."""
        return self.decode(self.encode_content(semantic_from), style)

    def noise(self, like: Tensor) -> Tensor:
        return torch.randn(len(like), self.code_size, device=like.device)

    def start(self, train: Rows) -> None:
        self.cells = balanced_cells(train, self.data)
        judges = self.reader, self.critics
        self.optimizer = self.adam(*(module for module in self.children() if module not in judges))
        self.judge_optimizer = self.adam(*judges)

    def update(self, train: Rows, step: int) -> Tensor:
        real = (
            train.take(self.cells.draw_evenly(self.batch_size))
            if self.anchor
            else train.sample(self.batch_size)
        )
        content, style, new_style = self.encode_content(real.x), self.encode_style(real.x), self.noise(real.x)
        rebuilt, regrouped, new_z, inner_loss, inner_critic_loss = self.inner_level(content, real)

        # The first half of the samples has a new style; the second has a new style and a new group.
        styles = new_style.repeat(2, 1)
        new_domain = self.domain_head(styles).argmax(1)
        samples = self.decode(torch.cat([content, regrouped]), styles)
        fake = Batch(
            samples, real.y.repeat(2), torch.cat([real.z, new_z]), new_domain, real.index, real.sizes
        )
        scores = self.judge(fake)

        factor = 2 * F.l1_loss(self.encode_style(samples), styles)
        factor = factor + F.l1_loss(self.encode_content(samples[: len(content)]), content)
        loss = (
            self.hparams["t_recon"] * self.decode.errors(rebuilt, style, real.x).mean()
            + self.hparams["t_factor"] * factor
            + self.hparams["t_adversarial"] * losses.least_squares(scores, 1)
            + inner_loss
        )
        judge_loss = inner_critic_loss + losses.least_squares(self.judge(real), 1)
        judge_loss = judge_loss + losses.least_squares(self.judge(fake.with_x(samples.detach())), 0)
        if self.anchor:
            reading = self.reader(real.x)
            judge_loss = judge_loss + reading.loss(real)
            loss = loss + self.anchor * (
                self.promises(fake, reading.y.detach().repeat(2, 1))
                + F.cross_entropy(self.domain_head(style), real.domain)
                + self.prior(style, self.domain_head(new_style))
            )
        descend(self.optimizer, loss)
        descend(self.judge_optimizer, judge_loss)
        return loss

    def inner_level(self, content: Tensor, real: Batch) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        """m̂, the content with a new sensitive factor, its group, the level's loss, and its critic's."""
        nothing = content.new_zeros(())
        return content, content, real.z, nothing, nothing

    def judge(self, batch: Batch) -> Tensor:
        """D_o's score of each row."""
        outputs = self.critics["outer"](batch.x)
        return outputs.score(batch) if self.anchor else outputs.z[:, 0]

    def promises(self, fake: Batch, real_label_logits: Tensor) -> Tensor:
        reading = self.reader(fake.x)
        return (
            F.cross_entropy(reading.z, fake.z)
            + F.cross_entropy(reading.domain, fake.domain)
            + self.hparams["t_label"] * losses.prediction_divergence(real_label_logits, reading.y)
        )

    @staticmethod
    def prior(codes: Tensor, logits_of_noise: Tensor) -> Tensor:
        """Real codes look like noise, and noise falls evenly on the head's classes."""
        return losses.standard_moments(codes) - logits_of_noise.softmax(1).mean(0).log().mean()

    def assess(self, train: Rows) -> dict[str, Any]:
        return quality.assess(self, train, self.data, draws_groups=isinstance(self, Transformation))


class Transformation(StyleTransformation):
    """Both levels: a sample has a new style and a new sensitive factor a′, and z′ = h(a′)."""

    def __init__(self, hparams: HParams) -> None:
        super().__init__(hparams)
        self.encode_semantic = blocks.code_encoder(self.data, self.width)
        self.encode_sensitive = blocks.code_reader(self.data, self.width, self.code_size)
        self.decode_content = blocks.Mixer(self.data, self.width, self.code_size)
        self.group_head = nn.Linear(self.code_size, self.data.num_groups)
        self.critics["inner"] = blocks.code_reader(self.data, self.width, 1)

    def resample_group(self, content: Tensor, z: Tensor) -> tuple[Tensor, Tensor]:
        sensitive = self.noise(content)
        return self.decode_content(self.encode_semantic(content), sensitive), self.group_head(
            sensitive
        ).argmax(1)

    def compose(self, semantic_from: Tensor, sensitive_from: Tensor, style: Tensor) -> Tensor:
        semantic = self.encode_semantic(self.encode_content(semantic_from))
        sensitive = self.encode_sensitive(self.encode_content(sensitive_from))
        return self.decode(self.decode_content(semantic, sensitive), style)

    def inner_level(self, content: Tensor, real: Batch) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        semantic, sensitive = self.encode_semantic(content), self.encode_sensitive(content)
        new_sensitive = self.noise(content)
        new_logits = self.group_head(new_sensitive)
        rebuilt = self.decode_content(semantic, sensitive)
        regrouped = self.decode_content(semantic, new_sensitive)
        critic = self.critics["inner"]
        factor = F.l1_loss(self.encode_semantic(regrouped), semantic)
        factor = factor + F.l1_loss(self.encode_sensitive(regrouped), new_sensitive)
        loss = (
            self.hparams["t_recon"] * F.l1_loss(rebuilt, content)
            + self.hparams["t_factor"] * factor
            + self.hparams["t_sensitive"] * F.cross_entropy(self.group_head(sensitive), real.z)
            + self.hparams["t_adversarial"] * losses.least_squares(critic(regrouped), 1)
            + self.anchor * self.prior(sensitive, new_logits)
        )
        return rebuilt, regrouped, new_logits.argmax(1), loss, losses.critic_loss(critic, content, regrouped)
