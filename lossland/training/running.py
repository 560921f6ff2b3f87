"""Taking a run's steps: all in one `scan` under a trace, and otherwise in calls between which it can be saved."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..engine import schedule
from ..engine.batches import Batches
from ..engine.casts import check_casts
from ..engine.compiling import compiled
from ..engine.feed import Feed
from ..engine.placement import devices_of
from ..params import trees
from ..params.trees import Tensor
from . import steps
from .checkpoints import Checkpoint, Snapshot
from .objective import Objective
from .order import Cursor, Order
from .recipes import Recipe
from .steps import TracedRun, Trainee

# However small the net, a call ends after this many steps, so that progress shows.
_MOST_STEPS_PER_CALL = 256


def snapshot_steps(steps: int, snapshots: int) -> set[int]:
    return set(np.linspace(steps, 0, snapshots).round().astype(int).tolist())


def _keys(key: Array) -> Array:
    """For the order of the examples, and for the steps."""
    return jax.random.split(jax.random.fold_in(key, 1))


def scanned(loss: Objective, data: Sequence[Tensor], recipe: Recipe, key: Array, order: Order) -> Checkpoint:
    check_casts([[("y" if index else "x", array) for index, array in enumerate(data)]])
    arrays, (order_key, step_key) = list(map(jnp.asarray, data)), _keys(key)

    def one(carry: tuple[Trainee, Cursor], number: Array) -> tuple[tuple[Trainee, Cursor], Array]:
        cursor = order.advanced(order_key, carry[1], number)
        rows = cursor.rows[number % order.window_steps]
        trainee, value = steps.step(loss, recipe, carry[0], [array[rows] for array in arrays], step_key, number)
        return (trainee, cursor), value

    start = steps.start(loss, recipe, key), order.window(order_key, 0, 0)
    (trainee, _), losses = jax.lax.scan(one, start, jnp.arange(recipe.steps))
    return Checkpoint(loss, trainee.params, trainee.state, losses)


class _Call(NamedTuple):
    """Steps that the device may still be working on."""

    steps: range
    before: Trainee
    after: Trainee
    losses: Array


def continued(run: Checkpoint, traced: TracedRun, key: Array, data: Batches, order: Order) -> Iterator[Checkpoint]:
    """The run after each further call."""
    losses, done = np.zeros(order.steps, np.float32), len(run.losses)
    if done:
        optimiser = trees.from_numbers(run.optimiser, traced.start.outputs.optimiser)
        trainee, losses[:done] = Trainee(run.params, run.state, optimiser), run.losses
    else:
        trainee = compiled(traced.start, [key])(key)
    marks, snapshots = snapshot_steps(order.steps, run.training["snapshots"]), list(run.snapshots)
    # Step 0's snapshot takes the statistics that the first batch had under its weights, and not the placeholders.
    pauses = {max(mark, 1) for mark in marks} | {order.steps}
    for call in _calls(traced, trainee, data, order, key, done, pauses):
        done = call.steps.stop
        losses[call.steps.start : done] = np.asarray(call.losses)[: len(call.steps)]
        if done == 1 and 0 in marks:
            snapshots.append(Snapshot(0, call.before.params, call.after.state))
        if done in marks:
            snapshots.append(Snapshot(done, call.after.params, call.after.state))
        yield replace(
            run,
            params=call.after.params,
            state=call.after.state,
            losses=losses[:done],
            snapshots=list(snapshots),
            optimiser=jax.tree.leaves(call.after.optimiser) if done < order.steps else [],
        )


def _calls(
    traced: TracedRun, trainee: Trainee, data: Batches, order: Order, key: Array, done: int, pauses: set[int]
) -> Iterator[_Call]:
    """The steps after `done`, in calls that end at every pause. Each is given once the next has started."""
    # Where JAX puts new arrays, which leaves the weights free to move to any other device afterwards.
    home = jnp.zeros(()).sharding
    order_key, key = _keys(key)
    platform = devices_of(home)[0].platform
    plan = schedule.for_platform(platform)
    feed, take_steps = Feed(data, plan, home), steps.compiled_steps(traced, platform)
    capacity = min(plan.runs_per_call(traced.step.program), _MOST_STEPS_PER_CALL, order.steps)
    running: deque[_Call] = deque()
    ahead = np.zeros(0)
    while done < order.steps:
        ahead = ahead if len(ahead) else order.window_at(order_key, done)
        stop = min(done + min(capacity, len(ahead)), *(pause for pause in pauses if pause > done))
        rows, ahead = np.split(ahead, [stop - done])
        block = feed.on(feed.gather(rows.ravel(), order.batch_size, capacity), None)
        before = trainee
        trainee, losses = take_steps(before, block, key, np.int32(done))
        running.append(_Call(range(done, stop), before, trainee, losses))
        done = stop
        if len(running) > 1:
            yield running.popleft()
    yield from running
