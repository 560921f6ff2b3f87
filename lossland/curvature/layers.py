"""Curvature layer by layer: the top eigenvalue and the trace of each layer's own block of the matrix."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import jax
import numpy as np
import xarray as xr
from jax import Array

from ..engine.batches import Data
from ..engine.losses import Loss, Model
from ..engine.placement import Device
from ..engine.problem import open_problem
from ..engine.workers import Precision
from ..errors import FilePath, LosslandError, LosslandWarning
from ..params import trees
from ..params.layers import Groups, layers_of
from ..params.trees import PyTree
from ..progress import progress_bar
from ..store import cache
from ..store.journal import Journal, open_journal, result_form
from ..store.sameness import cost_of_passes, identity_of
from .hessians import PASSES_A_PRODUCT, USUAL_PRODUCTS, Hessian
from .lanczos import Goal, Product
from .products import Matrix, Select
from .spectra import blank_spectrum, check_same_matrix, check_search
from .survey import Survey
from .vectors import Space, Vector

_KIND = "layer curvature"
_MEASURED = ("largest", "largest_residual", "trace", "trace_stderr")


def curvature_by_layer(
    loss: Loss,
    params: PyTree,
    data: Data,
    *,
    key: Array,
    state: PyTree = None,
    groups: Groups | None = None,
    select: Select = None,
    matrix: Matrix = "hessian",
    tol: float = 1e-3,
    max_products: int = 300,
    trace_probes: int = 32,
    batch_size: int | None = None,
    out: FilePath | None = None,
    overwrite: bool = False,
    precision: Precision = "highest",
    devices: Sequence[Device] | None = None,
    progress: bool = True,
    notes: Mapping[str, object] | None = None,
) -> xr.Dataset:
    """The variables "largest", "trace", "trace_stderr" and "parameters" along "layer", with other layers held still.

    Layers and `groups` are those of `gradient_norms`, and each layer of a stack counts by itself. The rest is as in
    `spectrum`. The traces add up to the whole matrix's. A value that has not converged is NaN. Each layer costs about
    15 products and one for each probe, and a layer with no more parameters than probes is exact.

    >>> ll.curvature_by_layer(loss, params, data, key=key)["parameters"].values.tolist()
    [1040, 170]
    """
    check_search(tol, max_products, trace_probes)
    seed, goal = np.asarray(jax.random.key_data(key)), Goal(1, "largest", tol, max_products)
    with open_problem(Model(loss, params, state), data, batch_size, precision, devices, spread=True) as problem:
        hessian = Hessian(problem, select, matrix)
        hessian.check_fits(goal)
        places = dict(_places(params, hessian.paths, groups))
        settings = {"tol": tol, "key": seed, "max_products": max_products, "trace_probes": trace_probes}
        blank = blank_spectrum(
            _KIND, problem, hessian, settings | {"groups": groups}, {**(notes or {}), "select": select}
        )
        blank = blank.assign({name: ("layer", np.full(len(places), np.nan)) for name in _MEASURED})
        blank["products"] = "layer", np.zeros(len(places), int)
        blank["parameters"] = "layer", [sum(map(len, spans)) for spans in places.values()]
        form = result_form(_KIND, lambda result: int(np.count_nonzero(result["products"])))
        identity = partial(identity_of, problem, blank.attrs["settings"], differentiated=True)
        blank = blank.assign_coords(layer=list(places))
        with open_journal(form, blank, out, overwrite, identity, problem.workers.hosts) as journal:
            done = form.progress(journal.work)
            passes = (len(places) - done) * (USUAL_PRODUCTS / 2 + trace_probes) * PASSES_A_PRODUCT
            if done == len(places):
                cache.note_found(journal.path, _KIND)
            elif cache.is_only_planned(journal.path, _KIND, "", lambda: [cost_of_passes(problem, passes)]):
                return blank.fillna(1.0)
            if out is not None:
                check_same_matrix(journal, problem, hessian)
            result, product = journal.work, hessian.at(problem.weights)
            with progress_bar("layers", len(places), done, progress) as advance:
                for index, spans in list(enumerate(places.values()))[done:]:
                    found = _of_block(product, hessian.space, spans, goal, np.array([*seed, index]), trace_probes)
                    for name in found.data_vars.keys() & result.data_vars.keys():
                        result[name].values[index] = found[name].item()
                    journal.record(result.assign_attrs(products=int(result["products"].sum())))
                    advance(1)
    if unknown := int(journal.work["largest"].isnull().sum()):
        message = f"in {unknown} of {len(places)} layers the eigenvalue did not converge; raise max_products or tol"
        warnings.warn(message, LosslandWarning, stacklevel=2)
    return journal.work


def _places(params: PyTree, paths: Sequence[str], groups: Groups | None) -> Iterator[tuple[str, list[range]]]:
    """Each layer's name, and where its entries are in a vector over these leaves."""
    trained = [leaf for leaf in trees.numeric_leaves(params) if leaf.path in paths]
    sizes = [np.size(leaf.value) * (1 + np.iscomplexobj(leaf.value)) for leaf in trained]
    spans = {
        leaf.path: range(end - size, end) for leaf, size, end in zip(trained, sizes, np.cumsum(sizes), strict=True)
    }
    for name, layer in layers_of(trained, groups).items():
        for count, index in enumerate(np.ndindex(layer.stack)):
            whole = [spans[leaf.path] for leaf in layer.leaves]
            each = [len(span) // int(np.prod(layer.stack)) for span in whole]
            parts = [span[count * size : (count + 1) * size] for span, size in zip(whole, each, strict=True)]
            if any(parts):
                yield name + "".join(f"[{one}]" for one in index), parts
            elif groups is not None:
                raise LosslandError(f"the group {name!r} holds no parameter")


def _of_block(
    product: Product, whole: Space, spans: Sequence[range], goal: Goal, seed: np.ndarray, probes: int
) -> xr.Dataset:
    """The whole matrix's compiled product serves every layer."""
    entries = np.concatenate([np.arange(span.start, span.stop) for span in spans])
    space = Space.of([jax.ShapeDtypeStruct(entries.shape, whole.dtype)], whole.home)

    def block_product(vector: Vector) -> Vector:
        padded = np.zeros(whole.dimension, whole.dtype)
        padded[entries] = space.to_host(vector)
        return space.from_host(whole.to_host(product(whole.from_host(padded)))[entries])

    journal = Journal(xr.Dataset(attrs={"products": 0}), None, None)
    Survey(block_product, space, goal, seed, journal).run(probes, 0)
    found = journal.work
    return found.assign(largest=found["largest"].where(found["largest_converged"]), products=found.attrs["products"])
