"""Li et al.'s grid of loss surfaces over depth, width and shortcuts, for nets trained here."""

from dataclasses import dataclass, replace
from functools import partial

import jax
import numpy as np
import xarray as xr

import lossland as ll

from .common import KINDS, LI_RECIPE, Study, gap, square, stack, subject
from .drawing import Plate, maps
from .runner import main


@dataclass(frozen=True)
class Config(Study):
    """Depths are tried at the first width, and the other widths at `wide_depth`."""

    depths: tuple[int, ...] = (20, 56, 110)
    widths: tuple[int, ...] = (32, 16, 64)
    wide_depth: int = 20
    recipe: ll.Recipe = ll.Recipe(steps=1200, batch_size=64, weight_decay=1e-3)
    points: int = 21
    slices: int = 2


PRESETS = {
    "smoke": Config(depths=(4,), widths=(8, 12), wide_depth=4, recipe=ll.Recipe(steps=10), points=3, slices=1, seeds=2),
    "default": Config(),
    "paper": Config(widths=(16, 32, 64, 128), wide_depth=56, recipe=LI_RECIPE, points=51, seeds=3, cifar=True),
}


def run(config: Config) -> xr.Dataset:
    data = config.load()
    shapes = [(depth, config.widths[0]) for depth in config.depths] + [
        (config.wide_depth, w) for w in config.widths[1:]
    ]

    def study(depth: int, width: int, kind: str, seed: int) -> xr.Dataset:
        # Li et al. had to train their deepest plain net at a tenth of the rate.
        slower = config.cifar and kind == "plain" and depth >= 110
        recipe = replace(config.recipe, learning_rate=config.recipe.learning_rate / (10 if slower else 1))
        train_key, *slice_keys = jax.random.split(jax.random.key(seed), 1 + config.slices)
        net = ll.train(config.loss(kind, depth, width), data.train, recipe, train_key)
        slices = [
            ll.surface(
                net.loss,
                net.params,
                data.train,
                ll.random_directions(key, net.params),
                state=net.state,
                **square(config.points),
            )
            for key in slice_keys
        ]
        return (
            slices[0][["loss"]]
            .astype("float32")
            .assign(
                basin_area=("slice", [ll.measures.basin_area(one, 1) for one in slices]),
                nonconvex=("slice", [ll.measures.nonconvex_share(one) for one in slices]),
                test_error=1 - ll.evaluate(net.loss, net.params, data.test, state=net.state)["accuracy"],
            )
        )

    def pair(index: int) -> xr.Dataset:
        return stack("net", KINDS, lambda kind: stack("seed", config.seed_list, partial(study, *shapes[index], kind)))

    depths, widths = np.transpose(shapes)
    return stack("model", range(len(shapes)), pair).assign_coords(depth=("model", depths), width=("model", widths))


def claims(result: xr.Dataset) -> list[ll.Claim]:
    config, mean = ll.settings(result), result.mean("slice")
    first, deepest = mean.isel(model=0), mean.isel(model=len(config["depths"]) - 1)
    by_width = mean.isel(model=(mean.depth == config["wide_depth"]).values).sortby("width").basin_area
    widening = by_width.isel(model=-1) - by_width.isel(model=0)
    return [
        ll.claims.above("shallowest: basin area (loss under 1), residual less plain", gap(first.basin_area), 0),
        ll.claims.above("deepest: the same", gap(deepest.basin_area), 0),
        ll.claims.below("deepest: share that is not convex, residual less plain", gap(deepest.nonconvex), 0),
        ll.claims.above("plain: test error, deepest less shallowest", (deepest - first).test_error.sel(net="plain"), 0),
        ll.claims.above("plain: basin area, widest less narrowest", widening.sel(net="plain"), 0),
        ll.claims.above("residual: the same", widening.sel(net="residual"), 0),
    ]


def plot(result: xr.Dataset, width: float | None = None) -> list[Plate]:
    config, scale = ll.settings(result), ll.plot.shared_scale([result.isel(seed=0)], vmin=0.01, vmax=100)
    by_depth = result.isel(model=slice(len(config["depths"])))
    by_width = result.isel(model=(result.depth == config["wide_depth"]).values).sortby("width")
    counts = f"means over {result.sizes['seed']} seeds of {result.sizes['slice']} slices"
    plates = []
    for part, varied, fixed in [(by_depth, "depth", "width"), (by_width, "width", "depth")]:
        figure, axes = maps(2, part.sizes["model"], width, aspect=1.15, squeeze=False, sharex=True, sharey=True)
        errors = []
        for (row, column), ax in np.ndenumerate(axes):
            one, name = part.isel(net=row, model=column), f"{KINDS[row]}, {varied} {int(part[varied][column])}"
            shares = f"basin {one.basin_area.mean():.0%}"
            levels = [0.03, 0.1, 0.3, 1, 2, 3, 10, 100, 1e4]
            ll.plot.contour(one.isel(seed=0), ax, scale=scale, colorbar=False, levels=levels, title=f"{name}\n{shares}")
            ax.label_outer()
            errors.append(f"{name}: {one.test_error.mean():.1%} and {one.nonconvex.mean():.0%}")
        ll.plot.add_colorbar(figure.axes, scale, "training loss", below=True)
        caption = (
            f"Loss surfaces of {subject(result)} by {varied}, at {fixed} {int(part[fixed][0])}. Pictures show the "
            f"first slice, and numbers are {counts}. The basin is where the loss is under 1. Test errors, and shares "
            f"that are not convex: {'; '.join(errors)}."
        )
        plates.append(Plate(figure, caption))
    return plates


if __name__ == "__main__":
    main(__file__)
