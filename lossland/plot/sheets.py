"""The part of a 2-D result that can be drawn, finished or not."""

import json
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import xarray as xr
from scipy.interpolate import RegularGridInterpolator

from ..errors import LosslandError, LosslandWarning
from ..store import refined
from .scales import values_of
from .text import Verbatim, label, literal

Titled = Mapping[str, xr.Dataset] | Sequence[xr.Dataset] | xr.Dataset
_SCALINGS = {kind: f"{kind}-normalised" for kind in ("filter", "layer", "weight")}
_SCALINGS |= {"unit": "of length 1", "none": "not normalised", "other": "not normalised"}


def titled(results: Titled) -> dict[str, xr.Dataset]:
    """Results by title. One alone has none, and those of a list are numbered.

    Where their directions were scaled differently, their axes have different units, so each result gets a note.
    """
    if isinstance(results, xr.Dataset):
        return {"": results}
    if not results:
        raise LosslandError("there is nothing to show")
    named = {str(i): one for i, one in enumerate(results, 1)} if isinstance(results, Sequence) else dict(results)
    scalings = {title: _scaling(result) for title, result in named.items()}
    if len(known := sorted(set(scalings.values()) - {""})) < 2:
        return named
    message = f"the axes have different units, so widths cannot be compared: the directions are {' and '.join(known)}"
    warnings.warn(message, LosslandWarning, stacklevel=3)
    return {title: result.assign_attrs(scaling_note=scalings[title]) for title, result in named.items()}


def _scaling(result: xr.Dataset) -> str:
    settings = json.loads(result.attrs.get("settings", "{}"))
    kinds = settings.get("scaling") or [settings.get("command", {}).get("norm")]
    return " or ".join(dict.fromkeys(_SCALINGS[kind] for kind in kinds if kind in _SCALINGS))


def notes_on(result: xr.Dataset) -> list[str]:
    """What the reader of any picture of this result must know."""
    notes = [result.attrs.get("scaling_note", "")]
    if "loss_stderr" in result and (result["loss_stderr"] > 0).any():
        notes.append(
            f"sampled: {float(result['examples'].where(result['examples'] > 0).mean()):,.0f} examples per point"
        )
    return list(filter(None, notes))


def axis_label(result: xr.Dataset, axis: str) -> str:
    return literal(result[axis].attrs.get("long_name", f"direction {axis}"))


def value_label(result: xr.Dataset, variable: str) -> str:
    default = f"standard error of {variable[:-7]}" if variable.endswith("_stderr") else variable
    return Verbatim(result[variable].attrs.get("long_name", default))


def computed(result: xr.Dataset, values: xr.DataArray) -> xr.DataArray:
    return result.get(f"{values.name}_examples", result.get("examples", xr.ones_like(values, bool))) != 0


@dataclass(frozen=True)
class Sheet:
    """`z` is (y, x), in rising order. `diverged` lists the (x, y) whose value is NaN or infinite.

    A refined result has the finest grid that holds its points, of which only the `known` ones are not interpolated.
    """

    x: np.ndarray
    y: np.ndarray
    z: np.ndarray
    known: np.ndarray
    is_diverged: np.ndarray
    diverged: np.ndarray
    computed_side: int
    notes: Sequence[str]

    @classmethod
    def of(cls, result: xr.Dataset, variable: str) -> Self:
        values = values_of(result, variable)
        if set(values.dims) != {"x", "y"} or min(values.shape) < 2:
            raise LosslandError(f"a map needs two or more points in x and y; got {dict(values.sizes)}: use curve")
        result = result.drop_duplicates(["y", "x"]).sortby(["y", "x"])
        z, done = (array.transpose("y", "x").values for array in (result[variable], computed(result, result[variable])))
        x, y, z = result["x"].values, result["y"].values, np.where(done, z, np.nan)
        notes, side = notes_on(result), min(z.shape)
        if not done.all():
            notes.append(f"unfinished: {np.floor(100 * done.mean()):.0f}% computed")
        if f"{refined.ADDED}_{variable}" in result and done.all():
            halvings = refined.halvings_of(result, "yx")
            x, y = refined.halved(x, halvings), refined.halved(y, halvings)
            z, done = refined.on_fine_grid(result, variable, "yx", halvings)
            diverged, z = done & ~np.isfinite(z), _between(z, done, halvings)
            return cls(x, y, z, done, np.isnan(z), _positions(diverged, x, y), side, notes)
        diverged, (rows, columns) = done & ~np.isfinite(z), _finished_lattice(done)
        part, side = np.ix_(rows, columns), min(len(rows), len(columns))
        return cls(x[columns], y[rows], z[part], done[part], diverged[part], _positions(diverged, x, y), side, notes)

    def title(self, title: str | None) -> str:
        return "\n".join(filter(None, [label(title or ""), *self.notes]))

    def subdivided(self, heights: np.ndarray, side: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each cell cut into smaller ones on the same bilinear patch, so that colour and shade vary within it."""
        y, x = (refined.halved(axis, max(0, int(np.log2(side / (len(axis) - 1))))) for axis in (self.y, self.x))
        return x, y, self._at(heights, y, x, "linear")

    def resampled(self, heights: np.ndarray, side: int) -> tuple[np.ndarray, np.ndarray]:
        """Heights on an even square grid, and where they have diverged. Beside a gap, each is its nearest point's."""
        y, x = (np.linspace(axis[0], axis[-1], side) for axis in (self.y, self.x))
        linear, nearest = (self._at(heights, y, x, method) for method in ("linear", "nearest"))
        return np.where(np.isnan(linear), nearest, linear), self._at(self.is_diverged * 1.0, y, x, "nearest") > 0

    def _at(self, values: np.ndarray, y: np.ndarray, x: np.ndarray, method: str) -> np.ndarray:
        return RegularGridInterpolator((self.y, self.x), values, method)(tuple(np.meshgrid(y, x, indexing="ij")))


def _positions(chosen: np.ndarray, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    rows, columns = np.nonzero(chosen)
    return np.column_stack([x[columns], y[rows]])


def _between(z: np.ndarray, known: np.ndarray, halvings: int) -> np.ndarray:
    """Positive values are interpolated in their logarithms, as on the scale that they mostly get."""
    z = np.where(np.isfinite(z), z, np.nan)
    if (z <= 0).any():
        return refined.interpolated(z, known, halvings)
    return np.where(known, z, np.exp(refined.interpolated(np.log(z), known, halvings)))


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
