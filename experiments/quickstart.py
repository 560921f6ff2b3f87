"""A plain and a residual net of equal depth, trained alike: their gradients and loss surfaces."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np
import xarray as xr

import lossland as ll

from .common import (
    DIGITS_RECIPE,
    KINDS,
    BranchStudy,
    Split,
    check_converged,
    gap,
    generator,
    layout,
    main,
    scores,
    some,
    square,
    subject,
)
from .drawing import COLOURS, maps

DESIGN = 2
LAG = 8
STEPS = np.linspace(0, 1, 256)


@dataclass(frozen=True)
class Config(BranchStudy):
    data: str = "digits"
    depth: int = 26
    width: int = 32
    recipe: ll.Recipe = DIGITS_RECIPE
    points: int = 51
    lines: int = 32
    """The gradient is followed along so many lines, each between two examples of one class."""


PRESETS = {
    "smoke": Config(depth=6, width=16, recipe=ll.Recipe(steps=60), points=7, lines=2, seeds=2),
    "default": Config(),
    "paper": Config(points=101, lines=256, seeds=20),
}


def _ends(data: Split, count: int, key: jax.Array) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Pairs of different examples of one class, and that class. A line between classes would show their boundary."""
    x, y = data
    order = generator(key).permutation(len(y))
    order = order[np.argsort(y[order], kind="stable")]
    pairs = generator(key).permutation(np.column_stack([order[:-1], order[1:]]))
    chosen = [(a, b) for a, b in pairs[: 50 * count] if y[a] == y[b] and (x[a] != x[b]).any()][:count]
    if not chosen:
        raise ll.LosslandError("quickstart needs different examples of one class")
    first, second = np.transpose(chosen)
    return x[first].astype(np.float32), x[second].astype(np.float32), y[first]


def _slopes(loss: ll.Objective, params: Any, state: Any, ends: Any) -> jax.Array:
    """(lines, steps): the derivative along each line of its class's logit, less the mean logit."""

    def along(line: Any) -> jax.Array:
        start, end, label = line

        def margin(t: jax.Array) -> jax.Array:
            logits = loss.net.apply(params, loss.prepare(start + t * (end - start))[None], state)[0]
            return logits[label] - logits.mean()

        return ll.input_gradients(margin, STEPS)

    return jax.lax.map(along, ends)


def _slopes_at_start(loss: ll.Objective, key: jax.Array, sample: Any, ends: Any) -> jax.Array:
    """Of the net that training starts from, with the statistics of a sample."""
    params = loss.net.init(key)[0]
    return _slopes(loss, params, loss.calibrate(params, sample), ends)


def run(config: Config) -> xr.Dataset:
    losses = {kind: config.loss(kind, config.depth, config.width) for kind in KINDS}

    def study(net: str, seed: jax.Array) -> xr.Dataset:
        loss, (direction_key, line_key) = losses[net], jax.random.split(jax.random.fold_in(seed, 2))
        trained = ll.train(loss, config.train, config.recipe, seed)
        final_loss, error = scores(trained, config.train)
        check_converged(final_loss)
        directions = ll.random_directions(direction_key, trained.params, **layout(trained, config.train))
        result = ll.surface(
            loss, trained.params, config.train, directions, state=trained.state, **square(config.points)
        )
        ends = _ends(config.train, config.lines, line_key)
        before = ll.cached(partial(_slopes_at_start, loss))(seed, some(config.train, 512), ends)
        after = ll.cached(partial(_slopes, loss))(trained.params, trained.state, ends)
        smoothness = [float(ll.autocorrelation(slopes, LAG)[:, LAG].mean()) for slopes in (before, after)]
        return (
            result[["loss"]]
            .astype("float32")
            .assign(
                slope=xr.DataArray(before[0], {"t": STEPS}),
                smoothness=xr.DataArray(smoothness, {"stage": ["untrained", "trained"]}),
                error=error,
                basin_area=ll.measures.basin_area(result, config.basin_loss),
                nonconvex=ll.measures.nonconvex_share(result),
            )
        )

    return ll.repeat(study, {"net": KINDS, "seed": config.keys}).assign(basin_loss=config.basin_loss)


def claims(result: xr.Dataset) -> list[ll.Claim]:
    fitted = result[["basin_area", "nonconvex", "smoothness"]].where(result.error <= 0.01)
    return [
        ll.claims.always("Both nets fit the training data, to an error of 1% or less.", result.error, most=0.01),
        ll.claims.above("Shortcuts widen the basin.", gap(fitted.basin_area), 0),
        ll.claims.below("With shortcuts, less of the surface is provably not convex.", gap(fitted.nonconvex), 0),
        ll.claims.above(
            "Before training, shortcuts make the gradient within a class smoother.",
            gap(result.smoothness.sel(stage="untrained")),
            0,
        ),
        ll.claims.above(
            "After training, shortcuts make the gradient within a class smoother.",
            gap(fitted.smoothness.sel(stage="trained")),
            0,
        ),
    ]


def plot(result: xr.Dataset, width: float | None = None) -> list[ll.Plate]:
    shown, mean, config = result.isel(seed=0), result.mean("seed"), ll.settings(result)
    scale, titles = ll.plot.shared_scale([shown]), []
    figure, axes = maps(2, 3, width, aspect=1.0)
    for (trace, relief, contour), kind in zip(axes, KINDS, strict=True):
        one, average = shown.sel(net=kind), mean.sel(net=kind)
        ll.plot.trace(one.t, one.slope, trace, color=COLOURS[kind])
        trace.set(xlabel="$t$, within a class", ylabel="$df/dt$")
        ll.plot.relief(one, relief, scale=scale, colorbar=False)
        ll.plot.contour(one, contour, scale=scale, colorbar=False)
        shares = f"{average.basin_area:.0%} under {result.basin_loss:.2g},\n{average.nonconvex:.0%} not convex"
        titles += [f"{kind},\nuntrained", "its loss,\ntrained", shares]
    ll.plot.letter(axes.flat, titles)
    ll.plot.add_colorbar(figure.axes, scale, "training loss", below=True)
    errors = " and ".join(f"{error:.1%}" for error in mean.error.values)
    before, after = (
        " and ".join(f"{value:.2f}" for value in row) for row in mean.smoothness.transpose("stage", ...).values
    )
    caption = (
        f"Two {config['depth']}-layer {subject(result)} that differ only in their shortcuts, with training errors of "
        f"{errors}. The gradient is that of f, a class's logit less the mean logit, on the line between two examples "
        f"of that class. Over {config['lines']} such lines, its autocorrelations at a lag of {LAG} of {len(STEPS)} "
        f"points are {before} before training, as drawn, and {after} after it. The gradients have their own scales, "
        "and the surfaces are filter-normalised slices on one. Pictures show the first "
        f"seed and line, and numbers are means of {result.sizes['seed']} seeds."
    )
    return [ll.Plate(figure, caption)]


if __name__ == "__main__":
    main(__file__)
