"""The order of one net's units that brings its weights nearest another's (Ainsworth et al. 2023, algorithm 1)."""

from collections.abc import Sequence

import numpy as np
from scipy.optimize import linear_sum_assignment

from ..params.symmetries import Member, Symmetries

_MOST_SWEEPS = 100
# For each part and each of its axes: which position of the second net goes to each place.
Orders = list[list[np.ndarray]]


def reordered(values: np.ndarray, orders: Sequence[np.ndarray]) -> np.ndarray:
    return values[np.ix_(*orders)]


def best_orders(
    symmetries: Symmetries, pairs: Sequence[tuple[np.ndarray, np.ndarray] | None], rng: np.random.Generator
) -> Orders:
    """`pairs` has each part's values in both nets, if it is trained.

    The search improves one group at a time, so it can stall. It is run from the paper's start, the order as it is, and
    from one that does not depend on that order. The second is exact if the nets are copies.
    """
    searches = [_Search(symmetries, pairs), _Search(symmetries, pairs)]
    searches[1].start_from_sorted_weights()
    for search in searches:
        for _ in range(_MOST_SWEEPS):
            changes = [search.improve(symmetries.groups[index]) for index in rng.permutation(len(symmetries.groups))]
            if not any(changes):
                break
    return min(searches, key=_Search.squared_distance).orders


class _Search:
    def __init__(self, symmetries: Symmetries, pairs: Sequence[tuple[np.ndarray, np.ndarray] | None]) -> None:
        self._groups, self._pairs = symmetries.groups, pairs
        self.orders: Orders = [list(map(np.arange, part.entries.shape)) for part in symmetries.parts]

    def squared_distance(self) -> float:
        trained = [(pair, orders) for pair, orders in zip(self._pairs, self.orders, strict=True) if pair]
        return sum(np.sum((first - reordered(second, orders)) ** 2) for (first, second), orders in trained)

    def start_from_sorted_weights(self) -> None:
        """From the input on. A unit's weights to units that are not matched yet are compared as sorted lists."""
        for index, group in enumerate(self._groups):
            waiting = {member.part for later in self._groups[index + 1 :] for member in later}
            parts = [member.part for member in group]
            self.improve(group, waiting | {part for part in parts if parts.count(part) > 1})

    def improve(self, group: Sequence[Member], as_sorted: set[int] | None = None) -> bool:
        """Give this group its best order while the others keep theirs. False if it had that."""
        units = len(group[0].positions)
        distances = np.zeros((units, units))
        for part, axis, positions in group:
            if (pair := self._pairs[part]) is not None:
                both = pair[0], reordered(pair[1], self.orders[part])
                first, second = (np.moveaxis(values, axis, 0)[positions].reshape(units, -1) for values in both)
                if as_sorted and part in as_sorted:
                    first, second = np.sort(first), np.sort(second)
                # Distances, and not the paper's inner products, in which nearly dead units would be rounded away.
                distances += np.sum(first**2, 1)[:, None] + np.sum(second**2, 1) - 2 * first @ second.T
        best = linear_sum_assignment(distances)[1]
        if distances[np.arange(units), best].sum() >= distances.trace() - 1e-12 * abs(distances.trace()):
            return False
        for part, axis, positions in group:
            self.orders[part][axis][positions] = self.orders[part][axis][positions[best]]
        return True
