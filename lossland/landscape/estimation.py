"""The mean of many examples' values from a few of them, with its standard error.

Examples are drawn with known, unequal probabilities. A regression on the strata and on control variates
predicts the examples that were not drawn, and the drawn ones correct that prediction with their
leave-one-out residuals, which keeps a poor regression from biasing the estimate.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy import sparse

# Keeps the regression solvable where two controls are the same, and is far below any real variance.
_RIDGE = 1e-9
# The error allows for one example so extreme that only one sample in eight would have met it. That is a
# calibration: it holds nine errors in ten within two standard errors on the tests' Pareto and lognormal losses.
_MISSED_RARITY = 8
# A tail whose squares fall more slowly than this has no mean, and a steeper fit only reflects its own noise.
_STEEPEST_TAIL = 2


class Population(NamedTuple):
    """The size of each stratum, as its examples' total weight, and what a pool says of the controls.

    That is their means over all examples, the covariance of those means' errors, and their covariance over examples.
    """

    sizes: np.ndarray
    control_means: np.ndarray = np.zeros(0)
    control_error: np.ndarray = np.zeros((0, 0))
    control_spread: np.ndarray = np.zeros((0, 0))


class Drawn(NamedTuple):
    """For each drawn example: its stratum, the chance that it had of being drawn, its controls and its weight."""

    strata: np.ndarray
    chances: np.ndarray
    controls: np.ndarray
    weights: np.ndarray


class Estimate(NamedTuple):
    """One entry for each column of values. `explained` is the variance over examples that controls account for."""

    mean: np.ndarray
    variance: np.ndarray
    explained: np.ndarray


def stratum_means(values: np.ndarray, strata: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
    """Means (strata, columns) of `values` (examples, columns)."""
    weights = np.ones(len(strata)) if weights is None else weights
    membership = sparse.csc_array((weights, strata, np.arange(len(strata) + 1)))
    return membership @ values / np.bincount(strata, weights)[:, None]


def estimate(values: np.ndarray, drawn: Drawn, population: Population) -> Estimate:
    """`values` are (drawn, columns). The variance has two phases: these examples, and the controls' own error."""
    strata, weights, total = drawn.strata, drawn.weights, population.sizes.sum()
    # How much undrawn weight each drawn one stands for. A sure one keeps a trace, so that no stratum is empty.
    stands_for = weights * np.maximum(1 / drawn.chances - 1, 1e-12)
    value_means = stratum_means(values, strata, stands_for)
    control_means = stratum_means(drawn.controls, strata, stands_for)
    y, x = values - value_means[strata], drawn.controls - control_means[strata]

    ridge = _RIDGE * total * np.eye(x.shape[1])
    weighted_x = stands_for[:, None] * x
    solved = weighted_x @ np.linalg.inv(x.T @ weighted_x + ridge)
    slopes = solved.T @ y
    share = stands_for / np.bincount(strata, stands_for)[strata]
    leverage = share + np.sum(solved * x, axis=1)
    left_out = (y - x @ slopes) / np.maximum(1 - leverage, 1e-6)[:, None]

    undrawn = population.sizes - np.bincount(strata, weights)
    undrawn_x = total * population.control_means - population.sizes @ control_means - weights @ x
    predicted = undrawn @ value_means + undrawn_x @ slopes
    mean = (weights @ values + predicted + stands_for @ left_out) / total

    influence = share * undrawn[strata] + solved @ undrawn_x
    variance = sum_with_tail((influence**2 + weights * stands_for)[:, None] * left_out**2)
    # A metric of zeros and ones may have shown only one of them.
    is_binary = np.all((values == 0) | (values == 1), axis=0)
    variance += is_binary * np.mean(stands_for**2 + weights * stands_for)
    inherited = np.sum(slopes * (population.control_error @ slopes), axis=0)
    explained = np.sum(slopes * (population.control_spread @ slopes), axis=0)
    return Estimate(mean, variance / total**2 + inherited, explained)


def sum_with_tail(terms: np.ndarray) -> np.ndarray:
    """Each column's sum, and one term rarer than any seen, from a power law fitted to the largest (Hill 1975).

    With a heavy tail, a sample that missed the largest values has both a low mean and a low variance.
    """
    tail = min(math.isqrt(len(terms)), len(terms) - 1)
    largest = np.partition(terms, -tail - 1, axis=0)[-tail - 1 :] + np.finfo(float).tiny
    threshold = largest[0]
    exponent = np.mean(np.log(largest[1:]) - np.log(threshold), axis=0)
    return terms.sum(axis=0) + threshold * (tail * _MISSED_RARITY) ** np.minimum(exponent, _STEEPEST_TAIL)
