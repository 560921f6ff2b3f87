"""Li et al.'s map of non-convexity: the Hessian's extreme eigenvalues at each point of a plane."""

import warnings
from collections.abc import Iterator, Mapping, Sequence

import jax
import numpy as np
import xarray as xr
from jax import Array

from ..engine.batches import Data
from ..engine.losses import Loss, Model
from ..engine.memory import out_of_memory_means
from ..engine.placement import Device
from ..engine.problem import Problem, open_problem
from ..engine.workers import Precision
from ..errors import FilePath, LosslandWarning, check_at_least, check_counts
from ..landscape.charts import slice_through
from ..landscape.grids import Coordinates, Grid
from ..landscape.mover import Mover
from ..landscape.scan import Finding, Stage, fingerprint_of, pending, scan
from ..landscape.states import state_at_origin
from ..params.layout import Axes
from ..params.trees import PyTree
from ..store.results import as_json, provenance
from .hessians import PASSES_A_PRODUCT, USUAL_PRODUCTS, Hessian, NotFinite
from .lanczos import Goal, Search
from .products import Matrix, Select
from .vectors import Vector

# The random part of a warm start, without which an eigenvalue that overtakes the last one would be missed.
# In d dimensions it takes about log2(d) steps to show.
_FRESH_SHARE = 0.3


def curvature_map(
    loss: Loss,
    params: PyTree,
    data: Data,
    directions: Sequence[PyTree],
    *,
    key: Array,
    x: Coordinates,
    y: Coordinates | None = None,
    state: PyTree = None,
    axes: Axes | None = None,
    select: Select = None,
    matrix: Matrix = "hessian",
    tol: float = 1e-3,
    max_products: int = 300,
    batch_size: int | None = None,
    out: FilePath | None = None,
    overwrite: bool = False,
    precision: Precision = "highest",
    devices: Sequence[Device] | None = None,
    progress: bool = True,
    notes: Mapping[str, object] | None = None,
) -> xr.Dataset:
    """The variables "loss", "largest", "smallest" and "ratio" = |smallest / largest| at each point of a grid.

    Arguments are those of `surface` and `spectrum`. Each point starts from its neighbour's eigenvectors, and
    "products" counts its cost. Where the eigenvalues have not converged, all three are NaN. The Gauss-Newton
    matrix of a convex loss has no negative end, so its map has only "loss" and "largest".

    >>> ll.curvature_map(loss, params, data, directions, key=key, x=[0, 1], y=[0, 1])["ratio"].shape
    (2, 2)
    """
    grid, seed = Grid(x, y), np.asarray(jax.random.key_data(key))
    check_at_least(0, tol=tol)
    check_counts(1, max_products=max_products)
    model = Model(loss, params, state_at_origin(state, params))
    with open_problem(model, data, batch_size, precision, devices, spread=True) as problem:
        cut = slice_through(problem, directions, state, len(grid.dims), axes)
        mover, hessian = Mover(problem, cut.chart, grid), Hessian(problem, select, matrix)
        is_whole = matrix == "hessian"
        goal = Goal(
            1, "both" if is_whole else "largest", tol, max_products, min_steps=hessian.space.dimension.bit_length()
        )
        hessian.check_fits(goal)
        settings = {"tol": tol, "max_products": max_products, "key": seed, "parameters": hessian.paths}
        settings |= hessian.settings
        attrs = provenance("curvature map", {**(notes or {}), **settings, **cut.settings}, problem.precision)
        attrs["fingerprint"] = as_json(fingerprint_of(problem, cut, grid) | settings)
        blank = grid.blank(["loss", *goal.end_names, *["ratio"] * is_whole, "products"], attrs)
        for end in goal.end_names:
            blank[end].attrs["long_name"] = f"{end} {'' if is_whole else 'Gauss-Newton '}eigenvalue"
        if is_whole:
            blank["ratio"].attrs["long_name"] = "|smallest / largest eigenvalue|"
        method = _WarmStarted(problem, mover, grid, hessian, goal, seed)
        with out_of_memory_means("take fewer parameters (select)"):
            result = scan(method, blank, problem, mover, grid, out=out, overwrite=overwrite, progress=progress)
    if unknown := int(result["largest"].isnull().sum()):
        message = f"at {unknown} of {grid.size} points the eigenvalues did not converge or are not finite"
        warnings.warn(message, LosslandWarning, stacklevel=2)
    return result


class _WarmStarted:
    """Point by point along a winding path, so that each search starts from a neighbour's eigenvectors."""

    scratch: Sequence[str] = ()
    passes, differentiates = float(USUAL_PRODUCTS * PASSES_A_PRODUCT), True

    def __init__(
        self, problem: Problem, mover: Mover, grid: Grid, hessian: Hessian, goal: Goal, seed: np.ndarray
    ) -> None:
        self._problem, self._mover, self._grid = problem, mover, grid
        self._hessian, self._goal, self._seed = hessian, goal, seed
        self._previous: Vector | None = None

    def probe(self, points: np.ndarray) -> list[float]:
        """A program's hash does not show what only derivatives see."""
        return [self._hessian.fingerprint(self._mover.everywhere(point)) for point in points[:2]]

    def stages(self, result: xr.Dataset) -> Iterator[Stage]:
        winding = np.arange(self._grid.size).reshape(-1, self._grid.shape[-1])
        winding[1::2] = winding[1::2, ::-1]
        left = pending(result, winding.ravel())
        yield Stage("curvature", self._grid.size, self._grid.size - len(left), map(self._at, left))

    def _at(self, point: int) -> Finding:
        weights, space, before = self._mover.everywhere(point), self._hessian.space, self._hessian.products
        values = {"loss": self._problem.means_at(weights)[0], "examples": self._problem.data.examples}
        rng = np.random.default_rng([*self._seed, point])
        search = Search(self._hessian.at(weights), space, self._goal, rng, self._start(rng))
        try:
            while not search.finished:
                search.step()
            self._previous = search.sum_of_vectors()
            if search.converged.all():
                values |= dict(zip(self._goal.end_names, search.values, strict=True))
            if "smallest" in values:
                with np.errstate(invalid="ignore", divide="ignore"):
                    values["ratio"] = abs(values["smallest"] / values["largest"])
        except NotFinite:
            pass
        return Finding(np.array([point]), values | {"products": self._hessian.products - before}, 1)

    def _start(self, rng: np.random.Generator) -> Iterator[Vector]:
        previous, self._previous = self._previous, None
        if previous is not None:
            space = self._hessian.space
            share = _FRESH_SHARE / space.dimension**0.5
            yield [old + share * fresh for old, fresh in zip(previous, space.gaussian(rng), strict=True)]
