"""How examples reach a compiled program: from a copy that stays on the device, or with each call."""

import threading
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from ..params import trees
from ..params.trees import PyTree, Tensor, Whole
from . import memory
from .batches import Batches, BatchShapes, joined, length, shapes_of, take
from .schedule import Schedule
from .workers import Lane


class Block(NamedTuple):
    """The batches of one call, of which the first `filled` count.

    With `rows`, (batches, examples), `arrays` are all the data. Without, they are (batches, examples, ...).
    """

    arrays: Sequence[Tensor]
    rows: np.ndarray | None
    filled: np.int32

    @property
    def capacity(self) -> int:
        return len(self.arrays[0] if self.rows is None else self.rows)

    @property
    def batch_size(self) -> int:
        return (self.arrays[0] if self.rows is None else self.rows).shape[1]

    @property
    def examples(self) -> int:
        return int(self.filled) * self.batch_size

    @property
    def form(self) -> Hashable:
        """Blocks of one form share a compiled program."""
        return self.capacity, self.batch_size, *((array.shape, array.dtype) for array in self.arrays)

    def batch_shapes(self) -> BatchShapes:
        return shapes_of([array[0] for array in self.arrays] if self.rows is None else self.arrays, self.batch_size)

    def batch(self, index: Whole) -> list[jax.Array]:
        """Inside a compiled program, one batch's arrays."""
        chosen = index if self.rows is None else self.rows[index]
        return [jax.numpy.asarray(array)[chosen] for array in self.arrays]


class Feed:
    """Cuts the data into blocks. They are made on the host, and `on` completes one for a lane.

    `head` holds the examples that can be reached by their index: all, unless an iterator is read at each pass.
    """

    def __init__(self, data: Batches, schedule: Schedule, home: Lane) -> None:
        self._data, self.head = data, data.head
        self.structure = jax.tree.structure(data.head)
        share = schedule.resident_share
        # On a mesh, an index into the data would need a sharding of its own.
        self.resident = share > 0 and home.num_devices == 1 and data.nbytes <= share * memory.free_bytes(home)
        if self.resident and data.is_iterator:
            whole = joined(list(data.wholes()))
            self.resident = whole is not None
            self.head = whole if self.resident else data.head
        self.reads_iterator = data.is_iterator and not self.resident
        self._copies: dict[Lane | None, list[jax.Array]] = {}
        self._lock = threading.Lock()

    @property
    def indexable(self) -> int:
        return length(self.head)

    def sweep(self, batch_size: int, capacity: int, part: slice) -> Iterator[Block]:
        """A pass over `part` of the examples, in blocks of up to `capacity` batches. A short batch comes alone."""
        for whole in self._data.wholes() if self.reads_iterator else [self.head]:
            share = range(length(whole))[part]
            full, rest = divmod(len(share), batch_size)
            for first in range(0, full, capacity):
                start = share.start + first * batch_size
                yield self._run_of(whole, start, batch_size, min(capacity, full - first), capacity)
            if rest:
                yield self._run_of(whole, share.stop - rest, rest, 1, 1)

    def _run_of(self, whole: PyTree, start: int, batch_size: int, filled: int, capacity: int) -> Block:
        stop = start + filled * batch_size
        if self.resident or filled < capacity:
            return self._gathered(whole, np.arange(start, stop), batch_size, capacity)
        views = jax.tree.leaves(take(whole, slice(start, stop)))
        return Block([view.reshape(capacity, batch_size, *view.shape[1:]) for view in views], None, np.int32(filled))

    def gather(self, examples: np.ndarray, batch_size: int, capacity: int) -> Block:
        """These examples in order. The last one is repeated to fill its batch."""
        return self._gathered(self.head, examples, batch_size, capacity)

    def _gathered(self, whole: PyTree, examples: np.ndarray, batch_size: int, capacity: int) -> Block:
        rows = np.full((capacity, batch_size), examples[-1], np.int32)
        rows.reshape(-1)[: len(examples)] = examples
        filled = np.int32(-(-len(examples) // batch_size))
        if self.resident:
            return Block([], rows, filled)
        return Block(jax.tree.leaves(take(whole, rows)), None, filled)

    def on(self, block: Block, lane: Lane | None) -> Block:
        """Without a lane, the data is not committed to a device, and neither are the results."""
        if block.rows is None:
            return block
        with self._lock:
            if lane not in self._copies:
                self._copies[lane] = jax.device_put([trees.widen(array) for array in jax.tree.leaves(self.head)], lane)
        return block._replace(arrays=self._copies[lane])
