"""What each operation does to the numbers of its operands' units."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from jax.extend.core import JaxprEqn

from ..flow import ELEMENTWISE, OUTPUTS_MARK, REDUCTIONS, names, shape_of
from .unit_ids import Ids, Ties, fixed, may_move

Axes = tuple[Ids, ...]
_ALONG_ONE_AXIS = names("cumlogsumexp cummax cummin cumprod cumsum")


class Lost(Exception):
    """The units cannot be followed through this operation. The message says why."""


def followed(equation: JaxprEqn, operands: Sequence[Axes], has_data: Sequence[bool], ties: Ties) -> list[Axes]:
    """The numbers on each result's axes."""
    name, params = equation.primitive.name, equation.params
    shapes = [shape_of(variable) for variable in equation.outvars]
    if name == "iota":
        return [tuple(fixed(size) if axis == params["dimension"] else None for axis, size in enumerate(shapes[0]))]
    if name == "optimization_barrier":
        return list(operands)
    if name == "name" and params["name"] == OUTPUTS_MARK:
        return [_kept(operands[0], (), shapes[0], ties)]
    if name in ELEMENTWISE:
        return [_tied(operands, shapes[0], ties)]
    if name in ("slice", "split", "rev", "pad", "concatenate"):
        return _cut_or_joined(equation, operands, ties)
    if (found := _single_result(equation, operands, has_data, ties)) is not None:
        return [found]
    if not any(may_move(ids) for axes in operands for ids in axes):
        return [tuple(map(fixed, shape)) for shape in shapes]
    raise Lost(f"its units go through {name}")


def _single_result(equation: JaxprEqn, operands: Sequence[Axes], has_data: Sequence[bool], ties: Ties) -> Axes | None:
    name, params, first = equation.primitive.name, equation.params, next(iter(operands), ())
    shape = shape_of(equation.outvars[0]) if equation.outvars else ()
    if name in REDUCTIONS or name == "squeeze":
        gone = params["dimensions" if name == "squeeze" else "axes"]
        for axis in gone if name.startswith("arg") else ():
            ties.fix(first[axis])
        return _without(first, gone)
    if name in _ALONG_ONE_AXIS:
        return _kept(first, [axis for axis in range(len(shape)) if axis != params["axis"]], shape, ties)
    if name.startswith("reduce_window") and len(operands) == 1:
        windows = zip(params["window_dimensions"], shape_of(equation.invars[0]), shape, strict=True)
        return _kept(
            first, [axis for axis, (size, old, new) in enumerate(windows) if size == 1 and old == new], shape, ties
        )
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
            return _multiplied(equation, operands, ties)
        case "conv_general_dilated":
            return _convolved(equation, operands, ties)
        case "gather" | "dynamic_slice":
            return _looked_up(equation, operands, any(has_data[1:]), has_data[0], ties)
    return None


def _without(axes: Axes, gone: Sequence[int]) -> Axes:
    return tuple(ids for axis, ids in enumerate(axes) if axis not in gone)


def _tied(operands: Sequence[Axes], shape: Sequence[int], ties: Ties) -> Axes:
    """Entry by entry. An axis that is stretched says nothing."""
    return tuple(
        ties.tie([axes[axis] for axes in operands if axes and np.size(axes[axis]) == size])  # type: ignore[arg-type]
        for axis, size in enumerate(shape)
    )


def _kept(axes: Axes, kept: Sequence[int], shape: Sequence[int], ties: Ties) -> Axes:
    """Along the other axes, the order matters."""
    for ids in _without(axes, kept):
        ties.fix(ids)
    return tuple(axes[axis] if axis in kept else fixed(size) for axis, size in enumerate(shape))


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
            ties.fix(ids)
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
            raise Lost("two axes of units are merged, as heads are")
        if moving:
            spread = np.reshape(axes[moving[0]], [-1 if axis == moving[0] else 1 for axis in old])  # type: ignore[arg-type]
            ids = np.broadcast_to(spread, [before[axis] for axis in old]).reshape([after[axis] for axis in new])
            varying = [place for place in range(len(new)) if np.diff(ids, axis=place).any()]
            if len(varying) != 1:
                raise Lost("its units are split into heads or groups")
            found[new[varying[0]]] = np.moveaxis(ids, varying[0], -1)[(0,) * (len(new) - 1)]
    return tuple(found)


def _runs(before: Sequence[int], after: Sequence[int]) -> Iterator[tuple[list[int], list[int]]]:
    """The shortest runs of axes that hold the same entries before and after. Axes of length 1 are in none."""
    left = [[axis for axis, size in enumerate(shape) if size > 1] for shape in (before, after)]
    while left[0] and math.prod(before):
        old, new = [left[0].pop(0)], [left[1].pop(0)]
        while gap := math.prod(before[axis] for axis in old) - math.prod(after[axis] for axis in new):
            (new if gap > 0 else old).append(left[gap > 0].pop(0))
        yield old, new


def _multiplied(equation: JaxprEqn, operands: Sequence[Axes], ties: Ties) -> Axes:
    (left, right), (summed, shared) = operands, equation.params["dimension_numbers"]
    for one, other in zip(*summed, strict=True):
        ties.tie([left[one], right[other]])
    both = [ties.tie([left[one], right[other]]) for one, other in zip(*shared, strict=True)]
    return *both, *_without(left, [*summed[0], *shared[0]]), *_without(right, [*summed[1], *shared[1]])


def _convolved(equation: JaxprEqn, operands: Sequence[Axes], ties: Ties) -> Axes:
    (images, weight), params, shape = operands, equation.params, shape_of(equation.outvars[0])
    (batch, channels, *pixels), (outputs, inputs, *window), result = params["dimension_numbers"]
    is_depthwise = params["feature_group_count"] == shape[result[1]] == shape_of(equation.invars[0])[channels]
    if params["batch_group_count"] > 1 or (params["feature_group_count"] > 1 and not is_depthwise):
        raise Lost("its units are split into the groups of a convolution")
    ties.tie([images[channels], weight[outputs if is_depthwise else inputs]])
    for ids in [*(images[axis] for axis in pixels), *(weight[axis] for axis in window)]:
        ties.fix(ids)
    found = {result[0]: images[batch], result[1]: weight[outputs]}
    return tuple(found[axis] if axis in found else fixed(size) for axis, size in enumerate(shape))


def _looked_up(equation: JaxprEqn, operands: Sequence[Axes], by_data: bool, in_data: bool, ties: Ties) -> Axes:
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
    is_layer = not in_data and sum(before[axis] > 1 for axis in whole) > 1
    if any(map(may_move, _without(table, whole))) and (is_layer or (in_data and not by_data)):
        raise Lost("its layers or units are picked by their index")
    for ids in [*_without(table, whole), *(ids for axes in operands[1:] for ids in axes)]:
        ties.fix(ids)
    found = {places[axis]: table[axis] for axis in whole}
    return tuple(found[axis] if axis in found else fixed(size) for axis, size in enumerate(shape))
