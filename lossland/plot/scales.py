"""One scale for the values of several surfaces, readable from 0.002 to 1e11."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any, Literal

import numpy as np
import xarray as xr
from matplotlib.colors import FuncNorm, LogNorm, Normalize
from matplotlib.ticker import MaxNLocator

from ..errors import LosslandError
from ..store.refined import ADDED

_LOG_FROM_RATIO = 30
_SKEWED = 10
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
    """Values from `low` to `high`. `extend` says at which ends the data goes beyond them.

    A log scale is of the rise above `origin`, which is 0 unless the loss goes negative.
    """

    low: float
    high: float
    log: bool
    extend: Literal["neither", "min", "max", "both"] = "neither"
    origin: float = 0.0

    @property
    def norm(self) -> Normalize:
        if self.origin:
            return FuncNorm(self.functions, self.low, self.high)
        return (LogNorm if self.log else Normalize)(self.low, self.high)

    @property
    def functions(self) -> tuple[Callable[[Any], Any], Callable[[Any], Any]]:
        """From values to heights on a log scale, and back."""
        return self._logarithm, lambda heights: self.origin + 10**heights

    def _logarithm(self, values: np.ndarray) -> np.ndarray:
        return np.log10(np.maximum(values - self.origin, (self.low - self.origin) / 100))

    @property
    def note(self) -> str:
        """For the end of a label."""
        return f" (log scale from {number(self.origin)})" if self.origin else " (log scale)" * self.log

    @property
    def ends(self) -> tuple[float, float]:
        """The heights of `low` and `high`."""
        low, high = self.height(np.array([self.low, self.high]))
        return low, high

    def height(self, values: np.ndarray) -> np.ndarray:
        """Values as drawn on a linear axis."""
        clipped = np.clip(values, self.low, self.high)
        return self._logarithm(clipped) if self.log else clipped

    def uncut_height(self, values: np.ndarray) -> np.ndarray:
        """Heights to interpolate, since cutting them first would move the rim. NaN where not finite."""
        return np.where(np.isfinite(values), self._logarithm(values) if self.log else values, np.nan)

    def ticks(self, most: int) -> tuple[np.ndarray, list[str]]:
        """Values and labels for an axis. An end at which the data is cut says so."""
        values = self.levels(most)
        low, high = self.ends
        share = (self.height(values) - low) / (high - low)
        cut_low, cut_high = self.extend in ("min", "both"), self.extend in ("max", "both")
        kept = values[(share >= 0.8 / most * cut_low) & (share <= 1 - 0.8 / most * cut_high)]
        marks = [(self.low, "≤")] * cut_low + [(value, "") for value in kept] + [(self.high, "≥")] * cut_high
        texts = [sign + number(float(f"{value:.3g}") if sign and self.log else value) for value, sign in marks]
        return np.array([value for value, _ in marks]), texts

    def levels(self, most: int = _MOST_LEVELS) -> np.ndarray:
        """At most this many round values within the scale."""
        if self.origin:
            edges = self.functions[1](np.linspace(*self.ends, 2 * most + 1))
            return np.array([_roundest(low, high) for low, high in zip(edges[:-1:2], edges[1::2], strict=True)])
        if self.log:
            decades = np.arange(np.floor(np.log10(self.low)), np.ceil(np.log10(self.high)) + 1)
            ladders = [np.outer(10**decades, steps).ravel() for steps in [(1, 2, 3, 5, 7), (1, 2, 5), (1, 3)]]
            ladders += [10 ** decades[::skip] for skip in range(1, len(decades) + 1)]
            within = (ladder[(ladder >= self.low) & (ladder <= self.high)] for ladder in ladders)
            levels = next(ladder for ladder in within if len(ladder) <= most)
            if len(levels) >= 3 or self.high > 100 * self.low:
                return levels
        levels = np.asarray(MaxNLocator(min(most, 12) - 1, steps=[1, 2, 5, 10]).tick_values(self.low, self.high))
        return levels[(levels >= self.low) & (levels <= self.high)]


def _roundest(low: float, high: float) -> float:
    units = (step * 10.0**power for power in count(int(np.log10(high - low)) + 2, -1) for step in (5, 2, 1))
    return next(found + 0.0 for unit in units if (found := np.ceil(low / unit) * unit) <= high)


def _origin(values: np.ndarray, log: bool | None) -> float:
    """Just below a loss that goes negative, if a linear scale would leave half of it in a few colours."""
    least, typical, most = np.quantile(values, [0, 0.5, 1])
    is_skewed = most - least > _SKEWED * (typical - least)
    # Rounding can leave a loss that is never negative just below zero.
    if least >= -1e-6 * abs(typical) or most == least or not (log or (log is None and is_skewed)):
        return 0.0
    margin = (np.quantile(values[values > least], 0.01) - least) / 3
    return float(_roundest(least - 1.5 * margin, least - margin / 1.5))


def shared_scale(
    results: Sequence[xr.Dataset],
    variable: str | None = None,
    *,
    log: bool | None = None,
    vmin: float | None = None,
    vmax: float | None = None,
) -> Scale:
    """One scale for all the results: logarithmic for a positive loss that spans a factor of 30.

    A loss that goes negative and has a long tail gets a log scale from just below its least value.

    >>> ll.plot.shared_scale([result], log=True, vmax=10).high == 10
    True
    """
    variable = chosen(results, variable)
    arrays = [values_of(result, variable) for result in results]
    values = np.concatenate([array.values.ravel() for array in arrays]).astype(float)
    values = values[np.isfinite(values)] if np.isfinite(values).any() else np.array([0.0, 1.0])
    is_loss = variable.endswith("loss")
    origin = _origin(values, log if is_loss else bool(log)) if vmin is None or vmin <= 0 else 0.0
    middle = np.median(values) - origin
    # Added points crowd where the surface is odd, so they may set its ends but not what is typical.
    added = [result[name].values.ravel() for result in results if (name := f"{ADDED}_{variable}") in result]
    values = np.concatenate([values, *(one[np.isfinite(one)] for one in added)])
    rises = values - origin
    # What rounding leaves of an exact zero would take up most of a log scale.
    positive = rises[rises > np.clip(1e-7 * middle, 0, 1e-10)]
    if log is None:
        is_loss = is_loss and rises.min() >= -1e-6 * middle and positive.size > 0
        log = bool(origin or (is_loss and positive.max() >= _LOG_FROM_RATIO * positive.min()))
    if log and (not positive.size or (vmin is not None and vmin <= origin)):
        raise LosslandError(f"a log scale needs values of {variable} above {origin:g}")
    low, high = float((positive if log else rises).min()), float(rises.max())
    if log and high > low * 10.0**_MOST_DECADES:
        middle = np.ceil(np.log10(max(middle, low)))
        low = max(low, min(10 ** (middle - _DECADES_BELOW_MEDIAN), _HIGHEST_FLOOR))
        high = min(high, 10 ** (middle + _DECADES_ABOVE_MEDIAN), 10 ** (np.floor(np.log10(low)) + _MOST_DECADES))
    cut_low, cut_high = low > rises.min(), high < rises.max()
    low, high = low + origin if cut_low else float(values.min()), high + origin if cut_high else float(values.max())
    low, high = low if vmin is None else vmin, high if vmax is None else vmax
    if low >= high:
        if vmin is not None or vmax is not None:
            raise LosslandError(f"vmin must be below vmax; got {low:g} and {high:g}")
        low, high = (low / 2, high * 2) if log else (low - 0.5, high + 0.5)
    beyond = int(values.min() < low) + 2 * int(values.max() > high)
    return Scale(low, high, log, ("neither", "min", "max", "both")[beyond], origin)
