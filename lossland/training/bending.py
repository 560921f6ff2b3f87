"""Training the bend of a Bezier curve, so that the loss is low all along it (Garipov et al. 2018)."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from ..engine.batches import on_host
from ..engine.losses import Loss, Model
from ..errors import LosslandError
from ..landscape.charts import bezier_shares
from ..landscape.curves import Curve
from ..landscape.planes import mixed
from ..landscape.states import has_statistics
from ..params import trees
from ..params.trees import PyTree
from .loop import train
from .objective import Objective, mean_loss
from .recipes import Recipe


def bezier_curve(
    loss: Loss,
    first: PyTree,
    second: PyTree,
    data: PyTree,
    recipe: Recipe,
    key: Array,
    *,
    state: PyTree = None,
    statistics: Callable[[PyTree, PyTree], PyTree] | None = None,
    progress: bool = True,
) -> Curve:
    """A curve of low loss between two models. Its bend starts halfway, and each step takes the loss at one random t.

    The recipe's weight decay acts on the weights at that t. An `Objective` is taken in training mode, with the `state`
    of either end. Any other loss that has running statistics needs `statistics(params, batch)`, as `recomputed` does.

    >>> curve = ll.bezier_curve(loss, params, other.params, data, ll.Recipe(300), key)
    >>> ll.measures.loss_barrier(curve.surface(loss, data, points=11)) < 0.1
    True
    """
    if callable(data) or data is None:
        raise LosslandError("a curve is trained on batches, so give the data as arrays")
    if statistics is None and not isinstance(loss, Objective) and has_statistics(first, state):
        raise LosslandError(
            "running statistics do not hold between the models; keep them in state=, and give statistics(params, batch)"
        )
    middle = mixed([second], first, np.array([0.5]), from_origin=True)
    arrays, structure = jax.tree.flatten(on_host(data))

    def on_batch(params: PyTree, batch: Sequence[Array], state: PyTree, key: Array) -> Array:
        given = jax.tree.unflatten(structure, batch)
        if statistics is None and isinstance(loss, Objective):
            return loss.in_training(params, given, state, key)[0]
        state = state if statistics is None else statistics(params, given)
        return mean_loss(loss(params, given) if state is None else loss(params, given, state))

    bend = _Bend(Model(loss, middle, state), [trees.aligned(middle, end, "an end") for end in (first, second)])
    decay = recipe.description.get("weight_decay", 0.0)
    objective = _OnTheCurve(bend, on_batch=on_batch, decay=decay)  # type: ignore[arg-type]
    run = train(objective, tuple(arrays), replace(recipe, weight_decay=0.0), key, progress=progress)
    return Curve(first, bend.model.rebuilt(bend.filled(bend.model.weights, run.params))[0], second, state, run.losses)


@dataclass(frozen=True, eq=False)
class _Bend:
    """What is trained. The ends are its state, so that one compiled program serves any pair of them."""

    model: Model
    ends: Sequence[Sequence[Any]]
    # It has no inputs to show its function on.
    example: ClassVar[None] = None

    def init(self, _: Array) -> tuple[list[Array], PyTree]:
        def trained(weights: Sequence[Any]) -> list[Array]:
            return [jnp.asarray(one) for one, counts in zip(weights, self.model.trained, strict=False) if counts]

        others = [None if counts else one for one, counts in zip(self.model.weights, self.model.trained, strict=True)]
        return trained(self.model.weights), (*map(trained, self.ends), others)

    def filled(self, weights: Sequence[Any], trained: Sequence[Array]) -> list[Any]:
        new = iter(trained)
        return [next(new) if counts else one for one, counts in zip(weights, self.model.trained, strict=True)]


@dataclass(frozen=True, kw_only=True)
class _OnTheCurve(Objective):
    on_batch: Callable[..., Array]
    decay: Any

    def __post_init__(self) -> None:
        """The user's loss has its own net."""

    def check_targets(self, data: Sequence[Any]) -> None:
        """And its own kind of data."""

    def in_training(self, params: PyTree, batch: Sequence[Array], state: PyTree, key: Array) -> tuple[Array, PyTree]:
        bend: Any = self.net
        (first, second, others), (place_key, key) = state, jax.random.split(key)
        to_bend, to_end = bezier_shares(jax.random.uniform(place_key))
        point = jax.tree.map(lambda a, c, b: a + to_bend * (c - a) + to_end * (b - a), first, params, second)
        there, own_state = bend.model.rebuilt(bend.filled(others, point))
        penalty = self.decay / 2 * optax.tree.norm(point, squared=True)
        # The penalty moves the bend, but is no part of the loss that is reported.
        return self.on_batch(there, batch, own_state, key) + (penalty - jax.lax.stop_gradient(penalty)), state
