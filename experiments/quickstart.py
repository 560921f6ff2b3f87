"""A plain and a residual net of equal depth, trained alike on digits: their gradients and loss surfaces."""

from dataclasses import dataclass

import jax
import numpy as np
import xarray as xr

import lossland as ll

from .common import KINDS, Study, gap, square, stack
from .drawing import COLOURS, Plate, maps
from .runner import main

BASIN_LOSS = 1.0
LAG = 8
_NUMBERS = {"accuracy": "{:.1%}", "smoothness": "{:.2f}"}


@dataclass(frozen=True)
class Config(Study):
    depth: int = 30
    width: int = 32
    recipe: ll.Recipe = ll.Recipe(steps=3000, weight_decay=1e-3)
    points: int = 51
    seeds: int = 5


PRESETS = {
    "smoke": Config(depth=6, width=16, recipe=ll.Recipe(steps=60), points=7, seeds=2),
    "default": Config(),
    "paper": Config(points=101, seeds=20),
}


def run(config: Config) -> xr.Dataset:
    data = x, y = config.load().train
    ts = np.linspace(0, 1, 256)
    start, end = (x[y == digit][0].astype(float) for digit in (3, 8))

    def study(loss: ll.Objective, seed: int) -> xr.Dataset:
        train_key, direction_key = jax.random.split(jax.random.key(seed))
        net = ll.train(loss, data, config.recipe, train_key)
        directions = ll.random_directions(direction_key, net.params)
        result = ll.surface(loss, net.params, data, directions, state=net.state, **square(config.points))

        def log_odds(t: jax.Array) -> jax.Array:
            logits = loss.net.apply(net.params, loss.prepare(start + t * (end - start))[None], net.state)[0]
            return logits[8] - logits[3]

        slope = ll.input_gradients(log_odds, ts)
        return (
            result[["loss"]]
            .astype("float32")
            .assign(
                slope=xr.DataArray(slope, {"t": ts}),
                smoothness=float(ll.autocorrelation(slope, LAG)[LAG]),
                accuracy=ll.evaluate(loss, net.params, data, state=net.state)["accuracy"],
                basin_area=ll.measures.basin_area(result, BASIN_LOSS),
                nonconvex=ll.measures.nonconvex_share(result),
            )
        )

    losses = {kind: config.loss(kind, config.depth, config.width) for kind in KINDS}
    return stack("net", losses, lambda kind: stack("seed", config.seed_list, lambda seed: study(losses[kind], seed)))


def claims(result: xr.Dataset) -> list[ll.Claim]:
    return [
        ll.claims.always("plain net's training accuracy", result.accuracy.sel(net="plain"), least=0.95),
        ll.claims.always("residual net's training accuracy", result.accuracy.sel(net="residual"), least=0.95),
        ll.claims.above("share of the plane with loss under 1, residual less plain", gap(result.basin_area), 0),
        ll.claims.below("share of cells that are not convex, residual less plain", gap(result.nonconvex), 0),
        ll.claims.above(f"autocorrelation of df/dt at lag {LAG}, residual less plain", gap(result.smoothness), 0),
    ]


def plot(result: xr.Dataset, width: float | None = None) -> list[Plate]:
    shown, mean = result.isel(seed=0), result.mean("seed")
    scale, titles = ll.plot.shared_scale([shown]), []
    figure, axes = maps(2, 3, width, aspect=1.0)
    for (trace, relief, contour), kind in zip(axes, KINDS, strict=True):
        one, average = shown.sel(net=kind), mean.sel(net=kind)
        ll.plot.trace(one.t, one.slope, trace, color=COLOURS[kind])
        trace.set_yscale("symlog", linthresh=10)
        trace.set(xlabel="$t$, from a 3 to an 8", ylabel="$df/dt$")
        trace.yaxis.set_major_formatter("{x:g}")
        ll.plot.relief(one, relief, scale=scale, colorbar=False)
        ll.plot.contour(one, contour, scale=scale, colorbar=False)
        shares = f"{average.basin_area:.0%} under 1,\n{average.nonconvex:.0%} not convex"
        titles += [f"{kind} net", "its loss", shares]
    axes[1, 0].sharey(axes[0, 0])
    axes[0, 0].set_ylim(1.5 * min(shown.slope.min(), -1), 1.5 * max(shown.slope.max(), 1))
    ll.plot.letter(axes.flat, titles)
    ll.plot.add_colorbar(figure.axes, scale, "training loss", below=True)
    accuracy, smoothness = (" and ".join(map(form.format, mean[name].values)) for name, form in _NUMBERS.items())
    caption = (
        f"Two {ll.settings(result)['depth']}-layer MLPs that differ only in their shortcuts, trained on digits to "
        f"accuracies of {accuracy}. The gradient is that of f = logit 8 − logit 3 on the line from an image of a 3 to "
        f"one of an 8, on a log scale beyond ±10; its autocorrelations at lag {LAG} are {smoothness}. The surfaces are "
        "filter-normalised slices on one scale. Pictures show the first seed, and numbers are means of "
        f"{result.sizes['seed']} seeds."
    )
    return [Plate(figure, caption)]


if __name__ == "__main__":
    main(__file__)
