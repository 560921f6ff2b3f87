"""Curves: the loss along a line, gradient traces, and means with bands over seeds."""

from typing import Any

import numpy as np
import xarray as xr
from matplotlib import rcParams
from matplotlib.axes import Axes
from matplotlib.cbook import normalize_kwargs
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike

from ..errors import LosslandError
from ..store.refined import as_curve
from .scales import Scale, chosen, number, shared_scale, values_of
from .sheets import axis_label, computed, value_label
from .style import axes_or_new
from .text import label as users_label
from .text import literal

_BAND = "± 2 standard errors"


def curve(
    result: xr.Dataset,
    ax: Axes | None = None,
    *,
    variable: str | None = None,
    scale: Scale | None = None,
    label: str | None = None,
    width: float | None = None,
    **line: Any,
) -> Axes:
    """The loss along a line, with a band of two standard errors if it was sampled.

    Crosses along the top mark NaN or infinite points.

    >>> ax = ll.plot.curve(result.sel(y=[0]), label="through the minimum")
    """
    variable = chosen([result], variable)
    result = as_curve(result)
    values = values_of(result, variable)
    long_dims = [dim for dim in values.dims if values.sizes[dim] > 1] or ["x"]
    if len(long_dims) > 1:
        raise LosslandError(f"a curve needs one direction; got {dict(values.sizes)}: use contour")
    along = str(long_dims[0])
    result = result.squeeze([dim for dim in values.dims if dim != along]).sortby(along)
    done = computed(result, result[variable]).values
    result, ax = result.isel({along: done}), axes_or_new(ax, width)
    x, y = result[along].values, result[variable].values
    line = {"marker": "." if len(x) < 30 or not done.all() else None} | line
    (drawn,) = ax.plot(x, np.where(np.isfinite(y), y, np.nan), label=label and users_label(label), **line)
    if f"{variable}_stderr" in result:
        error = 2 * result[f"{variable}_stderr"].values
        name = None if _BAND in ax.get_legend_handles_labels()[1] else _BAND
        ax.fill_between(x, y - error, y + error, color=drawn.get_color(), alpha=0.25, linewidth=0, label=name)
    _mark_diverged(ax, x[~np.isfinite(y)], drawn.get_color())
    used = scale or shared_scale([result], variable)
    if used.origin:
        ax.set_yscale("function", functions=used.functions)
        ax.set_yticks(ticks := used.levels(6), list(map(number, ticks)))
    elif used.log:
        ax.set_yscale("log")
    if scale:
        low, high = scale.ends
        limits = np.array([low, high]) + 0.04 * (high - low) * np.array([-1, 1])
        ax.set_ylim(*(scale.functions[1](limits) if scale.log else limits))
    ax.set(
        xlabel=axis_label(result, along), ylabel=literal(value_label(result, variable)) + used.note * bool(used.origin)
    )
    if not done.all():
        ax.set_title(f"unfinished: {done.sum()} of {len(done)} points", loc="right")
    if ax.get_legend_handles_labels()[1]:
        ax.legend(frameon=False)
    return ax


def _checked(defaults: dict[str, Any], line: dict[str, Any]) -> dict[str, Any]:
    line = defaults | normalize_kwargs(line, Line2D)
    return line | {"label": users_label(line["label"])} if line.get("label") else line


def _mark_diverged(ax: Axes, x: np.ndarray, colour: Any) -> None:
    if len(x):
        top, label = ax.get_xaxis_transform(), f"NaN or infinite ({len(x)})"
        ax.plot(x, np.full(len(x), 0.98), "x", color=colour, transform=top, label=label)
        ax.legend(frameon=False)


def trace(
    xs: ArrayLike, gradients: ArrayLike, ax: Axes | None = None, *, width: float | None = None, **line: Any
) -> Axes:
    """A gradient over a grid of inputs.

    >>> xs = np.linspace(-2, 2, 100)
    >>> ax = ll.plot.trace(xs, ll.input_gradients(jax.numpy.tanh, xs))
    """
    ax, xs, gradients = axes_or_new(ax, width), np.asarray(xs), np.asarray(gradients)
    finite = np.isfinite(gradients)
    line = _checked({"linewidth": 0.7 * rcParams["lines.linewidth"]}, line)
    (drawn,) = ax.plot(xs, np.where(finite, gradients, np.nan), **line)
    _mark_diverged(ax, xs[~finite], drawn.get_color())
    ax.set(xlabel="input $x$", ylabel="$df/dx$")
    ax.margins(x=0)
    return ax


def band(
    values: xr.DataArray, ax: Axes | None = None, *, over: str = "seed", width: float | None = None, **line: Any
) -> Axes:
    """The median over `over`, in a band from the 10th to the 90th percentile, along the one other dim.

    Crosses along the top mark where a run is NaN or infinite; the band there is of the others.

    >>> swept = ll.sweep(lambda depth, seed: depth + seed / 10, {"depth": [2, 4, 8], "seed": range(5)})
    >>> ax = ll.plot.band(swept["value"])
    """
    ax, (along,) = axes_or_new(ax, width), set(values.dims) - {over}
    is_number = values[along].dtype.kind in "iuf"
    values = values.sortby(along) if is_number else values
    x, runs = values[along].values, values.transpose(along, over).values
    x, finite = x if is_number else np.array(list(map(literal, x))), np.isfinite(runs)
    low, middle, high = np.transpose(
        [np.quantile(r[ok], (0.1, 0.5, 0.9)) if ok.any() else [np.nan] * 3 for r, ok in zip(runs, finite, strict=True)]
    )
    line = _checked({"marker": "o" if len(x) < 13 else None, "markersize": 0.6 * rcParams["lines.markersize"]}, line)
    (drawn,) = ax.plot(x, middle, **line)
    ax.fill_between(x, low, high, color=drawn.get_color(), alpha=0.18, linewidth=0)
    _mark_diverged(ax, x[~finite.all(1)], drawn.get_color())
    if x.dtype.kind in "iu" and ax.get_xscale() == "linear":
        ax.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True))
    ax.set_xlabel(literal(along).replace("_", " "))
    return ax
