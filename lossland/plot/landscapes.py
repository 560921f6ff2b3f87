"""Loss surfaces as contours, as shaded reliefs, and side by side."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import xarray as xr
from matplotlib import colormaps, patheffects
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LightSource
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullLocator

from ..errors import LosslandError
from .scales import Scale, chosen, number, shared_scale
from .sheets import Sheet, Titled, axis_label, titled, value_label
from .style import COLOUR_MAP, PLAIN, axes_or_new, figure

View = Literal["surface", "contour"]
_DIVERGED: dict[str, Any] = {"marker": "x", "color": "#D55E00", "s": 14, "linewidths": 0.9}
_BANDS = 64


def contour(
    result: xr.Dataset,
    ax: Axes | None = None,
    *,
    variable: str | None = None,
    scale: Scale | None = None,
    levels: Sequence[float] | None = None,
    title: str | None = None,
    colorbar: bool = True,
) -> Axes:
    """Labelled contours over a coloured map. Crosses mark NaN or infinite points; grey is not computed.

    `variable="loss_stderr"` shows the error of a sampled surface.
    """
    variable = chosen([result], variable)
    sheet, scale = Sheet.of(result, variable), scale or shared_scale([result], variable)
    ax = axes_or_new(ax)
    ax.set_facecolor("0.88")
    finite = sheet.z[np.isfinite(sheet.z)]
    if finite.size:
        heights = np.ma.masked_invalid(scale.uncut_height(sheet.z))
        bands = np.linspace(*scale.ends, _BANDS + 1)
        ax.contourf(sheet.x, sheet.y, heights, bands, cmap=COLOUR_MAP, extend="both", rasterized=True)
        # Lines go on where the colours stop.
        uncut = replace(scale, high=max(scale.high, finite.max()))
        wanted = scale.levels() if levels is None else np.sort(levels)
        if levels is None and uncut.high > 10 * scale.high > 0:
            wanted = np.union1d(wanted, replace(uncut, low=scale.high).levels(5))
        wanted = wanted[(wanted > max(finite.min(), scale.low)) & (wanted < finite.max())]
        if wanted.size:
            lines = ax.contour(
                sheet.x, sheet.y, heights, uncut.height(wanted), colors="white", linewidths=0.6, linestyles="-"
            )
            _label_lines(ax, lines, dict(zip(lines.levels, map(number, wanted), strict=True)))
    if len(sheet.diverged):
        ax.scatter(*sheet.diverged.T, label=sheet.diverged_label, clip_on=False, zorder=3, **_DIVERGED)
        ax.legend(loc="upper right", fontsize=8)
    if "path_y" in result:
        _draw_path(ax, result["path_x"].values, result["path_y"].values)
    ax.set(xlabel=axis_label(result, "x"), ylabel=axis_label(result, "y"))
    ax.set(xlim=sheet.x[[0, -1]], ylim=sheet.y[[0, -1]])
    # Distances are true only at equal scales, which a very long plane cannot afford.
    if 1 / 3 <= np.ptp(sheet.x) / np.ptp(sheet.y) <= 3:
        ax.set_aspect("equal")
    ax.locator_params(nbins=5)
    ax.set_title(sheet.title(title), fontsize=11)
    if colorbar:
        add_colorbar([ax], scale, value_label(result, variable))
    return ax


def _draw_path(ax: Axes, x: np.ndarray, y: np.ndarray) -> None:
    """Three checkpoints are numbered; a longer path is a line from a dot to a star."""
    marks: dict[str, Any] = {"color": PLAIN, "markeredgecolor": "white", "markeredgewidth": 0.5, "zorder": 4}
    if len(x) <= 3:
        ax.plot(x, y, "o", markersize=13, **marks)
        for count, place in enumerate(zip(x, y, strict=True), start=1):
            ax.text(*place, str(count), color="white", size=8, ha="center", va="center", zorder=5)
    else:
        ax.plot(x, y, "o-", markersize=4, linewidth=1.4, **marks)
        ax.plot(x[-1], y[-1], "*", markersize=14, **marks)


def _label_lines(ax: Axes, lines: Any, texts: dict[float, str]) -> None:
    """One label a level, on a long line, as far as can be from the other labels and from the frame."""
    box = np.array([ax.dataLim.min, ax.dataLim.size])
    taken: list[np.ndarray] = []
    for level, segments in zip(lines.levels, lines.allsegs, strict=True):
        longest = max(segments, key=len, default=np.empty((0, 2)))
        spots = (longest - box[0]) / box[1]
        if len(spots) < 2 or np.ptp(spots, axis=0).max() < 0.06:
            continue
        room = 2 * np.minimum(spots, 1 - spots).min(1)
        for other in taken:
            room = np.minimum(room, np.linalg.norm((spots - other) * [0.7, 1], axis=1))
        if room.max() > 0.06:
            taken.append(spots[room.argmax()])
            outline = [patheffects.withStroke(linewidth=1.8, foreground="0.15")]
            x, y = longest[room.argmax()]
            ax.text(x, y, texts[level], color="white", size=7.5, ha="center", va="center", path_effects=outline)


def surface(
    result: xr.Dataset,
    ax: Any = None,
    *,
    variable: str | None = None,
    scale: Scale | None = None,
    title: str | None = None,
    colorbar: bool = True,
) -> Any:
    """A shaded relief on 3-D axes, cut level at the ends of the scale. Crosses on top mark diverged points."""
    variable = chosen([result], variable)
    sheet, scale = Sheet.of(result, variable), scale or shared_scale([result], variable)
    ax = figure(5.6, 4.4).add_subplot(projection="3d") if ax is None else ax
    if ax.name != "3d":
        raise LosslandError('a surface needs 3-D axes: add_subplot(projection="3d")')
    bottom, top = scale.ends
    x, y, heights = sheet.refined(scale.uncut_height(sheet.z))
    heights = np.clip(heights, bottom, top)
    if np.isfinite(heights).any():
        unit = (heights - bottom) / (top - bottom)
        slopes = np.gradient(np.nan_to_num(unit, nan=1.0), np.linspace(0, 1, len(y)), np.linspace(0, 1, len(x)))
        normals = np.stack([-slopes[1], -slopes[0], np.ones_like(unit)], axis=-1)
        normals /= np.linalg.norm(normals, axis=-1, keepdims=True)
        colours = colormaps[COLOUR_MAP](unit)
        colours[..., :3] *= (0.68 + 0.32 * normals @ LightSource(200, 45).direction)[..., None]
        ax.plot_surface(
            *np.meshgrid(x, y),
            heights,
            facecolors=colours,
            rstride=1,
            cstride=1,
            shade=False,
            linewidth=0,
            antialiased=False,
            rasterized=True,
        )
    if len(sheet.diverged):
        ax.scatter(*sheet.diverged.T, top, label=sheet.diverged_label, depthshade=False, **_DIVERGED)
        ax.legend(loc="upper right", fontsize=8)
    ticks, texts = scale.ticks(7)
    ax.set_zticks(scale.height(ticks), texts, ha="left")
    ax.set(xlim=sheet.x[[0, -1]], ylim=sheet.y[[0, -1]], zlim=(bottom, top))
    labels = axis_label(result, "x"), axis_label(result, "y"), value_label(result, variable)
    for axis, label in zip((ax.xaxis, ax.yaxis, ax.zaxis), labels, strict=True):
        axis.set_label_text(label, size=9)
        axis.labelpad = 2 * max(map(len, texts)) - 5 if axis is ax.zaxis else -4
        axis.set_pane_color((1, 1, 1, 0))
        axis.set_tick_params(labelsize=8, pad=-3 if axis is ax.zaxis else -2)
        if axis is not ax.zaxis:
            axis.set_major_locator(MaxNLocator(3, steps=[1, 2, 5, 10]))
    ax.view_init(elev=28, azim=-58)
    ax.set_box_aspect((1, 1, 0.8), zoom=0.92)
    ax.set_title(sheet.title(title), fontsize=11)
    if colorbar:
        add_colorbar([ax], scale, labels[2])
    return ax


def add_colorbar(axes: Sequence[Axes], scale: Scale, label: str) -> None:
    """One colour bar beside all these axes."""
    bar = axes[0].figure.colorbar(
        ScalarMappable(scale.norm, COLOUR_MAP),
        ax=list(axes),
        label=label + (" (log scale)" if scale.log else ""),
        extend=scale.extend,
        ticks=scale.levels(10),
        format=FuncFormatter(lambda value, _: number(value)),
        shrink=0.8,
        aspect=28,
    )
    bar.ax.yaxis.set_minor_locator(NullLocator())


def compare(
    results: Titled,
    *,
    views: Sequence[View] = ("surface", "contour"),
    variable: str | None = None,
    scale: Scale | None = None,
    levels: Sequence[float] | None = None,
) -> Figure:
    """Titled surfaces side by side, a row for each view, all on one scale."""
    results = titled(results)
    variable = chosen(results.values(), variable)
    scale = scale or shared_scale(list(results.values()), variable)
    sheet = figure(4.3 * len(results) + 1.5, 3.9 * len(views))
    cells = sheet.add_gridspec(len(views), len(results))
    for column, (title, result) in enumerate(results.items()):
        for row, view in enumerate(views):
            ax = sheet.add_subplot(cells[row, column], projection="3d" if view == "surface" else None)
            options: dict[str, Any] = {"variable": variable, "scale": scale, "colorbar": False}
            options["title"] = title
            surface(result, ax, **options) if view == "surface" else contour(result, ax, levels=levels, **options)
            ax.title.set_visible(not row)
            if view == "contour":
                # The layout leaves too little room for the label of a square that is centred in its cell.
                ax.set_anchor("W")
    add_colorbar(sheet.axes, scale, value_label(result, variable))
    return sheet
