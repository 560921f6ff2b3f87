"""Vanishing and exploding gradients, layer by layer, at initialisation."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr

import lossland as ll

from .common import KINDS, Study, gap, subject, sweep_past_divergence
from .drawing import Plate, bands, legend, over_seeds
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


def plot(result: xr.Dataset, width: float | None = None) -> list[Plate]:
    figure, axes = ll.plot.panels(2, 3, width=width, extra=2)
    cases = [(norm, activation) for norm in ("none", "batch") for activation in ACTIVATION_INITS]
    for ax, (norm, activation) in zip(axes.flat, cases, strict=True):
        bands(result.value.sel(norm=norm, activation=activation), ax, yscale="log")
        low, high = ax.get_ylim()
        ax.set(ylim=(min(low, 1e-3), max(high, 1e5)), xlabel="layer", ylabel="gradient norm")
    for ax in axes.flat:
        ax.locator_params("y", numticks=5)
    legend(figure, axes[0, 0])
    ll.plot.letter(axes.flat, [f"{a}, {'BN' if norm == 'batch' else 'no norm'}" for norm, a in cases])
    caption = (
        f"The loss's gradient by layer, counted from the input, at initialisation, for {subject(result)}. BN is batch "
        f"norm, and (a) has its own scale. {over_seeds(result)}"
    )
    return [Plate(figure, caption)]


if __name__ == "__main__":
    main(__file__)
