"""The loss of a net on labelled data, with the preprocessing that it was trained under."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self, get_args

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from ..engine import batches
from ..engine.losses import SAMPLE_WEIGHT
from ..engine.outputs import mark_outputs
from ..errors import LosslandError, check_choice
from ..nets import Net
from ..nets.flax_modules import is_linen
from ..nets.protocol import calibrated, is_statistics, shapes_of, training_pass
from ..params.trees import PyTree, Tensor
from .units import check_units, typical_sizes

LossName = Literal["cross_entropy", "squared_error"]
_EXAMPLES_FOR_STATISTICS = 10_000


@dataclass(frozen=True)
class Objective:
    """A `loss(params, batch, state)` for batches (x, y), giving each example's loss and accuracy.

    The net sees `(x - mean) / std`, over the last axis. Cross-entropy takes the outputs as logits, and a
    single output as the log-odds of class 1; after a sigmoid output layer, use squared error, which is
    summed over the outputs. Without a mean and a deviation, whole numbers stay whole, as tokens must; only
    bytes are taken for pixels.

    Labels may also be sequences, for logits (examples, length, classes). A negative label is then padding, and every
    other one counts alike.

    `typical` has the features' sizes in training, for `check_inputs`. `features` and `classes` are the names that
    the data had, if any.

    >>> ll.Objective(run.net).standardised(data[0])(params, data)["loss"].shape
    (1536,)
    """

    net: Net
    name: LossName = "cross_entropy"
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    typical: tuple[tuple[float, ...], ...] = field(default=(), compare=False, repr=False)
    features: tuple[str, ...] = field(default=(), compare=False, repr=False)
    classes: tuple[str, ...] = field(default=(), compare=False, repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.net, Net) or is_linen(self.net):
            raise LosslandError(
                f"a net has init(key) and apply(params, x, state); got {type(self.net).__name__}. For a Flax module, "
                "take ll.nets.Linen(module, example) or ll.nets.NNX(module)"
            )
        check_choice("the loss", self.name, get_args(LossName))
        object.__setattr__(self, "mean", tuple(map(float, self.mean)))
        object.__setattr__(self, "std", tuple(map(float, self.std)))
        for name in ("typical", "features", "classes"):
            object.__setattr__(self, name, tuple(getattr(self, name)))
        if not self.std or not np.isfinite(self.mean + self.std).all() or min(self.std) <= 0:
            raise LosslandError(f"mean must be finite and std positive; got {self.mean} and {self.std}")
        if self.name == "cross_entropy" and getattr(self.net, "output_activation", "linear") != "linear":
            raise LosslandError("cross-entropy takes logits: use a linear output layer, or squared error")

    def standardised(self, x: np.ndarray) -> Self:
        """The same, with the mean and deviation of each channel or feature of `x`."""
        sample = _spread_sample(x).reshape(-1, x.shape[-1])
        std = np.where(np.ptp(sample, axis=0), sample.std(0), 1)
        return replace(self, mean=tuple(sample.mean(0)), std=tuple(std), typical=typical_sizes(x))

    @property
    def _is_raw(self) -> bool:
        return set(self.mean) == {0.0} and set(self.std) == {1.0}

    def prepared_type(self, dtype: np.dtype) -> np.dtype:
        """Bytes are pixels."""
        is_tokens = self._is_raw and np.issubdtype(dtype, np.integer) and dtype.itemsize > 1
        return jax.dtypes.canonicalize_dtype(dtype if is_tokens else float)

    def prepare(self, x: Tensor) -> Array:
        """What the net sees."""
        x = x if hasattr(x, "dtype") else np.asarray(x, float)
        x = jnp.asarray(x, self.prepared_type(x.dtype))
        if jnp.issubdtype(x.dtype, jnp.integer):
            return x
        mean, std = (jax.lax.broadcast_to_rank(jnp.array(values), x.ndim) for values in (self.mean, self.std))
        return (x - mean) / std

    def __call__(self, params: PyTree, batch: tuple[Tensor, Tensor], state: PyTree = None) -> dict[str, Array]:
        return self.score(mark_outputs(self.net.apply(params, self.prepare(batch[0]), state)), batch[1])

    def in_training(self, params: PyTree, batch: Sequence[Array], state: PyTree, key: Array) -> tuple[Array, PyTree]:
        """The batch's mean loss in training mode, and the new state."""
        outputs, state = training_pass(self.net, params, self.prepare(batch[0]), state, key)
        return mean_loss(self.score(mark_outputs(outputs), batch[1])), state

    def calibrate(self, params: PyTree, batch: tuple[Tensor, Tensor], state: PyTree = None) -> PyTree:
        """The running statistics that this batch has under these parameters. `state` gives any other state."""
        if hasattr(self.net, "calibrate") and all(map(is_statistics, jax.tree.leaves(state, is_leaf=is_statistics))):
            return self.net.calibrate(params, self.prepare(batch[0]))
        return calibrated(self.net, params, self.prepare(batch[0]), state)

    def score(self, outputs: Array, y: Tensor) -> dict[str, Array]:
        """Each example's loss and, for class labels, whether it is classified rightly."""
        y, outputs = jnp.asarray(y), outputs[:, None] if outputs.ndim == 1 else outputs
        if not self._are_labels(y, outputs.shape):
            return {"loss": jnp.sum((outputs - y.reshape(outputs.shape)) ** 2, tuple(range(1, outputs.ndim)))}
        if y.ndim == 1:
            return self._of_labels(outputs, y)
        counted = (y >= 0).reshape(len(y), -1)
        found, counts = self._of_labels(outputs, jnp.maximum(y, 0)), counted.sum(1)
        sums = {name: jnp.where(counted, values.reshape(counted.shape), 0).sum(1) for name, values in found.items()}
        return {name: total / jnp.maximum(counts, 1) for name, total in sums.items()} | {SAMPLE_WEIGHT: counts}

    def _are_labels(self, y: Tensor, outputs: tuple[int, ...]) -> bool:
        """Or else values to regress on."""
        fit = jnp.issubdtype(y.dtype, jnp.integer) and y.shape[1:] == outputs[1:-1]
        if self.name == "cross_entropy" and not fit:
            each = f"of shape {outputs[1:-1]} for each" if len(outputs) > 2 else "one per"
            raise LosslandError(
                f"cross-entropy needs whole-number labels, {each} example; for other targets use squared error"
            )
        return fit and (self.name == "cross_entropy" or outputs[-1] > 1)

    def _of_labels(self, outputs: Array, y: Array) -> dict[str, Array]:
        if outputs.shape[-1] == 1:
            outputs = jnp.concatenate([jnp.zeros_like(outputs), outputs], -1)
        classes = outputs.shape[-1]
        if self.name == "squared_error":
            loss = jnp.sum((outputs - jax.nn.one_hot(y, classes)) ** 2, -1)
        else:
            loss = optax.softmax_cross_entropy_with_integer_labels(outputs, y)
        # Indexing would wrap a negative label round, and argmax would pick a class among NaNs.
        loss = jnp.where((y >= 0) & (y < classes), loss, jnp.nan)
        return {"loss": loss, "accuracy": jnp.where(jnp.isnan(loss), jnp.nan, outputs.argmax(-1) == y)}

    def output_shape(self, x: Tensor) -> tuple[int, ...]:
        """For one example of these inputs, with the batch's axis."""
        (params, state), example = shapes_of(self.net), batches.shapes_of(x, 1)[0]
        outputs = jax.eval_shape(lambda p, x, s: self.net.apply(p, self.prepare(x), s), params, example, state)
        if not hasattr(outputs, "shape"):
            raise LosslandError(f"a net's apply must give one array; got {type(outputs).__name__}")
        return outputs.shape if len(outputs.shape) > 1 else (1, 1)

    def check_targets(self, data: Sequence[Any]) -> None:
        """Refuse (x, y) whose targets do not fit the net's outputs."""
        if len(data) != 2 or not all(hasattr(array, "shape") for array in data):
            raise LosslandError("the data must be a pair of arrays, (x, y)")
        y, shape = data[1], self.output_shape(data[0])
        if not self._are_labels(y, shape):
            if (given := math.prod(y.shape[1:])) != math.prod(shape):
                raise LosslandError(f"targets have {given} numbers per example; the model gives {math.prod(shape)}")
        elif isinstance(y, np.ndarray) and ((y.ndim == 1 and y.min() < 0) or y.max() >= max(shape[-1], 2)):
            raise LosslandError(
                f"labels run from {y.min()} to {y.max()}, but the model's classes are 0 to "
                f"{max(shape[-1], 2) - 1}; number them from 0"
            )

    def check_inputs(self, x: np.ndarray, *, shifted: bool = False) -> None:
        """Refuse inputs in other units than the preprocessing expects, such as 0..1 for 0..255."""
        if not {len(self.mean), len(self.std)} <= {1, x.shape[-1]}:
            raise LosslandError(
                f"mean and std have {len(self.mean)} and {len(self.std)} values, but the data has "
                f"{x.shape[-1]} channels or features"
            )
        if not shifted and (self.typical or not self._is_raw):
            check_units(x, self.mean, self.std, self.typical)


def mean_loss(found: Any) -> Array:
    """Of whatever a loss returns for a batch."""
    if not isinstance(found, dict) or SAMPLE_WEIGHT not in found:
        return jnp.mean(found["loss"] if isinstance(found, dict) else found)
    weights = found[SAMPLE_WEIGHT]
    total = jnp.sum(jnp.where(weights == 0, 0, found["loss"]) * weights)
    return total / jnp.where(weights.any(), weights.sum(), 1)


def _spread_sample(x: np.ndarray) -> np.ndarray:
    return np.asarray(x[:: -(-len(x) // _EXAMPLES_FOR_STATISTICS)], np.float64)
