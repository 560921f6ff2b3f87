"""What all of lossland's figures share. Nothing here changes a global matplotlib setting."""

import io
import string
from collections.abc import Iterable
from typing import Any

from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ..errors import FilePath
from ..store.files import check_writable, write_atomically

# Okabe and Ito's colours, which stay apart under the common kinds of colour blindness.
COLOURS = ("#D55E00", "#0072B2", "#009E73", "#E69F00", "#CC79A7", "#56B4E9", "#000000")
PLAIN, RESIDUAL = COLOURS[:2]
COLOUR_MAP = "viridis"
IMAGE_SUFFIXES = (".png", ".pdf", ".svg")


def figure(width: float, height: float) -> Figure:
    """A figure of this size in inches."""
    return pyplot.figure(figsize=(width, height), layout="constrained")


def panels(rows: int, columns: int, size: tuple[float, float] = (3.8, 3.1), **options: Any) -> tuple[Figure, Any]:
    """A figure and its axes, each of `size` inches. `options` go to `Figure.subplots`."""
    sheet = figure(size[0] * columns, size[1] * rows)
    axes = sheet.subplots(rows, columns, **options)
    for ax in sheet.axes:
        ax.spines[["top", "right"]].set_visible(False)
        ax.set_prop_cycle(color=COLOURS)
    return sheet, axes


def axes_or_new(ax: Axes | None) -> Axes:
    return panels(1, 1, (5.2, 4.0))[1] if ax is None else ax


def literal(text: object) -> str:
    """A user's text, so that matplotlib neither reads it as mathematics nor hides it from a legend."""
    escaped = str(text).replace("$", r"\$")
    return "\N{ZERO WIDTH SPACE}" + escaped if escaped.startswith("_") else escaped


def letter(axes: Iterable[Axes], titles: Iterable[str]) -> None:
    """Title the panels (a), (b), ..."""
    for ax, mark, title in zip(axes, string.ascii_lowercase, titles, strict=False):
        ax.set_title(f"({mark}) {title}", loc="left", fontsize=10)


def save(drawing: Figure | Axes, path: FilePath, dpi: int = 200) -> None:
    """Write a figure, or the figure of an axes, as PNG, PDF or SVG."""
    path = check_writable(path, *IMAGE_SUFFIXES)
    sheet = drawing.get_figure(root=True)
    assert sheet is not None
    sheet.savefig(buffer := io.BytesIO(), format=path.suffix[1:].lower(), dpi=dpi)
    write_atomically(path, buffer.getvalue())
