"""Several surfaces on one scale."""

import math
from collections.abc import Sequence
from typing import Any, Literal, get_args

from matplotlib.figure import Figure

from ..errors import check_choice
from .colours import add_colorbar
from .contours import contour
from .reliefs import relief
from .scales import Scale, chosen, shared_scale
from .sheets import Titled, titled, value_label
from .style import columns_that_fit, figure, figure_width
from .surfaces import surface
from .text import em

View = Literal["surface", "contour", "relief"]
# The least width of a panel in ems, and its height over its width.
_SHAPES = {"surface": (14, 0.9), "contour": (11, 0.92), "relief": (11, 0.82)}
_PAGE_HEIGHT = 8.5


def compare(
    results: Titled,
    *,
    views: Sequence[View] = ("surface", "contour"),
    variable: str | None = None,
    scale: Scale | None = None,
    levels: Sequence[float] | None = None,
    width: float | None = None,
) -> Figure:
    """Titled surfaces side by side, a row for each view, all on one scale. Those that do not fit go below.

    If their directions were scaled differently, each title says how.

    >>> figure = ll.plot.compare({"all": result, "left half": result.sel(x=slice(None, 0))}, views=["contour"])
    """
    results, width = titled(results), figure_width(width)
    for view in views:
        check_choice("a view", view, get_args(View))
    variable = chosen(results.values(), variable)
    scale = scale or shared_scale(list(results.values()), variable)
    least = max(_SHAPES[view][0] for view in views)
    across = columns_that_fit(len(results), width, least)
    # With one result to a row, its views may stand side by side instead.
    beside = across == 1 and columns_that_fit(len(views), width, least) == len(views)
    across, stacked = (len(views), 1) if beside else (across, len(views))
    blocks = len(results) if beside else math.ceil(len(results) / across)
    heights = [min(width / across, 24 * em()) * _SHAPES[view][1] for view in views[:stacked]] * blocks
    height = sum(heights) + (4.5 + 2.5 * blocks) * em()
    # Panels shrink to fit a page, but not to less than half.
    sheet = figure(width, min(height, max(_PAGE_HEIGHT, height / 2)))
    cells = sheet.add_gridspec(len(heights), across, height_ratios=heights)
    for count, (title, result) in enumerate(results.items()):
        for rank, view in enumerate(views):
            row, column = (count, rank) if beside else (count // across * stacked + rank, count % across)
            ax = sheet.add_subplot(cells[row, column], projection="3d" if view == "surface" else None)
            options: dict[str, Any] = {"variable": variable, "scale": scale, "colorbar": False, "title": title}
            if view == "contour":
                contour(result, ax, levels=levels, **options)
            else:
                (surface if view == "surface" else relief)(result, ax, **options)
            if rank:
                ax.set_title("")
    add_colorbar(sheet.axes, scale, value_label(result, variable), below=True)
    return sheet
