"""Writing files so that a crash, a full disk or a second run cannot spoil them."""

import glob
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from ..errors import FilePath, LosslandError


def check_writable(path: FilePath, *suffixes: str) -> Path:
    """Refuse, before any long work, an output that could not be written at its end."""
    path = Path(path)
    if path.is_dir():
        raise LosslandError(f"cannot write {path}: it is a folder")
    if suffixes and path.suffix.lower() not in suffixes:
        raise LosslandError(f"cannot write {path}: its name must end in {' or '.join(suffixes)}")
    try:
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise LosslandError(f"cannot write {path}: {error.strerror} ({path.parent})") from None
    return path


def check_new(path: FilePath, overwrite: bool) -> None:
    if Path(path).exists() and not overwrite:
        raise LosslandError(f"{path} exists; choose another name, or replace it with --overwrite")


def write_atomically(path: FilePath, content: bytes) -> None:
    """Afterwards the file holds either all of `content` or what it held before."""
    path = Path(path).resolve()
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise LosslandError(f"cannot write {path}: {error.strerror}") from None
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def sole_writer(path: FilePath) -> Iterator[None]:
    """Hold a lock that the system frees even if the process is killed."""
    path = check_writable(path).resolve()
    lock = FileLock(path.with_name(f".{path.name}.lock"))
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise LosslandError(f"another run is writing {path}; wait for it, or choose another name") from None
    try:
        # What a killed run was writing. Under the lock, no live run owns such a file.
        for stale in path.parent.glob(f".{glob.escape(path.name)}.*.partial"):
            stale.unlink()
        yield
    finally:
        lock.release()
