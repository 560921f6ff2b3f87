"""The colours of a surface, and of the cells that have no value on its scale."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps, rcParams
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Colormap, to_rgba
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter, NullLocator

from .scales import Scale, number
from .sheets import Sheet
from .text import em, label, small

DIVERGED, NOT_COMPUTED, _BELOW, _ABOVE = "#F6C9C0", "0.62", "#000000", "#FFF8D0"
CROSSES: dict[str, Any] = {"marker": "x", "color": "#B02000", "s": 10, "linewidths": 0.8}


def colour_map() -> Colormap:
    """Values beyond the scale get colours of their own, which the colour bar's arrows show."""
    return colormaps[rcParams["image.cmap"]].with_extremes(under=_BELOW, over=_ABOVE)


def colours_of(heights: np.ndarray, diverged: np.ndarray, scale: Scale) -> np.ndarray:
    """RGBA for uncut heights. Those that are NaN have either `diverged` or not been computed."""
    bottom, top = scale.ends
    unit = (np.nan_to_num(heights, nan=bottom) - bottom) / (top - bottom)
    colours = colour_map()(np.where(np.abs(unit - 0.5) < 0.5 + 1e-9, unit.clip(0, 1), unit))
    colours[np.isnan(heights)] = to_rgba(NOT_COMPUTED)
    colours[diverged] = to_rgba(DIVERGED)
    return colours


def explain_gaps(ax: Axes, sheet: Sheet, crosses: bool = True, corner: Any = None) -> None:
    entries: list[Any] = []
    if len(sheet.diverged):
        name = f"NaN or infinite ({len(sheet.diverged)})"
        cross = Line2D([], [], marker="x", color=CROSSES["color"], linestyle="", label=name)
        entries.append(cross if crosses else Patch(color=DIVERGED, label=name))
    if (np.isnan(sheet.z) & ~sheet.is_diverged).any():
        entries.append(Patch(color=NOT_COMPUTED, label="not computed"))
    if entries:
        ax.legend(
            handles=entries,
            loc=corner or _corner_away_from(~np.isfinite(sheet.z)),
            fontsize=small(),
            handlelength=1,
            borderpad=0.25,
        )


def _corner_away_from(gaps: np.ndarray) -> Any:
    rows, columns = (max(1, size // 3) for size in gaps.shape)
    corners = {
        "upper right": gaps[-rows:, -columns:],
        "upper left": gaps[-rows:, :columns],
        "lower right": gaps[:rows, -columns:],
        "lower left": gaps[:rows, :columns],
    }
    # A legend is wide, so the gaps along its whole edge count too.
    edges = {"upper": gaps[-rows:].sum(), "lower": gaps[:rows].sum()}
    return min(corners, key=lambda name: corners[name].sum() + edges[name[:5]])


def add_colorbar(axes: Sequence[Axes], scale: Scale, name: str, below: bool = False) -> None:
    """One colour bar beside all these axes, or below them.

    >>> scale = ll.plot.shared_scale([result])
    >>> bar = ll.plot.add_colorbar([ll.plot.contour(result, scale=scale, colorbar=False)], scale, "loss", below=True)
    """
    figure = axes[0].get_figure(root=True)
    assert figure is not None
    boxes = np.array([ax.get_position(original=True).get_points() for ax in axes]) * figure.get_size_inches()
    length = 0.8 * np.ptp(boxes[..., 0 if below else 1])
    bar = axes[0].figure.colorbar(
        ScalarMappable(scale.norm, colour_map()),
        ax=list(axes),
        location="bottom" if below else "right",
        label=label(name) + scale.note,
        extend=scale.extend,
        ticks=scale.levels(int(np.clip(length / em() / (3 if below else 2), 4, 10))),
        format=FuncFormatter(lambda value, _: number(value)),
        shrink=0.8,
        aspect=length / (0.7 * em()),
        pad=0.03,
        panchor=False,
    )
    bar.long_axis.set_minor_locator(NullLocator())
