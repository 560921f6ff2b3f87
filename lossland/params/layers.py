"""A tree's trained leaves, layer by layer."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from . import trees
from .layout_rules import Unsettled, rule_for
from .trees import Leaf

Groups = Mapping[str, str | Sequence[str]]


class Layer(NamedTuple):
    """`stack` is the shape of the leading axes that its leaves share, if they hold a stack of layers."""

    leaves: list[Leaf]
    stack: tuple[int, ...] = ()


def layers_of(trained: Sequence[Leaf], groups: Groups | None = None) -> dict[str, Layer]:
    """Each container of arrays in natural order, or else each group in its own."""
    if groups is not None:
        chosen = {name: zip(trained, trees.select(trained, patterns), strict=True) for name, patterns in groups.items()}
        return {name: Layer([leaf for leaf, is_in in pairs if is_in]) for name, pairs in chosen.items()}
    members: dict[str, list[Leaf]] = {}
    for leaf in trained:
        members.setdefault("/".join(leaf.names[:-1]) or leaf.path, []).append(leaf)
    return {name: Layer(members[name], _stack(members[name], trained)) for name in _in_natural_order(list(members))}


def _in_natural_order(paths: Sequence[str]) -> list[str]:
    """Numbers count upward. Words keep the tree's order, which for a module's fields is that of their definition."""
    first_seen: dict[tuple[str, ...], int] = {}

    def key(path: str) -> list[tuple[int, int]]:
        parts, places = re.findall(r"[0-9]+|[^0-9/]+|/", path), []
        for count, part in enumerate(parts, start=1):
            seen = first_seen.setdefault(tuple(parts[:count]), len(first_seen))
            places.append((0, int(part)) if part.isdecimal() else (1, seen))
        return places

    return sorted(paths, key=key)


def _stack(layer: Sequence[Leaf], everything: Sequence[Leaf]) -> tuple[int, ...]:
    try:
        ranks = [len(leaf.shape) - max(rule_for(leaf, everything).layer_rank, 1) for leaf in layer]
    except Unsettled:
        return ()
    stacks = {leaf.shape[: max(min(ranks), 0)] for leaf in layer}
    return stacks.pop() if len(stacks) == 1 else ()
