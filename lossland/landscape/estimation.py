"""The mean of many examples' values from a few of them, with its standard error.

Examples are drawn with known, unequal probabilities. A regression on the strata and on control variates
predicts the examples that were not drawn, and the drawn ones correct that prediction with their
leave-one-out residuals, which keeps a poor regression from biasing the estimate.
"""

import math
from typing import NamedTuple

import numpy as np

SURE_PER_STRATUM = 4
_RIDGE = 1e-9
# The error allows for one example so extreme that only one sample in eight would have met it.
_MISSED_RARITY = 8


class Estimate(NamedTuple):
    """One entry a metric. `explained` is the variance over examples that the controls account for."""

    mean: np.ndarray
    variance: np.ndarray
    explained: np.ndarray


class Draw:
    """An order in which to take examples, such that every first part of it is a probability sample."""

    def __init__(self, strata: np.ndarray, lots: np.ndarray, weights: np.ndarray) -> None:
        self._weights = weights
        self._sure = SURE_PER_STRATUM / np.bincount(strata)[strata]
        self._priority = np.where(lots < self._sure, 0, lots / weights)
        self.order = np.argsort(self._priority, kind="stable")

    def probabilities(self, count: int) -> np.ndarray:
        """The chance that each of the first `count` examples had of being among them."""
        drawn, threshold = self.order[:count], self._priority[self.order[count]]
        return np.clip(threshold * self._weights[drawn], self._sure[drawn], 1)


def stratified_lots(strata: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A uniform number for each example, evenly spread within each stratum."""
    sizes = np.bincount(strata)
    order = np.lexsort((rng.random(len(strata)), strata))
    ranks = np.empty(len(strata))
    ranks[order] = np.arange(len(strata)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    return (ranks + rng.random(len(strata))) / sizes[strata]


def stratum_means(values: np.ndarray, strata: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
    """Means (strata, columns) of `values` (examples, columns)."""
    weights = np.ones(len(strata)) if weights is None else weights
    sums = np.array([np.bincount(strata, weights * column) for column in values.T])
    totals = np.bincount(strata, weights)
    return sums.reshape(-1, len(totals)).T / totals[:, None]


def estimate(
    values: np.ndarray, drawn: np.ndarray, chances: np.ndarray, strata: np.ndarray, controls: np.ndarray
) -> Estimate:
    """`values` (drawn, metrics) belong to the examples `drawn`; `controls` is (all examples, any number)."""
    total, groups = len(strata), strata[drawn]
    # How many undrawn examples each drawn one stands for.
    stands_for = np.maximum(1 / chances - 1, 1e-12)
    value_means, control_means = (stratum_means(v, groups, stands_for) for v in (values, controls[drawn]))
    y, all_x = values - value_means[groups], controls - control_means[strata]
    x = all_x[drawn]
    ridge = _RIDGE * total * np.eye(x.shape[1])
    solved = np.linalg.solve(x.T @ (stands_for[:, None] * x) + ridge, x.T).T * stands_for[:, None]
    slopes = solved.T @ y
    residuals = y - x @ slopes
    share = stands_for / np.bincount(groups, stands_for)[groups]
    left_out = residuals / np.maximum(1 - share - np.sum(solved * x, 1), 1e-6)[:, None]

    undrawn, undrawn_x = np.bincount(strata) - np.bincount(groups), all_x.sum(0) - x.sum(0)
    predicted = undrawn @ value_means + undrawn_x @ slopes
    mean = (values.sum(0) + predicted + stands_for @ left_out) / total

    influence = share * undrawn[groups] + solved @ undrawn_x
    terms = (influence**2 + stands_for)[:, None] * left_out**2
    variance = terms.sum(0) + _largest_missed(terms)
    # A metric of zeros and ones may have shown only one of them.
    variance += np.isin(values, (0, 1)).all(0) * np.mean(stands_for**2 + stands_for)
    return Estimate(mean, variance / total**2, np.var(all_x @ slopes, axis=0))


def _largest_missed(terms: np.ndarray) -> np.ndarray:
    """The size of a term rarer than any seen, from a power law fitted to the largest ones (Hill's estimate).

    With a heavy tail, a sample that missed the largest values has both a low mean and a low variance.
    """
    tail = math.isqrt(len(terms))
    largest = np.sort(terms, axis=0)[-tail - 1 :] + np.finfo(float).tiny
    exponent = np.mean(np.log(largest[1:]) - np.log(largest[0]), axis=0)
    return largest[0] * (tail * _MISSED_RARITY) ** np.minimum(exponent, 2)
