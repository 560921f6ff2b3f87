"""Li et al.'s map of |smallest / largest Hessian eigenvalue|, and the spectrum at the minimum."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np
import xarray as xr

import lossland as ll

from .common import KINDS, LI_RECIPE, Study, gap, square, stack, subject
from .drawing import COLOURS, Plate, maps
from .runner import main

WEIGHTS = "*/weight"


@dataclass(frozen=True)
class Config(Study):
    depth: int = 20
    width: int = 24
    recipe: ll.Recipe = ll.Recipe(weight_decay=2e-3)
    examples: int = 512
    points: int = 11


PRESETS = {
    "smoke": Config(depth=4, width=4, recipe=ll.Recipe(steps=10), examples=16, points=2, seeds=1),
    "default": Config(),
    "paper": Config(depth=56, width=16, recipe=LI_RECIPE, examples=50_000, points=51, cifar=True),
}


def run(config: Config) -> xr.Dataset:
    data = config.load().train
    part = tuple(array[: config.examples] for array in data)

    def study(kind: str, seed: int) -> xr.Dataset:
        train_key, direction_key, key = jax.random.split(jax.random.key(seed), 3)
        net = ll.train(config.loss(kind, config.depth, config.width), data, config.recipe, train_key)
        options: Any = {"state": net.state, "key": key, "select": WEIGHTS}
        directions = ll.random_directions(direction_key, net.params)
        ratios = ll.curvature_map(net.loss, net.params, part, directions, tol=0.02, **square(config.points), **options)
        spectrum = ll.spectrum(net.loss, net.params, part, k=1, **options).isel(rank=0, drop=True)
        return ratios[["loss", "ratio"]].assign(
            density=("bin", spectrum.density.values),
            eigenvalue=("bin", spectrum.eigenvalue.values),
            trace=spectrum.trace,
            trace_stderr=spectrum.trace_stderr,
            largest=spectrum.largest.where(spectrum.largest_converged),
            smallest=spectrum.smallest.where(spectrum.smallest_converged),
        )

    return stack("net", KINDS, lambda kind: stack("seed", config.seed_list, partial(study, kind)))


def claims(result: xr.Dataset) -> list[ll.Claim]:
    return [
        ll.claims.below(
            "|smallest / largest| over the plane, residual less plain",
            gap(result.ratio.mean(["x", "y"], skipna=False)),
            0,
        ),
        ll.claims.below("log10 of the largest eigenvalue at the minimum, the same", gap(np.log10(result.largest)), 0),
        ll.claims.always("smallest eigenvalue at the minimum, either net", result.smallest, most=0),
    ]


def plot(result: xr.Dataset, width: float | None = None) -> list[Plate]:
    shown, config = result.isel(seed=0), ll.settings(result)
    losses, ratios = ll.plot.shared_scale([shown]), ll.plot.shared_scale([shown], "ratio", vmin=0, vmax=0.5)
    figure, axes = maps(2, 2, width, aspect=0.72, extra=4)
    spectra, densities = ll.plot.panels(1, 2, width=width, aspect=0.7, sharey=True)
    ends = []
    for (loss, ratio), density, kind in zip(axes.T, densities, KINDS, strict=True):
        one = shown.sel(net=kind)
        ll.plot.contour(one, loss, scale=losses, colorbar=False)
        ll.plot.contour(one, ratio, variable="ratio", scale=ratios, levels=[0.1, 0.25, 0.5, 1], colorbar=False)
        density.semilogy(one.eigenvalue, one.density / one.density.max(), color=COLOURS[kind])
        density.set(xlabel="eigenvalue", ylim=(1e-6, 2))
        ends.append(f"{kind}: {one.smallest:.3g} to {one.largest:.3g}, trace {one.trace:.3g} ± {one.trace_stderr:.1g}")
    for ax in axes.flat:
        ax.label_outer()
    densities[0].set_ylabel("density, relative to its peak")
    ll.plot.letter(axes.flat, [*KINDS, *KINDS])
    ll.plot.letter(densities, KINDS)
    ll.plot.add_colorbar(axes[0], losses, "loss")
    ll.plot.add_colorbar(axes[1], ratios, "|smallest / largest|")
    nets = f"{config['depth']}-layer {subject(result)}, on {config['examples']} examples (first seed)"
    return [
        Plate(figure, f"The loss, and the ratio of the Hessian's extreme eigenvalues, of {nets}."),
        Plate(spectra, f"Spectra at the minima, each on its own scale. Eigenvalues, {'; '.join(ends)}."),
    ]


if __name__ == "__main__":
    main(__file__)
