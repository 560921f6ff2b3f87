"""Weight layers, normalisation and activations: the parts of every net."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import ClassVar, Literal

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_batching import sequential_vmap

from ..params.trees import Scalar
from .convolution import convolve

Activation = Literal["linear", "step", "sigmoid", "tanh", "relu", "leaky_relu", "gelu", "crelu"]
Init = Literal["he", "glorot", "orthogonal", "looks_linear"]
Norm = Literal["none", "centre", "batch", "layer"]
Mode = Literal["eval", "train", "frozen"]
NORM_EPSILON = 1e-5


def _crelu(z: Array) -> Array:
    # relu(z) - z equals relu(-z), and keeps the two halves' slopes one apart even at exactly zero.
    positive = jax.nn.relu(z)
    return jnp.concatenate([positive, positive - z], axis=-1)


ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "linear": lambda z: z,
    "step": lambda z: jnp.where(jnp.isnan(z), jax.lax.stop_gradient(z), (z > 0).astype(z.dtype)),
    "sigmoid": jax.nn.sigmoid,
    "tanh": jnp.tanh,
    "relu": jax.nn.relu,
    "leaky_relu": jax.nn.leaky_relu,
    "gelu": partial(jax.nn.gelu, approximate=False),
    "crelu": _crelu,
}


def _along_last(vector: Array, like: Array) -> Array:
    return jax.lax.broadcast_to_rank(vector, like.ndim)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Dense:
    """`x @ weight + bias`, with `weight` of shape (in, out).

    >>> ll.nets.Dense(np.ones((3, 2)), None)(np.ones(3)).tolist()
    [3.0, 3.0]
    """

    weight: Array
    bias: Array | None
    # Counted from the end, so that it also holds for a stack of layers. Directions read it.
    fan_in_axes: ClassVar[dict[str, tuple[int, ...]]] = {"weight": (-2,)}

    def __call__(self, x: Array, stride: int = 1) -> Array:
        y = x @ self.weight
        return y if self.bias is None else y + _along_last(self.bias, y)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Conv:
    """A convolution of NHWC images, with `weight` of shape (height, width, in, out).

    >>> ll.nets.Conv(np.ones((3, 3, 1, 4)), None)(jax.numpy.ones((2, 8, 8, 1)), stride=2).shape
    (2, 4, 4, 4)
    """

    weight: Array
    bias: Array | None
    fan_in_axes: ClassVar[dict[str, tuple[int, ...]]] = {"weight": (-4, -3, -2)}

    def __call__(self, x: Array, stride: int = 1) -> Array:
        dtype = jnp.result_type(x, self.weight)
        y = convolve(x.astype(dtype), self.weight.astype(dtype), stride)
        return y if self.bias is None else y + _along_last(self.bias, y)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Affine:
    """The trained scale and shift of a normalisation."""

    scale: Array
    bias: Array
    fan_in_axes: ClassVar[dict[str, tuple[int, ...]]] = {}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Statistics:
    """Each unit's mean and variance over examples and pixels."""

    mean: Array
    var: Array
    fan_in_axes: ClassVar[dict[str, tuple[int, ...]]] = {}


def _orthogonal(key: Array, shape: tuple[int, ...]) -> Array:
    # Never a batched QR, which can deadlock a CPU: see programs.calls_lapack.
    return sequential_vmap(lambda key: jax.nn.initializers.orthogonal()(key, shape, float))(key)


def init_layer(
    key: Array, init: Init, fan_in: int, fan_out: int, *, window: int = 0, bias: bool = True, gain: Scalar = 1.0
) -> Dense | Conv:
    """A dense layer, or a convolution if `window` is given, with zero biases.

    He is N(0, 2/fan_in), Glorot is N(0, 2/(fan_in + fan_out)), and orthogonal has gain 1.
    Looks-linear is (W, -W) with W orthogonal, for the 2 * fan_in outputs of a CReLU.

    >>> ll.nets.init_layer(key, "he", 16, 32, window=3).weight.shape
    (3, 3, 16, 32)
    """
    shape = (window, window, fan_in, fan_out) if window else (fan_in, fan_out)
    taps = max(window, 1) ** 2
    if init == "looks_linear":
        half = _orthogonal(key, (fan_in // 2, fan_out))
        weight = jnp.concatenate([half, -half])
        if window:
            weight = jnp.zeros(shape).at[window // 2, window // 2].set(weight)
    elif init == "orthogonal":
        weight = _orthogonal(key, shape)
    else:
        fan = fan_in if init == "he" else fan_in + fan_out
        weight = jax.random.normal(key, shape) * (2 / (taps * fan)) ** 0.5
    return (Conv if window else Dense)(weight * gain, jnp.zeros(fan_out) if bias else None)


def init_norm(norm: Norm, width: int) -> tuple[Affine | None, Statistics | None]:
    """The parameters and the state of a normalisation, for `normalise`.

    >>> affine, statistics = ll.nets.init_norm("batch", 16)
    """
    affine = None if norm == "none" else Affine(jnp.ones(width), jnp.zeros(width))
    return affine, Statistics(jnp.zeros(width), jnp.ones(width)) if norm in ("centre", "batch") else None


def normalise(
    norm: Norm, affine: Affine | None, stored: Statistics | None, z: Array, mode: Mode
) -> tuple[Array, Statistics | None]:
    """The normalised `z`, and the statistics that were used.

    "eval" uses the stored statistics. "train" uses the batch's. "frozen" uses the batch's as constants,
    so that no example's gradient depends on another example.

    >>> z, used = ll.nets.normalise("batch", *ll.nets.init_norm("batch", 1), jax.numpy.array([[1.0], [3]]), "train")
    >>> used.mean.tolist(), used.var.tolist()
    ([2.0], [1.0])
    """
    if norm == "none":
        return z, None
    scale, bias = (affine.scale, affine.bias) if affine else (jnp.ones(z.shape[-1]), jnp.zeros(z.shape[-1]))
    if norm == "layer":
        units = (-3, -2, -1) if z.ndim == 4 else (-1,)
        centred = z - z.mean(units, keepdims=True)
        unit = centred * jax.lax.rsqrt(jnp.mean(centred**2, units, keepdims=True) + NORM_EPSILON)
        return unit * _along_last(scale, z) + _along_last(bias, z), None
    if mode == "eval":
        assert stored is not None
        used = stored
    else:
        seen = jax.lax.stop_gradient(z) if mode == "frozen" else z
        examples = tuple(range(z.ndim - 1))
        mean = seen.mean(examples)
        used = Statistics(mean, jnp.mean((seen - _along_last(mean, z)) ** 2, examples))
    if norm == "batch":
        scale = scale * jax.lax.rsqrt(used.var + NORM_EPSILON)
    return (z - _along_last(used.mean, z)) * _along_last(scale, z) + _along_last(bias, z), used
