"""Where a job runs, and in what precision."""

import contextlib
import ctypes
import functools
import logging
import sys
from collections.abc import Iterator
from typing import Any

import torch

from domainbed_fair.lib.errors import UserError

log = logging.getLogger(__name__)

ROWS_FOR_ONEDNN = 800  # with fewer, its cost for each call outweighs the gain


def parse_device(name: str) -> torch.device:
    """The device that the name asks for, whether or not this machine has it. `auto` asks for a GPU."""
    try:
        device = torch.device("cuda" if name == "auto" else name)
    except RuntimeError as error:
        raise UserError(f"unknown device {name!r}; give auto, cpu, cuda or cuda:N") from error
    if device.type not in ("cpu", "cuda"):
        raise UserError(f"unsupported device {name!r}; give auto, cpu, cuda or cuda:N")
    return device


def present_device(name: str) -> torch.device:
    """The device, if this machine has it. Counting GPUs does not start CUDA, so the caller may still fork."""
    device = parse_device(name)
    if device.type == "cpu" or (device.index or 0) < torch.cuda.device_count():
        return device
    if name == "auto":
        return torch.device("cpu")
    raise UserError(
        f"there is no device {name}: PyTorch sees {torch.cuda.device_count()} GPUs; give --device cpu"
    )


def resolve_device(name: str) -> torch.device:
    """The device on which this process is about to compute. A GPU is started, and has run a kernel."""
    device = present_device(name)
    if device.type == "cuda" and (fault := start_gpu(device)):
        return fall_back(name, f"the GPU cannot be used: {fault}")
    return device


def fall_back(name: str, reason: str) -> torch.device:
    """Only `auto` takes the CPU in place of a GPU that does not work."""
    if name != "auto":
        raise UserError(f"{reason}; give --device cpu, or install the PyTorch that suits the card and driver")
    log.warning("Running on the CPU, because %s", reason)
    return torch.device("cpu")


def start_gpu(device: torch.device) -> str | None:
    """Why no kernel runs on it, if none does. A card is counted even if it, or its driver, is too old."""
    try:
        if device.index is not None:
            torch.cuda.set_device(device)  # or calls that name no device would start card 0
        torch.ones(1, device=device).add(1).item()
    except (RuntimeError, AssertionError, torch.cuda.DeferredCudaCallError) as error:
        return str(error).strip().partition("\n")[0] or type(error).__name__
    torch.backends.cudnn.allow_tf32 = False  # by default, float32 convolutions keep only 10 bits
    return None


def uses_bfloat16(precision: str, device: torch.device) -> bool:
    """`auto` takes it only where the hardware has instructions for it; elsewhere it is slower."""
    if precision != "auto":
        return precision == "bfloat16"
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))


def precision_used(device: torch.device, bfloat16: bool) -> str:
    """For the records. The user's own code or environment may have switched TF32 on."""
    if bfloat16:
        return "bfloat16"
    backends: Any = torch.backends
    allowed = "tf32" in (backends.cuda.matmul.fp32_precision, backends.cudnn.conv.fp32_precision)
    return "tf32" if device.type == "cuda" and allowed and torch.cuda.is_tf32_supported() else "float32"


@contextlib.contextmanager
def cpu_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def products_suited_to(rows: int) -> contextlib.AbstractContextManager[None]:
    """On AMD's processors MKL leaves AVX-512 unused, and oneDNN multiplies large matrices twice as fast."""
    return (
        _allowing_bfloat16() if rows >= ROWS_FOR_ONEDNN and _onednn_is_better() else contextlib.nullcontext()
    )


@contextlib.contextmanager
def _allowing_bfloat16() -> Iterator[None]:
    """The only switch that hands float32 products to oneDNN. It rounds them only where there is AMX."""
    settings: Any = torch.backends.mkldnn
    before, settings.matmul.fp32_precision = settings.matmul.fp32_precision, "bf16"
    try:
        yield
    finally:
        settings.matmul.fp32_precision = before


@functools.cache
def _onednn_is_better() -> bool:
    capabilities = torch.cpu.get_capabilities()
    if not (capabilities.get("avx512_bf16") and "AMD" in capabilities["cpu_name"]):
        return False
    too_fine_for_bfloat16 = torch.full((1024, 128), 1 + 2**-20)
    with _allowing_bfloat16():
        return torch.equal(too_fine_for_bfloat16 @ torch.eye(128), too_fine_for_bfloat16)


def keep_freed_memory() -> None:
    """glibc hands each large freed tensor back to the kernel, and then faults it in again at every step."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        trim_threshold, mmap_threshold = -1, -3
        libc.mallopt(trim_threshold, 1 << 30)
        libc.mallopt(mmap_threshold, 1 << 27)
