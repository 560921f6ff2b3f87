"""One scale for the values of several surfaces, readable from 0.002 to 1e11."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import xarray as xr
from matplotlib.colors import LogNorm, Normalize
from matplotlib.ticker import MaxNLocator

from ..errors import LosslandError

_LOG_FROM_RATIO = 30
_MOST_LEVELS = 20
# Over more decades than this, the basin would be lost in one colour, so the far ends are cut.
_MOST_DECADES, _DECADES_BELOW_MEDIAN, _DECADES_ABOVE_MEDIAN = 8, 5, 2
# In a chaotic surface the median is itself huge, and says nothing of the basin.
_HIGHEST_FLOOR = 1e-3


def chosen(results: Iterable[xr.Dataset], variable: str | None) -> str:
    """By default the loss or, where there are only eigenvalues or only a test loss, their ratio or that."""
    everywhere = set.intersection(*(set(result.data_vars) for result in results))
    return variable or next((name for name in ("loss", "ratio", "test_loss") if name in everywhere), "loss")


def values_of(result: xr.Dataset, variable: str) -> xr.DataArray:
    if variable not in result.data_vars:
        raise LosslandError(f"the result has no {variable!r}; it has {', '.join(map(str, result.data_vars))}")
    return result[variable]


def number(value: float) -> str:
    """Short for a round value, yet long enough to tell close levels apart."""
    digits = 4 if 1e4 <= value < np.inf and not value % 1e4 else 7
    return f"{value:.{digits}g}".replace("e+0", "e").replace("e+", "e").replace("e-0", "e-")


@dataclass(frozen=True)
class Scale:
    """Values from `low` to `high`. `extend` says at which ends the data goes beyond them."""

    low: float
    high: float
    log: bool
    extend: Literal["neither", "min", "max", "both"] = "neither"

    @property
    def norm(self) -> Normalize:
        return (LogNorm if self.log else Normalize)(self.low, self.high)

    @property
    def ends(self) -> tuple[float, float]:
        """The heights of `low` and `high`."""
        low, high = self.height(np.array([self.low, self.high]))
        return low, high

    def height(self, values: np.ndarray) -> np.ndarray:
        """Values as drawn on a linear axis."""
        clipped = np.clip(values, self.low, self.high)
        return np.log10(clipped) if self.log else clipped

    def uncut_height(self, values: np.ndarray) -> np.ndarray:
        """Heights to interpolate, since cutting them first would move the rim. NaN where not finite."""
        heights = np.log10(np.maximum(values, self.low / 100)) if self.log else values
        return np.where(np.isfinite(values), heights, np.nan)

    def ticks(self, most: int) -> tuple[np.ndarray, list[str]]:
        """Values and labels for an axis. An end at which the data is cut says so."""
        values = self.levels(most)
        low, high = self.ends
        share = (self.height(values) - low) / (high - low)
        cut_low, cut_high = self.extend in ("min", "both"), self.extend in ("max", "both")
        kept = values[(share >= 0.1 * cut_low) & (share <= 1 - 0.1 * cut_high)]
        marks = [(self.low, "≤")] * cut_low + [(value, "") for value in kept] + [(self.high, "≥")] * cut_high
        texts = [sign + number(float(f"{value:.3g}") if sign and self.log else value) for value, sign in marks]
        return np.array([value for value, _ in marks]), texts

    def levels(self, most: int = _MOST_LEVELS) -> np.ndarray:
        """At most this many round values within the scale."""
        if self.log:
            decades = np.arange(np.floor(np.log10(self.low)), np.ceil(np.log10(self.high)) + 1)
            ladders = [np.outer(10**decades, steps).ravel() for steps in [(1, 2, 3, 5, 7), (1, 2, 5), (1, 3)]]
            ladders += [10 ** decades[::skip] for skip in range(1, len(decades) + 1)]
            within = (ladder[(ladder >= self.low) & (ladder <= self.high)] for ladder in ladders)
            levels = next(ladder for ladder in within if len(ladder) <= most)
            if len(levels) >= 3:
                return levels
        levels = np.asarray(MaxNLocator(min(most, 12) - 1, steps=[1, 2, 5, 10]).tick_values(self.low, self.high))
        return levels[(levels >= self.low) & (levels <= self.high)]


def shared_scale(
    results: Sequence[xr.Dataset],
    variable: str | None = None,
    *,
    log: bool | None = None,
    vmin: float | None = None,
    vmax: float | None = None,
) -> Scale:
    """One scale for all the results: logarithmic for a positive loss that spans a factor of 30."""
    variable = chosen(results, variable)
    values = np.concatenate([values_of(result, variable).values.ravel() for result in results]).astype(float)
    values = values[np.isfinite(values)]
    values = values if values.size else np.array([0.0, 1.0])
    # What rounding leaves of an exact zero would take up most of a log scale.
    positive = values[values > np.clip(1e-7 * np.median(values), 0, 1e-10)]
    if log is None:
        is_loss = variable.endswith("loss") and values.min() >= 0 and positive.size > 0
        log = bool(is_loss and positive.max() >= _LOG_FROM_RATIO * positive.min())
    if log and (not positive.size or (vmin is not None and vmin <= 0)):
        raise LosslandError(f"a log scale needs positive values of {variable}")
    low, high = float((positive if log else values).min()), float(values.max())
    if log and high > low * 10.0**_MOST_DECADES:
        middle = np.ceil(np.log10(np.median(positive)))
        low = max(low, min(10 ** (middle - _DECADES_BELOW_MEDIAN), _HIGHEST_FLOOR))
        high = min(high, 10 ** (middle + _DECADES_ABOVE_MEDIAN), 10 ** (np.floor(np.log10(low)) + _MOST_DECADES))
    low, high = low if vmin is None else vmin, high if vmax is None else vmax
    if low >= high:
        if vmin is not None or vmax is not None:
            raise LosslandError(f"vmin must be below vmax; got {low:g} and {high:g}")
        low, high = (low / 2, high * 2) if log else (low - 0.5, high + 0.5)
    beyond = int(values.min() < low) + 2 * int(values.max() > high)
    return Scale(low, high, log, ("neither", "min", "max", "both")[beyond])
