"""Random directions in parameter space."""

import glob
from collections.abc import Sequence
from functools import partial
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
from jax import Array
from rich.table import Table
from rich.text import Text

from ..engine.batches import Data
from ..engine.losses import Loss, Model
from ..engine.tracing import on_a_few
from ..errors import LosslandError, check_choice, check_counts
from ..params import trees
from ..params.layout import Axes, Role, roles
from ..params.trees import PyTree
from ..params.uses import read_uses
from .states import state_at_origin

Normalisation = Literal["filter", "layer", "weight", "none"]


def random_directions(
    key: Array,
    params: PyTree,
    n: int = 2,
    *,
    loss: Loss | None = None,
    data: Data = None,
    state: PyTree = None,
    norm: Normalisation = "filter",
    axes: Axes | None = None,
    freeze: str | Sequence[str] = (),
) -> tuple[PyTree, ...]:
    """`n` independent Gaussian directions, each a pytree like `params` (Li et al. 2018).

    "filter" scales each filter d to `d * |w| / |d|`, where w is the same filter of `params`, so that a
    dead filter gets zeros. "layer" does so for each layer's whole weight, "weight" multiplies by the
    weights entry by entry, and "none" leaves N(0, 1). Biases, normalisation parameters and all that is not
    trained get zeros. The directions are not orthogonalised.

    With `loss`, `data` and `state` as in `surface`, the filters are read from how the loss uses each leaf. The loss
    is traced, not run. Without, they are read from the tree, and `surface` checks them. `axes` maps path patterns
    to the axes that index filters, and `freeze` lists path patterns to hold still. `direction_table` shows the outcome.

    >>> dx, dy = ll.random_directions(key, params, 2, loss=loss, data=data)
    >>> np.allclose(np.linalg.norm(dx[0].weight, axis=0), np.linalg.norm(params[0].weight, axis=0))
    True
    """
    check_choice("norm", norm, get_args(Normalisation))
    check_counts(1, n=n)
    found = read_roles(params, loss, data, state, axes, freeze)
    if all(role.filter_axes is None for role in found):
        remedy = "; for a layer whose weight is a vector, pass loss= and data=" * (loss is None)
        raise LosslandError(f"no parameter would move: only the weights of layers get a random direction{remedy}")
    build = trees.builder(params)
    return tuple(
        build([_direction(direction_key, index, role, norm) for index, role in enumerate(found)])
        for direction_key in (jax.random.fold_in(key, count) for count in range(n))
    )


def read_roles(
    params: PyTree, loss: Loss | None, data: Data, state: PyTree, axes: Axes | None, freeze: str | Sequence[str]
) -> list[Role]:
    if loss is None:
        if data is not None or state is not None:
            raise LosslandError("data= and state= serve only to trace the loss; pass loss= too")
        return roles(params, axes, freeze)
    model = Model(loss, params, state_at_origin(state, params))
    return roles(params, axes, freeze, read_uses(on_a_few(model, data)[0].program, model.trained))


def filter_weights(
    params: PyTree,
    *,
    loss: Loss | None = None,
    data: Data = None,
    state: PyTree = None,
    axes: Axes | None = None,
    freeze: str | Sequence[str] = (),
) -> list[str]:
    """Patterns for just the leaves that `random_directions` would move, to pass as `select`.

    >>> ll.filter_weights(params, loss=loss, data=data)
    ['0/weight', '1/weight']
    """
    found = read_roles(params, loss, data, state, axes, freeze)
    return [glob.escape(role.leaf.path) for role in found if role.filter_axes is not None]


def direction_table(
    params: PyTree,
    *,
    loss: Loss | None = None,
    data: Data = None,
    state: PyTree = None,
    axes: Axes | None = None,
    freeze: str | Sequence[str] = (),
) -> Table:
    """What `random_directions` would move, and how. Show it with `rich.print`.

    >>> ll.direction_table(params, loss=loss, data=data).row_count
    4
    """
    table = Table("parameter", "shape", "one filter per index of", "why")
    for role in read_roles(params, loss, data, state, axes, freeze):
        if trees.is_array(role.leaf.value) or role.leaf.is_float:
            moves = "held still" if role.filter_axes is None else f"axes {role.filter_axes}"
            moves = moves if role.leaf.tied_to is None else "the same"
            table.add_row(Text(role.leaf.path), str(role.leaf.shape), moves, Text(role.reason))
    return table


def still(leaf: trees.Leaf) -> Any:
    """A leaf's part in a direction that does not move it: zeros, or itself if it is not a number."""
    if trees.is_array(leaf.value) and jnp.issubdtype(leaf.value.dtype, jnp.number):
        return trees.laid_out_like(jnp.zeros_like(trees.widen(jnp.asarray(leaf.value))), leaf.value)
    return 0.0 if leaf.is_float else leaf.value


def _direction(key: Array, index: int, role: Role, norm: Normalisation) -> Any:
    if role.filter_axes is None:
        return still(role.leaf)
    kept = role.filter_axes if norm == "filter" else role.stack_axes
    summed = tuple(axis for axis in range(len(role.leaf.shape)) if axis not in kept)
    weight = trees.widen(role.leaf.value)
    return trees.laid_out_like(_draw(key, index, weight, summed, norm), weight)


@partial(jax.jit, static_argnums=(3, 4))
def _draw(key: Array, index: int, weight: Array, summed: tuple[int, ...], norm: Normalisation) -> Array:
    layout = jax.typeof(weight).sharding
    # On an Explicit mesh each device draws only its own part. On an Auto one the compiler sees to that.
    explicit = layout if layout.mesh.explicit_axes else None
    draw = jax.random.normal(jax.random.fold_in(key, index), weight.shape, weight.dtype, out_sharding=explicit)
    if norm == "none":
        # JAX's complex draws have a variance of a half in each part.
        return draw * 2**0.5 if jnp.iscomplexobj(draw) else draw
    if norm == "weight":
        return draw * weight
    wanted, drawn = (jnp.sqrt(jnp.sum(jnp.abs(array) ** 2, summed, keepdims=True)) for array in (weight, draw))
    return draw * jnp.where(drawn > 0, wanted / drawn, 0)
