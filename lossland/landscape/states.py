"""What `state=` may be, beside a pytree that stays as it is."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from jax.tree_util import Partial

from ..engine.batches import Data, length, on_host, take
from ..engine.compiling import Traced, compiled
from ..engine.losses import Weights
from ..errors import LosslandError
from ..params import trees
from ..params.marks import is_trained, is_variance
from ..params.trees import PyTree
from ..store import cache
from ..store.measurements import cached

CALIBRATION_EXAMPLES = 2048
# For each untrained leaf that is nowhere negative, by its path: the least that some models have.
Least = Mapping[str, np.ndarray]


class MovingState(NamedTuple):
    """Statistics that move with the weights. Beyond the models a variance would go negative, so it stops at `least`."""

    origin: PyTree
    directions: Sequence[PyTree]
    least: Least


class RecomputedState(NamedTuple):
    statistics: Callable[[PyTree, PyTree], PyTree]
    batch: PyTree


class Floored(NamedTuple):
    """Any other state, with floors for the variances that are kept among the parameters."""

    state: PyTree
    least: Least


def recomputed(statistics: Callable[[PyTree, PyTree], PyTree], batch: PyTree) -> RecomputedState:
    """A `state=` that is `statistics(params, batch)` at each point. An `Objective` has them as `calibrate`.

    >>> deep = ll.train(ll.Objective(ll.nets.DeepMLP(64, 10, depth=4)), data, ll.Recipe(50), key)
    >>> state = ll.recomputed(deep.loss.calibrate, data)
    >>> line = ll.surface(deep.loss, deep.params, data, ll.random_directions(key, deep.params, 1), x=axis, state=state)
    >>> ll.settings(line)["statistics"]
    'recomputed'
    """
    return RecomputedState(statistics, batch)


def state_at_origin(state: PyTree, params: PyTree) -> PyTree:
    """What the loss gets with these parameters."""
    if isinstance(state, Floored):
        return state_at_origin(state.state, params)
    if isinstance(state, RecomputedState):
        arguments = trees.split(params)[0], state.batch
        statistics = on_weights(state.statistics, params)
        run = cached(statistics) if cache.is_on() else compiled(Traced(statistics, *arguments), arguments)
        return run(*arguments)()
    return state.origin if isinstance(state, MovingState) else state


def on_weights(statistics: Callable[[PyTree, PyTree], PyTree], like: PyTree) -> Callable[[Weights, PyTree], Partial]:
    """`statistics` on flat parameters. Its result's leaves are the state's arrays, and calling it gives the state."""
    params_from = trees.split(like)[1]

    def flat(parameters: Weights, batch: PyTree) -> Partial:
        arrays, state_from = trees.split(statistics(params_from(parameters), batch))
        return Partial(state_from, arrays)

    return flat


def has_statistics(params: PyTree, state: PyTree) -> bool:
    """Any state might be. Among the parameters, a variance shows them."""
    among = any(is_variance(leaf) and not is_trained(leaf) for leaf in trees.numeric_leaves(params))
    return among or any(leaf.is_float for leaf in trees.numeric_leaves(state))


def between_models(loss: Any, params: PyTree, state: PyTree, data: Data) -> PyTree:
    """The `state=` for points between two models, where the statistics of neither hold."""
    if not has_statistics(params, state):
        return state
    if not hasattr(loss, "calibrate") or callable(data):
        raise LosslandError(
            "running statistics do not hold between the models; keep them apart from the parameters, and give "
            "state=ll.recomputed(statistics, batch). If the state holds none, give it as state="
        )
    data = on_host(data)
    # RandomState's stream is frozen.
    chosen = np.sort(np.random.RandomState(0).permutation(length(data))[:CALIBRATION_EXAMPLES])
    found = recomputed(partial(loss.calibrate, state=state), take(data, chosen))
    for leaf in trees.numeric_leaves(state_at_origin(found, params)):
        if leaf.is_float and np.isnan(leaf.value).any():
            raise LosslandError(
                f"no batch gives {leaf.path}: it is no running mean, or the net has diverged; give "
                "state=ll.recomputed(statistics, batch) with a function of your own"
            )
    return found
