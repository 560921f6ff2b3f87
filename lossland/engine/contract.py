"""Checks that a loss is what every instrument assumes: a fixed function of each example, averaged."""

import warnings
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from ..errors import LosslandError, LosslandWarning
from ..params import trees
from . import programs
from .calls import Calls


class Contract:
    """`loss_of(examples)` is the mean loss of a batch of these examples. Most checks take `size`, to compile once."""

    def __init__(self, calls: Calls, loss_of: Callable[[np.ndarray], float], size: int) -> None:
        self._calls, self._loss, self._loss_of, self._order = calls, calls.traced(size), loss_of, np.arange(size)
        types = {array.dtype for array in programs.intermediates(self._loss.program)}
        self._narrow = {dtype.name for dtype in types} & {"bfloat16", "float16"}
        self._in_order = loss_of(self._order)

    def warn_if_narrow(self) -> None:
        if self._narrow:
            warnings.warn(
                f"the loss computes in {min(self._narrow)}, which rounds small steps away; build the model with "
                "dtype float32 for this measurement",
                LosslandWarning,
                stacklevel=6,
            )

    def agree(self, one: ArrayLike, other: ArrayLike, scale: float = 1.0) -> bool:
        """Whether two values differ by no more than rounding, in a loss whose terms are about `scale`."""
        return np.allclose(one, other, rtol=2e-2 if self._narrow else 1e-4, atol=1e-6 * scale, equal_nan=True)

    def check_order_free(self) -> None:
        rolled = self._loss_of(np.roll(self._order, 1))
        if not self.agree(self._in_order, rolled):
            draws = "random_bits" in programs.primitives(self._loss.program)
            cause = "it draws random numbers: turn dropout off" if draws else "is dropout on?"
            raise LosslandError(
                f"the loss is not deterministic: reordering a batch changed it from {self._in_order:.6g} to "
                f"{rolled:.6g}; {cause}"
            )

    def check_separable(self) -> None:
        """Refuse a loss whose mean would depend on how the data is cut into batches."""
        paired, odd = np.split(self._order, [len(self._order) // 2 * 2])
        # Two ways to halve it, since one pair of halves can be alike by chance.
        for parts in (paired.reshape(2, -1), paired.reshape(-1, 2).T):
            halves = [self._loss_of(np.concatenate([part, part, odd])) for part in parts]
            if not self.agree(sum(halves) / 2, self._in_order):
                raise LosslandError(
                    "the loss is not deterministic: an example's loss depends on the others in its batch, so "
                    "shuffled or resized batches change it; use running statistics, or a batch_size that holds "
                    "all the data"
                )
        if self._loss.gives_means:
            alone, repeated = self._loss_of(self._order[:1]), self._loss_of(np.zeros_like(self._order))
            if not self.agree(alone, repeated):
                raise LosslandError("the loss grows with the batch size; return a mean rather than a sum")

    def check_repeatable(self) -> None:
        """Refuse a loss that draws fresh noise at each call, which compiling would freeze unnoticed."""
        again = self._calls.traced_anew(len(self._order))
        if len({trees.digest(programs.constants(trace.program)) for trace in (self._loss, again)}) > 1:
            raise LosslandError(
                "the loss is not deterministic: it draws new random numbers at each call; turn dropout and "
                "other noise off"
            )
