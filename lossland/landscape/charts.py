"""Charts: from a position on a line, a curve or a plane to the weights there."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from ..engine.losses import Weights
from ..engine.problem import Problem
from ..errors import LosslandError
from ..params import trees
from ..params.layout import Axes, Layout
from ..params.marks import is_trained, is_variance
from ..params.trees import PyTree, Tensor
from ..params.uses import Uses, read_uses
from .scaling import scaling_of
from .states import Floored, Least, MovingState, RecomputedState, on_weights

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


class Arc(NamedTuple):
    """In the place of a line's direction: the ways from the origin to a Bezier curve's bend and to its other end."""

    to_bend: PyTree
    to_end: PyTree


def bezier_shares(t: Any) -> tuple[Any, Any]:
    """How much of each of an arc's two ways the curve has gone at t."""
    return 2 * t * (1 - t), t**2


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Bezier:
    """The curve inside the plane of an `Arc`."""

    plane: Flat

    def moved(self, origin: Weights, position: Array) -> BySlot:
        return self.plane.moved(origin, jnp.stack(bezier_shares(position[0])))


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


class Slice(NamedTuple):
    """A chart, its `settings` (what becomes of the statistics, how it is scaled), and hashes of what decides it."""

    chart: Chart
    settings: dict[str, object]
    fingerprint: dict[str, str]


def slice_through(problem: Problem, directions: Sequence[PyTree], state: PyTree, dims: int, axes: Axes | None) -> Slice:
    """The line, curve or plane that `surface` is given."""
    params, uses = problem.model.params, read_uses(problem.traced().program, problem.model.trained)
    state, least = state if isinstance(state, Floored) else (state, {})
    is_arc = isinstance(directions, Arc)
    _check_count(directions, dims + is_arc)
    leaves, names = trees.numeric_leaves(params), [f"direction {axis}" for axis in "xy"[: len(directions)]]
    steps = [trees.aligned(params, one, name) for one, name in zip(directions, names, strict=True)]
    if all(step is None for step in steps[0]):
        raise LosslandError("the parameters hold no floating-point number; convert them to floats")
    layout = Layout(params, axes, uses)
    scaling = [scaling_of(leaves, own, layout, name) for own, name in zip(steps, names, strict=True)]
    floors = [None if is_trained(leaf) else _floor(leaf, slot, least, uses) for slot, leaf in enumerate(leaves)]
    flat = _flat(leaves, steps, floors)
    chart: Chart = Bezier(flat) if is_arc else flat
    hashed: PyTree
    if isinstance(state, MovingState):
        state_steps = [trees.aligned(state.origin, one, "a state") for one in state.directions]
        _check_count(directions, len(state_steps))
        others = trees.numeric_leaves(state.origin)
        theirs = {leaf.path: _floor(leaf, slot, state.least, uses) for slot, leaf in enumerate(others, len(leaves))}
        both = [own + more for own, more in zip(steps, state_steps, strict=True)]
        chart = _flat(leaves + others, both, [*floors, *theirs.values()])
        statistics, hashed = "moved", (trees.split(state.origin)[0], state_steps, theirs)
    elif isinstance(state, RecomputedState):
        chart = Recalibrated(chart, state.batch, on_weights(state.statistics, params), len(leaves))
        statistics, hashed = "recomputed", state.batch
    else:
        statistics = "frozen" if all(is_trained(leaves[slot]) for slot in flat.steps) else "moved"
        hashed = trees.split(state)[0]
    fingerprint = {
        "weights": trees.digest(trees.split(params)[0]),
        "state": statistics + trees.digest(hashed),
        "directions": trees.digest(steps),
    }
    return Slice(chart, {"statistics": statistics, "scaling": scaling}, fingerprint)


def _floor(leaf: trees.Leaf, slot: int, least: Least, uses: Uses) -> np.ndarray | None:
    """A variance is state that is named so, or whose root the loss takes. Without models to go by, it stops at 0."""
    if not leaf.is_float or not (is_variance(leaf) or slot in uses.variances) or np.iscomplexobj(leaf.value):
        return None
    if leaf.path in least or np.min(leaf.value, initial=0) < 0:
        return least.get(leaf.path)
    return np.zeros(leaf.shape, np.float32)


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
