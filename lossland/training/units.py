"""Whether data is in the units that a net was trained in."""

import math
from collections.abc import Sequence

import numpy as np

from ..errors import LosslandError

# Half of the way to a factor of ten.
_FACTOR = math.sqrt(10)
# A feature's typical sizes are these quantiles of its nonzero values. Unlike moments, heavy tails leave them steady.
_LEVELS = (0.25, 0.5, 0.75)
# Room for the quantiles' own error, which counts where they fall between two clusters of values.
_MARGIN, _MARGIN_IN_ERRORS = 0.14, 3
_LEAST_VALUES = 5
# In standard errors. Each of many features gets a stricter test than all together.
_SURE_OF_ONE, _SURE_OF_ALL = 5, 3
# Half of any data lies within sqrt(2) deviations of its mean (Chebyshev).
_FARTHEST_MEDIAN = 1.8
# A mean and a deviation that were given by hand may be round figures, such as 127.5 for any images.
_FACTOR_FOR_MOMENTS = 5
_ROWS = 20_000


def _rows(x: np.ndarray) -> np.ndarray:
    """(values, features), from all over the data."""
    count = math.prod(x.shape[:-1])
    chosen = np.sort(np.random.default_rng(0).choice(count, min(count, _ROWS), replace=False))
    return np.asarray(x)[np.unravel_index(chosen, x.shape[:-1])].astype(float)


def typical_sizes(x: np.ndarray) -> tuple[tuple[float, ...], ...]:
    """For each feature, the quantiles of its values that are not zero, and their count. Zeros if they are too few."""
    sizes = (column[column > 0] for column in np.abs(_rows(x)).T)
    found = [(*np.quantile(one, _LEVELS), len(one)) if len(one) >= _LEAST_VALUES else (0,) * 4 for one in sizes]
    return tuple(tuple(map(float, quantiles)) for quantiles in found)


def check_units(x: np.ndarray, mean: Sequence[float], std: Sequence[float], typical: Sequence[Sequence[float]]) -> None:
    rows = _rows(x)
    rescaled = _rescaled_by_sizes(rows, np.array(typical)) if np.any(typical) else _rescaled_by_moments(rows, mean, std)
    if rescaled is not None and not rescaled.all():
        feature = int(rescaled.argmax())
        raise _refusal(f"the values of feature {feature}", rows[:, feature], mean[feature], std[feature])
    if rescaled is not None or np.median(np.abs(rows - mean) / std) > _FARTHEST_MEDIAN:
        raise _refusal("pixels or features", rows, np.mean(mean), np.mean(std))


def _refusal(what: str, values: np.ndarray, mean: float | np.floating, std: float | np.floating) -> LosslandError:
    return LosslandError(
        f"{what} (from {values.min():.3g} to {values.max():.3g}) do not fit the preprocessing (mean {mean:.3g}, std "
        f"{std:.3g}); give them in the units of training or, if they are shifted on purpose, pass --shifted-data"
    )


def _rescaled_by_sizes(rows: np.ndarray, typical: np.ndarray) -> np.ndarray | None:
    """Which features have too many values far beyond one of their quantiles, if any have."""
    sizes = np.abs(rows)
    counted, features = (sizes > 0) & typical.all(axis=1), np.zeros(len(typical), bool)
    *quantiles, in_training = typical.T
    for level, quantile in zip(_LEVELS, quantiles, strict=True):
        for beyond, share in [(sizes > _FACTOR * quantile, 1 - level), (sizes < quantile / _FACTOR, level)]:
            found, counts = (beyond & counted).sum(axis=0), counted.sum(axis=0)
            features |= _exceed(found.sum(), counts.sum(), in_training.sum(), share, _SURE_OF_ALL)
            features |= _exceed(found, counts, in_training, share, _SURE_OF_ONE)
    return features if features.any() else None


def _exceed(found: np.ndarray, counts: np.ndarray, in_training: np.ndarray, share: float, errors: float) -> np.ndarray:
    """In the units of training, at most this share would be found."""
    spread = math.sqrt(share * (1 - share))
    margin = np.maximum(_MARGIN, _MARGIN_IN_ERRORS * spread / np.sqrt(np.maximum(in_training, 1)))
    return found > share * counts + np.maximum(margin * counts, errors * spread * np.sqrt(counts))


def _rescaled_by_moments(rows: np.ndarray, mean: Sequence[float], std: Sequence[float]) -> np.ndarray | None:
    """All features, if the median one is. Where a feature keeps its sign, its mean is steadier than its square."""
    varying = rows.any(axis=0)
    if not varying.any():
        return None
    squares = np.sqrt(np.mean(rows**2, axis=0)) / np.hypot(mean, std)
    by_mean = ((rows >= 0).all(axis=0) | (rows <= 0).all(axis=0)) & (np.abs(mean) > 0.01 * np.array(std))
    ratios = np.divide(np.abs(rows.mean(axis=0)), np.abs(mean), out=squares.copy(), where=by_mean)
    fits = 1 / _FACTOR_FOR_MOMENTS < np.median(ratios[varying]) < _FACTOR_FOR_MOMENTS
    return None if fits and np.median(squares[varying]) > 0.1 else np.ones(rows.shape[1], bool)
