"""What the figures of several experiments need."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

import lossland as ll

COLOURS = {
    "plain": ll.plot.PLAIN,
    "residual": ll.plot.RESIDUAL,
    "pre-activation": ll.plot.COLOURS[2],
    "looks-linear": ll.plot.COLOURS[3],
}
DASHES = dict(zip(COLOURS, ll.plot.DASHES, strict=False))
# Transformers look like the nets whose blocks theirs resemble.
_ALIKE = {"no shortcuts": "plain", "post-LN": "residual", "pre-LN": "pre-activation"}
COLOURS |= {name: COLOURS[like] for name, like in _ALIKE.items()}
DASHES |= {name: DASHES[like] for name, like in _ALIKE.items()}
# A legend's entry is about this many characters longer than its label, and an inch holds this many.
_HANDLE, _CHARACTERS_AN_INCH = 7, 130


def maps(rows: int, columns: int, width: float | None, extra: float = 3, **options: Any) -> tuple[Figure, Any]:
    """Square panels, with room for a colour bar below them."""
    options = {"least": 11, "aspect": 1.1} | options
    return ll.plot.panels(rows, columns, width=width, extra=extra, **options)


def bands(values: xr.DataArray, ax: Axes, dim: str = "net", **settings: Any) -> None:
    """A band over seeds for each label of `dim`. `settings` go to `ax.set`."""
    for index, label in enumerate(values[dim].values):
        line = {"color": COLOURS.get(label, ll.plot.COLOURS[index]), "ls": DASHES.get(label, ll.plot.DASHES[index])}
        ll.plot.band(values.sel({dim: label}), ax, label=str(label).replace("_", " "), **line)
    if own := ax.get_legend():
        # It explains only the crosses of runs that diverged, which `legend` does for all panels.
        own.remove()
    ax.set(**settings)


def legend(figure: Figure, ax: Axes, crosses: str = "diverged") -> None:
    """The lines of these axes, named above all panels, where they cover no data."""
    entries = {label: line for line, label in zip(*ax.get_legend_handles_labels(), strict=True) if "NaN" not in label}
    if any("NaN" in label for one in figure.axes for label in one.get_legend_handles_labels()[1]):
        entries[crosses] = Line2D([], [], marker="x", color="0.3", linestyle="")
    drawn = figure.legend(entries.values(), entries, loc="outside upper center", frameon=False)
    room = figure.get_figwidth() * _CHARACTERS_AN_INCH / drawn.get_texts()[0].get_fontproperties().get_size_in_points()
    drawn.remove()
    columns = max(1, int(room / (np.mean(list(map(len, entries))) + _HANDLE)))
    figure.legend(entries.values(), entries, loc="outside upper center", frameon=False, ncols=columns)


def dots(values: xr.DataArray, ax: Axes, dim: str, **settings: Any) -> None:
    """A row for each label of `dim`, with a dot for each seed and a bar at their mean."""
    labels = values[dim].values
    for row, label in enumerate(labels):
        one, colour = values.sel({dim: label}).values, COLOURS.get(label, ll.plot.COLOURS[row])
        ax.plot(one, row + np.linspace(-0.15, 0.15, len(one)), ".", color=colour, clip_on=False, in_layout=False)
        if (finite := np.isfinite(one)).any():
            ax.plot([one[finite].mean()] * 2, [row - 0.3, row + 0.3], color="0.2", linewidth=0.8)
        if not finite.all():
            note = f"{np.sum(~finite)} of {len(one)} diverged"
            ax.text(
                1, row, note, transform=ax.get_yaxis_transform(), ha="right", va="center", size=ll.plot.small_text()
            )
    ax.set_yticks(range(len(labels)), [str(label).replace("_", " ") for label in labels])
    ax.set(ylim=(len(labels) - 0.5, -0.5), **settings)


def log_ticks(ax: Axes, values: Iterable[Any]) -> None:
    """A log x axis, marked at just these values."""
    values = np.asarray(values)
    ax.set_xscale("log")
    ax.set_xticks(values, [f"{value:g}" for value in values])
    ax.set_xticks([], minor=True)


def over_seeds(result: xr.Dataset) -> str:
    return f"Lines are medians of {result.sizes['seed']} seeds, and bands run from the 10th to the 90th percentile."
