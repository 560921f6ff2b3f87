"""The spectrum of the loss's Hessian."""

import json
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from jax import Array

from ..engine.batches import Data
from ..engine.losses import Loss, Model
from ..engine.memory import out_of_memory_means
from ..engine.placement import Device
from ..engine.problem import Problem, open_problem
from ..engine.workers import Precision
from ..errors import FilePath, LosslandError, LosslandWarning, check_at_least, check_choice, check_counts
from ..landscape.directions import still
from ..params import trees
from ..params.trees import PyTree
from ..progress import progress_bar
from ..store import cache
from ..store.journal import Journal, open_journal, result_form
from ..store.results import as_json, provenance
from ..store.sameness import check_probe, cost_of_passes, has_same_program, identity_of
from .hessians import PASSES_A_PRODUCT, USUAL_PRODUCTS, Hessian
from .lanczos import Ends, Goal, Product
from .probing import DENSITY_STEPS
from .products import Matrix, Select
from .survey import Survey, is_finished, stand_in
from .vectors import Vector


def spectrum(
    loss: Loss,
    params: PyTree,
    data: Data,
    *,
    key: Array,
    k: int | None = None,
    state: PyTree = None,
    select: Select = None,
    matrix: Matrix = "hessian",
    ends: Ends | None = None,
    tol: float = 1e-3,
    max_products: int = 1000,
    trace_probes: int = 32,
    density_probes: int = 4,
    batch_size: int | None = None,
    out: FilePath | None = None,
    overwrite: bool = False,
    precision: Precision = "highest",
    devices: Sequence[Device] | None = None,
    progress: bool = True,
    notes: Mapping[str, object] | None = None,
) -> xr.Dataset:
    """The `k` (default 3) largest and smallest eigenvalues of the mean loss's Hessian, its trace and density.

    `loss`, `data` and `state` are as in `surface`. The Hessian is over all of `params`, or those whose path
    matches a pattern in `select`, and only over what is trained. Eigenvalues count with multiplicity.

    With `matrix="gauss_newton"` it is that part of the Hessian which a linear model would have; see `mark_outputs`. Its
    smallest eigenvalues are usually zero, so `ends` is then "largest" unless you give it, and otherwise "both".

    "largest" falls and "smallest" rises; each has "_vector", "_residual" and "_converged" beside it. A pair
    has converged when |Hv - λv| <= tol*|λ|, or when λ is zero to within rounding. The search
    stops after `max_products` Hessian products. The trace costs one more per probe and the density 40; zero
    probes leave them out.

    A large model needs five vectors for each eigenpair and five more, on the device and sharded like the weights.
    With `out`, work is saved as it goes and the same call continues it. `overwrite` starts afresh.

    >>> found = ll.spectrum(loss, params, data, key=key, k=2)
    >>> found["largest_converged"].values.tolist()
    [True, True]
    """
    ends = ends or ("both" if matrix == "hessian" else "largest")
    check_choice("ends", ends, get_args(Ends))
    check_search(tol, max_products, trace_probes)
    check_counts(0, density_probes=density_probes)
    check_counts(1, k=1 if k is None else k)
    seed = np.asarray(jax.random.key_data(key))
    with open_problem(Model(loss, params, state), data, batch_size, precision, devices, spread=True) as problem:
        hessian = Hessian(problem, select, matrix)
        size = hessian.space.dimension
        goal = Goal(min(3, size) if k is None else k, ends, tol, max_products)
        if goal.k > size:
            raise LosslandError(f"k is {k}, but only {size} parameters are selected")
        hessian.check_fits(goal)
        settings = {"k": goal.k, "tol": tol, "key": seed, "max_products": max_products, "ends": ends}
        settings |= {"trace_probes": trace_probes, "density_probes": density_probes}
        blank = blank_spectrum("spectrum", problem, hessian, settings, {**(notes or {}), "select": select})
        form = result_form("spectrum", lambda result: int(result.attrs["products"]))
        identity = partial(identity_of, problem, blank.attrs["settings"], differentiated=True)
        products = min(max_products, goal.k * USUAL_PRODUCTS) + trace_probes + density_probes * DENSITY_STEPS
        with (
            open_journal(form, blank, out, overwrite, identity, problem.workers.hosts) as journal,
            progress_bar("Hessian products", None, int(journal.work.attrs["products"]), progress) as advance,
            out_of_memory_means("ask for fewer eigenpairs (k, ends) or parameters (select)"),
        ):
            if is_finished(journal.work):
                cache.note_found(journal.path, "spectrum")
            elif cache.is_only_planned(
                journal.path, "spectrum", "", lambda: [cost_of_passes(problem, products * PASSES_A_PRODUCT)]
            ):
                return stand_in(goal, size, trace_probes, density_probes).assign_attrs(blank.attrs)
            if out is not None:
                check_same_matrix(journal, problem, hessian)
            if not is_finished(journal.work):
                product = _reporting(hessian.at(problem.weights), advance)
                Survey(product, hessian.space, goal, seed, journal).run(trace_probes, density_probes)
    converged = np.concatenate([journal.work[f"{end}_converged"] for end in goal.end_names])
    if not converged.all():
        message = f"{np.sum(~converged)} of {len(converged)} eigenvalues did not converge; raise max_products or tol"
        warnings.warn(message, LosslandWarning, stacklevel=2)
    return journal.work


def check_search(tol: float, max_products: int, trace_probes: int) -> None:
    check_at_least(0, tol=tol)
    check_counts(1, max_products=max_products)
    check_counts(0, trace_probes=trace_probes)
    if trace_probes == 1:
        raise LosslandError("the trace's error needs two or more probes; got 1")


def check_same_matrix(journal: Journal[xr.Dataset], problem: Problem, hessian: Hessian) -> None:
    has_same_program(journal, problem)
    probe = [problem.means_at(problem.weights)[0], hessian.fingerprint(problem.weights)]
    check_probe(journal, problem, "probe", probe)


def blank_spectrum(
    kind: str, problem: Problem, hessian: Hessian, settings: Mapping[str, object], notes: Mapping[str, object]
) -> xr.Dataset:
    precision, settings = problem.workers.precision, {**settings, **hessian.settings}
    inputs = {"weights": trees.digest(problem.model.weights), "data": problem.data.digest, "precision": precision}
    attributes = provenance(kind, {**notes, **settings, "batch_size": problem.examples_per_batch}, problem.precision)
    attributes["fingerprint"] = as_json({**inputs, **settings, "parameters": hessian.paths})
    return xr.Dataset(attrs=attributes | {"parameters": as_json(hessian.paths), "products": 0})


def _reporting(product: Product, advance: Callable[[int], None]) -> Product:
    def reported(vector: Vector) -> Vector:
        advance(1)
        return product(vector)

    return reported


def eigen_directions(
    result: xr.Dataset, params: PyTree, end: Literal["largest", "smallest"] = "largest"
) -> tuple[PyTree, ...]:
    """A spectrum's eigenvectors as directions for `surface`. They keep their unit norm.

    >>> found = ll.spectrum(loss, params, data, key=key, k=2, ends="largest")
    >>> steepest = ll.surface(loss, params, data, ll.eigen_directions(found, params), x=axis, y=axis)
    """
    if not result[f"{end}_converged"].all():
        raise LosslandError(f"the {end} eigenvectors have not all converged; raise max_products")
    found, paths = trees.leaves(params), json.loads(result.attrs["parameters"])
    sizes = {leaf.path: math.prod(_real_shape(leaf)) for leaf in found if leaf.path in paths}
    if list(sizes) != paths or sum(sizes.values()) != result.sizes["parameter"]:
        raise LosslandError("these parameters are not shaped like those of the spectrum")

    def direction(vector: np.ndarray) -> PyTree:
        pieces = dict(zip(sizes, np.split(vector, np.cumsum(list(sizes.values()))[:-1]), strict=True))
        values = [_shaped(pieces[leaf.path], leaf) if leaf.path in pieces else still(leaf) for leaf in found]
        return trees.builder(params)(values)

    return tuple(map(direction, result[f"{end}_vector"].values))


def _shaped(piece: np.ndarray, leaf: trees.Leaf) -> Array:
    return jnp.asarray(trees.laid_out_like(trees.from_reals(piece.reshape(_real_shape(leaf)), leaf.value), leaf.value))


def _real_shape(leaf: trees.Leaf) -> tuple[int, ...]:
    return (*leaf.shape, 2) if np.iscomplexobj(leaf.value) else leaf.shape
