"""Where no proof was found: trying whether each batch gives what its examples give alone."""

from collections.abc import Iterator, Sequence
from itertools import islice

import jax
import numpy as np

from . import kernels
from .batches import Batches, joined, length, take
from .calls import Calls
from .feed import Block, Feed
from .kernels import Points
from .losses import Model
from .workers import Workers

# Weights move by as much as at the edge of the usual plane. Where that gives no finite loss, they keep their signs.
_MOVES = (lambda noise: 1 + noise, lambda noise: 1 + noise, lambda noise: np.exp(noise / 3), np.ones_like)
# What a weight that is zero counts as, since a zero layer hides all that lies before it.
_IN_PLACE_OF_ZERO = 0.1


class Trial:
    """One pass in shuffled batches and one example by example, away from the given weights."""

    def __init__(
        self, model: Model, data: Batches, feed: Feed, calls: Calls, workers: Workers, rtol: float, batch_size: int
    ) -> None:
        self._model, self._data, self._feed, self._calls, self._workers = model, data, feed, calls, workers
        self._rtol, self._scales = rtol, dict.fromkeys(range(len(_MOVES)), np.zeros(()))
        self._batch_size, self._loss = batch_size, calls.traced(batch_size)
        self._in_turn = calls.alone(feed.head, batch_size).takes_examples_in_turn
        self._points: dict[int, Points] = {}

    def first_failure(self, tried: Sequence[bool]) -> int | None:
        """The first of the `tried` columns, the metrics and then the sample weight, that depends on the batch."""
        batch_size, blocks = self._batch_size, self._blocks(self._batch_size)
        if self._in_turn:
            # Each example then costs about as much as a batch, so this part of the data costs a whole pass.
            blocks = islice(blocks, -(-self._data.size // batch_size**2))
        for block in blocks:
            if (failed := self._failures(block, np.array(tried))).any():
                return int(failed.argmax())
        return None

    def _blocks(self, batch_size: int) -> Iterator[Block]:
        """In sorted data, a batch of neighbours may be too uniform to show anything."""
        if self._feed.reads_iterator:
            firsts = [take(whole, np.arange(1)) for whole in self._data.wholes()]
            mixed = joined(firsts[:: -(-len(firsts) // batch_size)])
            if mixed is not None and length(mixed) > 1:
                yield Block([array[None] for array in jax.tree.leaves(mixed)], None, np.int32(1))
            yield from self._feed.sweep(batch_size, 1, slice(None))
            return
        size = self._data.size
        order = np.resize(np.random.default_rng(0).permutation(size), -(-size // batch_size) * batch_size)
        capacity = 1 if self._in_turn else self._calls.capacity(batch_size, len(order))
        for start in range(0, len(order), capacity * batch_size):
            yield self._feed.gather(order[start : start + capacity * batch_size], batch_size, capacity)

    def _failures(self, block: Block, tried: np.ndarray) -> np.ndarray:
        """A difference must recur at a second point, since rounding alone can turn one prediction."""
        undecided = np.tile(tried, (int(block.filled), 1))
        differed = np.zeros_like(undecided)
        for move in range(len(_MOVES)):
            agrees, differs = self._compared(block, move)
            if (twice := undecided & differed & differs).any():
                return twice.any(axis=0)
            differed |= differs
            undecided &= ~agrees
            if not undecided.any():
                break
        return (undecided & differed).any(axis=0)

    def _compared(self, block: Block, move: int) -> tuple[np.ndarray, np.ndarray]:
        """For each batch and column: whether the two ways agree, and whether they differ. Zeros and NaNs do neither."""
        together, alone = (self._weighted(kernel, block, move) for kernel in (kernels.values, kernels.values_alone))
        are_means = [*self._loss.are_means, False]
        with np.errstate(invalid="ignore"):
            gaps = together - alone
            gap = np.where(are_means, np.abs(gaps.mean(axis=1)), np.abs(gaps).mean(axis=1))
        size = np.abs(alone).mean(axis=1)
        # A batch whose losses are tiny is judged on the scale of the others, as the mean over all will be.
        typical = np.where(np.isfinite(size), size, 0).mean(axis=0)
        self._scales[move] = np.maximum(self._scales[move] / 2, typical)
        allowed = self._rtol * np.maximum(size, self._scales[move])
        finite = [np.isfinite(table).all(axis=1) for table in (together, alone)]
        both = finite[0] & finite[1]
        return both & (gap < allowed), (both & (gap > allowed)) | (finite[0] != finite[1])

    def _weighted(self, kernel: kernels.Kernel, block: Block, move: int) -> np.ndarray:
        """(batches, examples, columns): each metric times the sample weight, and that weight."""
        ((_, table),) = self._calls.tables(kernel, self._point(move), [block], self._workers.home)
        values, weights = np.split(table[0].astype(float), [-1], axis=-1)
        return np.concatenate([np.where(weights == 0, 0, values) * weights, weights], axis=-1)

    def _point(self, move: int) -> Points:
        if move not in self._points:
            rng, model = np.random.default_rng(move), self._model
            pairs = zip(self._calls.weights, model.trained, strict=True)
            self._points[move] = Points.one([_moved(array, move, rng) if yes else array for array, yes in pairs])
        return self._points[move]


def _moved(array: jax.Array, move: int, rng: np.random.Generator) -> jax.Array:
    values, factors = np.asarray(array), _MOVES[move](rng.standard_normal(array.shape, np.float32))
    moved = np.where(values == 0, _IN_PLACE_OF_ZERO * (factors - 1), values * factors)
    return jax.device_put(moved.astype(values.dtype), array.sharding)
