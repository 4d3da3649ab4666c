"""Everything that a training loop needs to go on as if it had never stopped."""

import logging
import math
import os
import random
import re
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from domainbed_fair.lib.hashing import file_digest
from domainbed_fair.optim.states import Unsaveable, load_training_state, training_state

log = logging.getLogger(__name__)

SHORTEST_INTERVAL = 0.25  # seconds
INTERVAL_PER_SAVING_TIME = 100
FILE_NAME = re.compile(r"checkpoint-\d{9}-[0-9a-f]{32}\.pt")  # no other file is touched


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
        try:
            state = {"model": training_state(model), "step": step, "progress": progress}
        except Unsaveable as error:
            log.info("If this is interrupted, it will start again: %s, which cannot be saved", error)
            self.due = math.inf
            return
        older, scratch = self._files(), self.folder / f".partial-{os.getpid()}-checkpoint.pt"
        with scratch.open("wb") as file:
            torch.save(state | {"rng": self._rng_state(), "device": self.device.type}, file)
        latest = scratch.replace(self.folder / f"checkpoint-{step:09d}-{file_digest(scratch)}.pt")
        for path in set(older) - {latest}:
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

    def restore(self, model: nn.Module, state: dict[str, Any]) -> bool:
        """False, with nothing changed, if the model could not go on exactly as it would have."""
        if state.get("device") != self.device.type or not load_training_state(model, state["model"]):
            return False
        python_state, numpy_state, torch_state, cuda_state = state["rng"]
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        torch.set_rng_state(torch_state)
        if cuda_state is not None:
            torch.cuda.set_rng_state(cuda_state, self.device)
        return True

    def remove(self) -> None:
        for path in self._files():
            path.unlink()

    def _files(self) -> list[Path]:
        return sorted(path for path in self.folder.glob("checkpoint-*") if FILE_NAME.fullmatch(path.name))

    def _keep_on_host(self, storage: Any, location: str) -> Any:
        """What was on the host stays there; what was on any GPU goes to this job's device."""
        return storage if location == "cpu" else storage.to(device=self.device)

    def _rng_state(self) -> tuple[Any, ...]:
        name, keys, *rest = np.random.get_state()
        cuda_state = torch.cuda.get_rng_state(self.device) if self.device.type == "cuda" else None
        return random.getstate(), (name, np.asarray(keys).tolist(), *rest), torch.get_rng_state(), cuda_state
