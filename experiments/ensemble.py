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

from .common import (
    CIFAR,
    HE_RECIPE,
    KINDS,
    MNIST1D_RECIPE,
    Split,
    check_converged,
    gap,
    generator,
    loss_and_error,
    loss_direction,
    main,
    some,
    subject,
)
from .drawing import COLOURS, bands, legend
from .li_pair import BATCHES, OVER_BATCHES, PairStudy

DESIGN = 2
DAMAGE = (0, 1, 2, 3, 4, 6)
# One backward pass follows a path of each length for each of so many examples.
EXAMPLES_A_PASS = 4
PAIR = "li_"


@dataclass(frozen=True)
class Config(PairStudy):
    depth: int = 20
    width: int = 64
    recipe: ll.Recipe = MNIST1D_RECIPE
    examples: int = 2000
    """Test examples for each lesion."""
    paths: int = 512
    """Of each length, for each net."""
    li_paths: int = 640
    """The same for Li et al.'s net, over all its batches."""


PRESETS = {
    "smoke": Config(data="digits", depth=14, width=8, recipe=ll.Recipe(steps=10), examples=16, paths=4, seeds=2),
    "default": Config(),
    "paper": Config(depth=110, width=16, recipe=HE_RECIPE, examples=10_000, paths=1000, li_paths=1000, **CIFAR),
}


def _path_gradients(loss: Any, params: Any, state: Any, batch: Any, routes: jax.Array) -> jax.Array:
    """The norm at each example's input of what comes back along its own path. `routes` is (blocks, 2, examples).

    Each starts from the loss's gradient at length 1. Otherwise the few misclassified examples would be the whole sum.
    """
    x, y = batch
    routes = jnp.expand_dims(routes, range(3, 6 if isinstance(loss.net, ll.nets.ConvNet) else 4))
    outputs, back = jax.vjp(lambda x: loss.net.forward(params, x, state, routes=routes).output, loss.prepare(x))
    (gradients,) = back(loss_direction(outputs, y))
    return jnp.linalg.norm(gradients.reshape(len(y), -1), axis=1)


def _shares_by_length(net: ll.Checkpoint, batch: Split, paths: int, rng: np.random.Generator) -> np.ndarray:
    lengths, measure = np.arange(net.net.blocks + 1), ll.cached(jax.jit(partial(_path_gradients, net.loss)))
    # A small net takes all its paths in one pass.
    at_once = EXAMPLES_A_PASS if isinstance(net.net, ll.nets.ConvNet) else paths
    norms = []
    for start in range(0, paths, at_once):
        rows = np.tile(np.arange(start, start + at_once) % len(batch[1]), len(lengths))
        routes = np.stack([ll.nets.random_path(net.net, k, rng) for k in lengths.repeat(at_once)], axis=-1)
        norms.append(measure(net.params, net.state, (batch[0][rows], batch[1][rows]), routes).reshape(len(lengths), -1))
    carried = np.concatenate(norms, axis=1).mean(1, dtype=float) * special.comb(lengths[-1], lengths)
    return np.asarray(carried / carried.sum())


def _lesions(net: ll.Checkpoint, batch: Split, paths: int, rng: np.random.Generator) -> xr.Dataset:
    blocks = np.arange(net.net.blocks)
    measure = ll.cached(jax.jit(partial(loss_and_error, net.loss)))

    def error(deleted: Any = (), order: np.ndarray = blocks) -> float:
        params, state = (ll.nets.reordered(jax.device_get(tree), order) for tree in (net.params, net.state))
        return float(measure(params, state, batch, ~np.isin(blocks, deleted))[1])

    removable = rng.permutation(np.concatenate(ll.nets.interchangeable(net.net)))
    orders = [ll.nets.swapped_order(net.net, swaps, rng) for swaps in DAMAGE]
    lengths = np.arange(len(blocks) + 1)
    # In a plain net the only path is the longest.
    is_plain = net.net.block.shortcut == "none"
    variables = {
        "without_one": ("block", [error([block]) for block in blocks]),
        "without_several": ("damage", [error(removable[:count]) for count in DAMAGE]),
        "swapped": ("damage", [error(order=order) for order in orders]),
        "tau": ("damage", [stats.kendalltau(blocks, order).statistic for order in orders]),
        "share": ("length", 1.0 * (lengths == len(blocks)) if is_plain else _shares_by_length(net, batch, paths, rng)),
    }
    return xr.Dataset(variables, {"block": blocks + 1, "damage": list(DAMAGE), "length": lengths})


def run(config: Config) -> xr.Dataset:
    pair = config.pair("test", config.examples)
    losses = {kind: config.loss(kind, config.depth, config.width) for kind in KINDS}
    if len(np.concatenate(ll.nets.interchangeable(losses["plain"].net))) < max(DAMAGE):  # type: ignore[arg-type]
        raise ll.LosslandError(f"ensemble deletes up to {max(DAMAGE)} blocks of one size; choose a greater --depth")

    def ours(net: str, seed: jax.Array) -> xr.Dataset:
        trained = ll.train(losses[net], config.train, config.recipe, seed)
        check_converged(float(trained.losses[-1]))
        return _lesions(trained, some(config.test, config.examples, seed), config.paths, generator(seed))

    result = ll.repeat(ours, {"net": KINDS, "seed": config.keys}).assign(guess_error=config.guess_error)
    if pair is None:
        return result
    nets, batches = pair

    def theirs(net: str, batch: int) -> xr.Dataset:
        rng = np.random.default_rng([config.seed, batch])
        return _lesions(nets[net], batches[batch], -(-config.li_paths // BATCHES), rng)

    given = ll.repeat(theirs, {"net": KINDS, "batch": range(BATCHES)})
    return result.merge(given.rename({name: f"{PAIR}{name}" for name in given.variables}))


def _parts(result: xr.Dataset) -> dict[bool, xr.Dataset]:
    """The nets trained here, under False, and Li et al.'s pair with its batches in the place of seeds."""
    theirs = [str(name) for name in result.variables if str(name).startswith(PAIR)]
    parts = {False: result.drop_vars(theirs)}
    if theirs:
        parts[True] = result[theirs].rename({name: name.removeprefix(PAIR).replace("batch", "seed") for name in theirs})
    return parts


def claims(result: xr.Dataset) -> list[ll.Claim]:
    found = []
    for is_given, one in _parts(result).items():
        where, over = ("In Li et al.'s pair", OVER_BATCHES) if is_given else ("In the nets trained here", "seeds")
        # Nothing can harm a net that has not learned, so it decides nothing.
        one = one.where(one.swapped.sel(damage=0, drop=True) < (0.9 if is_given else result.guess_error) / 2)
        intact, residual = one.swapped.sel(damage=0), one.sel(net="residual")
        harm = one.without_one.median("block") - intact
        shortening = (residual.share * residual.length).sum("length", skipna=False) - one.sizes["block"] / 2
        # Over all counts of swaps, since two swaps may undo each other.
        disorder = one.swapped.drop_sel(damage=0).mean("damage", skipna=False) - intact
        found += [
            ll.claims.below(
                f"{where}, deleting a typical residual block adds under 5 points of error.",
                harm.sel(net="residual"),
                0.05,
                over=over,
            ),
            ll.claims.above(
                f"{where}, deleting a typical plain block adds over 30 points of error.",
                harm.sel(net="plain"),
                0.3,
                over=over,
            ),
            ll.claims.below(f"{where}, swapping blocks adds less error with shortcuts.", gap(disorder), 0, over=over),
            ll.claims.below(
                f"{where}, the gradient takes shorter paths than the average path.", shortening, 0, over=over
            ),
        ]
    return found


def plot(result: xr.Dataset, width: float | None = None) -> list[ll.Plate]:
    errors: dict[str, Any] = {"ylabel": "test error, %", "ylim": (0, 100)}
    plates, config = [], ll.settings(result)
    for is_given, one in _parts(result).items():
        figure, axes = ll.plot.panels(1, 4, width=width, least=13, aspect=0.7, extra=2)
        bands(100 * one.without_one, axes[0], xlabel="block deleted", **errors)
        bands(100 * one.without_several, axes[1], xlabel="blocks deleted", **errors)
        for kind, marker in zip(KINDS, "x.", strict=True):
            axes[2].plot(one.tau.sel(net=kind), 100 * one.swapped.sel(net=kind), marker, color=COLOURS[kind], mew=0.6)
        axes[2].set(xlabel="Kendall's tau", **errors)
        axes[2].invert_xaxis()
        axes[3].bar(one.length, stats.binom.pmf(one.length, one.sizes["block"], 0.5), color="0.8", label="paths")
        ll.plot.band(one.share.sel(net="residual"), axes[3], color=COLOURS["residual"], label="gradient")
        axes[3].set(xlabel="branches taken", ylabel="share", ylim=(0, 1.5 * axes[3].get_ylim()[1]))
        axes[3].legend(frameon=False, loc="upper right", handlelength=1)
        legend(figure, axes[0])
        ll.plot.letter(axes, ["deleting one", "several", "swapping blocks", "path lengths"])
        name = "Li et al.'s two ResNet-56s" if is_given else f"{config['depth']}-layer {subject(result)}"
        intact = " and ".join(f"{error:.1%}" for error in one.swapped.sel(damage=0).mean("seed").values)
        repeats = f"{one.sizes['seed']} {'batches of images' if is_given else 'seeds'}"
        caption = (
            f"Lesions of {name}, whose own test errors are {intact}. In (c), crosses are the plain net. (d) The "
            f"residual net, from {config['li_paths' if is_given else 'paths']} paths of each length. Lines are "
            f"medians of {repeats}, and bands run from the 10th to the 90th percentile."
        )
        plates.append(ll.Plate(figure, caption))
    return plates


if __name__ == "__main__":
    main(__file__)
