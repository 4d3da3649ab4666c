"""FEDORA's transformation model T (Zhao et al., 2024, Appendix A).

Outer level: m = E_m(x), s = E_s(x), x̂ = G_o(m, s). Inner level: c = E_c(m), a = E_a(m), m̂ = G_i(c, a).

Nothing in the paper's Eq. 10 keeps the group out of c and s, or the domain out of m. The anchors below do.
`t_anchor` weighs their losses, and 0 removes them all, which gives the paper's T.
- A reader trained on real inputs must find the promised group, domain and label in each sample.
- D_o judges a sample as a member of that group, domain and class.
- s must tell the domain, as a tells the group, and both are pulled towards the N(0, I) they are drawn from.
- c has the same mean in all groups, and m in all domains.
- The decoders are told which group or domain a code stands for, and must rebuild an input from that alone.
- An input's reconstruction weighs more than its codes', which are most easily rebuilt by being constant.
- Training rows are drawn evenly from the (domain, class, group) cells, so none stands in for another.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from domainbed_fair import losses
from domainbed_fair.data.batches import Batch, Rows
from domainbed_fair.data.data_info import HParams
from domainbed_fair.generators import blocks, quality
from domainbed_fair.generators.base import Generator
from domainbed_fair.generators.reader import Reader, balanced_cells, weight_decay
from domainbed_fair.lib.distributions import ByKind
from domainbed_fair.optim.optimization import descend


class Factor(nn.Module):
    """The space of a or of s, with the head that says which group or domain a code stands for."""

    def __init__(self, size: int, num_values: int, anchored: bool) -> None:
        super().__init__()
        self.head, self.anchored = nn.Linear(size, num_values), anchored
        self.vector_size = size + num_values if anchored else size

    def draw(self, like: Tensor) -> Tensor:
        return torch.randn(len(like), self.head.in_features, device=like.device)

    def value(self, codes: Tensor) -> Tensor:
        return self.head(codes).argmax(1)

    def vector(self, codes: Tensor, values: Tensor | None = None) -> Tensor:
        """What a decoder is given."""
        if not self.anchored:
            return codes
        values = self.value(codes) if values is None else values
        return torch.cat([codes, 3 * losses.indicator(values, self.head.out_features)], 1)

    def for_rebuilding(self, codes: Tensor, values: Tensor) -> Tensor:
        """Half of the codes give way to noise, so the decoder is taught at every code it will be given."""
        if self.anchored:
            codes = torch.where(torch.rand_like(codes[:, :1]) < 0.5, codes, self.draw(codes))
        return self.vector(codes, values)

    def prior_loss(self, codes: Tensor, drawn: Tensor) -> Tensor:
        """Real codes look like drawn ones, and drawn ones fall evenly on the values."""
        return losses.standard_moments(codes) - self.head(drawn).softmax(1).mean(0).log().mean()


class InnerLevel(NamedTuple):
    rebuilt: Tensor  # m̂
    regrouped: Tensor  # G_i(c, a′)
    new_z: Tensor
    loss: Tensor
    critic_loss: Tensor


class StyleTransformation(Generator):
    """The outer level alone: a sample has a new style and keeps its group."""

    HPARAMS = {
        "t_recon": 10.0,  # β₁
        "t_factor": 1.0,  # β₂
        "t_sensitive": 1.0,  # β₃
        "t_adversarial": 1.0,  # β₄
        "t_anchor": 1.0,
        "t_label": ByKind(table=30.0, small_image=1.0, image=1.0),  # of keeping the label, among the anchors
        "t_leak": ByKind(
            table=10.0, small_image=400.0, image=30.0
        ),  # of the groups' means in c and the domains' in m, among the anchors
        "t_rebuild": 30.0,  # of the input's reconstruction, beyond β₁: keeps the codes from collapsing
        "t_code_size": 2,  # of a and of s
    }

    def __init__(self, hparams: HParams) -> None:
        super().__init__(hparams)
        self.code_size, self.anchor = hparams["t_code_size"], hparams["t_anchor"]
        self.style = Factor(self.code_size, self.data.num_domains, self.anchor > 0)
        self.encode_content = blocks.content_encoder(self.data, self.width)
        self.encode_style = blocks.input_reader(self.data, self.width, self.code_size)
        self.decode = blocks.decoder(self.data, self.width, self.style.vector_size)
        self.reader = Reader(self.data, self.width)
        self.critics = nn.ModuleDict({"outer": Reader(self.data, self.width, expand=False)})

    def forward(self, x: Tensor, z: Tensor, reach: float = 0) -> tuple[Tensor, Tensor]:
        """(x′, z′): the same content in a synthetic domain.

        T knows the sources' styles only. With `reach`, x′ goes on by up to so many times the way to a second.
        """
        content, z = self.regroup(self.encode_content(x), z)
        new_x = self.decode(content, self.style.vector(self.style.draw(x)))
        if reach:
            other = self.decode(content, self.style.vector(self.style.draw(x)))
            new_x = new_x.lerp(other, reach * torch.rand(len(x), *[1] * (x.ndim - 1), device=x.device))
        return new_x, z

    def compose(self, semantic_from: Tensor, sensitive_from: Tensor, style: Tensor) -> Tensor:
        """An input with the semantic factor of one input, the sensitive factor of another, and a style."""
        return self.decode(self.content_of(semantic_from, sensitive_from), self.style.vector(style))

    def regroup(self, content: Tensor, z: Tensor) -> tuple[Tensor, Tensor]:
        return content, z

    def content_of(self, semantic_from: Tensor, sensitive_from: Tensor) -> Tensor:
        return self.encode_content(semantic_from)

    def inner_level(self, content: Tensor, real: Batch) -> InnerLevel:
        return InnerLevel(content, content, real.z, content.new_zeros(()), content.new_zeros(()))

    def start(self, train: Rows) -> None:
        self.cells = balanced_cells(train, self.data)
        judges = self.reader, self.critics
        self.optimizer = self.adam(*(module for module in self.children() if module not in judges))
        self.judge_optimizer = self.adam(*judges, weight_decay=weight_decay(self.data))

    def update(self, train: Rows, step: int) -> Tensor:
        size = self.batch_size
        real = train.take(self.cells.draw_evenly(size)) if self.anchor else train.sample(size)
        content, style = self.encode_content(real.x), self.encode_style(real.x)
        inner = self.inner_level(content, real)
        errors = self.decode.errors(inner.rebuilt, self.style.for_rebuilding(style, real.domain), real.x)

        # The first half of the samples has a new style; the second has a new style and a new group.
        contents = torch.cat([content, inner.regrouped])
        styles = self.style.draw(contents)
        samples = self.decode(contents, self.style.vector(styles))
        new_z = torch.cat([real.z, inner.new_z])
        fake = Batch(samples, real.y.repeat(2), new_z, self.style.value(styles), real.index, real.sizes)

        factor = 2 * F.l1_loss(self.encode_style(samples), styles)
        factor = factor + F.l1_loss(self.encode_content(samples[:size]), content)
        scores = self.judge(fake)
        loss = (
            self.hparams["t_recon"] * errors.mean()
            + self.hparams["t_factor"] * factor
            + self.hparams["t_adversarial"] * losses.least_squares(scores, 1)
            + inner.loss
        )
        judge_loss = inner.critic_loss + losses.least_squares(self.judge(real), 1)
        judge_loss = judge_loss + losses.least_squares(scores, 0)
        if self.anchor:
            reading = self.reader(real.x)
            judge_loss = judge_loss + reading.loss(real)
            loss = loss + self.anchor * (
                self.broken_promises(fake, reading.y.detach().repeat(2, 1))
                + self.hparams["t_rebuild"] * errors.mean()
                + F.cross_entropy(self.style.head(style), real.domain)
                + self.style.prior_loss(style, styles)
                + self.hparams["t_leak"]
                * losses.between_group_variance(content, real.domain, self.data.num_domains)
            )
        descend(self.optimizer, loss, retain_graph=True)  # the critic learns from the same scores
        descend(self.judge_optimizer, judge_loss)
        return loss

    def judge(self, batch: Batch) -> Tensor:
        """D_o's score of each row."""
        outputs = self.critics["outer"](batch.x)
        return outputs.score(batch) if self.anchor else outputs.z[:, 0]

    def broken_promises(self, fake: Batch, real_label_logits: Tensor) -> Tensor:
        reading = self.reader(fake.x)
        return (
            F.cross_entropy(reading.z, fake.z)
            + F.cross_entropy(reading.domain, fake.domain)
            + self.hparams["t_label"] * losses.prediction_divergence(real_label_logits, reading.y)
        )

    def assess(self, train: Rows) -> dict[str, Any]:
        return quality.assess(self, train, self.data, draws_groups=isinstance(self, Transformation))


class Transformation(StyleTransformation):
    """Both levels: a sample has a new style and a new sensitive factor a′, and z′ = h(a′)."""

    def __init__(self, hparams: HParams) -> None:
        super().__init__(hparams)
        self.sensitive = Factor(self.code_size, self.data.num_groups, self.anchor > 0)
        self.encode_semantic = blocks.code_encoder(self.data, self.width)
        self.encode_sensitive = blocks.code_reader(self.data, self.width, self.code_size)
        self.decode_content = blocks.Mixer(self.data, self.width, self.sensitive.vector_size)
        self.critics["inner"] = blocks.code_reader(self.data, self.width, 1)

    def regroup(self, content: Tensor, z: Tensor) -> tuple[Tensor, Tensor]:
        drawn = self.sensitive.draw(content)
        content = self.decode_content(self.encode_semantic(content), self.sensitive.vector(drawn))
        return content, self.sensitive.value(drawn)

    def content_of(self, semantic_from: Tensor, sensitive_from: Tensor) -> Tensor:
        semantic = self.encode_semantic(self.encode_content(semantic_from))
        sensitive = self.encode_sensitive(self.encode_content(sensitive_from))
        return self.decode_content(semantic, self.sensitive.vector(sensitive))

    def inner_level(self, content: Tensor, real: Batch) -> InnerLevel:
        semantic, sensitive = self.encode_semantic(content), self.encode_sensitive(content)
        drawn, critic = self.sensitive.draw(content), self.critics["inner"]
        rebuilt = self.decode_content(semantic, self.sensitive.for_rebuilding(sensitive, real.z))
        regrouped = self.decode_content(semantic, self.sensitive.vector(drawn))
        leak = losses.between_group_variance(semantic, real.z, self.data.num_groups)
        factor = F.l1_loss(self.encode_semantic(regrouped), semantic)
        factor = factor + F.l1_loss(self.encode_sensitive(regrouped), drawn)
        loss = (
            self.hparams["t_recon"] * F.l1_loss(rebuilt, content)
            + self.hparams["t_factor"] * factor
            + self.hparams["t_sensitive"] * F.cross_entropy(self.sensitive.head(sensitive), real.z)
            + self.hparams["t_adversarial"] * losses.least_squares(critic(regrouped), 1)
            + self.anchor * (self.sensitive.prior_loss(sensitive, drawn) + self.hparams["t_leak"] * leak)
        )
        critic_loss = losses.critic_loss(critic, content, regrouped)
        return InnerLevel(rebuilt, regrouped, self.sensitive.value(drawn), loss, critic_loss)
