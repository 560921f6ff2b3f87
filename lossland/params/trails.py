"""Where an array's axes go in an operation."""

import math
from collections.abc import Iterable, Sequence
from itertools import accumulate
from operator import mul

from jax.extend.core import JaxprEqn

from ..flow import ELEMENTWISE, REDUCTIONS, names, shape_of

# For each axis of an array, the axes of some earlier array that lie along it.
Trail = tuple[frozenset[int], ...]
NOTHING: frozenset[int] = frozenset()
_KEEP_AXES = names("all_gather concatenate dynamic_slice dynamic_update_slice optimization_barrier pad rev slice split")


def blank(rank: int) -> Trail:
    return (NOTHING,) * rank


def along(trail: Trail, axes: Iterable[int]) -> frozenset[int]:
    return NOTHING.union(*(trail[axis] for axis in axes))


def without(trail: Trail, axes: Sequence[int]) -> Trail:
    return tuple(held for axis, held in enumerate(trail) if axis not in axes)


def merged(trails: Iterable[Trail]) -> Trail:
    return tuple(NOTHING.union(*held) for held in zip(*trails, strict=True))


def moved(equation: JaxprEqn, operand: int, trail: Trail, result: int = 0) -> Trail | None:
    """An operand's trail in a result. None if the operation is not known."""
    name, params = equation.primitive.name, equation.params
    before, after = shape_of(equation.invars[operand]), shape_of(equation.outvars[result])
    if name in _KEEP_AXES:
        return trail if len(before) == len(after) else blank(len(after))
    if name in ELEMENTWISE or name in ("broadcast_in_dim", "tile"):
        places = params.get("broadcast_dimensions", range(len(before)))
        # An axis of length 1 that is stretched holds only copies.
        kept = tuple(NOTHING if before[axis] == 1 < after[to] else trail[axis] for axis, to in enumerate(places))
        return _placed(kept, places, len(after))
    match name:
        case "transpose":
            return tuple(trail[axis] for axis in params["permutation"])
        case "squeeze":
            return without(trail, params["dimensions"])
        case "unstack":
            return without(trail, [params["axis"]])
        case "stack":
            return (*trail[: params["axis"]], NOTHING, *trail[params["axis"] :])
        case "reshape" if params["dimensions"] is None:
            return _reshaped(trail, before, after)
        case "dot_general":
            return _multiplied(equation, operand, trail)
        case "gather" if operand == 0:
            numbers = params["dimension_numbers"]
            kept = without(trail, (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims))
            return _placed(kept, numbers.offset_dims, len(after))
    return without(trail, params["axes"]) if name in REDUCTIONS else None


def _placed(trail: Trail, places: Sequence[int], rank: int) -> Trail:
    at = dict(zip(places, trail, strict=True))
    return tuple(at.get(axis, NOTHING) for axis in range(rank))


def _reshaped(trail: Trail, before: Sequence[int], after: Sequence[int]) -> Trail:
    """Each axis covers a range of strides, and takes from the axes whose ranges overlap its own."""
    if not math.prod(before):
        return blank(len(after))
    old, new = (list(accumulate(shape, mul, initial=1)) for shape in (before, after))
    return tuple(
        along(trail, [i for i in range(len(before)) if max(old[i], new[j]) < min(old[i + 1], new[j + 1])])
        for j in range(len(after))
    )


def _multiplied(equation: JaxprEqn, operand: int, trail: Trail) -> Trail:
    """A product has the shared axes, then the left's own, then the right's own."""
    contracted, shared = (pair[operand] for pair in equation.params["dimension_numbers"])
    own = without(trail, (*contracted, *shared))
    others = blank(len(shape_of(equation.outvars[0])) - len(shared) - len(own))
    return tuple(trail[axis] for axis in shared) + (others + own if operand else own + others)
