"""One step of training, and many of them in a compiled call."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from ..engine.feed import Block
from ..engine.loops import fold
from ..nets import MLP
from ..params.trees import PyTree, Whole
from .objective import Objective
from .recipes import Recipe, crop_and_flip

STATISTICS_MOMENTUM = 0.9
# By default XLA's CPU backend gives convolutions to YNNPACK, which in jaxlib 0.10 runs most of them on one core.
_EIGEN_CONVOLUTIONS = {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_REDUCE"}


class Trainee(NamedTuple):
    """What a step changes."""

    params: PyTree
    state: PyTree
    optimiser: PyTree


def start(loss: Objective, recipe: Recipe, key: Array) -> Trainee:
    params, state = loss.net.init(key)
    return Trainee(params, state, recipe.transformation().init(params))


def step(
    loss: Objective, recipe: Recipe, trainee: Trainee, batch: Sequence[Array], key: Array, number: Whole
) -> tuple[Trainee, Array]:
    """The trainee after this batch, and its loss on the batch before."""
    x, y = batch
    x = loss.prepare(crop_and_flip(jax.random.fold_in(key, number), x) if recipe.augment else x)

    def mean_loss(params: PyTree) -> tuple[Array, PyTree]:
        if isinstance(loss.net, MLP):
            outputs, statistics = loss.net.apply(params, x), None
        else:
            outputs, statistics, _ = loss.net.forward(params, x, trainee.state, mode="train")
        return loss.score(outputs, y)["loss"].mean(), statistics

    (value, statistics), gradient = jax.value_and_grad(mean_loss, has_aux=True)(trainee.params)
    updates, optimiser = recipe.transformation().update(gradient, trainee.optimiser, trainee.params)
    # The first batch replaces the placeholder statistics, which a short run would never forget.
    share = jnp.maximum(1 - STATISTICS_MOMENTUM, 1 / (number + 1))
    state = jax.tree.map(lambda old, new: old + share * (new - old), trainee.state, statistics)
    return Trainee(optax.apply_updates(trainee.params, updates), state, optimiser), value


compiled_start = jax.jit(start, static_argnums=(0, 1))
compiled_step = jax.jit(step, static_argnums=(0, 1))


def steps(
    loss: Objective, recipe: Recipe, trainee: Trainee, block: Block, key: Array, first: Whole
) -> tuple[Trainee, Array]:
    """A step for each of the block's batches, numbered from `first`, and their losses."""

    def one(index: Whole, carry: tuple[Trainee, Array]) -> tuple[Trainee, Array]:
        trainee, losses = carry
        trainee, value = compiled_step(loss, recipe, trainee, block.batch(index), key, first + index)
        return trainee, losses.at[index].set(value.astype(losses.dtype))

    return fold(one, (trainee, jnp.zeros(block.capacity, jnp.float32)), block.filled, block.capacity)


@cache
def compiled_steps(convolves_on_cpu: bool) -> Callable[..., tuple[Trainee, Array]]:
    options = _EIGEN_CONVOLUTIONS if convolves_on_cpu and _is_known(_EIGEN_CONVOLUTIONS) else {}
    return jax.jit(steps, static_argnums=(0, 1), compiler_options=options)


def _is_known(options: dict[str, str]) -> bool:
    """XLA may drop an experimental option in any release."""
    try:
        jax.jit(jnp.negative, compiler_options=options).lower(0.0).compile()
    except jax.errors.JaxRuntimeError:
        return False
    return True
