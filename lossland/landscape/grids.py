"""The points of a curve or a surface."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr
from jax.typing import ArrayLike

from ..errors import LosslandError

MAX_POINTS = 10_000_000
Coordinates = ArrayLike | Sequence[float]


def check_grid_size(*sizes: int) -> None:
    if math.prod(sizes) > MAX_POINTS:
        raise LosslandError(f"the grid has {math.prod(sizes):,} points; the limit is {MAX_POINTS:,}")


class Grid:
    """Points numbered with x fastest."""

    def __init__(self, x: Coordinates, y: Coordinates | None) -> None:
        given = {"x": x} if y is None else {"y": y, "x": x}
        self.coords = {name: np.asarray(values, np.float64) for name, values in given.items()}
        for name, values in self.coords.items():
            if values.ndim != 1 or not values.size or not np.isfinite(values).all():
                raise LosslandError(f"{name} must be a list of one or more finite numbers")
        self.dims = tuple(self.coords)
        self.shape = tuple(len(values) for values in self.coords.values())
        check_grid_size(*self.shape)
        self.size = math.prod(self.shape)

    def position(self, point: int | np.ndarray) -> np.ndarray:
        """(x,) or (x, y), on the last axis."""
        indices = np.unravel_index(np.asarray(point), self.shape)
        along_dims = [values[index] for values, index in zip(self.coords.values(), indices, strict=True)]
        return np.stack(along_dims[::-1], axis=-1)

    def centre(self) -> tuple[int, ...]:
        """The indices of the point nearest to the origin."""
        return tuple(int(np.abs(values).argmin()) for values in self.coords.values())

    def coarse_to_fine(self) -> np.ndarray:
        """All points, so that any first part covers the plane: the origin, the corners, halves, quarters."""
        level = np.zeros(self.shape, np.int8)
        for axis, size in enumerate(self.shape):
            levels = np.zeros(size, np.int8)
            for halvings in range(size.bit_length(), -1, -1):
                levels[np.linspace(0, size - 1, 2**halvings + 1).round().astype(int)] = halvings
            level = np.maximum(level, levels.reshape((-1,) + (1,) * (len(self.shape) - axis - 1)))
        level[self.centre()] = -1
        return np.argsort(level, axis=None, kind="stable")

    def spread(self, points: np.ndarray, count: int) -> np.ndarray:
        """Up to `count` of these points: the nearest to the origin, and then each the farthest from those before."""
        extents = [np.ptp(values) or 1 for values in self.coords.values()]
        positions, chosen = self.position(points) / extents[::-1], list[int]()
        distances = -np.linalg.norm(positions, axis=-1)
        for _ in range(min(count, len(points))):
            chosen.append(int(distances.argmax()))
            from_last = np.linalg.norm(positions - positions[chosen[-1]], axis=-1)
            distances = from_last if len(chosen) == 1 else np.minimum(distances, from_last)
        return points[chosen]

    def blank(self, names: Sequence[str], attrs: dict[str, Any]) -> xr.Dataset:
        """A result in which no point is computed yet."""
        variables: dict[str, Any] = {name: (self.dims, np.full(self.shape, np.nan)) for name in names}
        variables["examples"] = (self.dims, np.zeros(self.shape, np.int64))
        return xr.Dataset(variables, self.coords, attrs)
