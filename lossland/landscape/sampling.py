"""Sampled surfaces: which points become anchors, and when a point has had enough examples.

An anchor is a point evaluated on every example. Its losses tell its neighbours which examples are hard,
and serve them as control variates. Points go in three stages (the origin, a coarse lattice, the rest),
and each uses only the anchors of earlier stages, so the result does not depend on timing or on resuming.
"""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ..errors import LosslandError
from .estimation import SURE_PER_STRATUM, Draw, estimate, stratified_lots, stratum_means
from .grids import Grid

MAX_ANCHOR_BYTES = 2**28
_MAX_LATTICE_SIDE = 11
_MIN_LATTICE_STRIDE = 4
_MIN_POINTS_FOR_ANCHORS = 4
_PILOT = 96
_PILOT_WITHOUT_ANCHORS = 4096
_CONTROLS, _CONTROL_REACH = 8, 2.0
_GUIDES, _GUIDE_REACH = 4, 1.0
_SAVED_BY_AN_ANCHOR = 0.7
# Of the largest 8N/n values, a sample of n often sees too few to judge their variance.
_MISSABLE = 8


class Sample(NamedTuple):
    """One entry a metric. `losses` holds every example's loss at a new anchor, and is otherwise empty."""

    mean: np.ndarray
    stderr: np.ndarray
    examples: int
    losses: np.ndarray


def check_tolerances(rtol: float | None, atol: float | None) -> None:
    for name, value in (("rtol", rtol), ("atol", atol)):
        if value is not None and not 0 <= value < math.inf:
            raise LosslandError(f"{name} must be zero or positive, and finite; got {value}")


class Sampler:
    """The plan for one grid and one data set. Sample sizes are multiples of `step`."""

    def __init__(
        self, grid: Grid, size: int, strata: ArrayLike | None, seed: ArrayLike, rtol: float, atol: float, step: int
    ) -> None:
        self.grid, self.size, self.rtol, self.atol, self.step = grid, size, rtol, atol, step
        self.strata = _as_strata(strata, size)
        # One draw serves every point, so that neighbours err alike and the picture has no false grain.
        self._lots = stratified_lots(self.strata, np.random.default_rng(np.asarray(seed, np.uint32)))
        order = grid.coarse_to_fine()
        self._lattice, self._spacing = self._plan_lattice()
        anchored = grid.size >= _MIN_POINTS_FOR_ANCHORS
        self._origin = int(order[0]) if anchored else None
        on_lattice = np.isin(order[1:], self._lattice)
        self.stages = [order[:1], order[1:][on_lattice], order[1:][~on_lattice]] if anchored else [order]
        pilot = _PILOT if anchored else max(_PILOT, min(_PILOT_WITHOUT_ANCHORS, size // 4))
        self._pilot = max(pilot, (SURE_PER_STRATUM + 1) * (self.strata.max() + 1))

    def _plan_lattice(self) -> tuple[np.ndarray, np.ndarray]:
        affordable = max(MAX_ANCHOR_BYTES // (4 * self.size) - 1, 1) ** (1 / len(self.grid.shape))
        lines, spacing = [], []
        for values, centre in zip(self.grid.coords.values(), self.grid.centre(), strict=True):
            count = min(_MAX_LATTICE_SIDE, (len(values) - 1) // _MIN_LATTICE_STRIDE + 1, int(affordable))
            lines.append(np.linspace(0, len(values) - 1, count).round().astype(int) if count > 1 else [centre])
            spacing.append(np.ptp(values) / max(count - 1, 1) or 1.0)
        return np.ravel_multi_index(np.meshgrid(*lines), self.grid.shape).ravel(), np.array(spacing[::-1])

    def sample(
        self, point: int, values_of: Callable[[np.ndarray], np.ndarray], anchors: Mapping[int, np.ndarray]
    ) -> Sample:
        """Evaluate `values_of(examples) -> (examples, metrics)` until the first metric is known well enough."""
        may_anchor = self._origin is not None and (point == self._origin or point in self._lattice)
        if may_anchor:
            anchors = {known: losses for known, losses in anchors.items() if known == self._origin}
        controls, weights = self._guidance(point, anchors)
        draw = Draw(self.strata, self._lots, weights)
        worth_anchoring = self.size * len(self._lattice) / (_SAVED_BY_AN_ANCHOR * self.grid.size)
        parts: list[np.ndarray] = []
        count, wanted = 0, float(self.size if point == self._origin else self._pilot)
        while True:
            previous, count = count, min(self.size, math.ceil(wanted / self.step) * self.step)
            parts.append(values_of(draw.order[previous:count]))
            values = np.concatenate(parts)
            # One NaN or infinite loss settles the mean.
            if count == self.size or not np.isfinite(values[:, 0]).all():
                return _settled(values, draw.order, self.size, may_anchor)
            with np.errstate(invalid="ignore"):
                found = estimate(values, draw.order[:count], draw.probabilities(count), self.strata, controls)
            mean = np.clip(found.mean, values.min(0), values.max(0))
            variance = found.variance.copy()
            if self._origin is not None and self._origin in anchors:
                tail = self._tail_variance(anchors[self._origin], values[:, 0], draw.order[:count])
                variance[0] = max(variance[0], (tail - found.explained[0]) * (1 / count - 1 / self.size))
            allowed = (self.atol + self.rtol * abs(mean[0])) ** 2
            # In a basin a few large losses make the mean, and only an anchor shows which they are.
            in_basin = may_anchor and 3 * np.median(np.abs(values[:, 0])) < abs(mean[0])
            if variance[0] <= allowed and allowed > 0 and not in_basin:
                return Sample(mean, np.sqrt(variance), count, np.empty(0))
            needed = 1 / ((1 / count - 1 / self.size) * allowed / max(variance[0], 1e-300) + 1 / self.size)
            promoted = in_basin or (may_anchor and count > self._pilot and needed > worth_anchoring)
            wanted = self.size if promoted else max(count + 1, min(1.5 * count, (count + needed) / 2))

    def _guidance(self, point: int, anchors: Mapping[int, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """Control variates from the nearby anchors, and weights that favour the examples they find hard."""
        known = np.array(sorted(anchors), int)
        offsets = (self.grid.position(known) - self.grid.position(point)) / self._spacing
        distances = np.linalg.norm(offsets, axis=-1)
        nearest = np.argsort(distances, kind="stable")[:_CONTROLS]
        nearest = nearest[distances[nearest] <= _CONTROL_REACH]
        losses = np.array([anchors[anchor] for anchor in known[nearest]], float).reshape(-1, self.size).T
        guides = losses[:, : min(_GUIDES, np.sum(distances <= _GUIDE_REACH))].sum(1)
        hardness = np.abs(guides - np.quantile(guides, 0.1))
        weights = 0.3 + np.sqrt(hardness / (hardness.mean() or 1.0))
        spread = losses.std(0)
        return losses[:, spread > 0] / spread[spread > 0], weights

    def _tail_variance(self, origin: np.ndarray, seen: np.ndarray, drawn: np.ndarray) -> float:
        """The variance held, at the origin, by values so rare that this sample may have seen too few."""
        residuals = origin - stratum_means(origin[:, None], self.strata)[self.strata, 0]
        rare = max(1, _MISSABLE * self.size // len(drawn))
        here, there = np.median(np.abs(seen)), np.median(np.abs(origin[drawn]))
        scale = here / there if here < there else 1.0
        return float(scale**2 * np.partition(residuals**2, -rare)[-rare:].sum() / self.size)


def _settled(values: np.ndarray, order: np.ndarray, size: int, may_anchor: bool) -> Sample:
    with np.errstate(invalid="ignore"):
        mean = values.mean(0)
    if len(values) < size:
        mean[1:] = np.nan
    losses = np.empty(0, np.float32)
    if may_anchor and np.isfinite(mean[0]):
        losses = values[np.argsort(order), 0].astype(np.float32)
    return Sample(mean, np.where(np.isfinite(mean), 0.0, np.nan), len(values), losses)


def _as_strata(strata: ArrayLike | None, size: int) -> np.ndarray:
    if strata is None:
        return np.zeros(size, int)
    if np.shape(strata) not in ((size,), (size, 1)):
        raise LosslandError(f"strata needs one label an example, ({size},); got shape {np.shape(strata)}")
    _, labels, counts = np.unique(np.ravel(strata), return_inverse=True, return_counts=True)
    # A stratum too small to sample from would be evaluated whole, so those share one.
    return np.unique(np.where(counts[labels] < 4 * SURE_PER_STRATUM, -1, labels), return_inverse=True)[1]
