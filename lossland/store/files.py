"""Writing files so that a crash, a full disk or a second run cannot spoil them."""

import glob
import os
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from filelock import FileLock, Timeout

from ..errors import FilePath, LosslandError

# While a study is only planned, its results are stand-ins, which must not reach a file.
is_dry_run: ContextVar[bool] = ContextVar("is_dry_run", default=False)


class WrongEnding(LosslandError):
    """A file's name promises another format than it would hold."""


def check_writable(path: FilePath, *suffixes: str) -> Path:
    """Refuse, before any long work, an output that could not be written at its end.

    >>> ll.check_writable("table.csv", ".csv").name
    'table.csv'
    """
    path = Path(path).expanduser()
    if path.is_dir():
        raise LosslandError(f"cannot write {path}: it is a folder")
    if suffixes and path.suffix.lower() not in suffixes:
        raise WrongEnding(f"cannot write {path}: its name must end in {' or '.join(suffixes)}")
    try:
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise LosslandError(f"cannot write {path}: {error.strerror} ({path.parent})") from None
    return path


def check_new(path: FilePath, overwrite: bool) -> None:
    if Path(path).expanduser().exists() and not overwrite:
        raise LosslandError(f"{path} exists; choose another name, or replace it with --overwrite")


def write_atomically(path: FilePath, content: bytes) -> None:
    """Afterwards the file holds either all of `content` or what it held before.

    >>> ll.write_atomically("table.csv", result.to_dataframe().to_csv().encode())
    """
    if is_dry_run.get():
        return
    path = Path(path).expanduser().resolve()
    partial = path.with_name(f".{path.name}.{os.getpid()}-{threading.get_native_id()}.partial")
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


class Output:
    """A file that a run will write. It replaces what was there at the start, but nothing that appeared since.

    >>> output = ll.Output(ll.check_writable("later.nc", ".nc"))
    >>> output.write(lambda path: ll.save(result, path))
    """

    def __init__(self, path: FilePath) -> None:
        self._suffix, self._path = Path(path).suffix, Path(path).expanduser().resolve()
        self._known = _version(self._path)

    def write(self, writer: Callable[[Path], object]) -> None:
        """`writer` gets another name with the same ending."""
        if is_dry_run.get():
            return
        path = self._path
        staged = path.with_name(f".{path.name}.{os.getpid()}.partial{self._suffix}")
        try:
            writer(staged)
            if _version(path) not in (None, self._known):
                kept = staged.replace(path.with_stem(f"{path.stem}-{os.getpid()}"))
                raise LosslandError(
                    f"something else wrote {path} meanwhile, and it stays; this run's work is in {kept}"
                )
            self._known = _version(staged)
            staged.replace(path)
        except LosslandError as error:
            raise LosslandError(str(error).replace(staged.name, path.name)) from None
        finally:
            staged.unlink(missing_ok=True)

    def remove(self) -> None:
        """Delete what was there at the start."""
        if _version(self._path) == self._known:
            self._path.unlink(missing_ok=True)


def _version(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    return status.st_mtime_ns, status.st_size


def _can_lock(folder: Path) -> bool:
    """Lustre and NFS may be mounted without locks."""
    if sys.platform == "win32":
        return True
    import fcntl

    with tempfile.TemporaryFile(dir=folder) as file:
        try:
            fcntl.flock(file.fileno(), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            return False
    return True


@contextmanager
def sole_writer(path: FilePath, wait: bool = False) -> Iterator[None]:
    """Hold a lock that the system frees even if the process is killed. Without locks, `Output` keeps runs apart."""
    path = check_writable(path).resolve()
    if not _can_lock(path.parent):
        yield
        return
    lock = FileLock(path.with_name(f".{path.name}.lock"))
    try:
        lock.acquire(blocking=wait)
    except Timeout:
        raise LosslandError(f"another run is writing {path}; wait for it, or choose another name") from None
    try:
        # What a killed run was writing. Under the lock, no live run owns such a file.
        for dots in (".", ".."):
            for stale in path.parent.glob(f"{dots}{glob.escape(path.name)}.[0-9]*.partial*"):
                stale.unlink()
        yield
    finally:
        lock.release()
