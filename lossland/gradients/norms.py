"""How large a gradient is, layer by layer."""

from collections import OrderedDict
from collections.abc import Sequence
from functools import reduce

import jax.numpy as jnp
from jax import Array

from ..params import trees
from ..params.layers import Groups, layers_of
from ..params.marks import is_trained
from ..params.trees import Leaf, PyTree


def gradient_norms(gradient: PyTree, groups: Groups | None = None) -> OrderedDict[str, Array]:
    """The Euclidean norm of each layer of a gradient pytree, by path. Works under `jit` and `vmap`.

    A layer is a container of arrays, such as a weight with its bias; a stack of layers gives one norm each.
    `groups` maps names to path patterns, to get one norm per group instead. What is not trained is left out.

    Layer 2 comes before layer 10, and groups come in their own order. JAX would sort a plain dict, but keeps this one.

    >>> list(ll.gradient_norms({"layer10": {"w": np.ones(4)}, "layer2": {"w": np.ones(4)}}))
    ['layer2', 'layer10']
    """
    layers = layers_of(list(filter(is_trained, trees.leaves(gradient))), groups)
    return OrderedDict((name, _norm(layer.leaves, len(layer.stack))) for name, layer in layers.items())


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
