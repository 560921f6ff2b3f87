"""Are a sampled surface's error bars true, and what does it cost? Replays the sampler on Li et al.'s nets.

The per-example losses take about 45 minutes on two cores, and are kept under results/coverage.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

import lossland as ll
from lossland.engine.kernels import Points
from lossland.engine.losses import Model
from lossland.engine.problem import open_problem
from lossland.engine.workers import Lane
from lossland.landscape.charts import slice_through
from lossland.landscape.draws import CommonDraw
from lossland.landscape.grids import Grid
from lossland.landscape.lattice import Lattice
from lossland.landscape.mover import Mover
from lossland.landscape.sampling import Sampler, Tolerance

from .common import cifar, li_net, reference
from .replay import Losses, replayed

AXIS, TOLERANCE, SEEDS, STEP = np.linspace(-1, 1, 51), Tolerance(0.01, 0.01), 50, 16
GRID = Grid(AXIS, AXIS)
# Coverage needs every loss at every anchor. The plain net is hard only around its valley, so it gets the middle.
REACH = {"resnet56": 25, "resnet56_noshort": 10}


def spiral(count: int = 40) -> np.ndarray:
    """Points that wind outward from the origin, closest together in the basin and on its rim."""
    turns = np.arange(count)
    radii, angles = 1 + 29 * (turns / (count - 1)) ** 1.6, turns * np.pi * (3 - 5**0.5)
    rows, columns = np.clip(np.round(25 + radii * [np.sin(angles), np.cos(angles)]), 0, 50).astype(int)
    return 51 * rows + columns


@contextmanager
def _losses_of(name: str) -> Iterator[Losses]:
    """Each image's loss at each point, computed when it is first asked for."""
    net, data, folder = li_net(name), cifar(), Path("results/coverage") / name
    folder.mkdir(parents=True, exist_ok=True)
    directions = ll.load_directions(reference() / f"li2018/{name}_directions.h5", net.net)
    known = {int(file.stem): np.load(file) for file in folder.glob("*.npy")}
    with open_problem(Model(net.loss, net.params, net.state), data, STEP) as problem:
        mover = Mover(problem, slice_through(problem, directions, net.state, 2, None).chart, GRID)

        def losses(point: int, examples: np.ndarray) -> np.ndarray:
            def compute(part: np.ndarray, lane: Lane) -> None:
                own[part] = problem.values(Points.one(mover.weights(point, lane)), part, STEP, lane)[0, :, 0]

            own = known.setdefault(point, np.full(len(data[1]), np.nan, np.float32))
            lacking = np.unique(examples[np.isnan(own[examples])])
            if len(lacking):
                list(problem.workers.in_order(compute, filter(len, np.array_split(lacking, problem.workers.count))))
                np.save(folder / f"{point}.npy", own)
            return own[examples]

        yield losses


def _sampler(grid: Grid, copies: int, seed: int) -> Sampler:
    labels = np.tile(cifar()[1], copies)
    return Sampler(Lattice(grid), CommonDraw(len(labels), labels, [1, seed]), TOLERANCE, STEP)


def _coverage(losses: Losses, reach: int, copies: int) -> str:
    middle, size = slice(25 - reach, 26 + reach), len(cifar()[1])
    grid, numbers = Grid(AXIS[middle], AXIS[middle]), np.arange(GRID.size).reshape(GRID.shape)[middle, middle].ravel()
    checked = np.flatnonzero(np.isin(numbers, spiral())).tolist()
    exact = {point: losses(int(numbers[point]), np.arange(size)).mean(dtype=float) for point in checked}
    errors = []
    for seed in range(SEEDS):
        found = replayed(_sampler(grid, copies, seed), lambda at, rows: losses(int(numbers[at]), rows % size), checked)
        sampled = [point for point in checked if found[point].stderr[0]]
        errors += [abs(found[point].mean[0] - exact[point]) / found[point].stderr[0] for point in sampled]
    ratios = np.array(errors)
    return (
        f"{len(ratios)} estimates at {len(checked)} points: {np.mean(ratios <= 2):.2%} within 2 standard errors, "
        f"{np.mean(ratios <= 4):.2%} within 4; rms error {np.mean(ratios**2) ** 0.5:.2f} standard errors"
    )


def _cost(losses: Losses, copies: int) -> str:
    """From every anchor and two random points of each cell, since no point's sample depends on its neighbours'."""
    sampler, rng, size = _sampler(GRID, copies, 0), np.random.default_rng(0), len(cifar()[1])
    cells = sampler.lattice.cells
    pairs = np.array([rng.choice(cell.points, 2, replace=False) for cell in cells])
    found = replayed(sampler, lambda point, rows: losses(point, rows % size), pairs.ravel())
    counts = np.array([[len(found[point].values) for point in pair] for pair in pairs])
    shares = np.array([len(cell.points) for cell in cells]) / GRID.size
    anchors = sum(len(found[point].values) for point in sampler.lattice.anchors) / GRID.size
    error = np.sqrt(shares**2 @ counts.var(axis=1, ddof=1) / 2)
    return f"{anchors + shares @ counts.mean(axis=1):.0f} ± {error:.0f} examples a point, {anchors:.0f} for the anchors"


def coverage() -> None:
    print(f"\nThe sampler on Li et al.'s nets, with {SEEDS} seeds for coverage")
    for name, reach in REACH.items():
        with _losses_of(name) as losses:
            for copies, data in [(1, "10,000 images"), (5, "five copies of them")]:
                print(f"  {name}, {data}: {_coverage(losses, reach, copies)}", flush=True)
                print(f"    {_cost(losses, copies)}", flush=True)
