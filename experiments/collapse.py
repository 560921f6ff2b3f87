"""A stack of linear layers is one layer; with a non-linearity it is not."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np
import xarray as xr
from matplotlib.figure import Figure

import lossland as ll
from lossland.nets import MLP

from .common import Study, stack
from .runner import main


@dataclass(frozen=True)
class Config(Study):
    sizes: tuple[int, ...] = (64, 32, 16, 10)
    recipe: ll.Recipe = ll.Recipe(steps=500)
    seeds: int = 5


PRESETS = {
    "smoke": Config(recipe=ll.Recipe(steps=10), seeds=2),
    "default": Config(),
    "paper": Config(sizes=(64, 128, 64, 10), seeds=20),
}


def run(config: Config) -> xr.Dataset:
    data = config.load()

    def compare(activation: Any, seed: int) -> xr.Dataset:
        net = MLP(config.sizes, activation)
        loss = ll.Objective(net).standardised(data.train[0])
        params, x = ll.train(loss, data.train, config.recipe, jax.random.key(seed)).params, loss.prepare(data.test[0])
        if activation == "linear":
            single, product = ll.nets.collapse(net, params)
        else:
            # No layer comes closer on these very digits than the least-squares one.
            fit = np.linalg.lstsq(np.c_[np.ones(len(x)), x.reshape(len(x), -1)], net.apply(params, x))[0]
            single, product = ll.nets.from_matrices([fit.T])
        deep, flat = np.asarray(net.apply(params, x)), np.asarray(single.apply(product, x))
        miss = np.linalg.norm(deep - flat) / np.linalg.norm(deep)
        return xr.Dataset({"deep": ("logit", deep[:60].ravel()), "single": ("logit", flat[:60].ravel()), "miss": miss})

    return stack("activation", ["linear", "tanh"], lambda name: stack("seed", config.seed_list, partial(compare, name)))


def claims(result: xr.Dataset) -> list[ll.Claim]:
    return [
        ll.claims.always("linear net: relative miss of the one layer", result.miss.sel(activation="linear"), most=1e-5),
        ll.claims.always(
            "tanh net: relative miss of the best single layer", result.miss.sel(activation="tanh"), least=0.1
        ),
    ]


def plot(result: xr.Dataset) -> Figure:
    figure, axes = ll.plot.panels(2, 2, (4.4, 3.4))
    example = ll.nets.from_matrices([[[0.5, 1, -0.5], [-1, 0.5, 1]], [[0.1, 2, -1]]], "linear")
    for ax, (_, params) in zip(axes[0], [example, ll.nets.collapse(*example)], strict=True):
        ll.plot.network(ll.nets.to_matrices(params), ax)
    sizes = ll.settings(result)["sizes"]
    deep, single = (ll.nets.summary(MLP(s)).parameters for s in (sizes, (sizes[0], sizes[-1])))
    for ax, name, colour in zip(axes[1], result.activation.values, ll.plot.COLOURS[1::-1], strict=True):
        one = result.sel(activation=name).isel(seed=0)
        layer = "the matrices' product" if name == "linear" else "the best single layer"
        ax.axline((0, 0), slope=1, color="0.6", linewidth=0.8, zorder=0)
        ax.scatter(one.single, one.deep, 5, colour, label=f"relative miss {float(one.miss):.2g}")
        ax.set(xlabel=f"logit of {layer} ({single:,} parameters)", ylabel=f"logit of the net ({deep:,} parameters)")
        ax.legend(frameon=False, fontsize=9, loc="upper left")
    shape = "-".join(map(str, sizes))
    titles = ["a linear 2-2-1 net (biases in the circles)", "the one layer that equals it"]
    ll.plot.letter(axes.flat, titles + [f"{name} {shape}, trained on digits" for name in result.activation.values])
    return figure


if __name__ == "__main__":
    main(__file__)
