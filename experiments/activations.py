"""Each activation beside its derivative; bounded ones hold signals in, and nothing below a step learns."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from matplotlib.figure import Figure

import lossland as ll
from lossland.nets import ACTIVATIONS, MLP

from .common import Study, bands, dots
from .runner import main

RANGES = {
    "linear": "(−∞, ∞)",
    "step": "{0, 1}",
    "sigmoid": "(0, 1)",
    "tanh": "(−1, 1)",
    "relu": "[0, ∞)",
    "leaky_relu": "(−∞, ∞)",
    "gelu": "[−0.17, ∞)",
}
BOUNDED = ["step", "sigmoid", "tanh"]


@dataclass(frozen=True)
class Config(Study):
    depth: int = 20
    recipe: ll.Recipe = ll.Recipe(steps=300, weight_decay=0.0)
    seeds: int = 5


PRESETS = {
    "smoke": Config(depth=2, recipe=ll.Recipe(steps=5, weight_decay=0.0), seeds=2),
    "default": Config(),
    "paper": Config(depth=50, seeds=30),
}


def run(config: Config) -> xr.Dataset:
    data, z = config.load().train, np.linspace(-3, 3, 240)

    def measure(activation: Any, seed: jax.Array) -> dict[str, jax.Array]:
        key, deep = jax.random.key(seed), MLP((64,) * (config.depth + 2), activation)
        loss = ll.Objective(MLP((64, 32, 10), activation)).standardised(data[0])
        doubled = jax.tree.map(lambda weights: 2 * weights, deep.init(key)[0])
        layers = deep.layers(doubled, loss.prepare(data[0][:128]))[:-1]
        before: Any = loss.net.init(key)[0]
        after = ll.train(loss, data, config.recipe, key).params
        moved = [
            jnp.linalg.norm(b.weight - a.weight) / jnp.linalg.norm(a.weight) for a, b in zip(before, after, strict=True)
        ]
        return {
            "output": ACTIVATIONS[activation](jnp.asarray(z)),
            "derivative": ll.input_gradients(ACTIVATIONS[activation], z),
            "signal": jnp.array([jnp.mean(layer.outputs**2) ** 0.5 for layer in layers]),
            "hidden_moved": moved[0],
            "output_moved": moved[1],
        }

    dims, coords = (
        {"output": ["z"], "derivative": ["z"], "signal": ["layer"]},
        {"z": z, "layer": np.arange(config.depth) + 1},
    )
    return ll.sweep(measure, {"activation": RANGES, "seed": config.seed_list}, dims=dims, coords=coords)


def claims(result: xr.Dataset) -> list[ll.Claim]:
    last, step = result.signal.isel(layer=-1), result.sel(activation="step")
    return [
        ll.claims.always("bounded activations: the last layer's signal", last.sel(activation=BOUNDED), most=1),
        ll.claims.always("unbounded ones: its log10", np.log10(last.drop_sel(activation=BOUNDED)), least=2),
        ll.claims.always("change of the weights below a step unit", step.hidden_moved, most=0),
        ll.claims.above("change of the weights above it", step.output_moved, 0.01),
        ll.claims.always(
            "change below any other activation", result.hidden_moved.drop_sel(activation="step"), least=0.01
        ),
    ]


def plot(result: xr.Dataset) -> Figure:
    figure = ll.plot.figure(13, 6)
    top, bottom = figure.subfigures(2, 1, squeeze=False, height_ratios=(1, 1.5)).ravel()
    for ax, name, colour in zip(top.subplots(1, len(RANGES), sharey=True), RANGES, ll.plot.COLOURS, strict=True):
        one = result.sel(activation=name).isel(seed=0)
        ax.plot(one.z, one.output, color=colour, linewidth=2, label="$f(z)$")
        ax.plot(one.z, one.derivative, "--", color="0.35", linewidth=1.2, label="$f\\,'(z)$")
        ax.set(xlabel="$z$", ylim=(-1.5, 2.5))
        ax.set_title(f"{name.replace('_', ' ')}\nrange {RANGES[name]}", fontsize=10)
        ax.grid(color="0.92")
    top.axes[0].legend(frameon=False, fontsize=8, loc="upper left")
    growth, learning = axes = bottom.subplots(1, 2)
    bands(result.signal, growth, "activation", yscale="log", ylabel="root mean square of the outputs")
    dots(
        result.hidden_moved,
        learning,
        "activation",
        xlabel="relative change of the hidden layer's weights, a dot a seed",
    )
    ll.plot.letter(
        axes,
        [
            "signals under weights twice He's size (relu, leaky relu and gelu overlap)",
            "training a 64-32-10 net on digits",
        ],
    )
    return figure


if __name__ == "__main__":
    main(__file__)
