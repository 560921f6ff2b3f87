"""A user's loss as a traced program over flat lists of arrays."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import PyTreeDef

from ..errors import LosslandError, first_line
from ..params import trees
from ..params.marks import is_trained
from ..params.trees import PyTree, Tensor
from . import programs
from .casts import check_integers
from .compiling import Traced
from .schedule import PROBE_SIZE

Loss = Callable[..., Any]
# The numeric leaves of the parameters, then of the state. A flat list is the cheapest thing to hand to a program.
Weights = list[Array]
SAMPLE_WEIGHT = "sample_weight"


class Model:
    """The loss, and how to rebuild its parameters and state around a list of weights, of which some are `trained`."""

    def __init__(self, loss: Loss, params: PyTree, state: PyTree) -> None:
        self.params, self.state = params, state
        self._loss = loss
        own, self._params_from = trees.split(params)
        others, self._state_from = trees.split(state)
        self.weights, self._parameters = own + others, len(own)
        leaves = trees.numeric_leaves(params)
        self.trained = [*map(is_trained, leaves), *[False] * len(others)]
        for leaf in leaves + trees.numeric_leaves(state):
            check_integers(leaf.value, leaf.path)

    def on_one_batch(self, unpack: Callable[[PyTree], PyTree]) -> "Model":
        """The same for data that is packed as a single example. The loss may then give any number of values."""

        def averaged(params: PyTree, packed: PyTree, *state: PyTree) -> dict[str, Array]:
            outputs = _named(self._loss(params, unpack(packed), *state), None)
            weights = outputs.pop(SAMPLE_WEIGHT, None)
            for name, values in outputs.items():
                if weights is not None and values.ndim and values.shape != weights.shape:
                    raise LosslandError(f"{name} has {len(values)} values, but {SAMPLE_WEIGHT} has {len(weights)}")
            total = 1 if weights is None else weights.mean()
            means = {name: _weighted(values, weights).mean() / total for name, values in outputs.items()}
            if weights is None:
                return means
            # The one example's own weight shows whether these were valid.
            return means | {SAMPLE_WEIGHT: jnp.where((weights.min() >= 0) & (total > 0), 1.0, jnp.nan)[None]}

        return Model(averaged, self.params, self.state)

    def rebuilt(self, weights: Sequence[Tensor]) -> tuple[PyTree, PyTree]:
        """The parameters and the state."""
        return self._params_from(weights[: self._parameters]), self._state_from(weights[self._parameters :])

    def outputs(self, weights: Weights, batch: PyTree) -> dict[str, Array]:
        """Each metric, as the batch's mean or as one value per example."""
        params, state = self.rebuilt(weights)
        try:
            returned = self._loss(params, batch) if state is None else self._loss(params, batch, state)
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
            raise LosslandError(
                f"the loss cannot be compiled ({first_line(error)}); on the parameters and the batch, use jax.numpy "
                "and no Python conditions, and index only JAX arrays with them"
            ) from error
        return _named(returned, len(jax.tree.leaves(batch)[0]))


def _named(returned: Any, count: int | None) -> dict[str, Array]:
    """What a loss returned, as scalars and as vectors of `count` values, or of any number."""
    outputs = dict(returned) if isinstance(returned, Mapping) else {"loss": returned}
    if "loss" not in outputs:
        raise LosslandError(f'the loss returned a dict without the key "loss": {list(outputs)}')
    for name, value in outputs.items():
        shape = type(value).__name__ if isinstance(value, tuple | list | Mapping | None) else jnp.shape(value)
        rows = shape[0] if count is None and shape else count
        got = str(shape).replace(str(count), "N") if count and count % PROBE_SIZE == 0 else shape
        if name == SAMPLE_WEIGHT and shape not in ((rows,), (rows, 1)):
            raise LosslandError(f"{name} must be one value per example, (N,), such as its count of tokens; got {got}")
        if shape not in ((), (rows,), (rows, 1)):
            raise LosslandError(
                f"{name} must be the batch's mean or one value per example, (N,); got {got}. "
                'For several metrics, return a dict with the key "loss"'
            )
        if jnp.iscomplexobj(value):
            raise LosslandError(f"{name} is complex; return its real part or its absolute value")
    return {name: jnp.asarray(value, float).reshape(jnp.shape(value)[:1]) for name, value in outputs.items()}


def _weighted(values: Array, weights: Array | None) -> Array:
    """An example without weight does not count, even if its value is 0/0."""
    return values if weights is None else jnp.where(weights == 0, 0, values) * weights


class BatchLoss(Traced):
    """The loss for one shape of batch. Its metrics come in the order of `names`, with the loss first."""

    def __init__(
        self, model: Model, weights: Sequence[Tensor], structure: PyTreeDef, batch: Sequence[jax.ShapeDtypeStruct]
    ) -> None:
        super().__init__(lambda w, leaves: model.outputs(w, jax.tree.unflatten(structure, leaves)), weights, batch)
        self.examples, self.is_weighted = batch[0].shape[0], SAMPLE_WEIGHT in self.outputs
        self.names = ("loss", *sorted(self.outputs.keys() - {"loss", SAMPLE_WEIGHT}))
        self.are_means = [self.outputs[name].ndim == 0 for name in self.names]

    def means(self, constants: list[Array], weights: Weights, batch: list[Array]) -> Array:
        """Of each metric times the sample weight."""
        outputs = self(constants, weights, batch)
        return jnp.stack([_weighted(outputs[name], outputs.get(SAMPLE_WEIGHT)).mean() for name in self.names])

    def values(self, constants: list[Array], weights: Weights, batch: list[Array]) -> Array:
        """(examples, metrics and then the sample weight). A batch's mean stands in each row."""
        outputs = {SAMPLE_WEIGHT: jnp.ones(())} | self(constants, weights, batch)
        columns = [jnp.broadcast_to(outputs[name], self.examples) for name in (*self.names, SAMPLE_WEIGHT)]
        return jnp.stack(columns, axis=1)

    def values_alone(self, constants: list[Array], weights: Weights, batch: list[Array]) -> Array:
        """The same for a batch of any size, with each example in a batch of its own copies."""

        def alone(example: list[Array]) -> Array:
            copies = [jnp.broadcast_to(array, (self.examples, *array.shape)) for array in example]
            return self.values(constants, weights, copies)[0]

        return jax.lax.map(alone, batch) if self.takes_examples_in_turn else jax.vmap(alone)(batch)

    @property
    def takes_examples_in_turn(self) -> bool:
        """Many copies of each would not fit side by side, and a callback may have no rule for `vmap`."""
        return self.examples > 2 or programs.calls_back(self.program)
