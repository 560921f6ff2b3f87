"""Any Python function over a grid of settings."""

import itertools
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from typing import Any

import jax
import xarray as xr

from ..engine.placement import devices_of
from ..engine.workers import Lane, Workers, lanes_of
from ..progress import progress_bar, stopping_with
from ..sweeps.axes import axes_of


def repeat(f: Callable[..., Any], axes: Mapping[str, Iterable[Any]], *, progress: bool = True) -> xr.Dataset:
    """`f(**settings)` for every combination of `axes`, with one call at a time on each core or accelerator.

    `f` returns a Dataset, or a dict of numbers and DataArrays. Unlike in `sweep` it is not traced, so it may call any
    instrument and use NumPy. Calls overlap, so it must not draw from a generator that they share.

    >>> ll.repeat(lambda width, seed: {"size": 64 * width}, {"width": [8, 16], "seed": range(3)})["size"].shape
    (2, 3)
    """
    found = axes_of(axes)
    combinations = list(itertools.product(*(axis.values for axis in found.values())))

    def call(values: tuple[Any, ...], lane: Lane) -> xr.Dataset:
        device = nullcontext() if workers.on_cpu else jax.default_device(devices_of(lane)[0])
        with device, stopping_with(workers.check_running):
            output = f(**dict(zip(found, values, strict=True)))
        return (output if isinstance(output, xr.Dataset) else xr.Dataset(output)).as_numpy()

    parts = []
    with Workers(lanes_of(None)) as workers, progress_bar("runs", len(combinations), show=progress) as advance:
        for part in workers.in_order(call, combinations, at_once=len(combinations)):
            parts.append(part)
            advance(1)
    for name, axis in reversed(found.items()):
        labels, count = xr.DataArray(axis.labels, dims=name, name=name), len(axis.values)
        parts = [
            xr.concat(
                parts[start : start + count], labels, data_vars="all", join="outer", combine_attrs="drop_conflicts"
            )
            for start in range(0, len(parts), count)
        ]
    return parts[0]
