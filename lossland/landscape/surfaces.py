"""The loss over a line or a plane in parameter space."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
import xarray as xr
from jax import Array
from numpy.typing import ArrayLike

from ..engine.evaluation import Evaluator, Loss
from ..engine.workers import Device, Precision, Workers
from ..errors import FilePath, LosslandError, LosslandWarning
from ..params import trees
from ..params.trees import PyTree
from ..progress import progress_bar
from ..store.results import as_json, provenance
from .grids import Coordinates, Grid, Mover
from .journal import Journal, check_same_loss, journal
from .sampling import Sampler, check_tolerances

_ANCHORS = ("anchor_losses", "anchor")


def surface(
    loss: Loss,
    params: PyTree,
    data: Any,
    directions: Sequence[PyTree],
    *,
    x: Coordinates,
    y: Coordinates | None = None,
    state: PyTree = None,
    batch_size: int | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    strata: ArrayLike | None = None,
    key: Array | None = None,
    out: FilePath | None = None,
    overwrite: bool = False,
    precision: Precision = "highest",
    devices: Sequence[Device] | None = None,
    progress: bool = True,
    notes: Mapping[str, Any] | None = None,
) -> xr.Dataset:
    """The mean loss over `data` at `params + x*dx + y*dy`, with dims ("y", "x"), or ("x",) without `y`.

    `loss(params, batch)`, or `loss(params, batch, state)` if `state` is given, returns the batch's mean, one
    value an example, or a dict of either with the key "loss". `data` is a pytree of arrays that share their
    first axis, or a function that returns an iterator of batches.

    Without tolerances the result is exact, and costs one pass over the data a point. With `rtol` or `atol`,
    each point gets examples until its standard error, `loss_stderr`, is at most `atol + rtol*|loss|`;
    `strata` (such as the labels) saves more, and `key` chooses the sample. `examples` counts the examples
    evaluated at each point, and is 0 where a point is not computed.

    With `out`, work is saved as it goes and the same call continues it; another run's file is refused.
    `overwrite` starts afresh. `notes` go into the result's settings.
    """
    grid = Grid(x, y)
    check_tolerances(rtol, atol)
    sampled = rtol is not None or atol is not None
    if sampled and callable(data):
        raise LosslandError("sampling needs random access: pass the data as arrays, not as an iterator")
    with Workers(devices, precision) as workers:
        mover = Mover(params, directions, state, grid, workers)
        evaluator = Evaluator(loss, params, data, mover.state, batch_size, workers)
        method: _Exact = _Exact(grid, mover, evaluator)
        if sampled:
            method = _Sampled(grid, mover, evaluator, rtol or 0.0, atol or 0.0, strata, key, batch_size)
        with journal(method.blank(notes or {}), out, overwrite, workers) as log:
            if out is not None:
                check_same_loss(log.result, out, mover, evaluator, np.concatenate(method.stages))
            method.fill(log, progress)
    diverged = int(np.sum(~np.isfinite(log.result["loss"].values)))
    if diverged:
        message = f"the loss is NaN or infinite at {diverged} of {grid.size} points"
        warnings.warn(message, LosslandWarning, stacklevel=2)
    return log.result


class _Exact:
    """Every example at every point."""

    def __init__(self, grid: Grid, mover: Mover, evaluator: Evaluator) -> None:
        self.grid, self.mover, self.evaluator, self.workers = grid, mover, evaluator, evaluator.workers
        self.variables = list(evaluator.names)
        self.stages = [grid.coarse_to_fine()]
        self.settings: dict[str, Any] = {"rtol": None, "atol": None}
        if taken := {"x", "y", "examples"} & set(self.variables):
            raise LosslandError(f"a metric cannot be called {taken.pop()!r}: the result uses that name")

    def blank(self, notes: Mapping[str, Any]) -> xr.Dataset:
        data, precision = self.evaluator.data, self.workers.precision
        settings = {
            "batch_size": self.evaluator.batch_size,
            "data_size": data.size,
            "statistics": self.mover.statistics,
            **self.settings,
        }
        fingerprint = {
            **self.mover.fingerprint,
            **self.settings,
            "data": data.digest(),
            "precision": precision,
            "the loss function's metrics": self.evaluator.names,
        }
        attrs = provenance("surface", {**notes, **settings}, precision)
        return self.grid.blank(self.variables, attrs | {"fingerprint": as_json(fingerprint)})

    def _shared_mean(self, point: int) -> np.ndarray:
        return self.evaluator.shared_mean(self.evaluator.means, self.mover.everywhere(point))

    def fill(self, log: Journal, progress: bool) -> None:
        # A bar a stage, since anchors take far longer than other points.
        for label, stage in zip(("origin", "anchors", "surface")[-len(self.stages) :], self.stages, strict=True):
            points = log.pending(stage)
            with progress_bar(label, len(stage), len(stage) - len(points), progress) as advance:
                for finished in self._evaluate(points):
                    for point, numbers in finished:
                        self._record(log, point, numbers)
                    advance(len(finished))
                    log.save_if_due()

    def _evaluate(self, points: np.ndarray) -> Any:
        # A user's iterator is never read from two threads, and a few points would leave workers idle.
        if self.evaluator.data.source or self.grid.size < self.workers.count * self.workers.hosts:
            return ([(point, self._shared_mean(point))] for point in points)
        return self.workers.as_finished(self._point, points)

    def _point(self, point: int, device: Device) -> np.ndarray:
        return self.evaluator.mean(self.evaluator.means, self.mover(point, device))

    def _record(self, log: Journal, point: int, numbers: np.ndarray) -> None:
        log.record(point, dict(zip(self.variables, numbers, strict=True), examples=self.evaluator.data.size))


class _Sampled(_Exact):
    """As few examples as the tolerance allows. An unfinished result also holds its anchors."""

    def __init__(
        self,
        grid: Grid,
        mover: Mover,
        evaluator: Evaluator,
        rtol: float,
        atol: float,
        strata: ArrayLike | None,
        key: Array | None,
        batch_size: int | None,
    ) -> None:
        super().__init__(grid, mover, evaluator)
        evaluator.contract.check_separable(evaluator.gives_means)
        step = batch_size or min(evaluator.batch_size, 32 if self.workers.on_cpu else 128)
        seed = jax.random.key_data(jax.random.key(0) if key is None else key)
        self.sampler = Sampler(grid, evaluator.data.size, strata, seed, rtol, atol, step)
        self.stages = self.sampler.stages
        self.variables += [f"{name}_stderr" for name in evaluator.names]
        self.settings = {"rtol": rtol, "atol": atol, "key": seed, "batch_size": step}
        self.settings["strata"] = None if strata is None else trees.digest(self.sampler.strata)
        self.anchors: dict[int, np.ndarray] = {}

    def fill(self, log: Journal, progress: bool) -> None:
        if "anchor" in log.result.coords:
            self.anchors = dict(zip(*(log.result[name].values for name in _ANCHORS[::-1]), strict=True))
        super().fill(log, progress)
        log.drop(*_ANCHORS)

    def _evaluate(self, points: np.ndarray) -> Any:
        self._earlier = dict(self.anchors)
        return self.workers.as_finished(self._point, points)

    def _point(self, point: int, device: Device) -> np.ndarray:
        weights = self.mover(point, device)
        found = self.sampler.sample(
            point, lambda index: self.evaluator.values(weights, index, self.sampler.step), self._earlier
        )
        return np.concatenate([found.mean, found.stderr, [found.examples], found.losses])

    def _record(self, log: Journal, point: int, numbers: np.ndarray) -> None:
        names = [*self.variables, "examples"]
        if len(numbers) > len(names):
            self.anchors[point] = numbers[len(names) :].astype(np.float32)
            losses = ("anchor", "example"), np.stack(list(self.anchors.values()))
            log.result = log.result.drop_vars(_ANCHORS, errors="ignore").assign(
                anchor=list(self.anchors), anchor_losses=losses
            )
        log.record(point, dict(zip(names, numbers[: len(names)], strict=True)))
