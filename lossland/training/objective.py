"""The loss of one of our nets on labelled data, with the preprocessing that it was trained under."""

from dataclasses import dataclass, field, replace
from typing import Literal, Self, get_args

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from ..errors import LosslandError, check_choice
from ..nets import MLP, Net
from ..params.trees import PyTree, Tensor
from .units import check_units, typical_sizes

LossName = Literal["cross_entropy", "squared_error"]
_EXAMPLES_FOR_STATISTICS = 10_000


@dataclass(frozen=True)
class Objective:
    """A `loss(params, batch, state)` for batches (x, y), giving each example's loss and accuracy.

    The net sees `(x - mean) / std`, over the last axis. Cross-entropy takes the outputs as logits, and a
    single output as the log-odds of class 1; after a sigmoid output layer, use squared error, which is
    summed over the outputs.

    `typical` has the features' sizes in training, for `check_inputs`. `features` and `classes` are the names that
    the data had, if any.
    """

    net: Net
    name: LossName = "cross_entropy"
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    typical: tuple[tuple[float, ...], ...] = field(default=(), compare=False, repr=False)
    features: tuple[str, ...] = field(default=(), compare=False, repr=False)
    classes: tuple[str, ...] = field(default=(), compare=False, repr=False)

    def __post_init__(self) -> None:
        check_choice("the loss", self.name, get_args(LossName))
        object.__setattr__(self, "mean", tuple(map(float, self.mean)))
        object.__setattr__(self, "std", tuple(map(float, self.std)))
        for name in ("typical", "features", "classes"):
            object.__setattr__(self, name, tuple(getattr(self, name)))
        if not self.std or not np.isfinite(self.mean + self.std).all() or min(self.std) <= 0:
            raise LosslandError(f"mean must be finite and std positive; got {self.mean} and {self.std}")
        if self.name == "cross_entropy" and self.net.output_activation != "linear":
            raise LosslandError("cross-entropy takes logits: use a linear output layer, or squared error")

    def standardised(self, x: np.ndarray) -> Self:
        """The same, with the mean and deviation of each channel or feature of `x`."""
        sample = _spread_sample(x).reshape(-1, x.shape[-1])
        std = np.where(np.ptp(sample, axis=0), sample.std(0), 1)
        return replace(self, mean=tuple(sample.mean(0)), std=tuple(std), typical=typical_sizes(x))

    def prepare(self, x: Tensor) -> Array:
        """What the net sees."""
        x = jnp.asarray(x, float)
        mean, std = (jax.lax.broadcast_to_rank(jnp.array(values), x.ndim) for values in (self.mean, self.std))
        return (x - mean) / std

    def __call__(self, params: PyTree, batch: tuple[Tensor, Tensor], state: PyTree = None) -> dict[str, Array]:
        return self.score(self.net.apply(params, self.prepare(batch[0]), state), batch[1])

    def calibrate(self, params: PyTree, batch: tuple[Tensor, Tensor]) -> PyTree:
        """The running statistics that this batch has under these parameters."""
        return None if isinstance(self.net, MLP) else self.net.calibrate(params, self.prepare(batch[0]))

    def score(self, outputs: Array, y: Tensor) -> dict[str, Array]:
        """Each example's loss and, for class labels, whether it is classified rightly."""
        y, classes = jnp.asarray(y), outputs.shape[-1]
        labelled = jnp.issubdtype(y.dtype, jnp.integer) and y.ndim == 1
        if self.name == "squared_error" and (classes == 1 or not labelled):
            return {"loss": jnp.sum((outputs - y.reshape(outputs.shape)) ** 2, -1)}
        if not labelled:
            raise LosslandError("cross-entropy needs whole-number class labels; use squared error for others")
        if classes == 1:
            outputs, classes = jnp.concatenate([jnp.zeros_like(outputs), outputs], -1), 2
        if self.name == "squared_error":
            loss = jnp.sum((outputs - jax.nn.one_hot(y, classes)) ** 2, -1)
        else:
            loss = optax.softmax_cross_entropy_with_integer_labels(outputs, y)
        # Indexing would wrap a negative label round, and argmax would pick a class among NaNs.
        loss = jnp.where((y >= 0) & (y < classes), loss, jnp.nan)
        return {"loss": loss, "accuracy": jnp.where(jnp.isnan(loss), jnp.nan, outputs.argmax(-1) == y)}

    def check_targets(self, y: np.ndarray) -> None:
        outputs = self.net.outputs
        if y.dtype.kind in "iu" and y.ndim == 1 and (outputs > 1 or self.name == "cross_entropy"):
            if y.min() < 0 or y.max() >= max(outputs, 2):
                raise LosslandError(
                    f"labels run from {y.min()} to {y.max()}, but the model's classes are 0 to "
                    f"{max(outputs, 2) - 1}; number them from 0"
                )
        elif self.name == "cross_entropy":
            raise LosslandError(
                "cross-entropy needs one whole-number label an example; for other targets use squared error"
            )
        elif y[0].size != outputs:
            raise LosslandError(f"targets have {y[0].size} numbers an example; the model gives {outputs}")

    def check_inputs(self, x: np.ndarray, *, shifted: bool = False) -> None:
        """Refuse inputs in other units than the preprocessing expects, such as 0..1 for 0..255."""
        if not {len(self.mean), len(self.std)} <= {1, x.shape[-1]}:
            raise LosslandError(
                f"mean and std have {len(self.mean)} and {len(self.std)} values, but the data has "
                f"{x.shape[-1]} channels or features"
            )
        is_raw = set(self.mean) == {0.0} and set(self.std) == {1.0} and not self.typical
        if not shifted and not is_raw:
            check_units(x, self.mean, self.std, self.typical)


def _spread_sample(x: np.ndarray) -> np.ndarray:
    return np.asarray(x[:: -(-len(x) // _EXAMPLES_FOR_STATISTICS)], np.float64)
