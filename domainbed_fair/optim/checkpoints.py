"""Everything that a training loop needs to go on as if it had never stopped."""

import logging
import random
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from domainbed_fair.lib.files import replacing
from domainbed_fair.lib.hashing import file_digest

log = logging.getLogger(__name__)

SHORTEST_INTERVAL = 0.25  # seconds
INTERVAL_PER_SAVING_TIME = 100


def training_state(model: nn.Module) -> dict[str, Any]:
    """Weights and buffers, and also the optimisers, numbers and tensors kept in plain attributes."""
    optimizers, attributes = {}, {}
    for prefix, module in model.named_modules():
        for name, value in vars(module).items():
            if isinstance(value, torch.optim.Optimizer | torch.optim.lr_scheduler.LRScheduler):
                optimizers[prefix, name] = value.state_dict()
            elif not prefix and name != "training" and not name.startswith("_") and _is_plain(value):
                attributes[name] = value
    return {"weights": model.state_dict(), "optimizers": optimizers, "attributes": attributes}


def load_training_state(model: nn.Module, state: dict[str, Any]) -> None:
    for name, buffer in model.named_buffers():  # some of DomainBed's classes start with an empty buffer
        if name in state["weights"] and buffer.shape != state["weights"][name].shape:
            buffer.resize_(state["weights"][name].shape)
    model.load_state_dict(state["weights"])
    for (prefix, name), stored in state["optimizers"].items():
        getattr(model.get_submodule(prefix), name).load_state_dict(stored)
    vars(model).update(state["attributes"])


class Checkpoint:
    """A loop's state on disk, saved as often as costs about a hundredth of the time.

    The file's name holds its checksum, so a damaged one is passed over and the loop starts again.
    """

    def __init__(self, folder: Path, device: torch.device) -> None:
        self.folder, self.device = folder, device
        self.due = time.monotonic() + SHORTEST_INTERVAL

    def save_if_due(self, model: nn.Module, step: int, progress: Any = None) -> None:
        """`step` is the next one to take."""
        started = time.monotonic()
        if started < self.due:
            return
        older = self._files()
        state = {"model": training_state(model), "step": step, "progress": progress, "rng": self._rng_state()}
        latest = self.folder / ".checkpoint.pt"
        with replacing(latest) as scratch, scratch.open("wb") as file:
            torch.save(state, file)
        latest.replace(self.folder / f"checkpoint-{step:09d}-{file_digest(latest)}.pt")
        for path in older:
            if not path.name.startswith(f"checkpoint-{step:09d}"):
                path.unlink()
        cost = time.monotonic() - started
        self.due = time.monotonic() + max(SHORTEST_INTERVAL, INTERVAL_PER_SAVING_TIME * cost)

    def load(self) -> dict[str, Any] | None:
        """The newest whole state, to be given to `restore`."""
        for path in reversed(self._files()):
            if path.stem.endswith(file_digest(path)):
                return torch.load(path, weights_only=True, map_location=self._keep_on_host)
            log.warning("Passing over the damaged checkpoint %s", path.name)
        return None

    def restore(self, model: nn.Module, state: dict[str, Any]) -> None:
        load_training_state(model, state["model"])
        python_state, numpy_state, torch_state, cuda_state = state["rng"]
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        torch.set_rng_state(torch_state)
        if cuda_state is not None and self.device.type == "cuda":
            torch.cuda.set_rng_state(cuda_state, self.device)

    def remove(self) -> None:
        for path in self.folder.glob("*checkpoint*.pt"):
            path.unlink()

    def _files(self) -> list[Path]:
        return sorted(self.folder.glob("checkpoint-*.pt"))

    def _keep_on_host(self, storage: Any, location: str) -> Any:
        """What was on the host stays there; what was on any GPU goes to this job's device."""
        return storage if location == "cpu" else storage.to(device=self.device)

    def _rng_state(self) -> tuple[Any, ...]:
        name, keys, *rest = np.random.get_state()
        cuda_state = torch.cuda.get_rng_state(self.device) if self.device.type == "cuda" else None
        return random.getstate(), (name, np.asarray(keys).tolist(), *rest), torch.get_rng_state(), cuda_state


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple):
        return all(map(_is_plain, value))
    if type(value) is dict:
        return all(map(_is_plain, [*value, *value.values()]))
    return type(value) in (int, float, bool, str, Tensor)
