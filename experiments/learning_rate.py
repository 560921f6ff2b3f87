"""Final loss over depth and learning rate, with and without shortcuts."""

from dataclasses import dataclass, replace

import jax
import numpy as np
import xarray as xr
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

import lossland as ll

from .common import (
    CHANCE_LOSS,
    COLOURS,
    KINDS,
    Study,
    bands,
    gap,
    log_ticks,
    over_seeds,
    scores,
    subject,
    sweep_past_divergence,
)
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


def plot(result: xr.Dataset) -> Figure:
    figure = ll.plot.figure(11.5, 7)
    top, bottom = figure.subfigures(2, 1, squeeze=False).ravel()
    maps, axes = top.subplots(1, 2, sharey=True), bottom.subplots(1, 3)
    for ax, kind in zip(maps, KINDS, strict=True):
        medians = result.loss.sel(net=kind).fillna(np.inf).median("seed").values
        image = ax.imshow(medians, norm=LogNorm(1e-3, 3), origin="lower", aspect="auto")
        for (row, column), value in np.ndenumerate(medians):
            text = f"{value:.2g}" if np.isfinite(value) else "NaN"
            ax.text(column, row, text, ha="center", va="center", size=7.5, color="white" if value < 0.2 else "black")
        ax.set_xticks(range(result.sizes["rate"]), [f"{rate:g}" for rate in result.rate.values])
        ax.set_yticks(range(result.sizes["depth"]), result.depth.values)
        ax.set(xlabel="peak learning rate", ylabel="depth")
    top.colorbar(image, ax=maps, label="final training loss (median)", extend="both")
    bands(result.stable_rate, axes[0], yscale="log", ylabel=f"largest rate that ends under {0.9 * CHANCE_LOSS:.2f}")
    axes[0].set_yticks(result.rate, [f"{rate:g}" for rate in result.rate.values])
    axes[0].set_yticks([], minor=True)
    bands(
        result.fewest_steps,
        axes[1],
        legend=False,
        ylabel=f"steps to a loss of {TARGET_LOSS}, best rate",
        ylim=(0, None),
    )
    axes[1].legend([], frameon=False)
    for kind, marker in zip(KINDS, "os", strict=True):
        axes[2].plot(result.depth, 100 * result.poor.sel(net=kind).mean("seed"), marker=marker, color=COLOURS[kind])
    axes[2].set(xlabel="depth", ylabel=f"seeds ending over {TARGET_LOSS}, best rate, %", ylim=(-4, 104))
    for ax in axes:
        log_ticks(ax, result.depth)
    ll.plot.letter([*maps, *axes], [*KINDS, "largest stable rate", "speed (crosses: never reached)", "poor minima"])
    figure.suptitle(f"Learning rate and depth, {subject(result)} with batch norm ({over_seeds(result)})", fontsize=11)
    return figure


if __name__ == "__main__":
    main(__file__)
