"""He et al.'s degradation: a deeper plain net has a higher training error, and a residual one does not."""

from dataclasses import dataclass
from typing import Any

import jax
import xarray as xr

import lossland as ll

from .common import LI_RECIPE, Study, gap, scores, subject, sweep_past_divergence
from .drawing import Plate, bands, legend, log_ticks, over_seeds
from .runner import main

LOOKS_LINEAR = {"placement": "preactivation", "norm": "none", "activation": "crelu", "init": "looks_linear"}
NETS: dict[str, Any] = {"plain": ("plain", {}), "residual": ("residual", {}), "looks-linear": ("plain", LOOKS_LINEAR)}


@dataclass(frozen=True)
class Config(Study):
    depths: tuple[int, ...] = (8, 20, 32, 56, 110)
    width: int = 32
    recipe: ll.Recipe = ll.Recipe(steps=1000, batch_size=64, optimiser="adam", learning_rate=2e-3, warmup=0.1)


PRESETS = {
    "smoke": Config(depths=(4, 6), width=8, recipe=ll.Recipe(steps=10), seeds=2),
    "default": Config(),
    "paper": Config(depths=(20, 32, 44, 56, 110), width=16, recipe=LI_RECIPE, cifar=True),
}


def run(config: Config) -> xr.Dataset:
    data = config.load()

    def errors(net: str, depth: Any, seed: jax.Array) -> dict[str, jax.Array]:
        # An MLP takes its depth as data, so all depths share one compilation.
        built, used = (depth, None) if config.cifar else (max(config.depths), depth)
        loss = config.loss(NETS[net][0], built, config.width, **NETS[net][1])
        trained = ll.train(loss, data.train, config.recipe, jax.random.key(seed), depth=used)
        return {split: scores(trained, getattr(data, split))[1] for split in ("train", "test")}

    return sweep_past_divergence(errors, {"net": NETS, "depth": config.depths, "seed": config.seed_list})


def claims(result: xr.Dataset) -> list[ll.Claim]:
    rise, deepest = result.train.isel(depth=-1) - result.train.isel(depth=0), result.isel(depth=-1)
    return [
        ll.claims.above("plain: training error, deepest less shallowest", rise.sel(net="plain"), 0.1),
        ll.claims.below("residual: the same", rise.sel(net="residual"), 0.01),
        ll.claims.below("deepest: test error, residual less plain", gap(deepest.test), 0),
        ll.claims.below("deepest: training error, looks-linear less plain", gap(deepest.train, "looks-linear"), 0),
    ]


def plot(result: xr.Dataset, width: float | None = None) -> list[Plate]:
    figure, axes = ll.plot.panels(1, 2, width=width, extra=2, sharey=True)
    for ax, split in zip(axes, ("train", "test"), strict=True):
        bands(100 * result[split], ax, xlabel="depth (weight layers)")
        ax.set_yscale("symlog", linthresh=10, linscale=1.5)
        ax.set_yticks([0, 5, 10, 30, 100], map(str, [0, 5, 10, 30, 100]))
        log_ticks(ax, result.depth)
    axes[0].set(ylabel="error, %", ylim=(-0.5, 100))
    legend(figure, axes[0])
    ll.plot.letter(axes, ["training error", "test error"])
    return [
        Plate(figure, f"Error against depth, for {subject(result)}, on a log scale above 10%. {over_seeds(result)}")
    ]


if __name__ == "__main__":
    main(__file__)
