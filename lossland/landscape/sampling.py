"""When a point has had enough examples.

The points of a coarse lattice are anchors. Each takes a pool: a first part of one common order of the examples,
whose size follows from the tolerance and not from the data. A cell's points then draw from its corners' pool, with
the corners' losses as control variates. No result depends on timing, on resuming, or on which points go together.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from statistics import fmean
from typing import NamedTuple, Self

import numpy as np

from ..errors import LosslandError
from .draws import SURE_PER_STRATUM, CommonDraw, Draw, GuidedDraw
from .estimation import sum_with_tail
from .lattice import Cell, Lattice
from .rarities import Rarities

MAX_POOL_BYTES = 2**28
# A dozen examples for each slope of the regression, by the usual rule of ten or more.
_PILOT, _MOST_CONTROLS = 96, 8
# The variance of a loss with a kurtosis of 60, as at a basin's rim, is then known to a quarter.
_ANCHOR_PILOT = 1024
# The origin's pool. It meets a loss that one example in ten thousand has 19 times in 20.
_SCOUT_POOL = 30_000
# With fewer points that pool would be most of the work, so each takes a larger pilot instead.
_LEAST_POINTS_FOR_SCOUT, _LONE_PILOT = 4, 4096
# A pool is this many times what a point would need alone. In two-phase sampling (Cochran 1977, chapter 12) that
# costs least where r = 24 points share an anchor that leaves u = 10% of their variance: 1 - u + sqrt(r u (1 - u)).
_POOL_PER_NEED = 2.4
# Sizes are this far apart, so that a sample is on average 5% larger than it need be.
_RUNG = 1.1

# Each anchor's losses along the common order.
Pools = Mapping[int, np.ndarray]
# (which of the points, their examples so far, the examples to add) -> each point's values (examples, metrics)
Evaluate = Callable[[np.ndarray, int, np.ndarray], Iterable[np.ndarray]]


class Tolerance(NamedTuple):
    rtol: float
    atol: float

    @classmethod
    def given(cls, rtol: float | None, atol: float | None) -> Self | None:
        """None asks for an exact result."""
        for name, value in (("rtol", rtol), ("atol", atol)):
            if value is not None and not 0 <= value < math.inf:
                raise LosslandError(f"{name} must be zero or positive, and finite; got {value}")
        return None if rtol is None and atol is None else cls(rtol or 0.0, atol or 0.0)

    def variance(self, mean: float) -> float:
        return (self.atol + self.rtol * abs(mean)) ** 2


class Sample(NamedTuple):
    """A point's mean and standard error of each metric, and its `values` (examples, metrics) in the order drawn."""

    mean: np.ndarray
    stderr: np.ndarray
    values: np.ndarray


class Design(NamedTuple):
    """How some points are sampled: in which order, and mindful of which anchors' rare losses."""

    draw: Draw
    pilot: int
    rarities: Sequence[Rarities] = ()


class Sampler:
    """The plan for one lattice and one data set. Sample sizes are multiples of `step`."""

    def __init__(self, lattice: Lattice, common: CommonDraw, tolerance: Tolerance, step: int, metrics: int = 1) -> None:
        self.lattice, self.common, self.tolerance, self.step = lattice, common, tolerance, step
        self.size = common.size
        self._pilot = max(_PILOT, (SURE_PER_STRATUM + 1) * len(common.sizes))
        has_scout = lattice.points >= _LEAST_POINTS_FOR_SCOUT
        self._scouts = lattice.anchors[:1].tolist() if has_scout else []
        self._anchor_pilot = max(self._pilot, min(_ANCHOR_PILOT if has_scout else _LONE_PILOT, self.size // 4))
        self.largest_pool = max(MAX_POOL_BYTES // (4 * metrics * len(lattice.anchors)), self._anchor_pilot)

    def pilots(self, anchors: np.ndarray, evaluate: Evaluate) -> list[Sample]:
        """First, each anchor goes as far as its own tolerance asks, and the origin far enough to see rare losses."""
        least = [min(_SCOUT_POOL, self.largest_pool) if point in self._scouts else 0 for point in anchors]
        return self._in_rounds(Design(self.common, self._anchor_pilot), least, evaluate, self.largest_pool)

    def design_of_anchors(self, pilots: Pools) -> Design:
        return Design(self.common, self._anchor_pilot, self._rarities(_finite(self._scouts, pilots)))

    def plan(self, pilots: Pools) -> tuple[Design, dict[int, int]]:
        """How anchors go on, and the least pool of each: one whose error leaves room for every cell that it bounds."""
        design = self.design_of_anchors(pilots)
        needs = {point: self._need(losses, design) for point, losses in pilots.items()}
        least = {point: len(losses) for point, losses in pilots.items()}
        for cell in self.lattice.cells:
            need = max(fmean(needs[corner] for corner in cell.corners), 1)
            pool = min(math.ceil(_POOL_PER_NEED / (1 / need + 1 / self.size)), self.largest_pool)
            least |= {corner: max(least[corner], pool) for corner in cell.corners}
        return design, least

    def _need(self, losses: np.ndarray, design: Design) -> float:
        """How many examples of endless data an anchor with these losses would need."""
        if not np.isfinite(losses).all():
            return 0.0
        column = losses.astype(float)[:, None]
        seen = sum_with_tail(self.common.deviations(column) ** 2) / len(column)
        spread = np.max([seen, *(rarities.spread(column) for rarities in design.rarities)])
        allowed = self.tolerance.variance(self.common.estimate(column).mean.item())
        return spread / allowed if allowed else math.inf

    def _rarities(self, pools: Iterable[np.ndarray]) -> list[Rarities]:
        return [Rarities(losses, self.common.deviations(losses.astype(float)[:, None])[:, 0]) for losses in pools]

    def design_for(self, cell: Cell, pools: Pools, anchors: Design) -> Design:
        """A cell's pool is the least of its corners'. `anchors` is the design that `plan` gave."""
        corners = _finite(cell.corners, pools)
        if not corners:
            return anchors
        size = min(map(len, corners))
        others = [losses for losses in _finite(cell.around, pools) if len(losses) >= size]
        controls = [losses[:size] for losses in corners + others][:_MOST_CONTROLS]
        draw = GuidedDraw(self.common, np.stack(controls, axis=1, dtype=float))
        return Design(draw, self._pilot, [*anchors.rarities, *self._rarities(corners)])

    def sample(self, design: Design, least: Sequence[int], evaluate: Evaluate) -> list[Sample]:
        """A point for each entry of `least`, on that many examples or more."""
        return self._in_rounds(design, least, evaluate, self.size)

    def _in_rounds(self, design: Design, least: Sequence[int], evaluate: Evaluate, most: int) -> list[Sample]:
        """In a round, all points that are still open get the same next examples."""
        due = {point: self._rung(max(wanted, design.pilot)) for point, wanted in enumerate(least)}
        parts: dict[int, list[np.ndarray]] = {point: [] for point in due}
        samples, count = {}, 0
        while due:
            had, count = count, min(due.values())
            examples = design.draw.examples(had, count)
            for point, part in zip(due, evaluate(np.array(list(due)), had, examples), strict=True):
                parts[point].append(part)
            judged = [point for point in due if due[point] == count]
            values = np.stack([np.concatenate(parts[point]) for point in judged], axis=1)
            for point, sample in zip(judged, self._samples(design, values), strict=True):
                wanted = self._wanted(sample)
                if wanted is None or count >= most:
                    samples[point] = sample
                    del due[point], parts[point]
                else:
                    due[point] = self._rung(min(wanted, most))
        return [samples[point] for point in range(len(least))]

    def _samples(self, design: Design, values: np.ndarray) -> list[Sample]:
        """From `values` (examples, points, metrics). One NaN or infinite loss settles a mean."""
        count, wide = len(values), values.astype(float)
        with np.errstate(invalid="ignore", over="ignore"):
            mean = np.average(wide, axis=0, weights=design.draw.weights_of(count))
            variance, explained, finite = np.zeros_like(mean), np.zeros_like(mean), np.isfinite(mean)
            if count < self.size:
                known = wide[:, finite]
                estimated, variance[finite], explained[finite] = design.draw.estimate(known)
                mean[finite] = np.clip(estimated, known.min(axis=0), known.max(axis=0))
                mean[~finite[:, 0], 1:] = np.nan
                for rarities in design.rarities:
                    unexplained = rarities.spread(wide[:, :, 0]) - explained[:, 0]
                    variance[:, 0] = np.maximum(variance[:, 0], unexplained * (1 / count - 1 / self.size))
            stderr = np.where(np.isfinite(mean), np.sqrt(variance), np.nan)
        return [Sample(mean[point], stderr[point], values[:, point]) for point in range(len(mean))]

    def _wanted(self, sample: Sample) -> float | None:
        """The size at which to judge this sample again, if it is not good enough."""
        count, variance = len(sample.values), sample.stderr[0] ** 2
        if count == self.size or not np.isfinite(sample.mean[0]):
            return None
        allowed = self.tolerance.variance(sample.mean[0])
        if allowed == 0:
            return self.size if self.tolerance == (0, 0) else 2 * count
        if variance <= allowed:
            return None
        needed = 1 / ((1 / count - 1 / self.size) * allowed / variance + 1 / self.size)
        # Half of the way, and at most twice as many: the need is itself an estimate.
        return max(count + 1, min(2 * count, (count + needed) / 2))

    def _rung(self, wanted: float) -> int:
        """The next size on a ladder that all points share, so that a few rounds serve many."""
        steps, rung = math.ceil(wanted / self.step), 1
        while rung < steps:
            rung = math.ceil(rung * _RUNG)
        return min(rung * self.step, self.size)


def _finite(anchors: Iterable[int], pools: Pools) -> list[np.ndarray]:
    """The losses of those of these anchors that did not diverge."""
    return [pools[point] for point in anchors if np.isfinite(pools[point]).all()]
