"""Taking a run's steps: all in one `scan` under a trace, and otherwise in calls between which it can be saved."""

from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterator, Sequence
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
from ..params.trees import PyTree, Tensor
from . import steps
from .checkpoints import Checkpoint, Snapshot
from .logbook import Logbook
from .objective import Objective
from .order import Cursor, Order
from .recipes import Recipe
from .recording import Moment, Recorder, Records
from .steps import TracedRun, Trainee

# However small the net, a call ends after this many steps, so that progress shows.
_MOST_STEPS_PER_CALL = 256
_Carry = tuple[Trainee, Cursor]


def snapshot_steps(steps: int, snapshots: int) -> set[int]:
    return set(np.linspace(steps, 0, snapshots).round().astype(int).tolist())


def _keys(key: Array) -> Array:
    """For the order of the examples, and for the steps."""
    return jax.random.split(jax.random.fold_in(key, 1))


def scanned(
    loss: Objective, data: Sequence[Tensor], recipe: Recipe, key: Array, order: Order, recorder: Recorder | None
) -> Checkpoint:
    check_casts([[("y" if index else "x", array) for index, array in enumerate(data)]])
    arrays, (order_key, step_key) = list(map(jnp.asarray, data)), _keys(key)

    def one(carry: _Carry, number: Array) -> tuple[_Carry, Array]:
        cursor = order.advanced(order_key, carry[1], number)
        rows = cursor.rows[number % order.window_steps]
        trainee, value = steps.step(loss, recipe, carry[0], [array[rows] for array in arrays], step_key, number)
        return (trainee, cursor), value

    start = steps.start(loss, recipe, key), order.window(order_key, 0, 0)
    if recorder is not None:
        trainee, losses, records = _scan_and_record(one, start, recipe.steps, recorder)
        return Checkpoint(loss, trainee.params, trainee.state, losses, records=records)
    (trainee, _), losses = jax.lax.scan(one, start, jnp.arange(recipe.steps))
    return Checkpoint(loss, trainee.params, trainee.state, losses)


def _scan_and_record(
    step: Callable[[_Carry, Array], tuple[_Carry, Array]], start: _Carry, count: int, recorder: Recorder
) -> tuple[Trainee, Array, Records]:
    """A turn measures what it starts from. One more turn at the end does only that, so the measures compile once."""
    memories = recorder.start(Moment(0, *start[0]))
    shapes = jax.eval_shape(recorder, Moment(0, *start[0]), memories)[0]
    blank = jax.tree.map(lambda like: jnp.zeros((count // recorder.every + 1, *like.shape), like.dtype), shapes)

    def recorded(moment: Moment, records: Records, memories: PyTree) -> tuple[Records, PyTree]:
        found, memories = recorder(moment, memories)
        return jax.tree.map(lambda rows, row: rows.at[moment.step // recorder.every].set(row), records, found), memories

    def turn(carry: tuple[_Carry, PyTree], number: Array) -> tuple[tuple[_Carry, PyTree], Array]:
        before, kept = carry
        after, value = step(before, number)
        rest = _either(number == 0, after[0][1:], before[0][1:])
        moment, is_due = Moment(number, before[0].params, *rest), number % recorder.every == 0
        kept = jax.lax.cond(is_due, lambda: recorded(moment, *kept), lambda: kept)
        return (_either(number < count, after, before), kept), value

    ((trainee, _), (records, _)), losses = jax.lax.scan(turn, (start, (blank, memories)), jnp.arange(count + 1))
    return trainee, losses[:count], records


def _either(condition: Array, one: PyTree, other: PyTree) -> PyTree:
    return jax.lax.cond(condition, lambda: one, lambda: other)


class _Call(NamedTuple):
    """Steps that the device may still be working on."""

    steps: range
    before: Trainee
    after: Trainee
    losses: Array


def continued(run: Checkpoint, traced: TracedRun, key: Array, data: Batches, order: Order) -> Iterator[Checkpoint]:
    """The run after each further call that leaves its records up to date."""
    losses, done, recorder = np.zeros(order.steps, np.float32), len(run.losses), traced.recorder
    if done:
        shapes = traced.start.outputs.optimiser, recorder and traced.remember.outputs
        optimiser, memories = trees.from_numbers(run.optimiser, shapes)
        trainee, losses[:done] = Trainee(run.params, run.state, optimiser), run.losses
    else:
        trainee, memories = compiled(traced.start, [key])(key), None
    marks, snapshots = snapshot_steps(order.steps, run.training["snapshots"]), list(run.snapshots)
    due = range(0, order.steps + 1, recorder.every) if recorder else range(0)
    logbook = Logbook(traced, len(due), run.records, memories)
    # Step 0 takes the statistics that the first batch had under its weights, and not the placeholders.
    pauses = sorted({max(mark, 1) for mark in (*marks, *due)} | {order.steps})
    for call in _calls(traced, trainee, data, order, key, done, pauses):
        done = call.steps.stop
        losses[call.steps.start : done] = np.asarray(call.losses)[: len(call.steps)]
        first = [Moment(0, call.before.params, *call.after[1:])] if done == 1 else []
        for moment in [*first, Moment(done, *call.after)]:
            if moment.step in marks:
                snapshots.append(Snapshot(int(moment.step), moment.params, moment.state))
            if moment.step in due:
                logbook.add(moment)
        if logbook.is_behind:
            continue
        yield replace(
            run,
            params=call.after.params,
            state=call.after.state,
            losses=losses[:done],
            snapshots=list(snapshots),
            optimiser=jax.tree.leaves([call.after.optimiser, logbook.memories]) if done < order.steps else [],
            records=logbook.records,
        )


def _calls(
    traced: TracedRun, trainee: Trainee, data: Batches, order: Order, key: Array, done: int, pauses: list[int]
) -> Iterator[_Call]:
    """The steps after `done`, in calls that end at every pause. Each is given once the next has started."""
    # Where JAX puts new arrays, which leaves the weights free to move to any other device afterwards.
    home = jnp.zeros(()).sharding
    order_key, key = _keys(key)
    plan = schedule.for_platform(devices_of(home)[0].platform)
    feed, take_steps = Feed(data, plan, home), steps.compiled_steps(traced)
    longest = traced.recorder.every if traced.recorder else order.steps
    capacity = min(plan.runs_per_call(traced.step.program), _MOST_STEPS_PER_CALL, order.steps, longest)
    running: deque[_Call] = deque()
    ahead = np.zeros(0)
    while done < order.steps:
        ahead = ahead if len(ahead) else order.window_at(order_key, done)
        stop = min(done + min(capacity, len(ahead)), pauses[bisect_right(pauses, done)])
        rows, ahead = np.split(ahead, [stop - done])
        block = feed.on(feed.gather(rows.ravel(), order.batch_size, capacity), None)
        before = trainee
        trainee, losses = take_steps(before, block, key, np.int32(done))
        running.append(_Call(range(done, stop), before, trainee, losses))
        done = stop
        if len(running) > 1:
            yield running.popleft()
    yield from running
