"""The environment that training runs in: the device, random seeds, precision and the memory allocator."""

import ctypes
import mmap
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ..errors import InputError
from .accelerator import read_accelerate_settings

MAX_RESERVED_BYTES = 1 << 30
_HEAP_BLOCK_BYTES = 124 << 10  # glibc serves requests below 128 KiB from the heap, not with mmap
_HUGE_PAGE_REGION_BYTES = 256 << 20
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from glibc's malloc.h
_MADV_HUGEPAGE = 14  # from Linux's mman-common.h


def validate_device(device: str | torch.device | None) -> torch.device | None:
    """Convert a `device` argument to a `torch.device`, passing None through.

    Raises:
        InputError: `device` is neither the CPU nor an available CUDA device. dc-ETM's sparse matrix product has no
            other backend, and FET-LM is tested on no other.
    """
    if device is None:
        return None
    available = ["cpu"]
    if torch.cuda.is_available():
        available += ["cuda", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    if str(device) not in available:
        raise InputError(
            f"topicvae cannot run on `device` {str(device)!r} on this machine.", f"Use one of {available}."
        )
    return torch.device(device)


def seed_rng(seed: int, device: torch.device) -> None:
    """Seed torch's generators for the CPU and for `device`. `torch.manual_seed` would seed every GPU."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda.manual_seed(seed)


@contextmanager
def fork_seeded_rng(seed: int, device: torch.device) -> Iterator[None]:
    """Seed torch's generators for the CPU and for `device` within a block, and restore their states afterward."""
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        seed_rng(seed, device)
        yield


def select_mixed_precision(device: torch.device) -> str:
    """Return Accelerate's precision if it has one. Otherwise return "bf16" only where it is native, and so faster."""
    if mixed_precision := read_accelerate_settings().mixed_precision:
        return mixed_precision
    if device.type == "cuda":
        is_native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        is_native = device.type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16", False)
    return "bf16" if is_native else "no"


def autocast_bfloat16(device: torch.device, mixed_precision: str | None = None) -> torch.autocast:
    """Return an autocast context that is enabled if `mixed_precision`, or else `select_mixed_precision`, is "bf16"."""
    is_enabled = (mixed_precision or select_mixed_precision(device)) == "bf16"
    return torch.autocast(device.type, torch.bfloat16, enabled=is_enabled)


@contextmanager
def reserve_heap(byte_count: int = MAX_RESERVED_BYTES) -> Iterator[None]:
    """Keep a free region in glibc's heap within a block, so that large temporary tensors reuse the same pages.

    By default, glibc returns a large allocation to the kernel when it is freed, so every training step would fault
    in the pages of its tensors again. It prefers a free region of the heap if one is large enough, and it cannot
    release such a region while an allocation lies above it. This function only allocates and frees memory: it
    changes none of malloc's settings, and has no effect with another C library.

    Args:
        byte_count: The size of the region, up to `MAX_RESERVED_BYTES`. Its pages take memory once they are written.
    """
    libc = _load_glibc()
    if libc is None:
        yield
        return
    block_count = min(byte_count, MAX_RESERVED_BYTES) // _HEAP_BLOCK_BYTES + 1
    blocks = sorted(libc.malloc(_HEAP_BLOCK_BYTES) or 0 for _ in range(block_count))  # 0 if memory is exhausted
    top_block = blocks.pop()
    while blocks:
        libc.free(blocks.pop())  # glibc merges adjacent free blocks
    try:
        yield
    finally:
        libc.free(top_block)
        libc.malloc_trim(0)


def tune_allocator() -> None:
    """Make glibc's malloc keep all freed memory for reuse, and request huge pages for it.

    Unlike `reserve_heap`, this changes settings of the whole process that cannot be restored, so the library never
    calls it. The command line does, since it owns its process. It has no effect with another C library.
    """
    libc = _load_glibc()
    if libc is None:
        return
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, MAX_RESERVED_BYTES)
    address = libc.malloc(_HUGE_PAGE_REGION_BYTES)  # the part of the heap that is allocated next
    if address:
        page_start = ctypes.c_void_p(address - address % mmap.PAGESIZE)
        libc.madvise(page_start, ctypes.c_size_t(_HUGE_PAGE_REGION_BYTES), _MADV_HUGEPAGE)
        libc.free(address)


def _load_glibc() -> ctypes.CDLL | None:
    if platform.libc_ver()[0] != "glibc":
        return None
    libc = ctypes.CDLL(None)
    libc.malloc.restype = ctypes.c_void_p
    libc.free.argtypes = [ctypes.c_void_p]
    return libc
