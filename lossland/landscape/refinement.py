"""Adding points to a finished grid where its neighbours predict it worst.

A cell is split in four, or a curve's in two, by computing the points halfway between its corners.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import xarray as xr
from numpy.lib.stride_tricks import sliding_window_view

from ..errors import LosslandError
from ..store import refined
from ..store.refined import ADDED
from .grids import MAX_POINTS, Grid
from .scan import Finding

# For a fine grid, the function that computes some of its points.
Compute = Callable[[Grid], Callable[[np.ndarray], Iterable[Finding]]]
# Each round's choice rests on all earlier points. It adds this share of them, or at least enough to fill the workers.
_SHARE_PER_ROUND, _LEAST_PER_ROUND = 0.2, 24


def check_can_refine(grid: Grid) -> None:
    if min(grid.shape) < 3 or any((np.diff(values) <= 0).any() for values in grid.coords.values()):
        raise LosslandError("refine needs three or more points on each axis, in rising order")
    if not _halvings(grid):
        raise LosslandError("the grid is too large to refine; zoom into a part of it with reuse=")


def _halvings(grid: Grid) -> int:
    fitting = int(math.log2(MAX_POINTS / grid.size) / len(grid.shape))
    return min(fitting, refined.MOST_HALVINGS)


def refinements(result: xr.Dataset, grid: Grid, compute: Compute, budget: int) -> Iterator[xr.Dataset]:
    """The result after each round, until it has `budget` added points or no cell is left to split."""
    halvings = _halvings(grid)
    axes = {dim: refined.halved(values, halvings) for dim, values in grid.coords.items()}
    fine = Grid(axes["x"], axes.get("y"))
    at = compute(fine)
    while (had := result.sizes.get(ADDED, 0)) < budget:
        count = min(budget - had, max(_LEAST_PER_ROUND, int(_SHARE_PER_ROUND * had)))
        if not len(points := _worst_predicted(result, grid.dims, halvings, count)):
            return
        findings = sorted(at(points), key=lambda finding: finding.points[0])
        positions = fine.position(np.concatenate([finding.points for finding in findings]))
        values = {
            name: np.concatenate([np.asarray(one.values[name]) for one in findings]) for name in findings[0].values
        }
        yield (result := refined.with_added(result, values | dict(zip("xy", positions.T, strict=False))))


def _worst_predicted(result: xr.Dataset, dims: tuple[str, ...], halvings: int, count: int) -> np.ndarray:
    """The numbers, on the fine grid, of up to `count` points that split the worst cells."""
    losses, known = refined.on_fine_grid(result, "loss", dims, halvings)
    heights = _heights(losses, result["loss"].values)
    noise = np.zeros_like(losses)
    if "loss_stderr" in result:
        errors = refined.on_fine_grid(result, "loss_stderr", dims, halvings)[0]
        noise = np.nan_to_num(_heights(losses + 2 * errors, result["loss"].values) - heights)
    heights = refined.interpolated(heights, known, halvings)
    cells = [_open_cells(heights, noise, known, 2**level) for level in range(halvings, 0, -1)]
    priorities, corners, sizes = (np.concatenate(parts) for parts in zip(*cells, strict=True))
    steps, chosen = np.array(list(itertools.product(range(3), repeat=len(dims)))), dict[int, None]()
    for cell in np.argsort(-priorities, kind="stable"):
        if len(chosen) >= count:
            break
        points = np.ravel_multi_index(tuple((corners[cell] + steps * sizes[cell] // 2).T), known.shape)
        chosen |= dict.fromkeys(points[~known.flat[points]].tolist())
    return np.sort(np.array(list(chosen)[:count], int))


def _heights(losses: np.ndarray, on_grid: np.ndarray) -> np.ndarray:
    """Errors count as they show: on a log scale from just below the least loss, within the range that a picture has."""
    finite = on_grid[np.isfinite(on_grid)]
    least, typical = np.quantile(finite, [0, 0.5]) if finite.size else (0, 0)
    spread = (typical - least) or np.ptp(finite if finite.size else [0]) or 1
    rises = np.clip((losses - least) / spread, -0.05, 10)
    return np.where(np.isfinite(losses), np.log(0.1 + rises), np.nan)


def _open_cells(
    heights: np.ndarray, noise: np.ndarray, known: np.ndarray, size: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The cells of this size that are not yet split, and seem to need it: priority, first corner and size."""
    rank = heights.ndim
    whole, half = ((slice(None, None, stride),) * rank for stride in (size, size // 2))
    misses = np.zeros_like(heights[whole])
    for axis in range(rank):
        bends = np.abs(np.diff(heights[whole], 2, axis)) / 2
        misses = np.fmax(misses, np.pad(bends, [(int(other == axis),) * 2 for other in range(rank)], mode="edge"))
    within = tuple(range(rank, 2 * rank))
    worst = sliding_window_view(misses - noise[whole], (2,) * rank).max(axis=within)
    exists = sliding_window_view(known[whole] & np.isfinite(heights[whole]), (2,) * rank).all(axis=within)
    is_split = sliding_window_view(known[half], (3,) * rank)[(slice(None, None, 2),) * rank].all(axis=within)
    is_open = exists & ~is_split & (worst > 1e-5)
    # Between the largest error and the mean square one, which would take the size to the powers 0 and 1.
    return worst[is_open] * size**0.5, np.argwhere(is_open) * size, np.full(is_open.sum(), size)
