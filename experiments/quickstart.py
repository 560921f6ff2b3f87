"""A plain and a residual net of equal depth, trained alike on digits: their gradients and loss surfaces."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import xarray as xr
from matplotlib.figure import Figure

import lossland as ll

from .common import COLOURS, KINDS, Study, gap, square, stack
from .runner import main

BASIN_LOSS = 1.0
LAG = 8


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


def plot(result: xr.Dataset) -> Figure:
    shown, mean = result.isel(seed=0), result.mean("seed")
    scale = ll.plot.shared_scale([shown])
    figure = ll.plot.figure(13, 7.8)
    cells = figure.add_gridspec(2, 3, width_ratios=(1, 1.15, 1))
    traces: list[Any] = []
    maps = []
    for row, kind in enumerate(KINDS):
        one, average = shown.sel(net=kind), mean.sel(net=kind)
        traces.append(figure.add_subplot(cells[row, 0], sharey=traces[0] if traces else None))
        ax = ll.plot.trace(one.t, one.slope, traces[-1], color=COLOURS[kind], linewidth=1.3)
        ax.set(
            xlabel="$t$, from an image of a 3 to one of an 8",
            ylabel="$df/dt$, where $f$ = logit 8 − logit 3\n(log scale beyond ±10)",
        )
        ax.set_title(f"input gradient\nautocorrelation at lag {LAG}: {average.smoothness:.2f}", fontsize=10)
        ax.set_yscale("symlog", linthresh=10)
        ax.yaxis.set_major_formatter("{x:g}")
        ax.spines[["top", "right"]].set_visible(False)
        relief = ll.plot.surface(one, figure.add_subplot(cells[row, 1], projection="3d"), scale=scale, colorbar=False)
        relief.set_title(f"{kind}: {average.accuracy:.1%} training accuracy", color=COLOURS[kind], weight="bold")
        maps.append(ll.plot.contour(one, figure.add_subplot(cells[row, 2]), scale=scale, colorbar=False))
        shares = f"{average.basin_area:.0%} under 1, {average.nonconvex:.0%} not convex"
        maps[-1].set_title(f"training loss\n{shares}", fontsize=10)
    ll.plot.add_colorbar(maps, scale, "training loss")
    figure.suptitle(
        f"Two {ll.settings(result)['depth']}-layer MLPs that differ only in their shortcuts, trained on digits "
        f"(pictures: the first seed; numbers: means of {result.sizes['seed']} seeds)"
    )
    return figure


if __name__ == "__main__":
    main(__file__)
