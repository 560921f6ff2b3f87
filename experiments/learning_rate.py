"""Final loss over depth and learning rate, with and without shortcuts."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
import xarray as xr
from matplotlib.colors import LogNorm

import lossland as ll

from .common import CHANCE_LOSS, KINDS, Study, gap, scores, subject, sweep_past_divergence
from .drawing import COLOURS, Plate, bands, legend, log_ticks, over_seeds
from .runner import main

TARGET_LOSS = 0.5


@dataclass(frozen=True)
class Config(Study):
    depths: tuple[int, ...] = (4, 8, 16, 32)
    rates: tuple[float, ...] = (0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10)
    width: int = 32
    recipe: ll.Recipe = ll.Recipe(steps=400, batch_size=64, clip=None)
    seeds: int = 5


PRESETS = {
    "smoke": Config(depths=(4, 6), rates=(0.1, 1), width=8, recipe=ll.Recipe(steps=10), seeds=2),
    "default": Config(),
    "paper": Config(depths=(8, 20, 32, 56, 110), recipe=ll.Recipe(steps=3000, clip=None), seeds=20),
}


def run(config: Config) -> xr.Dataset:
    data = config.load().train

    def study(net: str, depth: jax.Array, rate: jax.Array, seed: jax.Array) -> dict[str, jax.Array]:
        loss, recipe = config.loss(net, max(config.depths), config.width), replace(config.recipe, learning_rate=rate)
        trained = ll.train(loss, data, recipe, jax.random.key(seed), depth=depth)
        return {
            "loss": scores(trained, data)[0],
            "steps": ll.measures.steps_to_reach(trained.losses, TARGET_LOSS),
        }

    result = sweep_past_divergence(
        study, {"net": KINDS, "depth": config.depths, "rate": config.rates, "seed": config.seed_list}
    )
    learned = result.loss < 0.9 * CHANCE_LOSS
    best = result.loss.fillna(np.inf).median("seed").argmin("rate")
    return result.assign(
        stable_rate=result.rate.where(learned).max("rate"),
        fewest_steps=result.steps.min("rate"),
        poor=~(result.loss.isel(rate=best).drop_vars("rate") < TARGET_LOSS),
    )


def claims(result: xr.Dataset) -> list[ll.Claim]:
    deepest = result.isel(depth=-1)
    # A run that never reaches the target counts as needing just the steps that it had.
    steps = deepest.fewest_steps.clip(max=ll.settings(result)["recipe"]["steps"])
    return [
        ll.claims.above("deepest: largest stable rate, residual less plain", gap(deepest.stable_rate.fillna(0)), 0),
        ll.claims.below(f"deepest: steps to a loss of {TARGET_LOSS}, residual less plain", gap(steps), 0),
        ll.claims.below("deepest: share of poor minima, residual less plain", gap(deepest.poor.astype(float)), 0),
    ]


def plot(result: xr.Dataset, width: float | None = None) -> list[Plate]:
    tables, grids = ll.plot.panels(1, 2, width=width, least=26, aspect=0.36, extra=3.5)
    rates = [f"{rate:g}" for rate in result.rate.values]
    for ax, kind in zip(grids, KINDS, strict=True):
        medians = result.loss.sel(net=kind).fillna(np.inf).median("seed").values
        image = ax.imshow(medians, norm=LogNorm(1e-3, 3), origin="lower", aspect="auto")
        for (row, column), value in np.ndenumerate(medians):
            text = f"{value:.{1 if value < 0.1 else 2}g}" if np.isfinite(value) else "NaN"
            ink = {"color": "white" if value < 0.2 else "black", "size": ll.plot.small_text()}
            ax.text(column, row, text, ha="center", va="center", **ink)
        ax.set_xticks(range(len(rates)), rates)
        ax.set_yticks(range(result.sizes["depth"]), result.depth.values)
        ax.set(xlabel="peak learning rate", ylabel="depth")
    bar: dict[str, Any] = {"extend": "both", "location": "bottom", "shrink": 0.7, "aspect": 35, "pad": 0.03}
    tables.colorbar(image, ax=grids, label="final training loss (median)", **bar)
    ll.plot.letter(grids, KINDS)

    figure, axes = ll.plot.panels(1, 3, width=width, least=15, aspect=0.5, extra=2)
    bands(result.stable_rate, axes[0], yscale="log", ylabel="learning rate")
    axes[0].set_yticks(result.rate, rates)
    axes[0].set_yticks([], minor=True)
    bands(result.fewest_steps, axes[1], ylabel=f"steps to {TARGET_LOSS}", ylim=(0, None))
    for kind, style in zip(KINDS, [".--", ".-"], strict=True):
        axes[2].plot(result.depth, 100 * result.poor.sel(net=kind).mean("seed"), style, color=COLOURS[kind])
    axes[2].set(xlabel="depth", ylabel=f"seeds over {TARGET_LOSS}, %", ylim=(-4, 104))
    for ax in axes:
        log_ticks(ax, result.depth)
    legend(figure, axes[0], crosses="never")
    ll.plot.letter(axes, ["largest stable rate", "speed", "poor minima"])
    caption = (
        f"(a) The largest rate that ends under a loss of {0.9 * CHANCE_LOSS:.2f}. (b) Steps to a loss of {TARGET_LOSS} "
        "at the best rate; crosses mark seeds that never get there. (c) The seeds that end above that loss at the "
        f"best rate. {over_seeds(result)}"
    )
    return [Plate(tables, f"Learning rate and depth, for {subject(result)} with batch norm."), Plate(figure, caption)]


if __name__ == "__main__":
    main(__file__)
