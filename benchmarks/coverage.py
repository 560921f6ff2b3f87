"""Are a sampled surface's error bars true? Replays the sampler on Li et al.'s nets' per-example losses.

The losses take about an hour on two cores, and are kept under results/coverage.
"""

from pathlib import Path

import numpy as np
import xarray as xr
from lossland.engine.evaluation import Evaluator

import lossland as ll
from lossland.engine.workers import Device, Workers
from lossland.landscape.grids import Grid, Mover
from lossland.landscape.sampling import Sampler

from .common import cifar, li_net, reference

GRID, TOLERANCE, SEEDS = Grid(*[np.linspace(-1, 1, 51)] * 2), 0.01, 50


def spiral(count: int = 40) -> list[int]:
    """Points that wind outward from the origin, closest together in the basin and on its rim."""
    turns = np.arange(count)
    radii, angles = 1 + 29 * (turns / (count - 1)) ** 1.6, turns * np.pi * (3 - 5**0.5)
    rows, columns = np.clip(np.round(25 + radii * [np.sin(angles), np.cos(angles)]), 0, 50).astype(int)
    return (51 * rows + columns).tolist()


def _replay(name: str, exact: dict[int, np.ndarray], anchors: dict[int, np.ndarray]) -> None:
    labels, rows = cifar()[1], []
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
    at_anchors = dict(workers.in_order(losses, anchors))
    _replay(name, dict(workers.in_order(losses, spiral())), at_anchors)
    _extrapolate(surface, at_anchors)


def _extrapolate(surface: xr.Dataset, anchors: dict[int, np.ndarray], copies: int = 5) -> None:
    """Examples a point for `copies` times the data, if each point keeps its variance per example.

    With more data fewer anchors pay, so the sampler is replayed on copies of their losses. Beside an anchor that it
    drops, a point needs what that anchor then needed.
    """
    labels = np.tile(cifar()[1], copies)
    larger, size = len(labels), len(labels) // copies
    examples, stderr, loss = (surface[name].values.ravel() for name in ("examples", "loss_stderr", "loss"))
    variance = stderr**2 / np.maximum(1 / examples - 1 / size, 1e-12)
    needed = np.maximum(examples, 1 / ((TOLERANCE * (1 + loss)) ** 2 / np.maximum(variance, 1e-12) + 1 / larger))
    needed = np.where(examples == size, larger, needed)

    sampler, dropped = Sampler(GRID, larger, labels, [0], TOLERANCE, TOLERANCE, 16), np.zeros(GRID.size)
    copied = {point: np.tile(losses, copies) for point, losses in anchors.items()}
    for point, losses in copied.items():
        dropped[point] = sampler.sample(point, losses[:, None].__getitem__, copied).examples % larger
    lattice = surface["loss"].copy(data=dropped.reshape(GRID.shape))[::5, ::5]
    share, instead = (v.interp_like(surface["loss"]).values.ravel() for v in (1.0 * (lattice > 0), lattice))
    print(
        f"  {'':18}{examples.mean():.0f} examples a point of {size:,}, with {len(anchors)} anchors. Extrapolated to "
        f"{larger:,}: {np.mean((1 - share) * needed + instead):.0f} with {len(anchors) - np.count_nonzero(dropped)} "
        f"anchors, or {needed.mean():.0f} if all stayed"
    )


def coverage() -> None:
    print(f"\nCoverage at 40 points and {SEEDS} seeds, with the anchors of figures/li2018.nc")
    with Workers() as workers:
        for name in ("resnet56", "resnet56_noshort"):
            _check(name, workers)
