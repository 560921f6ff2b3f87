"""Training paths on their principal plane, and why a random plane misses them."""

from dataclasses import dataclass, replace
from functools import partial

import jax
import xarray as xr

import lossland as ll

from .common import LI_RECIPE, Study, square, stack, subject
from .drawing import Plate
from .runner import main

PLANES = ("SGD, principal plane", "Adam, principal plane", "SGD, random plane")


@dataclass(frozen=True)
class Config(Study):
    depth: int = 14
    width: int = 32
    recipe: ll.Recipe = ll.Recipe(steps=900, learning_rate=0.02, schedule="step")
    snapshots: int = 31
    points: int = 25


PRESETS = {
    "smoke": Config(depth=4, width=8, recipe=ll.Recipe(steps=12), snapshots=4, points=3, seeds=1),
    "default": Config(),
    "paper": Config(depth=56, width=16, recipe=LI_RECIPE, snapshots=301, points=51, cifar=True),
}


def run(config: Config) -> xr.Dataset:
    data, loss = config.load().train, config.loss("residual", config.depth, config.width)
    calibration, calibrate = tuple(array[:2048] for array in data), jax.jit(loss.calibrate)

    def study(name: str, seed: int) -> xr.Dataset:
        recipe = replace(config.recipe, optimiser="adam", learning_rate=1e-3) if "Adam" in name else config.recipe
        train_key, direction_key = jax.random.split(jax.random.key(seed))
        steps, path, _ = zip(
            *ll.train(loss, data, recipe, train_key, snapshots=config.snapshots).snapshots, strict=True
        )
        states = [calibrate(params, calibration) for params in path]
        if "random" in name:
            plane = ll.project_path(path, ll.random_directions(direction_key, path[-1]), states)
        else:
            plane = ll.pca_plane(path, states)
        # Only the first seed is drawn, so the others need no more than their corners.
        points = config.points if seed == config.seed_list[0] else 2
        grid = square(points) if "random" in name else {"points": points}
        found = plane.surface(loss, data, state=ll.recomputed(loss.calibrate, calibration), **grid)
        # Each plane has its own coordinates, which therefore become variables.
        found = (
            found.drop_vars(["accuracy", "examples"])
            .rename_dims(x="column", y="row")
            .drop_indexes(["x", "y"])
            .reset_coords()
        )
        found = found.assign_coords(row=range(found.sizes["row"]), column=range(found.sizes["column"]))
        return found.assign(explained=("axis", plane.explained)).assign_coords(snapshot=list(steps))

    return stack("plane", PLANES, lambda name: stack("seed", config.seed_list, partial(study, name)))


def claims(result: xr.Dataset) -> list[ll.Claim]:
    explained = result.explained.sum("axis")
    return [
        ll.claims.above("share of SGD's path in two principal components", explained.sel(plane=PLANES[0]), 0.4),
        ll.claims.above("the same for Adam", explained.sel(plane=PLANES[1]), 0.4),
        ll.claims.below("share of SGD's path in a random plane", explained.sel(plane=PLANES[2]), 0.01),
    ]


def plot(result: xr.Dataset, width: float | None = None) -> list[Plate]:
    plates = []
    for name in PLANES:
        one = result.sel(plane=name).isel(seed=0).dropna("row", subset=["y"]).dropna("column", subset=["x"])
        one = one.swap_dims(row="y", column="x")
        for rank, (axis, share) in enumerate(zip("xy", one.explained.values, strict=True), start=1):
            one[axis].attrs["long_name"] = f"direction {rank} ({100 * share:.2g}%)"
        one.snapshot.attrs["long_name"] = "step"
        figure = ll.plot.trajectory(one, width=width, levels=[0.1, 1, 2, 5] if "random" in name else None)
        ll.plot.letter(figure.axes, [name, "the path's loss", "what is left out"])
        caption = (
            f"A training path of residual {subject(result)}, to the star (first seed). Each direction has its share of "
            "the path's variance. Statistics are recomputed at each point."
        )
        plates.append(Plate(figure, caption + " The whole path lies under the star." * ("random" in name)))
    return plates


if __name__ == "__main__":
    main(__file__)
