"""What a traced JAX program contains, read without running it."""

import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

_LAPACK = {"cholesky", "eig", "eigh", "geqrf", "lu", "qr", "schur", "svd", "triangular_solve", "tridiagonal_solve"}


def equations(jaxpr: Any) -> Iterator[Any]:
    """Every equation, those inside loops, branches and calls included."""
    for equation in jaxpr.eqns:
        yield equation
        for value in equation.params.values():
            for inner in value if isinstance(value, tuple | list) else [value]:
                if hasattr(inner, "eqns"):
                    yield from equations(inner)


def primitives(jaxpr: Any) -> set[str]:
    return {equation.primitive.name for equation in equations(jaxpr)}


def calls_lapack(jaxpr: Any, batched: bool = False) -> bool:
    """On a CPU, a batched LAPACK kernel waits inside XLA's thread pool for that same pool.

    Enough of them at once deadlock it (seen with jaxlib 0.10.2), so they are neither batched nor overlapped.
    """
    calls = [equation for equation in equations(jaxpr) if equation.primitive.name in _LAPACK]
    return any(not batched or len(call.invars[0].aval.shape) > 2 for call in calls)


def constants(closed_jaxpr: Any) -> list[Any]:
    """The values that tracing wrote into the program."""
    inputs = (variable for equation in equations(closed_jaxpr) for variable in equation.invars)
    values = [*closed_jaxpr.consts, *(variable.val for variable in inputs if hasattr(variable, "val"))]
    return [value if isinstance(value, jax.Array) else np.asarray(value) for value in values]


def intermediates(jaxpr: Any) -> Iterator[Any]:
    """The shape and type of every array that the program computes."""
    for equation in equations(jaxpr):
        yield from (output.aval for output in equation.outvars if hasattr(output.aval, "shape"))


def operands(jaxpr: Any) -> Iterator[Any]:
    """The shape and type of every array that the program reads, which leaves out results that nothing uses."""
    for equation in equations(jaxpr):
        yield from (operand.aval for operand in equation.invars if hasattr(operand.aval, "shape"))


def size_in_bytes(array: Any) -> int:
    return math.prod(array.shape) * array.dtype.itemsize
