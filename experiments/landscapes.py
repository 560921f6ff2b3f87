"""Li et al.'s grid of loss surfaces over depth, width and shortcuts, around minima that are found here."""

from dataclasses import dataclass, replace

import jax
import numpy as np
import xarray as xr

import lossland as ll

from .common import (
    CIFAR,
    DIGITS_RECIPE,
    KINDS,
    LI_RECIPE,
    BranchStudy,
    expecting_divergence,
    gap,
    layout,
    main,
    scores,
    square,
    subject,
)
from .drawing import maps

DESIGN = 2


@dataclass(frozen=True)
class Config(BranchStudy):
    data: str = "digits"
    depths: tuple[int, ...] = (8, 14, 26)
    """Tried at the first width."""
    widths: tuple[int, ...] = (32, 16, 64)
    """Tried at --wide-depth."""
    wide_depth: int = 14
    recipe: ll.Recipe = DIGITS_RECIPE
    fitted_loss: float = 0.05
    """A net whose training loss ends above this is at no minimum, and is compared with nothing."""
    points: int = 21
    slices: int = 2


PRESETS = {
    "smoke": Config(
        depths=(4,),
        widths=(8, 12),
        wide_depth=4,
        recipe=ll.Recipe(steps=10),
        fitted_loss=9.0,
        points=3,
        slices=1,
        seeds=2,
    ),
    "default": Config(),
    "paper": Config(
        depths=(20, 56, 110),
        widths=(16, 32),
        wide_depth=56,
        recipe=LI_RECIPE,
        fitted_loss=0.5,
        points=25,
        slices=1,
        **CIFAR,
    ),
}


def run(config: Config) -> xr.Dataset:
    by_depth = [(depth, config.widths[0]) for depth in sorted(config.depths)]
    shapes = list(dict.fromkeys(by_depth + [(config.wide_depth, width) for width in config.widths]))
    losses = {(kind, shape): config.loss(kind, *shape) for kind in KINDS for shape in shapes}

    def study(model: int, net: str, seed: jax.Array) -> xr.Dataset:
        # Li et al. had to train their deepest plain net at a tenth of the rate.
        slower = config.conv and net == "plain" and shapes[model][0] >= 110
        recipe = replace(config.recipe, learning_rate=config.recipe.learning_rate / (10 if slower else 1))
        trained = ll.train(losses[net, shapes[model]], config.train, recipe, seed)
        final_loss = scores(trained, config.train)[0]
        if not np.isfinite(final_loss):
            blank = xr.DataArray(
                np.full((config.points,) * 2, np.nan, np.float32), square(config.points), dims=("y", "x")
            )
            return xr.Dataset(
                {"loss": blank} | dict.fromkeys(["basin_area", "nonconvex", "final_loss", "test_error"], np.nan)
            )

        def sliced(index: int) -> xr.Dataset:
            directions = ll.random_directions(
                jax.random.fold_in(seed, 2 + index), trained.params, **layout(trained, config.train)
            )
            grid = square(config.points)
            return ll.surface(trained.loss, trained.params, config.train, directions, state=trained.state, **grid)

        slices = [sliced(index) for index in range(config.slices)]
        return (
            slices[0][["loss"]]
            .astype("float32")
            .assign(
                basin_area=np.mean([ll.measures.basin_area(one, config.basin_loss) for one in slices]),
                nonconvex=np.mean([ll.measures.nonconvex_share(one) for one in slices]),
                final_loss=final_loss,
                test_error=scores(trained, config.test)[1],
            )
        )

    with expecting_divergence():
        result = ll.repeat(study, {"model": range(len(shapes)), "net": KINDS, "seed": config.keys})
    depths, widths = np.transpose(shapes)
    return result.assign(basin_loss=config.basin_loss).assign_coords(depth=("model", depths), width=("model", widths))


def _series(result: xr.Dataset) -> tuple[xr.Dataset, xr.Dataset]:
    """By depth and by width. What was measured around no minimum is NaN, which leaves its claims undecided."""
    config = ll.settings(result)
    result = result.assign(result[["basin_area", "nonconvex"]].where(result.final_loss <= config["fitted_loss"]))
    by_width = result.isel(model=(result.depth == config["wide_depth"]).values).sortby("width")
    return result.isel(model=slice(len(config["depths"]))), by_width


def claims(result: xr.Dataset) -> list[ll.Claim]:
    by_depth, by_width = _series(result)
    first, last, most = by_depth.isel(model=0), by_depth.isel(model=-1), ll.settings(result)["fitted_loss"]
    shallow, deep = int(first.depth), int(last.depth)
    found = [
        ll.claims.always(
            f"Every net reaches a minimum, with a training loss of {most:g} or less.", result.final_loss, most=most
        ),
        ll.claims.above(f"At depth {deep}, shortcuts widen the basin.", gap(last.basin_area), 0),
        ll.claims.below(f"At depth {deep}, shortcuts leave less of the surface not convex.", gap(last.nonconvex), 0),
    ]
    if shallow < deep:
        found += [
            ll.claims.above(f"At depth {shallow}, shortcuts widen the basin.", gap(first.basin_area), 0),
            ll.claims.above(
                f"From depth {shallow} to {deep}, more of the plain net's surface is not convex.",
                (last.nonconvex - first.nonconvex).sel(net="plain"),
                0,
            ),
        ]
    narrow, wide = by_width.width.values[[0, -1]]
    for kind in KINDS if narrow < wide else ():
        areas = by_width.basin_area.sel(net=kind)
        sentence = f"From width {narrow} to {wide}, the {kind} net's basin widens."
        found.append(ll.claims.above(sentence, areas.isel(model=-1) - areas.isel(model=0), 0))
    return found


def plot(result: xr.Dataset, width: float | None = None) -> list[ll.Plate]:
    config, scale = ll.settings(result), ll.plot.shared_scale([result.isel(seed=0)], vmax=100)
    counts = f"means over {result.sizes['seed']} seeds of {config['slices']} slices"
    plates = []
    for part, varied, fixed in zip(_series(result), ("depth", "width"), ("width", "depth"), strict=True):
        figure, axes = maps(2, part.sizes["model"], width, aspect=1.15, squeeze=False, sharex=True, sharey=True)
        errors = []
        for (row, column), ax in np.ndenumerate(axes):
            one, name = part.isel(net=row, model=column), f"{KINDS[row]}, {varied} {int(part[varied][column])}"
            unfitted = int(one.basin_area.isnull().sum())
            note = (
                f"no minimum in {unfitted} of {one.sizes['seed']}" if unfitted else f"basin {one.basin_area.mean():.0%}"
            )
            levels = [0.1, 1, 3, 10, 100, 1e4]
            ll.plot.contour(one.isel(seed=0), ax, scale=scale, colorbar=False, levels=levels, title=f"{name}\n{note}")
            ax.label_outer()
            errors.append(f"{name}: {one.test_error.mean():.1%}" + f" and {one.nonconvex.mean():.0%}" * (not unfitted))
        ll.plot.add_colorbar(figure.axes, scale, "training loss", below=True)
        caption = (
            f"Loss surfaces of {subject(result)} by {varied}, at {fixed} {int(part[fixed][0])}. Pictures show the "
            f"first slice, and numbers are {counts}. The basin is where the loss is under {result.basin_loss:.2g}. "
            f"Test errors, and shares that are not convex: {'; '.join(errors)}."
        )
        plates.append(ll.Plate(figure, caption))
    return plates


if __name__ == "__main__":
    main(__file__)
