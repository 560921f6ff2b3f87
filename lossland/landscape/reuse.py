"""Taking the points of an earlier result into a new one."""

import json

import numpy as np
import xarray as xr

from ..engine.problem import Problem
from ..errors import LosslandError
from ..store import refined
from .charts import Chart
from .grids import Grid
from .mover import Mover
from .sampling import Tolerance
from .scan import recomputed_points_agree

_MUST_BE_THE_SAME = ("weights", "state", "directions", "data", "precision", "the loss function's metrics")


def with_points_of(
    earlier: xr.Dataset, blank: xr.Dataset, problem: Problem, chart: Chart, tolerance: Tolerance | None
) -> xr.Dataset:
    """`blank` with each point that lies on its grid and is exact enough. On the same grid, added points stay."""
    _check_same_surface(earlier, blank, problem, chart)
    dims = tuple(map(str, blank["loss"].dims))
    points = refined.points_of(earlier, dims)
    no_error = np.where(np.isfinite(points["loss"]), 0.0, np.nan)
    points = {name: no_error for name in map(str, blank) if name.endswith("_stderr")} | points
    usable = points["examples"] == problem.data.examples
    if tolerance is not None:
        allowed = tolerance.atol + tolerance.rtol * np.abs(points["loss"])
        usable |= (points["examples"] > 0) & ~(points["loss_stderr"] > allowed)
    places, are_on_it = zip(*(refined.matches(blank[dim].values, points[dim]) for dim in dims), strict=True)
    on_grid = np.all(are_on_it, axis=0)
    for name in map(str, blank):
        blank[name].values[tuple(place[usable & on_grid] for place in places)] = points[name][usable & on_grid]
    if all(np.array_equal(blank[dim], earlier[dim]) for dim in dims) and (usable & ~on_grid).any():
        return refined.with_added(blank, {name: points[name][usable & ~on_grid] for name in (*map(str, blank), *dims)})
    return blank


def _check_same_surface(earlier: xr.Dataset, blank: xr.Dataset, problem: Problem, chart: Chart) -> None:
    if earlier.attrs.get("kind") != "surface" or "fingerprint" not in earlier.attrs:
        raise LosslandError("reuse needs a result of lossland's surface, with its attributes")
    theirs, ours = (json.loads(result.attrs["fingerprint"]) for result in (earlier, blank))
    changed = [name for name in _MUST_BE_THE_SAME if theirs[name] != ours[name]]
    if not changed and not _has_same_loss(earlier, problem, chart):
        changed = ["the loss function"]
    if changed:
        raise LosslandError(f"the result to reuse is of another surface (changed: {', '.join(changed)}); leave it out")


def _has_same_loss(earlier: xr.Dataset, problem: Problem, chart: Chart) -> bool:
    digests, labelled = json.loads(earlier.attrs.get("loss_digests", "{}")), problem.loss_digest()
    if labelled is not None and labelled[0] in digests:
        return bool(digests[labelled[0]] == labelled[1])
    if not (earlier["examples"] == problem.data.examples).any():
        raise LosslandError("the result to reuse has no hash to compare and no exact point to check; leave it out")
    grid = Grid(earlier["x"].values, earlier["y"].values if "y" in earlier.dims else None)
    return recomputed_points_agree(earlier, problem, Mover(problem, chart, grid), grid)
