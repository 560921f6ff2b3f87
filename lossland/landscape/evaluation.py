"""The loss at one point."""

from collections.abc import Sequence

import numpy as np

from ..engine.batches import Data
from ..engine.losses import Loss, Model
from ..engine.placement import Device
from ..engine.problem import Problem, open_problem
from ..engine.workers import Precision
from ..params import trees
from ..params.trees import PyTree, Tensor
from ..store import cache
from ..store.sameness import cost_of_passes, identity_of


def evaluate(
    loss: Loss,
    params: PyTree,
    data: Data,
    *,
    state: PyTree = None,
    batch_size: int | None = None,
    precision: Precision = "highest",
    devices: Sequence[Device] | None = None,
) -> dict[str, float]:
    """The mean of the loss, and of each other metric, over all the data. Arguments are as in `surface`.

    >>> ll.evaluate(loss, params, data)["accuracy"] > 0.95
    True
    """
    with open_problem(Model(loss, params, state), data, batch_size, precision, devices) as problem:
        return dict(zip(problem.names, means_of(problem, problem.model.weights).tolist(), strict=True))


def means_of(problem: Problem, weights: Sequence[Tensor]) -> np.ndarray:
    """The metrics at any weights of the problem's model."""
    path = cache.path_for(lambda: identity_of(problem, "means", trees.digest(weights)), ".npz")
    if stored := cache.read_arrays(path):
        cache.note_found(path, "measurement")
        return stored["means"]
    if cache.is_only_planned(path, "measurement", "", lambda: [cost_of_passes(problem, 1)]):
        return np.ones(len(problem.names))
    means = problem.means_at(problem.weights if weights is problem.model.weights else problem.like_weights(weights))
    cache.write_arrays(path, {"means": means})
    return means
