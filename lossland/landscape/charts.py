"""Charts: from a position on a line or a plane to the weights there."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from ..engine.compiling import Traced, compiled
from ..engine.losses import Weights
from ..errors import LosslandError
from ..params import trees
from ..params.layout import is_statistic
from ..params.trees import PyTree, Tensor

# Arrays by their place in a list of weights.
BySlot = dict[int, Array]


class Chart(Protocol):
    """A pytree, so that it runs inside a compiled program."""

    def moved(self, origin: Weights, position: Array) -> BySlot:
        """The weights at this position that are not those of the origin."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Flat:
    """`origin + x*dx + y*dy`. `steps` has each direction's part, and no weight goes below its `floors`."""

    steps: dict[int, list[Tensor]]
    floors: dict[int, Tensor]

    def moved(self, origin: Weights, position: Array) -> BySlot:
        found = {}
        for slot, steps in self.steps.items():
            offset = sum(position[axis] * step for axis, step in enumerate(steps))
            found[slot] = (origin[slot] + offset).astype(origin[slot].dtype)
            if slot in self.floors:
                found[slot] = jnp.maximum(found[slot], self.floors[slot])
        return found


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Recalibrated:
    """Another chart's parameters, with the state that `statistics(parameters, batch)` gives for them."""

    chart: Chart
    batch: PyTree
    statistics: Callable[[Weights, PyTree], Partial] = field(metadata={"static": True})
    parameters: int = field(metadata={"static": True})

    def moved(self, origin: Weights, position: Array) -> BySlot:
        found = self.chart.moved(origin, position)
        parameters = [found.get(slot, origin[slot]) for slot in range(self.parameters)]
        state = jax.tree.leaves(self.statistics(parameters, self.batch))
        return found | dict(enumerate(state, start=self.parameters))


class MovingState(NamedTuple):
    """Statistics that move with the weights. Beyond the models a variance would go negative.

    So each stops at its entry in `least`, by its path: the least that the models have.
    """

    origin: PyTree
    directions: Sequence[PyTree]
    least: Mapping[str, np.ndarray]


class RecomputedState(NamedTuple):
    statistics: Callable[[PyTree, PyTree], PyTree]
    batch: PyTree


class Floored(NamedTuple):
    """Any other state, with floors for the variances that are kept among the parameters."""

    state: PyTree
    least: Mapping[str, np.ndarray]


def recomputed(statistics: Callable[[PyTree, PyTree], PyTree], batch: PyTree) -> RecomputedState:
    """A `state=` that is `statistics(params, batch)` at each point. For our nets that is `loss.calibrate`."""
    return RecomputedState(statistics, batch)


class Slice(NamedTuple):
    """A chart with the state at its origin, what becomes of the statistics, and hashes of what decides it."""

    chart: Chart
    state: PyTree
    statistics: str
    fingerprint: dict[str, str]


def slice_through(params: PyTree, directions: Sequence[PyTree], state: PyTree, dims: int) -> Slice:
    """The line or plane that `surface` is given."""
    state, least = state if isinstance(state, Floored) else (state, {})
    _check_count(directions, dims)
    leaves = trees.numeric_leaves(params)
    steps = [trees.aligned(params, one, f"direction {axis}") for one, axis in zip(directions, "xy", strict=False)]
    if all(step is None for step in steps[0]):
        raise LosslandError("the parameters hold no floating-point number; convert them to floats")
    floors = [least.get(leaf.path) for leaf in leaves]
    flat = _flat(leaves, steps, floors)
    chart: Chart = flat
    hashed: PyTree
    if isinstance(state, MovingState):
        state_steps = [trees.aligned(state.origin, one, "a state") for one in state.directions]
        _check_count(directions, len(state_steps))
        state_leaves = trees.numeric_leaves(state.origin)
        both = [own + others for own, others in zip(steps, state_steps, strict=True)]
        chart = _flat(leaves + state_leaves, both, floors + [state.least.get(leaf.path) for leaf in state_leaves])
        statistics, hashed, state = "moved", (trees.split(state.origin)[0], state_steps, state.least), state.origin
    elif isinstance(state, RecomputedState):
        chart = Recalibrated(flat, state.batch, _on_weights(state.statistics, params), len(leaves))
        statistics, hashed, state = "recomputed", state.batch, state_of(state, params)
    else:
        statistics = "moved" if any(is_statistic(leaves[slot]) for slot in flat.steps) else "frozen"
        hashed = trees.split(state)[0]
    fingerprint = {
        "weights": trees.digest(trees.split(params)[0]),
        "state": statistics + trees.digest(hashed),
        "directions": trees.digest(steps),
    }
    return Slice(chart, state, statistics, fingerprint)


def _check_count(directions: Sequence[PyTree], dims: int) -> None:
    if not isinstance(directions, tuple | list) or len(directions) != dims:
        wanted = "(dx,), as no y is given" if dims == 1 else "(dx, dy), as y is given"
        given = f"{len(directions)} of them" if isinstance(directions, tuple | list) else type(directions).__name__
        raise LosslandError(f"directions must be the tuple {wanted}; got {given}")


def _flat(leaves: Sequence[trees.Leaf], steps: Sequence[Sequence[Tensor]], least: Sequence[np.ndarray | None]) -> Flat:
    moving, floors = {}, {}
    for slot, (leaf, floor, *own) in enumerate(zip(leaves, least, *steps, strict=True)):
        if leaf.is_float and any(np.asarray(step).any() for step in own):
            moving[slot] = [trees.laid_out_like(step, leaf.value) for step in own]
            if floor is not None:
                floors[slot] = trees.laid_out_like(floor, leaf.value)
    return Flat(moving, floors)


def _on_weights(statistics: Callable[[PyTree, PyTree], PyTree], like: PyTree) -> Callable[[Weights, PyTree], Partial]:
    """`statistics` on flat parameters. Its result's leaves are the state's arrays, and calling it gives the state."""
    params_from = trees.split(like)[1]

    def flat(parameters: Weights, batch: PyTree) -> Partial:
        arrays, state_from = trees.split(statistics(params_from(parameters), batch))
        return Partial(state_from, arrays)

    return flat


def state_of(state: RecomputedState, params: PyTree) -> PyTree:
    """The statistics of these parameters."""
    arguments = trees.split(params)[0], state.batch
    return compiled(Traced(_on_weights(state.statistics, params), *arguments), arguments)(*arguments)()
