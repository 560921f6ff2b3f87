"""Vectors in parameter space, on the device and laid out like the weights."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Sharding

from ..params.trees import is_sharded

# The leaves in order, with each run of small ones joined, so that the algebra compiles fast for any model.
Vector = list[Array]
# Joining costs a copy in every product, which from this size on would show in the memory.
_LARGE_LEAF = 2**18


class _Piece(NamedTuple):
    leaves: tuple[tuple[int, ...], ...]
    joined: bool

    @property
    def shape(self) -> tuple[int, ...]:
        return (sum(map(math.prod, self.leaves)),) if self.joined else self.leaves[0]


@dataclass(frozen=True)
class Space:
    """How vectors over some leaves are stored: in float32, unless a leaf is float64."""

    pieces: tuple[_Piece, ...]
    shardings: tuple[Any, ...]
    dtype: np.dtype
    home: Sharding | None

    @classmethod
    def of(cls, leaves: Sequence[Any], home: Sharding | None) -> Self:
        pieces: list[_Piece] = []
        shardings = []
        for leaf in leaves:
            is_split = is_sharded(leaf) and not leaf.sharding.is_fully_replicated
            joined = leaf.size < _LARGE_LEAF and not is_split
            if joined and pieces and pieces[-1].joined:
                pieces[-1] = _Piece((*pieces[-1].leaves, leaf.shape), joined)
            else:
                pieces.append(_Piece((leaf.shape,), joined))
                shardings.append(leaf.sharding if is_split else home)
        return cls(tuple(pieces), tuple(shardings), np.result_type(*(leaf.dtype for leaf in leaves)), home)

    @property
    def dimension(self) -> int:
        return sum(math.prod(piece.shape) for piece in self.pieces)

    @property
    def vector_bytes(self) -> int:
        """What one vector takes on each device."""
        shards = (where.shard_shape(piece.shape) for piece, where in zip(self.pieces, self.shardings, strict=True))
        return sum(map(math.prod, shards)) * self.dtype.itemsize

    def leaves(self, vector: Vector) -> list[Array]:
        found = []
        for piece, array in zip(self.pieces, vector, strict=True):
            parts = jnp.split(array, _ends(piece.leaves)[:-1]) if piece.joined else [array]
            found += [part.reshape(shape) for part, shape in zip(parts, piece.leaves, strict=True)]
        return found

    def vector(self, leaves: Sequence[Array]) -> Vector:
        remaining, found = iter(leaves), []
        for piece in self.pieces:
            own = [next(remaining).astype(self.dtype) for _ in piece.leaves]
            found.append(jnp.concatenate([leaf.ravel() for leaf in own]) if piece.joined else own[0])
        return found

    def placed(self, vector: Sequence[Array | np.ndarray]) -> Vector:
        return jax.device_put(list(vector), list(self.shardings))

    def from_host(self, flat: np.ndarray) -> Vector:
        """From the leaves, flattened and joined."""
        parts = np.split(flat.astype(self.dtype, copy=False), _ends([piece.shape for piece in self.pieces])[:-1])
        return self.placed([part.reshape(piece.shape) for part, piece in zip(parts, self.pieces, strict=True)])

    def to_host(self, vector: Vector, out: np.ndarray | None = None) -> np.ndarray:
        return np.concatenate([np.asarray(array).ravel() for array in vector], out=out)

    def gaussian(self, rng: np.random.Generator) -> Vector:
        return self._drawn(lambda shape: rng.standard_normal(shape, self.dtype))

    def signs(self, rng: np.random.Generator) -> Vector:
        return self._drawn(lambda shape: np.array([-1, 1], self.dtype)[rng.integers(2, size=shape, dtype=np.uint8)])

    def _drawn(self, draw: Callable[[tuple[int, ...]], np.ndarray]) -> Vector:
        """On the host, a piece at a time: JAX's generator would need several vectors of scratch memory."""
        pairs = zip(self.pieces, self.shardings, strict=True)
        return [jax.device_put(draw(piece.shape), where) for piece, where in pairs]


def _ends(shapes: Sequence[tuple[int, ...]]) -> np.ndarray:
    return np.cumsum([math.prod(shape) for shape in shapes])


@jax.jit
def dot(one: Vector, other: Vector) -> Array:
    """A sum, which XLA adds up as a tree. A long dot product in float32 would lose several digits."""
    return jnp.sum(jnp.stack([jnp.sum(a * b) for a, b in zip(one, other, strict=True)]))


@jax.jit
def largest_entry(vector: Vector) -> Array:
    """NaN if any entry is not finite."""
    sizes = [jnp.max(jnp.where(jnp.isfinite(array), jnp.abs(array), jnp.inf)) for array in vector]
    largest = jnp.max(jnp.stack(sizes))
    return jnp.where(jnp.isfinite(largest), largest, jnp.nan)


@jax.jit(donate_argnums=0)
def add_to(total: Vector, term: Vector) -> Vector:
    """`total` is used up."""
    return [a + b for a, b in zip(total, term, strict=True)]
