"""Which positions of which arrays are the same hidden unit.

Each position along an axis gets a number. Operations tie numbers together, and FIXED is that of all positions whose
order the data sets, such as pixels and classes.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

FIXED = 0
# The numbers along an axis. None if the array is the same all along it, so that any order suits it.
Ids = np.ndarray | None


def fixed(size: int) -> np.ndarray:
    return np.full(size, FIXED)


def may_move(ids: Ids) -> bool:
    return ids is not None and bool((ids != FIXED).any())


class Doubt(NamedTuple):
    """Units that cannot be followed. It counts only if each of the `conditions` holds a unit that is not fixed."""

    ids: np.ndarray
    reason: str
    conditions: Sequence[np.ndarray]


class Ties:
    """All that a program says about its numbers."""

    def __init__(self) -> None:
        self._count = FIXED + 1
        self._pairs = [np.zeros((2, 1), int)]
        self._places: list[np.ndarray] = []
        self.doubts: list[Doubt] = []

    def fresh(self, size: int) -> np.ndarray:
        self._count += size
        return np.arange(self._count - size, self._count)

    def tie(self, axes: Sequence[Ids]) -> Ids:
        """These axes must have one order. Gives their numbers."""
        known = [ids for ids in axes if ids is not None]
        self._pairs += [np.stack([known[0], ids]) for ids in known[1:] if ids is not known[0]]
        return np.min(known, axis=0) if len(known) > 1 else next(iter(known), None)

    def fix(self, ids: Ids) -> None:
        if ids is not None and may_move(ids):
            self.tie([ids, fixed(len(ids))])

    def doubt(self, axes: Sequence[Ids], reason: str, conditions: Sequence[Ids] = ()) -> None:
        given = [ids for ids in conditions if ids is not None]
        self.doubts += [Doubt(ids, reason, given) for ids in axes if ids is not None and may_move(ids)]

    def doubtful(self, size: int, reason: str) -> np.ndarray:
        """Numbers for an axis whose order matters, though the data has not set it."""
        ids = self.fresh(size)
        self.doubt([ids], reason)
        self.set_apart(ids)
        return ids

    def set_apart(self, ids: Ids) -> None:
        """These units can change places with each other, but not with any that are not here."""
        if ids is not None and may_move(ids):
            self._places.append(ids)

    def solved(self) -> tuple[np.ndarray, np.ndarray]:
        """For each number its unit, and for each unit its group: those units that stand in all the same places."""
        pairs = np.concatenate(self._pairs, axis=1)
        graph = coo_array((np.ones(pairs.shape[1], bool), tuple(pairs)), shape=(self._count,) * 2)
        count, units = connected_components(graph, directed=False)
        groups = np.zeros(count, int)
        for number, ids in enumerate(self._places):
            present, times = np.unique(units[ids], return_counts=True)
            # Units stay together only if they were together, and are here equally often.
            parts = np.unique(np.stack([groups[present], times]), axis=1, return_inverse=True)[1]
            groups[present] = 1 + number * count + parts.ravel()
        return units, groups
