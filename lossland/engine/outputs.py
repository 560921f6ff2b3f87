"""Where a loss's model ends and its comparison with the targets begins. The Gauss-Newton matrix depends on that."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import JaxprEqn

from ..flow import CALLS, OUTPUTS_MARK, Flow, Program, body_of
from . import programs

Outputs = TypeVar("Outputs")


def mark_outputs(outputs: Outputs) -> Outputs:
    """The same outputs of a model, marked. A loss that goes on from these has a Gauss-Newton matrix.

    That matrix is the loss's Hessian as if these outputs were linear in the parameters. An `Objective` marks its own.

    >>> def squared_error(w, x):
    ...     return (ll.mark_outputs(w**2 * x) - 9) ** 2
    >>> round(float(ll.top_eigenpair(squared_error, 1.0, np.ones(1), key, matrix="gauss_newton").value), 3)
    8.0
    """
    return jax.tree.map(lambda array: checkpoint_name(array, OUTPUTS_MARK), outputs)


def is_mark(equation: JaxprEqn) -> bool:
    return equation.primitive.name == "name" and equation.params["name"] == OUTPUTS_MARK


def depends_on_mark(program: Program, result: int) -> bool:
    """Whether this result of the program is computed from marked outputs."""
    return _Marked().through(program, [False] * len(body_of(program).invars))[result]


class _Marked(Flow[bool]):
    calls = CALLS | {"shard_map"}

    def constant(self, variable: Any, value: Any) -> bool:
        return False

    def operation(self, equation: JaxprEqn, facts: Sequence[bool]) -> list[bool]:
        return [is_mark(equation) or any(facts)] * len(equation.outvars)

    def join(self, one: bool, other: bool) -> bool:
        return one or other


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
