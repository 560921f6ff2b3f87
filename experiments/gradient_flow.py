"""Vanishing and exploding gradients, layer by layer, at initialisation."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from matplotlib.figure import Figure

import lossland as ll

from .common import KINDS, Study, bands, gap, over_seeds, subject, sweep_past_divergence
from .runner import main

ACTIVATION_INITS = {"sigmoid": "glorot", "tanh": "glorot", "relu": "he"}


@dataclass(frozen=True)
class Config(Study):
    depth: int = 50
    width: int = 128
    seeds: int = 10


PRESETS = {
    "smoke": Config(depth=4, width=8, seeds=2),
    "default": Config(),
    "paper": Config(depth=110, width=512, seeds=30),
}


def run(config: Config) -> xr.Dataset:
    x, y = (array[:256] for array in config.load().train)

    def norms(activation: str, norm: str, net: str, seed: jax.Array) -> jax.Array:
        options = {"activation": activation, "norm": norm, "init": ACTIVATION_INITS[activation]}
        loss: Any = config.loss(net, config.depth, config.width, placement="preactivation", **options)

        def training_loss(params: Any) -> jax.Array:
            return loss.score(loss.net.forward(params, loss.prepare(x), mode="train").output, y)["loss"].mean()

        by_layer = ll.gradient_norms(jax.grad(training_loss)(loss.net.init(jax.random.key(seed))[0]))
        return jnp.stack([by_layer["blocks/layer1"], by_layer["blocks/layer2"]], axis=1).ravel()

    axes: Any = {"activation": ACTIVATION_INITS, "norm": ["none", "batch"], "net": KINDS, "seed": config.seed_list}
    return sweep_past_divergence(norms, axes, dims={"value": ["layer"]}, coords={"layer": np.arange(2, config.depth)})


def claims(result: xr.Dataset) -> list[ll.Claim]:
    logs: Any = np.log10(result.value.astype(float))
    reach = logs.isel(layer=0) - logs.isel(layer=-1)
    plain, residual = reach.sel(net="plain"), reach.sel(net="residual")
    growth = 10 ** (plain.sel(activation="relu", norm="batch") / (result.sizes["layer"] - 1))
    unnormalised = gap(logs.sel(activation="relu", norm="none").isel(layer=0))
    return [
        ll.claims.below(
            "plain sigmoid: log10 of first over last layer's gradient", plain.sel(activation="sigmoid", norm="none"), -6
        ),
        ll.claims.near("the same with shortcuts", residual.sel(activation="sigmoid", norm="none"), 0, 2),
        ll.claims.near("the same, plain ReLU with He's weights", plain.sel(activation="relu", norm="none"), 0, 2),
        ll.claims.near("plain ReLU with batch norm: growth a layer", growth, 1.21, 0.05),
        ll.claims.always(
            "shortcuts and batch norm, any activation: that log10", residual.sel(norm="batch"), least=-2, most=2
        ),
        ll.claims.above("ReLU without norm: log10 of residual over plain gradient", unnormalised, 2),
    ]


def plot(result: xr.Dataset) -> Figure:
    figure, axes = ll.plot.panels(2, 3)
    cases = [(norm, activation) for norm in ("none", "batch") for activation in ACTIVATION_INITS]
    for ax, (norm, activation) in zip(axes.flat, cases, strict=True):
        bands(result.value.sel(norm=norm, activation=activation), ax, legend=ax is axes[0, 0], yscale="log")
        low, high = ax.get_ylim()
        ax.set(ylim=(min(low, 1e-3), max(high, 1e5)), xlabel="layer, from the input", ylabel="gradient norm")
    ll.plot.letter(axes.flat, [f"{a}, {'batch norm' if norm == 'batch' else 'no normalisation'}" for norm, a in cases])
    axes[0, 0].set_title(axes[0, 0].get_title("left") + " (on its own scale)", loc="left", fontsize=10)
    figure.suptitle(
        f"Gradient of the loss by layer at initialisation, {subject(result)} ({over_seeds(result)})", fontsize=11
    )
    return figure


if __name__ == "__main__":
    main(__file__)
