"""Which hidden units of a net can be reordered without changing its function, read from the loss's traced program."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import JaxprEqn

from ..flow import COPIES, Flow, Program, body_of, scan_counts, shape_of
from . import trees
from .unit_ids import FIXED, Ties, fixed
from .unit_rules import CONSTANTS, DATA, WEIGHTS, Operand, followed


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
    reader.through(program, inputs + [Operand(tuple(map(fixed, shape)), DATA) for shape in shapes[weights:]])
    parts = list(reader.parts.values())
    units, groups = reader.ties.solved()
    is_free = np.arange(len(groups)) != units[FIXED]
    reasons = {
        int(group): reason
        for ids, reason, conditions in reader.ties.doubts[::-1]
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


_Fact = _Stored | Operand


class _Reader(Flow[_Fact]):
    def __init__(self) -> None:
        self.ties = Ties()
        self.parts: dict[object, Part] = {}

    def constant(self, variable: Any, value: Any) -> _Fact:
        shape = shape_of(variable)
        varies = [np.diff(next(trees.numbers(value)), axis=axis).any() for axis in range(len(shape))]
        axes = (self.ties.doubtful(size, CONSTANTS) if one else None for size, one in zip(shape, varies, strict=True))
        return Operand(tuple(axes), frozenset())

    def join(self, one: _Fact, other: _Fact) -> _Fact:
        one, other = self._computed(one), self._computed(other)
        axes = tuple(map(self.ties.tie, zip(one.axes, other.axes, strict=True)))
        is_same = all((old is None) == (new is None) for old, new in zip(one.axes, axes, strict=True))
        return one if is_same and other.sources <= one.sources else Operand(axes, one.sources | other.sources)

    def unstacked(self, fact: _Fact, length: int) -> _Fact:
        fact = self._computed(fact)
        self.ties.doubt(fact.axes[:1], "a loop goes through its units")
        if fact.sources == WEIGHTS and length > 1:
            self.ties.doubt(fact.axes[1:], "a stack of layers is changed as a whole before it is used")
        return Operand(fact.axes[1:], fact.sources)

    def stacked(self, fact: _Fact, length: int) -> _Fact:
        fact = self._computed(fact)
        return Operand((fixed(length), *fact.axes), fact.sources)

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
        return carry + [Operand((None,) * len(shape_of(one)), DATA | WEIGHTS) for one in equation.outvars[carried:]]

    def operation(self, equation: JaxprEqn, facts: Sequence[_Fact]) -> list[_Fact]:
        stored = facts[0] if len(facts) == 1 else None
        if isinstance(stored, _Stored) and (pieces := _rearranged(equation, stored.entries)) is not None:
            return [_Stored(stored.slot, piece) for piece in pieces]
        operands = list(map(self._computed, facts))
        sources = frozenset().union(*(one.sources for one in operands))
        return [Operand(axes, sources) for axes in followed(equation, operands, self.ties)]

    def _computed(self, fact: _Fact) -> Operand:
        """The same entries get the same numbers, however they were transposed."""
        if isinstance(fact, Operand):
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
        return Operand(tuple(map(numbers.get, range(entries.ndim))), WEIGHTS)

    def _add(self, name: object, part: Part) -> None:
        for other in self.parts.values():
            if other.slot == part.slot and np.isin(part.entries, other.entries, kind="table").any():
                self.ties.doubt(
                    [*part.axes, *other.axes], "it is used in two shapes, as with a penalty on a whole stack"
                )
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
