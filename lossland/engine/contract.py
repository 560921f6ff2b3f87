"""Checks that a loss is what batches assume: a fixed function of each example, averaged."""

import warnings
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from ..errors import LosslandError, LosslandWarning
from ..params import trees
from . import programs
from .batches import Batches
from .calls import Calls
from .feed import Feed
from .losses import SAMPLE_WEIGHT, BatchLoss, Model
from .rowwise import Dependence, dependences
from .trial import Trial
from .workers import Workers

# What rounding explains, in float32 and in the narrower types.
_RTOL, _NARROW_RTOL = 1e-4, 2e-2
_WEIGH = f'return {{"loss": one value per example, "{SAMPLE_WEIGHT}": what each counts for, such as its tokens}}'


class Contract:
    """For the loss on batches of `batch_size`."""

    def __init__(
        self, model: Model, data: Batches, feed: Feed, calls: Calls, workers: Workers, batch_size: int
    ) -> None:
        self._model, self._data, self._calls, self._batch_size = model, data, calls, batch_size
        self._loss = calls.traced(batch_size)
        self._narrow = programs.narrow_types(self._loss.program)
        rounds_products = not workers.on_cpu and programs.precision(self._loss.program) not in (None, "highest")
        self._rtol = _NARROW_RTOL if self._narrow or rounds_products else _RTOL
        self._feed, self._workers = feed, workers

    def warn_if_narrow(self) -> None:
        if self._narrow:
            warnings.warn(
                f"the loss computes in {min(self._narrow)}, which rounds small steps away; build the model with "
                "dtype float32 for this measurement",
                LosslandWarning,
                stacklevel=6,
            )

    def agree(self, one: ArrayLike, other: ArrayLike) -> bool:
        """Whether two values differ by no more than rounding."""
        return np.shape(one) == np.shape(other) and np.allclose(one, other, self._rtol, 0, equal_nan=True)

    def check_batches_add_up(self, probe: BatchLoss | None) -> None:
        """Refuse a loss whose value on all the data is not the mean of its values on batches.

        `probe` is the loss traced with a multiple of PROBE_SIZE examples, if it takes that many.
        """
        if self._data.unpack:
            return
        found = self._dependences(probe or self._loss)
        if found.get(SAMPLE_WEIGHT, Dependence()).on_weights:
            raise LosslandError(
                f"{SAMPLE_WEIGHT} depends on the parameters or the state; compute it from the batch alone, or "
                f"{self._in_one_batch}"
            )
        if self._data.size == 1:
            return
        for name, dependence in found.items():
            if dependence.curved:
                raise LosslandError(
                    f"{name} is not a mean over examples but a function of such means, as a root, a maximum or a "
                    f"perplexity is; return the mean and apply the function to the result, or {self._in_one_batch}"
                )
            if dependence.degree and not dependence.unproven:
                change = "grows" if dependence.degree > 0 else "shrinks"
                raise LosslandError(f"{name} {change} with the batch size; {self._average}, or {self._in_one_batch}")
        columns = [*self._loss.names, SAMPLE_WEIGHT]
        tried = [name in found and self._needs_trial(name, found) for name in columns]
        if any(tried):
            self._try(columns, tried)

    def _dependences(self, probe: BatchLoss) -> dict[str, Dependence]:
        ratio, weights = probe.examples / self._loss.examples, len(self._model.weights)
        found = dependences(probe.program, self._loss.program, ratio, weights)
        return dict(zip(sorted(probe.outputs), found, strict=True))

    def _needs_trial(self, name: str, found: dict[str, Dependence]) -> bool:
        """Beside sample weights, a metric that the loss averages itself must be weighted by them."""
        return found[name].unproven or (found[name].pooled and SAMPLE_WEIGHT in found)

    def _try(self, columns: Sequence[str], tried: Sequence[bool]) -> None:
        loss = self._loss
        means = [name for name, is_mean, yes in zip(loss.names, loss.are_means, tried, strict=False) if is_mean and yes]
        if means and self._data.is_ragged and not loss.is_weighted:
            raise LosslandError(
                f"the batches differ in shape, so how much each one's {means[0]} counts is not known; {_WEIGH}"
            )
        trial = Trial(self._model, self._data, self._feed, self._calls, self._workers, self._rtol, self._batch_size)
        if (failed := trial.first_failure(tried)) is None:
            return
        name = columns[failed]
        self.check_repeatable()
        if "random_bits" in programs.primitives(loss.program):
            raise LosslandError(
                f"the loss is not deterministic: it draws random numbers, which follow an example's place in its "
                f"batch; turn dropout off, put the noise into the data, or {self._in_one_batch}"
            )
        remedy = "use running statistics"
        if name == SAMPLE_WEIGHT or (loss.is_weighted and tried[-1]):
            remedy = f"do not divide {SAMPLE_WEIGHT} by its sum or its mean"
        if name in means:
            remedy = f"{self._average}. For a weighted or masked mean, {_WEIGH}. For batch norm, {remedy}"
        raise LosslandError(
            f"{name} is not deterministic: an example's part in it depends on the others in its batch, so shuffled "
            f"or resized batches change it; {remedy}. Otherwise {self._in_one_batch}"
        )

    @property
    def _average(self) -> str:
        return "return a mean rather than a sum, and let no term depend on the batch's length"

    @property
    def _in_one_batch(self) -> str:
        return f"give batch_size={self._data.size}, which holds all the data"

    def check_repeatable(self) -> None:
        """Refuse a loss that draws fresh noise at each call, which compiling would freeze unnoticed."""
        again = self._calls.traced_anew(self._batch_size)
        if len({trees.digest(programs.constants(trace.program)) for trace in (self._loss, again)}) > 1:
            raise LosslandError(
                "the loss is not deterministic: it draws new random numbers at each call; turn dropout and "
                "other noise off"
            )
