"""A surface on 3-D axes."""

from typing import Any

import numpy as np
import xarray as xr
from matplotlib.colors import LightSource
from matplotlib.ticker import MaxNLocator

from ..errors import LosslandError
from .colours import CROSSES, add_colorbar, colours_of, explain_gaps
from .scales import Scale, chosen, shared_scale
from .sheets import Sheet, axis_label, value_label
from .style import figure, figure_width
from .text import em, small

_NODES = 101


def surface(
    result: xr.Dataset,
    ax: Any = None,
    *,
    variable: str | None = None,
    scale: Scale | None = None,
    title: str | None = None,
    colorbar: bool = True,
    width: float | None = None,
) -> Any:
    """A shaded surface on 3-D axes, cut level at the ends of the scale. Crosses on top mark diverged points.

    >>> ax = ll.plot.surface(result, title="an MLP")
    """
    variable = chosen([result], variable)
    sheet, scale = Sheet.of(result, variable), scale or shared_scale([result], variable)
    if ax is None:
        ax = figure(figure_width(width), 0.7 * figure_width(width) + 5 * em()).add_subplot(projection="3d")
    if ax.name != "3d":
        raise LosslandError('a surface needs 3-D axes: add_subplot(projection="3d")')
    bottom, top = scale.ends
    x, y, uncut = sheet.subdivided(scale.uncut_height(sheet.z), _NODES)
    if np.isfinite(uncut).any():
        heights, colours = np.clip(uncut, bottom, top), colours_of(uncut, np.zeros(uncut.shape, bool), scale)
        colours[..., :3] *= _brightness((heights - bottom) / (top - bottom))[..., None]
        flat: dict[str, Any] = {"rstride": 1, "cstride": 1, "shade": False, "linewidth": 0, "antialiased": False}
        ax.plot_surface(*np.meshgrid(x, y), heights, facecolors=colours, rasterized=True, **flat)
    if len(sheet.diverged):
        ax.scatter(*sheet.diverged.T, top, depthshade=False, rasterized=len(sheet.diverged) > 500, **CROSSES)
    explain_gaps(ax, sheet, corner="upper left")
    ax.set(xlim=sheet.x[[0, -1]], ylim=sheet.y[[0, -1]], zlim=(bottom, top))
    _label_axes(ax, result, scale)
    ax.set_title(sheet.title(title))
    if colorbar:
        add_colorbar([ax], scale, value_label(result, variable), below=True)
    return ax


def _brightness(unit: np.ndarray) -> np.ndarray:
    slopes = np.gradient(np.nan_to_num(unit, nan=1.0), *(np.linspace(0, 1, size) for size in unit.shape))
    normals = np.stack([-slopes[1], -slopes[0], np.ones_like(unit)], axis=-1)
    normals /= np.linalg.norm(normals, axis=-1, keepdims=True)
    return 0.68 + 0.32 * normals @ LightSource(200, 45).direction


def _label_axes(ax: Any, result: xr.Dataset, scale: Scale) -> None:
    """matplotlib does not lay out the text of 3-D axes, so there is only as much as their size leaves room for."""
    room = min(ax.get_position(original=True).size * ax.get_figure(root=True).get_size_inches()) / em()
    ticks, texts = scale.ticks(int(np.clip(room / 3.5, 2, 7)))
    ax.set_zticks(scale.height(ticks), texts, ha="left")
    for axis, name in [(ax.xaxis, "x"), (ax.yaxis, "y")]:
        text = axis_label(result, name)
        axis.set_label_text(text if len(text) < 0.8 * room else name, size=small())
        axis.labelpad = 1.6 * small() - 21
        axis.set_major_locator(
            MaxNLocator(2, min_n_ticks=3, steps=[1, 2, 5, 10], prune="upper" if name == "x" else None)
        )
        axis.set_tick_params(labelsize=small(), pad=0.4 * small() - 8)
    ax.zaxis.set_tick_params(labelsize=small(), pad=-4)
    for axis in (ax.xaxis, ax.yaxis, ax.zaxis):
        axis.set_pane_color((1, 1, 1, 0))
    ax.view_init(elev=28, azim=-58)
    ax.set_box_aspect((1, 1, 0.8), zoom=0.9)
