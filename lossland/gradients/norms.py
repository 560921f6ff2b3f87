"""How large a gradient is, layer by layer."""

from collections.abc import Mapping, Sequence
from functools import reduce

import jax.numpy as jnp
from jax import Array

from ..params import trees
from ..params.layout_rules import Unsettled, rule_for
from ..params.marks import is_trained
from ..params.trees import Leaf, PyTree


def gradient_norms(gradient: PyTree, groups: Mapping[str, str | Sequence[str]] | None = None) -> dict[str, Array]:
    """The Euclidean norm of each layer of a gradient pytree, by path. Works under `jit` and `vmap`.

    A layer is a container of arrays, such as a weight with its bias; a stack of layers gives one norm each.
    `groups` maps names to path patterns, to get one norm a group instead. What is not trained is left out.
    """
    found = list(filter(is_trained, trees.leaves(gradient)))
    if groups is not None:
        chosen = {name: trees.select(found, patterns) for name, patterns in groups.items()}
        return {name: _norm([a for a, b in zip(found, mask, strict=True) if b], 0) for name, mask in chosen.items()}
    layers: dict[str, list[Leaf]] = {}
    for leaf in found:
        layers.setdefault("/".join(leaf.names[:-1]) or leaf.path, []).append(leaf)
    return {name: _norm(members, _stack_rank(members, found)) for name, members in layers.items()}


def _stack_rank(layer: Sequence[Leaf], everything: Sequence[Leaf]) -> int:
    try:
        ranks = [len(leaf.shape) - max(rule_for(leaf, everything).layer_rank, 1) for leaf in layer]
    except Unsettled:
        return 0
    rank = max(min(ranks), 0)
    stacks = {leaf.shape[:rank] for leaf in layer}
    return rank if len(stacks) == 1 else 0


def _norm(members: Sequence[Leaf], stack_rank: int) -> Array:
    if not members:
        return jnp.zeros(())
    parts = [jnp.abs(trees.widen(jnp.asarray(leaf.value))) for leaf in members]
    within = [tuple(range(stack_rank, part.ndim)) for part in parts]
    # Scaled first: the squares of a vanishing or exploding gradient leave the range of a float.
    largest = reduce(jnp.maximum, [part.max(axes, initial=0) for part, axes in zip(parts, within, strict=True)])
    scale = jnp.where(largest > 0, largest, 1)
    squares = [((part / jnp.expand_dims(scale, axes)) ** 2).sum(axes) for part, axes in zip(parts, within, strict=True)]
    return largest * jnp.sqrt(sum(squares))
