"""Keeping convolutions fast on a CPU."""

from collections.abc import Callable
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import JaxprEqn

from ..flow import Program
from . import programs
from .programs import Function

# By default XLA's CPU backend gives convolutions to YNNPACK, which in jaxlib 0.10 runs most of them on one core.
_EIGEN = (("xla_cpu_experimental_ynn_fusion_type", "LIBRARY_FUSION_TYPE_REDUCE"),)


def options_for(program: Program) -> tuple[tuple[str, str], ...]:
    """The compiler's options for a program that runs alone, and so should use every core."""
    return _EIGEN if jax.default_backend() == "cpu" and programs.convolves(program) and _knows_option() else ()


@cache
def _knows_option() -> bool:
    """XLA may drop an experimental option in any release."""
    try:
        jax.jit(jnp.negative, compiler_options=dict(_EIGEN)).lower(0.0).compile()
    except jax.errors.JaxRuntimeError:
        return False
    return True


def fit_for_loops(function: Function) -> Function:
    """The same function of arrays. Differentiate before this, since a derivative makes new layouts.

    XLA has a fast kernel only for NHWC images. It converts other layouts, such as a gradient's, but not inside loops
    and branches, where they then run about ten times slower. So we convert them ourselves.
    """
    return programs.rewriting(function, _replacement) if jax.default_backend() == "cpu" else function


def _replacement(equation: JaxprEqn) -> Callable[..., Array] | None:
    is_convolution = equation.primitive.name == "conv_general_dilated"
    return partial(_channels_last, equation) if is_convolution else None


def _channels_last(equation: JaxprEqn, images: Array, weight: Array) -> Array:
    (batch, features, *pixels), (outputs, inputs, *window), result = equation.params["dimension_numbers"]
    rank = images.ndim
    last = (0, rank - 1, *range(1, rank - 1))
    layout = jax.lax.ConvDimensionNumbers(last, (rank - 1, rank - 2, *range(rank - 2)), last)
    # The barriers keep XLA from folding the transposes back into the convolution.
    operands = images.transpose(batch, *pixels, features), weight.transpose(*window, inputs, outputs)
    found = equation.primitive.bind(
        *jax.lax.optimization_barrier(operands), **equation.params | {"dimension_numbers": layout}
    )
    return jax.lax.optimization_barrier(found).transpose(np.argsort([result[0], *result[2:], result[1]]))
