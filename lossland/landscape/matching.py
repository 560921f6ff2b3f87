"""Weight matching: reordering one net's hidden units so that it lies as near as can be to another."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import xarray as xr

from ..engine.batches import Data
from ..engine.compiling import compiled
from ..engine.losses import BatchLoss, Loss, Model
from ..engine.tracing import on_a_few
from ..engine.workers import matmul_precision
from ..errors import LosslandError
from ..params import trees
from ..params.symmetries import Symmetries, read_symmetries
from ..params.trees import PyTree, Tensor
from ..store import cache
from .assignment import Orders, best_orders, reordered
from .planes import LINE_LABEL, mixed, save_again
from .states import between_models
from .surfaces import surface

# The function is also compared at weights that differ by about this share, since at a minimum the loss says little.
_JITTER = 0.2
_RTOL, _ATOL = 1e-3, 1e-6


@dataclass(frozen=True)
class Matched:
    """The second net with its units reordered: `params` and `state`.

    `groups` has the size of each set of units that was matched, and `distances` the Euclidean distance to `first`,
    before and after. `unmatched` gives, by path, why some of a leaf's units were left as they were.
    """

    first: PyTree
    params: PyTree
    state: PyTree
    groups: tuple[int, ...]
    distances: tuple[float, float]
    unmatched: dict[str, str]

    def surface(self, loss: Loss, data: Data, *, points: int = 25, **options: Any) -> xr.Dataset:
        """The loss on the line from the first net (x = 0) to this one (x = 1), with running statistics recomputed.

        `options` are those of `lossland.surface`. Unless `loss` is an `Objective`, a net with statistics needs
        `state=recomputed(...)`.
        """
        if "state" not in options:
            options["state"] = between_models(loss, self.params, self.state, data)
        options.setdefault("x", np.linspace(0, 1, points))
        # Not `plane_through`, which refuses the two copies that a perfect match gives.
        result = surface(loss, self.first, data, [mixed([self.params], self.first, np.ones(1))], **options)
        result["x"].attrs["long_name"] = f"{LINE_LABEL}, matched"
        return save_again(result, options.get("out"))


def match_weights(
    loss: Loss,
    first: PyTree,
    second: PyTree,
    data: Data,
    *,
    state: PyTree = None,
    partly: bool = False,
    key: jax.Array | None = None,
) -> Matched:
    """`second`, and its `state`, with the hidden units in the order that is nearest `first` (Ainsworth et al. 2023).

    Which units can be reordered is read from the loss's program, and a few examples of `data` then show that the loss
    has not changed. Units that cannot be followed, such as those of attention heads, are refused, since they would
    leave a barrier that is not real. With `partly` they stay as they are. Whole slices of a layer, as
    `jnp.split` makes, keep their places. `key` orders the search.

    >>> matched = ll.match_weights(loss, params, other.params, data)
    >>> matched.groups, matched.distances[1] < matched.distances[0]
    ((16,), True)
    >>> barrier = ll.measures.loss_barrier(matched.surface(loss, data))
    """
    model = Model(loss, second, state)
    leaves = trees.numeric_leaves(second) + trees.numeric_leaves(state)
    targets, weights = trees.aligned(second, first, "the first net"), _on_host(model.weights)
    if not all(np.isfinite(array).all() for array in trees.numbers([targets, weights])):
        raise LosslandError("one of the nets holds NaN or infinite weights")
    with matmul_precision("highest"):
        traced, batch = on_a_few(model, data)
    symmetries = read_symmetries(traced.program, len(weights))
    unmatched = _unmatched(symmetries, leaves)
    if unmatched and not partly:
        path, reason = next(iter(unmatched.items()))
        others = f" and {len(unmatched) - 1} more" * (len(unmatched) > 1)
        raise LosslandError(
            f"cannot match {path}{others}: {reason}. With partly=True, or --partly, the other units are matched, and "
            "the barrier is then only an upper bound"
        )
    if not symmetries.groups:
        raise LosslandError("this loss shows no hidden units that can be reordered")
    sizes = tuple(len(group[0].positions) for group in symmetries.groups)
    if cache.is_planning():
        return Matched(first, second, state, sizes, (1.0, 1.0), unmatched)
    pairs = [
        (_values(targets[slot], entries), _values(weights[slot], entries)) if model.trained[slot] else None
        for slot, entries, _ in symmetries.parts
    ]
    rng = np.random.default_rng(0 if key is None else np.asarray(jax.random.key_data(key)))
    orders = best_orders(symmetries, pairs, rng)
    _check_same_function(traced, batch, model, symmetries, orders)
    matched = _in_order(weights, symmetries, orders)
    distances = tuple(_distance(targets, one, model.trained) for one in (weights, matched))
    return Matched(first, *model.rebuilt(matched), sizes, distances, unmatched)  # type: ignore[arg-type]


def _on_host(weights: Sequence[Tensor]) -> list[Any]:
    return [array if trees.is_key(array) else np.asarray(array) for array in weights]


def _values(array: Tensor, entries: np.ndarray) -> np.ndarray:
    if np.iscomplexobj(array):
        raise LosslandError("weight matching takes real weights only")
    return np.asarray(array, float).ravel()[entries]


def _unmatched(symmetries: Symmetries, leaves: Sequence[trees.Leaf]) -> dict[str, str]:
    """A leaf that the loss never reads may still belong to units that move."""
    used = {part.slot for part in symmetries.parts}
    sizes = {symmetries.parts[part].entries.shape[axis] for group in symmetries.groups for part, axis, _ in group}
    unused = [
        slot for slot, leaf in enumerate(leaves) if slot not in used and leaf.is_float and sizes & set(leaf.shape)
    ]
    reasons = symmetries.doubts | dict.fromkeys(unused, "the loss does not use it")
    return {leaves[slot].path: reason for slot, reason in reasons.items()}


def _in_order(weights: Sequence[np.ndarray], symmetries: Symmetries, orders: Orders) -> list[np.ndarray]:
    moved = [array if trees.is_key(array) else array.copy(order="C") for array in weights]
    for (slot, entries, _), own in zip(symmetries.parts, orders, strict=True):
        if any((np.diff(order) != 1).any() for order in own):
            moved[slot].reshape(-1)[entries] = weights[slot].ravel()[reordered(entries, own)]
    return moved


def _distance(targets: Sequence[Tensor], weights: Sequence[np.ndarray], trained: Sequence[bool]) -> float:
    squares = [
        np.sum((np.asarray(a, float) - b) ** 2)
        for a, b, counts in zip(targets, weights, trained, strict=False)
        if counts
    ]
    return float(np.sqrt(sum(squares)))


def _check_same_function(
    traced: BatchLoss, batch: PyTree, model: Model, symmetries: Symmetries, orders: Orders
) -> None:
    rng, weights = np.random.default_rng(0), _on_host(model.weights)
    jittered = [
        array * (1 + _JITTER * rng.standard_normal(array.shape, np.float32)) if is_trained else array
        for array, is_trained in zip(weights, model.trained, strict=True)
    ]
    run = compiled(traced, [weights, batch])
    for point in (weights, jittered):
        before, after = (float(run(one, batch)["loss"]) for one in (point, _in_order(point, symmetries, orders)))
        if not np.isclose(after, before, _RTOL, _ATOL, equal_nan=point is jittered):
            raise LosslandError(
                f"reordering the units changed the loss, from {before:.6g} to {after:.6g}, so this net has a structure "
                "that lossland cannot follow; use it in evaluation mode, or reorder its units yourself"
            )
