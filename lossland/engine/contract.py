"""Checks that a loss is what every instrument assumes: a fixed function of each example, averaged."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np

from ..errors import LosslandError, LosslandWarning
from ..params import trees
from ..params.trees import PyTree
from . import programs
from .batches import length, take


class Contract:
    """`means(weights, batch)` is the jitted loss. Most checks reuse the shape of `batch`, to compile nothing new."""

    def __init__(self, means: Any, weights: Any, batch: PyTree) -> None:
        self._means, self._weights, self._batch = means, weights, batch
        self._order = np.arange(length(batch))
        self.jaxpr = means.trace(weights, batch).jaxpr
        narrow = {array.dtype.name for array in programs.intermediates(self.jaxpr)} & {"bfloat16", "float16"}
        self._rounding = 2e-2 if narrow else 1e-4
        if narrow:
            warnings.warn(
                f"the loss computes in {narrow.pop()}, which rounds small steps away; build the model with "
                "dtype float32 for this measurement",
                LosslandWarning,
                stacklevel=4,
            )

    def _loss(self, index: np.ndarray) -> float:
        return float(self._means(self._weights, take(self._batch, index))[0])

    def agree(self, one: Any, other: Any, scale: float = 1.0) -> bool:
        """Whether two values differ by no more than rounding, in a loss whose terms are about `scale`."""
        return np.allclose(one, other, rtol=self._rounding, atol=1e-6 * scale, equal_nan=True)

    def check_order_free(self) -> None:
        first, rolled = self._loss(self._order), self._loss(np.roll(self._order, 1))
        if not self.agree(first, rolled):
            draws = "random_bits" in programs.primitives(self.jaxpr)
            cause = "it draws random numbers: turn dropout off" if draws else "is dropout on?"
            raise LosslandError(
                f"the loss is not deterministic: reordering a batch changed it from {first:.6g} to {rolled:.6g}; "
                f"{cause}"
            )

    def check_separable(self, gives_means: bool) -> None:
        """Refuse a loss whose mean would depend on how the data is cut into batches."""
        first, second, odd = np.split(self._order, len(self._order) // 2 * np.array([1, 2]))
        halves = [self._loss(np.r_[half, half, odd]) for half in (first, second)]
        if not self.agree(sum(halves) / 2, self._loss(self._order)):
            raise LosslandError(
                "the loss is not deterministic: an example's loss depends on the others in its batch, so shuffled "
                "or resized batches change it; use running statistics, or a batch_size that holds all the data"
            )
        if gives_means and not self.agree(self._loss(self._order[:1]), self._loss(0 * self._order)):
            raise LosslandError("the loss grows with the batch size; return a mean rather than a sum")

    def check_repeatable(self, traceable: Callable[..., Any]) -> None:
        """Refuse a loss that draws fresh noise at each call, which compiling would freeze unnoticed."""
        traces = [jax.make_jaxpr(partial(traceable))(self._weights, self._batch) for _ in range(2)]
        if len({trees.digest(programs.constants(trace)) for trace in traces}) > 1:
            raise LosslandError(
                "the loss is not deterministic: it draws new random numbers at each call; turn dropout and "
                "other noise off"
            )
