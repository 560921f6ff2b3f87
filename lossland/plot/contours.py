"""A surface as a map with contours."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr
from matplotlib import rcParams
from matplotlib.axes import Axes

from .colours import CROSSES, add_colorbar, colour_map, colours_of, explain_gaps
from .fitting import OPTIONAL
from .scales import Scale, chosen, number, shared_scale
from .sheets import Sheet, axis_label, value_label
from .style import PLAIN, axes_or_new
from .text import em, small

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
    width: float | None = None,
) -> Axes:
    """Labelled contours over a coloured map. Crosses on pink mark NaN or infinite points; grey is not computed.

    `variable="loss_stderr"` shows the error of a sampled surface.

    >>> ax = ll.plot.contour(result, variable="accuracy", width=3.25)
    """
    variable = chosen([result], variable)
    sheet, scale = Sheet.of(result, variable), scale or shared_scale([result], variable)
    ax = axes_or_new(ax, width, aspect=0.8)
    heights = scale.uncut_height(sheet.z)
    path = np.column_stack([result["path_x"], result["path_y"]]) if "path_y" in result else np.empty((0, 2))
    if np.isfinite(heights).any():
        bottom, top = scale.ends
        bands = np.linspace(bottom - 1e-9 * (top - bottom), top + 1e-9 * (top - bottom), _BANDS + 1)
        ax.contourf(sheet.x, sheet.y, heights, bands, cmap=colour_map(), extend="both").set_rasterized(True)
        _draw_lines(ax, sheet, scale, levels, path)
    if np.isnan(heights).any():
        # Contours leave out every cell beside a gap. There each point shows as a patch of its own.
        patches = colours_of(heights, sheet.is_diverged, scale)
        ax.pcolormesh(sheet.x, sheet.y, patches, shading="nearest", zorder=0, rasterized=True)
    if len(sheet.diverged):
        ax.scatter(*sheet.diverged.T, clip_on=False, zorder=3, rasterized=len(sheet.diverged) > 500, **CROSSES)
    explain_gaps(ax, sheet)
    if len(path):
        _draw_path(ax, result)
    ax.set(xlabel=axis_label(result, "x"), ylabel=axis_label(result, "y"))
    ax.set(xlim=sheet.x[[0, -1]], ylim=sheet.y[[0, -1]])
    # Distances are true only at equal scales, which a very long plane cannot afford.
    if 1 / 3 <= np.ptp(sheet.x) / np.ptp(sheet.y) <= 3:
        ax.set_aspect("equal")
    ax.locator_params(nbins=4 if _room(ax) > 14 else 2, steps=[1, 2, 5, 10])
    ax.set_title(sheet.title(title))
    if colorbar:
        add_colorbar([ax], scale, value_label(result, variable))
    return ax


def _room(ax: Axes) -> float:
    """The shorter side in ems, roughly: the layout is not yet made."""
    return min(ax.bbox.size) / ax.figure.dpi / em()


def _draw_lines(ax: Axes, sheet: Sheet, scale: Scale, levels: Sequence[float] | None, path: np.ndarray) -> None:
    finite = sheet.z[np.isfinite(sheet.z)]
    # Lines go on where the colours stop.
    uncut = replace(scale, high=max(scale.high, finite.max()))
    wanted = scale.levels(int(np.clip(0.6 * _room(ax), 8, 20))) if levels is None else np.sort(levels)
    if levels is None and uncut.high > 10 * scale.high > 0:
        wanted = np.union1d(wanted, replace(uncut, low=scale.high).levels(5))
    wanted = wanted[(wanted > max(finite.min(), scale.low)) & (wanted < finite.max())]
    if not wanted.size:
        return
    bottom, top = scale.ends
    colours = ["white" if height < bottom + 0.75 * (top - bottom) else "0.3" for height in uncut.height(wanted)]
    style: dict[str, Any] = {"colors": colours, "linewidths": 0.4 * rcParams["lines.linewidth"], "linestyles": "-"}
    lines = ax.contour(sheet.x, sheet.y, scale.uncut_height(sheet.z), uncut.height(wanted), **style)
    # The lines of a rough surface would make a file of megabytes.
    lines.set_rasterized(sum(len(np.asarray(line.vertices)) for line in lines.get_paths()) > 20_000)
    _label_lines(ax, lines, list(map(number, wanted)), path)


def _draw_path(ax: Axes, result: xr.Dataset) -> None:
    """Three checkpoints are numbered; a longer path is a line from a dot to a star. A diamond is a curve's bend."""
    x, y = result["path_x"].values, result["path_y"].values
    marks: dict[str, Any] = {"color": PLAIN, "markeredgecolor": "white", "markeredgewidth": 0.4, "zorder": 4}
    if len(x) <= 3:
        ax.plot(x, y, "o", markersize=1.5 * small(), **marks)
        for count, place in enumerate(zip(x, y, strict=True), start=1):
            ax.text(*place, str(count), color="white", size=small(), ha="center", va="center", zorder=5)
    else:
        # White, to show in grey too.
        ax.plot(x, y, color="white", linewidth=2 * rcParams["lines.linewidth"], zorder=4)
        ax.plot(x, y, "o-", markersize=0.45 * small(), **marks)
        ax.plot(x[-1], y[-1], "*", markersize=1.5 * small(), **marks)
    if "bend_x" in result:
        ax.plot([x[0], result["bend_x"], x[-1]], [y[0], result["bend_y"], y[-1]], ":", color="white", zorder=3)
        ax.plot(result["bend_x"], result["bend_y"], "D", markersize=0.7 * small(), **marks)


def _label_lines(ax: Axes, lines: Any, texts: Sequence[str], path: np.ndarray) -> None:
    """One label a level, on a long line, as far as can be from the other labels, the path and the frame."""
    box, text_height = np.array([ax.dataLim.min, ax.dataLim.size]), small() / 72 / em() / _room(ax)
    backing = {"boxstyle": "round,pad=0.12", "facecolor": "white", "alpha": 0.75, "linewidth": 0}
    taken = list((path - box[0]) / box[1])
    for text, segments in zip(texts, lines.allsegs, strict=True):
        longest = max(segments, key=len, default=np.empty((0, 2)))
        spots = (longest - box[0]) / box[1]
        # A label must not hide the ring that it names.
        if len(spots) < 2 or (min if (spots[0] == spots[-1]).all() else max)(np.ptp(spots, axis=0)) < 2 * text_height:
            continue
        room = 2 * np.minimum(spots, 1 - spots).min(1)
        for other in taken:
            room = np.minimum(room, np.linalg.norm((spots - other) * [0.6, 1], axis=1))
        if room.max() > 1.6 * text_height:
            taken.append(spots[room.argmax()])
            x, y = longest[room.argmax()]
            ax.text(x, y, text, color="black", size=small(), ha="center", va="center", bbox=backing, gid=OPTIONAL)
