"""Numbers that summarise a surface, a curve or a training run."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr

from ..engine.batches import Data
from ..engine.losses import Loss
from ..errors import LosslandError, check_at_least
from ..params.trees import PyTree, Tensor
from ..store.results import provenance
from .directions import random_directions
from .surfaces import surface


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


def loss_barrier(result: xr.Dataset, start: float = 0.0, end: float = 1.0) -> float:
    """How far a curve rises above the straight line between its losses at `start` and at `end`.

    It is taken over the points of the grid, and both ends must be among them.
    """
    loss = _finished_loss(result, "x")
    x, values = loss["x"].values, loss.values
    first, last = sorted(int(np.abs(x - wanted).argmin()) for wanted in (start, end))
    if first == last or not np.allclose(x[[first, last]], sorted([start, end]), atol=1e-6):
        raise LosslandError(f"a barrier needs the points x = {start:g} and x = {end:g} on the grid")
    chord = np.interp(x, x[[first, last]], values[[first, last]])
    return float(np.max((values - chord)[first : last + 1]))


def over_directions(
    measures: Mapping[str, Callable[[xr.Dataset], float]],
    loss: Loss,
    params: PyTree,
    data: Data,
    *,
    key: jax.Array,
    draws: int = 5,
    **options: Any,
) -> xr.Dataset:
    """Each measure on `draws` independent filter-normalised slices, along "draw". `options` go to `surface`.

    One slice is one draw of a random quantity: report the spread beside any number taken from it.
    """
    check_at_least(2, draws=draws)
    layout: dict[str, Any] = {name: options.pop(name) for name in ("norm", "axes", "freeze") if name in options}
    count = 1 if options.get("y") is None else 2
    slices = [
        surface(loss, params, data, random_directions(one, params, count, **layout), **options)
        for one in jax.random.split(key, draws)
    ]
    values = {name: ("draw", [measure(one) for one in slices]) for name, measure in measures.items()}
    return xr.Dataset(values, attrs=provenance("sweep", {"key": jax.random.key_data(key), **layout}))


def steps_to_reach(losses: Tensor, target: float, window: int = 20) -> jax.Array:
    """The first step after which the mean of `window` training losses is under `target`; infinite if none is."""
    window = min(window, len(losses))
    reached = jnp.convolve(losses, jnp.ones(window) / window, "valid") < target
    return jnp.where(reached.any(), reached.argmax() + window, jnp.inf)
