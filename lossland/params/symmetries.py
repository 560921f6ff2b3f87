"""Which hidden units of a net can be reordered without changing its function, read from the loss's traced program."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import JaxprEqn

from ..flow import COPIES, Flow, Program, body_of, scan_counts, shape_of
from . import trees
from .unit_ids import FIXED, Ids, Ties, fixed, may_move
from .unit_rules import Axes, Lost, followed


class Part(NamedTuple):
    """A leaf, or one layer of a stacked leaf. `entries` are its flat indices there, and `axes` its units' numbers."""

    slot: int
    entries: np.ndarray
    axes: tuple[np.ndarray, ...]


class Member(NamedTuple):
    """Where a group's units lie: along this axis of this part, each at one row of `positions`."""

    part: int
    axis: int
    positions: np.ndarray


class Symmetries(NamedTuple):
    """The units of a group can take any order. `doubts` says, by slot, why some of a leaf's units are in none."""

    parts: list[Part]
    groups: list[list[Member]]
    doubts: dict[int, str]


def read_symmetries(program: Program, weights: int) -> Symmetries:
    """The program takes so many weights, and then the batch."""
    reader, shapes = _Reader(), [shape_of(variable) for variable in body_of(program).invars]
    inputs: list[_Fact] = [
        _Stored(slot, np.arange(math.prod(shape)).reshape(shape)) for slot, shape in enumerate(shapes[:weights])
    ]
    reader.through(program, inputs + [_Computed(tuple(map(fixed, shape)), True) for shape in shapes[weights:]])
    parts = list(reader.parts.values())
    units, groups = reader.ties.solved()
    is_free = np.arange(len(groups)) != units[FIXED]
    reasons = {
        int(group): reason
        for ids, reason, conditions in reader.doubts[::-1]
        if all(is_free[units[one]].any() for one in conditions)
        for group in groups[units[ids][is_free[units[ids]]]]
    }
    members: dict[int, list[Member]] = {}
    doubts = {}
    for index, part in enumerate(parts):
        for axis, ids in enumerate(part.axes):
            for group, positions in _by_group(units[ids], groups, is_free):
                if group in reasons:
                    doubts[part.slot] = reasons[group]
                elif len(positions) > 1:
                    members.setdefault(group, []).append(Member(index, axis, positions))
    return Symmetries(parts, list(members.values()), doubts)


def _by_group(along: np.ndarray, groups: np.ndarray, is_free: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Each group on an axis that has these units, with a row of positions for each of its units."""
    order = np.argsort(along, kind="stable")
    order = order[is_free[along[order]]]
    for group in np.unique(groups[along[order]]):
        own = order[groups[along[order]] == group]
        yield int(group), own.reshape(len(np.unique(along[own])), -1)


@dataclass(frozen=True, eq=False)
class _Stored:
    """Entries of a leaf that have only been rearranged. So each layer of a stack can get numbers of its own."""

    slot: int
    entries: np.ndarray


@dataclass(frozen=True, eq=False)
class _Computed:
    axes: Axes
    has_data: bool


_Fact = _Stored | _Computed


class _Doubt(NamedTuple):
    """It counts only if each of the `conditions` holds some unit that is not fixed."""

    ids: np.ndarray
    reason: str
    conditions: Sequence[np.ndarray] = ()


class _Reader(Flow[_Fact]):
    def __init__(self) -> None:
        self.ties, self.doubts = Ties(), list[_Doubt]()
        self.parts: dict[object, Part] = {}

    def constant(self, variable: Any, value: Any) -> _Fact:
        array = next(trees.numbers(value)) if shape_of(variable) else None
        sizes = enumerate(shape_of(variable))
        return _Computed(tuple(fixed(size) if np.diff(array, axis=axis).any() else None for axis, size in sizes), False)  # type: ignore[arg-type]

    def join(self, one: _Fact, other: _Fact) -> _Fact:
        one, other = self._computed(one), self._computed(other)
        axes = tuple(map(self.ties.tie, zip(one.axes, other.axes, strict=True)))
        is_same = all((old is None) == (new is None) for old, new in zip(one.axes, axes, strict=True))
        has_data = one.has_data or other.has_data
        return one if is_same and has_data == one.has_data else _Computed(axes, has_data)

    def unstacked(self, fact: _Fact, length: int) -> _Fact:
        fact = self._computed(fact)
        self.ties.fix(fact.axes[0])
        if not fact.has_data and length > 1:
            self._doubt(fact.axes[1:], "a stack of layers is changed as a whole before it is used")
        return _Computed(fact.axes[1:], fact.has_data)

    def stacked(self, fact: _Fact, length: int) -> _Fact:
        fact = self._computed(fact)
        return _Computed((fixed(length), *fact.axes), fact.has_data)

    def _scan(self, equation: JaxprEqn, facts: Sequence[_Fact]) -> list[_Fact]:
        """Turn by turn, if it goes through a stack of layers."""
        (held, carried), length = scan_counts(equation), equation.params["length"]
        carry, stacks = list(facts[held : held + carried]), facts[held + carried :]
        if not any(isinstance(stack, _Stored) for stack in stacks):
            return super()._scan(equation, facts)
        for turn in range(length)[:: -1 if equation.params["reverse"] else 1]:
            rows = [
                _Stored(one.slot, one.entries[turn, ...]) if isinstance(one, _Stored) else self.unstacked(one, length)
                for one in stacks
            ]
            carry = self.through(equation.params["jaxpr"], [*facts[:held], *carry, *rows])[:carried]
        # A loss seldom reads what each layer gives out. If it does, the check of the function has the last word.
        return carry + [_Computed((None,) * len(shape_of(one)), True) for one in equation.outvars[carried:]]

    def operation(self, equation: JaxprEqn, facts: Sequence[_Fact]) -> list[_Fact]:
        stored = facts[0] if len(facts) == 1 else None
        if isinstance(stored, _Stored) and (pieces := _rearranged(equation, stored.entries)) is not None:
            return [_Stored(stored.slot, piece) for piece in pieces]
        operands = list(map(self._computed, facts))
        axes, has_data = [one.axes for one in operands], [one.has_data for one in operands]
        try:
            found = followed(equation, axes, has_data, self.ties)
        except Lost as lost:
            found = [tuple(map(self.ties.fresh, shape_of(one))) for one in equation.outvars]
            self._doubt([ids for array in (*axes, *found) for ids in array], str(lost))
        if equation.primitive.name == "dot_general":
            self._doubt_heads(equation, axes)
        return [_Computed(one, any(has_data)) for one in found]

    def _doubt(self, axes: Sequence[Ids], reason: str, conditions: Sequence[Ids] = ()) -> None:
        given = [ids for ids in conditions if ids is not None]
        self.doubts += [_Doubt(ids, reason, given) for ids in axes if ids is not None and may_move(ids)]

    def _doubt_heads(self, product: JaxprEqn, axes: Sequence[Axes]) -> None:
        """Each head's units could take an order of their own, and one order for all of them would miss that."""
        for operand, shared in zip(axes, product.params["dimension_numbers"][1], strict=True):
            inner = [ids for axis, ids in enumerate(operand) if axis not in shared and may_move(ids)]
            for outer in [operand[axis] for axis in shared if may_move(operand[axis])]:
                for ids in inner:
                    self._doubt([outer, ids], "its units are split into heads", [outer, ids])

    def _computed(self, fact: _Fact) -> _Computed:
        """The same entries get the same numbers, however they were transposed."""
        if isinstance(fact, _Computed):
            return fact
        entries = fact.entries
        long = [axis for axis, size in enumerate(entries.shape) if size != 1]
        long.sort(key=lambda axis: -entries.strides[axis])
        others = [axis for axis in range(entries.ndim) if axis not in long]
        plain = entries.transpose(long + others).squeeze(tuple(range(len(long), entries.ndim)))
        name = fact.slot, plain.shape, trees.digest(plain)
        if name not in self.parts:
            self._add(name, Part(fact.slot, plain, tuple(map(self.ties.fresh, plain.shape))))
        numbers = dict(zip(long, self.parts[name].axes, strict=True))
        return _Computed(tuple(map(numbers.get, range(entries.ndim))), False)

    def _add(self, name: object, part: Part) -> None:
        for other in self.parts.values():
            if other.slot == part.slot and np.isin(part.entries, other.entries, kind="table").any():
                self._doubt([*part.axes, *other.axes], "it is used in two shapes, as with a penalty on a whole stack")
        for ids in part.axes:
            self.ties.set_apart(ids)
        self.parts[name] = part


def _rearranged(equation: JaxprEqn, entries: np.ndarray) -> Sequence[np.ndarray] | None:
    """None unless the operation keeps all entries, or takes single layers from a stack."""
    name, params, shapes = equation.primitive.name, equation.params, [shape_of(one) for one in equation.outvars]
    if name in COPIES:
        return [entries]
    if name == "transpose":
        return [entries.transpose(params["permutation"])]
    if name in ("squeeze", "reshape", "broadcast_in_dim") and math.prod(shapes[0]) == entries.size:
        return None if params.get("dimensions") and name == "reshape" else [entries.reshape(shapes[0])]
    if name == "unstack":
        return [np.asarray(layer) for layer in np.moveaxis(entries, params["axis"], 0)]
    if name == "slice" and all(new in (1, old) for old, new in zip(entries.shape, shapes[0], strict=True)):
        return [
            entries[tuple(slice(at, at + size) for at, size in zip(params["start_indices"], shapes[0], strict=True))]
        ]
    return None
