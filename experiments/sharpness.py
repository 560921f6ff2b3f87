"""Li et al. 2018: a line between two minima shows their weights' size, where filter normalisation shows their shape."""

from dataclasses import dataclass
from functools import partial

import jax
import numpy as np
import xarray as xr

import lossland as ll

from .common import Study, gap, stack, subject
from .drawing import Plate, bands, dots, legend, over_seeds
from .runner import main

BATCHES, STEP = ("small", "large"), 0.25


@dataclass(frozen=True)
class Config(Study):
    depth: int = 6
    width: int = 48
    batch_sizes: tuple[int, int] = (16, 512)
    decays: tuple[float, float] = (0.0, 5e-3)
    epochs: int = 60
    slices: int = 4
    seeds: int = 5


PRESETS = {
    "smoke": Config(depth=2, width=8, epochs=1, slices=1, seeds=1),
    "default": Config(),
    "paper": Config(depth=20, width=16, batch_sizes=(128, 8192), decays=(0.0, 5e-4), epochs=300, cifar=True),
}


def run(config: Config) -> xr.Dataset:
    data, loss = config.load(), config.loss("plain", config.depth, config.width)
    along, across = np.linspace(-0.5, 1.5, 41), np.linspace(-1, 1, 41)

    def study(decay: float, seed: int) -> xr.Dataset:
        train_key, *slice_keys = jax.random.split(jax.random.key(seed), 1 + config.slices)
        recipes = [
            ll.Recipe(config.epochs * len(data.train[1]) // size, size, weight_decay=decay, clip=None)
            for size in config.batch_sizes
        ]
        nets = [ll.train(loss, data.train, recipe, train_key) for recipe in recipes]
        line = ll.plane_through([net.params for net in nets], [net.state for net in nets]).surface(
            loss, data.train, x=along
        )

        def sliced(net: ll.Checkpoint, key: jax.Array) -> xr.DataArray:
            return ll.surface(
                loss, net.params, data.train, ll.random_directions(key, net.params, 1), state=net.state, x=across
            ).loss

        variables = {
            "line": ("along", line.loss.values),
            "normalised": (
                ("batch", "across"),
                [np.mean([sliced(net, key) for key in slice_keys], axis=0) for net in nets],
            ),
            "norm": ("batch", [ll.gradient_norms(net.params, {"all": "*/weight"})["all"] for net in nets]),
            "test_error": (
                "batch",
                [1 - ll.evaluate(loss, n.params, data.test, state=n.state)["accuracy"] for n in nets],
            ),
        }
        return xr.Dataset(variables, {"batch": list(BATCHES), "along": along, "across": across})

    return stack("decay", config.decays, lambda decay: stack("seed", config.seed_list, partial(study, decay)))


def claims(result: xr.Dataset) -> list[ll.Claim]:
    def rise(curve: xr.DataArray, dim: str, at: float) -> xr.DataArray:
        left, middle, right = (curve.sel({dim: at + step}, method="nearest", drop=True) for step in (-STEP, 0, STEP))
        return (left + right) / 2 - middle

    on_line = rise(result.line, "along", 1) - rise(result.line, "along", 0)
    normalised = gap(rise(result.normalised, "across", 0), "large", "small", dim="batch")
    norms = gap(result.norm, "large", "small", dim="batch")
    return [
        ll.claims.below("no decay: weight norm, large batch less small", norms.isel(decay=0), 0),
        ll.claims.above("decay: weight norm, large batch less small", norms.isel(decay=1), 0),
        ll.claims.above("no decay: rise along the line, large batch less small", on_line.isel(decay=0), 0),
        ll.claims.below("decay: rise along the line, large batch less small", on_line.isel(decay=1), 0),
        ll.claims.above("no decay: filter-normalised rise, large batch less small", normalised.isel(decay=0), 0),
        ll.claims.above("decay: filter-normalised rise, large batch less small", normalised.isel(decay=1), 0),
    ]


def plot(result: xr.Dataset, width: float | None = None) -> list[Plate]:
    figure, axes = ll.plot.panels(2, 3, width=width, extra=2)
    titles, errors, sizes = [], [], ll.settings(result)["batch_sizes"]
    for (line, slices, norms), decay in zip(axes, result.decay.values, strict=True):
        one = result.sel(decay=decay)
        ll.plot.band(one.line, line, color="0.25")
        line.set(yscale="log", xlabel=f"batch {sizes[0]} to {sizes[1]}", ylabel="training loss")
        for position in range(2):
            line.axvline(position, color=ll.plot.COLOURS[position], linestyle=ll.plot.DASHES[position], linewidth=0.7)
        named = one.normalised.assign_coords(batch=[f"batch {size}" for size in sizes])
        bands(named, slices, "batch", yscale="log", xlabel="normalised step", ylabel="training loss")
        limits = 0, 1.1 * result.norm.max()
        dots(
            one.norm.assign_coords(batch=sizes),
            norms,
            "batch",
            xlabel="norm of weights",
            ylabel="batch",
            xlim=limits,
        )
        titles += [f"{part}, {'with' if decay else 'no'} decay" for part in ("line", "slices", "sizes")]
        errors.append(
            " and ".join(f"{error:.1%}" for error in one.test_error.mean("seed").values) + f" at decay {decay:g}"
        )
    for ax in axes[:, :2].flat:
        ax.set_ylim(result.normalised.min() / 10, 100)
        ax.locator_params("y", numticks=4)
    legend(figure, axes[0, 1])
    ll.plot.letter(axes.flat, titles)
    caption = (
        f"Minima of small and large batches, for {subject(result)} with batch norm: the line between them, "
        f"filter-normalised slices through each, and their sizes. Their test errors are {', and '.join(errors)}. "
        f"{over_seeds(result)}"
    )
    return [Plate(figure, caption)]


if __name__ == "__main__":
    main(__file__)
