"""Training steps as CUDA graphs. A small network takes longer to launch, kernel by kernel, than to run."""

import collections
import contextlib
import dataclasses
import functools
import logging
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from domainbed_fair.optim.optimization import Counter, optimizers_of

log = logging.getLogger(__name__)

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
    Steps that cannot be recorded are taken plainly.
    """

    def __init__(
        self,
        model: nn.Module,
        device: torch.device,
        optimizers: Sequence[torch.optim.Optimizer] = (),
        enabled: bool = True,
    ) -> None:
        self.model, self.device, self.enabled = model, device, enabled and device.type == "cuda"
        self.optimizers = optimizers or optimizers_of(model)
        self.counters = [module for module in model.modules() if isinstance(module, Counter)]
        self.steps_taken: collections.Counter[Hashable] = collections.Counter()
        self.plain: set[Hashable] = {None}  # the phases that cannot be recorded
        self.stepped: set[torch.optim.Optimizer] = set()  # wherever the model keeps them
        self.recordings: dict[Hashable, _Recording] = {}
        self.rate = torch.zeros((), device=device)

    def set_learning_rate(self, rate: float) -> None:
        """A graph would keep a number as it was, but reads a tensor anew."""
        for optimizer in self.optimizers:
            as_tensor = self.enabled and _can_be_recorded(optimizer)
            optimizer.param_groups[0]["lr"] = self.rate.fill_(rate) if as_tensor else rate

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
                return self._plain_step(phase, step, batches)
            try:
                with self._undone_on_failure():
                    recording = self.recordings[phase] = self._record(step, batches)
            except RuntimeError as error:
                log.warning("Going on without CUDA graphs, as a step could not be recorded: %s", error)
                self.enabled = False
                self.recordings.clear()
                return step(*batches)
        recording.graph.replay()
        return dict(zip(recording.names, recording.values.clone(), strict=True))

    def _plain_step(self, phase: Hashable, step: Step, batches: Sequence[Any]) -> Mapping[str, Any]:
        with self._on_recording_stream(), self._watching(phase):
            terms = self._in_place(step, batches)
        if not all(
            isinstance(value, Tensor) and value.device.type == self.device.type for value in terms.values()
        ):
            self.plain.add(phase)
        return terms

    def _record(self, step: Step, batches: Sequence[Any]) -> _Recording:
        copies = [
            batch and dataclasses.replace(batch, **{name: t.clone() for name, t in _tensors(batch).items()})
            for batch in batches
        ]
        fused = [group for each in self.stepped for group in each.param_groups if group.get("fused")]
        graph = torch.cuda.CUDAGraph()
        for group in fused:
            group["capturable"] = True
        try:  # `graph` stays on its stream if it fails, so the way back is taken care of here
            with self._on_recording_stream(), torch.cuda.graph(graph, stream=_recording_stream(self.device)):
                terms = self._in_place(step, copies)
                values = torch.stack([value.float() for value in terms.values()])
        finally:
            for group in fused:  # or each plain step would warn
                group["capturable"] = False
        return _Recording(graph, _all_tensors(copies), list(terms), values)

    @contextlib.contextmanager
    def _undone_on_failure(self) -> Iterator[None]:
        """Recording runs the Python but no kernel, and if it breaks off the generator is left unusable."""
        generator = torch.cuda.default_generators[torch.cuda.current_device()]
        random_state, buffers = generator.clone_state(), self._buffers()
        counts = [counter.count.clone() for counter in self.counters]
        try:
            yield
        except RuntimeError:
            generator.graphsafe_set_state(random_state)
            for module, name, buffer in buffers:
                setattr(module, name, buffer)
            for counter, count in zip(self.counters, counts, strict=True):
                counter.count.copy_(count)
            self.model.zero_grad()
            raise

    def _buffers(self) -> list[tuple[nn.Module, str, Tensor]]:
        return [
            (module, name, buffer)
            for module in self.model.modules()
            for name, buffer in module.named_buffers(recurse=False)
        ]

    def _in_place(self, step: Step, batches: Sequence[Any]) -> dict[str, Any]:
        """Graphs know buffers by address, so one that the step replaced takes the new value instead."""
        buffers = self._buffers()
        terms = {  # copied, as a term may be such a buffer
            name: value.detach().clone() if isinstance(value, Tensor) else value
            for name, value in step(*batches).items()
        }
        for module, name, buffer in buffers:
            if getattr(module, name) is not buffer:
                setattr(module, name, buffer.copy_(getattr(module, name)))
        return terms

    @contextlib.contextmanager
    def _watching(self, phase: Hashable) -> Iterator[None]:
        """Look for what cannot be recorded: a wait for the GPU, as in `.item()`, or an unfit optimiser."""
        if self.steps_taken[phase] != WARM_UP_STEPS:
            yield
            return
        mode = torch.cuda.get_sync_debug_mode()
        with (
            warnings.catch_warnings(record=True, action="always") as caught,
            register_optimizer_step_pre_hook(lambda optimizer, *_: self.stepped.add(optimizer)),
        ):
            torch.cuda.set_sync_debug_mode("warn")
            try:
                yield
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        waited = any("called a synchronizing" in str(warning.message) for warning in caught or ())
        if waited or not all(map(_can_be_recorded, self.stepped)):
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


def _can_be_recorded(optimizer: torch.optim.Optimizer) -> bool:
    """Any other keeps its count of steps, or its learning rate, on the host."""
    return all(group.get("fused") or group.get("capturable") for group in optimizer.param_groups)


def _tensors(batch: Any) -> dict[str, Tensor]:
    return {name: value for name, value in vars(batch).items() if isinstance(value, Tensor)}


def _all_tensors(batches: Sequence[Any]) -> list[Tensor]:
    return [tensor for batch in batches if batch for tensor in _tensors(batch).values()]
