"""How close the input gradients of a batch of real images are to white noise, against depth."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import xarray as xr

import lossland as ll

from .common import KINDS, Study, gap, subject
from .drawing import Plate, bands, dots, legend, log_ticks, over_seeds
from .runner import main

# A few large gradients lower the rank whatever their directions; at equal length only directions count.
LENGTHS = ["as they are", "at equal length"]
NETS = {"plain": ("plain", 1.0), "residual": ("residual", 1.0), "scaled residual": ("residual", 0.1)}


@dataclass(frozen=True)
class Config(Study):
    depths: tuple[int, ...] = (2, 4, 8, 14, 26, 50)
    width: int = 128
    images: int = 256
    seeds: int = 10


PRESETS = {
    "smoke": Config(depths=(4,), width=16, images=16, seeds=2),
    "default": Config(),
    "paper": Config(depths=(8, 14, 20, 32, 50), width=16, seeds=30, cifar=True),
}


def run(config: Config) -> xr.Dataset:
    def whiteness(loss: ll.Objective, params: Any, state: Any, data: Any, key: jax.Array) -> jax.Array:
        """The relative effective rank of each image's gradient of its own loss, in both of LENGTHS."""
        chosen = jax.random.choice(key, len(data[1]), (config.images,), replace=False)
        x, y = jnp.asarray(data[0])[chosen].astype(float), jnp.asarray(data[1])[chosen]
        state = loss.calibrate(params, (x, y)) if state is None else state
        # With the statistics fixed, an image enters only its own term of the sum.
        rows = jax.grad(lambda x: loss(params, (x, y), state)["loss"].sum())(x).reshape(len(x), -1)
        units = rows / jnp.maximum(jnp.abs(rows).max(1, keepdims=True), 1e-30)
        units /= jnp.maximum(jnp.linalg.norm(units, axis=1, keepdims=True), 1e-30)
        return jnp.stack([ll.relative_effective_rank(matrix, key) for matrix in (rows, units)])

    def at_start(net: str, depth: int, seed: jax.Array) -> jax.Array:
        loss = config.loss(NETS[net][0], depth, config.width, scale=NETS[net][1], placement="preactivation")
        weights_key, batch_key = jax.random.split(jax.random.key(seed))
        return whiteness(loss, loss.net.init(weights_key)[0], None, config.load().train, batch_key)

    axes = {"net": NETS, "depth": config.depths, "seed": config.seed_list}
    result = ll.sweep(at_start, axes, static=["depth"], dims={"value": ["lengths"]}, coords={"lengths": LENGTHS})
    result = result.rename(value="at_start")
    if config.checkpoints or config.cifar:
        data, compiled = config.load_cifar().train, jax.jit(whiteness, static_argnums=0)
        ranks = [
            [compiled(net.loss, net.params, net.state, data, jax.random.key(seed)) for seed in config.seed_list]
            for net in map(config.li_net, KINDS)
        ]
        result["trained"] = xr.DataArray(ranks, {"li_net": list(KINDS), "seed": result.seed, "lengths": LENGTHS})
    return result


def claims(result: xr.Dataset) -> list[ll.Claim]:
    result = result.sel(lengths=LENGTHS[0])
    deepest, plain = result.at_start.isel(depth=-1), result.at_start.sel(net="plain")
    found = [
        ll.claims.above("plain net's relative rank, deepest less shallowest", plain[-1] - plain[0], 0),
        ll.claims.below("at the greatest depth, residual less plain", gap(deepest), 0),
        ll.claims.below("the same, scaled residual less residual", gap(deepest, "scaled residual", "residual"), 0),
    ]
    if "trained" in result:
        found.append(
            ll.claims.below("Li et al.'s trained pair, residual less plain", gap(result.trained, dim="li_net"), 0)
        )
    return found


def plot(result: xr.Dataset, width: float | None = None) -> list[Plate]:
    figure, axes = ll.plot.panels(1 + ("trained" in result), 2, width=width, aspect=0.65, extra=2, squeeze=False)
    label = "relative rank"
    for column, lengths in zip(axes.T, LENGTHS, strict=True):
        one = result.sel(lengths=lengths)
        bands(one.at_start, column[0], ylabel=label, ylim=(0, 1))
        log_ticks(column[0], result.depth)
        if "trained" in result:
            dots(one.trained, column[1], "li_net", xlabel=label, xlim=(0, 1.1 * one.trained.max()))
    legend(figure, axes[0, 0])
    ll.plot.letter(axes.flat, [*LENGTHS, *["trained"] * 2])
    caption = (
        f"The input gradients of {ll.settings(result)['images']} images, as they are and scaled to equal length; white "
        f"noise has a relative effective rank of 1. (a, b) Untrained {subject(result)}. {over_seeds(result)}"
    )
    trained = " (c, d) Li et al.'s trained ResNet-56s on CIFAR-10, a dot for each batch." * ("trained" in result)
    return [Plate(figure, caption + trained)]


if __name__ == "__main__":
    main(__file__)
