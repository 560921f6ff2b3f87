"""A surface as a lit relief without axes, as in Figure 1 of Li et al. (2018).

Each column of pixels sees one vertical cut through the surface, and each pixel the first place where that cut passes
its height. That hides what must be hidden, and shows a funnel's underside, in a fraction of a second.
"""

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from scipy import ndimage

from .colours import add_colorbar, colours_of, explain_gaps
from .scales import Scale, chosen, shared_scale
from .sheets import Sheet, value_label
from .style import axes_or_new

# The plane is a square of side 1, and the scale is this high.
_HEIGHT = 0.72
_COLUMNS, _DEPTHS, _NODES = 1100, 1500, 400
# Towards the light: to the right, away from the viewer, and up.
_LIGHT = np.array([-0.55, -0.5, 0.67])
_AMBIENT, _GLOSS, _SHARPNESS = 0.45, 0.22, 24


def relief(
    result: xr.Dataset,
    ax: Axes | None = None,
    *,
    variable: str | None = None,
    scale: Scale | None = None,
    title: str | None = None,
    colorbar: bool = True,
    azimuth: float = -60,
    elevation: float = 24,
    width: float | None = None,
) -> Axes:
    """The lit surface without axes, as in Li et al.'s Figure 1.

    Heights and colours follow `scale`, so reliefs that share one can be compared. Angles are in degrees.

    Only the shading is smoothed: heights are interpolated linearly, so no pit or peak is made up.

    >>> ax = ll.plot.relief(result, azimuth=-40)
    """
    variable = chosen([result], variable)
    sheet, scale = Sheet.of(result, variable), scale or shared_scale([result], variable)
    ax = axes_or_new(ax, width)
    ax.imshow(_picture(sheet, scale, np.radians(azimuth), np.radians(elevation)), origin="lower", aspect="equal")
    ax.set_axis_off()
    explain_gaps(ax, sheet, crosses=False, corner="lower right")
    ax.set_title(sheet.title(title))
    if colorbar:
        add_colorbar([ax], scale, value_label(result, variable))
    return ax


def _picture(sheet: Sheet, scale: Scale, azimuth: float, elevation: float) -> np.ndarray:
    """RGBA, with the lowest row first."""
    uncut, diverged = sheet.resampled(scale.uncut_height(sheet.z), _NODES)
    heights = _standing(uncut, diverged, scale)
    # On the plane, as (y, x): to the viewer's right, and away from the viewer.
    right, away = np.array([np.cos(azimuth), -np.sin(azimuth)]), -np.array([np.sin(azimuth), np.cos(azimuth)])
    reach = np.abs(right).sum() / 2
    across = np.linspace(-reach, reach, _COLUMNS + 2)[1:-1, None]
    depths = _within_the_square(across, right, away)

    def nodes(across: np.ndarray, depths: np.ndarray) -> np.ndarray:
        return (0.5 + np.multiply.outer(right, across) + np.multiply.outer(away, depths)) * (_NODES - 1)

    def at(field: np.ndarray, places: np.ndarray, order: int = 1) -> np.ndarray:
        return ndimage.map_coordinates(field, places, order=order, mode="nearest")

    rises = depths * np.sin(elevation) + at(heights, nodes(across, depths)) * np.cos(elevation)
    # A pit or a peak lies rarely at a corner, so the picture leaves less room than the whole box would take.
    low, high = -0.55 * reach * np.sin(elevation), reach * np.sin(elevation) + _HEIGHT * np.cos(elevation)
    rows = np.arange(min(low, rises.min()), high, 2 * reach / _COLUMNS)
    seen = np.array([_first_crossings(rise, depth, rows) for rise, depth in zip(rises, depths, strict=True)]).T
    hit = np.isfinite(seen)
    places = nodes(np.broadcast_to(across.T, seen.shape)[hit], seen[hit])
    shown = np.where(at(np.isnan(uncut), places, 0), np.nan, at(np.nan_to_num(uncut, nan=scale.ends[1]), places))
    colours = colours_of(shown, at(diverged, places, 0), scale)
    cell = _NODES / max(sheet.computed_side, 1)
    slopes = np.array(
        [at(one, places) for one in np.gradient(ndimage.gaussian_filter(heights, cell / 2.5), 1 / _NODES)]
    )
    normals = np.stack([-right @ slopes, -away @ slopes, np.ones(slopes.shape[1])], axis=1)
    is_underside = (rows[:, None] < rises[:, 0])[hit]
    picture = np.zeros((*seen.shape, 4))
    picture[hit] = _lit(colours, np.where(is_underside[:, None], -normals, normals), elevation)
    return np.rint(255 * picture).astype(np.uint8)


def _standing(uncut: np.ndarray, diverged: np.ndarray, scale: Scale) -> np.ndarray:
    """Heights from 0 to _HEIGHT. Diverged cells stand at the top, and uncomputed ones level with the nearest."""
    bottom, top = scale.ends
    unit = np.where(diverged, 1, (uncut - bottom) / (top - bottom)).clip(0, 1)
    if np.isnan(unit).all():
        return np.zeros_like(unit)
    nearest = ndimage.distance_transform_edt(np.isnan(unit), return_distances=False, return_indices=True)
    return _HEIGHT * unit[tuple(nearest)]


def _within_the_square(across: np.ndarray, right: np.ndarray, away: np.ndarray) -> np.ndarray:
    """(columns, depths): each cut from the square's near edge to its far one."""
    with np.errstate(divide="ignore", invalid="ignore"):
        ends = (np.array([-0.5, 0.5])[:, None, None] - across * right) / away
    return np.linspace(ends.min(axis=0).max(axis=1), ends.max(axis=0).min(axis=1), _DEPTHS, axis=1)


def _first_crossings(rises: np.ndarray, depths: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """The depth that each row sees, or NaN. Rows below the near edge see the underside."""
    above = np.searchsorted(np.maximum.accumulate(rises), rows)
    below = np.searchsorted(np.maximum.accumulate(-rises), -rows)
    return np.append(depths, np.nan)[np.where(rows < rises[0], below, above)]


def _lit(colours: np.ndarray, normals: np.ndarray, elevation: float) -> np.ndarray:
    """Blinn and Phong's model: a matt light from one side, and its highlight."""
    normals = normals / np.linalg.norm(normals, axis=1, keepdims=True)
    halfway = _LIGHT + np.array([0, -np.cos(elevation), np.sin(elevation)])
    # The light wraps round a little, so that an underside keeps its shape.
    matt = _AMBIENT + (1.05 - _AMBIENT) * ((normals @ _LIGHT + 0.4) / 1.4).clip(0)
    gloss = _GLOSS * (normals @ halfway / np.linalg.norm(halfway)).clip(0) ** _SHARPNESS
    colours[:, :3] = (colours[:, :3] * matt[:, None] + gloss[:, None]).clip(0, 1)
    return colours
