"""What a launcher needs to know about a GPU.

A process of its own finds that out. A launcher that had started CUDA could no longer fork, and would keep
its workers off a card that admits only one process.
"""

import ctypes
import os
import subprocess
import sys
from typing import NamedTuple

import torch

from domainbed_fair.lib import devices
from domainbed_fair.lib.errors import UserError

PROBE = [sys.executable, "-m", "domainbed_fair.sweeps.cards"]
COMPUTE_MODE, MANY_PROCESSES = 20, 0  # cuda.h's CU_DEVICE_ATTRIBUTE_COMPUTE_MODE and CU_COMPUTEMODE_DEFAULT


class Card(NamedTuple):
    name: str  # as CUDA_VISIBLE_DEVICES gives it
    free_bytes: int
    exclusive: bool


def visible_gpus() -> list[str]:
    count, listed = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed:
        return [gpu.strip() for gpu in listed.split(",")][:count]
    return [str(gpu) for gpu in range(count)]


def examine(gpu: str) -> Card:
    """Raises `UserError` unless a kernel runs on it."""
    probe = subprocess.run(
        PROBE, env=os.environ | {"CUDA_VISIBLE_DEVICES": gpu}, capture_output=True, text=True, check=False
    )
    if probe.returncode:
        *_, reason = f"exit code {probe.returncode}\n{probe.stderr}".strip().splitlines()
        raise UserError(f"GPU {gpu} cannot be used: {reason}")
    *_, free_bytes, mode = probe.stdout.split()
    return Card(gpu, int(free_bytes), exclusive=int(mode) != MANY_PROCESSES)


def _compute_mode() -> int:
    """PyTorch does not tell, so the driver is asked."""
    mode = ctypes.c_int(MANY_PROCESSES)
    if torch.version.cuda:  # AMD's cards have another driver
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
        driver.cuDeviceGetAttribute(ctypes.byref(mode), COMPUTE_MODE, 0)
    return mode.value


if __name__ == "__main__":
    if fault := devices.start_gpu(torch.device("cuda")):
        sys.exit(fault)
    print(torch.cuda.mem_get_info()[0], _compute_mode())
