"""The top eigenpair on one batch as a pure function, for anyone's training loop."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from ..engine.batches import as_one_example, on_host, shapes_of
from ..engine.casts import check_casts
from ..engine.compiling import compiled_around, is_inside_trace
from ..engine.convolutions import fit_for_loops
from ..engine.losses import BatchLoss, Loss, Model
from ..engine.workers import Precision, matmul_precision
from ..errors import LosslandError, check_at_least, check_counts
from ..landscape.directions import still
from ..params import trees
from ..params.trees import PyTree, Scalar
from .lanczos import MIN_STEPS
from .lobpcg import largest_pair
from .products import Matrix, Select, Selection, selection_of
from .vectors import Vector, dot

# A warm start gets noise of this size along every direction, so that an eigenvalue which has overtaken its own leaves
# a residual. Most of the noise lies where a net's Hessian is nearly zero, and goes in about one more product.
_FRESH_SHARE, _LEAST_WARM_PRODUCTS = 0.2, 3


class Eigenpair(NamedTuple):
    """What `top_eigenpair` gives.

    `vector` is a pytree like the parameters, of norm 1. `residual` is |Hv - λv|, and `products` counts the cost.
    """

    value: Array
    vector: PyTree
    residual: Array
    converged: Array
    products: Array


def top_eigenpair(
    loss: Loss,
    params: PyTree,
    batch: PyTree,
    start: PyTree,
    *,
    state: PyTree = None,
    select: Select = None,
    matrix: Matrix = "hessian",
    preconditioner: PyTree = None,
    tol: Scalar = 1e-3,
    max_products: int = 300,
    precision: Precision = "highest",
) -> Eigenpair:
    """The algebraically largest eigenvalue of the loss's Hessian on this batch. Works under `jit`, `vmap` and `sweep`.

    `start` is a key or an earlier `vector`. The loss gets the batch whole, so it may be in training mode; the rest is
    as in `spectrum`. With a `preconditioner` P, a pytree of positive numbers like `params`, the matrix is
    P^-1/2 H P^-1/2, which has the eigenvalues of P^-1 H.

    The pair has `converged` when its residual is at most `tol` times its value. If not, the value is a lower bound.
    A warm start gets a random part, so that it finds an eigenvalue that has overtaken its own. Any random start can
    miss one that is only just ahead. For 2% at the default `tol`, that happens in up to a fifth of the warm calls, and
    a fifth as often from a key. The odds grow with `tol` and fall with the lead, and each call tries anew.

    >>> pair = ll.top_eigenpair(loss, params, data, key)
    >>> bool(ll.top_eigenpair(loss, params, data, pair.vector).converged)
    True
    """
    check_counts(1, max_products=max_products)
    if not isinstance(tol, jax.core.Tracer):
        check_at_least(0, tol=float(tol))
    is_traced = is_inside_trace([params, batch, start, state, preconditioner, tol])
    packed, unpack = as_one_example(batch if is_traced else on_host(batch))
    check_casts([[("the batch", array) for array in packed]])
    model = Model(loss, params, state).on_one_batch(unpack)
    with matmul_precision(precision):
        traced = BatchLoss(model, model.weights, jax.tree.structure(packed), shapes_of(packed, 1))
        selection = selection_of(model, traced, list(map(jnp.asarray, model.weights)), select, matrix)
        numeric = trees.numeric_leaves(params)
        leaves = [numeric[slot] for slot in selection.slots]
        is_key = trees.is_key(start) or getattr(start, "dtype", None) == np.uint32
        given = _Given(
            model.weights,
            packed,
            start if is_key else _like(leaves, start, "start"),
            None if preconditioner is None else _like(leaves, preconditioner, "the preconditioner"),
            tol,
            max_products,
        )
        search = partial(_search, selection, traced)
        if not is_traced and not is_inside_trace(traced.constants):
            search = compiled_around(traced, (_search, selection), search, (traced.constants, given))  # type: ignore[assignment]
        pair = search(traced.constants, given)
    found = {leaf.names: trees.from_reals(part, leaf.value) for leaf, part in zip(leaves, pair.vector, strict=True)}
    values = [found[leaf.names] if leaf.names in found else still(leaf) for leaf in trees.leaves(params)]
    return pair._replace(vector=trees.builder(params)(values))


class _Given(NamedTuple):
    weights: list[Any]
    batch: list[Array]
    start: Array | list[Array]
    preconditioner: list[Array] | None
    tol: Scalar
    max_products: int


def _like(leaves: list[trees.Leaf], tree: PyTree, what: str) -> list[Array]:
    theirs = {leaf.path: leaf for leaf in trees.leaves(tree)}
    for leaf in leaves:
        if leaf.path not in theirs or theirs[leaf.path].shape != leaf.shape:
            raise LosslandError(f"{what} must be like the parameters, but has no {leaf.path} of shape {leaf.shape}")
    return [trees.as_reals(trees.widen(theirs[leaf.path].value)) for leaf in leaves]


def _search(selection: Selection, loss: BatchLoss, constants: list[Array], given: _Given) -> Eigenpair:
    space = selection.space

    def search(constants: list[Array], given: _Given) -> Eigenpair:
        multiply = selection.linearised(loss, constants, given.weights, given.batch)
        if given.preconditioner is not None:
            multiply = _preconditioned(multiply, space.vector(_per_entry(given.preconditioner, selection, given)))
        start, is_warm = _first_vector(selection, given.start)
        least = jnp.where(is_warm, _LEAST_WARM_PRODUCTS, MIN_STEPS)
        least = jnp.minimum(least, space.dimension)
        last = largest_pair(multiply, start, given.tol, least, given.max_products)
        vector = space.leaves(last.rows[0])
        return Eigenpair(last.value * last.unit, vector, last.residual * last.unit, last.converged, last.products)

    return fit_for_loops(search)(constants, given)


def _per_entry(parts: list[Array], selection: Selection, given: _Given) -> list[Array]:
    """A complex weight's two parts share one real number."""
    pairs = zip(parts, selection.selected(given.weights), strict=True)
    return [part if part.shape == like.shape else jnp.stack([part, part], -1) for part, like in pairs]


def _preconditioned(multiply: Callable[[Vector], Vector], diagonal: Vector) -> Callable[[Vector], Vector]:
    scales = list(map(jax.lax.rsqrt, diagonal))
    return lambda vector: jax.tree.map(jnp.multiply, scales, multiply(jax.tree.map(jnp.multiply, scales, vector)))


def _first_vector(selection: Selection, start: Array | list[Array]) -> tuple[Vector, Array]:
    """And whether it is warm, which a vector of zeros or of NaN is not."""
    space = selection.space
    if isinstance(start, list):
        old = [jnp.nan_to_num(array, posinf=0, neginf=0) for array in space.vector(start)]
        # Each call needs other noise, and has no key but the vector itself.
        bits = jax.lax.bitcast_convert_type(old[0].sum().astype(jnp.float32), jnp.uint32)
        key = jax.random.fold_in(jax.random.key(0), bits)
    else:
        old, key = [jnp.zeros(piece.shape, space.dtype) for piece in space.pieces], start
    keys, length = jax.random.split(key, len(old)), jnp.sqrt(dot(old, old))
    share = jnp.where(length > 0, _FRESH_SHARE * length, 1)
    noise = [jax.random.normal(one, array.shape, array.dtype) for one, array in zip(keys, old, strict=True)]
    return [array + share * fresh for array, fresh in zip(old, noise, strict=True)], length > 0


def adam_preconditioner(optimiser_state: PyTree, *, b2: float = 0.999, eps: float = 1e-8) -> PyTree:
    """What Adam divides its step by, for `top_eigenpair`. `b2` and `eps` must be those that the optimiser was given.

    Adam is unstable where the preconditioned eigenvalue exceeds `(2 + 2*b1) / (1 - b1) / rate`: 38/rate by default.

    >>> adam = optax.adam(1e-3)
    >>> _, moments = adam.update(jax.grad(lambda p: loss(p, data)["loss"].mean())(params), adam.init(params))
    >>> pair = ll.top_eigenpair(loss, params, data, key, preconditioner=ll.adam_preconditioner(moments))
    """

    def is_adam(node: Any) -> bool:
        return isinstance(node, optax.ScaleByAdamState)

    found = list(filter(is_adam, jax.tree.leaves(optimiser_state, is_leaf=is_adam)))
    if len(found) != 1:
        raise LosslandError(f"the optimiser's state must hold Adam's moments once; it holds them {len(found)} times")
    squares = optax.tree.bias_correction(found[0].nu, b2, jnp.maximum(found[0].count, 1))
    return jax.tree.map(lambda square: jnp.sqrt(square) + eps, squares)
