"""Balduzzi et al. 2017: the derivative of a deep plain net is white noise, and shortcuts slow its shattering."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import xarray as xr
from matplotlib import colormaps
from matplotlib.figure import Figure

import lossland as ll
from lossland.nets import ScalarNet

from .common import OwnDataStudy, branch_of, gap, main
from .drawing import COLOURS, bands, legend, maps, over_seeds

MAX_LAG = 15
SHOWN_UNITS = 100
# The nets that are compared with theory are computed in so many groups.
THEORY_GROUPS = 20
# Name: the ScalarNet's options.
FAMILIES: dict[str, dict[str, Any]] = {
    "plain": {},
    "residual": {"residual": True, "norm": "batch"},
    "scaled residual": {"residual": True, "norm": "batch", "scale": 0.1},
    "plain, batch norm": {"norm": "batch"},
    "plain, no norm": {"norm": "none"},
}
# Name: the ScalarNet's options, for nets that the infinite-width recursion describes.
SOLVED: dict[Any, dict[str, Any]] = {"plain": {}, "residual": {"residual": True}}


@dataclass(frozen=True)
class Config(OwnDataStudy):
    width: int = 200
    points: int = 256
    plain_depth: int = 24
    residual_depth: int = 50
    theory_depth: int = 10
    theory_nets: int = 1000
    seeds: int = 100
    branch: str | None = None
    """Your own branch for each later layer, as FILE.py:NAME. The theory is then left out."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.plain_depth > self.residual_depth or self.points < 2 * (MAX_LAG + 1):
            raise ll.LosslandError(f"plain_depth can be at most residual_depth, and points at least {2 * MAX_LAG + 2}")


PRESETS = {
    "smoke": Config(width=32, points=32, plain_depth=4, residual_depth=6, theory_depth=3, theory_nets=20, seeds=4),
    "default": Config(),
    "paper": Config(seeds=400, theory_nets=4000),
}


def run(config: Config) -> xr.Dataset:
    xs, depths = np.linspace(-2, 2, config.points), np.arange(1, config.residual_depth + 1)

    own = config.branch and ll.nets.Block.around(config.branch)
    families = list(FAMILIES)[:3] if own else FAMILIES

    def measure(net: str, seed: jax.Array) -> dict[str, jax.Array]:
        model = ScalarNet(config.residual_depth, config.width, branch=own, **FAMILIES[net])
        params, _ = model.init(seed)
        slopes, units = model.gradients_by_depth(params, xs)[..., 0], ll.nets.activity(model, params, xs)
        pattern = model.forward(params, xs)[1][config.plain_depth - 1, :, :SHOWN_UNITS] > 0
        lags = ll.autocorrelation(slopes, MAX_LAG)
        return {"slope": slopes, "lags": lags, "coactive": units["coactive"], "dead": units["dead"], "pattern": pattern}

    dims = {
        "slope": ["depth", "x"],
        "lags": ["depth", "lag"],
        "coactive": ["depth"],
        "dead": ["depth"],
        "pattern": ["x", "unit"],
    }
    coords = {"depth": depths, "x": xs, "lag": np.arange(MAX_LAG + 1)}
    nets = ll.sweep(measure, {"net": families, "seed": config.keys}, dims=dims, coords=coords)
    white = np.random.default_rng(config.seed).normal(size=(config.seeds, config.points))
    signals = np.array(
        [
            nets.slope.sel(net="plain", depth=1),
            nets.slope.sel(net="plain", depth=config.plain_depth),
            nets.slope.sel(net="residual", depth=config.residual_depth),
            white.cumsum(1) / config.points**0.5,
            white,
        ],
        np.float32,
    )
    names = ["1 hidden layer", f"plain, {config.plain_depth} layers", f"residual, {config.residual_depth} layers"]
    # Averaged over the pairs of points that lie half the grid apart.
    far = nets.slope.sel(net=["residual", "scaled residual"]).transpose("net", "depth", ...).values
    far_apart = [[np.diagonal(ll.correlation(s, centred=False), config.points // 2).mean() for s in one] for one in far]
    result = nets[["lags", "coactive", "dead"]].assign(
        pattern=nets.pattern.isel(seed=0, drop=True),
        trace=xr.DataArray(signals[:, 0], {"signal": [*names, "brown noise", "white noise"], "x": xs}),
        correlation=(("signal", "x", "x2"), np.array([ll.correlation(s, centred=False) for s in signals])),
        far_apart=xr.DataArray(far_apart, {"bn_net": ["residual", "scaled residual"], "depth": depths}),
    )
    if own:
        return result
    solved = [_against_theory(config, xs, name).expand_dims(solved=[name]) for name in SOLVED]
    return result.merge(xr.concat(solved, "solved"))


def _against_theory(config: Config, xs: np.ndarray, name: str) -> xr.Dataset:
    """Uncentred correlations among every eighth input, pooled over nets and their output units."""
    net = ScalarNet(config.theory_depth, config.width, outputs=config.width, **SOLVED[name])

    def moments(key: jax.Array) -> jax.Array:
        slopes = net.gradients_by_depth(net.init(key)[0], xs)[:, ::8]
        return slopes @ slopes.transpose(0, 2, 1)

    def pooled_over_group(key: jax.Array) -> jax.Array:
        return jax.lax.map(moments, jax.random.split(key, -(-config.theory_nets // THEORY_GROUPS))).mean(0)

    keys = jax.random.split(jax.random.key(config.seed), THEORY_GROUPS)
    pooled = ll.sweep(pooled_over_group, {"key": keys}).value.values.mean(0, dtype=float)
    deviations = np.sqrt(np.diagonal(pooled, axis1=1, axis2=2))
    theory = ll.theory.infinite_width_correlation(xs, net.depth, **SOLVED[name])[:, ::8, ::8]
    coords = {"layers": np.arange(1, net.depth + 1), "a": xs[::8], "b": xs[::8]}
    measured = pooled / deviations[:, None] / deviations[:, :, None]
    return xr.Dataset({"measured": (tuple(coords), measured), "theory": (tuple(coords), theory)}, coords)


def claims(result: xr.Dataset) -> list[ll.Claim]:
    config, lag_1 = ll.settings(result), result.lags.sel(lag=1)
    plain, deep = lag_1.sel(depth=config["plain_depth"]), lag_1.sel(depth=config["residual_depth"])
    plain_net, residual_net = (f"{config[f'{kind}_depth']}-layer {kind} net" for kind in ("plain", "residual"))
    found = [
        ll.claims.above(
            "With one hidden layer, the derivative has a lag-1 autocorrelation above 0.9.",
            lag_1.sel(net="plain", depth=1),
            0.9,
        ),
        ll.claims.near(
            f"A {plain_net}'s derivative is uncorrelated at lag 1, as white noise is.", plain.sel(net="plain"), 0, 0.1
        ),
        ll.claims.above(
            f"A {residual_net}'s derivative keeps a lag-1 autocorrelation above 0.5.", deep.sel(net="residual"), 0.5
        ),
        ll.claims.above(
            f"Scaling a {residual_net}'s branches by 0.1 raises its derivative's autocorrelation.",
            gap(deep, "scaled residual", "residual"),
            0,
        ),
    ]
    if branch_of(result):
        return found
    units = result.sel(depth=config["plain_depth"])
    misses = np.abs(result.measured - result.theory).max(["a", "b"])
    return [
        *found,
        ll.claims.near(
            "With batch norm, a quarter of a deep plain net's units are active for both of two inputs.",
            units.coactive.sel(net="plain, batch norm"),
            0.25,
            0.05,
        ),
        ll.claims.above(
            "Without normalisation, over a quarter of a deep plain net's units are dead.",
            units.dead.sel(net="plain, no norm"),
            0.25,
        ),
        ll.claims.always(
            f"Up to depth {result.sizes['layers']}, infinite-width theory is within 0.05 of each measured correlation.",
            misses,
            most=0.05,
            over=f"depths and kinds of net, each pooled over {config['theory_nets']:,} nets",
        ),
    ]


def plot(result: xr.Dataset, width: float | None = None) -> list[ll.Plate]:
    nets = f"Scalar ReLU nets of width {ll.settings(result)['width']} at initialisation."
    if own := branch_of(result):
        nets += f" Each layer after the first is a block with the branch {own}."
        return [draw(result, width, nets) for draw in (_signals, _noises, _lags)]
    return [draw(result, width, nets) for draw in (_signals, _noises, _lags, _units, _theory)]


def _signals(result: xr.Dataset, width: float | None, nets: str) -> ll.Plate:
    colours = ["0.2", COLOURS["plain"], COLOURS["residual"]]
    figure = _traces_and_correlations(result.isel(signal=slice(3)), width, colours, "$df/dx$")
    return ll.Plate(
        figure, f"{nets} One net's derivative, and its correlation between inputs over {result.sizes['seed']} seeds."
    )


def _noises(result: xr.Dataset, width: float | None, _: str) -> ll.Plate:
    figure = _traces_and_correlations(result.isel(signal=slice(3, None)), width, ["0.4"] * 2, "noise")
    return ll.Plate(figure, "Brown and white noise, to compare the derivatives with.")


def _traces_and_correlations(result: xr.Dataset, width: float | None, colours: list[str], label: str) -> Figure:
    figure, axes = maps(2, len(colours), width, least=12, aspect=0.9 if len(colours) > 2 else 0.7)
    for (trace, matrix), signal, colour in zip(axes.T, result.signal.values, colours, strict=True):
        ll.plot.trace(result.x, result.trace.sel(signal=signal), trace, color=colour).set_ylabel(label)
        correlation = result.correlation.sel(signal=signal)
        image = matrix.imshow(correlation, "RdBu_r", vmin=-1, vmax=1, origin="lower", extent=(-2, 2, -2, 2))
        matrix.set(xlabel="input $x$", ylabel="another input")
    figure.colorbar(image, ax=axes, label="correlation over seeds", location="bottom", shrink=0.7, aspect=35, pad=0.03)
    ll.plot.letter(axes.flat, [*result.signal.values, *["correlation"] * len(colours)])
    return figure


def _lags(result: xr.Dataset, width: float | None, nets: str) -> ll.Plate:
    figure, axes = ll.plot.panels(1, 3, width=width, least=15, aspect=0.5, extra=3)
    depths = [depth for depth in (1, 2, 4, 10, 24, 50) if depth in result.depth]
    for ax, net in zip(axes, list(FAMILIES)[:3], strict=True):
        for depth, colour in zip(depths, colormaps["viridis"](np.linspace(0, 0.9, len(depths))), strict=True):
            ll.plot.band(result.lags.sel(net=net, depth=depth), ax, color=colour, label=f"depth {depth}")
        ax.set(ylim=(-0.25, 1.02), ylabel="autocorrelation")
    legend(figure, axes[0])
    ll.plot.letter(axes, ["plain", "residual", "branches × 0.1"])
    how = "" if branch_of(result) else "The plain net is centred, and the residual ones have batch norm. "
    return ll.Plate(figure, f"{nets} The autocorrelation of df/dx. {how}{over_seeds(result)}")


def _units(result: xr.Dataset, width: float | None, nets: str) -> ll.Plate:
    figure, axes = ll.plot.panels(1, 3, width=width, least=15, aspect=0.5, extra=2)
    for ax, net in zip(axes, list(FAMILIES)[3:], strict=False):
        pattern = result.pattern.sel(net=net).T
        ax.imshow(pattern, "Greys", aspect="auto", interpolation="none", extent=(-2, 2, len(pattern), 0))
        ax.set(xlabel="input $x$", ylabel="unit")
    bands(result.coactive.sel(net=list(FAMILIES)[3:]), axes[2], ylabel="share of units", ylim=(0.15, 0.55))
    legend(figure, axes[2])
    ll.plot.letter(axes, ["batch norm", "no norm", "co-active units"])
    units = f"(a, b) The active units (dark) of layer {ll.settings(result)['plain_depth']} of a plain net."
    return ll.Plate(figure, f"{nets} {units} (c) Units that are active for both of two inputs. {over_seeds(result)}")


def _theory(result: xr.Dataset, width: float | None, nets: str) -> ll.Plate:
    figure, axes = ll.plot.panels(2, 2, width=width, aspect=0.65, extra=2)
    middle, (centred, normalised) = result.isel(a=result.sizes["a"] // 2), axes[1]
    shown = np.unique([1, result.sizes["layers"] // 2, result.sizes["layers"]])
    for ax, name, marker in zip(axes[0], SOLVED, "x.", strict=True):
        for depth, colour in zip(shown, colormaps["viridis"](np.linspace(0, 0.75, len(shown))), strict=True):
            one = middle.sel(solved=name, layers=depth)
            ax.plot(one.b, one.measured, ".", color=colour, label=f"depth {depth}")
            ax.plot(one.b, one.theory, color=colour, linewidth=0.7)
        ax.set(xlabel="input", ylabel="correlation with 0", ylim=(-0.3, 1.05))
        half = result.sizes["a"] // 2
        measured, theory = (np.diagonal(result[v].sel(solved=name), half, 1, 2).mean(1) for v in ("measured", "theory"))
        centred.plot(result.layers, measured, marker, color=COLOURS[name], label=name)
        centred.plot(result.layers, theory, color=COLOURS[name], linewidth=0.7)
        formula = [ll.theory.paper_correlation(depth, name) for depth in result.layers.values]
        centred.plot(result.layers, formula, ":", color=COLOURS[name])
    for net, colour, marker in zip(result.bn_net.values, ll.plot.COLOURS[1:], ".+", strict=False):
        scale = FAMILIES[net].get("scale", 1)
        formula = [ll.theory.paper_correlation(depth, "residual_bn", scale) for depth in result.depth.values]
        normalised.plot(
            result.depth, result.far_apart.sel(bn_net=net), marker, color=colour, ms=2.5, label=f"scale {scale}"
        )
        normalised.plot(result.depth, formula, ":", color=colour)
    for ax in axes[1]:
        ax.set(xlabel="depth", ylabel="correlation", ylim=(-0.1, 1.4), yticks=[0, 0.5, 1])
        ax.legend(frameon=False, loc="upper right", handlelength=1, ncols=2, handletextpad=0, columnspacing=0.3)
    legend(figure, axes[0, 0])
    ll.plot.letter(axes.flat, [*SOLVED, "far apart, centred", "with batch norm"])
    caption = (
        f"{nets} Marks are measured, and solid lines are the infinite-width recursion. (c, d) Inputs x and x + 2; in "
        "(d), residual nets by the scale of their branches. The paper's formulas (dotted) do not fit."
    )
    return ll.Plate(figure, caption)


if __name__ == "__main__":
    main(__file__)
