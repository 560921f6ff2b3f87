"""Products with the Hessian of a mean loss, over all the data."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..engine import programs
from ..engine.batches import length
from ..engine.evaluation import Evaluator, Weights
from ..engine.workers import Device
from ..errors import LosslandError
from ..params import trees
from ..params.layout import is_statistic
from ..params.trees import PyTree
from .lanczos import Product

Select = str | Sequence[str] | None
Linearisation = tuple[Array, Callable[[list[Array]], Any]]
MAX_KEPT_BYTES = 2**30


class NotFinite(LosslandError):
    """The Hessian holds NaN or infinite entries."""


class Hessian:
    """Vectors are the selected leaves, flattened and joined in the order of `paths`.

    A product is the forward derivative of the gradient: about three times a gradient's cost. A third of that
    does not depend on the vector, and is kept between products where it fits in MAX_KEPT_BYTES on one device.
    """

    def __init__(self, evaluator: Evaluator, params: PyTree, select: Select, batch_size: int | None) -> None:
        found = list(filter(trees.is_numeric, trees.leaves(params)))
        chosen = [True] * len(found) if select is None else trees.select(found, select)
        chosen = [yes and leaf.is_float and not is_statistic(leaf) for yes, leaf in zip(chosen, found, strict=True)]
        self._slots = list(compress(range(len(found)), chosen))
        self.paths = [found[slot].path for slot in self._slots]
        self._shapes = [found[slot].shape for slot in self._slots]
        self.dimension, self.products = sum(map(math.prod, self._shapes)), 0
        if not self.dimension:
            raise LosslandError("no trained floating-point parameter is selected")
        self._evaluator, self._from_scratch = evaluator, jax.jit(self._batch_product)
        self._linearise, self._from_kept = jax.jit(self._batch_linearisation), jax.jit(self._linearised_product)
        self._dtypes = [jnp.result_type(evaluator.weights[0][slot]) for slot in self._slots]
        # What rounding leaves of a residual, relative to the largest eigenvalue.
        self.floor = 16 * max(float(jnp.finfo(dtype).eps) for dtype in self._dtypes)
        evaluator.contract.check_repeatable(evaluator.batch_means)
        if batch_size is None:
            workers = evaluator.workers.count * evaluator.workers.hosts
            evaluator.batch_size = min(evaluator.batch_size, math.ceil(evaluator.data.size / workers))

    def _gradient(self, weights: Weights, batch: PyTree) -> tuple[Callable[[list[Any]], Any], list[Any]]:
        """The batch's loss and gradient as a function of the selected leaves, and those leaves."""
        arrays, state = weights

        def loss(moving: list[Any]) -> Array:
            changed = dict(zip(self._slots, moving, strict=True))
            return self._evaluator.batch_means(([changed.get(i, a) for i, a in enumerate(arrays)], state), batch)[0]

        return jax.value_and_grad(loss), [arrays[slot] for slot in self._slots]

    def _as_leaves(self, vector: Array) -> list[Array]:
        pieces = jnp.split(vector, np.cumsum([math.prod(shape) for shape in self._shapes])[:-1])
        return [p.reshape(s).astype(t) for p, s, t in zip(pieces, self._shapes, self._dtypes, strict=True)]

    def _batch_product(self, arguments: tuple[Weights, Array], batch: PyTree) -> Array:
        gradient, moving = self._gradient(arguments[0], batch)
        (value, _), (_, image) = jax.jvp(gradient, (moving,), (self._as_leaves(arguments[1]),))
        return _as_vector(image, value)

    def _batch_linearisation(self, weights: Weights, batch: PyTree) -> Linearisation:
        gradient, moving = self._gradient(weights, batch)
        (value, _), derivative = jax.linearize(gradient, moving)
        return value, derivative

    def _linearised_product(self, linearisation: Linearisation, vector: Array) -> Array:
        value, derivative = linearisation
        return _as_vector(derivative(self._as_leaves(vector))[1], value)

    @cached_property
    def _can_keep(self) -> bool:
        evaluator, workers = self._evaluator, self._evaluator.workers
        if evaluator.data.source or len(workers.devices) * workers.hosts > 1:
            return False
        arguments = evaluator.placed[workers.devices[0]], next(evaluator.data(evaluator.batch_size))
        one = sum(map(programs.size_in_bytes, jax.tree.leaves(self._linearise.eval_shape(*arguments))))
        return one * math.ceil(evaluator.data.size / evaluator.batch_size) <= MAX_KEPT_BYTES

    def at(self, placed: Mapping[Device, Weights]) -> Product:
        """vector -> H @ vector, at the weights of which each device holds a copy."""
        evaluator, workers, kept = self._evaluator, self._evaluator.workers, []

        def linearise(batch: PyTree, device: Device) -> tuple[int, Linearisation]:
            return length(batch), jax.block_until_ready(self._linearise(placed[device], batch))

        if self._can_keep:
            kept = list(workers.in_order(linearise, evaluator.data(evaluator.batch_size)))

        def product(vector: np.ndarray) -> np.ndarray:
            self.products += 1
            vectors = workers.place(vector.astype(jnp.result_type(*self._dtypes)))

            def weighted(batch: tuple[int, Linearisation], device: Device) -> np.ndarray:
                return batch[0] * np.asarray(self._from_kept(batch[1], vectors[device]), np.float64)

            if kept:
                with np.errstate(invalid="ignore"):
                    image = np.asarray(sum(workers.in_order(weighted, kept))) / evaluator.data.size
            else:
                image = evaluator.shared_mean(self._from_scratch, {d: (placed[d], vectors[d]) for d in placed})
            if not np.isfinite(image).all():
                raise NotFinite("the loss or its Hessian is NaN or infinite at these parameters")
            return image

        return product


def _as_vector(image: list[Array], loss: Array) -> Array:
    return jnp.where(jnp.isfinite(loss), jnp.concatenate([piece.ravel() for piece in image]), jnp.nan)
