"""He et al. 2016: the five orders of weights, normalisation and activation in a residual block."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import xarray as xr

import lossland as ll

from .common import LI_RECIPE, Study, gap, scores, subject, sweep_past_divergence
from .drawing import Plate, dots
from .runner import main

BLOCKS: dict[str, Any] = {
    "original": {},
    "norm after addition": {"placement": "norm_after_add"},
    "ReLU before addition": {"placement": "act_before_add"},
    "ReLU-only pre-activation": {"placement": "act_first"},
    "full pre-activation": {"placement": "preactivation"},
    "LeakyReLU before addition": {"placement": "act_before_add", "activation": "leaky_relu"},
}


@dataclass(frozen=True)
class Config(Study):
    depth: int = 56
    width: int = 32
    recipe: ll.Recipe = ll.Recipe(steps=800, batch_size=64)
    seeds: int = 6


PRESETS = {
    "smoke": Config(depth=4, width=8, recipe=ll.Recipe(steps=5), seeds=2),
    "default": Config(),
    "paper": Config(depth=110, width=16, recipe=LI_RECIPE, seeds=5, cifar=True),
}


def run(config: Config) -> xr.Dataset:
    data = config.load()

    def study(order: str, seed: jax.Array) -> dict[str, jax.Array]:
        loss = config.loss("residual", config.depth, config.width, **BLOCKS[order])
        net = ll.train(loss, data.train, config.recipe, jax.random.key(seed))
        blocks = net.net.forward(net.params, loss.prepare(data.train[0][:256]), net.state).blocks
        branches = jnp.concatenate([one.branch.ravel() for one in (blocks if config.cifar else [blocks])])
        return {
            "train_loss": scores(net, data.train)[0],
            "test_error": scores(net, data.test)[1],
            "negative": jnp.sum(jax.nn.relu(-branches)) / jnp.sum(jnp.abs(branches)),
        }

    return sweep_past_divergence(study, {"order": BLOCKS, "seed": config.seed_list})


def claims(result: xr.Dataset) -> list[ll.Claim]:
    def over_original(name: str) -> xr.DataArray:
        return gap(result.test_error, name, "original", dim="order")

    return [
        ll.claims.always(
            "negative share of a branch that ends in ReLU", result.negative.sel(order="ReLU before addition"), most=0
        ),
        ll.claims.always(
            "the same for LeakyReLU", result.negative.sel(order="LeakyReLU before addition"), least=1e-9, most=0.1
        ),
        ll.claims.above("test error over the original's: norm after addition", over_original("norm after addition"), 0),
        ll.claims.above(
            "test error over the original's: ReLU before addition", over_original("ReLU before addition"), 0
        ),
        ll.claims.below("test error over the original's: full pre-activation", over_original("full pre-activation"), 0),
    ]


def plot(result: xr.Dataset, width: float | None = None) -> list[Plate]:
    figure, axes = ll.plot.panels(1, 3, width=width, least=15, aspect=0.5, extra=1, sharey=True)
    dots(result.train_loss, axes[0], "order", xscale="log", xlabel="training loss")
    dots(100 * result.test_error, axes[1], "order", xlabel="test error, %")
    dots(100 * result.negative, axes[2], "order", xlabel="negative share, %")
    ll.plot.letter(axes, ["fit", "generalisation", "branch signs"])
    caption = (
        f"Residual {subject(result)} with {ll.settings(result)['depth']} layers, by the order of their blocks' steps. "
        "(c) The share of the branches' magnitude that is below zero. A dot is a seed, and a bar their mean."
    )
    return [Plate(figure, caption)]


if __name__ == "__main__":
    main(__file__)
