"""Measures that `train` takes every so many steps."""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ..curvature.products import Matrix, Select
from ..curvature.top import top_eigenpair
from ..engine.losses import Loss
from ..errors import LosslandError, check_counts
from ..params.trees import PyTree, Whole

STEP = "step"
Records = OrderedDict[str, Array]


class Moment(NamedTuple):
    """What a measure is given: the net after `step` steps, and the optimiser's state.

    At step 0, the state and the optimiser have seen the first batch. A Flax module's running statistics follow its own
    momentum, so they lag behind the weights for some hundred steps; `loss.calibrate` gives fresh ones.
    """

    step: Whole
    params: PyTree
    state: PyTree
    optimiser: PyTree


@dataclass(frozen=True)
class Recorder:
    """A measure is a function of a `Moment`. One with a memory has `start(moment)`, and takes and gives that too."""

    measures: Mapping[str, Any]
    every: int

    def __post_init__(self) -> None:
        check_counts(1, every=self.every)
        if not isinstance(self.measures, Mapping) or STEP in self.measures:
            raise LosslandError(f"record must be a dict of names and measures, and no name can be {STEP!r}")

    def start(self, moment: Moment) -> dict[str, PyTree]:
        return {name: one.start(moment) for name, one in self.measures.items() if hasattr(one, "start")}

    def __call__(self, moment: Moment, memories: dict[str, PyTree]) -> tuple[Records, dict[str, PyTree]]:
        records, memories = Records({STEP: jnp.asarray(moment.step, jnp.int32)}), dict(memories)
        for name, measure in self.measures.items():
            with jax.default_matmul_precision("highest"):
                if name in memories:
                    found, memories[name] = measure(moment, memories[name])
                else:
                    found = measure(moment)
            parts = (
                {f"{name}/{key}": one for key, one in found.items()} if isinstance(found, Mapping) else {name: found}
            )
            records.update({label: jnp.asarray(value) for label, value in parts.items()})
        return records, memories


@dataclass(frozen=True, eq=False)
class Sharpness:
    """A measure for `train`: the top eigenvalue on `batch`, each time from the last vector. NaN if not converged.

    `preconditioner` is a function of the optimiser's state, such as `adam_preconditioner`. An `Objective` is
    taken in training mode, whose curvature is the one that the optimiser meets, unless `in_training` is false. That
    matters with batch norm. The rest is as in `top_eigenpair`.

    >>> record = {"sharpness": ll.Sharpness(loss, data, tol=0.01)}
    >>> ll.train(loss, data, ll.Recipe(20), key, record=record, every=10).records["sharpness"].shape
    (3,)
    """

    loss: Loss
    batch: PyTree
    _: KW_ONLY
    in_training: bool = True
    preconditioner: Callable[[PyTree], PyTree] | None = None
    select: Select = None
    matrix: Matrix = "hessian"
    tol: float = 1e-3
    max_products: int = 300

    def start(self, moment: Moment) -> PyTree:
        return jax.tree.map(jnp.zeros_like, moment.params)

    def __call__(self, moment: Moment, vector: PyTree) -> tuple[Array, PyTree]:
        pair = top_eigenpair(
            self._training_loss if self.in_training and hasattr(self.loss, "in_training") else self.loss,
            moment.params,
            self.batch,
            vector,
            state=moment.state,
            select=self.select,
            matrix=self.matrix,
            preconditioner=self.preconditioner and self.preconditioner(moment.optimiser),
            tol=self.tol,
            max_products=self.max_products,
        )
        vector = jax.tree.map(lambda new, old: new.astype(old.dtype), pair.vector, vector)
        return jnp.where(pair.converged, pair.value, jnp.nan), vector

    def _training_loss(self, params: PyTree, batch: PyTree, state: PyTree = None) -> Array:
        return self.loss.in_training(params, batch, state, jax.random.key(0))[0]  # type: ignore[attr-defined]
