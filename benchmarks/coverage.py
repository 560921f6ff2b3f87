"""Are a sampled surface's error bars true? Replays the sampler on Li et al.'s nets' per-example losses.

The losses take about an hour on two cores, and are kept under results/coverage.
"""

from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import xarray as xr

import lossland as ll
from lossland.evaluation import Evaluator
from lossland.grids import Grid, Mover
from lossland.sampling import Sampler
from lossland.workers import Device, Workers

from .common import cifar, li_net, reference

GRID, TOLERANCE, SEEDS = Grid(*[np.linspace(-1, 1, 51)] * 2), 0.01, 50
Losses = Callable[[Iterable[int]], dict[int, np.ndarray]]


def spiral(count: int = 40) -> list[int]:
    """Points that wind outward from the origin, closest together in the basin and on its rim."""
    turns = np.arange(count)
    radii, angles = 1 + 29 * (turns / (count - 1)) ** 1.6, turns * np.pi * (3 - 5**0.5)
    rows, columns = np.clip(np.round(25 + radii * [np.sin(angles), np.cos(angles)]), 0, 50).astype(int)
    return (51 * rows + columns).tolist()


def _replay(name: str, losses_at: Losses, anchors: dict[int, np.ndarray]) -> None:
    labels, exact, rows = cifar()[1], losses_at(spiral()), []
    for seed in range(SEEDS):
        sampler = Sampler(GRID, len(labels), labels, [1, seed], TOLERANCE, TOLERANCE, 16)
        for point, losses in exact.items():
            found = sampler.sample(point, losses[:, None].__getitem__, anchors)
            rows += [(found.mean[0] - losses.mean(), found.stderr[0])] * (found.examples < len(labels))
    ratios = np.abs(np.divide(*np.transpose(rows)))
    print(
        f"  {name:18}{len(rows)} sampled estimates: {np.mean(ratios <= 2):.2%} within 2 standard errors, "
        f"{np.mean(ratios <= 4):.2%} within 4; rms error {np.mean(ratios**2) ** 0.5:.2f} standard errors"
    )


def _check(name: str, workers: Workers) -> None:
    net, data, folder = li_net(name), cifar(), Path("results/coverage") / name
    directions = ll.load_directions(reference() / f"li2018/{name}_directions.h5", net.net)
    mover, evaluator = (
        Mover(net.params, directions, net.state, GRID, workers),
        Evaluator(net.loss, net.params, data, net.state, 16, workers),
    )
    folder.mkdir(parents=True, exist_ok=True)

    def losses(point: int, device: Device) -> tuple[int, np.ndarray]:
        if not (file := folder / f"{point}.npy").exists():
            np.save(file, evaluator.values(mover(point, device), np.arange(len(data[1])), 16)[:, 0])
        return point, np.load(file).astype(float)

    surface = ll.load("figures/li2018.nc").sel(net="plain" if "noshort" in name else "residual")
    stages = Sampler(GRID, len(data[1]), data[1], [0], TOLERANCE, TOLERANCE, 16).stages
    anchors = [point for point in np.concatenate(stages[:2]) if surface["examples"].values.flat[point] == len(data[1])]
    _replay(name, lambda points: dict(workers.in_order(losses, points)), dict(workers.in_order(losses, anchors)))
    print(f"  {'':18}{_needed_of(50_000, surface, len(data[1]))}")


def _needed_of(larger: int, surface: xr.Dataset, size: int) -> str:
    """An extrapolation: each point keeps its variance per example, and each anchor takes all of the data."""
    examples, stderr, loss = (surface[name].values.ravel() for name in ("examples", "loss_stderr", "loss"))
    variance = stderr**2 / np.maximum(1 / examples - 1 / size, 1e-12)
    needed = np.maximum(examples, 1 / ((TOLERANCE * (1 + loss)) ** 2 / np.maximum(variance, 1e-12) + 1 / larger))
    needed = np.where(examples == size, larger, needed)
    return f"{examples.mean():.0f} examples a point of {size:,}; extrapolated, {needed.mean():.0f} of {larger:,}"


def coverage() -> None:
    print(f"\nCoverage at 40 points and {SEEDS} seeds, with the anchors of figures/li2018.nc")
    with Workers() as workers:
        for name in ("resnet56", "resnet56_noshort"):
            _check(name, workers)
