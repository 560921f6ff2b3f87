"""What the layers of a trained MLP respond to, and how linear the classes are in each."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import xarray as xr

import lossland as ll
from lossland.nets import MLP

from .common import Study, stack
from .drawing import Plate, bands, legend, over_seeds
from .runner import main

SHOWN_UNITS, STRONGEST = 8, 30


@dataclass(frozen=True)
class Config(Study):
    hidden: tuple[int, ...] = (64, 32, 32)
    recipe: ll.Recipe = ll.Recipe(steps=2000, weight_decay=5e-3)
    probe_examples: int = 100
    seeds: int = 5


PRESETS = {
    "smoke": Config(recipe=ll.Recipe(steps=10), seeds=2),
    "default": Config(),
    "paper": Config(hidden=(128, 64, 64, 32), seeds=30),
}


def run(config: Config) -> xr.Dataset:
    data, net = config.load(), MLP((64, *config.hidden, 10))
    loss = ll.Objective(net).standardised(data.train[0])
    (x, y), (test_x, test_y) = data.train, data.test

    def features(params: Any, images: np.ndarray) -> list[np.ndarray]:
        return [images, *(np.asarray(layer.outputs) for layer in net.layers(params, loss.prepare(images))[:-1])]

    def probes(params: Any) -> list[float]:
        few = slice(config.probe_examples)
        pairs = zip(features(params, x[few]), features(params, test_x), strict=True)
        return [ll.linear_probe((seen, y[few]), (unseen, test_y)) for seen, unseen in pairs]

    def study(seed: int) -> xr.Dataset:
        key = jax.random.key(seed)
        params = ll.train(loss, data.train, config.recipe, key).params
        hidden = features(params, x)[1:]
        liveliest = [np.argsort(-outputs.std(0))[:SHOWN_UNITS] for outputs in hidden]
        favourites = [
            np.argsort(-outputs[:, units], axis=0)[:STRONGEST] for outputs, units in zip(hidden, liveliest, strict=True)
        ]
        variables = {
            "probe": (("weights", "layer"), [probes(net.init(key)[0]), probes(params)]),
            "filters": (("unit", "row", "column"), np.asarray(params[0].weight).T[liveliest[0]].reshape(-1, 8, 8)),
            "favourites": (("hidden", "unit", "row", "column"), [x[chosen].mean(0)[..., 0] for chosen in favourites]),
        }
        return xr.Dataset(variables, {"weights": ["untrained", "trained"], "layer": np.arange(len(hidden) + 1)})

    return stack("seed", config.seed_list, study)


def claims(result: xr.Dataset) -> list[ll.Claim]:
    rise = result.probe.isel(layer=-1) - result.probe.isel(layer=0)
    return [
        ll.claims.above("probe accuracy, last hidden layer less pixels", rise.sel(weights="trained"), 0),
        ll.claims.below("the same before training", rise.sel(weights="untrained"), 0),
    ]


def plot(result: xr.Dataset, width: float | None = None) -> list[Plate]:
    one = result.isel(seed=0)
    rows, inches = 1 + one.sizes["hidden"], ll.plot.figure_width(width)
    units = ll.plot.figure(inches, 0.2 + 0.72 * inches * rows / SHOWN_UNITS)
    cells = units.subplots(rows, SHOWN_UNITS, subplot_kw={"xticks": [], "yticks": []})
    limit = float(np.abs(one.filters).max())
    for unit in range(SHOWN_UNITS):
        image = cells[0, unit].imshow(one.filters[unit], "cividis", vmin=-limit, vmax=limit, interpolation="nearest")
        for ax, favourite in zip(cells[1:, unit], one.favourites[:, unit], strict=True):
            ax.imshow(favourite, "Greys", vmin=0, vmax=16, interpolation="nearest")
    units.colorbar(image, ax=cells, label="weight in a filter", aspect=25, pad=0.02)
    for row, ax in enumerate(cells[:, 0]):
        ax.set_ylabel(f"layer {row}" if row else "filters", rotation=0, ha="right", va="center")
    probes, ax = ll.plot.panels(1, 1, width=width, aspect=0.45, extra=2)
    bands(100 * result.probe, ax, "weights", xlabel="layer (0: pixels)", ylabel="test accuracy, %", xticks=result.layer)
    legend(probes, ax)
    caption = (
        f"Each layer's {SHOWN_UNITS} most varying units: the first layer's filters, and the mean of the {STRONGEST} "
        "digits that drive a unit most."
    )
    probed = f"A linear probe fitted on {ll.settings(result)['probe_examples']} digits. {over_seeds(result)}"
    return [Plate(units, caption), Plate(probes, probed)]


if __name__ == "__main__":
    main(__file__)
