"""The sampler on losses that are known already, with no model and no workers."""

from collections.abc import Callable, Collection

import numpy as np

from lossland.landscape.sampling import Evaluate, Sample, Sampler

# (a point, examples) -> their losses there
Losses = Callable[[int, np.ndarray], np.ndarray]


def replayed(sampler: Sampler, losses: Losses, only: Collection[int] | None = None) -> dict[int, Sample]:
    """The sample at each anchor, and at each other point or `only` at these."""

    def at(points: np.ndarray) -> Evaluate:
        return lambda which, _, examples: [losses(point, examples)[:, None] for point in points[which]]

    def pools(samples: list[Sample]) -> dict[int, np.ndarray]:
        return {point: one.values[: sampler.largest_pool, 0] for point, one in zip(anchors, samples, strict=True)}

    anchors = sampler.lattice.anchors
    design, least = sampler.plan(pools(sampler.pilots(anchors, at(anchors))))
    at_anchors = sampler.sample(design, [least[point] for point in anchors], at(anchors))
    found = dict(zip(anchors, at_anchors, strict=True))
    for cell in sampler.lattice.cells:
        points = cell.points if only is None else np.intersect1d(cell.points, list(only))
        if len(points):
            own = sampler.design_for(cell, pools(at_anchors), design)
            found |= dict(zip(points, sampler.sample(own, [0] * len(points), at(points)), strict=True))
    return found
