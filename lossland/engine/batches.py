"""Data as instruments take it: arrays that share a first axis, or a function that gives an iterator."""

import hashlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from ..errors import LosslandError
from ..params import trees
from ..params.trees import PyTree


def length(batch: PyTree) -> int:
    """The number of examples, which every array must agree on."""
    lengths = {np.shape(array)[:1] for array in jax.tree.leaves(batch)}
    if len(lengths) != 1 or lengths == {()}:
        shapes = ", ".join(str(np.shape(array)) for array in jax.tree.leaves(batch)[:6])
        raise LosslandError(f"the data's arrays must share their first axis; got shapes {shapes or 'none'}")
    return lengths.pop()[0]


def take(batch: PyTree, index: slice | np.ndarray) -> PyTree:
    return jax.tree.map(lambda array: trees.widen(array[index]), batch)


def _on_host(array: Any, copy: bool | None = None) -> Any:
    is_key = isinstance(array, jax.Array) and jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
    return array if is_key else np.asarray(array, copy=copy)


class Batches:
    """Every example exactly once a pass. Arrays stay on the host, and memory-mapped ones on disk."""

    def __init__(self, data: Any) -> None:
        if isinstance(data, Iterator):
            raise LosslandError("an iterator can be read only once: pass a function that returns a new one")
        if trees.derives_from(data, "torch", "DataLoader"):
            raise LosslandError("pass a DataLoader as a function that returns its iterator: lambda: iter(loader)")
        self.source = data if callable(data) else None
        self.arrays = None if self.source else jax.tree.map(_on_host, data)
        if self.source:
            self.size, self._digest = self._survey()
            if self._survey() != (self.size, self._digest):
                raise LosslandError(
                    "the loss is not deterministic: two passes over the data gave different examples; turn "
                    "off augmentation, keep the last batch, and return a new iterator at each call"
                )
        else:
            self.size = length(self.arrays)
        if not self.size:
            raise LosslandError("the data holds no examples")

    def _survey(self) -> tuple[int, str]:
        """The count and a hash that ignores the order, since shuffling alone changes no mean."""
        count = total = 0
        for batch in self(None):
            arrays = list(trees.numbers(batch))
            for row in range(length(batch)):
                digest = hashlib.sha256(b"".join(array[row].tobytes() for array in arrays)).digest()
                count, total = count + 1, total + int.from_bytes(digest[:16])
        return count, f"{total % 2**128:032x}"

    def digest(self) -> str:
        return self._digest if self.source else trees.digest(self.arrays)

    def __call__(self, batch_size: int | None) -> Iterator[PyTree]:
        """Batches of at most `batch_size` examples."""
        # A loader may fill the same buffer again while a worker still reads the last batch.
        wholes: Any = (
            (jax.tree.map(lambda array: _on_host(array, copy=True), batch) for batch in self.source())
            if self.source
            else [self.arrays]
        )
        for whole in wholes:
            count = length(whole)
            step = batch_size or max(count, 1)
            yield from (take(whole, slice(start, start + step)) for start in range(0, count, step))
