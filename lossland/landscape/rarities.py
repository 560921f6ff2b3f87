"""A floor under a sample's variance, from the rare large losses that an anchor's bigger pool has shown.

A sample that met none of them has a mean that is too low and an error that is far too small.
"""

import numpy as np

# Of a pool of M, a sample of n is expected to meet this many of the largest 8M/n values: too few to judge them by.
_TOO_FEW = 8


class Rarities:
    """From an anchor's losses, and their deviations from their strata's means."""

    def __init__(self, losses: np.ndarray, deviations: np.ndarray) -> None:
        self._held_by_largest = np.cumsum(np.sort(deviations**2)[::-1]) / len(losses)
        self._typical = np.median(np.abs(losses))

    def spread(self, losses: np.ndarray) -> np.ndarray:
        """For each column of sampled losses, the variance over examples that it may have missed.

        Where the typical loss is smaller than at the anchor, the rare ones are taken to be smaller alike.
        """
        pool, typical = len(self._held_by_largest), np.median(np.abs(losses), axis=0)
        rare = min(max(1, _TOO_FEW * pool // len(losses)), pool)
        scale = np.divide(typical, self._typical, out=np.ones_like(typical), where=typical < self._typical)
        return scale**2 * self._held_by_largest[rare - 1]
