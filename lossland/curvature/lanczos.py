"""Extreme eigenvalues, trace and spectral density of a symmetric matrix known only by its products.

SciPy's eigsh can miss repeated eigenvalues, and JAX's solvers need the product inside a compiled loop,
which rules out streamed data. So this is block Lanczos, driven from Python, in float64.
"""

from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np
from scipy.linalg import eigh_tridiagonal

from ..errors import LosslandError

Product = Callable[[np.ndarray], np.ndarray]
Ends = Literal["both", "largest", "smallest"]
# In high dimension a random vector lies in the bulk, and can pass for an eigenvector before any outlier shows.
_MIN_STEPS = 5
_BREAKDOWN = 1e-10


class Eigenpairs(NamedTuple):
    """The largest in falling order, then the smallest in rising order. Vectors are rows."""

    values: np.ndarray
    vectors: np.ndarray
    residuals: np.ndarray
    converged: np.ndarray


def basis_size(k: int) -> int:
    return max(40, 16 * k)


def extreme_eigenpairs(
    product: Product,
    start: np.ndarray,
    rng: np.random.Generator,
    *,
    tol: float,
    floor: float,
    max_products: int,
    ends: Ends = "both",
    min_steps: int = _MIN_STEPS,
) -> Eigenpairs:
    """The k largest and k smallest eigenpairs, from the k rows of `start`, with thick restarts.

    A block of k vectors finds an eigenvalue that is repeated up to k times. A pair has converged when its
    true residual |Hv - λv| is at most `tol*|λ|`, or when both it and λ are zero to within `floor*|H|`. Holds
    `2 * basis_size(k)` vectors.
    """
    k, dimension = start.shape
    capacity = min(basis_size(k), dimension)
    basis, images = np.empty((capacity, dimension)), np.empty((capacity, dimension))
    projected = np.zeros((capacity, capacity))
    block, used, products = _orthonormal(start, basis[:0], rng), 0, 0
    while True:
        new = slice(used, used := used + len(block))
        basis[new], images[new] = block, [product(vector) for vector in block]
        products += len(block)
        projected[new, :used] = images[new] @ basis[:used].T
        values, mixtures = np.linalg.eigh(projected[:used, :used])
        wanted = _wanted(used, k, ends)
        may_stop = products >= min_steps * k or used == dimension
        must_stop = products + k > max_products or used == dimension
        if may_stop or must_stop:
            vectors = mixtures[:, wanted].T @ basis[:used]
            errors = mixtures[:, wanted].T @ images[:used] - values[wanted, None] * vectors
            residuals = np.linalg.norm(errors, axis=1)
            sizes, rounding = np.abs(values[wanted]), floor * np.abs(values).max()
            allowed = tol * sizes + (rounding if used == dimension else np.maximum(rounding - sizes, 0))
            converged = may_stop & (residuals <= allowed)
            if converged.all() or must_stop:
                return Eigenpairs(values[wanted], vectors, residuals, converged)
        block = _orthonormal(images[new][: dimension - used], basis[:used], rng)
        if used + len(block) > capacity:
            kept = np.r_[: capacity // 4, used - capacity // 4 : used]
            for rows in (basis, images):
                rows[: len(kept)] = mixtures[:, kept].T @ rows[:used]
            used = len(kept)
            projected[:used, :used] = np.diag(values[kept])


def dense_eigenpairs(matrix: np.ndarray, k: int, ends: Ends) -> Eigenpairs:
    """The same pairs, solved directly. The residuals show what rounding left of the matrix's symmetry."""
    values, columns = np.linalg.eigh((matrix + matrix.T) / 2)
    wanted = _wanted(len(matrix), k, ends)
    vectors = columns.T[wanted]
    residuals = np.linalg.norm(vectors @ matrix - values[wanted, None] * vectors, axis=1)
    return Eigenpairs(values[wanted], vectors, residuals, np.ones(len(wanted), bool))


def _wanted(count: int, k: int, ends: Ends) -> np.ndarray:
    """Indices into `count` rising eigenvalues."""
    rising = np.arange(k)
    return np.r_[(count - 1 - rising)[: k * (ends != "smallest")], rising[: k * (ends != "largest")]]


def _orthonormal(block: np.ndarray, basis: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The block's rows, orthonormal to the basis and to one another. A spent row starts afresh."""
    found = np.array(block, float)
    for index, vector in enumerate(found):
        while True:
            before = np.linalg.norm(vector)
            for _ in range(2):
                for rows in (basis, found[:index]):
                    vector -= (rows @ vector) @ rows
            if (after := np.linalg.norm(vector)) > _BREAKDOWN * before:
                break
            vector[:] = rng.normal(size=len(vector))
        vector /= after
    return found


def _signs(rng: np.random.Generator, dimension: int) -> np.ndarray:
    return 2.0 * rng.integers(2, size=dimension) - 1


def trace(product: Product, known: Eigenpairs, probes: int, rng: np.random.Generator) -> tuple[float, float]:
    """Hutchinson's estimate and its standard error, with the known pairs, which hold most noise, taken out."""
    if probes < 2:
        raise LosslandError(f"the trace's error needs two or more probes; got {probes}")
    overlaps = np.abs(np.tril(known.vectors @ known.vectors.T, -1)).max(1)
    vectors, samples = known.vectors[overlaps < 0.5], []
    for _ in range(probes):
        probe = _signs(rng, vectors.shape[1])
        probe -= (vectors @ probe) @ vectors
        samples.append(probe @ product(probe))
    return known.values[overlaps < 0.5].sum() + np.mean(samples), np.std(samples, ddof=1) / np.sqrt(probes)


def quadrature(product: Product, dimension: int, steps: int, rng: np.random.Generator) -> np.ndarray:
    """Nodes and weights (2, at most `steps`) that stand for the spectrum as one random probe sees it."""
    basis = np.empty((min(steps, dimension), dimension))
    basis[0] = _signs(rng, dimension) / np.sqrt(dimension)
    diagonal, beside = [], []
    for step in range(len(basis)):
        image = product(basis[step])
        diagonal.append(basis[step] @ image)
        if step + 1 < len(basis):
            basis[step + 1] = _orthonormal(image[None], basis[: step + 1], rng)[0]
            beside.append(basis[step + 1] @ image)
    nodes, vectors = eigh_tridiagonal(np.array(diagonal), np.array(beside))
    return np.stack([nodes, vectors[0] ** 2])
