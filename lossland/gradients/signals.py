"""How structured a gradient is, as a signal over a grid of inputs. All of these work under jit and vmap."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_batching import sequential_vmap
from jax.typing import ArrayLike

from ..errors import LosslandError
from ..params.trees import widen

# Variation below this many units in the last place is rounding, not signal.
_ROUNDING_ULPS = 256


def _floats(values: ArrayLike) -> Array:
    return widen(jnp.asarray(values) * 1.0)


def _unit_variation(signal: ArrayLike) -> Array:
    """The centred signal, with norm 1 over the last axis. NaN if it is constant or not finite."""
    signal = _floats(signal)
    if not signal.ndim or signal.shape[-1] < 2:
        raise LosslandError(f"a signal needs two or more points on its last axis; got shape {signal.shape}")
    # Scaled first, since the squares of exploding or vanishing gradients leave the range of a float.
    centred = _scaled(signal, -1)
    centred -= centred.mean(-1, keepdims=True)
    varies = jnp.abs(centred).max(-1, keepdims=True) > _ROUNDING_ULPS * jnp.finfo(signal.dtype).eps
    return jnp.where(varies, centred / jnp.linalg.norm(centred, axis=-1, keepdims=True), jnp.nan)


def _scaled(values: Array, axis: int | None) -> Array:
    return values / jnp.abs(values).max(axis, keepdims=True)


def autocorrelation(signal: ArrayLike, max_lag: int) -> Array:
    """`sum_t c[t] c[t+k] / sum_t c[t]^2` for k = 0..max_lag, where c is the signal less its mean.

    It runs over the last axis. A signal that is constant, to within rounding, has none and gives NaN.

    >>> ll.autocorrelation(np.array([1.0, -1, 1, -1]), max_lag=1).tolist()
    [1.0, -0.75]
    """
    unit = _unit_variation(signal)
    points = unit.shape[-1]
    if not 0 <= max_lag < points:
        raise LosslandError(f"max_lag must be from 0 to {points - 1}, for {points} points; got {max_lag}")
    return jnp.fft.irfft(jnp.abs(jnp.fft.rfft(unit, 2 * points)) ** 2)[..., : max_lag + 1]


def covariance(signals: ArrayLike, *, centred: bool = True) -> Array:
    """The covariance (points, points) of signals (samples, points), such as one gradient a seed.

    Centred, it subtracts each point's mean and divides by samples - 1; otherwise it is the mean product.

    >>> ll.covariance(np.array([[1.0, 2], [-1, -2]])).tolist()
    [[2.0, 4.0], [4.0, 8.0]]
    """
    signals = _floats(signals)
    if signals.ndim != 2 or len(signals) < 1 + centred:
        raise LosslandError(f"covariance needs (samples, points), with two or more samples; got {signals.shape}")
    signals = signals - signals.mean(0, keepdims=True) if centred else signals
    return jnp.matmul(signals.T, signals, precision="highest") / (len(signals) - centred)


def correlation(signals: ArrayLike, *, centred: bool = True) -> Array:
    """`covariance`, scaled to ones on the diagonal.

    >>> round(float(ll.correlation(np.array([[1.0, -2], [-1, 2]]))[0, 1]), 3)
    -1.0
    """
    matrix = covariance(_scaled(_floats(signals), None), centred=centred)
    deviation = jnp.sqrt(jnp.diag(matrix))
    return matrix / jnp.outer(deviation, deviation)


def power_spectrum(signal: ArrayLike) -> Array:
    """The centred signal's share of power at 0, 1, ..., points // 2 cycles over the last axis; it sums to 1.

    White noise is flat, and brown noise falls as the square of the frequency.

    >>> ll.power_spectrum(np.array([1.0, -1, 1, -1])).tolist()
    [0.0, 0.0, 1.0]
    """
    unit = _unit_variation(signal)
    points, power = unit.shape[-1], jnp.abs(jnp.fft.rfft(unit)) ** 2
    # Every frequency but the two ends also stands for its mirror image.
    return power.at[..., 1 : (points + 1) // 2].multiply(2) / points


def effective_rank(gradients: ArrayLike) -> Array:
    """`tr(D^T D) / |D|_2^2` for the matrix D with one flattened gradient a row: 1 if all are parallel.

    >>> round(float(ll.effective_rank(np.eye(3))), 3)
    3.0
    """
    matrix = _floats(gradients)
    matrix = _scaled(matrix.reshape(len(matrix), -1), None)
    matrix = matrix if matrix.shape[0] <= matrix.shape[1] else matrix.T
    gram = jnp.matmul(matrix, matrix.T, precision="highest")
    # Never a batched eigh, which can deadlock a CPU: see programs.calls_lapack.
    return jnp.trace(gram) / sequential_vmap(lambda gram: jnp.linalg.eigvalsh(jnp.nan_to_num(gram))[-1])(gram)


def relative_effective_rank(gradients: ArrayLike, key: Array) -> Array:
    """`effective_rank` over its mean for eight Gaussian matrices of that shape: near 1 for white noise.

    >>> bool(ll.relative_effective_rank(np.ones((32, 64)), key) < 0.2)
    True
    """
    noise = jax.random.normal(key, (8, *jnp.shape(gradients)))
    return effective_rank(gradients) / jax.lax.map(effective_rank, noise).mean()
