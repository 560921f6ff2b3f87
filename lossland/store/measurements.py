"""Any pure function as work that a study keeps and plans."""

from collections.abc import Callable, Hashable
from functools import wraps

import jax
import numpy as np

from ..engine.compiling import Traced, compiled, is_inside_trace, signature
from ..params import trees
from ..params.trees import PyTree
from . import cache


def cached(f: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """A pure function of arrays, compiled, with NumPy results. A study keeps them, and its plan counts them.

    `f` is traced at every call, so a changed global is seen. If it is jitted, it is traced once for each shape.

    >>> ll.cached(lambda x: x.sum())(np.ones(3)).item()
    3.0
    """
    known: dict[Hashable, Traced] = {}

    def trace(arguments: tuple[PyTree, ...]) -> Traced:
        if not isinstance(f, jax.stages.Wrapped):
            return Traced(f, *arguments)
        key = signature(arguments), repr(jax.config.values)
        if key not in known:
            known[key] = Traced(f, *arguments)
        return known[key]

    @wraps(f)
    def call(*arguments: PyTree) -> PyTree:
        if is_inside_trace(arguments):
            return f(*arguments)
        traced = trace(arguments)
        shapes, structure = jax.tree.flatten(traced.outputs)
        # A program that calls Python back has no identity.
        is_pure = traced.identity.key is not None
        path = cache.path_for(lambda: (traced.digest, trees.digest(arguments)) if is_pure else None, ".npz")
        if (stored := cache.read_arrays(path)) is not None:
            cache.note_found(path, "measurement")
            return jax.tree.unflatten(structure, stored.values())
        if cache.is_only_planned(path, "measurement", "", lambda: [cache.Cost(traced.program, 1)]):
            return jax.tree.unflatten(structure, [np.ones(like.shape, like.dtype) for like in shapes])
        outputs = jax.tree.map(np.asarray, compiled(traced, arguments)(*arguments))
        cache.write_arrays(path, {str(index): leaf for index, leaf in enumerate(jax.tree.leaves(outputs))})
        return outputs

    return call
