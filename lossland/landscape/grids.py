"""The points of a curve or a surface, and the parameters at each of them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import xarray as xr
from jax.typing import ArrayLike

from ..engine.evaluation import Weights
from ..engine.workers import Device, Workers
from ..errors import LosslandError
from ..params import trees
from ..params.layout import is_statistic
from ..params.trees import PyTree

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
        indices: Any = np.unravel_index(point, self.shape)
        return np.stack([v[i] for v, i in zip(self.coords.values(), indices, strict=True)][::-1], axis=-1)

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

    def blank(self, names: Sequence[str], attrs: dict[str, Any]) -> xr.Dataset:
        """A result in which no point is computed yet."""
        variables: dict[str, Any] = {name: (self.dims, np.full(self.shape, np.nan)) for name in names}
        variables["examples"] = (self.dims, np.zeros(self.shape, np.int64))
        return xr.Dataset(variables, self.coords, attrs)


@dataclass(frozen=True)
class VaryingState:
    """Running statistics that depend on the point: `at(params, position, inputs)` is jitted."""

    how: str
    at: Callable[[PyTree, jax.Array, PyTree], PyTree]
    inputs: PyTree


class Mover:
    """Gives `params + x*dx + y*dy`, and the state that goes with it, on any device."""

    def __init__(
        self, params: PyTree, directions: Sequence[PyTree], state: PyTree, grid: Grid, workers: Workers
    ) -> None:
        if not isinstance(directions, tuple | list) or len(directions) != len(grid.dims):
            wanted = "(dx,), as no y is given" if len(grid.dims) == 1 else "(dx, dy), as y is given"
            given = f"{len(directions)} of them" if isinstance(directions, tuple | list) else type(directions).__name__
            raise LosslandError(f"directions must be the tuple {wanted}; got {given}")
        origin, params_from = trees.split(params)
        steps = [trees.aligned(params, d, f"direction {name}") for d, name in zip(directions, "xy")]  # noqa: B905
        if all(step is None for step in steps[0]):
            raise LosslandError("the parameters hold no floating-point number; convert them to floats")
        moves = {
            index: [step[index] for step in steps]
            for index in range(len(origin))
            if any(step[index] is not None and step[index].any() for step in steps)
        }
        varying = state if isinstance(state, VaryingState) else None
        inputs = varying.inputs if varying else trees.split(state)[0]
        numeric = list(filter(trees.is_numeric, trees.leaves(params)))
        moved = any(is_statistic(numeric[index]) for index in moves)
        self.statistics = varying.how if varying else "moved" if moved else "frozen"
        self.fingerprint = {
            "weights": trees.digest(origin),
            "state": self.statistics + trees.digest(inputs),
            "directions": trees.digest(steps),
            "grid": trees.digest([grid.coords.get(name) for name in "xy"]),
        }
        self._grid, self._placed = grid, workers.place((origin, moves, inputs))

        def move(origin: dict[int, Any], moves: dict[int, Any], position: jax.Array) -> dict[int, Any]:
            return {
                index: (base + sum(position[k] * step for k, step in enumerate(moves[index]))).astype(base.dtype)
                for index, base in origin.items()
            }

        self._move = jax.jit(move)
        self._state_at = varying and jax.jit(
            lambda arrays, position, inputs: trees.split(varying.at(params_from(arrays), position, inputs))[0]
        )
        self.state = varying.at(params, jax.numpy.zeros(len(grid.dims)), varying.inputs) if varying else state

    def everywhere(self, point: int) -> dict[Device, Weights]:
        return {device: self(point, device) for device in self._placed}

    def __call__(self, point: int, device: Device) -> Weights:
        (origin, moves, inputs), position = self._placed[device], self._grid.position(point)
        moved = self._move({index: origin[index] for index in moves}, moves, position)
        arrays = [moved.get(index, array) for index, array in enumerate(origin)]
        return arrays, self._state_at(arrays, position, inputs) if self._state_at else inputs
