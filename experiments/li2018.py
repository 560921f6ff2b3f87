"""Figure 1 of Li et al. 2018, from their own two ResNet-56s, sampled to a known error."""

from dataclasses import dataclass
from pathlib import Path

import jax
import xarray as xr
from matplotlib.figure import Figure

import lossland as ll

from .common import KINDS, LI_MODELS, Study, square, stack
from .runner import main


@dataclass(frozen=True)
class Config(Study):
    """Without `cifar`, two small nets trained on the digits stand in. `scratch` keeps the work so far."""

    cifar: bool = True
    points: int = 51
    tolerance: float | None = 0.01
    scratch: Path | None = None


PRESETS = {"smoke": Config(cifar=False, points=5, tolerance=0.05), "default": Config(), "paper": Config(tolerance=None)}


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
        if config.cifar and config.scratch:
            out = config.scratch / f"li2018-{name}-{len(data[1])}-{config.tolerance}-{config.seed}.nc"
        sampling = {"rtol": config.tolerance, "atol": config.tolerance, "strata": data[1], "key": key}
        return ll.surface(
            net.loss, net.params, data, directions, state=net.state, out=out, **square(config.points), **sampling
        )

    return stack("net", KINDS, surface).assign(images=len(data[1]))


def claims(result: xr.Dataset) -> list[ll.Claim]:
    """There is one trained net of each kind and one slice of it, so these have no spread over seeds."""
    plain, residual = (result.sel(net=kind) for kind in KINDS)
    widening = ll.measures.basin_area(residual, 1) - ll.measures.basin_area(plain, 1)
    return [
        ll.claims.above("share of the plane with loss under 1, residual less plain", [widening], 0),
        ll.claims.above("highest loss, plain over residual", [plain.loss.max() / residual.loss.max()], 1),
        ll.claims.below("examples a point, with shortcuts", [residual.examples.mean()], 1000),
        ll.claims.below("examples a point, without", [plain.examples.mean()], 250),
    ]


def plot(result: xr.Dataset) -> Figure:
    config = ll.settings(result)
    titles = {"without shortcuts": result.sel(net="plain"), "with shortcuts": result.sel(net="residual")}
    scale = ll.plot.shared_scale(list(titles.values()), vmin=0.05, vmax=100) if config["cifar"] else None
    figure = ll.plot.compare(titles, scale=scale, levels=[0.1, 0.5, 1, 2, 3, 5, 7, 10, 20, 50, 100, 1000])
    nets = "Li et al.'s ResNet-56s" if config["cifar"] else "Two small MLPs, as stand-ins,"
    images = f"{int(result.images):,} {'CIFAR-10 training images' if config['cifar'] else 'digits'}"
    error = f"standard error at most {config['tolerance']} × (loss + 1)" if config["tolerance"] else "exact"
    figure.suptitle(f"{nets} on {images}\n{config['points']} × {config['points']} points, {error}")
    return figure


if __name__ == "__main__":
    main(__file__)
