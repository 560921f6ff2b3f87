"""What a loss does with each weight, read from its traced program.

A weight is followed through casts, reshapes, slices, loops and arithmetic with other weights, until it meets the
signal. The axes that are summed over there are its fan-in, and each index of the others is a filter.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any, NamedTuple

from jax.extend.core import JaxprEqn

from ..flow import CALLS, COPIES, ELEMENTWISE, REDUCTIONS, Flow, Program, body_of, names, shape_of
from . import trails
from .trails import NOTHING, Trail, along

_UNIT = frozenset({0})
_ADDITIONS = names("add add_any concatenate dynamic_update_slice stack sub")
_KEEP_A_WEIGHT = COPIES | _ADDITIONS | names("complex conj div mul neg select_n")
_ROOTS = names("log pow rsqrt sqrt")


class Strength(IntEnum):
    """A leaf's strongest uses decide its layout."""

    ALSO_MEANT = -1
    BIAS = 0
    UNFOLLOWED = 1
    TABLE = 2
    WITH_CONSTANTS = 3
    WITH_DATA = 4


class Use(NamedTuple):
    """`filter_axes` is None if the leaf has no filters here, or none that whole axes index."""

    strength: Strength
    reason: str
    filter_axes: tuple[int, ...] | None = None
    stack_axes: tuple[int, ...] = ()


class Uses(NamedTuple):
    """The strongest uses of each weight that has any, and the untrained weights whose root or logarithm is taken.

    `also_meant` has readings that are not chosen, but that the loss does not contradict.
    """

    strongest: dict[int, list[Use]]
    variances: frozenset[int]
    also_meant: dict[int, list[Use]]

    @property
    def show_a_layer(self) -> bool:
        return any(uses[0].strength > Strength.BIAS for uses in self.strongest.values())


def read_uses(program: Program, trained: Sequence[bool]) -> Uses:
    """The program takes a list of weights, by which the result is indexed, and then the batch."""
    shapes = [shape_of(variable) for variable in body_of(program).invars]
    inputs = [_Array(source=_Source.DATA, units=trails.blank(len(shape))) for shape in shapes]
    for slot, is_trained in enumerate(trained):
        view = _View(slot, tuple(frozenset({axis}) for axis in range(len(shapes[slot]))))
        inputs[slot] = _Array(frozenset({view})) if is_trained else _Array(untrained=frozenset({slot}))
    reader = _Reader(shapes)
    reader.through(program, inputs)
    strongest = {
        slot: [use for use in uses if use.strength == max(one.strength for one in uses)]
        for slot, uses in reader.uses.items()
    }
    others = {slot: [use for use in uses if use.strength == Strength.ALSO_MEANT] for slot, uses in reader.uses.items()}
    return Uses(strongest, frozenset(reader.variances), others)


class _Source(IntEnum):
    """Whether an array is a signal, and from where. Without data, layers are applied to constants."""

    NONE = 0
    CONSTANTS = 1
    DATA = 2


class _View(NamedTuple):
    """A weight as part of an array. `links` are its axes that were summed with other weights', and those weights.

    `is_low_rank` says that the last such sum was over fewer entries than either factor has otherwise.
    """

    slot: int
    trail: Trail
    links: frozenset[tuple[frozenset[int], frozenset[int]]] = frozenset()
    is_low_rank: bool = False


@dataclass(frozen=True)
class _Array:
    """`units` marks the axes of a signal that a layer made, as against the example's own. None if not known.

    `scales` are the matrices that the signal was multiplied by in the last step.
    """

    views: frozenset[_View] = frozenset()
    source: _Source = _Source.NONE
    units: Trail | None = None
    untrained: frozenset[int] = NOTHING
    scales: frozenset[_View] = frozenset()
    is_one_hot: bool = False


class _Reader(Flow[_Array]):
    calls = CALLS | {"shard_map"}

    def __init__(self, shapes: Sequence[tuple[int, ...]]) -> None:
        self._shapes, self._backward = shapes, False
        self.uses: dict[int, dict[Use, None]] = defaultdict(dict)
        self.variances: set[int] = set()

    def constant(self, variable: Any, value: Any) -> _Array:
        return _Array()

    def join(self, one: _Array, other: _Array) -> _Array:
        source, signals = max(one.source, other.source), [array for array in (one, other) if array.source]
        views = one.views | other.views if all(array.views for array in signals) else frozenset()
        return _Array(views, source, _merged_units([array.units for array in signals]), one.untrained | other.untrained)

    def unstacked(self, fact: _Array, length: int) -> _Array:
        views = frozenset(view._replace(trail=view.trail[1:]) for view in fact.views)
        return replace(fact, views=views, units=fact.units and fact.units[1:])

    def stacked(self, fact: _Array, length: int) -> _Array:
        views = frozenset(view._replace(trail=(NOTHING, *view.trail)) for view in fact.views)
        return replace(fact, views=views, units=None if fact.units is None else (NOTHING, *fact.units))

    def results(self, equation: JaxprEqn, facts: Sequence[_Array]) -> list[_Array]:
        """A gradient inside the loss, as in a PINN, uses each weight again with its axes exchanged."""
        outside = self._backward
        self._backward = outside or "transpose(" in str(equation.source_info.name_stack)
        found = super().results(equation, facts)
        self._backward = outside
        return found

    def operation(self, equation: JaxprEqn, facts: Sequence[_Array]) -> list[_Array]:
        name = equation.primitive.name
        if name in _ROOTS:
            self.variances |= facts[0].untrained
        if name in ("dot_general", "conv_general_dilated") and any(fact.views for fact in facts):
            return [self._product(equation, facts)]
        if name in ("gather", "dynamic_slice") and facts[0].views:
            return [self._lookup(equation, facts)]
        if name in REDUCTIONS and (facts[0].views or facts[0].scales):
            return [self._reduction(equation, facts[0])]
        if name == "optimization_barrier":
            return list(facts)
        results = [self._carried(equation, facts, result) for result in range(len(equation.outvars))]
        if name == "eq" or (name in COPIES and facts[0].is_one_hot):
            return [replace(results[0], views=frozenset(), is_one_hot=bool(results[0].source))]
        if name not in ELEMENTWISE | _ADDITIONS:
            return results
        return [self._as_signal(equation, results[0]) or self._met(equation, facts, results[0])]

    def _as_signal(self, equation: JaxprEqn, result: _Array) -> _Array | None:
        """A product of weights that gets a bias or an activation was a layer on a learned input, such as a query."""
        name, shape = equation.primitive.name, shape_of(equation.outvars[0])
        if result.source or not any(view.links for view in result.views):
            return None
        biases = [view for view in result.views if name == "add" and _copies(view, shape) > 1]
        if name in _KEEP_A_WEIGHT and not biases:
            return None
        for bias in biases:
            self._note(bias, Strength.BIAS, "bias")
        along_biases = {axis for bias in biases for axis in self._spanned(bias, shape)}
        units = tuple(_UNIT if axis in along_biases else NOTHING for axis in range(len(shape)))
        return _Array(source=_Source.CONSTANTS, units=units if biases else None)

    def _note(self, view: _View, strength: Strength, reason: str) -> None:
        if not self._backward:
            self.uses[view.slot][Use(strength, reason)] = None

    def _note_filters(
        self, view: _View, fan_in: frozenset[int], strength: Strength, reason: str, stack: frozenset[int] = NOTHING
    ) -> None:
        if not self._backward:
            filter_axes = tuple(axis for axis in range(len(self._shapes[view.slot])) if axis not in fan_in)
            self.uses[view.slot][Use(strength, reason, filter_axes, tuple(sorted(stack - fan_in)))] = None

    def _spanned(self, view: _View, shape: Sequence[int]) -> list[int]:
        """The array's axes along which the weight varies."""
        sizes = self._shapes[view.slot]
        return [axis for axis, held in enumerate(view.trail) if shape[axis] > 1 and any(sizes[one] > 1 for one in held)]

    def _carried(self, equation: JaxprEqn, facts: Sequence[_Array], result: int = 0) -> _Array:
        """The operands' views and units, on the axes of a result."""
        views, units = set(), []
        for operand, fact in enumerate(facts):
            for view in fact.views:
                if (trail := trails.moved(equation, operand, view.trail, result)) is None:
                    self._note(view, Strength.UNFOLLOWED, f"it goes through {equation.primitive.name}")
                else:
                    views.add(view._replace(trail=trail))
            if fact.source:
                units.append(_moved_units(equation, operand, fact.units, result))
        source = max((fact.source for fact in facts), default=_Source.NONE)
        untrained = NOTHING if source else NOTHING.union(*(fact.untrained for fact in facts))
        return _Array(frozenset(views), source, _merged_units(units), untrained)

    def _met(self, equation: JaxprEqn, facts: Sequence[_Array], result: _Array) -> _Array:
        """Weights that are added to a signal, or scale it, end there. A matrix that spreads it may yet be summed."""
        shape = shape_of(equation.outvars[0])
        signals = [shape_of(one) for one, fact in zip(equation.invars, facts, strict=True) if fact.source]
        if not result.views or not signals or (len(signals) == 1 and all(f.source for f in facts if f.views)):
            return result
        if result.source == _Source.CONSTANTS and all(math.prod(one) == 1 for one in signals):
            # One number that was computed from the weights, as a spectral norm is.
            return _Array(result.views)
        kept, scaled = set(), set()
        for view in result.views:
            axes = self._spanned(view, shape)
            if equation.primitive.name in _ADDITIONS:
                self._added(view, axes, result.units)
                continue
            self._note(view, Strength.BIAS, "scale")
            scaled.update(axes)
            if len(axes) > 1 and any(all(not one or one[axis] == 1 for one in signals) for axis in axes):
                kept.add(view)
        units = result.units and tuple(_UNIT if axis in scaled else held for axis, held in enumerate(result.units))
        matrices = (view for view in result.views if len(self._spanned(view, shape)) > 1)
        scales = frozenset(matrices if equation.primitive.name == "mul" else ())
        return _Array(frozenset(kept), result.source, units, scales=scales)

    def _added(self, view: _View, axes: Sequence[int], units: Trail | None) -> None:
        """A bias lies along a layer's units. A table, as of positions, also lies along an axis of the example."""
        if len(axes) > 1 and units is None:
            self._note(view, Strength.UNFOLLOWED, "it may be a bias or a table of positions")
        elif len(axes) > 1 and units and not all(units[axis] for axis in axes):
            features = [axis for axis in axes if units[axis]] or axes[-1:]
            self._note_filters(view, along(view.trail, features), Strength.TABLE, "table, added row by row")
        else:
            self._note(view, Strength.BIAS, "bias")

    def _product(self, equation: JaxprEqn, facts: Sequence[_Array]) -> _Array:
        shapes = [shape_of(variable) for variable in equation.invars]
        summed, shared = _summed_and_shared(equation)
        is_dot = equation.primitive.name == "dot_general"
        copies = [min((_copies(v, s) for v in f.views), default=0) for f, s in zip(facts, shapes, strict=True)]
        if is_dot and min(copies) == max(copies) and not any(fact.source for fact in facts):
            return self._factors(equation, facts)
        source = max(_Source.CONSTANTS, *(fact.source for fact in facts))
        units = [_moved_units(equation, side, fact.units) for side, fact in enumerate(facts) if fact.source]
        for side, (fact, other) in enumerate(zip(facts, facts[::-1], strict=True)):
            # Of two weights, the one that was copied for each example is the input, such as a learned query.
            is_input = fact.source or copies[side] > copies[1 - side] or not (is_dot or side)
            if other.views and not other.source and is_input:
                for view in fact.views:
                    if len(self._spanned(view, shapes[side])) > 1 and not fact.source:
                        self._note_filters(view, along(view.trail, summed[side]), Strength.TABLE, "learned input")
            elif other.is_one_hot and len(shapes[side]) == 2 and len(summed[side]) == 1:
                for view in fact.views:
                    self._note_filters(view, view.trail[1 - summed[side][0]], Strength.WITH_DATA, "one-hot embedding")
                    self._note_filters(view, view.trail[summed[side][0]], Strength.ALSO_MEANT, "matrix product")
                units.append(_moved_units(equation, side, (_UNIT,) * 2))
            elif fact.views:
                strength = Strength.WITH_DATA if other.source == _Source.DATA else Strength.WITH_CONSTANTS
                reason = "matrix product" if is_dot else "convolution"
                self._layer(fact.views, shapes[side], summed[side], shared[side], strength, reason)
                units.append(_moved_units(equation, side, (_UNIT,) * len(shapes[side])))
        return _Array(source=source, units=_merged_units(units))

    def _layer(
        self,
        views: frozenset[_View],
        shape: tuple[int, ...],
        summed: Sequence[int],
        shared: Sequence[int],
        strength: Strength,
        reason: str,
    ) -> None:
        """These views are summed with a signal. Those that were broadcast to fit the others are their gains."""
        fewest = min(_copies(view, shape) for view in views)
        fan_ins = {view: along(view.trail, summed) for view in views if _copies(view, shape) == fewest}
        fan_ins = _with_linked({view: axes for view, axes in fan_ins.items() if axes}, views)
        is_update = any(not view.links for view in fan_ins)
        for view in views:
            own = [axis for axis in self._spanned(view, shape) if axis not in summed]
            if view not in fan_ins:
                self._note(view, Strength.BIAS, "bias or scale")
            elif view.links and along(view.trail, summed) and not (view.is_low_rank or is_update):
                self._note(view, strength, "it may be a factor of a weight, or a layer on a learned input")
            elif fan_ins[view] & along(view.trail, own):
                self._note(view, strength, "only a part of one of its axes is summed over")
            else:
                seen = along(view.trail, [axis for axis in own if axis not in shared]).union(*dict(view.links))
                stack = frozenset(axis for axis, size in enumerate(self._shapes[view.slot]) if size > 1) - seen
                self._note_filters(view, fan_ins[view], strength, reason, stack)

    def _factors(self, equation: JaxprEqn, facts: Sequence[_Array]) -> _Array:
        """A product of weights alone is a weight, as in a low-rank update."""
        summed = _summed_and_shared(equation)[0]
        slots = [frozenset(v.slot for v in f.views if along(v.trail, a)) for f, a in zip(facts, summed, strict=True)]
        shapes = [shape_of(variable) for variable in equation.invars]
        rank = math.prod(shapes[0][axis] for axis in summed[0])
        others = [math.prod(shape) // max(rank, 1) for shape in shapes]
        linked, is_low_rank = [], rank <= min(others) and rank < max(others)
        for side, fact in enumerate(facts):
            views = set()
            for view in fact.views:
                axes, partners = along(view.trail, summed[side]), slots[1 - side] - {view.slot}
                if axes and partners and not view.links and len(self._shapes[view.slot]) > 1:
                    self._note_filters(view, axes, Strength.WITH_CONSTANTS, "product with another weight")
                factor = view._replace(links=view.links | {(axes, partners)}, is_low_rank=is_low_rank)
                views.add(factor if axes else view)
            linked.append(_Array(frozenset(views)))
        return self._carried(equation, linked) if shape_of(equation.outvars[0]) else _Array()

    def _lookup(self, equation: JaxprEqn, facts: Sequence[_Array]) -> _Array:
        """An embedding has a filter for each row that can be looked up. One fixed row is a layer of a stack."""
        shape, sizes = shape_of(equation.invars[0]), equation.params["slice_sizes"]
        source = max(fact.source for fact in facts[1:]) if facts[1:] else _Source.NONE
        if equation.primitive.name == "gather":
            several = source or math.prod(shape_of(equation.invars[1])[:-1]) > 1
            indexed = equation.params["dimension_numbers"].start_index_map if several else ()
        else:
            indexed = [axis for axis, fact in enumerate(facts[1:]) if fact.source]
        rows = [axis for axis in indexed if sizes[axis] == 1 < shape[axis]]
        result = self._carried(equation, facts[:1])
        if facts[0].source or not rows:
            return result
        features = [axis for axis, size in enumerate(sizes) if axis not in rows and (size > 1 or shape[axis] == 1)]
        # What is left of more axes may be a whole layer, as when an expert is chosen.
        is_embedding = bool(source) and sum(sizes[axis] > 1 for axis in features) < 2
        views, strength = facts[0].views, Strength.WITH_DATA if is_embedding else Strength.WITH_CONSTANTS
        looked_up = {view: along(view.trail, features) for view in views if along(view.trail, rows)}
        for view, fan_in in _with_linked(looked_up, views).items():
            if fan_in := fan_in or NOTHING.union(*dict(view.links)):
                self._note_filters(view, fan_in, strength, "embedding")
            elif len(self._shapes[view.slot]) > 1:
                self._note(view, Strength.UNFOLLOWED, "its entries are looked up one by one")
        if source:
            units = trails.moved(equation, 0, (_UNIT,) * len(shape))
            return _Array(frozenset() if is_embedding else result.views, source, units)
        # Rows in a fixed order are the same weight, rearranged.
        taken = [axis for axis, held in enumerate(trails.moved(equation, 0, (_UNIT,) * len(shape)) or ()) if not held]
        return _Array(frozenset(_with_rows(equation, view, rows, taken) for view in views))

    def _reduction(self, equation: JaxprEqn, fact: _Array) -> _Array:
        """A sum over a matrix that scales a signal is a layer written out. A norm of weights is just a number."""
        shape, axes = shape_of(equation.invars[0]), equation.params["axes"]
        reduced = frozenset(view for view in fact.views | fact.scales if along(view.trail, axes))
        layers = frozenset(view for view in reduced if set(self._spanned(view, shape)) - set(axes))
        if fact.source and layers and equation.primitive.name == "reduce_sum":
            self._layer(layers, shape, axes, (), Strength.TABLE, "sum of products")
        return self._carried(equation, [replace(fact, views=fact.views - reduced)])


def _copies(view: _View, shape: Sequence[int]) -> int:
    """How often the array repeats the weight. A factor of a product has a part in all of it."""
    return 1 if view.links else math.prod(size for size, held in zip(shape, view.trail, strict=True) if not held)


def _with_linked(fan_ins: dict[_View, frozenset[int]], views: frozenset[_View]) -> dict[_View, frozenset[int]]:
    """In a product of weights, each further factor's fan-in faces the factor before it."""
    reached = {view.slot for view in fan_ins}
    further = {view: axes for view in views - fan_ins.keys() for axes, partners in view.links if partners & reached}
    return _with_linked(fan_ins | further, views) if further else fan_ins


def _with_rows(gather: JaxprEqn, view: _View, rows: Sequence[int], taken: Sequence[int]) -> _View:
    trail = trails.moved(gather, 0, view.trail) or ()
    return view._replace(trail=tuple(along(view.trail, rows) if i in taken else held for i, held in enumerate(trail)))


def _summed_and_shared(equation: JaxprEqn) -> tuple[Sequence[Sequence[int]], Sequence[Sequence[int]]]:
    """For each operand of a product: the axes that are summed over, and those that it shares with the other."""
    numbers = equation.params["dimension_numbers"]
    if equation.primitive.name == "dot_general":
        return numbers
    return (numbers.lhs_spec[1:], numbers.rhs_spec[1:]), ((), ())


def _moved_units(equation: JaxprEqn, operand: int, units: Trail | None, result: int = 0) -> Trail | None:
    rank = len(shape_of(equation.outvars[result]))
    if equation.primitive.name == "conv_general_dilated":
        features = equation.params["dimension_numbers"].out_spec[1]
        return tuple(_UNIT if axis == features else NOTHING for axis in range(rank))
    if units is None:
        return None
    if (moved := trails.moved(equation, operand, units, result)) is not None:
        return moved
    # Pooling, sorting, transforms and the like keep their axes. Indices make none of a layer's.
    return units if len(units) == rank else None if any(units) else trails.blank(rank)


def _merged_units(found: Sequence[Trail | None]) -> Trail | None:
    known = [units for units in found if units is not None]
    return trails.merged(known) if known and len(known) == len(found) else None
