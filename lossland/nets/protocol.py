"""What lossland asks of a net, and what follows from that for any net."""

from collections.abc import Callable, Sequence
from typing import Protocol, runtime_checkable

import jax
import jax.numpy as jnp
from jax import Array

from ..errors import LosslandError
from ..params import trees
from ..params.trees import PyTree, Tensor, Whole
from .layers import Statistics

STATISTICS_MOMENTUM = 0.9


@runtime_checkable
class Net(Protocol):
    """Any object with these two pure functions can be trained, swept and measured.

    A net that acts otherwise in training, as with dropout or batch norm, also has
    `apply_in_training(params, x, state, key)`, which gives the outputs and the new state.

    >>> class Linear:
    ...     def init(self, key):
    ...         return jax.random.normal(key, (64, 10)) / 8, None
    ...
    ...     def apply(self, params, x, state=None):
    ...         return x.reshape(len(x), -1) @ params
    >>> ll.train(ll.Objective(Linear()), data, ll.Recipe(10), key).params.shape
    (64, 10)
    """

    def init(self, key: Array, /) -> tuple[PyTree, PyTree]:
        """The parameters, which are trained, and the state, which is not trained and may be None."""

    def apply(self, params: PyTree, x: Tensor, state: PyTree = None, /) -> Array:
        """The outputs for a batch, in evaluation mode."""


def initialised(net: Net, key: Array) -> tuple[PyTree, PyTree]:
    pair = net.init(key)
    if not isinstance(pair, tuple) or len(pair) != 2:
        raise LosslandError(f"init(key) must give (params, state), or (params, None); got {type(pair).__name__}")
    return pair


def shapes_of(net: Net) -> tuple[PyTree, PyTree]:
    """Of the parameters and the state. No weights are drawn."""
    return jax.eval_shape(lambda: initialised(net, jax.random.key(0)))


def training_pass(net: Net, params: PyTree, x: Tensor, state: PyTree, key: Array) -> tuple[Array, PyTree]:
    if hasattr(net, "apply_in_training"):
        return net.apply_in_training(params, x, state, key)
    return net.apply(params, x, state), state


def is_statistics(node: PyTree) -> bool:
    return isinstance(node, Statistics)


def carried_on(state: PyTree, new: PyTree, step: Whole) -> PyTree:
    """The state after a training pass. `Statistics` are those of one batch, so they go into a running mean."""
    # The first batch replaces the placeholder statistics, which a short run would never forget.
    share = jnp.maximum(1 - STATISTICS_MOMENTUM, 1 / (step + 1))

    def merged(before: PyTree, after: PyTree) -> PyTree:
        if not is_statistics(before):
            return after
        return jax.tree.map(lambda old, found: old + share * (found - old), before, after)

    return jax.tree.map(merged, state, new, is_leaf=is_statistics)


def settled(update: Callable[[PyTree], PyTree], state: PyTree) -> PyTree:
    """The state that `update` would lead to if it were repeated for ever, where it keeps running means.

    Whatever its momentum, such an update is a straight line in the old value, so two points give the limit. A third
    shows state of any other kind, which becomes NaN. What `update` leaves alone stays.
    """
    olds, structure = jax.tree.flatten(state)
    pairs = zip(olds, jax.tree.leaves(update(state)), strict=True)
    moving = [
        slot for slot, (old, new) in enumerate(pairs) if new is not old and jnp.issubdtype(old.dtype, jnp.floating)
    ]

    def holding(values: Sequence[Array]) -> PyTree:
        changed = dict(zip(moving, values, strict=True))
        return jax.tree.unflatten(structure, [changed.get(slot, old) for slot, old in enumerate(olds)])

    def after(values: Sequence[Array]) -> list[Array]:
        leaves = jax.tree.leaves(update(holding(values)))
        return [leaves[slot] for slot in moving]

    def limit(start: Array, step: Array, second: Array, third: Array) -> Array:
        is_straight = jnp.abs(third - 2 * second + start) <= 1e-4 * step
        return jnp.where(is_straight, start / (1 - (second - start) / step), jnp.nan)

    # From zero, and in steps of the value's own size, so that rounding loses neither a small nor a large one.
    starts = after([jnp.zeros_like(olds[slot]) for slot in moving])
    steps = [1 + jnp.abs(start) for start in starts]
    return holding(list(map(limit, starts, steps, after(steps), after([2 * step for step in steps]))))


def calibrated(net: Net, params: PyTree, x: Tensor, state: PyTree = None) -> PyTree:
    """The running statistics that training would reach on this batch. `state` gives the rest of the net's state."""
    key = jax.random.key(0)

    def update(old: PyTree) -> PyTree:
        return training_pass(net, params, x, old, key)[1]

    if state is not None:
        return settled(update, state)
    placeholder = net.init(key)[1]
    found = settled(update, placeholder)
    for before, after in zip(trees.leaves(placeholder), jax.tree.leaves(found), strict=True):
        if before.is_float and before.value is after:
            raise LosslandError(
                f"{before.path} in the net's state is no running statistic, so no batch gives it; pass the trained "
                "state too, as in functools.partial(loss.calibrate, state=state)"
            )
    return found
