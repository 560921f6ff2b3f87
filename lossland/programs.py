"""What a traced JAX program contains, read without running it."""

import math
from collections.abc import Iterator
from typing import Any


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


def intermediates(jaxpr: Any) -> Iterator[Any]:
    """The shape and type of every array that the program computes."""
    for equation in equations(jaxpr):
        yield from (output.aval for output in equation.outvars if hasattr(output.aval, "shape"))


def size_in_bytes(array: Any) -> int:
    return math.prod(array.shape) * array.dtype.itemsize
