"""Convolutions that stay fast inside a loop on a CPU.

XLA has a fast kernel only for NHWC images. It converts other layouts, such as a gradient's, but not inside loops and
branches, where they then run about ten times slower. So we convert them ourselves.
"""

from collections.abc import Callable
from functools import partial

import jax
import numpy as np
from jax import Array
from jax.extend.core import JaxprEqn

from . import programs
from .programs import Function


def fit_for_loops(function: Function) -> Function:
    """The same function of arrays. Differentiate before this, since a derivative makes new layouts."""
    return programs.rewriting(function, _replacement) if jax.default_backend() == "cpu" else function


def _replacement(equation: JaxprEqn) -> Callable[..., Array] | None:
    return partial(_channels_last, equation) if equation.primitive.name == "conv_general_dilated" else None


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
