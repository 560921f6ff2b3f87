"""Orthonormal vectors that stay on the device, and are changed in place."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec, Sharding
from jax.typing import ArrayLike

from .vectors import Space, Vector, dot, largest_entry

# Each piece of the vectors, with one more axis in front.
Rows = list[Array]
# Rows are mixed this many entries at a time, which bounds the scratch memory.
_MIXED_AT_ONCE = 2**22


class Split(NamedTuple):
    """A vector as `coefficients @ rows + norm * direction`, where the direction is a unit vector, or zero."""

    coefficients: np.ndarray
    norm: float
    direction: Vector

    @property
    def length(self) -> float:
        return math.hypot(*self.coefficients, self.norm)


class Basis:
    """Room for `capacity` rows, of which the first `used` count."""

    def __init__(self, space: Space, capacity: int) -> None:
        self.space, self.capacity, self.used = space, capacity, 0
        self._rows = [
            jnp.zeros((capacity, *piece.shape), space.dtype, device=_with_row_axis(where))
            for piece, where in zip(space.pieces, space.shardings, strict=True)
        ]

    def row(self, index: int) -> Vector:
        return self.space.placed(_row(self._rows, index))

    def put(self, index: int, vector: Vector) -> None:
        self._rows = _with_row(self._rows, index, vector)
        self.used = max(self.used, index + 1)

    def split(self, vector: Vector) -> Split:
        """The vector's part along each row, and what is left."""
        *numbers, direction = _split(self._rows, self.used, vector)
        scale, coefficients, norm = (np.asarray(array, float) for array in jax.device_get(numbers))
        return Split(scale * coefficients[: self.used], float(scale * norm), self.space.placed(direction))

    def combination(self, mixture: np.ndarray) -> Vector:
        """`mixture @ rows`, over the first rows."""
        padded = np.zeros(self.capacity, self.space.dtype)
        padded[: len(mixture)] = mixture
        return _combination(self._rows, padded, len(mixture))

    def mix(self, mixtures: np.ndarray) -> None:
        """Replace the rows by `mixtures @ rows`, which may be fewer."""
        square = np.zeros((self.capacity, self.capacity), self.space.dtype)
        square[: len(mixtures), : self.used] = mixtures
        for index in range(len(self._rows)):
            shape, shard = self._rows[index].shape, self._rows[index].sharding.shard_shape(self._rows[index].shape)
            # Only an axis that is whole on every device can be cut for free.
            whole = [axis for axis in range(1, len(shape)) if shard[axis] == shape[axis]]
            axis = max(whole, key=shape.__getitem__, default=0)
            width = max(1, _MIXED_AT_ONCE * shape[axis] // math.prod(shard)) if whole else self.capacity
            for start in range(0, shape[axis], width):
                self._rows[index] = _mixed(self._rows[index], square, start, axis, min(width, shape[axis] - start))
        self.used = len(mixtures)


def _with_row_axis(where: Sharding) -> Sharding:
    return where.update(spec=PartitionSpec(None, *where.spec)) if isinstance(where, NamedSharding) else where


@jax.jit
def _row(rows: Rows, index: ArrayLike) -> Vector:
    return [stack[index] for stack in rows]


@jax.jit(donate_argnums=0)
def _with_row(rows: Rows, index: int, vector: Vector) -> Rows:
    return [jax.lax.dynamic_update_index_in_dim(stack, new, index, 0) for stack, new in zip(rows, vector, strict=True)]


@jax.jit
def _split(rows: Rows, used: int, vector: Vector) -> tuple[Array, Array, Array, Vector]:
    """Modified Gram-Schmidt, twice, which is enough (Parlett 1980). Scaled first, so that no square overflows."""
    scale = largest_entry(vector)
    scale = jnp.where(scale == 0, 1, scale)

    def remove(turn: Array, carry: tuple[Array, Vector]) -> tuple[Array, Vector]:
        coefficients, rest = carry
        row = _row(rows, turn % used)
        along = dot(row, rest)
        return coefficients.at[turn % used].add(along), [a - along * b for a, b in zip(rest, row, strict=True)]

    start = jnp.zeros(len(rows[0]), scale.dtype), [array / scale for array in vector]
    coefficients, rest = jax.lax.fori_loop(0, 2 * used, remove, start)
    norm = jnp.sqrt(dot(rest, rest))
    return scale, coefficients, norm, [array / jnp.where(norm > 0, norm, 1) for array in rest]


@jax.jit
def _combination(rows: Rows, mixture: Array, used: int) -> Vector:
    def add(index: Array, total: Vector) -> Vector:
        return [a + mixture[index] * b for a, b in zip(total, _row(rows, index), strict=True)]

    return jax.lax.fori_loop(1, used, add, [mixture[0] * array for array in _row(rows, 0)])


@jax.jit(donate_argnums=0, static_argnums=(3, 4))
def _mixed(stack: Array, mixtures: Array, start: int, axis: int, width: int) -> Array:
    part = jax.lax.dynamic_slice_in_dim(stack, start, width, axis)
    mixed = jnp.tensordot(mixtures, part, 1, precision="highest")
    return jax.lax.dynamic_update_slice_in_dim(stack, mixed, start, axis)
