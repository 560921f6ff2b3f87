"""A curve between two models, and the plane that holds it."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xarray as xr

from ..engine.batches import Data
from ..engine.losses import Loss
from ..params.trees import PyTree
from .charts import Arc, bezier_shares
from .planes import LINE_LABEL, mixed, plane_through, save_again
from .states import between_models
from .surfaces import surface

_POINTS_ON_PLANE = 13


@dataclass(frozen=True)
class Curve:
    """The quadratic Bezier curve `(1-t)² first + 2t(1-t) bend + t² second`. `bezier_curve` finds one of low loss.

    `state` is that of either end, and `losses` has one entry for each step that trained the bend.
    """

    first: PyTree
    bend: PyTree
    second: PyTree
    state: PyTree = None
    losses: Any = ()

    def at(self, t: float) -> PyTree:
        """The parameters at t, from 0 to 1."""
        return mixed([self.bend, self.second], self.first, np.array(bezier_shares(t)), from_origin=True)

    def surface(self, loss: Loss, data: Data, *, points: int = 61, **options: Any) -> xr.Dataset:
        """The loss along the curve, whose t is the result's x. Statistics and `options` are as in `Matched.surface`."""
        options = {"x": np.linspace(0, 1, points)} | self._with_state(loss, data, options)
        arc = Arc(*(mixed([model], self.first, np.ones(1)) for model in (self.bend, self.second)))
        result = surface(loss, self.first, data, arc, **options)
        result["x"].attrs["long_name"] = f"{LINE_LABEL}, on the curve"
        return save_again(result, options.get("out"))

    def plane(self, loss: Loss, data: Data, *, points: int = 41, **options: Any) -> xr.Dataset:
        """The loss on the plane through both ends and the bend. Its path is the curve."""
        corners, along = plane_through([self.first, self.second, self.bend]), np.linspace(0, 1, _POINTS_ON_PLANE)
        plane = replace(
            corners,
            path=list(map(self.at, along)),
            states=[None] * len(along),
            positions=np.transpose(bezier_shares(along)) @ corners.positions[[2, 1]],
            distances=np.zeros(len(along)),
        )
        result = plane.surface(loss, data, **corners.grid(points) | self._with_state(loss, data, options))
        result["bend_x"], result["bend_y"] = corners.positions[2]
        return save_again(result, options.get("out"))

    def _with_state(self, loss: Loss, data: Data, options: dict[str, Any]) -> dict[str, Any]:
        return (
            options if "state" in options else options | {"state": between_models(loss, self.first, self.state, data)}
        )
