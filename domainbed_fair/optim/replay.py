"""Training steps as CUDA graphs. A small network takes longer to launch, kernel by kernel, than to run."""

import collections
import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from domainbed_fair.optim.optimization import Counter

Step = Callable[..., Mapping[str, Any]]

WARM_UP_STEPS = 2  # in which optimisers make their state, and libraries choose their kernels


class _Recording(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    names: list[str]
    values: Tensor


class Replayer:
    """Takes a model's steps. On a GPU it records one step of each phase, and replays that for the others.

    A replay runs none of the step's Python, except that each `Counter` of the model advances by one.
    """

    def __init__(
        self,
        model: nn.Module,
        device: torch.device,
        optimizers: Sequence[torch.optim.Optimizer] = (),
        enabled: bool = True,
    ) -> None:
        self.model, self.device, self.enabled = model, device, enabled and device.type == "cuda"
        held = (value for module in model.modules() for value in vars(module).values())
        self.optimizers = optimizers or [value for value in held if isinstance(value, torch.optim.Optimizer)]
        self.counters = [module for module in model.modules() if isinstance(module, Counter)]
        self.steps_taken: collections.Counter[Hashable] = collections.Counter()
        self.plain: set[Hashable] = {None}  # the phases that cannot be recorded
        self.recordings: dict[Hashable, _Recording] = {}
        self.rate = torch.zeros((), device=device)

    def set_learning_rate(self, rate: float) -> None:
        """A graph would keep a number as it was, but reads a tensor anew."""
        value = self.rate.fill_(rate) if self.enabled else rate
        for optimizer in self.optimizers:
            optimizer.param_groups[0]["lr"] = value

    def __call__(self, phase: Hashable, step: Step, *batches: Any) -> Mapping[str, Any]:
        """`step(*batches)`, where each batch is a dataclass or None. A phase of None is never replayed."""
        if not self.enabled:
            return step(*batches)
        if phase in self.recordings:
            recording = self.recordings[phase]
            if recording.inputs:
                torch._foreach_copy_(recording.inputs, _all_tensors(batches))
            for counter in self.counters:
                counter.next()
        else:
            self.steps_taken[phase] += 1
            if phase in self.plain or self.steps_taken[phase] <= WARM_UP_STEPS:
                with self._on_recording_stream(), self._watching(phase):
                    return dict(zip(*self._in_place(step, batches), strict=True))
            recording = self.recordings[phase] = self._record(step, batches)
        recording.graph.replay()
        return dict(zip(recording.names, recording.values.clone(), strict=True))

    def _record(self, step: Step, batches: Sequence[Any]) -> _Recording:
        copies = [
            batch and dataclasses.replace(batch, **{name: t.clone() for name, t in _tensors(batch).items()})
            for batch in batches
        ]
        groups = [group for optimizer in self.optimizers for group in optimizer.param_groups]
        graph = torch.cuda.CUDAGraph()
        for group in groups:
            group["capturable"] = True
        with torch.cuda.graph(graph, stream=_recording_stream(self.device)):
            names, values = self._in_place(step, copies)
        for group in groups:  # or each plain step would warn
            group["capturable"] = False
        return _Recording(graph, _all_tensors(copies), names, values)

    def _in_place(self, step: Step, batches: Sequence[Any]) -> tuple[list[str], Tensor]:
        """Graphs know buffers by address, so one that the step replaced takes the new value instead."""
        buffers = [
            (module, *named)
            for module in self.model.modules()
            for named in module.named_buffers(recurse=False)
        ]
        terms = step(*batches)
        values = torch.stack([value.detach().float() for value in terms.values()])
        for module, name, buffer in buffers:
            if getattr(module, name) is not buffer:
                setattr(module, name, buffer.copy_(getattr(module, name)))
        return list(terms), values

    @contextlib.contextmanager
    def _watching(self, phase: Hashable) -> Iterator[None]:
        """A step that waits for the GPU, say to fetch images that did not fit on it, cannot be recorded."""
        if self.steps_taken[phase] != WARM_UP_STEPS:
            yield
            return
        mode = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True, action="always") as caught:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                yield
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        if any("called a synchronizing" in str(warning.message) for warning in caught or ()):
            self.plain.add(phase)

    @contextlib.contextmanager
    def _on_recording_stream(self) -> Iterator[None]:
        ours, theirs = _recording_stream(self.device), torch.cuda.current_stream(self.device)
        ours.wait_stream(theirs)
        with torch.cuda.stream(ours):
            yield
        theirs.wait_stream(ours)


@functools.cache
def _recording_stream(device: torch.device) -> torch.cuda.Stream:
    """The default stream cannot be recorded, and cuBLAS keeps a workspace for each other one."""
    return torch.cuda.Stream(device)


def _tensors(batch: Any) -> dict[str, Tensor]:
    return {name: value for name, value in vars(batch).items() if isinstance(value, Tensor)}


def _all_tensors(batches: Sequence[Any]) -> list[Tensor]:
    return [tensor for batch in batches if batch for tensor in _tensors(batch).values()]
