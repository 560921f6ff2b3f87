"""Are two minima one basin? Barriers on the straight line, after weight matching, and on a trained curve."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
import xarray as xr

import lossland as ll

from .common import (
    CIFAR,
    KINDS,
    LI_RECIPE,
    BranchStudy,
    depth_label,
    expecting_divergence,
    gap,
    main,
    scores,
    some,
    subject,
)
from .drawing import bands, legend, log_ticks, over_seeds

ROUTES = ("straight", "matched", "curve")
CALIBRATION_EXAMPLES = 2048


@dataclass(frozen=True)
class Config(BranchStudy):
    data: str = "digits"
    depths: tuple[int, ...] = (4, 8, 16)
    """Tried at the middle width."""
    widths: tuple[int, ...] = (16, 64, 256)
    """Tried at the middle depth."""
    recipe: ll.Recipe = ll.Recipe(steps=1000, weight_decay=3e-3)
    """For each end, and at --curve-rate for a bend. The decay removes the first weights, which no order can match."""
    curve_rate: float = 0.1
    hidden: tuple[int, ...] = (512, 512, 512)
    """Of Ainsworth et al.'s wide MLP, which has no normalisation."""
    mlp_recipe: ll.Recipe = recipe
    fitted_loss: float = 0.05
    """A net whose training loss ends above this is at no minimum, and is compared with nothing."""
    points: int = 25
    partly: bool = False
    """Leave those units of your own branch unmatched that cannot be followed."""


PRESETS = {
    "smoke": Config(
        depths=(4,),
        widths=(8,),
        recipe=ll.Recipe(steps=10),
        hidden=(8,),
        mlp_recipe=ll.Recipe(steps=10),
        fitted_loss=9.0,
        points=3,
        seeds=2,
    ),
    "default": Config(),
    "paper": Config(
        depths=(14, 20, 56),
        widths=(8, 16, 64),
        recipe=replace(LI_RECIPE, steps=LI_RECIPE.steps // 2),
        curve_rate=0.03,
        mlp_recipe=ll.Recipe(10_000, 500, 1e-3, "adam", weight_decay=0.0, schedule="constant", clip=None),
        fitted_loss=0.5,
        **CIFAR,
    ),
}


def _middle(values: Any) -> int:
    return int(sorted(values)[len(values) // 2])


def run(config: Config) -> xr.Dataset:
    data, along = config.train, np.linspace(0, 1, config.points)
    central = _middle(config.depths), _middle(config.widths)
    shapes = sorted({(one, central[1]) for one in config.depths} | {(central[0], one) for one in config.widths})
    losses = {(kind, shape): config.loss(kind, *shape) for kind in KINDS for shape in shapes}

    def ends(loss: ll.Objective, recipe: ll.Recipe, seed: jax.Array) -> list[ll.Checkpoint]:
        return [ll.train(loss, data, recipe, jax.random.fold_in(seed, index)) for index in (2, 3)]

    def curve_between(first: ll.Checkpoint, second: ll.Checkpoint, seed: jax.Array) -> ll.Curve:
        recipe, key = replace(config.recipe, learning_rate=config.curve_rate), jax.random.fold_in(seed, 4)
        return ll.bezier_curve(first.loss, first.params, second.params, data, recipe, key, state=first.state)

    def routes(loss: ll.Objective, recipe: ll.Recipe, seed: jax.Array, names: tuple[str, ...]) -> xr.Dataset:
        first, second = ends(loss, recipe, seed)
        worse = np.max([scores(one, data)[0] for one in (first, second)])
        if not np.isfinite(worse):
            raise ll.LosslandError("a net diverged in training; lower the recipe's learning rate, or set its clip")
        ways: list[Any] = [
            ll.plane_through([first.params, second.params]),
            ll.match_weights(loss, first.params, second.params, data, state=second.state, partly=config.partly),
            *([curve_between(first, second, seed)] if "curve" in names else []),
        ]
        state = ll.recomputed(loss.calibrate, some(data, CALIBRATION_EXAMPLES)) if first.state else None
        lines = [way.surface(loss, data, x=along, state=state) for way in ways]
        return xr.Dataset(
            {
                "loss": (("route", "t"), np.array([line.loss for line in lines], np.float32)),
                "barrier": ("route", list(map(ll.measures.loss_barrier, lines))),
                "final_loss": worse,
            },
            {"route": list(names), "t": along},
        )

    def deep(model: int, net: str, seed: jax.Array) -> xr.Dataset:
        return routes(losses[net, shapes[model]], config.recipe, seed, ROUTES)

    mlp, seeds = config.objective(ll.nets.MLP((config.inputs, *config.hidden, config.classes))), {"seed": config.keys}
    with expecting_divergence():
        result = ll.repeat(deep, {"model": range(len(shapes)), "net": KINDS, **seeds})
        wide = ll.repeat(lambda seed: routes(mlp, config.mlp_recipe, seed, ROUTES[:2]), seeds)
        loss, seed = losses["residual", central], config.keys[0]
        first, second = ends(loss, config.recipe, seed)
        plane = curve_between(first, second, seed).plane(loss, data, points=config.points)
    depths, widths = np.transpose(shapes)
    result = result.assign_coords(depth=("model", depths), width=("model", widths))
    result = result.assign({f"mlp_{name}": values for name, values in wide.reindex(route=result.route).items()})
    plane = plane[["loss", "path_x", "path_y", "bend_x", "bend_y"]].astype("float32").rename(loss="plane")
    return result.merge(plane)


def _series(result: xr.Dataset) -> tuple[xr.DataArray, xr.DataArray]:
    """Barriers by width and by depth. One between ends that are no minima is NaN, which leaves its claims undecided."""
    config = ll.settings(result)
    barrier = result.barrier.where(result.final_loss <= config["fitted_loss"])
    by_width = barrier.isel(model=(result.depth == _middle(config["depths"])).values).swap_dims(model="width")
    by_depth = barrier.isel(model=(result.width == _middle(config["widths"])).values).swap_dims(model="depth")
    return by_width.sortby("width"), by_depth.sortby("depth")


def claims(result: xr.Dataset) -> list[ll.Claim]:
    most, (by_width, by_depth) = ll.settings(result)["fitted_loss"], _series(result)
    barrier, wide = (
        result.barrier.where(result.final_loss <= most),
        result.mlp_barrier.where(result.mlp_final_loss <= most),
    )
    straight = barrier.sel(route="straight", drop=True)
    # With no barrier to remove there is no share.
    left, wide_left = (one / one.sel(route="straight").where(lambda one: one > 0) for one in (barrier, wide))
    found = [
        ll.claims.always(
            f"Every net reaches a minimum, with a training loss of {most:g} or less.",
            np.maximum(result.final_loss, result.mlp_final_loss),
            most=most,
        ),
        ll.claims.always("The straight line between two minima always has a barrier above 0.1.", straight, least=0.1),
        ll.claims.always("Matching always lowers the barrier.", left.sel(route="matched"), most=1),
        ll.claims.always("A curve always removes nine tenths of it.", left.sel(route="curve"), most=0.1),
        ll.claims.below(
            "Between wide MLPs, matching removes over three quarters of the barrier.",
            wide_left.sel(route="matched"),
            0.25,
        ),
    ]
    for values, varied, change, test in [
        (by_width, "width", "falls", ll.claims.below),
        (by_depth, "depth", "rises", ll.claims.above),
    ]:
        matched, (low, high) = values.sel(route="matched"), values[varied].values[[0, -1]]
        for kind in KINDS if low < high else ():
            sentence = f"From {varied} {low} to {high}, the {kind} net's barrier after matching {change}."
            found.append(test(sentence, (matched.isel({varied: -1}) - matched.isel({varied: 0})).sel(net=kind), 0))
    deepest = by_depth.isel(depth=-1)
    for route, where in [("straight", "on the straight line"), ("matched", "after matching")]:
        sentence = f"At depth {int(deepest.depth)}, shortcuts lower the barrier {where}."
        found.append(ll.claims.below(sentence, gap(deepest.sel(route=route)), 0))
    return found


def plot(result: xr.Dataset, width: float | None = None) -> list[ll.Plate]:
    return [_barriers(result, width), _one_pair(result, width)]


def _barriers(result: xr.Dataset, width: float | None) -> ll.Plate:
    figure, axes = ll.plot.panels(2, 2, width=width, aspect=0.6, extra=2, sharey=True)
    series, titles = _series(result), []
    for (row, column), ax in np.ndenumerate(axes):
        values, (varied, fixed) = series[row].sel(net=KINDS[column]), [("width", "depth"), ("depth", "width")][row]
        bands(values, ax, "route", ylabel="barrier", ylim=(0, 1.1 * max(float(result.barrier.max()), 1e-3)))
        log_ticks(ax, values[varied])
        ax.set_xlabel(depth_label(result) if varied == "depth" else varied)
        titles.append(f"{KINDS[column]}, {fixed} {int(values[fixed][0])}")
    legend(figure, axes[0, 0], crosses="no minimum")
    ll.plot.letter(axes.flat, titles)
    partly = " Only some units were matched." * ll.settings(result)["partly"]
    caption = (
        f"How far the training loss rises above the chord between two {subject(result)} that were trained apart: on "
        "the straight line, on that line after weight matching, and on a trained Bezier curve. Running statistics are "
        f"recomputed at each point.{partly} {over_seeds(result)}"
    )
    return ll.Plate(figure, caption)


def _one_pair(result: xr.Dataset, width: float | None) -> ll.Plate:
    config = ll.settings(result)
    hidden = ", ".join(map(str, config["hidden"]))
    figure, (lines, plane) = ll.plot.panels(1, 2, width=width, least=17, aspect=0.65, extra=2)
    bands(result.mlp_loss.sel(route=list(ROUTES[:2])), lines, "route", ylabel="training loss")
    lines.set_xlabel("first (0) to second (1) net")
    ll.plot.contour(result[["plane", "path_x", "path_y", "bend_x", "bend_y"]].rename(plane="loss"), plane)
    plane.set(xlabel="distance along", ylabel="distance across")
    legend(figure, lines)
    ll.plot.letter([lines, plane], ["wide MLPs", "a curve's plane"])
    caption = (
        f"(a) Between two MLPs with hidden layers of {hidden} units. {over_seeds(result)} "
        f"(b) The plane through two residual {subject(result)}, of depth {_middle(config['depths'])} and width "
        f"{_middle(config['widths'])}, and through the bend (a diamond) of the curve between them."
    )
    return ll.Plate(figure, caption)


if __name__ == "__main__":
    main(__file__)
