"""Points that were added to a grid. They lie along the dim "added", on the grid with its cells halved some times."""

from collections.abc import Mapping, Sequence

import numpy as np
import xarray as xr

ADDED = "added"
MOST_HALVINGS = 4


def is_refined(result: xr.Dataset) -> bool:
    return result.sizes.get(ADDED, 0) > 0


def halved(axis: np.ndarray, times: int) -> np.ndarray:
    return np.interp(np.arange((len(axis) - 1) * 2**times + 1) / 2**times, np.arange(len(axis)), axis)


def matches(axis: np.ndarray, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each position, the index of the axis's nearest value, and whether that is the same but for rounding."""
    order = np.argsort(axis)
    nearest = order[np.rint(np.interp(positions, axis[order], np.arange(len(axis)))).astype(int)]
    return nearest, np.abs(axis[nearest] - positions) <= 1e-12 * np.abs(axis).max()


def points_of(result: xr.Dataset, dims: Sequence[str]) -> dict[str, np.ndarray]:
    """Each variable and coordinate at all points: those of the grid, then the added ones."""
    grid = result["examples"].transpose(*dims)
    names = [str(name) for name, values in result.items() if set(values.dims) == set(dims)]
    found = {name: result[name].broadcast_like(grid).transpose(*dims).values.ravel() for name in (*dims, *names)}
    if not is_refined(result):
        return found
    added = {name: result[f"{ADDED}_{name}"].values for name in found if f"{ADDED}_{name}" in result}
    return {name: np.concatenate([found[name], values]) for name, values in added.items()}


def with_added(result: xr.Dataset, points: Mapping[str, np.ndarray]) -> xr.Dataset:
    """`points` has each variable and coordinate at some more points."""
    named = {f"{ADDED}_{name}": values for name, values in points.items()}
    if is_refined(result):
        named = {name: np.concatenate([result[name].values, values]) for name, values in named.items()}
    return result.drop_dims(ADDED, errors="ignore").assign({name: (ADDED, values) for name, values in named.items()})


def as_curve(result: xr.Dataset) -> xr.Dataset:
    """A refined curve with all its points along x."""
    if not is_refined(result) or f"{ADDED}_y" in result:
        return result
    points = points_of(result, ["x"])
    within = (result["x"].values.min() <= points["x"]) & (points["x"] <= result["x"].values.max())
    merged = {name: ("x", values[within], result[name].attrs) for name, values in points.items()}
    return result.drop_dims([ADDED, "x"]).assign(merged).sortby("x")


def on_fine_grid(
    result: xr.Dataset, variable: str, dims: Sequence[str], halvings: int
) -> tuple[np.ndarray, np.ndarray]:
    """The values on the grid halved so often, and which of them were computed. The result's axes must rise."""
    axes, points = [halved(result[dim].values, halvings) for dim in dims], points_of(result, dims)
    places, are_on_it = zip(*(matches(axis, points[dim]) for axis, dim in zip(axes, dims, strict=True)), strict=True)
    taken = np.all(are_on_it, axis=0) & (points["examples"] != 0)
    values = np.full([len(axis) for axis in axes], np.nan)
    known, index = np.zeros(values.shape, bool), tuple(place[taken] for place in places)
    values[index], known[index] = points[variable][taken], True
    return values, known


def halvings_of(result: xr.Dataset, dims: Sequence[str]) -> int:
    """How often the grid must be halved to hold its added points."""
    counts = [
        np.all(
            [matches(halved(result[dim].values, times), result[f"{ADDED}_{dim}"].values)[1] for dim in dims], 0
        ).sum()
        for times in range(MOST_HALVINGS + 1)
    ]
    return int(np.argmax(counts))


def interpolated(values: np.ndarray, known: np.ndarray, halvings: int) -> np.ndarray:
    """Each unknown value from its neighbours on the next coarser grid, so that cells of all sizes join without gaps."""
    filled = values.copy()
    for stride in 2 ** np.arange(halvings)[::-1]:
        for axis in range(values.ndim):
            # Earlier axes have this stride already.
            part = tuple(slice(None, None, stride if other <= axis else 2 * stride) for other in range(values.ndim))
            lines, are_known = (np.moveaxis(array[part], axis, 0) for array in (filled, known))
            with np.errstate(invalid="ignore"):
                lines[1::2] = np.where(are_known[1::2], lines[1::2], (lines[:-1:2] + lines[2::2]) / 2)
    return filled
