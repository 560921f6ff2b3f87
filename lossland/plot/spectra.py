"""The Hessian's spectral density and extreme eigenvalues."""

from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from .style import axes_or_new
from .text import label as users_label


def spectrum(
    result: xr.Dataset, ax: Axes | None = None, *, label: str | None = None, width: float | None = None, **line: Any
) -> Axes:
    """The smoothed density on a log axis. Triangles mark extreme eigenvalues; hollow ones have not converged."""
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
    ax.set_xlabel(f"eigenvalue of the Hessian over {result.sizes['parameter']:,} parameters")
    if "unfinished" in result.attrs:
        ax.set_title("unfinished")
    ax.legend(frameon=False)
    return ax
