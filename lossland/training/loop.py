"""Training our nets."""

import json
import time
import warnings
from contextlib import nullcontext
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from ..engine.batches import length
from ..errors import FilePath, LosslandError, LosslandWarning, check_at_least
from ..landscape import journal
from ..nets import MLP, DeepMLP
from ..nets.catalogue import describe
from ..params import trees
from ..params.trees import PyTree
from ..progress import progress_bar
from ..store.files import sole_writer
from ..store.results import as_json
from .checkpoints import Checkpoint, Snapshot, check_checkpoint_name, load_checkpoint, save_checkpoint
from .objective import Objective
from .recipes import Recipe, batch_order, crop_and_flip

STATISTICS_MOMENTUM = 0.9
# Parameters, running statistics and the optimiser's state.
Carry = tuple[PyTree, PyTree, PyTree]


def train(
    loss: Objective,
    data: tuple[Any, Any],
    recipe: Recipe,
    key: Array,
    *,
    depth: Any = None,
    snapshots: int = 0,
    out: FilePath | None = None,
    overwrite: bool = False,
    progress: bool = True,
) -> Checkpoint:
    """Train `loss.net` from `net.init(key)` on `data = (x, y)`. A diverged run ends with NaN weights.

    `snapshots` keeps that many evenly spaced states, the first and the last among them. With `out`, the
    run is saved as it goes and the same call continues it. With `depth`, the net that is trained and
    returned is `loss.net.at_depth(depth)`.

    Under `jit` or `vmap`, as in `sweep`, the whole run is one `scan`; the key, `depth`, the
    branch scale, the learning rate and the weight decay may then be traced.
    """
    if not isinstance(loss, Objective):
        raise LosslandError("train takes an Objective of one of lossland's nets; train your own model your own way")
    check_at_least(0, snapshots=snapshots)
    if depth is not None:
        if not isinstance(loss.net, DeepMLP):
            raise LosslandError(f"only a DeepMLP takes depth=; build a {type(loss.net).__name__} at each depth")
        loss = replace(loss, net=loss.net.at_depth(depth))
    order_key, augment_key = jax.random.split(jax.random.fold_in(key, 1))
    order = batch_order(order_key, length(data), recipe.steps, recipe.batch_size)
    if isinstance(data[1], np.ndarray):
        loss.check_targets(data[1])
    settings = describe(loss.net), vars(recipe), order, data
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(settings)):
        if snapshots or out is not None:
            raise LosslandError("a traced run can neither keep snapshots nor write to out")
        x, y = map(jnp.asarray, data)

        def scanned(carry: Carry, step: Array) -> tuple[Carry, Array]:
            return _step(loss, recipe, carry, (x[order[step]], y[order[step]]), augment_key, step)

        carry, losses = jax.lax.scan(scanned, _start(loss, recipe, key), jnp.arange(recipe.steps))
        return Checkpoint(loss, *carry[:2], losses)
    if out is not None:
        check_checkpoint_name(out)
    described = {
        "model": describe(loss.net),
        "loss": [loss.name, loss.mean, loss.std],
        "data": trees.digest(data),
        "input_shape": np.shape(data[0])[1:],
        "seed": trees.digest(key),
        "snapshots": snapshots,
        **asdict(recipe),
    }
    run = Checkpoint(loss, None, training=json.loads(as_json(described)))
    with nullcontext() if out is None else sole_writer(out):
        if out is not None and Path(out).exists() and not overwrite:
            run = _stored(out, run)
        batches = _HostBatches(data, order, augment_key)
        run = _train_stepwise(run, recipe, key, batches, out, progress)
    if not np.isfinite(run.losses).all():
        step = np.isfinite(run.losses).argmin()
        warnings.warn(f"training diverged: the loss is not finite at step {step}", LosslandWarning, stacklevel=2)
    return run


def _start(loss: Objective, recipe: Recipe, key: Array) -> Carry:
    params, state = loss.net.init(key)
    return params, state, recipe.transformation().init(params)


def _step(loss: Objective, recipe: Recipe, carry: Carry, batch: Any, key: Array, step: Any) -> tuple[Carry, Array]:
    (params, state, optimiser), (x, y) = carry, batch
    x = loss.prepare(crop_and_flip(jax.random.fold_in(key, step), x) if recipe.augment else x)

    def mean_loss(params: PyTree) -> tuple[Array, PyTree]:
        if isinstance(loss.net, MLP):
            outputs, statistics = loss.net.apply(params, x), None
        else:
            outputs, statistics, _ = loss.net.forward(params, x, state, mode="train")
        return loss.score(outputs, y)["loss"].mean(), statistics

    (value, statistics), gradient = jax.value_and_grad(mean_loss, has_aux=True)(params)
    updates, optimiser = recipe.transformation().update(gradient, optimiser, params)
    # The first batch replaces the placeholder statistics, which a short run would never forget.
    share = jnp.maximum(1 - STATISTICS_MOMENTUM, 1 / (step + 1))
    state = jax.tree.map(lambda old, new: old + share * (new - old), state, statistics)
    return (optax.apply_updates(params, updates), state, optimiser), value


_compiled_start = jax.jit(_start, static_argnums=(0, 1))
_compiled_step = jax.jit(_step, static_argnums=(0, 1))


class _HostBatches:
    """The arguments of each step. Only the batch goes to the device, so the data may be any size."""

    def __init__(self, data: tuple[Any, Any], order: Array, key: Array) -> None:
        self.data, self.order, self.key = tuple(map(np.asarray, data)), np.asarray(order), key

    def __call__(self, step: int) -> tuple[Any, ...]:
        return tuple(array[self.order[step]] for array in self.data), self.key, step


def _stored(path: FilePath, wanted: Checkpoint) -> Checkpoint:
    try:
        stored = load_checkpoint(path)
    except LosslandError:
        raise journal.refusal(path, "not a lossland checkpoint") from None
    journal.check_same_run(path, stored.training, wanted.training)
    return stored


def _train_stepwise(
    run: Checkpoint, recipe: Recipe, key: Array, batches: _HostBatches, out: FilePath | None, progress: bool
) -> Checkpoint:
    """Python drives the steps: on a CPU, a convolution's gradient inside a compiled loop is far slower."""
    if len(run.losses) == recipe.steps:
        return run
    carry = _compiled_start(run.loss, recipe, key)
    if len(run.losses):
        carry = run.params, run.state, jax.tree.unflatten(jax.tree.structure(carry[2]), run.optimiser)
    losses, kept, saved = list(run.losses), list(run.snapshots), time.monotonic()
    marks = set(np.linspace(recipe.steps, 0, run.training["snapshots"]).round().astype(int).tolist())
    step_once = partial(_compiled_step, run.loss, recipe)
    with progress_bar("training", recipe.steps, len(losses), progress) as advance:
        for step in range(len(losses), recipe.steps):
            before, (carry, value) = carry[0], step_once(carry, *batches(step))
            if step == 0 and 0 in marks:
                # The statistics that the first batch had under these weights, and not the placeholders.
                kept.append(Snapshot(0, before, carry[1]))
            # Waiting for the step before keeps the device busy, and the bar and the saves on time.
            losses[-1:] = [*map(float, losses[-1:]), value]
            if step + 1 in marks:
                kept.append(Snapshot(step + 1, *carry[:2]))
            advance(1)
            last = step + 1 == recipe.steps
            if last or (out is not None and time.monotonic() - saved >= journal.SECONDS_BETWEEN_SAVES):
                run = replace(run, params=carry[0], state=carry[1], snapshots=list(kept))
                optimiser = [] if last else jax.tree.leaves(carry[2])
                run = replace(run, losses=np.array(losses, np.float32), optimiser=optimiser)
                if out is not None:
                    save_checkpoint(run, out)
                saved = time.monotonic()
    return run
