"""Statements about an experiment, each tested on one measurement a seed."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike


class Claim(NamedTuple):
    """`value` and `stderr` are over seeds. A claim with a measurement that is not finite does not hold."""

    claim: str
    value: float
    stderr: float
    expected: str
    holds: bool


def _mean_and_error(samples: ArrayLike) -> tuple[float, float]:
    values = np.asarray(samples, float).ravel()
    if not np.isfinite(values).all():
        return np.nan, np.nan
    return float(values.mean()), float(values.std(ddof=1) / len(values) ** 0.5) if len(values) > 1 else 0.0


def above(claim: str, samples: ArrayLike, bound: float) -> Claim:
    """Holds if the mean exceeds `bound` by two standard errors."""
    mean, error = _mean_and_error(samples)
    return Claim(claim, mean, error, f"> {bound:g}", mean - 2 * error > bound)


def below(claim: str, samples: ArrayLike, bound: float) -> Claim:
    """Holds if the mean is under `bound` by two standard errors."""
    mean, error = _mean_and_error(samples)
    return Claim(claim, mean, error, f"< {bound:g}", mean + 2 * error < bound)


def near(claim: str, samples: ArrayLike, target: float, tolerance: float) -> Claim:
    """Holds if the mean is within `tolerance` of `target`."""
    mean, error = _mean_and_error(samples)
    return Claim(claim, mean, error, f"{target:g} ± {tolerance:.2g}", abs(mean - target) <= tolerance)


def always(claim: str, samples: ArrayLike, *, least: float = -np.inf, most: float = np.inf) -> Claim:
    """Holds if every sample is within the bounds."""
    mean, error = _mean_and_error(samples)
    bounds = [f"≥ {least:g}"] * (least > -np.inf) + [f"≤ {most:g}"] * (most < np.inf)
    values = np.asarray(samples, float)
    holds = bool(np.isfinite(mean) and ((values >= least) & (values <= most)).all())
    return Claim(claim, mean, error, f"all {' and '.join(bounds)}", holds)
