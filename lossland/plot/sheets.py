"""The part of a 2-D result that can be drawn, finished or not."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import xarray as xr
from scipy.interpolate import RegularGridInterpolator

from ..errors import LosslandError
from .scales import values_of
from .style import literal

Titled = Mapping[str, xr.Dataset] | Sequence[xr.Dataset] | xr.Dataset
_SMOOTH_SIDE = 100


def titled(results: Titled) -> dict[str, xr.Dataset]:
    """Results by title. One alone has none, and those of a list are numbered."""
    if isinstance(results, xr.Dataset):
        return {"": results}
    if not results:
        raise LosslandError("there is nothing to show")
    return {str(i): one for i, one in enumerate(results, 1)} if isinstance(results, Sequence) else dict(results)


def sampling_note(result: xr.Dataset) -> str:
    if "loss_stderr" not in result or not (result["loss_stderr"] > 0).any():
        return ""
    return f"sampled: {float(result['examples'].where(result['examples'] > 0).mean()):,.0f} examples a point"


def axis_label(result: xr.Dataset, axis: str) -> str:
    return literal(result[axis].attrs.get("long_name", f"direction {axis}"))


def value_label(result: xr.Dataset, variable: str) -> str:
    default = f"standard error of {variable[:-7]}" if variable.endswith("_stderr") else variable
    return literal(result[variable].attrs.get("long_name", default))


def computed(result: xr.Dataset, values: xr.DataArray) -> xr.DataArray:
    return result.get(f"{values.name}_examples", result.get("examples", xr.ones_like(values, bool))) != 0


@dataclass(frozen=True)
class Sheet:
    """`z` is (y, x), in rising order. `diverged` lists the (x, y) whose value is NaN or infinite."""

    x: np.ndarray
    y: np.ndarray
    z: np.ndarray
    diverged: np.ndarray
    share_done: float
    sampling: str

    @classmethod
    def of(cls, result: xr.Dataset, variable: str) -> Self:
        result = result.drop_duplicates([axis for axis in "xy" if axis in result.indexes])
        values = values_of(result, variable)
        if set(values.dims) != {"x", "y"} or min(values.shape) < 2:
            raise LosslandError(f"a map needs two or more points in x and y; got {dict(values.sizes)}: use curve")
        values, done = (array.sortby(["y", "x"]).transpose("y", "x") for array in (values, computed(result, values)))
        x, y, z = values["x"].values, values["y"].values, values.values.astype(float)
        bad_rows, bad_columns = np.nonzero(done.values & ~np.isfinite(z))
        rows, columns = _finished_lattice(done.values)
        diverged = np.column_stack([x[bad_columns], y[bad_rows]])
        return cls(x[columns], y[rows], z[np.ix_(rows, columns)], diverged, float(done.mean()), sampling_note(result))

    @property
    def diverged_label(self) -> str:
        return f"NaN or infinite ({len(self.diverged)})"

    def title(self, title: str | None) -> str:
        note = f"unfinished: {np.floor(100 * self.share_done):.0f}% computed" if self.share_done < 1 else ""
        return "\n".join(filter(None, [literal(title or ""), self.sampling, note]))

    def refined(self, heights: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each cell cut into smaller ones on the same bilinear patch, so that colour and shade vary within it."""
        axes = []
        for values in (self.y, self.x):
            cells = len(values) - 1
            cuts = np.linspace(0, cells, cells * max(1, _SMOOTH_SIDE // cells) + 1)
            axes.append(np.interp(cuts, np.arange(len(values)), values))
        patch = RegularGridInterpolator((self.y, self.x), heights)
        return axes[1], axes[0], patch(tuple(np.meshgrid(*axes, indexing="ij")))


def _finished_lattice(done: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The finest whole lattice of a run that goes coarse to fine; otherwise every point, gaps included."""
    everything = np.arange(done.shape[0]), np.arange(done.shape[1])
    # Such a run starts with the corners. Drop the emptiest inner line until no gap is left.
    if done.all() or not done[np.ix_([0, -1], [0, -1])].all():
        return everything
    rows, columns = everything
    while not (part := done[np.ix_(rows, columns)]).all():
        by_row, by_column = part.mean(1), part.mean(0)
        by_row[[0, -1]] = by_column[[0, -1]] = 1
        emptiest = min(by_row.min(), by_column.min())
        rows, columns = rows[by_row > emptiest], columns[by_column > emptiest]
    # A few scattered gaps are better shown as gaps.
    return (rows, columns) if done.mean() < 0.9 else everything
