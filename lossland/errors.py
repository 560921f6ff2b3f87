"""The errors and the warning that lossland raises on purpose."""

import operator
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

FilePath = str | PathLike[str]


class LosslandError(ValueError):
    """Input that lossland refuses. The message is one line: the mistake, and the remedy."""


class MissingData(LosslandError):
    """A data set or a checkpoint that has been neither given nor fetched."""


class LosslandWarning(RuntimeWarning):
    """Something that the reader of a result must know, such as diverged points."""


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        raise LosslandError(f"{name} must be one of {', '.join(map(str, choices))}; got {value!r}")


def check_at_least(least: int, **values: float) -> None:
    for name, value in values.items():
        if not value >= least:
            raise LosslandError(f"{name} must be at least {least}; got {value}")


def check_counts(least: int, **values: Any) -> None:
    for name, value in values.items():
        try:
            count = operator.index(value)
        except TypeError:
            raise LosslandError(f"{name} must be a whole number of type int; got {value!r}") from None
        check_at_least(least, **{name: count})


def first_line(error: Exception) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:160]


@contextmanager
def reading(path: FilePath, what: str) -> Iterator[Path]:
    """Turn whatever a parser raises on a bad file into one line that names the file."""
    path = Path(path).expanduser()
    if not path.exists():
        raise LosslandError(f"{path}: no such file")
    if path.is_file() and path.stat().st_size == 0:
        raise LosslandError(f"{path}: the file is empty; expected {what}")
    try:
        yield path
    except LosslandError as error:
        raise LosslandError(f"{path}: {str(error).removeprefix(f'{path}: ')}") from None
    except Exception as error:
        raise LosslandError(f"{path}: cut off, damaged or not {what} ({first_line(error)})") from error
