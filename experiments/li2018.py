"""Figure 1 of Li et al. 2018, from their own two ResNet-56s, sampled to a known error."""

from dataclasses import dataclass
from pathlib import Path

import jax
import xarray as xr

import lossland as ll

from .common import KINDS, LI_MODELS, Study, square, stack
from .drawing import Plate, maps
from .runner import main

TITLES = {"plain": "without shortcuts", "residual": "with shortcuts"}
# Added points lie in the valley, where samples are dearest, so they may err this many times as much.
REFINED_ERROR = 3


@dataclass(frozen=True)
class Config(Study):
    """Without `cifar`, two small nets trained on the digits stand in. `scratch` keeps the work so far.

    `refine` is the number of points that are added to the plain net's surface.
    """

    cifar: bool = True
    points: int = 51
    tolerance: float | None = 0.01
    refine: int = 400
    scratch: Path | None = None


PRESETS = {
    "smoke": Config(cifar=False, points=5, tolerance=0.05, refine=8),
    "default": Config(),
    "paper": Config(tolerance=None),
}


def run(config: Config) -> xr.Dataset:
    data, key = config.load().train, jax.random.key(config.seed)
    if config.cifar:
        nets = {kind: config.li_net(kind) for kind in KINDS}
    else:
        nets = {kind: ll.train(config.loss(kind, 6, 16), data, ll.Recipe(steps=60), key) for kind in KINDS}

    def surface(kind: str) -> xr.Dataset:
        net, name, out = nets[kind], LI_MODELS[kind], None
        stored = config.checkpoints and config.checkpoints / f"{name}_directions.h5"
        if config.cifar and stored and stored.exists():
            directions = ll.load_directions(stored, net.net)
        else:
            directions = ll.random_directions(key, net.params)
        model = net.loss, net.params, data, directions
        options = {"state": net.state, "strata": data[1], "key": key, **square(config.points)}
        if config.cifar and config.scratch:
            out = config.scratch / f"li2018-{name}-{len(data[1])}-{config.tolerance}-{config.seed}.nc"
        grid = ll.surface(*model, **options, rtol=config.tolerance, atol=config.tolerance, out=out)
        if kind == "residual":
            return grid
        looser, out = (
            config.tolerance and REFINED_ERROR * config.tolerance,
            out and out.with_stem(f"{out.stem}-refined"),
        )
        return ll.surface(*model, **options, rtol=looser, atol=looser, reuse=grid, refine=config.refine, out=out)

    surfaces = {kind: surface(kind) for kind in KINDS}
    added = surfaces["plain"].drop_dims(["x", "y"])
    grids = stack("net", KINDS, lambda kind: surfaces[kind].drop_dims("added", errors="ignore"))
    return grids.assign(added).assign(images=len(data[1]))


def _surface_of(result: xr.Dataset, kind: str) -> xr.Dataset:
    """The added points are the plain net's."""
    # The caption says that it is sampled.
    one = result.sel(net=kind).drop_vars("loss_stderr", errors="ignore")
    return one if kind == "plain" else one.drop_dims("added", errors="ignore")


def claims(result: xr.Dataset) -> list[ll.Claim]:
    """There is one trained net of each kind and one slice of it, so these have no spread over seeds."""
    plain, residual = (result.sel(net=kind) for kind in KINDS)
    widening = ll.measures.basin_area(residual, 1) - ll.measures.basin_area(plain, 1)
    added = result.added_examples.sum() if "added" in result.dims else 0
    return [
        ll.claims.above("share of the plane with loss under 1, residual less plain", [widening], 0),
        ll.claims.above("highest loss, plain over residual", [plain.loss.max() / residual.loss.max()], 1),
        ll.claims.below("examples a point, with shortcuts", [residual.examples.mean()], 1000),
        ll.claims.below("examples a point, without", [plain.examples.mean()], 250),
        ll.claims.below(
            "forward passes of the added points, over the two grids'", [added / result.examples.sum()], 0.25
        ),
    ]


def plot(result: xr.Dataset, width: float | None = None) -> list[Plate]:
    config, surfaces = ll.settings(result), {title: _surface_of(result, kind) for kind, title in TITLES.items()}
    scale = ll.plot.shared_scale(list(surfaces.values()), vmin=0.05, vmax=100) if config["cifar"] else None
    nets = "Li et al.'s two ResNet-56s" if config["cifar"] else "two small MLPs, as stand-ins,"
    images = f"{int(result.images):,} {'CIFAR-10 training images' if config['cifar'] else 'digits'}"
    error = f"sampled to a standard error of {config['tolerance']} × (loss + 1)" if config["tolerance"] else "exact"
    caption = (
        f"The loss of {nets} on {images}, on one scale. The {config['points']} × {config['points']} points are {error}."
    )
    if added := result.sizes.get("added", 0):
        caption += f" The plain net has {added} more where neighbours predicted it worst"
        caption += f", sampled to {REFINED_ERROR * config['tolerance']:g} × (loss + 1)." if config["tolerance"] else "."
    plates = [Plate(ll.plot.compare(surfaces, views=["relief"], scale=scale, width=width), caption)]

    figure, axes = maps(1, 3, width)
    plain, residual = surfaces.values()
    middle = slice(-0.33, 0.33) if config["cifar"] else slice(-0.5, 0.5)
    shared = scale or ll.plot.shared_scale([plain, residual])
    for ax, one in zip(axes, [plain, residual, plain.sel(x=middle, y=middle)], strict=True):
        ll.plot.contour(one, ax, scale=shared, levels=[0.1, 0.5, 1, 2, 5, 10, 20, 50, 100, 1000], colorbar=False)
    ll.plot.letter(axes, [*surfaces, "the valley of (a)"])
    ll.plot.add_colorbar(figure.axes, shared, "loss", below=True)
    return [*plates, Plate(figure, "The same surfaces from above, and the middle of the plain net's.")]


if __name__ == "__main__":
    main(__file__)
