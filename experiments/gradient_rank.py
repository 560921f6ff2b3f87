"""How close the input gradients of a batch of real examples are to white noise, against depth."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr

import lossland as ll

from .common import CIFAR, KINDS, branch_of, gap, loss_direction, main, some, subject
from .drawing import bands, dots, legend, log_ticks, over_seeds
from .li_pair import BATCHES, OVER_BATCHES, PairStudy

DESIGN = 2
NETS = {"plain": ("plain", 1.0), "residual": ("residual", 1.0), "scaled residual": ("residual", 0.1)}


@dataclass(frozen=True)
class Config(PairStudy):
    depths: tuple[int, ...] = (2, 4, 6, 8, 14, 26, 50)
    width: int = 128
    """At least the number of inputs, or else the first layer bounds the rank."""
    examples: int = 256
    seeds: int = 10


PRESETS = {
    "smoke": Config(data="digits", depths=(2, 4), width=16, examples=16, seeds=2),
    "default": Config(),
    "paper": Config(depths=(8, 14, 20, 32, 50), width=16, seeds=30, **CIFAR),
}


def _whiteness(loss: Any, params: Any, state: Any, batch: Any, key: jax.Array, mode: str = "eval") -> jax.Array:
    """The relative effective rank of each example's gradient of its own loss, with all scaled to one length.

    As they are, a few long gradients would lower the rank whatever their directions.
    """

    # With the statistics fixed, no example's outputs depend on another's input.
    outputs, back = jax.vjp(lambda x: loss.net.forward(params, x, state, mode=mode).output, loss.prepare(batch[0]))
    rows = back(loss_direction(outputs, batch[1]))[0].reshape(len(outputs), -1)
    rows /= jnp.maximum(jnp.abs(rows).max(1, keepdims=True), 1e-30)
    return ll.relative_effective_rank(rows / jnp.maximum(jnp.linalg.norm(rows, axis=1, keepdims=True), 1e-30), key)


def _at_start(loss: ll.Objective, batch: Any, key: jax.Array) -> jax.Array:
    return _whiteness(loss, *loss.net.init(key), batch, jax.random.fold_in(key, 2), "frozen")


def run(config: Config) -> xr.Dataset:
    pair, depths = config.pair("train", config.examples), sorted(config.depths)
    # A Gaussian layer would colour even white noise, and so cap the measure at about two thirds.
    options = {"init": "orthogonal"} | ({} if config.branch else {"placement": "preactivation"})
    losses = {
        (net, depth): config.loss(kind, depth, config.width, scale=scale, **options)
        for net, (kind, scale) in NETS.items()
        for depth in depths
    }

    measures = {case: ll.cached(jax.jit(partial(_at_start, loss))) for case, loss in losses.items()}

    def untrained(net: str, depth: int, seed: jax.Array) -> dict[str, Any]:
        batch = some(config.train, config.examples, seed)
        return {"at_start": measures[net, depth](batch, seed)}

    result = ll.repeat(untrained, {"net": NETS, "depth": depths, "seed": config.keys})
    if pair is None:
        return result
    nets, batches = pair

    def trained(li_net: str, batch: int) -> dict[str, Any]:
        net = nets[li_net]
        measure = ll.cached(partial(_whiteness, net.loss))
        return {"trained": measure(net.params, net.state, batches[batch], jax.random.key(config.seed))}

    return result.merge(ll.repeat(trained, {"li_net": KINDS, "batch": range(BATCHES)}))


def claims(result: xr.Dataset) -> list[ll.Claim]:
    plain, (first, last) = result.at_start.sel(net="plain"), result.depth.values[[0, -1]]
    # Without a block the nets are the same, and at great depth both are white.
    mean = result.at_start.where(result.depth > 2, drop=True).mean("depth", skipna=False)
    found = [
        ll.claims.above(
            f"An untrained plain net's gradients are whiter at depth {last} than at depth {first}.",
            plain.sel(depth=last) - plain.sel(depth=first),
            0,
        ),
        ll.claims.below(
            "On average over depths, shortcuts make an untrained net's gradients less white.", gap(mean), 0
        ),
        ll.claims.below(
            "On average over depths, scaling the branches by 0.1 makes a residual net's gradients less white.",
            gap(mean, "scaled residual", "residual"),
            0,
        ),
    ]
    if "trained" in result:
        sentence = "In Li et al.'s trained pair, the residual net's gradients are less white than the plain net's."
        found.append(ll.claims.below(sentence, gap(result.trained, dim="li_net"), 0, over=OVER_BATCHES))
    return found


def plot(result: xr.Dataset, width: float | None = None) -> list[ll.Plate]:
    has_pair = "trained" in result
    figure, (axes,) = ll.plot.panels(
        1, 1 + has_pair, width=width, aspect=0.7 if has_pair else 0.5, extra=2, squeeze=False
    )
    label = "relative rank"
    bands(result.at_start, axes[0], ylabel=label, ylim=(0, 1.02))
    log_ticks(axes[0], result.depth)
    if has_pair:
        dots(result.trained, axes[1], "li_net", xlabel=label, xlim=(0, max(1, np.max(result.trained.values))))
    legend(figure, axes[0])
    ll.plot.letter(axes, ["untrained", "Li et al.'s trained pair"])
    weights = "an orthogonal first layer" if branch_of(result) else "orthogonal weights"
    caption = (
        f"The relative effective rank of the input gradients of up to {ll.settings(result)['examples']} examples, each "
        f"scaled to one length; white noise has 1. (a) Untrained {subject(result)}, with {weights}. "
        f"{over_seeds(result)}"
    )
    return [ll.Plate(figure, caption + " (b) Two given ResNet-56s on CIFAR-10, a dot for each batch." * has_pair)]


if __name__ == "__main__":
    main(__file__)
