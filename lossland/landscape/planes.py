"""Lines and planes that pass through trained models, with those models placed on them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
import xarray as xr

from ..engine.batches import Data
from ..engine.losses import Loss, Model
from ..engine.problem import open_problem
from ..errors import FilePath, LosslandError, check_counts
from ..params import trees
from ..params.marks import is_trained
from ..params.trees import PyTree
from ..store import results
from .directions import still
from .evaluation import means_of
from .states import Floored, Least, MovingState, state_at_origin
from .surfaces import surface

LINE_LABEL = "first (0) to second (1) checkpoint"
_MARGIN = 0.25
# Rounding to float32 moves a point this far, relative to its norm.
_ROUNDING = 4 * float(np.finfo(np.float32).eps)


@dataclass(frozen=True)
class Plane:
    """`origin + x*dx + y*dy`, and a path of models with their `positions` on it and `distances` from it.

    `explained` is each axis's share of the path's variance. `state` is what `surface` should be given:
    statistics that move with the weights, or fixed ones.
    """

    origin: PyTree
    directions: tuple[PyTree, ...]
    state: PyTree
    path: Sequence[PyTree]
    states: Sequence[PyTree]
    positions: np.ndarray
    distances: np.ndarray
    labels: tuple[str, ...]
    explained: np.ndarray

    def grid(self, points: int) -> dict[str, Any]:
        """The x, and any y, with about `points` per side around the path."""
        found, is_line = {}, len(self.directions) == 1
        for axis, along in zip("xy", self.positions.T, strict=False):
            reach = _MARGIN * max(np.ptp(along), np.ptp(self.positions, axis=0).max() / 2)
            found[axis] = _through_zero(along.min() - reach, along.max() + reach, points, is_line)
        return found

    def surface(self, loss: Loss, data: Data, *, points: int = 41, **options: Any) -> xr.Dataset:
        """`lossland.surface`, by default on about `points` per side around the path, with the path in the result.

        "path_loss" is each model's own loss, which off the plane is not the loss under its position.
        """
        axes, options = "xy"[: len(self.directions)], self.grid(points) | options
        state = options.pop("state", self.state)
        floored = Floored(state, _least(self.path, untrained_only=True))
        own_losses = self._own_losses(loss, data, state, options)
        result = surface(loss, self.origin, data, self.directions, state=floored, **options)
        result["path_loss"] = "snapshot", own_losses
        result["path_distance"] = "snapshot", self.distances
        for axis, along, label in zip(axes, self.positions.T, self.labels, strict=True):
            result[f"path_{axis}"], result[axis].attrs["long_name"] = ("snapshot", along), label
        return save_again(result, options.get("out"))

    def _own_losses(self, loss: Loss, data: Data, state: PyTree, options: dict[str, Any]) -> list[float]:
        """A model without a state of its own takes the one that the surface had."""
        states = self.states
        if states[0] is None:
            states = [state_at_origin(state, model) for model in self.path]
        models = [Model(loss, params, own) for params, own in zip(self.path, states, strict=True)]
        settings = {name: options[name] for name in ("batch_size", "precision", "devices") if name in options}
        with open_problem(models[0], data, **settings) as problem:
            return [means_of(problem, model.weights)[0] for model in models]


def save_again(result: xr.Dataset, out: FilePath | None) -> xr.Dataset:
    """With what was added after `surface` had saved it."""
    if out is not None and jax.process_index() == 0:
        results.save(result, out)
    return result


def _through_zero(low: float, high: float, points: int, and_one: bool) -> np.ndarray:
    """About `points` even steps that cover the range, and meet the models at 0 and, on a line, at 1."""
    check_counts(2, points=points)
    step = (high - low) / (points - 1)
    step = 1 / math.ceil(1 / step) if and_one else step
    return step * np.arange(math.floor(low / step), math.ceil(high / step) + 1)


def plane_through(models: Sequence[PyTree], states: Sequence[PyTree] | None = None) -> Plane:
    """The line through two models, at x = 0 and x = 1, or the plane through three.

    The plane's axes are orthonormal, with the first model at the origin and the second on the x axis.

    >>> ll.plane_through([params, other.params]).positions.round(3).tolist()
    [[0.0], [1.0]]
    """
    if len(models) not in (2, 3):
        raise LosslandError(f"give two or three checkpoints; got {len(models)}")
    offsets, noise = _offsets(models, models[0], "checkpoint")
    length = np.linalg.norm(offsets[1])
    if length <= noise:
        raise LosslandError("the first two checkpoints are the same, so they span no line")
    if len(models) == 2:
        return _spanned(models, states, 0, np.array([[0.0, 1.0]]), offsets, [LINE_LABEL])
    across = np.array([0, -offsets[1] @ offsets[2] / length**2, 1])
    height = np.linalg.norm(across @ offsets)
    if height <= noise * np.abs(across).sum():
        raise LosslandError("the three checkpoints lie on a line, so they span no plane; give two of them")
    mixtures = np.array([[0, 1 / length, 0], across / height])
    return _spanned(models, states, 0, mixtures, offsets, ["distance along checkpoints 1 to 2", "distance across"])


def pca_plane(path: Sequence[PyTree], states: Sequence[PyTree] | None = None) -> Plane:
    """The plane through a path's last model along its two principal components (Li et al. 2018).

    It works on the snapshots' Gram matrix, so it holds the path in float64 and no d x d matrix.

    >>> plane = ll.pca_plane([snapshot.params for snapshot in run.snapshots])
    >>> plane.surface(loss, data, points=5)["path_loss"].shape
    (5,)
    """
    if len(path) < 3:
        raise LosslandError(f"a PCA plane needs a path of three or more snapshots; got {len(path)}")
    offsets, noise = _offsets(path, path[-1], "snapshot")
    centring = np.eye(len(path)) - 1 / len(path)
    variances, vectors = np.linalg.eigh(centring @ (offsets @ offsets.T) @ centring)
    if variances[-2] <= max(len(path) * noise**2, 1e-13 * variances[-1]):
        raise LosslandError("the path's snapshots lie on a line, so they span no plane")
    top = vectors[:, [-1, -2]] / np.sqrt(variances[[-1, -2]])
    mixtures = (top * np.where(top[0] > top[-1], 1, -1)).T @ centring
    explained = variances[[-1, -2]] / variances.sum()
    labels = [f"principal component {rank + 1} ({share:.1%} of variance)" for rank, share in enumerate(explained)]
    return _spanned(path, states, len(path) - 1, mixtures, offsets, labels)


def project_path(path: Sequence[PyTree], directions: Sequence[PyTree], states: Sequence[PyTree] | None = None) -> Plane:
    """A path on the plane through its last model along any two directions, with that model's statistics.

    >>> ll.project_path([snapshot.params for snapshot in run.snapshots], directions).positions.shape
    (5, 2)
    """
    if len(path) < 2 or len(directions) != 2:
        raise LosslandError(f"give two or more snapshots and two directions; got {len(path)} and {len(directions)}")
    states = _states(path, states)
    offsets, _ = _offsets(path, path[-1], "snapshot")
    axes = np.array([_flat(path[-1], direction, "a direction") for direction in directions])
    positions, distances, explained = _placed(offsets, axes)
    labels = tuple(f"direction {name} ({share:.2%} of variance)" for name, share in zip("xy", explained, strict=True))
    return Plane(path[-1], tuple(directions), states[-1], path, states, positions, distances, labels, explained)


def _states(path: Sequence[PyTree], states: Sequence[PyTree] | None) -> Sequence[PyTree]:
    if states is not None and len(states) != len(path):
        raise LosslandError(f"{len(path)} models need as many states; got {len(states)}")
    return [None] * len(path) if states is None else states


def _flat(like: PyTree, tree: PyTree, what: str) -> np.ndarray:
    """The trained numbers. Running statistics have no part in the geometry."""
    pairs = zip(trees.numeric_leaves(like), trees.aligned(like, tree, what), strict=True)
    trained = [
        trees.as_reals(np.asarray(value, complex if np.iscomplexobj(leaf.value) else None))
        for leaf, value in pairs
        if is_trained(leaf)
    ]
    return np.concatenate([array.ravel() for array in trained], dtype=float)


def _offsets(models: Sequence[PyTree], origin: PyTree, what: str) -> tuple[np.ndarray, float]:
    rows = np.array([_flat(origin, model, f"{what} {index}") for index, model in enumerate(models, start=1)])
    if not np.isfinite(rows).all():
        raise LosslandError(f"{what} {np.isfinite(rows).all(1).argmin() + 1} holds NaN or infinite weights")
    noise = _ROUNDING * max(map(np.linalg.norm, rows))
    rows -= _flat(origin, origin, what)
    return rows, noise


def _placed(offsets: np.ndarray, axes: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Positions by least squares, distances from the plane, and each axis's share of the path's variance."""
    gram = axes @ axes.T
    if np.linalg.matrix_rank(gram, rtol=1e-12) < len(axes):
        raise LosslandError("the directions are parallel or zero, so they span no plane")
    positions = np.linalg.solve(gram, axes @ offsets.T).T
    distances = np.array(
        [np.linalg.norm(row - position @ axes) for row, position in zip(offsets, positions, strict=True)]
    )
    return positions, distances, positions.var(0) * np.diag(gram) / offsets.var(0).sum()


def mixed(models: Sequence[PyTree], origin: PyTree, mixture: np.ndarray, from_origin: bool = False) -> PyTree:
    """The sum of `mixture[i] * (models[i] - origin)`, statistics included, or that added to the origin."""
    columns = iter(zip(*(trees.aligned(origin, model, "a model") for model in [origin, *models]), strict=True))
    values = []
    for leaf in trees.leaves(origin):
        base, *others = next(columns) if trees.is_numeric(leaf) else [None]
        if base is None:
            values.append(leaf.value if from_origin else still(leaf))
        else:
            offsets = np.array(others, np.result_type(base.dtype, float)) - np.asarray(base)
            total = np.tensordot(mixture, offsets, 1) + (np.asarray(base) if from_origin else 0)
            values.append(trees.laid_out_like(np.asarray(total, base.dtype), base))
    return trees.builder(origin)(values)


def _spanned(
    models: Sequence[PyTree],
    states: Sequence[PyTree] | None,
    at: int,
    mixtures: np.ndarray,
    offsets: np.ndarray,
    labels: Sequence[str],
) -> Plane:
    """A plane whose directions are mixtures of the models, so that the same mixtures move the statistics."""
    states = _states(models, states)
    positions, distances, explained = _placed(offsets, mixtures @ offsets)
    directions = tuple(mixed(models, models[at], mixture) for mixture in mixtures)
    plane = Plane(models[at], directions, None, models, states, positions, distances, tuple(labels), explained)
    if states[at] is None:
        return plane
    steps = [mixed(states, states[at], mixture) for mixture in mixtures]
    return replace(plane, state=MovingState(states[at], steps, _least(states)))


def _least(models: Sequence[PyTree], untrained_only: bool = False) -> Least:
    least = {
        same[0].path: np.min([np.asarray(leaf.value) for leaf in same], axis=0)
        for same in zip(*map(trees.numeric_leaves, models), strict=True)
        if same[0].is_float and np.isrealobj(same[0].value) and not (untrained_only and is_trained(same[0]))
    }
    return {path: values for path, values in least.items() if (values >= 0).all()}
