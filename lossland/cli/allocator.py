"""A setting of the whole process, which only the command line may change."""

import ctypes
import platform

# Options of glibc's mallopt.
_TRIM_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -4, -8


def reuse_freed_memory() -> None:
    """XLA frees its scratch memory after each call, and glibc would hand it back to be faulted in again."""
    if platform.libc_ver()[0] == "glibc":
        for option, value in [(_MMAP_MAX, 0), (_ARENA_MAX, 1), (_TRIM_THRESHOLD, 2**31 - 1)]:
            ctypes.CDLL(None).mallopt(option, value)
