"""Products with the Hessian of a mean loss, over all the data."""

import math
from collections.abc import Mapping, Sequence
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from . import trees
from .errors import LosslandError
from .evaluation import Evaluator, Weights
from .layout import is_statistic
from .trees import PyTree
from .workers import Device

Select = str | Sequence[str] | None


class NotFinite(LosslandError):
    """The Hessian holds NaN or infinite entries."""


class Hessian:
    """Vectors are the selected leaves, flattened and joined in the order of `paths`.

    A product is the forward derivative of the gradient: about three times a gradient's cost.
    """

    def __init__(self, evaluator: Evaluator, params: PyTree, select: Select, batch_size: int | None) -> None:
        found = list(filter(trees.is_numeric, trees.leaves(params)))
        chosen = [True] * len(found) if select is None else trees.select(found, select)
        chosen = [yes and leaf.is_float and not is_statistic(leaf) for yes, leaf in zip(chosen, found, strict=True)]
        self._slots = list(compress(range(len(found)), chosen))
        self.paths = [found[slot].path for slot in self._slots]
        self._sizes = [math.prod(found[slot].shape) for slot in self._slots]
        self.dimension, self.products = sum(self._sizes), 0
        if not self.dimension:
            raise LosslandError("no trained floating-point parameter is selected")
        self._evaluator, self._compiled = evaluator, jax.jit(self._batch_product)
        dtypes = [jnp.result_type(evaluator.weights[0][slot]) for slot in self._slots]
        self._dtype = jnp.result_type(*dtypes)
        # What rounding leaves of a residual, relative to the largest eigenvalue.
        self.floor = 16 * max(float(jnp.finfo(dtype).eps) for dtype in dtypes)
        evaluator.contract.check_repeatable(evaluator.batch_means)
        if batch_size is None:
            workers = evaluator.workers.count * evaluator.workers.hosts
            evaluator.batch_size = min(evaluator.batch_size, math.ceil(evaluator.data.size / workers))

    def _batch_product(self, arguments: tuple[Weights, Array], batch: PyTree) -> Array:
        (arrays, state), vector = arguments
        moving = [arrays[slot] for slot in self._slots]
        pieces = jnp.split(vector, np.cumsum(self._sizes)[:-1])
        tangents = [piece.reshape(a.shape).astype(a.dtype) for piece, a in zip(pieces, moving, strict=True)]

        def loss(moving: list[Any]) -> Array:
            changed = dict(zip(self._slots, moving, strict=True))
            return self._evaluator.batch_means(([changed.get(i, a) for i, a in enumerate(arrays)], state), batch)[0]

        (value, _), (_, image) = jax.jvp(jax.value_and_grad(loss), (moving,), (tangents,))
        return jnp.where(jnp.isfinite(value), jnp.concatenate([piece.ravel() for piece in image]), jnp.nan)

    def times(self, placed: Mapping[Device, Weights], vector: np.ndarray) -> np.ndarray:
        """H @ vector, at the weights of which each device holds a copy."""
        self.products += 1
        vectors = self._evaluator.workers.place(vector.astype(self._dtype))
        image = self._evaluator.shared_mean(self._compiled, {d: (placed[d], vectors[d]) for d in placed})
        if not np.isfinite(image).all():
            raise NotFinite("the loss or its Hessian is NaN or infinite at these parameters")
        return image
