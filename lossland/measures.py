"""Numbers that summarise a surface or a curve."""

import numpy as np
import xarray as xr

from .errors import LosslandError


def _finished_loss(result: xr.Dataset, *dims: str) -> xr.DataArray:
    if set(result["loss"].dims) != set(dims):
        raise LosslandError(f"this measure needs a loss with dims {dims}; got {result['loss'].dims}")
    if "examples" in result and (result["examples"] == 0).any():
        raise LosslandError("the result is unfinished; run the same call again to finish it")
    return result["loss"].sortby(list(dims)).transpose(*dims)


def basin_area(result: xr.Dataset, below: float) -> float:
    """The share of the grid's points whose loss is under `below`. A diverged point is not."""
    loss = _finished_loss(result, *map(str, result["loss"].dims))
    return float((loss < below).mean())


def nonconvex_share(result: xr.Dataset, tolerance: float = 1e-3) -> float:
    """The share of inner points where the slice's 2x2 Hessian, by differences, has a negative eigenvalue.

    Negative means below `-tolerance` times the larger eigenvalue's size, and beyond float32 rounding.
    Points beside a diverged one are left out. A slice can be convex where the loss is not.
    """
    if "loss_stderr" in result and (result["loss_stderr"] > 0).any():
        raise LosslandError("second differences of a sampled surface are mostly noise; compute it exactly")
    loss = _finished_loss(result, "y", "x")
    if min(loss.shape) < 3:
        raise LosslandError(f"convexity needs three or more points each way; got {loss.shape}")
    z, x, y = loss.values.astype(float), loss["x"].values, loss["y"].values[:, None]
    span_x, span_y = x[2:] - x[:-2], y[2:] - y[:-2]
    with np.errstate(invalid="ignore"):
        xx = 2 * np.diff(np.diff(z, axis=1) / np.diff(x), axis=1)[1:-1] / span_x
        yy = 2 * np.diff(np.diff(z, axis=0) / np.diff(y, axis=0), axis=0)[:, 1:-1] / span_y
        xy = (z[2:, 2:] - z[2:, :-2] - z[:-2, 2:] + z[:-2, :-2]) / (span_x * span_y)
        middle, radius = (xx + yy) / 2, np.hypot((xx - yy) / 2, xy)
        rounding = 32 * np.finfo(np.float32).eps * np.abs(z[1:-1, 1:-1]) / np.minimum(span_x, span_y) ** 2
        negative = middle - radius < -tolerance * (np.abs(middle) + radius) - rounding
    known = np.isfinite(radius)
    return float(negative[known].mean()) if known.any() else np.nan
