"""A user's loss as a traced program over flat lists of arrays."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import PyTreeDef

from ..errors import LosslandError
from ..params import trees
from ..params.trees import PyTree, Tensor
from .compiling import Traced
from .schedule import PROBE_SIZE

Loss = Callable[..., Any]
# The numeric leaves of the parameters, then of the state. A flat list is the cheapest thing to hand to a program.
Weights = list[Array]


class Model:
    """The loss, and how to rebuild its parameters and state around a list of weights."""

    def __init__(self, loss: Loss, params: PyTree, state: PyTree) -> None:
        self.params, self.state = params, state
        self._loss = loss
        trained, self._params_from = trees.split(params)
        others, self._state_from = trees.split(state)
        self.weights = trained + others
        self._trained = len(trained)

    def outputs(self, weights: Weights, batch: PyTree) -> dict[str, Array]:
        """Each metric, as the batch's mean or as one value an example."""
        params = self._params_from(weights[: self._trained])
        state = () if self.state is None else (self._state_from(weights[self._trained :]),)
        returned = self._loss(params, batch, *state)
        outputs = dict(returned) if isinstance(returned, Mapping) else {"loss": returned}
        if "loss" not in outputs:
            raise LosslandError(f'the loss returned a dict without the key "loss": {list(outputs)}')
        count = len(jax.tree.leaves(batch)[0])
        for name, value in outputs.items():
            shape = type(value).__name__ if isinstance(value, tuple | list | None) else jnp.shape(value)
            if shape not in ((), (count,), (count, 1)):
                got = str(shape).replace(str(count), "N") if count % PROBE_SIZE == 0 else shape
                raise LosslandError(
                    f"{name} must be the batch's mean or one value an example, (N,); got {got}. "
                    'For several metrics, return a dict with the key "loss"'
                )
        return {name: jnp.asarray(value, float) for name, value in outputs.items()}


class BatchLoss(Traced):
    """The loss for one shape of batch. Its metrics come in the order of `names`, with the loss first."""

    def __init__(
        self, model: Model, weights: Sequence[Tensor], structure: PyTreeDef, batch: Sequence[jax.ShapeDtypeStruct]
    ) -> None:
        super().__init__(lambda w, leaves: model.outputs(w, jax.tree.unflatten(structure, leaves)), weights, batch)
        self.names = ("loss", *sorted(self.outputs.keys() - {"loss"}))
        self.gives_means = any(output.ndim == 0 for output in self.outputs.values())

    def means(self, constants: list[Array], weights: Weights, batch: list[Array]) -> Array:
        outputs = self(constants, weights, batch)
        return jnp.stack([outputs[name].mean() for name in self.names])

    def values(self, constants: list[Array], weights: Weights, batch: list[Array]) -> Array:
        """(examples, metrics). A loss that gives means must have been traced for one example."""
        if self.gives_means:
            return jax.vmap(lambda one: self.means(constants, weights, [array[None] for array in one]))(batch)
        outputs = self(constants, weights, batch)
        return jnp.stack([outputs[name].ravel() for name in self.names], axis=1)
