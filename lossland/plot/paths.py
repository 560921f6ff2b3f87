"""Training paths on their surfaces, still and moving."""

import io
from typing import Any

import numpy as np
import xarray as xr
from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image

from ..errors import FilePath, LosslandError
from ..store.files import check_writable, write_atomically
from .contours import contour
from .style import COLOURS, apply_defaults, axes_or_new, figure, figure_width
from .text import em, literal


def off_plane(result: xr.Dataset, ax: Axes | None = None, *, width: float | None = None) -> Axes:
    """The loss that a path really had, beside the interpolated loss under its shadow on the plane.

    >>> on_plane = ll.pca_plane([snapshot.params for snapshot in run.snapshots]).surface(loss, data, points=5)
    >>> ax = ll.plot.off_plane(on_plane)
    """
    ax = axes_or_new(ax, width)
    under = result["loss"].interp(x=result["path_x"], y=result["path_y"])
    ax.plot(result["snapshot"], result["path_loss"], ".-", color=COLOURS[0], label="true loss")
    ax.plot(result["snapshot"], under, "--", color="0.3", label="plane under it")
    ax.set(xlabel=_along(result), ylabel="loss", yscale="log" if result["path_loss"].min() > 0 else "linear")
    ax.legend(frameon=False)
    return ax


def _along(result: xr.Dataset) -> str:
    return literal(result["snapshot"].attrs.get("long_name", "snapshot"))


def trajectory(result: xr.Dataset, axes: Any = None, *, width: float | None = None, **options: Any) -> Figure:
    """On three axes: the contours with the path, its true loss, and its distance from the plane.

    The contour under a projected point is not the loss that it had. `options` go to `contour`.

    >>> on_plane = ll.pca_plane([snapshot.params for snapshot in run.snapshots]).surface(loss, data, points=5)
    >>> figure = ll.plot.trajectory(on_plane)
    """
    if "path_y" not in result:
        raise LosslandError("this result holds no path; compute it with Plane.surface")
    if axes is None:
        width = figure_width(width)
        is_wide = width > 44 * em()
        sheet = figure(width, max(0.45 * width, 24 * em()) if is_wide else 0.7 * width + 21 * em())
        ratios = {"width_ratios": (1.5, 1)} if is_wide else {"height_ratios": (2.3, 1, 1)}
        axes = list(sheet.subplot_mosaic("ab;ac" if is_wide else "a;b;c", gridspec_kw=ratios).values())
        for ax in axes[1:]:
            apply_defaults(ax)
    contour(result, axes[0], **options)
    off_plane(result, axes[1])
    axes[2].plot(result["snapshot"], result["path_distance"], ".-", color=COLOURS[0])
    axes[2].set(xlabel=_along(result), ylabel="off the plane")
    axes[2].set_ylim(bottom=0)
    return axes[0].get_figure(root=True)


def animate(result: xr.Dataset, path: FilePath, seconds_a_frame: float = 0.15, *, width: float | None = None) -> None:
    """Write `trajectory` as a GIF in which a marker follows the path.

    >>> on_plane = ll.pca_plane([snapshot.params for snapshot in run.snapshots]).surface(loss, data, points=5)
    >>> ll.plot.animate(on_plane, "path.gif")
    """
    check_writable(path, ".gif")
    sheet = trajectory(result, width=width)
    canvas, steps = FigureCanvasAgg(sheet), result["snapshot"]
    tracks = [(result["path_x"], result["path_y"]), (steps, result["path_loss"]), (steps, result["path_distance"])]
    markers = [ax.plot([], [], "o", color="black", mec="white", ms=9, zorder=9)[0] for ax in sheet.axes[:3]]
    canvas.draw()
    background, frames = canvas.copy_from_bbox(sheet.bbox), []
    for index in range(len(steps)):
        canvas.restore_region(background)
        for marker, (x, y) in zip(markers, tracks, strict=True):
            marker.set_data(x.values[[index]], y.values[[index]])
            sheet.draw_artist(marker)
        frames.append(Image.fromarray(np.array(canvas.buffer_rgba())).convert("RGB"))
    pyplot.close(sheet)
    buffer = io.BytesIO()
    frames[0].save(buffer, "GIF", save_all=True, append_images=frames[1:], duration=1000 * seconds_a_frame, loop=0)
    write_atomically(path, buffer.getvalue())
