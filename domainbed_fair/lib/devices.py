"""Where a job runs, and in what precision."""

import contextlib
import ctypes
import sys
from collections.abc import Iterator

import torch

from domainbed_fair.lib.errors import UserError


def resolve_device(name: str) -> torch.device:
    """Counting GPUs does not start CUDA, so the caller may still fork."""
    if name == "auto":
        name = "cuda" if torch.cuda.device_count() else "cpu"
    try:
        device = torch.device(name)
    except RuntimeError as error:
        raise UserError(f"unknown device {name!r}; give auto, cpu, cuda or cuda:N") from error
    if device.type not in ("cpu", "cuda"):
        raise UserError(f"unsupported device {name!r}; give auto, cpu, cuda or cuda:N")
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise UserError(f"there is no device {name}: PyTorch sees {torch.cuda.device_count()} GPUs")
    return device


def uses_bfloat16(precision: str, device: torch.device) -> bool:
    """`auto` takes it only where the hardware has instructions for it; elsewhere it is slower."""
    if precision != "auto":
        return precision == "bfloat16"
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))


def precision_used(device: torch.device, bfloat16: bool) -> str:
    """For the records."""
    return "bfloat16" if bfloat16 else "float32"


@contextlib.contextmanager
def cpu_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def keep_freed_memory() -> None:
    """glibc hands each large freed tensor back to the kernel, and then faults it in again at every step."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        trim_threshold, mmap_threshold = -1, -3
        libc.mallopt(trim_threshold, 1 << 30)
        libc.mallopt(mmap_threshold, 1 << 27)
