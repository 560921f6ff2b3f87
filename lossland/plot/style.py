"""What all of lossland's figures share. Sizes and fonts follow rcParams, and no global setting is changed."""

import base64
import io
import math
import string
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any

import matplotlib
import numpy as np
from matplotlib import pyplot, rcParams, rcParamsDefault
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ..errors import FilePath, LosslandError
from ..store.files import check_writable, write_atomically
from .fitting import FittingLayout
from .text import em, label

# Okabe and Ito's colours, which stay apart under the common kinds of colour blindness. In grey, the dashes do.
COLOURS = ("#D55E00", "#0072B2", "#009E73", "#E69F00", "#CC79A7", "#56B4E9", "#000000")
DASHES: tuple[Any, ...] = ("--", "-", ":", "-.", (0, (5, 1, 1, 1, 1, 1)), (0, (7, 1.5)), (0, (1, 3)))
PLAIN, RESIDUAL = COLOURS[:2]
IMAGE_SUFFIXES = (".png", ".pdf", ".svg")
# The narrowest of the usual pages: NeurIPS and ICLR. In inches.
TEXT_WIDTH, _WIDTHS = 5.5, (2, 40)
_PAPER = {
    "font.size": 8,
    "axes.titlesize": "medium",
    "axes.titlepad": 5,
    "axes.labelpad": 2,
    "axes.linewidth": 0.6,
    "lines.linewidth": 1.1,
    "lines.markersize": 4,
    "legend.fontsize": 7,
    "legend.title_fontsize": 7,
    "legend.columnspacing": 1,
    "legend.handletextpad": 0.5,
    "legend.labelspacing": 0.25,
    "legend.borderaxespad": 0.2,
    **{f"{axis}tick.{name}": size for axis in "xy" for name, size in [("labelsize", 7), ("major.size", 2.5)]},
    **{f"{axis}tick.{name}": size for axis in "xy" for name, size in [("major.pad", 2), ("major.width", 0.6)]},
    **{f"{axis}tick.{name}": size for axis in "xy" for name, size in [("minor.size", 1.3), ("minor.width", 0.4)]},
}


def _is_default(setting: Any) -> bool:
    return bool(rcParams[setting] == rcParamsDefault[setting])


def paper_style() -> AbstractContextManager[None]:
    """8-point text and fine lines, for each setting that the user's style leaves alone.

    >>> with ll.plot.paper_style():
    ...     ll.plot.save(ll.plot.contour(result, width=3.25), "column.pdf")
    """
    own_fonts = not _is_default("font.size")
    is_font = ("font.size", "labelsize", "fontsize", "titlesize")
    settings: Any = {k: v for k, v in _PAPER.items() if _is_default(k) and not (own_fonts and k.endswith(is_font))}
    return matplotlib.rc_context(settings)


class PaperFigure(Figure):
    """Its files hold real text. In a notebook it shows once, even as the value of a cell."""

    def savefig(self, *arguments: Any, **options: Any) -> None:
        with _real_text():
            super().savefig(*arguments, **options)

    def _ipython_display_(self) -> None:
        from IPython.display import publish_display_data

        shown: dict[str, Any] = {"text/plain": repr(self)}
        if "inline" in matplotlib.get_backend():
            # Or the notebook would show it again at the end of the cell.
            pyplot.close(self)
            self.savefig(buffer := io.BytesIO(), format="png", dpi=2 * self.dpi)
            shown["image/png"] = base64.b64encode(buffer.getvalue()).decode()
        publish_display_data(shown, {"image/png": {"width": round(self.bbox.width)}})


def _real_text() -> AbstractContextManager[None]:
    """By default a PDF gets Type 3 fonts, which many venues refuse, and an SVG gets outlines."""
    return matplotlib.rc_context({"pdf.fonttype": 42, "ps.fonttype": 42, "svg.fonttype": "none"})


def figure_width(width: float | None) -> float:
    """The given width in inches, or else the style's, or else a page's text width.

    >>> ll.plot.figure_width(3.25)
    3.25
    """
    if width is None:
        return TEXT_WIDTH if _is_default("figure.figsize") else rcParams["figure.figsize"][0]
    if not _WIDTHS[0] <= width <= _WIDTHS[1]:
        raise LosslandError(f"a figure's width must be from {_WIDTHS[0]} to {_WIDTHS[1]} inches; got {width}")
    return width


def figure(width: float, height: float) -> Figure:
    """A figure of this size in inches, whose labels break and whose ticks thin out to fit.

    >>> ll.plot.figure(3.25, 2).get_size_inches().tolist()
    [3.25, 2.0]
    """
    return pyplot.figure(figsize=(width, height), layout=FittingLayout(), FigureClass=PaperFigure)


def columns_that_fit(count: int, width: float, least: float) -> int:
    """For `count` panels of at least `least` ems each, in rows that are as even as can be."""
    most = max(1, int(width / (least * em())))
    return math.ceil(count / math.ceil(count / most))


def panels(
    rows: int,
    columns: int,
    size: tuple[float, float] | None = None,
    *,
    width: float | None = None,
    least: float = 14,
    aspect: float = 0.8,
    extra: float = 0,
    squeeze: bool = True,
    **options: Any,
) -> tuple[Figure, Any]:
    """A figure `width` inches wide, and its axes as an array (rows, columns). `options` go to `Figure.subplots`.

    Where a panel would be narrower than `least` ems, the rows become columns or else wrap. A panel is `aspect` times as
    high as wide, and the figure has `extra` ems more for a legend. Or give each panel's `size` in inches.

    >>> figure, axes = ll.plot.panels(2, 3, width=6.75)
    >>> axes.shape
    (2, 3)
    """
    if size is not None:
        width, aspect = width or size[0] * columns, size[1] / size[0]
    width = figure_width(width)
    across = columns_that_fit(columns, width, least)
    is_turned = across < columns and rows > 1 and columns_that_fit(rows, width, least) == rows
    across = rows if is_turned else across
    down = math.ceil(rows * columns / across)
    height = width / across * aspect if size else max(width / across * aspect, min(least + 1, 13.5) * em())
    sheet = figure(width, down * height + extra * em())
    cells = sheet.subplots(down, across, squeeze=False, **options).ravel()
    for ax in cells[rows * columns :]:
        ax.remove()
    for ax in cells[: rows * columns]:
        apply_defaults(ax)
    axes = cells.reshape(columns, rows).T if is_turned else cells[: rows * columns].reshape(rows, columns)
    return sheet, (axes.item() if axes.size == 1 else np.squeeze(axes)) if squeeze else axes


def apply_defaults(ax: Axes) -> None:
    ax.spines[["top", "right"]].set_visible(not _is_default("axes.spines.top") and rcParams["axes.spines.top"])
    if _is_default("axes.prop_cycle"):
        ax.set_prop_cycle(color=COLOURS)


def axes_or_new(ax: Axes | None, width: float | None = None, aspect: float = 0.72) -> Axes:
    if ax is not None:
        if width is not None:
            raise LosslandError("width is for a new figure; give either it or ax")
        return ax
    own = rcParams["figure.figsize"]
    size = figure_width(width), figure_width(width) * (aspect if _is_default("figure.figsize") else own[1] / own[0])
    return panels(1, 1, size)[1]


def letter(axes: Iterable[Axes], titles: Iterable[str]) -> None:
    """Title the panels, and mark them (a), (b), ... in the order in which they are read.

    A title that a panel has already, such as the note that its surface is sampled, goes on a further line.

    >>> figure, axes = ll.plot.panels(1, 2)
    >>> ll.plot.letter(axes, ["plain", "residual"])
    >>> axes[1].get_title("left")
    '(b) residual'
    """

    def place(ax: Axes) -> tuple[float, float]:
        box = ax.get_position(original=True)
        return -round(box.y1, 2), box.x0

    titled = sorted(zip(axes, titles, strict=False), key=lambda pair: place(pair[0]))
    for (ax, title), mark in zip(titled, string.ascii_lowercase, strict=False):
        former = ax.get_title()
        ax.set_title("")
        ax.set_title(f"({mark}) {label(title)}" + f"\n{former}" * bool(former), loc="left")


def save(drawing: Figure | Axes, path: FilePath, dpi: int = 300) -> None:
    """Write a figure, or the figure of an axes, as PNG, PDF or SVG. Dense surfaces are images of `dpi` in all.

    >>> ll.plot.save(ll.plot.contour(result), "surface.svg")
    """
    path = check_writable(path, *IMAGE_SUFFIXES)
    sheet = drawing.get_figure(root=True)
    assert sheet is not None
    with _real_text():
        sheet.savefig(buffer := io.BytesIO(), format=path.suffix[1:].lower(), dpi=dpi)
    write_atomically(path, buffer.getvalue())
