"""Outside its x64 mode, JAX casts 64-bit numbers to 32 bits without a word. These checks refuse what that spoils."""

from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np

from ..errors import LosslandError

_MOST_LOST = 0.01
# A column that varies by less than this share of its size is constant but for float64's own rounding.
_ONLY_ROUNDING = 1e-14
_NUMBERS_AT_ONCE = 2**20
_X64 = "or turn on JAX's x64 mode (JAX_ENABLE_X64=1)"


def _narrowed(array: object) -> np.dtype | None:
    """The type that JAX would cast this array to, if it is a narrower one."""
    if not isinstance(array, np.ndarray | np.generic) or array.dtype.kind not in "iufc" or not array.size:
        return None
    narrow = jax.dtypes.canonicalize_dtype(array.dtype.newbyteorder("="))
    return narrow if narrow.itemsize < array.dtype.itemsize else None


def check_integers(array: np.ndarray, what: str) -> None:
    if (narrow := _narrowed(array)) is not None and narrow.kind in "iu":
        limits = np.iinfo(narrow)
        for extreme in (array.min(), array.max()):
            if not limits.min <= extreme <= limits.max:
                raise LosslandError(
                    f"{what} holds {extreme}, which {narrow} would wrap round; convert it to floats or subtract an "
                    f"offset, {_X64}"
                )


class _Columns:
    """Running sums for each column of a float array that comes in pieces."""

    def __init__(self, first: np.ndarray) -> None:
        self._first, self._count, self._sums = np.nan_to_num(first, posinf=0, neginf=0), 0, np.zeros((3, len(first)))

    def add(self, rows: np.ndarray) -> None:
        with np.errstate(over="ignore", invalid="ignore"):
            finite = np.where(np.isfinite(rows), rows, self._first)
            offsets, errors = finite - self._first, finite.astype(np.float32) - finite
            self._sums += [offsets.sum(axis=0), *(np.einsum("ij,ij->j", one, one) for one in (offsets, errors))]
        self._count += len(rows)

    @property
    def _spread(self) -> np.ndarray:
        mean, square, _ = self._sums / self._count
        with np.errstate(invalid="ignore", over="ignore"):
            return np.sqrt(np.maximum(square - mean**2, 0))

    def spoilt(self) -> np.ndarray:
        error, varies = np.sqrt(self._sums[2] / self._count), self._spread > _ONLY_ROUNDING * np.abs(self._first)
        return (varies & (error > _MOST_LOST * self._spread)) | np.isinf(error)

    def check(self, what: str) -> None:
        if self.spoilt().any():
            column = int(self.spoilt().argmax())
            raise LosslandError(
                f"column {column} of {what} lies near {self._first[column]:.6g} with a spread of "
                f"{self._spread[column]:.3g}, of which float32 would lose over {_MOST_LOST:.0%}; subtract an offset or "
                f"rescale it, {_X64}"
            )


def survives_float32(array: np.ndarray) -> bool:
    columns = _Columns(np.asarray(array).reshape(-1, _width(array))[0].astype(float))
    for rows in _in_pieces(array):
        columns.add(rows)
    return not columns.spoilt().any()


def _width(array: np.ndarray) -> int:
    return array.shape[-1] if array.ndim > 1 else 1


def _in_pieces(array: np.ndarray) -> Iterator[np.ndarray]:
    step = max(1, _NUMBERS_AT_ONCE * len(array) // array.size)
    for start in range(0, len(array), step):
        yield np.asarray(array[start : start + step], np.float64).reshape(-1, _width(array))


def check_casts(pieces: Iterable[Iterable[tuple[str, Any]]]) -> None:
    """Each piece of the data is its named arrays. A column is an index of the last axis."""
    columns: dict[tuple[str, int], _Columns] = {}
    for piece in pieces:
        for what, array in piece:
            check_integers(array, what)
            if (narrow := _narrowed(array)) is None or narrow.kind != "f" or not array.ndim:
                continue
            for rows in _in_pieces(array):
                columns.setdefault((what, _width(array)), _Columns(rows[0])).add(rows)
    for (what, _), sums in columns.items():
        sums.check(what)
