"""A small MLP as a graph."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes

from ..errors import LosslandError
from .style import COLOURS, axes_or_new, figure_width
from .text import small

MAX_UNITS = 16


def network(matrices: Sequence[np.ndarray], ax: Axes | None = None, *, width: float | None = None) -> Axes:
    """The net of `nets.to_matrices`, inputs on the left. A circle holds its unit's bias.

    Edges are blue and solid if positive, orange and dashed if negative, and as thick as they are large.

    >>> ax = ll.plot.network(ll.nets.to_matrices(ll.nets.MLP((2, 3, 1)).init(key)[0]))
    """
    sizes = [matrices[0].shape[1] - 1, *map(len, matrices)]
    if max(sizes) > MAX_UNITS:
        raise LosslandError(f"a graph is readable up to {MAX_UNITS} units a layer; this net has {max(sizes)}")
    ax = axes_or_new(ax, width, aspect=max(0.6, max(sizes) * 3.2 * small() / 72 / figure_width(width)))
    heights = [(size - 1) / 2 - np.arange(size) for size in sizes]
    largest = max(np.abs(matrix[:, 1:]).max() for matrix in matrices) or 1.0
    for layer, matrix in enumerate(matrices):
        for (unit, source), weight in np.ndenumerate(matrix[:, 1:]):
            start, end = float(heights[layer][source]), float(heights[layer + 1][unit])
            style = "-" if weight >= 0 else "--"
            thickness = 0.3 + 2.2 * abs(weight) / largest
            ax.plot([layer, layer + 1], [start, end], style, color=COLOURS[int(weight >= 0)], linewidth=thickness)
            if matrix[:, 1:].size <= 6:
                box = {"facecolor": "white", "edgecolor": "none", "pad": 1}
                ax.text(
                    layer + 0.36,
                    start + 0.36 * (end - start),
                    f"{weight:.2g}",
                    size=small(),
                    ha="center",
                    va="center",
                    bbox=box,
                )
    diameter = 2.9 * small()
    for layer, column in enumerate(heights):
        ax.scatter(
            np.full(len(column), layer), column, diameter**2, "white", edgecolors="0.2", linewidths=0.7, zorder=3
        )
        for unit, height in enumerate(column):
            text = f"{matrices[layer - 1][unit, 0]:.2g}" if layer else f"x{unit + 1}"
            ax.text(layer, height, text, size=small(), ha="center", va="center", zorder=4)
    ax.set(xlim=(-0.3, len(sizes) - 0.7), ylim=(-max(sizes) / 2, max(sizes) / 2))
    ax.set_axis_off()
    return ax
