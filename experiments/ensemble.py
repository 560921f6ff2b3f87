"""Veit et al. 2016: deleting and reordering blocks, and the gradient that each length of path carries."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from scipy import special, stats

import lossland as ll

from .common import KINDS, LI_RECIPE, Study, gap, stack, subject
from .drawing import COLOURS, Plate, bands, legend, over_seeds
from .runner import main

DAMAGE = (0, 1, 2, 3, 4, 6)


@dataclass(frozen=True)
class Config(Study):
    depth: int = 26
    width: int = 48
    recipe: ll.Recipe = ll.Recipe()
    images: int = 256
    paths: int = 8
    seeds: int = 5


PRESETS = {
    "smoke": Config(depth=14, width=8, recipe=ll.Recipe(steps=10), images=16, paths=1, seeds=2),
    "default": Config(),
    "paper": Config(depth=110, width=16, recipe=LI_RECIPE, images=1000, paths=1000, seeds=3, cifar=True),
}


@partial(jax.jit, static_argnums=0)
def _error(loss: Any, params: Any, state: Any, batch: Any, keep: jax.Array) -> jax.Array:
    outputs = loss.net.forward(params, loss.prepare(batch[0]), state, keep=keep).output
    return 1 - loss.score(outputs, batch[1])["accuracy"].mean()


@partial(jax.jit, static_argnums=0)
def _path_gradient(loss: Any, params: Any, state: Any, batch: Any, routes: jax.Array) -> jax.Array:
    def total(x: jax.Array) -> jax.Array:
        return loss.score(loss.net.forward(params, x, state, routes=routes).output, batch[1])["loss"].sum()

    return jnp.linalg.norm(jax.grad(total)(loss.prepare(batch[0])))


def _study(config: Config, net: ll.Checkpoint, test: Any, seed: int) -> xr.Dataset:
    if test is None:
        raise ll.LosslandError("this experiment needs --data with a test split")
    rng, blocks = np.random.default_rng(seed), np.arange(net.net.blocks)
    chosen = rng.permutation(len(test[1]))[: config.images]
    batch, few = ([array[index] for array in test] for index in (chosen, chosen[:8]))

    def error(deleted: Any = (), order: np.ndarray = blocks) -> float:
        params, state = (ll.nets.reordered(tree, order) for tree in (net.params, net.state))
        return float(_error(net.loss, params, state, batch, ~np.isin(blocks, deleted)))

    def gradient(length: int) -> float:
        routes = [ll.nets.random_path(net.net, length, rng) for _ in range(config.paths)]
        return float(np.mean([_path_gradient(net.loss, net.params, net.state, few, one) for one in routes]))

    removable = rng.permutation(np.concatenate(ll.nets.interchangeable(net.net)))
    orders = [ll.nets.swapped_order(net.net, swaps, rng) for swaps in DAMAGE]
    lengths = np.arange(len(blocks) + 1)
    # In a plain net the only path is the longest.
    carried = (
        lengths == len(blocks)
        if net.net.block.shortcut == "none"
        else np.array([gradient(k) for k in lengths.tolist()])
    )
    carried = carried * special.comb(len(blocks), lengths)
    variables = {
        "without_one": ("block", [error([block]) for block in blocks]),
        "without_several": ("damage", [error(removable[:count]) for count in DAMAGE]),
        "swapped": ("damage", [error(order=order) for order in orders]),
        "tau": ("damage", [stats.kendalltau(blocks, order).statistic for order in orders]),
        "share": ("length", carried / carried.sum()),
    }
    return xr.Dataset(variables, {"block": blocks + 1, "damage": list(DAMAGE), "length": lengths})


def run(config: Config) -> xr.Dataset:
    def ours(kind: str, seed: int) -> xr.Dataset:
        data, loss = config.load(), config.loss(kind, config.depth, config.width)
        return _study(config, ll.train(loss, data.train, config.recipe, jax.random.key(seed)), data.test, seed)

    def theirs(kind: str, seed: int) -> xr.Dataset:
        return _study(config, config.li_net(kind), config.load_cifar().test, seed)

    studies = ({"Li et al.": theirs} if config.checkpoints else {}) | {"trained here": ours}
    return stack(
        "source",
        studies,
        lambda source: stack(
            "net", KINDS, lambda kind: stack("seed", config.seed_list, partial(studies[source], kind))
        ),
    )


def _part(result: xr.Dataset, source: str) -> xr.Dataset:
    one = result.sel(source=source)
    count = int(one.share.notnull().any(["net", "seed"]).sum())
    return one.isel(block=slice(count - 1), length=slice(count))


def claims(result: xr.Dataset) -> list[ll.Claim]:
    found = []
    for source in result.source.values:
        one = _part(result, source)
        harm, residual = one.without_one.median("block") - one.swapped.sel(damage=0), one.sel(net="residual")
        shortening = (residual.share * residual.length).sum("length") - one.sizes["block"] / 2
        found += [
            ll.claims.below(
                f"{source}: error added by deleting a typical residual block", harm.sel(net="residual"), 0.05
            ),
            ll.claims.above(f"{source}: the same for a plain block", harm.sel(net="plain"), 0.3),
            ll.claims.below(f"{source}: error after two swaps, residual less plain", gap(one.swapped.sel(damage=2)), 0),
            ll.claims.below(f"{source}: mean path length, by gradient less by count", shortening, 0),
        ]
    return found


def plot(result: xr.Dataset, width: float | None = None) -> list[Plate]:
    errors: dict[str, Any] = {"ylabel": "test error, %", "ylim": (0, 100)}
    plates = []
    for source in result.source.values:
        figure, axes = ll.plot.panels(1, 4, width=width, least=13, aspect=0.7, extra=2)
        one = _part(result, source)
        bands(100 * one.without_one, axes[0], xlabel="block deleted", **errors)
        bands(100 * one.without_several, axes[1], xlabel="blocks deleted", **errors)
        for kind, marker in zip(KINDS, "x.", strict=True):
            axes[2].plot(one.tau.sel(net=kind), 100 * one.swapped.sel(net=kind), marker, color=COLOURS[kind], mew=0.6)
        axes[2].set(xlabel="Kendall's tau", **errors)
        axes[2].invert_xaxis()
        axes[3].bar(one.length, stats.binom.pmf(one.length, one.sizes["block"], 0.5), color="0.8", label="paths")
        ll.plot.band(one.share.sel(net="residual"), axes[3], color=COLOURS["residual"], label="gradient")
        axes[3].set(xlabel="branches taken", ylabel="share")
        axes[3].legend(frameon=False, loc="upper right", handlelength=1)
        legend(figure, axes[0])
        ll.plot.letter(axes, ["deleting one", "several", "swapping blocks", "path lengths"])
        name = subject(result) if source == "trained here" else "Li et al.'s ResNet-56s"
        caption = f"Lesions of {name}. In (c), crosses are the plain net; (d) is the residual net. {over_seeds(result)}"
        plates.append(Plate(figure, caption))
    return plates


if __name__ == "__main__":
    main(__file__)
