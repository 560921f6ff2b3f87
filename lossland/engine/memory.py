"""How much memory a device has left, and what to say when it has none."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import jax
import psutil
from jax.sharding import Sharding

from ..errors import LosslandError
from .placement import devices_of


class OutOfMemory(LosslandError):
    """A device could not allocate what a call needs."""


def free_bytes(where: Sharding) -> int:
    """What each of these devices can still allocate. A CPU's devices share the host's memory."""
    statistics = [device.memory_stats() for device in devices_of(where)]
    if all(one and "bytes_limit" in one for one in statistics):
        return min(one["bytes_limit"] - one["bytes_in_use"] for one in statistics)
    return psutil.virtual_memory().available // where.num_devices


def hand_back_freed_memory() -> None:
    """glibc keeps freed arrays of under 32 MiB in a pool for each thread, which can double a large model's peak."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


@contextmanager
def out_of_memory_means(remedy: str) -> Iterator[None]:
    """Turn XLA's failure to allocate into an `OutOfMemory` that names the remedy."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if "RESOURCE_EXHAUSTED" not in str(error) and "Out of memory" not in str(error):
            raise
        raise OutOfMemory(f"the device ran out of memory; {remedy}") from None
