"""Convolution with PyTorch's padding, arranged for the kernels that XLA has on a CPU."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

_LAYOUT = ("NHWC", "HWIO", "NHWC")
_FULL_SPEED_FILTERS = 32


def convolve(x: Array, weight: Array, stride: int) -> Array:
    narrow = weight.shape[-1] < _FULL_SPEED_FILTERS and weight.shape[:2] == (3, 3)
    if narrow and stride == 1 and x.shape[2] % 2 == 0 and jax.default_backend() == "cpu":
        return _two_pixels_at_once(x, weight)
    return _direct(x, weight, stride)


def _direct(x: Array, weight: Array, stride: int = 1) -> Array:
    # Not "SAME", which at stride 2 pads one side only.
    margin = weight.shape[0] // 2
    return jax.lax.conv_general_dilated(x, weight, (stride, stride), [(margin, margin)] * 2, dimension_numbers=_LAYOUT)


@jax.custom_jvp
def _two_pixels_at_once(x: Array, weight: Array) -> Array:
    """Two neighbouring outputs as one of twice the filters: a third more arithmetic, in full registers."""
    left, right = (jnp.pad(weight, [(0, 0), side, (0, 0), (0, 0)]) for side in [(0, 1), (1, 0)])
    pairs = jax.lax.conv_general_dilated(
        x, jnp.concatenate([left, right], -1), (1, 2), [(1, 1)] * 2, dimension_numbers=_LAYOUT
    )
    return pairs.reshape(*x.shape[:3], -1)


@partial(_two_pixels_at_once.defjvp, symbolic_zeros=True)
def _tangent(primals: tuple[Array, Array], tangents: tuple[Any, Any]) -> tuple[Array, Array]:
    # The transpose of a strided convolution is slow, so derivatives take the direct form.
    (x, weight), (dx, dweight) = primals, tangents
    terms = [
        _direct(a, b)
        for a, b in [(dx, weight), (x, dweight)]
        if not isinstance(a, SymbolicZero) and not isinstance(b, SymbolicZero)
    ]
    return _two_pixels_at_once(x, weight), sum(terms[1:], terms[0])
