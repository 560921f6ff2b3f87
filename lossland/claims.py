"""Statements about a study, each supported, contradicted or undecided by its measurements."""

from typing import Literal, NamedTuple

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike
from scipy import stats

from .errors import LosslandError

Verdict = Literal["supported", "contradicted", "undecided"]
LEAST_REPEATS = 5
# On each side of the interval. So a false claim is supported at most this often.
_TAIL = 0.025


class Claim(NamedTuple):
    """A statement about a study, with its measurement and its verdict.

    It `holds` only if it is supported. `interval` is the mean's 95% confidence interval, or for `always` the range.
    `basis` says what the error is taken over, and `repeats` counts those. It is None for a single measurement.
    """

    claim: str
    value: float
    stderr: float
    expected: str
    holds: bool
    verdict: Verdict
    interval: tuple[float, float]
    basis: str
    repeats: int | None

    @property
    def lacks_repeats(self) -> bool:
        return self.repeats is not None and self.repeats < LEAST_REPEATS

    @property
    def span(self) -> str:
        """The interval and its basis, in words."""
        low, high = self.interval
        return f"{low:.3g} to {high:.3g} over {self.basis}" if np.isfinite(low) else f"no interval over {self.basis}"


class Measured(NamedTuple):
    """One measurement of given nets, with its own standard error, which is over what `basis` names.

    >>> ll.claims.above("The basin is wider.", ll.claims.Measured(0.15, 0.001, "the sample"), 0).holds
    True
    """

    value: float
    stderr: float
    basis: str


Samples = ArrayLike | Measured


class _Estimate(NamedTuple):
    value: float
    stderr: float
    interval: tuple[float, float]
    basis: str
    repeats: int | None


def _estimate(samples: Samples, over: str) -> _Estimate:
    if isinstance(samples, Measured):
        value, error = float(samples.value), float(samples.stderr)
        reach = float(stats.norm.isf(_TAIL)) * error
        return _Estimate(value, error, (value - reach, value + reach), samples.basis, None)
    values = np.asarray(samples).ravel()
    if _repeats(samples) != len(values):
        raise LosslandError("values that share a seed are not independent; give one value per seed, such as their mean")
    count, (mean, error) = len(values), _mean_and_error(values)
    if values.dtype == bool and count > 1:
        # Clopper and Pearson's interval. Student's would have no width where all seeds agree.
        interval = stats.binomtest(int(values.sum()), count).proportion_ci(1 - 2 * _TAIL)
    elif error == 0 and 0.5**count > _TAIL:
        # Ties show no spread. All that they give is a sign test, which needs six.
        interval = np.nan, np.nan
    else:
        reach = float(stats.t.isf(_TAIL, count - 1)) * error
        interval = mean - reach, mean + reach
    return _Estimate(mean, error, (float(interval[0]), float(interval[1])), f"{count} {over}", count)


def _repeats(samples: ArrayLike) -> int:
    return samples.sizes["seed"] if isinstance(samples, xr.DataArray) and "seed" in samples.dims else np.size(samples)


def _mean_and_error(samples: ArrayLike) -> tuple[float, float]:
    values = np.asarray(samples, float).ravel()
    if not values.size or not np.isfinite(values).all():
        return np.nan, np.nan
    spread = np.nan if len(values) == 1 else (values - values[0]).std(ddof=1)
    return float(values.mean()), float(spread / len(values) ** 0.5)


def _judged(claim: str, found: _Estimate, expected: str, is_inside: bool, is_outside: bool) -> Claim:
    verdict: Verdict = "supported" if is_inside else "contradicted" if is_outside else "undecided"
    if found.repeats is not None and found.repeats < LEAST_REPEATS:
        verdict = "undecided"
    return Claim(claim, found.value, found.stderr, expected, verdict == "supported", verdict, *found[2:])


def _between(claim: str, samples: Samples, over: str, least: float, most: float, expected: str) -> Claim:
    found = _estimate(samples, over)
    low, high = found.interval
    return _judged(claim, found, expected, least < low and high < most, high < least or low > most)


def above(claim: str, samples: Samples, bound: float, *, over: str = "seeds") -> Claim:
    """Supported if the mean's interval, by Student's t, is above `bound`, and contradicted if it is below.

    `samples` has one value per seed; to compare two nets, give their difference seed by seed. True and False count as
    a share, with an exact interval. With fewer than five values, or one that is not finite, a claim is undecided.
    For given nets, `over` names what the values are independent repeats of, or `samples` is one `Measured`.

    >>> ll.claims.above("Shortcuts widen the basin.", [0.2, 0.3, 0.25, 0.3, 0.2], 0).verdict
    'supported'
    """
    return _between(claim, samples, over, bound, np.inf, f"> {bound:g}")


def below(claim: str, samples: Samples, bound: float, *, over: str = "seeds") -> Claim:
    """As `above`, for a mean under `bound`.

    >>> ll.claims.below("The error falls.", [-0.1, 0.2, -0.3, 0.1, 0.0], 0).verdict
    'undecided'
    """
    return _between(claim, samples, over, -np.inf, bound, f"< {bound:g}")


def near(claim: str, samples: Samples, target: float, tolerance: float, *, over: str = "seeds") -> Claim:
    """A test of equivalence: supported if the whole interval is within `tolerance` of `target`. See `above`.

    >>> ll.claims.near("The ratio is about 1.", [1.5, 1.6, 1.4, 1.5, 1.55], 1, 0.1).verdict
    'contradicted'
    """
    return _between(claim, samples, over, target - tolerance, target + tolerance, f"{target:g} ± {tolerance:.2g}")


def always(
    claim: str, samples: ArrayLike, *, least: float = -np.inf, most: float = np.inf, over: str = "seeds"
) -> Claim:
    """A statement about the runs that were made: supported if all are within the bounds, and contradicted by one.

    >>> ll.claims.always("Every net fits.", [0.01, 0.02, 0.0, 0.01, 0.03], most=0.05).holds
    True
    """
    values, repeats = np.asarray(samples, float), _repeats(samples)
    mean, error = _mean_and_error(values)
    extremes = (float(values.min()), float(values.max())) if np.isfinite(mean) else (np.nan, np.nan)
    bounds = [f"≥ {least:g}"] * (least > -np.inf) + [f"≤ {most:g}"] * (most < np.inf)
    is_outside = bool(((values < least) | (values > most)).any())
    found = _Estimate(mean, error, extremes, f"{repeats} {over}", repeats)
    return _judged(claim, found, f"all {' and '.join(bounds)}", bool(np.isfinite(mean)) and not is_outside, is_outside)
