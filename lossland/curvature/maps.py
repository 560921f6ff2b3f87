"""Li et al.'s map of non-convexity: the Hessian's extreme eigenvalues at each point of a plane."""

import warnings
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import xarray as xr
from jax import Array

from ..engine.evaluation import Evaluator, Loss
from ..engine.workers import Device, Precision, Workers
from ..errors import FilePath, LosslandWarning, check_at_least
from ..landscape.grids import Coordinates, Grid, Mover
from ..landscape.journal import check_same_loss, journal
from ..params.trees import PyTree
from ..progress import progress_bar
from ..store.results import as_json, provenance
from . import lanczos
from .hessians import Hessian, NotFinite, Select

# The random part of a warm start, without which an eigenvalue that overtakes the last one would be missed.
# In d dimensions it takes about log2(d) steps to show.
_FRESH_SHARE = 0.3


def curvature_map(
    loss: Loss,
    params: PyTree,
    data: Any,
    directions: Sequence[PyTree],
    *,
    key: Array,
    x: Coordinates,
    y: Coordinates | None = None,
    state: PyTree = None,
    select: Select = None,
    tol: float = 1e-3,
    max_products: int = 300,
    batch_size: int | None = None,
    out: FilePath | None = None,
    overwrite: bool = False,
    precision: Precision = "highest",
    devices: Sequence[Device] | None = None,
    progress: bool = True,
) -> xr.Dataset:
    """The variables "loss", "largest", "smallest" and "ratio" = |smallest / largest| at each point of a grid.

    Arguments are those of `surface` and `spectrum`. Each point starts from its neighbour's eigenvectors, and
    "products" counts its cost. Where the eigenvalues have not converged, all three are NaN.
    """
    grid, seed = Grid(x, y), np.asarray(jax.random.key_data(key))
    check_at_least(0, tol=tol)
    check_at_least(1, max_products=max_products)
    winding = np.arange(grid.size).reshape(-1, grid.shape[-1])
    winding[1::2] = winding[1::2, ::-1]
    with Workers(devices, precision) as workers:
        mover = Mover(params, directions, state, grid, workers)
        evaluator = Evaluator(loss, params, data, mover.state, batch_size, workers)
        hessian = Hessian(evaluator, params, select, batch_size)
        settings = {"tol": tol, "max_products": max_products, "key": seed, "parameters": hessian.paths}
        attrs = provenance("curvature map", settings | {"statistics": mover.statistics}, precision)
        attrs["fingerprint"] = as_json(
            mover.fingerprint | settings | {"data": evaluator.data.digest(), "precision": precision}
        )
        blank = grid.blank(["loss", "largest", "smallest", "ratio", "products"], attrs)
        blank["ratio"].attrs["long_name"] = "|smallest / largest eigenvalue|"
        with journal(blank, out, overwrite, workers) as log:
            pending, previous = log.pending(winding.ravel()), np.zeros(hessian.dimension)
            if out is not None:
                check_same_loss(log.result, out, mover, evaluator, winding.ravel())
            with progress_bar("curvature", grid.size, grid.size - len(pending), progress) as advance:
                for point in pending:
                    placed, rng, before = (
                        mover.everywhere(point),
                        np.random.default_rng([*seed, point]),
                        hessian.products,
                    )
                    start = previous + _FRESH_SHARE * rng.normal(size=(1, len(previous))) / np.sqrt(len(previous))
                    values = {
                        "loss": evaluator.shared_mean(evaluator.means, placed)[0],
                        "examples": evaluator.data.size,
                    }
                    try:
                        pairs = lanczos.extreme_eigenpairs(
                            hessian.at(placed),
                            start,
                            rng,
                            tol=tol,
                            floor=hessian.floor,
                            max_products=max_products,
                            min_steps=hessian.dimension.bit_length(),
                        )
                        previous = pairs.vectors.sum(0)
                        values |= _extremes(pairs)
                    except NotFinite:
                        previous = np.zeros_like(previous)
                    log.record(point, values | {"products": hessian.products - before})
                    log.save_if_due()
                    advance(1)
    if unknown := int(log.result["largest"].isnull().sum()):
        message = f"at {unknown} of {grid.size} points the eigenvalues did not converge or are not finite"
        warnings.warn(message, LosslandWarning, stacklevel=2)
    return log.result


def _extremes(pairs: lanczos.Eigenpairs) -> dict[str, float]:
    if not pairs.converged.all():
        return {}
    largest, smallest = pairs.values
    with np.errstate(invalid="ignore", divide="ignore"):
        return {"largest": largest, "smallest": smallest, "ratio": abs(smallest / largest)}
