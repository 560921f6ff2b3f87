"""The spectrum of the loss's Hessian."""

import json
import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from jax import Array

from ..engine.evaluation import Evaluator, Loss
from ..engine.workers import Device, Precision, Workers
from ..errors import LosslandError, LosslandWarning, check_at_least, check_choice
from ..landscape.directions import still
from ..params import trees
from ..params.trees import PyTree
from ..progress import progress_bar
from ..store.results import as_json, provenance
from . import lanczos
from .hessians import Hessian, Select

DENSITY_STEPS = 40
_DENSITY_POINTS = 512
_SMOOTHING = 1 / 80


def spectrum(
    loss: Loss,
    params: PyTree,
    data: Any,
    *,
    key: Array,
    k: int | None = None,
    state: PyTree = None,
    select: Select = None,
    ends: lanczos.Ends = "both",
    tol: float = 1e-3,
    max_products: int = 1000,
    trace_probes: int = 32,
    density_probes: int = 4,
    batch_size: int | None = None,
    precision: Precision = "highest",
    devices: Sequence[Device] | None = None,
    progress: bool = True,
    notes: Mapping[str, Any] | None = None,
) -> xr.Dataset:
    """The `k` (default 3) largest and smallest eigenvalues of the mean loss's Hessian, its trace and density.

    `loss`, `data` and `state` are as in `surface`. The Hessian is over all of `params`, or those whose path
    matches a pattern in `select`, and never over running statistics. Eigenvalues count with multiplicity.

    "largest" falls and "smallest" rises; each has "_vector", "_residual" and "_converged" beside it. A pair
    has converged when |Hv - λv| <= tol*|λ|, or when λ is zero to within rounding. The search
    stops after `max_products` Hessian products. The trace costs one more a probe and the density 40; zero
    probes leave them out. Memory is `16 * max(40, 16k)` bytes a parameter on the host, one batch's
    activations for each worker, and all batches' where they fit in 1 GiB on a single device.
    """
    check_choice("ends", ends, get_args(lanczos.Ends))
    check_at_least(0, tol=tol, trace_probes=trace_probes, density_probes=density_probes)
    check_at_least(1, max_products=max_products, k=1 if k is None else k)
    if trace_probes == 1:
        raise LosslandError("the trace's error needs two or more probes; got 1")
    seed = np.asarray(jax.random.key_data(key))
    rng = np.random.default_rng(seed)
    with Workers(devices, precision) as workers, progress_bar("Hessian products", None, show=progress) as advance:
        evaluator = Evaluator(loss, params, data, state, batch_size, workers)
        hessian = Hessian(evaluator, params, select, batch_size)
        size = hessian.dimension
        k = min(3, size) if k is None else k
        if k > size:
            raise LosslandError(f"k is {k}, but only {size} parameters are selected")
        times = hessian.at(evaluator.placed)

        def product(vector: np.ndarray) -> np.ndarray:
            advance(1)
            return times(vector)

        if size <= trace_probes + density_probes * DENSITY_STEPS:
            # The whole matrix costs less than the probes would, and is exact.
            matrix = np.array([product(np.eye(1, size, index)[0]) for index in range(size)])
            pairs = lanczos.dense_eigenpairs(matrix, k, ends)
            trace, rules = (np.trace(matrix), 0.0), [np.stack([np.linalg.eigvalsh(matrix), np.full(size, 1 / size)])]
        else:
            pairs = lanczos.extreme_eigenpairs(
                product,
                rng.normal(size=(k, size)),
                rng,
                tol=tol,
                floor=hessian.floor,
                max_products=max_products,
                ends=ends,
            )
            trace = lanczos.trace(product, pairs, trace_probes, rng) if trace_probes else (np.nan, np.nan)
            rules = [lanczos.quadrature(product, size, DENSITY_STEPS, rng) for _ in range(density_probes)]
    settings = {"k": k, "tol": tol, "key": seed, "select": select, "max_products": max_products, "ends": ends}
    settings |= {"trace_probes": trace_probes, "density_probes": density_probes, "batch_size": evaluator.batch_size}
    result = _eigenpairs(pairs, ends, k)
    if trace_probes:
        result["trace"], result["trace_stderr"] = trace
    if density_probes:
        result = result.merge(_density(*np.concatenate(rules, axis=1)))
    result.attrs = provenance("spectrum", {**(notes or {}), **settings}, precision) | {
        "parameters": as_json(hessian.paths),
        "products": hessian.products,
        "fingerprint": as_json({"weights": trees.digest(evaluator.weights), "data": evaluator.data.digest()}),
    }
    if not pairs.converged.all():
        message = (
            f"{np.sum(~pairs.converged)} of {len(pairs.values)} eigenvalues did not converge; raise max_products or tol"
        )
        warnings.warn(message, LosslandWarning, stacklevel=2)
    return result


def _eigenpairs(pairs: lanczos.Eigenpairs, ends: lanczos.Ends, k: int) -> xr.Dataset:
    result = xr.Dataset(coords={"rank": np.arange(k)})
    for index, end in enumerate(("largest", "smallest") if ends == "both" else (ends,)):
        values, vectors, residuals, converged = (field[index * k : (index + 1) * k] for field in pairs)
        result[end], result[f"{end}_residual"] = ("rank", values), ("rank", residuals)
        result[f"{end}_converged"] = "rank", converged
        result[f"{end}_vector"] = ("rank", "parameter"), vectors
    return result


def _density(nodes: np.ndarray, weights: np.ndarray) -> xr.Dataset:
    weights = weights / weights.sum()
    width = _SMOOTHING * max(np.ptp(nodes), 1e-3 * np.abs(nodes).max()) or 1.0
    grid = np.linspace(nodes.min() - 5 * width, nodes.max() + 5 * width, _DENSITY_POINTS)
    bumps = np.exp(-0.5 * ((grid[:, None] - nodes) / width) ** 2) / (width * math.sqrt(2 * math.pi))
    variables = {
        "density": ("eigenvalue", bumps @ weights, {"smoothing_width": width}),
        "nodes": ("node", nodes),
        "weights": ("node", weights),
    }
    return xr.Dataset(variables, {"eigenvalue": grid})


def eigen_directions(
    result: xr.Dataset, params: PyTree, end: Literal["largest", "smallest"] = "largest"
) -> tuple[PyTree, ...]:
    """A spectrum's eigenvectors as directions for `surface`. They keep their unit norm."""
    if not result[f"{end}_converged"].all():
        raise LosslandError(f"the {end} eigenvectors have not all converged; raise max_products")
    found, paths = trees.leaves(params), json.loads(result.attrs["parameters"])
    sizes = {leaf.path: math.prod(leaf.shape) for leaf in found if leaf.path in paths}
    if list(sizes) != paths or sum(sizes.values()) != result.sizes["parameter"]:
        raise LosslandError("these parameters are not shaped like those of the spectrum")
    directions = []
    for vector in result[f"{end}_vector"].values:
        pieces = dict(zip(sizes, np.split(vector, np.cumsum(list(sizes.values()))[:-1]), strict=True))
        values = [
            jnp.asarray(pieces[leaf.path]).reshape(leaf.shape) if leaf.path in pieces else still(leaf) for leaf in found
        ]
        directions.append(jax.tree.unflatten(jax.tree.structure(params), values))
    return tuple(directions)
