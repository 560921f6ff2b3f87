"""Orders in which to take examples, such that every first part is a probability sample."""

from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike

from ..errors import LosslandError
from .estimation import Drawn, Estimate, Population, estimate, stratum_means, sum_with_tail

# Each stratum's mean and spread need a few examples, however small the stratum.
SURE_PER_STRATUM = 4
# Chances follow oddness, as Neyman's rule asks. A typical oddness is 1, and an example with none still gets this
# much: a defensive mixture (Hesterberg 1995), which bounds the harm where the anchors mislead.
_LEAST_WEIGHT = 0.3
# Anchors whose losses differ by less than float32's rounding count as one.
_ALIKE = 1e-8


class Draw(Protocol):
    def examples(self, start: int, stop: int) -> np.ndarray:
        """This part of the order."""

    def estimate(self, values: np.ndarray) -> Estimate:
        """From `values` (examples, columns) of the order's first part."""

    def weights_of(self, count: int) -> np.ndarray:
        """Of the order's first examples."""


class CommonDraw:
    """One random order of the examples, with each stratum spread evenly along it. Its first parts are the pools.

    Under sample weights it is priority sampling: an example's chance follows its weight, and one without is left out.
    """

    def __init__(
        self, size: int, strata: np.ndarray | None, seed: ArrayLike, weights: np.ndarray | None = None
    ) -> None:
        """`strata` are numbered from 0."""
        rng = np.random.default_rng(np.asarray(seed, np.uint32))
        # The smallest type sorts fastest.
        labels = np.zeros(size, np.uint8) if strata is None else strata.astype(np.min_scalar_type(strata.max()))
        shuffled = rng.permutation(size)
        if weights is not None:
            shuffled = shuffled[weights[shuffled] > 0]
            labels = (np.cumsum(np.bincount(labels, weights) > 0) - 1).clip(0).astype(labels.dtype)[labels]
        self.size, self._counts = len(shuffled), np.bincount(labels[shuffled])
        by_stratum = shuffled[np.argsort(labels[shuffled], kind="stable")]
        ranks = np.arange(self.size) - np.repeat(np.cumsum(self._counts) - self._counts, self._counts)
        lots = (ranks + rng.random(self.size)) / np.repeat(self._counts, self._counts)
        relative = np.ones(self.size) if weights is None else weights[by_stratum] * (self.size / weights.sum())
        chosen = np.argsort(np.where(ranks < SURE_PER_STRATUM, 0, lots / relative))
        self._order, self._is_weighted = by_stratum[chosen], weights is not None
        # Along the order: each example's stratum, its lot from 0 to 1, and its weight, which is 1 on average.
        self.strata, self.lots, self.weights = labels[self._order], lots[chosen], relative[chosen]
        self.sizes = np.bincount(self.strata, self.weights)

    def examples(self, start: int, stop: int) -> np.ndarray:
        return self._order[start:stop]

    def sure_shares(self, count: int) -> np.ndarray:
        """For each of the first examples, the lot under which it is drawn in any case."""
        return SURE_PER_STRATUM / self._counts[self.strata[:count]]

    def priorities(self, count: int) -> np.ndarray:
        """Each of the first examples' weight, over the least that made an example certain to be among them."""
        if count == self.size:
            return self.weights / self.weights.min()
        return self.weights[:count] * self.lots[count] / self.weights[count]

    def chances(self, count: int) -> np.ndarray:
        """The chance that each of the first `count` examples had of being among them."""
        if self._is_weighted:
            return np.minimum(np.maximum(self.priorities(count), self.sure_shares(count)), 1)
        strata = self.strata[:count]
        return (np.bincount(strata) / self.sizes)[strata]

    def estimate(self, values: np.ndarray) -> Estimate:
        count = len(values)
        drawn = Drawn(self.strata[:count], self.chances(count), np.zeros((count, 0)), self.weights[:count])
        return estimate(values, drawn, Population(self.sizes))

    def weights_of(self, count: int) -> np.ndarray:
        return self.weights[:count]

    def deviations(self, values: np.ndarray) -> np.ndarray:
        """The first examples' values (examples, columns), each less its stratum's mean."""
        strata = self.strata[: len(values)]
        return values - stratum_means(values, strata)[strata]


class GuidedDraw:
    """A pool in an order of its own, then the rest of the common order.

    `anchors` (pool, anchors) holds nearby anchors' losses on the pool. They are the control variates, and the
    examples that are unusual there come first.
    """

    def __init__(self, common: CommonDraw, anchors: np.ndarray) -> None:
        self._common, self._pool = common, len(anchors)
        deviations = common.deviations(anchors)
        spread = np.sqrt(np.mean(deviations**2, axis=0))
        varies = spread > 0
        self._controls, deviations = anchors[:, varies] / spread[varies], deviations[:, varies] / spread[varies]
        self._in_pool = common.chances(self._pool)
        self._population = _population(common, self._controls, deviations)

        # The pool could not draw a heavy example more often than once, so this order makes up for that.
        self._weights = (_LEAST_WEIGHT + _oddness(deviations)) * np.maximum(common.priorities(self._pool), 1)
        self._sure, lots = common.sure_shares(self._pool) / self._in_pool, common.lots[: self._pool] / self._in_pool
        # Every cell starts from the same lots, so that neighbours err alike and the picture has no false grain.
        self._priority = np.where(lots < self._sure, 0, lots / self._weights)
        self._order = np.argsort(self._priority)

    def examples(self, start: int, stop: int) -> np.ndarray:
        within = self._common.examples(0, self._pool)[self._order[start:stop]]
        return np.concatenate([within, self._common.examples(max(start, self._pool), stop)])

    def weights_of(self, count: int) -> np.ndarray:
        weights = self._common.weights
        return np.concatenate([weights[self._order[:count]], weights[self._pool : count]])

    def estimate(self, values: np.ndarray) -> Estimate:
        count = len(values)
        if count >= self._pool:
            in_common_order = values.copy()
            in_common_order[self._order] = values[: self._pool]
            return self._common.estimate(in_common_order)
        # Priority sampling (Duffield, Lund and Thorup 2007): the first priority left out sets every chance.
        threshold = self._priority[self._order[count]]
        chances = np.minimum(np.maximum(threshold * self._weights, self._sure), 1)
        taken = self._order[:count]
        common = self._common
        drawn = Drawn(
            common.strata[taken], (chances * self._in_pool)[taken], self._controls[taken], common.weights[taken]
        )
        return estimate(values, drawn, self._population)


def _population(common: CommonDraw, controls: np.ndarray, deviations: np.ndarray) -> Population:
    """What a pool says of its controls' means over all the data."""
    chances, weights = common.chances(len(controls)), common.weights[: len(controls)]
    errors = deviations * (weights * np.sqrt(1 - chances) / chances / common.size)[:, None]
    covariance = errors.T @ errors
    seen = np.diag(covariance)
    if seen.any():
        # One factor for all. Slopes of opposite signs cancel in the covariance, and would not if each had its own.
        covariance *= np.median(sum_with_tail(errors**2)[seen > 0] / seen[seen > 0])
    means, spread = common.estimate(controls).mean, deviations.T @ deviations / len(deviations)
    return Population(common.sizes, means, covariance, spread)


def _oddness(deviations: np.ndarray) -> np.ndarray:
    """Each example's Mahalanobis distance, scaled to a root mean square of 1."""
    precision = np.linalg.pinv(deviations.T @ deviations, hermitian=True, rtol=_ALIKE)
    leverage = np.maximum(np.sum(deviations @ precision * deviations, axis=1), 0)
    return np.sqrt(leverage / (leverage.mean() or 1.0))


def numbered_strata(strata: ArrayLike, size: int) -> np.ndarray:
    if np.shape(strata) not in ((size,), (size, 1)):
        raise LosslandError(f"strata needs one label per example, ({size},); got shape {np.shape(strata)}")
    _, labels, counts = np.unique(np.ravel(strata), return_inverse=True, return_counts=True)
    # A stratum too small to sample from would be evaluated whole, so those share one.
    merged = np.where(counts < 4 * SURE_PER_STRATUM, -1, np.arange(len(counts)))
    return np.unique(merged, return_inverse=True)[1][labels]
