"""The optimiser step, the primal-dual update, and the counters that algorithms share."""

from collections.abc import Iterable
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from domainbed_fair import losses
from domainbed_fair.data.data_info import HParams

RISING_SHARE, FIRST_RATE = 0.25, 0.04  # of a cycle, and of its peak
ROWS_IN_A_GAP = 1000  # so many keep a fair model's gap under FEDORA's margin


def adam(
    modules: Iterable[nn.Module], lr: float, weight_decay: float = 0.0, **options: Any
) -> torch.optim.Adam:
    parameters = [parameter for module in modules for parameter in module.parameters()]
    return torch.optim.Adam(parameters, lr=lr, weight_decay=weight_decay, fused=True, **options)


def optimizers_of(model: nn.Module) -> list[torch.optim.Optimizer]:
    held = (value for module in model.modules() for value in vars(module).values())
    return [value for value in held if isinstance(value, torch.optim.Optimizer)]


def set_rate(optimizers: Iterable[torch.optim.Optimizer], rate: float) -> None:
    for optimizer in optimizers:
        optimizer.param_groups[0]["lr"] = rate


def cycle_rates(model: nn.Module, cycles_done: float) -> None:
    """In each cycle, every optimiser's rate rises to the one that it was made with, and falls to 0."""
    share = float(np.interp(cycles_done % 1, [0, RISING_SHARE, 1], [FIRST_RATE, 1, 0]))
    for optimizer in optimizers_of(model):
        for group in optimizer.param_groups:
            group["lr"] = share * group.setdefault("peak_lr", group["lr"])


def descend(
    optimizer: torch.optim.Optimizer, loss: Tensor, max_norm: float | None = None, retain_graph: bool = False
) -> None:
    """One step on the optimiser's own parameters. No gradient is computed for any other."""
    parameters = [p for group in optimizer.param_groups for p in group["params"] if p.requires_grad]
    for parameter in parameters:
        parameter.grad = None
    loss.backward(inputs=parameters, retain_graph=retain_graph)
    if max_norm:
        nn.utils.clip_grad_norm_(parameters, max_norm)
    optimizer.step()


class Counter(nn.Module):
    """A buffer that counts steps. It stays on the host, so branching on it never waits for a GPU."""

    count: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("count", torch.tensor(0))

    def next(self) -> int:
        """0 at the first call."""
        return int(self.count.add_(1)) - 1

    def _apply(self, *_: Any, **__: Any) -> Self:
        return self


class Multiplier(nn.Module):
    """The λ of a constraint `value ≤ margin`: λ ← clip(λ + step · (value − margin), 0, cap)."""

    value: Tensor

    def __init__(self, initial: float, margin: float, step: float, cap: float = torch.inf) -> None:
        super().__init__()
        self.margin, self.step, self.cap = margin, step, max(cap, initial)
        self.register_buffer("value", torch.tensor(float(initial)))

    def ascend(self, measured: Tensor) -> Tensor:
        """Update λ, and return the one that held before."""
        before = self.value
        self.value = (before + self.step * (measured.detach() - self.margin)).clamp(0, self.cap)
        return before

    def constrain(self, terms: dict[str, Tensor], name: str, measured: Tensor) -> dict[str, Tensor]:
        """`terms` with λ · measured added to the loss, and with the value, λ and slack for the record."""
        weight = self.ascend(measured)
        return terms | {
            "loss": terms["loss"] + weight * measured,
            f"{name}_loss": measured,
            f"{name}_lambda": weight,
            f"{name}_slack": self.margin - measured.detach(),
        }


class RunningGap(nn.Module):
    """The fairness gap of recent batches, with the gradient of the current one.

    Even a fair model shows a gap on one small batch, which would make λ grow without end.
    """

    history: Tensor

    def __init__(self, hparams: HParams, rows_a_step: int) -> None:
        super().__init__()
        self.notion, self.momentum = hparams["fair_notion"], hparams["fair_momentum"]
        if self.momentum is None:  # an average with momentum m is as steady as (1 + m) / (1 − m) batches
            self.momentum = max(ROWS_IN_A_GAP - rows_a_step, 0) / (ROWS_IN_A_GAP + rows_a_step)
        self.num_groups = hparams.data.num_groups
        nobody = torch.zeros(0, dtype=torch.long)
        empty = self._totals(torch.zeros(0, hparams.data.num_classes), nobody, nobody)
        self.register_buffer("history", empty)

    def forward(self, logits: Tensor, y: Tensor, z: Tensor) -> Tensor:
        totals = self._totals(losses.softmax(logits), y, z)
        if not self.momentum:
            return losses.gap_of_totals(totals)
        self.history = self.momentum * self.history + totals.detach()
        scale = self.history[1] / totals[1].detach().clamp(min=1)
        return losses.gap_of_totals(self.history + scale * (totals - totals.detach()))

    @torch.no_grad()
    def of_decisions(self, logits: Tensor, y: Tensor, z: Tensor) -> Tensor:
        """The batch's hard gap: small logits meet the soft one without changing a decision."""
        return losses.gap_of_totals(
            self._totals(losses.indicator(logits.max(1).indices, logits.shape[1]), y, z)
        )

    def _totals(self, probabilities: Tensor, y: Tensor, z: Tensor) -> Tensor:
        return losses.group_totals(probabilities, y, z, self.num_groups, self.notion)
