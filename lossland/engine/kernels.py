"""The compiled loops that take a loss over many points and batches in one call."""

import math
from collections.abc import Callable
from typing import NamedTuple, Protocol

import jax
import numpy as np
from jax import Array

from ..params.trees import PyTree, Whole
from .feed import Block
from .loops import tabulate
from .losses import SAMPLE_WEIGHT, BatchLoss, Weights


class Points(NamedTuple):
    """The weights of one or more points, on one lane. The first `filled` count.

    `stacked` holds the weights that differ between points, by their place in the list, as
    (groups, points side by side, ...). One point needs none of that: `shared` is all its weights.
    """

    shared: Weights
    stacked: dict[int, Array]
    filled: np.int32

    @classmethod
    def one(cls, weights: Weights) -> "Points":
        return cls(weights, {}, np.int32(1))

    @property
    def layout(self) -> tuple[int, ...]:
        return next((array.shape[:2] for array in self.stacked.values()), (1, 1))

    @property
    def capacity(self) -> int:
        return math.prod(self.layout)


class Kernel(Protocol):
    """A function to compile around a loss. Equal kernels share their compiled code."""

    def __call__(self, loss: BatchLoss, constants: list[Array], inputs: PyTree, block: Block, /) -> PyTree: ...

    def __hash__(self) -> int: ...


def means(loss: BatchLoss, constants: list[Array], points: Points, block: Block) -> Array:
    """(points, batches, metrics)"""
    return _over(points, block, lambda weights, batch: loss.means(constants, weights, batch))


def values(loss: BatchLoss, constants: list[Array], points: Points, block: Block) -> Array:
    """(points, batches, examples, metrics and then the sample weight)"""
    return _over(points, block, lambda weights, batch: loss.values(constants, weights, batch))


def values_alone(loss: BatchLoss, constants: list[Array], points: Points, block: Block) -> Array:
    """The same from a loss that was traced for one example."""
    return _over(points, block, lambda weights, batch: loss.values_alone(constants, weights, batch))


def sample_weights(loss: BatchLoss, constants: list[Array], points: Points, block: Block) -> Array:
    """(points, batches, examples). The compiler drops the rest of the loss."""
    return _over(points, block, lambda weights, batch: loss(constants, weights, batch)[SAMPLE_WEIGHT])


def _over(points: Points, block: Block, measure: Callable[[Weights, list[Array]], Array]) -> Array:
    groups, width = points.layout

    def at_point(own: dict[int, Array]) -> Array:
        weights = [own.get(slot, array) for slot, array in enumerate(points.shared)]
        return tabulate(lambda index: measure(weights, block.batch(index)), block.filled, block.capacity)

    def at_group(index: Whole) -> Array:
        if width == 1:
            return at_point({slot: array[index, 0] for slot, array in points.stacked.items()})[None]
        return jax.vmap(at_point)({slot: array[index] for slot, array in points.stacked.items()})

    table = tabulate(at_group, -(-points.filled // width), groups)
    return table.reshape(groups * width, *table.shape[2:])
