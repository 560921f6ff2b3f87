"""Random directions in parameter space."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
from jax import Array

from ..errors import LosslandError, check_at_least, check_choice
from ..params import trees
from ..params.layout import Axes, Role, roles
from ..params.trees import PyTree

Normalisation = Literal["filter", "layer", "weight", "none"]


def random_directions(
    key: Array,
    params: PyTree,
    n: int = 2,
    *,
    norm: Normalisation = "filter",
    axes: Axes | None = None,
    freeze: str | Sequence[str] = (),
) -> tuple[PyTree, ...]:
    """`n` independent Gaussian directions, each a pytree like `params` (Li et al. 2018).

    "filter" scales each filter d to `d * |w| / |d|`, where w is the same filter of `params`, so that a
    dead filter gets zeros. "layer" does so for each layer's whole weight, "weight" multiplies by the
    weights entry by entry, and "none" leaves N(0, 1). Biases, normalisation parameters and running
    statistics get zeros. The directions are not orthogonalised.

    `axes` maps path patterns to the axes that index filters, for a layout that the tree does not settle;
    `freeze` lists path patterns to hold still. `direction_table` shows the outcome.
    """
    check_choice("norm", norm, get_args(Normalisation))
    check_at_least(1, n=n)
    found = roles(params, axes, freeze)
    if all(role.filter_axes is None for role in found):
        raise LosslandError("no parameter would move: only weights of rank 2 or more get a random direction")
    structure = jax.tree.structure(params)
    return tuple(
        jax.tree.unflatten(
            structure, [_direction(direction_key, index, role, norm) for index, role in enumerate(found)]
        )
        for direction_key in (jax.random.fold_in(key, count) for count in range(n))
    )


def still(leaf: trees.Leaf) -> Any:
    """A leaf's part in a direction that does not move it: zeros, or itself if it is not a number."""
    if trees.is_array(leaf.value) and jnp.issubdtype(leaf.value.dtype, jnp.number):
        return trees.laid_out_like(jnp.zeros_like(trees.widen(jnp.asarray(leaf.value))), leaf.value)
    return 0.0 if leaf.is_float else leaf.value


def _direction(key: Array, index: int, role: Role, norm: Normalisation) -> Any:
    if role.filter_axes is None:
        return still(role.leaf)
    kept = role.filter_axes if norm == "filter" else range(role.stack_rank)
    summed = tuple(axis for axis in range(len(role.leaf.shape)) if axis not in kept)
    weight = trees.widen(role.leaf.value)
    return trees.laid_out_like(_draw(key, index, weight, summed, norm), weight)


@partial(jax.jit, static_argnums=(3, 4))
def _draw(key: Array, index: int, weight: Array, summed: tuple[int, ...], norm: Normalisation) -> Array:
    layout = jax.typeof(weight).sharding
    # On an Explicit mesh each device draws only its own part. On an Auto one the compiler sees to that.
    explicit = layout if layout.mesh.explicit_axes else None
    draw = jax.random.normal(jax.random.fold_in(key, index), weight.shape, weight.dtype, out_sharding=explicit)
    if norm in ("none", "weight"):
        return draw * weight if norm == "weight" else draw
    wanted, drawn = (jnp.sqrt(jnp.sum(array**2, summed, keepdims=True)) for array in (weight, draw))
    return draw * jnp.where(drawn > 0, wanted / drawn, 0)
