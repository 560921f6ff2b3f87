"""Which entries of a parameter make one filter: as stated, as the loss uses it, or as its tree suggests."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ..errors import LosslandError
from . import trees
from .layout_rules import Rule, Unsettled, declared_rule, rule_for
from .marks import is_trained
from .trees import Leaf, PyTree
from .uses import Strength, Use, Uses

Axes = Mapping[str, int | Sequence[int]]


@dataclass(frozen=True)
class Role:
    """How a leaf moves. There is one filter for each index of `filter_axes`; None holds the leaf still.

    There is one layer for each index of `stack_axes`.
    """

    leaf: Leaf
    reason: str
    filter_axes: tuple[int, ...] | None = None
    stack_axes: tuple[int, ...] = ()


def roles(
    params: PyTree, axes: Axes | None = None, freeze: str | Sequence[str] = (), uses: Uses | None = None
) -> list[Role]:
    """The role of every leaf, in JAX's order. `axes` and `freeze` are those of `random_directions`."""
    found, layout = trees.leaves(params), Layout(params, axes, uses)
    result = []
    for leaf, is_frozen in zip(found, trees.select(found, freeze), strict=True):
        if not leaf.is_float:
            result.append(Role(leaf, "not a float array"))
        elif leaf.tied_to is not None:
            result.append(Role(leaf, f"tied to {found[leaf.tied_to].path}"))
        elif not is_trained(leaf):
            result.append(Role(leaf, "running statistic or other state"))
        else:
            result.append(Role(leaf, "frozen") if is_frozen else layout.stated(leaf) or layout.read(leaf))
    return result


class Layout:
    """The roles of a tree's trained leaves. A loss without any layer, such as a sum of squares, says nothing."""

    def __init__(self, params: PyTree, axes: Axes | None, uses: Uses | None) -> None:
        leaves, self._axes = trees.numeric_leaves(params), axes or {}
        trees.select(trees.leaves(params), list(self._axes))
        self._trained = list(filter(is_trained, leaves))
        self._uses, self._also_meant = None, {}
        if uses is not None and uses.show_a_layer:
            self._uses = {leaf.names: uses.strongest.get(slot, []) for slot, leaf in enumerate(leaves)}
            self._also_meant = {leaf.names: uses.also_meant.get(slot, []) for slot, leaf in enumerate(leaves)}

    def stated(self, leaf: Leaf) -> Role | None:
        stated = [axes for pattern, axes in self._axes.items() if len(leaf.shape) > 1 and self._is_for(leaf, pattern)]
        return _stated(leaf, stated[-1]) if stated else None

    def _is_for(self, leaf: Leaf, pattern: str) -> bool:
        """A container or a wildcard stands for the weights in it. A stacked bias or scale moves only if named."""
        if not leaf.matches(pattern) or leaf.path.split("/")[-1] == pattern.split("/")[-1]:
            return leaf.matches(pattern)
        try:
            return self._read(leaf).filter_axes is not None
        except Unsettled:
            return True

    def read(self, leaf: Leaf) -> Role:
        try:
            return self._read(leaf)
        except Unsettled as doubt:
            ask = "Pass loss= and data=, so that they are read from the loss. Or give" if self._uses is None else "Give"
            raise LosslandError(
                f"cannot tell the filters of {leaf.path}, of shape {leaf.shape}: {doubt}. {ask} the axes that index "
                f"its output units and any stacked layers, as in axes={{{leaf.path!r}: 0}} for outputs first or -1 "
                f"for outputs last, or hold it still with freeze=[{leaf.path!r}]"
            ) from None

    def allowed(self, leaf: Leaf) -> list[Role] | None:
        """The roles that `axes` states, or that some use of the leaf has. None if the loss does not say."""
        stated = [role] if (role := self.stated(leaf)) else []
        uses = None if self._uses is None else self._uses[leaf.names]
        if uses is None or any(map(_is_doubt, uses)):
            return None
        return stated + [_from_use(leaf, use) for use in self._also_meant[leaf.names] + (uses or [_UNUSED])]

    def _read(self, leaf: Leaf) -> Role:
        if self._uses is None:
            return _from_rule(leaf, rule_for(leaf, self._trained))
        uses = self._uses[leaf.names] or [_UNUSED]
        doubts = [use.reason for use in uses if _is_doubt(use)]
        if len(readings := {use.filter_axes: None for use in uses if not _is_doubt(use)}) > 1:
            doubts.append(f"the loss uses it with filters along {' and along '.join(map(str, readings))}")
        if not doubts:
            return _from_use(leaf, min(uses, key=lambda use: (-len(use.stack_axes), use.reason)))
        if len(leaf.shape) < 2:
            return Role(leaf, "bias or scale")
        if rule := declared_rule(leaf):
            return _from_rule(leaf, rule)
        raise Unsettled(doubts[0])


_UNUSED = Use(Strength.BIAS, "in no layer of the loss")


def _is_doubt(use: Use) -> bool:
    return use.strength > Strength.BIAS and use.filter_axes is None


def _from_use(leaf: Leaf, use: Use) -> Role:
    return Role(leaf, use.reason, use.filter_axes, use.stack_axes)


def _from_rule(leaf: Leaf, rule: Rule) -> Role:
    if not rule.fan_in_axes:
        return Role(leaf, rule.reason)
    rank = len(leaf.shape)
    filter_axes = tuple(axis for axis in range(rank) if axis - rank not in rule.fan_in_axes)
    return Role(leaf, rule.reason, filter_axes, tuple(range(rank - rule.layer_rank)))


def _stated(leaf: Leaf, stated: int | Sequence[int]) -> Role:
    rank = len(leaf.shape)
    given = [stated] if isinstance(stated, int) else list(stated)
    if not all(-rank <= axis < rank for axis in given):
        raise LosslandError(f"axes {stated} do not fit {leaf.path}, of shape {leaf.shape}")
    filter_axes = tuple(sorted({axis % rank for axis in given}))
    if len(filter_axes) == rank and sum(size > 1 for size in leaf.shape) > 1:
        raise LosslandError(
            f"axes {stated} make each entry of {leaf.path}, of shape {leaf.shape}, a filter of its own; leave out the "
            "axes of its inputs: 0 is for outputs first, and -1 for outputs last"
        )
    stack_axes = tuple(axis for position, axis in enumerate(filter_axes[:-1]) if axis == position)
    return Role(leaf, "set by axes=", filter_axes, stack_axes)
