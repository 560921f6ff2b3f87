"""Data as instruments take it: arrays that share a first axis, or a function that gives an iterator."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np

from ..errors import LosslandError
from ..params import trees
from ..params.trees import PyTree

Data = PyTree | Callable[[], Iterable[PyTree]]
BatchShapes = tuple[jax.ShapeDtypeStruct, ...]


def length(batch: PyTree) -> int:
    """The number of examples, which every array must agree on."""
    lengths = {np.shape(array)[:1] for array in jax.tree.leaves(batch)}
    if len(lengths) != 1 or lengths == {()}:
        shapes = ", ".join(str(np.shape(array)) for array in jax.tree.leaves(batch)[:6])
        raise LosslandError(f"the data's arrays must share their first axis; got shapes {shapes or 'none'}")
    return lengths.pop()[0]


def take(batch: PyTree, index: slice | np.ndarray) -> PyTree:
    return jax.tree.map(lambda array: trees.widen(array[index]), batch)


def shapes_of(batch: PyTree, examples: int) -> BatchShapes:
    """What a compiled program sees of this many examples."""
    arrays = jax.tree.leaves(batch)
    return tuple(jax.ShapeDtypeStruct((examples, *a.shape[1:]), _computed_as(a.dtype)) for a in arrays)


def _computed_as(dtype: np.dtype) -> Any:
    return jax.dtypes.canonicalize_dtype(trees.widened(dtype), allow_extended_dtype=True)


def _on_host(array: Any, copy: bool | None = None) -> Any:
    is_key = isinstance(array, jax.Array) and jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
    return array if is_key else np.asarray(array, copy=copy)


class _Survey(NamedTuple):
    examples: int
    nbytes: int
    digest: str


class Batches:
    """The user's data on the host, and memory-mapped arrays on disk.

    `head` is all of the arrays, or an iterator's first batch.
    """

    def __init__(self, data: Data) -> None:
        if isinstance(data, Iterator):
            raise LosslandError("an iterator can be read only once: pass a function that returns a new one")
        if trees.derives_from(data, "torch", "DataLoader"):
            raise LosslandError("pass a DataLoader as a function that returns its iterator: lambda: iter(loader)")
        self._source = data if callable(data) else None
        self.is_iterator = self._source is not None
        if self.is_iterator:
            self._surveyed = self._survey()
            if self._survey() != self._surveyed:
                raise LosslandError(
                    "the loss is not deterministic: two passes over the data gave different examples; turn "
                    "off augmentation, keep the last batch, and return a new iterator at each call"
                )
            self.size, self.nbytes = self._surveyed.examples, self._surveyed.nbytes
            self.head = next(self.wholes(), None)
        else:
            self.head = jax.tree.map(_on_host, data)
            self.size, self.nbytes = length(self.head), sum(array.nbytes for array in trees.numbers(self.head))
        if not self.size:
            raise LosslandError("the data holds no examples")

    def _survey(self) -> _Survey:
        """The hash ignores the order, since shuffling alone changes no mean."""
        examples = nbytes = total = 0
        for batch in self.wholes():
            arrays = list(trees.numbers(take(batch, slice(None))))
            for row in range(length(batch)):
                digest = hashlib.sha256(b"".join(array[row].tobytes() for array in arrays)).digest()
                total += int.from_bytes(digest[:16])
            examples += length(batch)
            nbytes += sum(array.nbytes for array in arrays)
        return _Survey(examples, nbytes, f"{total % 2**128:032x}")

    @cached_property
    def digest(self) -> str:
        return self._surveyed.digest if self.is_iterator else trees.digest(self.head)

    def wholes(self) -> Iterator[PyTree]:
        """Every example exactly once, in the pieces that the user gave."""
        if self._source is None:
            yield self.head
            return
        for batch in self._source():
            if length(batch):
                # A loader may fill the same buffer again while a worker still reads the last batch.
                yield jax.tree.map(lambda array: _on_host(array, copy=True), batch)
