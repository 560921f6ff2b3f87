"""Which entries of a parameter make one filter, read from the tree that holds it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rich.table import Table
from rich.text import Text

from ..errors import LosslandError
from . import trees
from .layout_rules import Rule, Unsettled, rule_for
from .trees import Leaf, PyTree

Axes = Mapping[str, int | Sequence[int]]
_STATISTIC_NAME = re.compile(r"(running|moving)_(mean|var|variance)")


@dataclass(frozen=True)
class Role:
    """How a leaf moves. There is one filter for each index of `filter_axes`; None holds the leaf still."""

    leaf: Leaf
    filter_axes: tuple[int, ...] | None
    stack_rank: int
    reason: str


def is_statistic(leaf: Leaf) -> bool:
    """Whether the tree marks this leaf as state that is not trained, such as a running mean."""
    if {"batch_stats", "cache"} & set(leaf.names) or _STATISTIC_NAME.fullmatch(leaf.path.split("/")[-1]):
        return True
    return any(
        trees.derives_from(owner, "equinox", "State", "StateIndex")
        or trees.derives_from(owner, "lossland", "Statistics")
        or (trees.derives_from(owner, "flax", "Variable") and not trees.derives_from(owner, "flax", "Param"))
        for owner in leaf.owners
    )


def roles(params: PyTree, axes: Axes | None = None, freeze: str | Sequence[str] = ()) -> list[Role]:
    """The role of every leaf, in JAX's order. `axes` and `freeze` are those of `random_directions`."""
    found, axes = trees.leaves(params), axes or {}
    frozen = trees.select(found, freeze)
    trees.select(found, list(axes))
    trained = [leaf for leaf in found if leaf.is_float and not is_statistic(leaf)]
    result = []
    for leaf, is_frozen in zip(found, frozen, strict=True):
        stated = [value for pattern, value in axes.items() if _states_axes_of(leaf, pattern, trained)]
        if not leaf.is_float:
            result.append(Role(leaf, None, 0, "not a float array"))
        elif is_statistic(leaf):
            result.append(Role(leaf, None, 0, "running statistic"))
        elif is_frozen:
            result.append(Role(leaf, None, 0, "frozen"))
        elif stated and len(leaf.shape) > 1:
            result.append(_stated(leaf, stated[-1]))
        else:
            result.append(_inferred(leaf, trained))
    return result


def _states_axes_of(leaf: Leaf, pattern: str, trained: Sequence[Leaf]) -> bool:
    """A container or a wildcard stands for the weights in it. A stacked bias or scale moves only if named."""
    if not leaf.matches(pattern) or leaf.path.split("/")[-1] == pattern.split("/")[-1]:
        return leaf.matches(pattern)
    try:
        return bool(rule_for(leaf, trained).fan_in_axes)
    except Unsettled:
        return True


def _stated(leaf: Leaf, stated: int | Sequence[int]) -> Role:
    rank = len(leaf.shape)
    given = [stated] if isinstance(stated, int) else list(stated)
    if not all(-rank <= axis < rank for axis in given):
        raise LosslandError(f"axes {stated} do not fit {leaf.path}, of shape {leaf.shape}")
    filter_axes = tuple(sorted({axis % rank for axis in given}))
    stack_rank = sum(axis == position for position, axis in enumerate(filter_axes[:-1]))
    return Role(leaf, filter_axes, stack_rank, "set by axes=")


def _inferred(leaf: Leaf, trained: Sequence[Leaf]) -> Role:
    try:
        rule: Rule = rule_for(leaf, trained)
    except Unsettled as doubt:
        raise LosslandError(
            f"cannot tell the filters of {leaf.path}, of shape {leaf.shape}: {doubt}. Give the axes that index "
            f"its output units and any stacked layers, as in axes={{{leaf.path!r}: (0, -1)}}, "
            f"or hold it still with freeze=[{leaf.path!r}]"
        ) from None
    if not rule.fan_in_axes:
        return Role(leaf, None, 0, rule.reason)
    rank = len(leaf.shape)
    filter_axes = tuple(axis for axis in range(rank) if axis - rank not in rule.fan_in_axes)
    return Role(leaf, filter_axes, rank - rule.layer_rank, rule.reason)


def direction_table(params: PyTree, *, axes: Axes | None = None, freeze: str | Sequence[str] = ()) -> Table:
    """What `random_directions` would move, and how. Show it with `rich.print`."""
    table = Table("parameter", "shape", "one filter per index of", "why")
    for role in roles(params, axes, freeze):
        if trees.is_numeric(role.leaf):
            moves = "held still" if role.filter_axes is None else f"axes {role.filter_axes}"
            table.add_row(Text(role.leaf.path), str(role.leaf.shape), moves, role.reason)
    return table
