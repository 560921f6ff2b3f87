"""The largest eigenpair of a symmetric matrix, in one compiled loop: LOBPCG (Knyazev 2001) with a single vector.

Each step takes the best vector in the span of the last one, its residual and the step before. That costs one product,
holds six vectors, and never turns to the negative end as power iteration does.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ..params.trees import Scalar, Whole
from .lanczos import ROUNDING_ULPS
from .vectors import Vector, dot, largest_entry

# Each sweep squares the error, so these reach float64's rounding.
_JACOBI_SWEEPS = 5


class Iterate(NamedTuple):
    """`rows` are the vector and the step before, which are orthonormal or zero, and `images` their products.

    The matrix is divided by `unit`, so that no square overflows. `size` is the longest image so far.
    """

    rows: list[Vector]
    images: list[Vector]
    search: Vector
    value: Array
    residual: Array
    unit: Array
    size: Array
    products: Array
    converged: Array


def largest_pair(
    product: Callable[[Vector], Vector], start: Vector, tol: Scalar, least_products: Whole, most_products: Whole
) -> Iterate:
    zeros, zero = jax.tree.map(jnp.zeros_like, start), jnp.zeros((), start[0].dtype)
    epsilon = jnp.finfo(zero.dtype).eps

    def step(last: Iterate) -> Iterate:
        row = _orthonormal(last.search, last.rows)
        image = product(row)
        entry = largest_entry(image)
        unit = jnp.where(last.products > 0, last.unit, jnp.where(entry == 0, 1, entry))
        rows, images = [*last.rows, row], [*last.images, [array / unit for array in image]]
        value, mixtures = _ritz(rows, images)
        rows, images = ([_mixed(mixture, vectors) for mixture in mixtures] for vectors in (rows, images))
        search = _mixed([1, -value], [images[0], rows[0]])
        size, products = jnp.maximum(last.size, _norm([array / unit for array in image])), last.products + 1
        # The images are sums of earlier ones, and carry their rounding.
        residual = jnp.hypot(_norm(search), epsilon * size)
        allowed = tol * jnp.abs(value) + jnp.maximum(ROUNDING_ULPS * epsilon * size - jnp.abs(value), 0)
        converged = (residual <= allowed) & (products >= least_products)
        return Iterate(rows, images, search, value, residual, unit, size, products, converged)

    def goes_on(last: Iterate) -> Array:
        return ~last.converged & (last.products < most_products) & ~jnp.isnan(last.residual)

    first = Iterate([zeros] * 2, [zeros] * 2, start, zero, zero, zero, zero, jnp.int32(0), jnp.bool(False))
    return jax.lax.while_loop(goes_on, step, first)


def _norm(vector: Vector) -> Array:
    return jnp.sqrt(dot(vector, vector))


def _mixed(mixture: Array | list, vectors: list[Vector]) -> Vector:
    return jax.tree.map(lambda *arrays: sum(map(jnp.multiply, mixture, arrays)), *vectors)


def _orthonormal(vector: Vector, rows: list[Vector]) -> Vector:
    """Twice is enough (Parlett 1980). If the second time still removes much, only rounding was left: then zero."""
    for least in (0, 0.5):
        vector = _mixed([1, *(-dot(row, vector) for row in rows)], [vector, *rows])
        norm = _norm(vector)
        vector = [array * jnp.where(norm > least, 1 / norm, 0) for array in vector]
    return vector


def _ritz(rows: list[Vector], images: list[Vector]) -> tuple[Array, list[Array]]:
    """The largest value in the rows' span, and as mixtures of them its vector and the step that led there."""
    small = jnp.array([[dot(rows[min(i, j)], images[max(i, j)]) for j in range(3)] for i in range(3)])
    values, vectors = _eigenpairs(small)
    is_row = jnp.array([dot(row, row) for row in rows]) > 0.5
    best = jnp.argmax(jnp.where(is_row, values, -jnp.inf))
    mixture = vectors[:, best]
    moved = jnp.hypot(mixture[1], mixture[2])
    # At right angles to the new vector, in its plane with the old one (Hetmaniuk and Lehoucq 2006).
    step = jnp.append(-moved, mixture[0] * mixture[1:] / jnp.where(moved > 0, moved, 1))
    return jnp.where(jnp.isfinite(small).all(), values[best], jnp.nan), [mixture, step]


def _eigenpairs(matrix: Array) -> tuple[Array, Array]:
    """Of a symmetric 3 x 3 matrix, by Jacobi's rotations. Under `vmap`, LAPACK could deadlock a CPU."""

    def rotated(turn: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        (matrix, vectors), i, j = carry, turn % 3, (turn + 1) % 3
        angle = jnp.where(matrix[i, j] == 0, 0, jnp.arctan(2 * matrix[i, j] / (matrix[j, j] - matrix[i, i])) / 2)
        one, other = jax.nn.one_hot(jnp.stack([i, j]), 3, dtype=matrix.dtype)
        within, across = jnp.diag(one + other), jnp.outer(one, other) - jnp.outer(other, one)
        rotation = jnp.eye(3, dtype=matrix.dtype) - within + jnp.cos(angle) * within + jnp.sin(angle) * across
        return _times(rotation.T, _times(matrix, rotation)), _times(vectors, rotation)

    matrix, vectors = jax.lax.fori_loop(0, 3 * _JACOBI_SWEEPS, rotated, (matrix, jnp.eye(3, dtype=matrix.dtype)))
    return jnp.diagonal(matrix), vectors


def _times(left: Array, right: Array) -> Array:
    return jnp.matmul(left, right, precision="highest")
