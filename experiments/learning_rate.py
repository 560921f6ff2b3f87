"""Which learning rates train a net, how fast and to how good a minimum, with and without shortcuts."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
import xarray as xr
from matplotlib.colors import LogNorm

import lossland as ll

from .common import NETS, BranchStudy, branch_of, expecting_divergence, gap, loss_and_error, main, subject
from .drawing import bands, legend, log_ticks, over_seeds

DESIGN = 2


@dataclass(frozen=True)
class Config(BranchStudy):
    data: str = "digits"
    depths: tuple[int, ...] = (8, 20, 32)
    rates: tuple[float, ...] = (0.01, 0.03, 0.1, 0.3, 1.0, 3.0)
    """They replace the recipe's."""
    width: int = 32
    recipe: ll.Recipe = ll.Recipe(steps=1500, batch_size=64, clip=None)
    seeds: int = 6
    """Rates lie on a grid, so seeds may tie, and five ties decide nothing."""
    fitted_loss: float = 0.1
    """A run has trained if it ends under this loss. Only such runs count as stable, or as having found a minimum."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if min(self.rates) <= 0 or self.recipe.learning_rate != ll.Recipe().learning_rate:
            raise ll.LosslandError("this experiment takes its learning rates from --rates, and they must be positive")


PRESETS = {
    "smoke": Config(depths=(4,), rates=(0.1, 1.0), width=8, recipe=ll.Recipe(steps=10), fitted_loss=9.0, seeds=2),
    "default": Config(),
    "paper": Config(
        depths=(8, 14, 20, 32, 56, 110),
        rates=(0.003, 0.01, 0.03, 0.1, 0.2, 0.3, 0.5, 1.0, 2.0, 3.0),
        recipe=ll.Recipe(steps=6000, clip=None),
        seeds=20,
    ),
}


def run(config: Config) -> xr.Dataset:
    nets = config.among(NETS)
    losses = {(net, depth): config.loss(net, depth, config.width) for net in nets for depth in config.depths}

    def study(net: str, depth: int, rate: float, seed: jax.Array) -> dict[str, jax.Array]:
        trained = ll.train(losses[net, depth], config.train, replace(config.recipe, learning_rate=rate), seed)
        model = trained.loss, trained.params, trained.state
        return {
            "loss": loss_and_error(*model, config.train)[0],
            "test_error": loss_and_error(*model, config.test)[1],
            "steps": ll.measures.steps_to_reach(trained.losses, config.fitted_loss),
        }

    axes: Any = {"net": nets, "depth": sorted(config.depths), "rate": sorted(config.rates), "seed": config.keys}
    with expecting_divergence():
        return ll.sweep(study, axes, static=["depth", "rate"])


def _of_trained_runs(result: xr.Dataset) -> xr.Dataset:
    """For each net, depth and seed, over the rates that trained it. NaN where none did."""
    config = ll.settings(result)
    trained = result.loss < config["fitted_loss"]
    # Otherwise a difference of test errors could be that of the rates.
    shared = trained.all("net")
    # The running mean of a run that ends under the target may not have got there.
    steps = result.steps.clip(max=config["recipe"]["steps"])
    return xr.Dataset(
        {
            "largest_rate": result.rate.where(trained).max("rate"),
            "fewest_steps": steps.where(trained).min("rate"),
            "test_error": result.test_error.where(shared).mean("rate"),
        }
    )


def claims(result: xr.Dataset) -> list[ll.Claim]:
    """At the greatest depth that some rate trains the plain net at, from every seed."""
    runs = _of_trained_runs(result)
    depths = result.depth[runs.largest_rate.sel(net="plain").notnull().all("seed")].values
    depth = depths[-1] if len(depths) else result.depth.values[0]
    runs, found = runs.sel(depth=depth), []
    for net in result.net.values[1:]:
        start = f"At depth {depth}, the {net} net"
        found += [
            ll.claims.above(
                f"{start} trains at a larger rate than the plain one.", gap(np.log10(runs.largest_rate), net), 0
            ),
            ll.claims.below(f"{start} trains in fewer steps than the plain one.", gap(runs.fewest_steps, net), 0),
            ll.claims.below(
                f"{start}'s minima have a lower test error than the plain one's.", gap(runs.test_error, net), 0
            ),
        ]
    return found


def plot(result: xr.Dataset, width: float | None = None) -> list[ll.Plate]:
    target, rates = ll.settings(result)["fitted_loss"], [f"{rate:g}" for rate in result.rate.values]
    nets, inches, size = result.net.values, ll.plot.figure_width(width), ll.plot.small_text()
    tables = ll.plot.figure(inches, len(nets) * (0.42 + 0.17 * result.sizes["depth"]) + 0.7)
    grids = tables.subplots(len(nets), sharex=True)
    for ax, net in zip(grids, nets, strict=True):
        medians = result.loss.sel(net=net).fillna(np.inf).median("seed").values
        image = ax.imshow(medians, norm=LogNorm(1e-3, 3), origin="lower", aspect="auto")
        for (row, column), value in np.ndenumerate(medians):
            text = f"{value:.{1 if value < 0.1 else 2}g}" if np.isfinite(value) else "NaN"
            ax.text(column, row, text, ha="center", va="center", color="white" if value < 0.2 else "black", size=size)
        ax.set_xticks(range(len(rates)), rates)
        ax.set_yticks(range(result.sizes["depth"]), result.depth.values)
        ax.set_ylabel("depth")
    grids[-1].set_xlabel("peak learning rate")
    bar: dict[str, Any] = {"extend": "both", "location": "bottom", "shrink": 0.7, "aspect": 35, "pad": 0.03}
    tables.colorbar(image, ax=grids, label="final training loss (median)", **bar)
    ll.plot.letter(grids, nets)

    figure, axes = ll.plot.panels(1, 3, width=width, least=15, aspect=0.5, extra=2)
    runs = _of_trained_runs(result)
    bands(
        runs.largest_rate,
        axes[0],
        ylabel="learning rate",
        ylim=(result.rate.min() / 2, 2 * result.rate.max()),
        yscale="log",
    )
    axes[0].set_yticks(result.rate, rates)
    axes[0].set_yticks([], minor=True)
    bands(runs.fewest_steps, axes[1], ylabel="steps", ylim=(0, None))
    # A depth at which one net never trained says nothing against the other two.
    if (shared := runs.test_error.dropna("depth", how="all")).size:
        bands(100 * shared, axes[2], ylabel="test error, %", ylim=(0, None))
    for ax in axes:
        log_ticks(ax, result.depth)
    legend(figure, axes[0], crosses="never trained")
    ll.plot.letter(axes, ["largest rate", "speed", "minima"])
    caption = (
        f"Only runs that end under a loss of {target:g} count. (a) The largest rate of such a run. (b) The fewest "
        f"steps to that loss. (c) The mean test error at the rates that trained every net."
        " Crosses mark where no rate trained some seed. "
        f"{over_seeds(result)}"
    )
    blocks = "" if branch_of(result) else " with batch norm. The residual net has the original block"
    first = f"Learning rate and depth, for {subject(result)}{blocks}."
    return [ll.Plate(tables, first), ll.Plate(figure, caption)]


if __name__ == "__main__":
    main(__file__)
