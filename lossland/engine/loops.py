"""Loops inside a compiled program, whose number of turns may change without compiling again."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from ..params.trees import PyTree, Whole

Carry = TypeVar("Carry")


def fold(step: Callable[[Whole, Carry], Carry], start: Carry, count: Whole | np.int32, capacity: int) -> Carry:
    """`step(index, carry)` for each index below `count`. Where there is room for one turn only, there is no loop."""
    return step(0, start) if capacity == 1 else jax.lax.fori_loop(0, count, step, start)


def tabulate(row: Callable[[Whole], PyTree], count: Whole | np.int32, capacity: int) -> PyTree:
    """`row(index)` for each index below `count`, stacked on a first axis of length `capacity`. The rest are zeros."""
    if capacity == 1:
        return jax.tree.map(lambda array: array[None], row(0))
    shapes = jax.eval_shape(row, 0)
    blank = jax.tree.map(lambda like: jnp.zeros((capacity, *like.shape), like.dtype), shapes)

    def fill(index: Whole, table: PyTree) -> PyTree:
        return jax.tree.map(lambda column, value: column.at[index].set(value), table, row(index))

    return fold(fill, blank, count, capacity)
