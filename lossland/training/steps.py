"""One step of training, and many of them in a compiled call."""

from collections.abc import Callable, Hashable, Sequence
from functools import cached_property, lru_cache, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from ..engine import programs
from ..engine.batches import BatchShapes
from ..engine.compiling import MAX_PROGRAMS, Traced
from ..engine.convolutions import options_for
from ..engine.feed import Block
from ..engine.loops import fold
from ..nets.protocol import carried_on, initialised
from ..params import trees
from ..params.trees import PyTree, Whole
from .objective import Objective
from .recipes import Recipe, crop_and_flip
from .recording import Moment, Recorder


class Trainee(NamedTuple):
    """What a step changes."""

    params: PyTree
    state: PyTree
    optimiser: PyTree


def start(loss: Objective, recipe: Recipe, key: Array) -> Trainee:
    params, state = initialised(loss.net, key)
    return Trainee(params, state, recipe.transformation().init(params))


def step(
    loss: Objective, recipe: Recipe, trainee: Trainee, batch: Sequence[Array], key: Array, number: Whole
) -> tuple[Trainee, Array]:
    """The trainee after this batch, and its loss on the batch before."""
    key = jax.random.fold_in(key, number)
    batch = [crop_and_flip(key, batch[0]), *batch[1:]] if recipe.augment else batch
    # Augmentation splits the key in two, which takes the numbers 0 and 1.
    mean_loss = partial(loss.in_training, batch=batch, state=trainee.state, key=jax.random.fold_in(key, 2))
    (value, state), gradient = jax.value_and_grad(mean_loss, has_aux=True)(trainee.params)
    updates, optimiser = optax.with_extra_args_support(recipe.transformation()).update(
        gradient,
        trainee.optimiser,
        trainee.params,
        # For line searches and Polyak's step.
        value=value,
        grad=gradient,
        value_fn=lambda params: mean_loss(params)[0],
    )
    params = optax.apply_updates(trainee.params, updates)
    return Trainee(params, carried_on(trainee.state, state, number), optimiser), value


class TracedRun:
    """A user's code is traced at every call, so equal runs are known by their programs.

    If it records anything, `measure` is the recorder, and `remember` gives its first memories.
    """

    def __init__(
        self, loss: Objective, recipe: Recipe, key: Array, batch: BatchShapes, recorder: Recorder | None
    ) -> None:
        self.start = Traced(partial(start, loss, recipe), key)
        self.step = Traced(partial(step, loss, recipe), self.start.outputs, list(batch), key, np.int32(0))
        self.recorder, self.parts = recorder, [self.start, self.step]
        if recorder is not None:
            moment = Moment(np.int32(0), *self.start.outputs)  # type: ignore[arg-type]
            self.remember = Traced(recorder.start, moment)
            self.measure = Traced(recorder, moment, self.remember.outputs)
            self.parts += [self.remember, self.measure]

    @cached_property
    def _identity(self) -> Hashable:
        if self.step.identity.key is None:
            return object()
        return self.step.identity.key, trees.digest(self.step.constants), jax.tree.structure(self.step.outputs)

    def __hash__(self) -> int:
        return hash(self._identity)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TracedRun) and self._identity == other._identity

    @cached_property
    def digests(self) -> list[str] | None:
        """None if the run calls Python back, which no hash shows."""
        is_pure = not any(programs.calls_back(one.program) for one in self.parts)
        return [one.digest for one in self.parts] if is_pure else None

    def steps(self, trainee: Trainee, block: Block, key: Array, first: Whole) -> tuple[Trainee, Array]:
        """A step for each of the block's batches, numbered from `first`, and their losses."""
        structure = jax.tree.structure(self.step.outputs)

        def one(index: Whole, carry: tuple[Trainee, Array]) -> tuple[Trainee, Array]:
            trainee, losses = carry
            arguments = jax.tree.leaves([trainee, block.batch(index), key, jnp.asarray(first + index, jnp.int32)])
            trainee, value = jax.tree.unflatten(structure, self.step.flat(self.step.constants, arguments))
            return trainee, losses.at[index].set(value.astype(losses.dtype))

        return fold(one, (trainee, jnp.zeros(block.capacity, jnp.float32)), block.filled, block.capacity)


@lru_cache(MAX_PROGRAMS)
def compiled_steps(run: TracedRun) -> Callable[..., tuple[Trainee, Array]]:
    return jax.jit(partial(TracedRun.steps, run), compiler_options=dict(options_for(run.step.program)))
