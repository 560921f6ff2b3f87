"""How large each layer's gradient is at the start, beside the last layer's, and how soon the first block learns."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr

import lossland as ll

from .common import KINDS, MNIST1D_RECIPE, BranchStudy, branch_of, expecting_divergence, gap, main, some, subject
from .drawing import bands, legend, over_seeds

DESIGN = 2
ACTIVATION_INITS = {"sigmoid": "glorot", "tanh": "glorot", "relu": "he"}
SNAPSHOTS, PROBE_EXAMPLES = 17, 4000
# The claim about learning is judged after this share of the steps.
EARLY = 0.25


@dataclass(frozen=True)
class Config(BranchStudy):
    depth: int = 50
    width: int = 128
    trained_depth: int = 20
    """Of the nets whose learning is followed. A plain net must still train at it."""
    trained_width: int = 64
    recipe: ll.Recipe = replace(MNIST1D_RECIPE, steps=2000)
    seeds: int = 10

    def __post_init__(self) -> None:
        super().__post_init__()
        if min(self.depth, self.trained_depth) < 4:
            raise ll.LosslandError("depth and trained_depth must be at least 4, so that the nets have a block")
        if self.conv:
            raise ll.LosslandError("gradient_flow takes only MLPs, so leave out --conv")


PRESETS = {
    "smoke": Config(
        data="digits", depth=4, width=8, trained_depth=4, trained_width=8, recipe=ll.Recipe(steps=16), seeds=2
    ),
    "default": Config(),
    "paper": Config(depth=56, width=512, seeds=30),
}


def _first_block_accuracy(loss: Any, params: Any, state: Any, train: Any, test: Any) -> jax.Array:
    """Of the least-squares classifier on the first block's outputs."""
    seen, unseen = (loss.net.forward(params, loss.prepare(x), state).blocks.output[0] for x, _ in (train, test))
    mean, deviation = seen.mean(0, keepdims=True), seen.std(0, keepdims=True) + 1e-6
    seen, unseen = (jnp.pad((one - mean) / deviation, [(0, 0), (0, 1)], constant_values=1) for one in (seen, unseen))
    # A little ridge, since dead units make the system singular.
    gram = seen.T @ seen + 1e-3 * len(seen) * jnp.eye(seen.shape[1])
    weights = jnp.linalg.solve(gram, seen.T @ jax.nn.one_hot(train[1], loss.net.outputs))
    return jnp.where(jnp.isfinite(weights).all(), jnp.mean((unseen @ weights).argmax(1) == test[1]), jnp.nan)


def run(config: Config) -> xr.Dataset:
    batch: Any = some(config.train, 256)
    layers = ["branch"] if config.branch else ["layer1", "layer2"]
    losses = {kind: config.loss(kind, config.trained_depth, config.trained_width) for kind in KINDS}
    splits = [some(split, PROBE_EXAMPLES) for split in (config.train, config.test)]

    def norms(activation: str, norm: str, net: str, seed: jax.Array) -> dict[str, jax.Array]:
        options = {} if config.branch else {"activation": activation, "norm": norm, "placement": "preactivation"}
        loss = config.loss(net, config.depth, config.width, init=ACTIVATION_INITS.get(activation, "he"), **options)
        params, state = loss.net.init(seed)
        blocks = jax.grad(lambda params: loss.in_training(params, batch, state, seed)[0])(params)["blocks"]
        by_layer = jax.vmap(partial(ll.gradient_norms, groups={name: name for name in layers}))(blocks)
        return {"gradient": jnp.stack(list(by_layer.values()), axis=1).ravel()}

    def learning(net: str, seed: jax.Array) -> dict[str, xr.DataArray]:
        path = ll.train(losses[net], config.train, config.recipe, seed, snapshots=SNAPSHOTS).snapshots
        probe = ll.cached(partial(_first_block_accuracy, losses[net]))
        accuracies = [probe(params, state, *splits) for _, params, state in path]
        return {"probe": xr.DataArray(accuracies, {"step": [snapshot.step for snapshot in path]})}

    runs: Any = {"net": KINDS, "seed": config.keys}
    # A user's branch has its own activation and normalisation.
    cases = (["own"], ["own"]) if config.branch else (ACTIVATION_INITS, ["none", "batch"])
    axes = {"activation": cases[0], "norm": cases[1], **runs}
    places = np.arange(1, config.depth // 2) if config.branch else np.arange(2, config.depth)
    with expecting_divergence():
        at_start = ll.sweep(norms, axes, dims={"gradient": ["layer"]}, coords={"layer": places})
        return at_start.merge(ll.repeat(learning, runs))


def claims(result: xr.Dataset) -> list[ll.Claim]:
    with np.errstate(divide="ignore"):
        logs: Any = np.log10(result.gradient.astype(float))
    reach = logs.isel(layer=0) - logs.isel(layer=-1)
    plain, residual = reach.sel(net="plain"), reach.sel(net="residual")
    early = result.probe.sel(step=EARLY * result.step.max(), method="nearest")
    level = "the first block's gradient is within two decades of the last's."
    learned = ll.claims.above(
        "After a quarter of the training, the first block has learned more with shortcuts than without.",
        gap(early - result.probe.isel(step=0)),
        0,
    )
    if branch_of(result):
        return [*(ll.claims.near(f"In the {net} net, {level}", reach.sel(net=net), 0, 2) for net in KINDS), learned]
    growth = 10 ** (plain.sel(activation="relu", norm="batch") / (result.sizes["layer"] - 1))
    return [
        ll.claims.below(
            "In a plain sigmoid net, the first block's gradient is over six decades below the last's.",
            plain.sel(activation="sigmoid", norm="none"),
            -6,
        ),
        ll.claims.near(
            f"In a sigmoid net with shortcuts, {level}", residual.sel(activation="sigmoid", norm="none"), 0, 2
        ),
        ll.claims.near(
            f"In a plain ReLU net with He's weights, {level}", plain.sel(activation="relu", norm="none"), 0, 2
        ),
        ll.claims.near(
            "In a plain ReLU net, batch norm multiplies the gradient by about 1.21 a layer.", growth, 1.21, 0.05
        ),
        ll.claims.always(
            f"With shortcuts and batch norm, whatever the activation, {level}",
            residual.sel(norm="batch"),
            least=-2,
            most=2,
        ),
        ll.claims.above(
            "Without normalisation, shortcuts make a ReLU net's first gradient over two decades larger.",
            gap(logs.sel(activation="relu", norm="none").isel(layer=0)),
            2,
        ),
        learned,
    ]


def plot(result: xr.Dataset, width: float | None = None) -> list[ll.Plate]:
    return [(_by_block if branch_of(result) else _by_layer)(result, width), _learning(result, width)]


def _by_block(result: xr.Dataset, width: float | None) -> ll.Plate:
    figure, ax = ll.plot.panels(1, 1, width=width, aspect=0.45, extra=2)
    gradient = result.gradient.isel(activation=0, norm=0).astype(float)
    bands(gradient / gradient.isel(layer=-1), ax, yscale="log", xlabel="block", ylabel="gradient / last block's")
    legend(figure, ax)
    what = "The norm of the loss's gradient for each branch, counted from the input, over that for the last."
    return ll.Plate(figure, f"{what} These are untrained {subject(result)}. {over_seeds(result)}")


def _by_layer(result: xr.Dataset, width: float | None) -> ll.Plate:
    figure, axes = ll.plot.panels(2, 3, width=width, extra=2)
    cases = [(norm, activation) for norm in ("none", "batch") for activation in ACTIVATION_INITS]
    relative = result.gradient.astype(float) / result.gradient.isel(layer=-1)
    for ax, (norm, activation) in zip(axes.flat, cases, strict=True):
        bands(relative.sel(norm=norm, activation=activation), ax, yscale="log")
        low, high = ax.get_ylim()
        ax.set(ylim=(min(low, 1e-2), max(high, 1e5)), xlabel="layer", ylabel="gradient / last layer's")
        ax.locator_params("y", numticks=5)
    legend(figure, axes[0, 0])
    ll.plot.letter(axes.flat, [f"{a}, {'BN' if norm == 'batch' else 'no norm'}" for norm, a in cases])
    last = result.gradient.sel(activation="relu", norm="none").isel(layer=-1).median("seed").values
    caption = (
        "The norm of the loss's gradient for each layer of the blocks, counted from the input, over that for the last "
        f"of them. These are untrained {subject(result)}. BN is batch norm, and (a) has its own scale. For ReLU "
        f"without norm, the last layer's is {last[0]:.2g} without shortcuts and {last[1]:.2g} with them. "
        f"{over_seeds(result)}"
    )
    return ll.Plate(figure, caption)


def _learning(result: xr.Dataset, width: float | None) -> ll.Plate:
    config = ll.settings(result)
    learning, ax = ll.plot.panels(1, 1, width=width, aspect=0.45, extra=2)
    bands(100 * result.probe, ax, xlabel="training step", ylabel="probe's test accuracy, %")
    legend(learning, ax)
    probed = (
        f"What the first block of {config['trained_depth']}-layer {subject(result)} has learned: the accuracy of a "
        f"least-squares classifier on its outputs. {over_seeds(result)}"
    )
    return ll.Plate(learning, probed)


if __name__ == "__main__":
    main(__file__)
