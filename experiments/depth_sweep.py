"""He et al.'s degradation: a deeper plain net has a higher training error, where a residual net gains from depth."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import jax
import numpy as np
import xarray as xr
from matplotlib import colormaps

import lossland as ll

from .common import (
    CIFAR,
    HE_RECIPE,
    MNIST1D_RECIPE,
    BranchStudy,
    depth_label,
    expecting_divergence,
    gap,
    loss_and_error,
    main,
    scores,
    some,
    subject,
)
from .drawing import bands, legend, log_ticks, over_seeds

DESIGN = 2
LOOKS_LINEAR = {"placement": "preactivation", "norm": "none", "activation": "crelu", "init": "looks_linear"}
SPLITS = {"train": "training", "test": "test"}
# Where a run has both, training errors are judged between these: a shallower net is too small to fit MNIST-1D, and a
# deeper plain one does not train at all.
GRADUAL = (8, 32)


@dataclass(frozen=True)
class Config(BranchStudy):
    depths: tuple[int, ...] = (4, 8, 20, 32, 56)
    width: int = 64
    nets: tuple[Literal["plain", "residual", "pre-activation", "looks-linear"], ...] = (
        "plain",
        "residual",
        "pre-activation",
    )
    """A looks-linear net has neither shortcuts nor batch norm, and trains at a tenth of the rate."""
    recipe: ll.Recipe = MNIST1D_RECIPE
    snapshots: int = 11
    """How often the error is measured during training."""
    curve_examples: int = 2000
    """Of each split, for those measurements. The final errors take all."""


PRESETS = {
    "smoke": Config(data="digits", depths=(4, 6), width=8, recipe=ll.Recipe(steps=10), snapshots=3, seeds=2),
    "default": Config(),
    "paper": Config(
        depths=(20, 32, 44, 56, 110), width=16, recipe=HE_RECIPE, snapshots=33, curve_examples=10_000, **CIFAR
    ),
}


def run(config: Config) -> xr.Dataset:
    splits = {"train": config.train, "test": config.test}
    samples = {name: some(split, config.curve_examples) for name, split in splits.items()}

    def loss_of(net: str, depth: int) -> ll.Objective:
        if net == "looks-linear":
            return config.loss("plain", depth, config.width, **LOOKS_LINEAR)
        return config.loss(net, depth, config.width, **({} if net == "plain" else {"shortcut": "identity"}))

    nets = config.among(config.nets)
    losses = {(net, depth): loss_of(net, depth) for net in nets for depth in config.depths}

    def errors(net: Any, depth: int, seed: jax.Array) -> dict[str, Any]:
        recipe = replace(
            config.recipe, learning_rate=config.recipe.learning_rate / (10 if net == "looks-linear" else 1)
        )
        trained = ll.train(losses[net, depth], config.train, recipe, seed, snapshots=config.snapshots)
        steps, *path = zip(*trained.snapshots, strict=True)
        stacked = [jax.tree.map(lambda *leaves: np.stack(leaves), *trees) for trees in path]
        found: dict[str, Any] = {name: scores(trained, split)[1] for name, split in splits.items()}
        for name, sample in samples.items():
            curve = ll.cached(partial(_errors_along, trained.loss))(stacked, sample)
            found[f"{name}_curve"] = xr.DataArray(curve, {"step": list(steps)})
        return found

    with expecting_divergence():
        result = ll.repeat(errors, {"net": nets, "depth": sorted(config.depths), "seed": config.keys})
    return result.assign(guess_error=config.guess_error)


def _errors_along(loss: ll.Objective, path: Any, split: Any) -> jax.Array:
    return jax.lax.map(lambda snapshot: loss_and_error(loss, snapshot[0], snapshot[1], split)[1], path)


def claims(result: xr.Dataset) -> list[ll.Claim]:
    nets, depths, found = result.net.values.tolist(), result.depth.values.tolist(), []
    ends = depths[0], depths[-1]

    def change(net: str, split: str, low: int, high: int) -> tuple[str, xr.DataArray]:
        errors = result[split].sel(net=net)
        return f"From depth {low} to {high}, the {net} net's {SPLITS[split]} error", errors.sel(
            depth=high
        ) - errors.sel(depth=low)

    low, high = GRADUAL if set(GRADUAL) <= set(depths) else ends
    for net in nets if len(depths) > 1 else ():
        words, rise = change(net, "train", low, high)
        if net == "plain":
            found.append(ll.claims.above(f"{words} rises.", rise, 0))
            continue
        # The error of a net that learns nothing does not rise either.
        learned = rise.where(result.train.sel(net=net, depth=low) < result.guess_error / 2)
        found.append(ll.claims.below(f"{words} falls, or rises by less than one point.", learned, 0.01))
        # Also from the second depth, since the first net may merely be too small.
        for start in dict.fromkeys([ends[0], low]):
            words, rise = change(net, "test", start, ends[1])
            found.append(ll.claims.below(f"{words} falls.", rise, 0))
    for net in [net for net in nets if net != "plain" and "plain" in nets]:
        sentence = f"At depth {high}, the {net} net has a lower training error than the plain one."
        found.append(ll.claims.below(sentence, gap(result.train.sel(depth=high), net), 0))
    return found


def plot(result: xr.Dataset, width: float | None = None) -> list[ll.Plate]:
    return [_by_depth(result, width), _by_step(result, width)]


def _error_axis(ax: Any, split: str) -> None:
    # It spreads small errors as a logarithm would, and has room for 0.
    ax.set_yscale("function", functions=(lambda error: np.sqrt(np.maximum(error, 0)), np.square))
    ticks = [0, 2, 10, 25, 50, 100]
    ax.set_yticks(ticks, map(str, ticks))
    ax.set(ylabel=f"{SPLITS[split]} error, %", ylim=(0, 100))


def _by_depth(result: xr.Dataset, width: float | None) -> ll.Plate:
    figure, axes = ll.plot.panels(1, 2, width=width, extra=2)
    for ax, split in zip(axes, SPLITS, strict=True):
        bands(100 * result[split], ax, xlabel=depth_label(result))
        _error_axis(ax, split)
        log_ticks(ax, result.depth)
    legend(figure, axes[0])
    ll.plot.letter(axes, [f"{name} error" for name in SPLITS.values()])
    config = ll.settings(result)
    caption = (
        f"Final errors against depth, of {subject(result)}. All have width {config['width']} and train for "
        f"{config['recipe']['steps']:,} steps, and one seed gives them the same batches. "
        f"Errors are on a square-root scale. {over_seeds(result)}"
    )
    return ll.Plate(figure, caption)


def _by_step(result: xr.Dataset, width: float | None) -> ll.Plate:
    figure, axes = ll.plot.panels(2, result.sizes["net"], width=width, extra=2, aspect=0.9, squeeze=False)
    colours, titles = colormaps["viridis"](np.linspace(0, 0.85, result.sizes["depth"])), []
    for row, split in zip(axes, SPLITS, strict=True):
        for ax, net in zip(row, result.net.values, strict=True):
            for index, (depth, colour) in enumerate(zip(result.depth.values, colours, strict=True)):
                line: dict[str, Any] = {
                    "color": colour,
                    "ls": ll.plot.DASHES[index % len(ll.plot.DASHES)],
                    "marker": None,
                }
                ll.plot.band(
                    100 * result[f"{split}_curve"].sel(net=net, depth=depth), ax, label=f"depth {depth}", **line
                )
            if own := ax.get_legend():
                own.remove()
            _error_axis(ax, split)
            titles.append(net)
    legend(figure, axes[0, 0])
    ll.plot.letter(axes.flat, titles)
    caption = (
        f"Errors of {subject(result)} by training step, on up to {ll.settings(result)['curve_examples']:,} examples of "
        f"each split. They are on a square-root scale. {over_seeds(result)}"
    )
    return ll.Plate(figure, caption)


if __name__ == "__main__":
    main(__file__)
