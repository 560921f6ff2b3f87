"""What each operation does to the numbers of its operands' units."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import permutations

import numpy as np
from jax.extend.core import JaxprEqn

from ..flow import ELEMENTWISE, OUTPUTS_MARK, REDUCTIONS, names, shape_of
from .unit_ids import Ids, Ties, fixed, may_move

Axes = tuple[Ids, ...]
_ALONG_ONE_AXIS = names("cumlogsumexp cummax cummin cumprod cumsum")
DATA, WEIGHTS = frozenset({"data"}), frozenset({"weights"})
CONSTANTS = "its units meet constants that differ from one to the next"


@dataclass(frozen=True, eq=False)
class Operand:
    """`sources` says whether it depends on the DATA, and on the WEIGHTS."""

    axes: Axes
    sources: frozenset[str]


class _Lost(Exception):
    """No unit can be followed through this operation. The message says why."""


def followed(equation: JaxprEqn, operands: Sequence[Operand], ties: Ties) -> list[Axes]:
    """The numbers on each result's axes."""
    axes, sources = [one.axes for one in operands], [one.sources for one in operands]
    try:
        return _results(equation, axes, sources, ties)
    except _Lost as lost:
        ties.doubt([ids for operand in axes for ids in operand], reason := str(lost))
        return [tuple(ties.doubtful(size, reason) for size in shape_of(one)) for one in equation.outvars]


def _results(equation: JaxprEqn, operands: Sequence[Axes], sources: Sequence[frozenset[str]], ties: Ties) -> list[Axes]:
    name, params = equation.primitive.name, equation.params
    shapes = [shape_of(variable) for variable in equation.outvars]
    if name == "iota":
        counted = ties.doubtful(shapes[0][params["dimension"]], CONSTANTS)
        return [tuple(counted if axis == params["dimension"] else None for axis in range(len(shapes[0])))]
    if name == "optimization_barrier":
        return list(operands)
    # The second is a one-hot encoding of labels or tokens.
    if params.get("name") == OUTPUTS_MARK or (name == "eq" and frozenset().union(*sources) == DATA):
        for ids in (ids for axes in operands for ids in axes):
            ties.fix(ids)
        return [tuple(map(fixed, shapes[0]))]
    if name in ELEMENTWISE:
        return [_tied(operands, shapes[0], ties)]
    if name in ("slice", "split", "rev", "pad", "concatenate"):
        return _cut_or_joined(equation, operands, ties)
    if (found := _single_result(equation, operands, sources, ties)) is not None:
        return [found]
    if frozenset().union(*sources) >= DATA and not any(may_move(ids) for axes in operands for ids in axes):
        return [tuple(map(fixed, shape)) for shape in shapes]
    raise _Lost(f"its units go through {name}" if any(sources) else CONSTANTS)


def _single_result(
    equation: JaxprEqn, operands: Sequence[Axes], sources: Sequence[frozenset[str]], ties: Ties
) -> Axes | None:
    name, params, first = equation.primitive.name, equation.params, next(iter(operands), ())
    shape = shape_of(equation.outvars[0]) if equation.outvars else ()
    if name in REDUCTIONS or name == "squeeze":
        gone = params["dimensions" if name == "squeeze" else "axes"]
        if name.startswith("arg"):
            ties.doubt([first[axis] for axis in gone], f"its units go through {name}")
        return _without(first, gone)
    if name in _ALONG_ONE_AXIS:
        return _kept(equation, first, [axis for axis in range(len(shape)) if axis != params["axis"]], ties)
    if name.startswith("reduce_window") and len(operands) == 1:
        windows = zip(params["window_dimensions"], shape_of(equation.invars[0]), shape, strict=True)
        unpooled = [axis for axis, (size, old, new) in enumerate(windows) if size == 1 and old == new]
        return _kept(equation, first, unpooled, ties)
    match name:
        case "transpose":
            return tuple(first[axis] for axis in params["permutation"])
        case "broadcast_in_dim":
            at = dict(zip(params["broadcast_dimensions"], first, strict=True))
            return _tied([tuple(map(at.get, range(len(shape))))], shape, ties)
        case "stack":
            each = _tied(operands, shape_of(equation.invars[0]), ties)
            return (*each[: params["axis"]], fixed(len(operands)), *each[params["axis"] :])
        case "reshape" if params["dimensions"] is None:
            return _reshaped(first, shape_of(equation.invars[0]), shape)
        case "dot_general":
            return _multiplied(equation, operands, sources, ties)
        case "conv_general_dilated":
            return _convolved(equation, operands, ties)
        case "gather" | "dynamic_slice":
            return _looked_up(equation, operands, sources, ties)
    return None


def _without(axes: Axes, gone: Sequence[int]) -> Axes:
    return tuple(ids for axis, ids in enumerate(axes) if axis not in gone)


def _tied(operands: Sequence[Axes], shape: Sequence[int], ties: Ties) -> Axes:
    """Entry by entry. An axis that is stretched says nothing."""
    return tuple(
        ties.tie([axes[axis] for axes in operands if axes and np.size(axes[axis]) == size])  # type: ignore[arg-type]
        for axis, size in enumerate(shape)
    )


def _kept(equation: JaxprEqn, axes: Axes, kept: Sequence[int], ties: Ties) -> Axes:
    """Along the other axes, the order matters."""
    reason, shape = f"its units go through {equation.primitive.name}", shape_of(equation.outvars[0])
    ties.doubt(_without(axes, kept), reason)
    return tuple(
        ids if axis in kept else ties.doubtful(size, reason) if may_move(ids) else fixed(size)
        for axis, (ids, size) in enumerate(zip(axes, shape, strict=True))
    )


def _cut_or_joined(equation: JaxprEqn, operands: Sequence[Axes], ties: Ties) -> list[Axes]:
    name, params, first = equation.primitive.name, equation.params, operands[0]
    before, shape = shape_of(equation.invars[0]), shape_of(equation.outvars[0])

    def apart(ids: Ids) -> Ids:
        ties.set_apart(ids)
        return ids

    def numbered(ids: Ids, size: int) -> np.ndarray:
        ties.set_apart(ids := ties.fresh(size) if ids is None else ids)
        return ids

    def cut(ids: Ids, part: slice) -> Ids:
        return None if ids is None else apart(ids[part])

    def padded(ids: Ids, size: int, low: int, high: int, between: int) -> Ids:
        if not (low or high or between):
            return ids
        if between or min(low, high) < 0:
            if may_move(ids):
                raise _Lost("its units are cut or spread by padding")
            return fixed(low + high + size + between * (size - 1))
        # Beside pixels, padding is as fixed as they are.
        filler = fixed if ids is not None and not may_move(ids) else ties.fresh
        return np.concatenate([filler(low), numbered(ids, size), filler(high)])

    if name == "rev":
        return [
            tuple(cut(ids, slice(None, None, -1 if i in params["dimensions"] else 1)) for i, ids in enumerate(first))
        ]
    if name == "slice":
        parts = map(slice, params["start_indices"], params["limit_indices"], params["strides"] or [1] * len(shape))
        return [tuple(map(cut, first, parts))]
    if name == "pad":
        return [tuple(padded(*one[:2], *one[2]) for one in zip(first, before, params["padding_config"], strict=True))]
    if name == "split":
        axis, ends = params["axis"], np.cumsum(params["sizes"])
        pieces = [cut(first[axis], slice(end - size, end)) for end, size in zip(ends, params["sizes"], strict=True)]
        return [(*first[:axis], piece, *first[axis + 1 :]) for piece in pieces]
    axis = params["dimension"]
    pieces = [numbered(axes[axis], shape_of(one)[axis]) for axes, one in zip(operands, equation.invars, strict=True)]
    others = _tied([_without(axes, [axis]) for axes in operands], shape[:axis] + shape[axis + 1 :], ties)
    return [(*others[:axis], np.concatenate(pieces), *others[axis:])]  # type: ignore[arg-type]


def _reshaped(axes: Axes, before: Sequence[int], after: Sequence[int]) -> Axes:
    """Flattening an image repeats its channels' numbers for each pixel. Splitting must leave them on one axis."""
    found: list[Ids] = [None] * len(after)
    for old, new in _runs(before, after):
        moving = [axis for axis in old if may_move(axes[axis])]
        for axis in new if any(axes[one] is not None for one in old) else ():
            found[axis] = fixed(after[axis])
        if len(moving) > 1:
            raise _Lost("two axes of units are merged, as heads are")
        if moving:
            spread = np.reshape(axes[moving[0]], [-1 if axis == moving[0] else 1 for axis in old])  # type: ignore[arg-type]
            ids = np.broadcast_to(spread, [before[axis] for axis in old]).reshape([after[axis] for axis in new])
            varying = [place for place in range(len(new)) if np.diff(ids, axis=place).any()]
            if len(varying) != 1:
                raise _Lost("its units are split into heads or groups")
            found[new[varying[0]]] = np.moveaxis(ids, varying[0], -1)[(0,) * (len(new) - 1)]
    return tuple(found)


def _runs(before: Sequence[int], after: Sequence[int]) -> Iterator[tuple[list[int], list[int]]]:
    """The shortest runs of axes that hold the same entries before and after. Axes of length 1 are in none."""
    left = [[axis for axis, size in enumerate(shape) if size > 1] for shape in (before, after)]
    while left[0] and 0 not in before:
        old, new = [left[0].pop(0)], [left[1].pop(0)]
        while gap := math.prod(before[axis] for axis in old) - math.prod(after[axis] for axis in new):
            (new if gap > 0 else old).append(left[gap > 0].pop(0))
        yield old, new


def _multiplied(equation: JaxprEqn, operands: Sequence[Axes], sources: Sequence[frozenset[str]], ties: Ties) -> Axes:
    (left, right), (summed, shared) = operands, equation.params["dimension_numbers"]
    for axes, source, own_summed, own_shared in zip(operands, sources, summed, shared, strict=True):
        # Each head's units could take an order of their own, and one order for all of them would miss that.
        for outer, inner in permutations([axis for axis, ids in enumerate(axes) if ids is not None], 2):
            if outer in own_shared and inner not in own_shared and source == WEIGHTS:
                ties.doubt([axes[inner]], "its units are split into heads")
            elif outer in own_shared or {outer, inner} <= set(own_summed):
                pair = [axes[outer], axes[inner]]
                ties.doubt(pair, "its units are split into heads", conditions=pair)
    for one, other in zip(*summed, strict=True):
        ties.tie([left[one], right[other]])
    both = [ties.tie([left[one], right[other]]) for one, other in zip(*shared, strict=True)]
    return *both, *_without(left, [*summed[0], *shared[0]]), *_without(right, [*summed[1], *shared[1]])


def _convolved(equation: JaxprEqn, operands: Sequence[Axes], ties: Ties) -> Axes:
    (images, weight), params, shape = operands, equation.params, shape_of(equation.outvars[0])
    (batch, channels, *pixels), (outputs, inputs, *window), result = params["dimension_numbers"]
    is_depthwise = params["feature_group_count"] == shape[result[1]] == shape_of(equation.invars[0])[channels]
    if params["batch_group_count"] > 1 or (params["feature_group_count"] > 1 and not is_depthwise):
        raise _Lost("its units are split into the groups of a convolution")
    ties.tie([images[channels], weight[outputs if is_depthwise else inputs]])
    for ids in [*(images[axis] for axis in pixels), *(weight[axis] for axis in window)]:
        ties.fix(ids)
    found = {result[0]: images[batch], result[1]: weight[outputs]}
    return tuple(found[axis] if axis in found else fixed(size) for axis, size in enumerate(shape))


def _looked_up(equation: JaxprEqn, operands: Sequence[Axes], sources: Sequence[frozenset[str]], ties: Ties) -> Axes:
    """What the data indexes, such as tokens and classes, is fixed."""
    table, before, shape = operands[0], shape_of(equation.invars[0]), shape_of(equation.outvars[0])
    sizes = equation.params["slice_sizes"]
    if equation.primitive.name == "gather":
        numbers = equation.params["dimension_numbers"]
        gone, indexed = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims), numbers.start_index_map
        places = dict(zip([axis for axis in range(len(before)) if axis not in gone], numbers.offset_dims, strict=True))
    else:
        indexed, places = (), {axis: axis for axis in range(len(before))}
    whole = [axis for axis in places if sizes[axis] == before[axis] and axis not in indexed]
    by, is_table = frozenset().union(*sources[1:]), sources[0] == WEIGHTS
    # A table has rows. What has more axes than that is a stack of layers.
    is_embedding = is_table and sum(before[axis] > 1 for axis in whole) < 2 and not WEIGHTS & by
    is_plain = is_embedding or (not is_table and by == DATA)
    if any(map(may_move, _without(table, whole))) and not is_plain:
        raise _Lost("its layers or units are picked by their index")
    for ids in _without(table, whole):
        ties.fix(ids)
    ties.doubt([ids for axes in operands[1:] for ids in axes], "its units choose what is looked up")
    found = {places[axis]: table[axis] for axis in whole}
    return tuple(found[axis] if axis in found else fixed(size) for axis, size in enumerate(shape))
