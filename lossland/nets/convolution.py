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
    return (_for_cpu if jax.default_backend() == "cpu" else _direct)(x, weight, stride)


def _direct(x: Array, weight: Array, stride: int, layout: str = "NHWC") -> Array:
    # Not "SAME", which at stride 2 pads one side only.
    margin = weight.shape[0] // 2
    return jax.lax.conv_general_dilated(
        x, weight, (stride, stride), [(margin, margin)] * 2, dimension_numbers=(layout, *_LAYOUT[1:])
    )


@partial(jax.custom_jvp, nondiff_argnums=(2,))
def _for_cpu(x: Array, weight: Array, stride: int) -> Array:
    if stride > 1 or len(weight) != 3 or weight.shape[-1] >= _FULL_SPEED_FILTERS or x.shape[2] % 2:
        return _direct(x, weight, stride)
    # Two neighbouring outputs as one of twice the filters: a third more arithmetic, but in full registers.
    left, right = (jnp.pad(weight, [(0, 0), side, (0, 0), (0, 0)]) for side in [(0, 1), (1, 0)])
    both = jnp.concatenate([left, right], -1)
    pairs = jax.lax.conv_general_dilated(x, both, (1, 2), [(1, 1)] * 2, dimension_numbers=_LAYOUT)
    return pairs.reshape(*x.shape[:3], -1)


@partial(_for_cpu.defjvp, symbolic_zeros=True)
def _tangent(stride: int, primals: tuple[Array, Array], tangents: tuple[Any, Any]) -> tuple[Array, Array]:
    """Not the paired form, whose transpose is slow."""
    (x, weight), (dx, dweight), terms = primals, tangents, []
    if not isinstance(dx, SymbolicZero):
        terms.append(_direct(dx, weight, stride))
    if not isinstance(dweight, SymbolicZero):
        # The weights' gradient needs x as CHWN. XLA's transpose thrashes the cache; its matrix product is tiled.
        count, height, width, channels = x.shape
        rows = x.transpose(1, 2, 0, 3).reshape(-1, channels)
        turned = jnp.inner(jnp.eye(channels, dtype=x.dtype), rows).reshape(channels, height, width, count)
        terms.append(_direct(turned, dweight, stride, "CHWN"))
    return _for_cpu(x, weight, stride), sum(terms[1:], terms[0])
