"""The order of the examples: one shuffle after another, so that none is dropped. It is made a window at a time."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..params.trees import Whole

# A window holds about this many indices, or one shuffle if that is more.
_WINDOW = 2**16


class Cursor(NamedTuple):
    """A window's batches, and where the next one starts: in which shuffle, and how far into it."""

    rows: Array
    shuffle: Whole
    offset: Whole


@dataclass(frozen=True)
class Order:
    examples: int
    batch_size: int
    steps: int

    @property
    def window_steps(self) -> int:
        return min(self.steps, max(_WINDOW, 4 * self.examples) // self.batch_size)

    @partial(jax.jit, static_argnums=0)
    def window(self, key: Array, shuffle: Whole, offset: Whole) -> Cursor:
        size = self.window_steps * self.batch_size
        numbers = shuffle + jnp.arange(-(-size // self.examples) + (self.window_steps < self.steps))
        shuffles = jax.lax.map(lambda one: jax.random.permutation(jax.random.fold_in(key, one), self.examples), numbers)
        rows = jax.lax.dynamic_slice(shuffles.ravel(), [offset], [size]).reshape(-1, self.batch_size)
        return Cursor(rows, shuffle + (offset + size) // self.examples, (offset + size) % self.examples)

    def window_at(self, key: Array, step: int) -> np.ndarray:
        """The batches from this step to the end of its window."""
        within = step % self.window_steps
        shuffle, offset = divmod((step - within) * self.batch_size, self.examples)
        return np.asarray(self.window(key, shuffle, offset).rows)[within:]

    def advanced(self, key: Array, cursor: Cursor, step: Array) -> Cursor:
        """Inside a scan, the cursor whose window holds this step."""
        if self.window_steps == self.steps:
            return cursor
        is_due = (step > 0) & (step % self.window_steps == 0)
        return jax.lax.cond(is_due, lambda: self.window(key, cursor.shuffle, cursor.offset), lambda: cursor)
