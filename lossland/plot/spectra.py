"""Curvature: the spectral density with the extreme eigenvalues, and values by layer."""

import json
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .style import COLOURS, axes_or_new, figure, figure_width
from .text import em, literal
from .text import label as users_label


def spectrum(
    result: xr.Dataset, ax: Axes | None = None, *, label: str | None = None, width: float | None = None, **line: Any
) -> Axes:
    """The smoothed density on a log axis. Triangles mark extreme eigenvalues; hollow ones have not converged.

    >>> ax = ll.plot.spectrum(ll.spectrum(loss, params, data, key=key, k=1))
    """
    ax = axes_or_new(ax, width)
    has_density = "density" in result
    x, y = (result["eigenvalue"].values, result["density"].values) if has_density else (np.empty(0), np.empty(0))
    (drawn,) = ax.plot(x, y, label=label and users_label(label), **line)
    if has_density:
        # Below a hundredth of one eigenvalue's bump there is only the tail of the smoothing.
        smoothing = result["density"].attrs["smoothing_width"]
        one = 0.4 / (result.sizes["parameter"] * smoothing)
        ax.set(yscale="log", ylabel=f"density, smoothed by a Gaussian of width {smoothing:.2g}")
        ax.set_ylim(one / 100, 4 * ax.dataLim.y1)
    else:
        ax.set_yticks([])
    ends = [end for end in ("largest", "smallest") if end in result]
    values, converged = (np.concatenate([result[end + part] for end in ends]) for part in ("", "_converged"))
    for chosen, face, name in [
        (converged, drawn.get_color(), "extreme eigenvalues"),
        (~converged, "none", "not converged"),
    ]:
        if chosen.any():
            marks: dict[str, Any] = {
                "color": drawn.get_color(),
                "markerfacecolor": face,
                "transform": ax.get_xaxis_transform(),
            }
            ax.plot(values[chosen], np.full(chosen.sum(), 0.03), "^", label=name, **marks)
    ax.set_xlabel(f"eigenvalue of the {_matrix(result)} over {result.sizes['parameter']:,} parameters")
    if "unfinished" in result.attrs:
        ax.set_title("unfinished")
    ax.legend(frameon=False)
    return ax


def _matrix(result: xr.Dataset) -> str:
    return "Gauss-Newton matrix" if json.loads(result.attrs["settings"]).get("matrix") == "gauss_newton" else "Hessian"


def layers(result: xr.Dataset, *, width: float | None = None) -> Figure:
    """Each layer's top eigenvalue and, with two standard errors, its trace, from `curvature_by_layer`.

    >>> figure = ll.plot.layers(ll.curvature_by_layer(loss, params, data, key=key))
    """
    rows, shown = np.arange(result.sizes["layer"]), ["largest", *["trace"] * bool(result["trace"].notnull().any())]
    sheet = figure(figure_width(width), (1.4 * len(rows) + 6) * em())
    axes = sheet.subplots(1, len(shown), sharey=True, squeeze=False)[0]
    for ax, name in zip(axes, shown, strict=True):
        values, error = result[name].values, 2 * result["trace_stderr"].values if name == "trace" else None
        ax.errorbar(values, rows, xerr=error, fmt="o", color=COLOURS[0], markersize=3)
        for row in rows[np.isnan(values)]:
            reason = "not converged" if result["products"][row] else "not computed"
            ax.text(0.5, row, reason, transform=ax.get_yaxis_transform(), ha="center", va="center", color="0.4")
        known = values[~np.isnan(values)]
        is_wide = known.size and known.min() > 0 and known.max() > 30 * known.min()
        ax.set(xlabel="top eigenvalue" if name == "largest" else "trace", xscale="log" if is_wide else "linear")
        ax.grid(axis="y", color="0.9")
    axes[0].set_yticks(rows, list(map(literal, result["layer"].values)))
    axes[0].set_ylim(len(rows) - 0.5, -0.5)
    sheet.suptitle(f"Each layer's block of the {_matrix(result)}", size="medium")
    return sheet
