"""Li et al.'s map of |smallest / largest Hessian eigenvalue|, and the spectrum at the minimum."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import xarray as xr

import lossland as ll

from .common import (
    CIFAR,
    DIGITS_RECIPE,
    KINDS,
    LI_RECIPE,
    check_converged,
    gap,
    layout,
    main,
    scores,
    some,
    square,
    subject,
)
from .drawing import COLOURS, dots, maps
from .li_pair import BATCHES, OVER_BATCHES, PairStudy

DESIGN = 2
WEIGHTS = "*/weight"
TOLERANCE = 0.02


@dataclass(frozen=True)
class Config(PairStudy):
    data: str = "digits"
    depth: int = 26
    width: int = 32
    recipe: ll.Recipe = DIGITS_RECIPE
    fitted_loss: float = 0.05
    """A net whose training loss ends above this is at no minimum, and is compared with nothing."""
    points: int = 9
    map_examples: int | None = None
    """For the maps, if not all the training data. The spectrum at the minimum always takes all."""
    li_examples: int = 128
    """In each of the five batches on which Li et al.'s pair is measured."""


PRESETS = {
    "smoke": Config(depth=4, width=4, recipe=ll.Recipe(steps=10), fitted_loss=9.0, points=3, map_examples=16, seeds=1),
    "default": Config(),
    "paper": Config(
        depth=56, width=16, recipe=LI_RECIPE, fitted_loss=0.5, points=15, map_examples=5000, li_examples=10_000, **CIFAR
    ),
}


def _extremes(spectrum: xr.Dataset) -> dict[str, Any]:
    return {
        end: spectrum[end].where(spectrum[f"{end}_converged"]).isel(rank=0, drop=True)
        for end in ("largest", "smallest")
    }


def _squared_norm(net: ll.Checkpoint, weights: str | list[str]) -> float:
    return float(ll.gradient_norms(net.params, {"all": weights})["all"]) ** 2


def run(config: Config) -> xr.Dataset:
    pair = config.pair("train", config.li_examples)
    losses = {kind: config.loss(kind, config.depth, config.width) for kind in KINDS}
    mapped = some(config.train, config.map_examples) if config.map_examples else config.train

    def ours(net: str, seed: jax.Array) -> xr.Dataset:
        trained = ll.train(losses[net], config.train, config.recipe, seed)
        final_loss = scores(trained, config.train)[0]
        check_converged(final_loss)
        direction_key, key = jax.random.split(jax.random.fold_in(seed, 2))
        weights = ll.filter_weights(trained.params, **layout(trained, config.train))
        options: Any = {"state": trained.state, "key": key, "select": weights, "tol": TOLERANCE}
        directions = ll.random_directions(direction_key, trained.params, **layout(trained, config.train))
        ratios = ll.curvature_map(trained.loss, trained.params, mapped, directions, **square(config.points), **options)
        spectrum = ll.spectrum(trained.loss, trained.params, config.train, k=1, **options)
        return ratios[["loss", "ratio"]].assign(
            density=("bin", spectrum.density.values),
            eigenvalue=("bin", spectrum.eigenvalue.values),
            trace=spectrum.trace,
            trace_stderr=spectrum.trace_stderr,
            final_loss=final_loss,
            squared_norm=_squared_norm(trained, weights),
            **_extremes(spectrum),
        )

    result = ll.repeat(ours, {"net": KINDS, "seed": config.keys}).assign(map_examples=len(mapped[1]))
    if pair is None:
        return result
    nets, batches = pair

    def theirs(net: str, batch: int) -> dict[str, Any]:
        given = nets[net]
        options: Any = {"state": given.state, "key": jax.random.key(config.seed), "select": WEIGHTS, "tol": TOLERANCE}
        spectrum = ll.spectrum(
            given.loss, given.params, batches[batch], k=1, trace_probes=0, density_probes=0, **options
        )
        found = _extremes(spectrum) | {"squared_norm": _squared_norm(given, WEIGHTS)}
        return {f"li_{name}": value for name, value in found.items()}

    return result.merge(ll.repeat(theirs, {"net": KINDS, "batch": range(BATCHES)})).assign(
        li_examples=len(batches[0][1])
    )


def claims(result: xr.Dataset) -> list[ll.Claim]:
    most = ll.settings(result)["fitted_loss"]
    # Training also minimised the decay, which adds this to every eigenvalue.
    decay = max(ll.settings(result)["recipe"]["weight_decay"], 1e-6)
    # Under batch norm, halving the weights changes no output and quadruples the eigenvalues.
    scaled = "largest eigenvalue, relative to the size of the weights (in decades)."
    minima = result[["ratio", "largest", "smallest"]].where(result.final_loss <= most)
    found = [
        ll.claims.always(
            f"Both nets reach a minimum, with a training loss of {most:g} or less.", result.final_loss, most=most
        ),
        ll.claims.always(
            "At the minimum, either net's Hessian has a negative eigenvalue that outweighs the decay.",
            minima.smallest,
            most=-decay,
        ),
        ll.claims.below(
            f"At the minimum, shortcuts lower the {scaled}", gap(np.log10(minima.largest * result.squared_norm)), 0
        ),
        ll.claims.below(
            "Over the plane, shortcuts lower |smallest / largest eigenvalue|.",
            gap(minima.ratio.mean(["x", "y"], skipna=False)),
            0,
        ),
    ]
    if "li_largest" in result:
        where, ratios = (
            "At the minima of Li et al.'s pair, the residual net has",
            abs(result.li_smallest / result.li_largest),
        )
        found += [
            ll.claims.below(
                f"{where} the lower {scaled}",
                gap(np.log10(result.li_largest * result.li_squared_norm)),
                0,
                over=OVER_BATCHES,
            ),
            ll.claims.below(
                f"{where} the lower |smallest / largest eigenvalue| (in decades).",
                gap(np.log10(ratios)),
                0,
                over=OVER_BATCHES,
            ),
        ]
    return found


def plot(result: xr.Dataset, width: float | None = None) -> list[ll.Plate]:
    shown, config = result.isel(seed=0), ll.settings(result)
    losses, ratios = ll.plot.shared_scale([shown]), ll.plot.shared_scale([shown], "ratio", vmin=0, vmax=0.5)
    figure, axes = maps(2, 2, width, aspect=0.72, extra=4)
    spectra, densities = ll.plot.panels(1, 2, width=width, aspect=0.7, sharey=True)
    ends = []
    for (loss, ratio), density, kind in zip(axes.T, densities, KINDS, strict=True):
        one = shown.sel(net=kind)
        ll.plot.contour(one, loss, scale=losses, colorbar=False)
        ll.plot.contour(one, ratio, variable="ratio", scale=ratios, levels=[0.1, 0.25, 0.5, 1], colorbar=False)
        density.semilogy(one.eigenvalue, one.density / one.density.max(), color=COLOURS[kind])
        density.set(xlabel="eigenvalue", ylim=(1e-6, 2))
        ends.append(f"{kind}: {one.smallest:.3g} to {one.largest:.3g}, trace {one.trace:.3g} ± {one.trace_stderr:.1g}")
    for ax in axes.flat:
        ax.label_outer()
    densities[0].set_ylabel("density, relative to its peak")
    ll.plot.letter(axes.flat, [*KINDS, *KINDS])
    ll.plot.letter(densities, KINDS)
    ll.plot.add_colorbar(axes[0], losses, "loss")
    ll.plot.add_colorbar(axes[1], ratios, "|smallest / largest|")
    nets = f"{config['depth']}-layer {subject(result)}, on {int(result.map_examples):,} training examples (first seed)"
    what = "The Hessian is over the weight matrices, with fixed statistics and without the decay."
    plates = [
        ll.Plate(figure, f"The loss, and the ratio of the Hessian's extreme eigenvalues, of {nets}. {what}"),
        ll.Plate(
            spectra,
            f"Spectra at the minima, on all the training data and each on its own scale."
            f" Eigenvalues, {'; '.join(ends)}.",
        ),
    ]
    return [*plates, _pair(result, width)] if "li_largest" in result else plates


def _pair(result: xr.Dataset, width: float | None) -> ll.Plate:
    figure, axes = ll.plot.panels(1, 3, width=width, least=15, aspect=0.4, sharey=True)
    labels = "largest eigenvalue", "|smallest eigenvalue|", "|smallest / largest|"
    values = result.li_largest, abs(result.li_smallest), abs(result.li_smallest / result.li_largest)
    for ax, label, one in zip(axes, labels, values, strict=True):
        dots(one, ax, "net", xscale="log", xlabel=label)
    ll.plot.letter(axes, ["top", "negative end", "their ratio"])
    caption = (
        f"The Hessians of Li et al.'s two ResNet-56s at their own weights. A dot is a batch of "
        f"{int(result.li_examples):,} training images, whose extreme eigenvalues lie further out than those of "
        "all the data."
    )
    return ll.Plate(figure, caption)


if __name__ == "__main__":
    main(__file__)
