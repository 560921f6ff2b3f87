"""What several experiments need."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import xarray as xr

import lossland as ll
from lossland.nets import Block, DeepMLP

SHORTCUTS: dict[str, Any] = {"plain": "none", "residual": "identity"}
COLOURS = {"plain": ll.plot.PLAIN, "residual": ll.plot.RESIDUAL}


def seeds(config: Any) -> range:
    """The config's seeds. Different values of `seed` share none."""
    return range(config.seed * config.seeds, (config.seed + 1) * config.seeds)


def digits_mlp(kind: str, depth: int, width: int, **block: Any) -> ll.Objective:
    """The loss of a plain or residual DeepMLP on the standardised digits."""
    net = DeepMLP(64, 10, depth, width, Block(shortcut=SHORTCUTS[kind], **block))
    return ll.Objective(net).standardised(ll.load_data("digits").train[0])


def stack(dim: str, labels: Iterable[Any], make: Callable[[Any], xr.Dataset]) -> xr.Dataset:
    """`make(label)` for each label, along a new dimension."""
    labels = list(labels)
    parts = [make(label).expand_dims({dim: [label]}) for label in labels]
    return xr.concat(parts, dim, data_vars="all", join="outer", combine_attrs="drop_conflicts").sel(
        {dim: labels}
    )


def gap(values: xr.DataArray, first: str = "residual", second: str = "plain") -> xr.DataArray:
    """The difference between two nets, seed by seed."""
    return values.sel(net=first) - values.sel(net=second)


def square(points: int, radius: float = 1.0) -> dict[str, Any]:
    """The x= and y= of a square grid."""
    return dict.fromkeys("xy", np.linspace(-radius, radius, points))
