"""A stack of linear layers is one layer; with a non-linearity it is not."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np
import xarray as xr

import lossland as ll
from lossland.nets import MLP

from .common import Study, stack
from .drawing import Plate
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


def plot(result: xr.Dataset, width: float | None = None) -> list[Plate]:
    figure, axes = ll.plot.panels(2, 2, width=width, aspect=0.7)
    example = ll.nets.from_matrices([[[0.5, 1, -0.5], [-1, 0.5, 1]], [[0.1, 2, -1]]], "linear")
    for ax, (_, params) in zip(axes[0], [example, ll.nets.collapse(*example)], strict=True):
        ll.plot.network(ll.nets.to_matrices(params), ax)
    titles = ["a linear net", "its one layer"]
    for ax, name, colour in zip(axes[1], result.activation.values, ll.plot.COLOURS[1::-1], strict=True):
        one = result.sel(activation=name).isel(seed=0)
        ax.axline((0, 0), slope=1, color="0.6", linewidth=0.8, zorder=0)
        ax.scatter(one.single, one.deep, 3, colour, linewidths=0)
        ax.set(xlabel="logit of one layer", ylabel="logit of the net")
        titles.append(f"{name}: miss {float(one.miss):.2g}")
    ll.plot.letter(axes.flat, titles)
    sizes = ll.settings(result)["sizes"]
    deep, single = (ll.nets.summary(MLP(s)).parameters for s in (sizes, (sizes[0], sizes[-1])))
    caption = (
        "(a, b) A linear 2-2-1 net and the one layer that equals it, with biases in the circles. (c, d) "
        f"{'-'.join(map(str, sizes))} nets of {deep:,} parameters, trained on digits, against one layer of {single:,}: "
        "the matrices' product, or for tanh the least-squares layer. Misses are relative."
    )
    return [Plate(figure, caption)]


if __name__ == "__main__":
    main(__file__)
