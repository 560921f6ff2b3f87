"""Where a loss's model ends and its comparison with the targets begins. The Gauss-Newton matrix depends on that."""

from collections.abc import Callable
from typing import TypeVar

import jax
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import JaxprEqn

from ..flow import OUTPUTS_MARK, Program
from . import programs

Outputs = TypeVar("Outputs")


def mark_outputs(outputs: Outputs) -> Outputs:
    """Call this on the model's outputs inside a loss, to get its Gauss-Newton matrix. It changes no value.

    That matrix is the loss's Hessian as if these outputs were linear in the parameters. An `Objective` marks its own.
    """
    return jax.tree.map(lambda array: checkpoint_name(array, OUTPUTS_MARK), outputs)


def is_mark(equation: JaxprEqn) -> bool:
    return equation.primitive.name == "name" and equation.params["name"] == OUTPUTS_MARK


def has_mark(program: Program) -> bool:
    return any(map(is_mark, programs.equations(program)))


def with_linear_outputs(function: Callable[[list[Array]], Array]) -> Callable[[list[Array]], Array]:
    """The same values, with the Gauss-Newton matrix as the derivative of the gradient.

    The gradient is J'c, for the outputs' Jacobian J and the loss's slope c at them, and its derivative is dJ'c + J'dc.
    Setting c to zero while keeping dc leaves the second term.
    """
    return programs.rewriting(function, lambda equation: _without_slope if is_mark(equation) else None)


@jax.custom_vjp
def _without_slope(outputs: Array) -> Array:
    return outputs


_without_slope.defvjp(lambda outputs: (outputs, None), lambda _, slope: (slope - jax.lax.stop_gradient(slope),))
