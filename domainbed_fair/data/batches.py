"""Rows on the job's device, and batches drawn from them by indexing."""

import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from domainbed_fair.data.inputs import Inputs, TableInputs, in_parts
from domainbed_fair.lib.errors import UserError
from domainbed_fair.lib.hashing import digest

STEPS_DRAWN_AT_ONCE = 50
TICKETS = 1 << 40


@dataclass
class Unlabeled(Sequence[Tensor]):
    """Target rows without labels, for adaptation. It iterates as one x tensor for each target domain."""

    x: Tensor
    z: Tensor
    parts: int = 1

    def __len__(self) -> int:
        return self.parts

    def __getitem__(self, index: Any) -> Any:
        return list(self.x.chunk(self.parts))[index]


@dataclass
class Batch(Sequence[tuple[Tensor, Tensor]]):
    """One step's rows. It iterates as an (x, y) pair for each part: by default, each source domain."""

    x: Tensor
    y: Tensor
    z: Tensor
    domain: Tensor  # counts the source domains from 0
    index: Tensor = field()  # type: ignore[assignment]  # positions among the training rows
    sizes: Sequence[int]  # of the parts
    unlabeled: Unlabeled | None = None

    @classmethod
    def of(cls, minibatches: Sequence[tuple[Tensor, Tensor]]) -> Batch:
        """Accept DomainBed's list of (x, y) pairs too."""
        return minibatches if isinstance(minibatches, Batch) else _Pairs(minibatches)

    def split(self, values: Tensor) -> tuple[Tensor, ...]:
        """Cut any per-row tensor into the batch's parts."""
        return values.split(list(self.sizes))

    def by_part(self, values: Tensor) -> Tensor:
        """Any per-row tensor as parts × rows × …. Parts that differ in size are cut to the smallest."""
        if (rows := min(self.sizes)) == max(self.sizes):
            return values.unflatten(0, (len(self.sizes), rows))
        return torch.stack([part[:rows] for part in self.split(values)])

    def with_x(self, x: Tensor) -> Batch:
        """The same rows with other inputs."""
        batch = copy.copy(self)
        batch.x = x
        return batch

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, index: Any) -> Any:
        return list(self)[index]

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        return zip(self.split(self.x), self.split(self.y), strict=True)


class _Pairs(Batch):
    """A batch from each domain's (x, y). Reading what those do not hold is an error."""

    def __init__(self, pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
        self.x, self.y = (torch.cat(parts) for parts in zip(*pairs, strict=True))
        self.domain = torch.cat([torch.full_like(y, index) for index, (_, y) in enumerate(pairs)])
        self.sizes = [len(y) for _, y in pairs]

    def __getattribute__(self, name: str) -> Any:
        if name in ("z", "index") and name not in vars(self):
            raise UserError(
                f"this algorithm reads batch.{name}, which a list of (x, y) pairs lacks; hand on the batch "
                "that `update` was given, or batch.with_x(new_x)"
            )
        return super().__getattribute__(name)


class Cells:
    """Draws positions of rows from chosen cells, with replacement and without leaving the device."""

    def __init__(
        self,
        cell_of_row: Tensor,
        num_cells: int,
        generator: torch.Generator | None = None,
        weights: Tensor | None = None,
    ) -> None:
        """Within its cell, a row is drawn in proportion to its weight."""
        self.order = cell_of_row.argsort(stable=True)
        self.counts = torch.bincount(cell_of_row, minlength=num_cells)
        self.starts = self.counts.cumsum(0) - self.counts
        self.filled = self.counts.nonzero().flatten()
        self.generator = generator
        self.weight_before = None if weights is None else F.pad(weights[self.order].cumsum(0), (1, 0))

    def draw(self, cells: Tensor) -> Tensor:
        """One row from each of `cells`. An empty cell gives an arbitrary row."""
        tickets, starts, counts = self._integers(TICKETS, cells.shape), self.starts[cells], self.counts[cells]
        if self.weight_before is None:
            places = starts + tickets % counts.clamp(min=1)
        else:
            low, high = self.weight_before[starts], self.weight_before[starts + counts]
            places = torch.searchsorted(
                self.weight_before, low.lerp(high, tickets.double() / TICKETS), right=True
            )
            places = (places - 1).minimum(starts + counts - 1)  # against rounding
        return self.order[places.clamp(0, len(self.order) - 1)]

    def draw_evenly(self, count: int) -> Tensor:
        """Rows from cells that are all equally likely, however many rows they hold."""
        return self.draw(self.filled[self._integers(len(self.filled), (count,))])

    def _integers(self, high: int, shape: Sequence[int]) -> Tensor:
        return torch.randint(high, shape, generator=self.generator, device=self.order.device)


@dataclass
class Rows:
    """A set of rows. An algorithm's `train` is one: the source training splits, and nothing else."""

    inputs: Inputs
    y: Tensor
    z: Tensor
    domain: Tensor
    x_digest: Callable[[], str]  # slow for images, so only first stages ask
    generator: torch.Generator | None = field(default=None, repr=False)  # the stream that draws batches
    weight: Tensor | None = None  # of each row, if the table has weights; batches follow them already
    unit: Tensor | None = None  # whose each row is, if the table says

    def __len__(self) -> int:
        return len(self.y)

    @property
    def device(self) -> torch.device:
        return self.y.device

    def take(self, positions: Tensor, parts: int = 1) -> Batch:
        """The rows at `positions`, as a batch of equal parts."""
        y, z, domain = (values.index_select(0, positions) for values in (self.y, self.z, self.domain))
        return Batch(self.inputs(positions), y, z, domain, positions, [len(positions) // parts] * parts)

    def subset(self, positions: Tensor) -> Rows:
        y, z, domain = (values[positions] for values in (self.y, self.z, self.domain))
        return Rows(
            lambda chosen: self.inputs(positions[chosen]),
            y,
            z,
            domain,
            lambda: digest(self.x_digest(), positions.cpu().numpy()),
            self.generator,
            None if self.weight is None else self.weight[positions],
            None if self.unit is None else self.unit[positions],
        )

    def coded(self) -> Rows:
        """With a code for each one-hot block, where the inputs allow. See `TableEncoding`."""
        return replace(self, inputs=self.inputs.coded) if isinstance(self.inputs, TableInputs) else self

    def cells(self, cell_of_row: Tensor, num_cells: int) -> Cells:
        """A sampler that follows the rows' weights. It draws from torch's stream, not from the batches'."""
        return Cells(cell_of_row, num_cells, None, self.weight)

    def totals(self, cell_of_row: Tensor, num_cells: int) -> Tensor:
        """The rows, or their weights, in each cell."""
        return torch.bincount(cell_of_row, self.weight, num_cells)

    @functools.cached_property
    def _pooled(self) -> Cells:
        return Cells(torch.zeros_like(self.y), 1, self.generator, self.weight)

    def sample(self, count: int) -> Batch:
        """Rows from the pooled domains."""
        if self.weight is not None:
            return self.take(self._pooled.draw(self.y.new_zeros(count)))
        return self.take(torch.randint(len(self), (count,), generator=self.generator, device=self.device))

    def batches(self, batch_size: int, part_of_row: Tensor, balanced: bool = False) -> Iterator[Batch]:
        """Endless batches of `batch_size` rows from each part; if `balanced`, classes are equally likely."""
        classes = int(self.y.max()) + 1 if balanced else 1
        parts = int(part_of_row.max()) + 1
        cells = Cells(part_of_row * classes + self.y % classes, parts * classes, self.generator, self.weight)
        wanted = torch.arange(parts, device=self.device).repeat_interleave(batch_size)
        wanted = wanted.expand(STEPS_DRAWN_AT_ONCE, -1)
        present = (cells.counts.view(parts, classes) > 0).float()
        while True:
            chosen = wanted * classes
            if balanced:
                labels = present[wanted[0]].multinomial(len(wanted), True, generator=self.generator)
                chosen = chosen + labels.T
            for positions in cells.draw(chosen):
                yield self.take(positions, parts)

    @torch.no_grad()
    def map(self, function: Callable[[Tensor], Tensor], positions: Tensor | None = None) -> Tensor:
        """`function` of the inputs, a few rows at a time so that they stay in the processor's cache."""
        if positions is None:
            positions = torch.arange(len(self), device=self.device)
        values_at_once = 1 << 23 if self.device.type == "cuda" else 1 << 17
        one = self.inputs(positions[:1])
        rows_at_once = max(values_at_once // one.numel(), 256 if one.ndim == 2 else 16)
        return in_parts(function, self.inputs, positions, rows_at_once)


class Partners:
    """Draws, for each row of a batch, the input of a same-class row from its own or from another domain."""

    def __init__(self, rows: Rows, same_domain: bool) -> None:
        self.rows, self.same_domain = rows, same_domain
        self.classes, self.domains = int(rows.y.max()) + 1, int(rows.domain.max()) + 1
        self.cells = rows.cells(rows.domain * self.classes + rows.y, self.domains * self.classes)

    def __call__(self, batch: Batch) -> Tensor:
        moves = 0 if self.same_domain else torch.randint_like(batch.domain, 1, max(self.domains, 2))
        own = batch.domain * self.classes + batch.y
        wanted = (batch.domain + moves) % self.domains * self.classes + batch.y
        return self.rows.inputs(self.cells.draw(torch.where(self.cells.counts[wanted] > 0, wanted, own)))
