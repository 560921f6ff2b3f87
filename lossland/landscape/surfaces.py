"""The loss over a line or a plane in parameter space."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import xarray as xr
from jax import Array
from numpy.typing import ArrayLike

from ..engine.batches import Data
from ..engine.losses import Loss, Model
from ..engine.placement import Device
from ..engine.problem import Problem, open_problem
from ..engine.workers import Precision
from ..errors import FilePath, LosslandError, LosslandWarning, check_counts
from ..params.layout import Axes
from ..params.trees import PyTree
from ..store.results import as_json, provenance
from .charts import Slice, slice_through
from .exact import Exact
from .grids import Coordinates, Grid
from .mover import Mover
from .refinement import check_can_refine, refinements
from .reuse import with_points_of
from .sampled import Request, Sampled
from .sampling import Tolerance
from .scan import Finding, Refine, fingerprint_of, scan
from .states import state_at_origin


def surface(
    loss: Loss,
    params: PyTree,
    data: Data,
    directions: Sequence[PyTree],
    *,
    x: Coordinates,
    y: Coordinates | None = None,
    state: PyTree = None,
    axes: Axes | None = None,
    batch_size: int | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    strata: ArrayLike | None = None,
    key: Array | None = None,
    reuse: xr.Dataset | None = None,
    refine: int = 0,
    out: FilePath | None = None,
    overwrite: bool = False,
    precision: Precision = "highest",
    devices: Sequence[Device] | None = None,
    progress: bool = True,
    notes: Mapping[str, object] | None = None,
) -> xr.Dataset:
    """The loss on all of `data` at `params + x*dx + y*dy`, with dims ("y", "x"), or ("x",) without `y`.

    `loss(params, batch)`, or `loss(params, batch, state)` if `state` is given, returns the batch's mean, one
    value an example, or a dict of either with the key "loss". The key "sample_weight" weighs the examples. `data` is
    a pytree of arrays that share their first axis, or a function that returns an iterator of batches. Any other
    loss needs a `batch_size` that holds all the data, or `data=None`.

    A direction that is filter-normalised along other axes than the loss has is refused, unless `axes` states them
    as for `random_directions`.

    Without tolerances the result is exact, and costs one pass over the data per point. With `rtol` or `atol`,
    each point gets examples until its standard error, `loss_stderr`, is at most `atol + rtol*|loss|`;
    `strata` (such as the labels) saves more, and `key` chooses the sample. `examples` counts the examples
    evaluated at each point, and is 0 where a point is not computed.

    `reuse` takes every point of an earlier result that lies on this grid and is exact enough, so zooming in computes
    only the new ones. `refine` is a budget of further points, which go where neighbours predict the loss worst. They
    are "added_x", "added_y", "added_loss" and so on, and plots show them.

    With `out`, work is saved as it goes and the same call continues it; another run's file is refused.
    `overwrite` starts afresh. `notes` go into the result's settings.

    >>> sampled = ll.surface(loss, params, data, directions, x=axis, y=axis, rtol=0.05, strata=data[1])
    >>> sampled["loss"].shape, sampled["loss_stderr"].shape
    ((5, 5), (5, 5))
    """
    grid, tolerance = Grid(x, y), Tolerance.given(rtol, atol)
    if tolerance is not None and callable(data):
        raise LosslandError("sampling needs random access: pass the data as arrays, not as an iterator")
    check_counts(0, refine=refine)
    if refine:
        check_can_refine(grid)
    model = Model(loss, params, state_at_origin(state, params))
    with open_problem(model, data, batch_size, precision, devices) as problem:
        cut = slice_through(problem, directions, state, len(grid.dims), axes)
        if taken := {"x", "y", "examples"} & set(problem.names):
            raise LosslandError(f"a metric cannot be called {taken.pop()!r}: the result uses that name")
        request = None if tolerance is None else Request.of(problem, tolerance, strata, key, batch_size)
        mover = Mover(problem, cut.chart, grid)
        method = _method(problem, mover, grid, request)
        sampling = request.settings if request else {"rtol": None, "atol": None}
        blank = grid.blank(method.variables, _attributes(problem, cut, grid, sampling, notes or {}))
        if reuse is not None:
            blank = with_points_of(reuse, blank, problem, cut.chart, tolerance)

        def on(fine: Grid) -> Callable[[np.ndarray], Iterator[Finding]]:
            return _method(problem, Mover(problem, cut.chart, fine), fine, request).at

        more = Refine(refine, partial(refinements, grid=grid, compute=on, budget=refine)) if refine else None
        result = scan(method, blank, problem, mover, grid, out=out, overwrite=overwrite, progress=progress, refine=more)
    diverged = int(np.sum(~np.isfinite(result["loss"].values)))
    if diverged:
        message = f"the loss is NaN or infinite at {diverged} of {grid.size} points"
        warnings.warn(message, LosslandWarning, stacklevel=2)
    return result


def _method(problem: Problem, mover: Mover, grid: Grid, request: Request | None) -> Exact | Sampled:
    if request is None or problem.data.unpack:
        return Exact(problem, mover, grid, with_errors=request is not None)
    return Sampled(problem, mover, grid, request)


def _attributes(
    problem: Problem, cut: Slice, grid: Grid, method: Mapping[str, object], notes: Mapping[str, object]
) -> dict[str, Any]:
    settings = {"batch_size": problem.examples_per_batch, "data_size": problem.data.examples, **cut.settings}
    fingerprint = {**fingerprint_of(problem, cut, grid), **method, "the loss function's metrics": problem.names}
    attributes = provenance("surface", {**notes, **settings, **method}, problem.precision)
    return attributes | {"fingerprint": as_json(fingerprint)}
