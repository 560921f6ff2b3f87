"""Numbers that summarise a surface, a curve or a training run."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr

from ..engine.batches import Data
from ..engine.losses import Loss
from ..errors import LosslandError, check_counts
from ..params.trees import PyTree, Tensor
from ..store.refined import as_curve
from ..store.results import provenance
from .directions import random_directions
from .surfaces import surface


def _finished_loss(result: xr.Dataset, *dims: str) -> xr.DataArray:
    if set(result["loss"].dims) != set(dims):
        raise LosslandError(f"this measure needs a loss with dims {dims}; got {result['loss'].dims}")
    if "examples" in result and (result["examples"] == 0).any():
        raise LosslandError("the result is unfinished; run the same call again to finish it")
    return result["loss"].drop_duplicates(...).sortby(list(dims)).transpose(*dims)


def basin_area(result: xr.Dataset, below: float) -> float:
    """The share of the grid's points whose loss is under `below`. A diverged point is not.

    Points that refinement added are left out, here and in `nonconvex_share`: they are no fair sample of the plane.

    >>> ll.measures.basin_area(result, below=1e9)
    1.0
    """
    loss = _finished_loss(result, *map(str, result["loss"].dims))
    return float((loss < below).mean())


def nonconvex_share(result: xr.Dataset, tolerance: float = 2e-6) -> float:
    """The share of inner points that lie above the straight line between two opposite neighbours.

    That proves that the slice is not convex, at any spacing. The axes and the diagonals are tried. A point must
    lie above by more than rounding: `tolerance` times the sizes of the three losses and of the median one.
    Points beside a diverged one are left out. A slice can be convex where the loss is not.

    >>> 0 <= ll.measures.nonconvex_share(result) <= 1
    True
    """
    if "loss_stderr" in result and (result["loss_stderr"] > 0).any():
        raise LosslandError("second differences of a sampled surface are mostly noise; compute it exactly")
    loss = _finished_loss(result, "y", "x")
    if min(loss.shape) < 3:
        raise LosslandError(f"convexity needs three or more points each way; got {loss.shape}")
    z = np.where(np.isfinite(loss.values), loss.values.astype(float), np.nan)
    windows = np.lib.stride_tricks.sliding_window_view(z, (3, 3))
    known = np.isfinite(windows).all(axis=(2, 3))
    if not known.any():
        return np.nan
    typical, middle, above = np.nanmedian(np.abs(z)), windows[..., 1, 1], np.zeros_like(known)
    across, up = _share_of_the_way(loss["x"].values)[None], _share_of_the_way(loss["y"].values)[:, None]
    # On an uneven grid, a point may lie off the line between its diagonal neighbours.
    lines = [
        (windows[..., 1, 0], windows[..., 1, 2], across, across),
        (windows[..., 0, 1], windows[..., 2, 1], up, up),
        (windows[..., 0, 0], windows[..., 2, 2], across, up),
        (windows[..., 2, 0], windows[..., 0, 2], across, 1 - up),
    ]
    for start, end, share, same_share in lines:
        rounding = tolerance * (np.abs([start, middle, end]).max(axis=0) + typical)
        is_on_line = np.isclose(share, same_share, rtol=0, atol=1e-9 + tolerance / 2)
        above |= is_on_line & (middle - (start + share * (end - start)) > rounding)
    return float(above[known].mean())


def _share_of_the_way(positions: np.ndarray) -> np.ndarray:
    """For each inner position, from the one before it to the one after."""
    positions = positions.astype(float)
    return (positions[1:-1] - positions[:-2]) / (positions[2:] - positions[:-2])


def loss_barrier(result: xr.Dataset, start: float = 0.0, end: float = 1.0) -> float:
    """How far a curve rises above the straight line between its losses at `start` and at `end`.

    It is taken over the points of the grid, and both ends must be among them.

    >>> line = ll.plane_through([params, other.params]).surface(loss, data, points=11)
    >>> ll.measures.loss_barrier(line) > 0
    True
    """
    loss = _finished_loss(as_curve(result), "x")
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

    >>> share = {"nonconvex": ll.measures.nonconvex_share}
    >>> ll.measures.over_directions(share, loss, params, data, key=key, draws=3, x=axis, y=axis)["nonconvex"].shape
    (3,)
    """
    check_counts(2, draws=draws)
    layout: dict[str, Any] = {name: options.pop(name) for name in ("norm", "axes", "freeze") if name in options}
    reading: dict[str, Any] = {"loss": loss, "data": data, "state": options.get("state"), **layout}
    count = 1 if options.get("y") is None else 2
    slices = [
        surface(
            loss, params, data, random_directions(one, params, count, **reading), axes=layout.get("axes"), **options
        )
        for one in jax.random.split(key, draws)
    ]
    values = {name: ("draw", [measure(one) for one in slices]) for name, measure in measures.items()}
    settings = {"key": jax.random.key_data(key), **layout}
    return xr.Dataset(values, attrs=provenance("sweep", settings, slices[0].attrs["matmul_precision"]))


def steps_to_reach(losses: Tensor, target: float, window: int = 20) -> jax.Array:
    """The first step after which the mean of `window` training losses is under `target`; infinite if none is.

    >>> int(ll.measures.steps_to_reach(np.array([3.0, 2.0, 1.0, 0.0]), target=1.5, window=1))
    3
    """
    window = min(window, len(losses))
    reached = jnp.convolve(losses, jnp.ones(window) / window, "valid") < target
    return jnp.where(reached.any(), reached.argmax() + window, jnp.inf)
