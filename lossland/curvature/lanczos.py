"""Extreme eigenpairs of a symmetric matrix known only by its products.

SciPy's eigsh can miss repeated eigenvalues, and JAX's solvers need the product inside a compiled loop, which rules
out streamed data. This is band Lanczos (Ruhe 1979) with thick restarts (Wu and Simon 2000). The vectors stay on the
device, and the small projected matrix is solved on the host in float64.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from .basis import Basis, Split
from .vectors import Space, Vector

Product = Callable[[Vector], Vector]
Ends = Literal["both", "largest", "smallest"]
# In high dimension a random vector lies in the bulk, and can pass for an eigenvector before any outlier shows.
MIN_STEPS = 5
# The least that converges well: for each pair, two Ritz vectors to keep, two new ones, and one that waits.
_ROWS_PER_PAIR = 5
# While a basis is smaller than this, it takes more rows, which crowded eigenvalues repay.
_SMALL_BASIS_BYTES = 2**28
# What rounding leaves of a residual, in units of the last place of the largest eigenvalue.
ROUNDING_ULPS = 16


@dataclass(frozen=True)
class Goal:
    """The `k` eigenpairs at these `ends`, counted with multiplicity.

    A pair has converged when its residual |Hv - λv| is at most `tol*|λ|`, or when both it and λ are zero to within
    rounding.
    """

    k: int
    ends: Ends
    tol: float
    max_products: int
    min_steps: int = MIN_STEPS

    @property
    def end_names(self) -> tuple[str, ...]:
        return ("largest", "smallest") if self.ends == "both" else (self.ends,)

    @property
    def pairs(self) -> int:
        return self.k * len(self.end_names)

    def wanted(self, count: int) -> np.ndarray:
        """Indices into `count` rising eigenvalues: the largest in falling order, then the smallest."""
        rising = np.arange(self.k)
        return np.concatenate([count - 1 - rising if end == "largest" else rising for end in self.end_names])

    def rows(self, space: Space) -> int:
        """The size of the basis."""
        roomy = min(len(self.end_names) * (max(20, 8 * self.k) + self.k), _SMALL_BASIS_BYTES // space.vector_bytes)
        return min(max(_ROWS_PER_PAIR * self.pairs, roomy), space.dimension)


class Eigenpairs(NamedTuple):
    """In the order of `Goal.wanted`. Vectors are rows, on the host."""

    values: np.ndarray
    vectors: np.ndarray
    residuals: np.ndarray
    converged: np.ndarray


class _Ritz(NamedTuple):
    """All Ritz values, rising, their vectors as columns of mixtures, and the two parts of their residuals.

    More steps shrink the `truncation`, but not the `rounding`.
    """

    values: np.ndarray
    mixtures: np.ndarray
    truncation: np.ndarray
    rounding: np.ndarray


class Search:
    """Call `step` until `finished`. A band of k vectors finds an eigenvalue that is repeated up to k times.

    The first `_done` rows of the basis have been multiplied: `H @ row[j] = _images[:, j] @ rows`, to within
    `_errors[j]`. The other rows wait for their turn.
    """

    def __init__(
        self,
        product: Product,
        space: Space,
        goal: Goal,
        rng: np.random.Generator,
        start: Iterable[Vector],
        spent: int = 0,
    ) -> None:
        """`start` may be empty. `spent` products went into it, and count towards the limit."""
        self._product, self._space, self._goal, self._rng = product, space, goal, rng
        self._basis = Basis(space, goal.rows(space))
        self._epsilon = float(np.finfo(space.dtype).eps)
        self.products, self.finished = spent, False
        for vector in start:
            self._append(self._basis.split(vector))
            del vector  # Its memory is needed for the next.
        self._begin()

    def _begin(self) -> None:
        """Take all rows as waiting. No pair is judged before each of them has had its turn."""
        capacity = self._basis.capacity
        self._done, self._images, self._errors = 0, np.zeros((capacity, capacity)), np.zeros(capacity)
        self._refill()
        self._first_rows = self._basis.used

    def _append(self, split: Split) -> bool:
        """Add what is new in a vector, unless that is only rounding."""
        is_new = split.norm > ROUNDING_ULPS * self._epsilon * split.length and self._basis.used < self._basis.capacity
        if is_new:
            self._basis.put(self._basis.used, split.direction)
        return is_new

    def _refill(self) -> None:
        """Where the Krylov space has closed, go on with random vectors."""
        while self._basis.used < min(self._done + self._goal.k, self._basis.capacity):
            self._append(self._basis.split(self._space.gaussian(self._rng)))

    def step(self) -> None:
        """One product."""
        if self._basis.used == self._basis.capacity < self._space.dimension:
            self._restart()
        column, used = self._done, self._basis.used
        split = self._basis.split(self._product(self._basis.row(column)))
        self._images[:used, column] = split.coefficients
        self._errors[column] = self._epsilon * split.length
        if self._append(split):
            self._images[used, column] = split.norm
        else:
            self._errors[column] += split.norm
        del split
        self._done += 1
        self.products += 1
        self._refill()
        if self._done >= self._first_rows:
            self._judge()

    def _ritz(self) -> _Ritz:
        done = self._done
        square = self._images[:done, :done]
        values, mixtures = np.linalg.eigh((square + square.T) / 2)
        truncation = np.linalg.norm(self._images[done:, :done] @ mixtures, axis=0)
        asymmetry = square @ mixtures - values * mixtures
        rounding = np.linalg.norm(np.concatenate([asymmetry, self._errors[:done, None] * mixtures]), axis=0)
        return _Ritz(values, mixtures, truncation, rounding)

    def _judge(self) -> None:
        ritz, wanted = self._ritz(), self._goal.wanted(self._done)
        is_whole = self._done == self._space.dimension
        sizes = np.abs(ritz.values[wanted])
        noise = ROUNDING_ULPS * self._epsilon * np.abs(ritz.values).max()
        allowed = self._goal.tol * sizes + (noise if is_whole else np.maximum(noise - sizes, 0))
        self.values, self._mixtures = ritz.values[wanted], ritz.mixtures[:, wanted].T
        self.residuals = np.hypot(ritz.truncation, ritz.rounding)[wanted]
        may_stop = self.products >= self._goal.min_steps * self._goal.k or is_whole
        self.converged = may_stop & (self.residuals <= allowed)
        left = self._goal.max_products - self.products
        self.finished = self.converged.all() or is_whole or left <= 0
        spoilt = (ritz.rounding[wanted] > allowed / 2) & ~self.converged
        is_settled = (ritz.truncation[wanted] <= allowed).all()
        if not self.finished and is_settled and spoilt.any() and left >= len(wanted) and self._done > len(wanted):
            # Rounding in products as large as the largest eigenvalue hides a small one. Its own products are small.
            self._basis.mix(self._padded(ritz.mixtures[:, np.unique(wanted)].T))
            self._begin()

    def _padded(self, mixtures: np.ndarray) -> np.ndarray:
        """Mixtures of the multiplied rows, as mixtures of all."""
        return np.pad(mixtures, [(0, 0), (0, self._basis.used - self._done)])

    def _restart(self) -> None:
        """Keep the outer half of the Ritz vectors, and the rows that wait."""
        ritz, done, used = self._ritz(), self._done, self._basis.used
        at_each_end = max(self._goal.k, done // (2 * len(self._goal.end_names)))
        kept = np.unique(replace(self._goal, k=at_each_end).wanted(done))
        mixtures, count = ritz.mixtures[:, kept], len(kept)
        self._basis.mix(np.concatenate([self._padded(mixtures.T), np.eye(used)[done:]]))
        coupling = self._images[done:used, :done] @ mixtures
        self._images[:] = 0
        self._images[:count, :count] = np.diag(ritz.values[kept])
        self._images[count : self._basis.used, :count] = coupling
        self._errors[:count] = ritz.rounding[kept]
        self._done, self._first_rows = count, 0

    @property
    def has_pairs(self) -> bool:
        return self._done >= self._first_rows

    def sum_of_vectors(self) -> Vector:
        return self._basis.combination(self._mixtures.sum(axis=0))

    def pairs(self) -> Eigenpairs:
        """The best pairs so far."""
        vectors = np.empty((len(self.values), self._space.dimension), self._space.dtype)
        for row, mixture in zip(vectors, self._mixtures, strict=True):
            self._space.to_host(self._basis.combination(mixture), out=row)
        return Eigenpairs(self.values, vectors, self.residuals, self.converged)


def dense_eigenpairs(matrix: np.ndarray, goal: Goal) -> Eigenpairs:
    """The same pairs, solved directly. The residuals show what rounding left of the matrix's symmetry."""
    values, columns = np.linalg.eigh((matrix + matrix.T).astype(float) / 2)
    wanted = goal.wanted(len(matrix))
    vectors = columns.T[wanted]
    residuals = np.linalg.norm(vectors @ matrix - values[wanted, None] * vectors, axis=1)
    return Eigenpairs(values[wanted], vectors.astype(matrix.dtype), residuals, np.ones(len(wanted), bool))
