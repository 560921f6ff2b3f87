"""Cohen et al.: in full-batch training, sharpness rises to the optimiser's limit. What do shortcuts change?"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
import xarray as xr
from matplotlib import colormaps

import lossland as ll

from .common import BranchStudy, depth_label, expecting_divergence, gap, main, some, subject
from .drawing import bands, legend, log_ticks, over_seeds

MOMENTUM, TOLERANCE = 0.9, 1e-2
DEEP_NETS = {"plain": "plain", "residual": "residual", "scaled residual": "residual"}
DEEP_BLOCK = {"placement": "preactivation", "norm": "none", "activation": "tanh", "init": "glorot"}
# Sharpness has settled in this last share of a run.
LATE = 0.25
# A rate is usable if the run ends under this share of the best guess's loss.
USABLE = 0.9


class Method(NamedTuple):
    """`limit` is the rate times the largest eigenvalue that is stable."""

    limit: float
    optimiser: Any
    preconditioner: Any = None


METHODS = {
    "gradient descent": Method(2, optax.sgd),
    "momentum": Method(2 + 2 * MOMENTUM, lambda rate: optax.sgd(rate, MOMENTUM)),
    "Adam": Method(38, optax.adam, ll.adam_preconditioner),
}


@dataclass(frozen=True)
class Config(BranchStudy):
    examples: int = 1024
    """Every step takes all of these."""
    hidden: tuple[int, ...] = (48, 48)
    """Of the tanh MLP that each optimiser trains."""
    steps: int = 4000
    rates: tuple[float, ...] = (0.05, 0.1, 0.2)
    momentum_rates: tuple[float, ...] = (0.1, 0.2)
    adam_rates: tuple[float, ...] = (0.001, 0.003)
    depths: tuple[int, ...] = (6, 14, 30)
    """Of the plain and residual nets, which train by gradient descent."""
    width: int = 24
    deep_examples: int = 512
    deep_steps: int = 600
    deep_rates: tuple[float, ...] = (0.035, 0.05, 0.07, 0.1, 0.14, 0.2, 0.28, 0.4)
    measurements: int = 100
    """In each run of the MLP. The deep nets get a tenth as many."""
    seeds: int = 6
    """Rates lie on a grid, so seeds may tie, and five ties decide nothing."""


PRESETS = {
    "smoke": Config(
        data="digits",
        examples=16,
        hidden=(4,),
        steps=4,
        rates=(0.05,),
        momentum_rates=(0.05,),
        adam_rates=(0.001,),
        depths=(4,),
        width=4,
        deep_examples=16,
        deep_steps=4,
        deep_rates=(0.01,),
        seeds=2,
    ),
    "default": Config(),
    "paper": Config(
        data="cifar10",
        examples=5000,
        hidden=(200, 200),
        steps=40_000,
        rates=(0.005, 0.01, 0.02),
        momentum_rates=(0.005, 0.01),
        adam_rates=(1e-5, 1e-4),
        depths=(6, 14, 30, 62),
        width=200,
        deep_examples=5000,
        deep_steps=5000,
        deep_rates=(0.002, 0.004, 0.007, 0.01, 0.014, 0.02, 0.028, 0.04, 0.06, 0.1),
        measurements=400,
    ),
}


@dataclass(frozen=True)
class Halved:
    """With Glorot's own weights the net would start beyond the edge, and there would be no rise to see."""

    net: ll.nets.MLP

    def init(self, key: jax.Array) -> tuple[Any, None]:
        return jax.tree.map(lambda weight: weight / 2, self.net.init(key)[0]), None

    def apply(self, params: Any, x: Any, state: None = None) -> jax.Array:
        return self.net.apply(params, x)


def _tracked(loss: Any, data: Any, method: Method, rate: float, steps: int, count: int, key: jax.Array) -> Any:
    sharpness = ll.Sharpness(loss, data, preconditioner=method.preconditioner, tol=TOLERANCE)
    recipe = ll.Recipe(steps, len(data[1]), optimiser=method.optimiser(rate))
    return ll.train(loss, data, recipe, key, record={"sharpness": sharpness}, every=max(1, steps // max(count, 1)))


def run(config: Config) -> xr.Dataset:
    data, few = some(config.train, config.examples), some(config.train, config.deep_examples)
    mlp = ll.nets.MLP((config.inputs, *config.hidden, config.classes), "tanh", weight_init="glorot")
    loss = replace(config.objective(Halved(mlp)), name="squared_error")
    all_rates = config.rates, config.momentum_rates, config.adam_rates
    cases = [(method, rate) for method, rates in zip(METHODS, all_rates, strict=True) for rate in sorted(rates)]

    def shallow(case: int, seed: jax.Array) -> dict[str, xr.DataArray]:
        method, rate = cases[case]
        found = _tracked(loss, data, METHODS[method], rate, config.steps, config.measurements, seed)
        steps = found.records["step"]
        values = {"sharpness": found.records["sharpness"], "loss": found.losses[np.minimum(steps, config.steps - 1)]}
        return {name: xr.DataArray(one, {"step": steps}) for name, one in values.items()}

    def deep(net: str, depth: int, rate: float, seed: jax.Array) -> dict[str, jax.Array]:
        scale = max(depth // 2 - 1, 1) ** -0.5 if net == "scaled residual" else 1.0
        own = config.loss(DEEP_NETS[net], depth, config.width, scale=scale, **({} if config.branch else DEEP_BLOCK))
        how = METHODS["gradient descent"], rate, config.deep_steps, config.measurements // 10, seed
        found = _tracked(replace(own, name="squared_error"), few, *how)
        late = found.losses[-max(1, config.deep_steps // 20) :]
        return {"deep_sharpness": found.records["sharpness"], "deep_loss": late.mean()}

    axes: Any = {"net": DEEP_NETS, "depth": sorted(config.depths), "rate": sorted(config.deep_rates)}
    with expecting_divergence():
        result = ll.repeat(shallow, {"case": range(len(cases)), "seed": config.keys})
        by_depth = ll.sweep(deep, axes | {"seed": config.keys}, static=["depth"], dims={"deep_sharpness": ["moment"]})
    methods, rates = zip(*cases, strict=True)
    guess = 1 - np.sum((np.bincount(few[1]) / len(few[1])) ** 2)
    result = result.assign_coords(method=("case", list(methods)), case_rate=("case", list(rates)))
    return result.merge(by_depth).assign(guess_loss=guess)


def _settled(values: xr.DataArray, along: str) -> xr.DataArray:
    """NaN if a run diverged, or if most of its late values did not converge."""
    late = values.isel({along: slice(-max(1, round(LATE * values.sizes[along])), None)})
    return late.median(along).where(late.notnull().mean(along) > 0.5)


def _of_deep_nets(result: xr.Dataset) -> xr.Dataset:
    """For each net, depth and seed. `edge` is at the grid's rate that is nearest half of the largest usable one."""
    largest = result.rate.where(result.deep_loss < USABLE * result.guess_loss).max("rate")
    distance = xr.ufuncs.abs(xr.ufuncs.log(result.rate / largest.fillna(1) * 2))
    edge = (_settled(result.deep_sharpness, "moment") * result.rate / 2).isel(rate=distance.argmin("rate"), drop=True)
    start = result.deep_sharpness.isel(moment=0, rate=0, drop=True)
    return xr.Dataset({"start": start, "largest_rate": largest, "edge": edge.where(largest.notnull())})


def claims(result: xr.Dataset) -> list[ll.Claim]:
    found, limits = [], xr.DataArray([METHODS[name].limit for name in result.method.values], dims="case")
    settled = _settled(result.sharpness, "step") * result.case_rate / limits
    for case, (method, rate) in enumerate(zip(result.method.values, result.case_rate.values, strict=True)):
        what = "preconditioned sharpness" if method == "Adam" else "sharpness"
        sentence = f"With {method} at a rate of {rate:g}, {what} settles within 10% of {METHODS[method].limit:g}/rate."
        found.append(ll.claims.near(sentence, settled.isel(case=case), 1, 0.1))
    start = (result.sharpness.isel(step=0) * result.case_rate / limits).where(result.method != "Adam", drop=True)
    found.append(ll.claims.always("Without Adam, it gets there from below that band.", start, most=0.9))
    deep = _of_deep_nets(result)
    logs, last = xr.ufuncs.log10(deep), int(result.depth[-1])
    if result.sizes["depth"] > 1:
        growth = logs.start.isel(depth=-1) - logs.start.isel(depth=0)
        sentence = f"From depth {int(result.depth[0])} to {last}, a plain net starts sharper."
        found.append(ll.claims.above(sentence, growth.sel(net="plain"), 0))
    deepest = logs.isel(depth=-1)
    for net in list(DEEP_NETS)[1:]:
        words = f"At depth {last}, the {net} net"
        found += [
            ll.claims.below(f"{words} starts less sharp than the plain one.", gap(deepest.start, net), 0),
            ll.claims.above(f"{words} can use a larger rate than the plain one.", gap(deepest.largest_rate, net), 0),
        ]
    beyond = deep.largest_rate * deep.start / 2
    found.append(ll.claims.always("Every net can use a rate above 2 over its first sharpness.", beyond, least=1))
    for net in DEEP_NETS:
        sentence = f"At depth {last} and half its largest rate, the {net} net settles within 25% of 2/rate."
        found.append(ll.claims.near(sentence, deep.edge.sel(net=net).isel(depth=-1), 1, 0.25))
    return found


def plot(result: xr.Dataset, width: float | None = None) -> list[ll.Plate]:
    return [_by_step(result, width), _by_depth(result, width)]


def _by_step(result: xr.Dataset, width: float | None) -> ll.Plate:
    figure, axes = ll.plot.panels(2, len(METHODS), width=width, aspect=0.85, least=12)
    for (sharpness, loss), (name, method) in zip(axes.T, METHODS.items(), strict=True):
        cases = result.isel(case=(result.method == name).values)
        for index, colour in enumerate(colormaps["viridis"](np.linspace(0, 0.7, cases.sizes["case"]))):
            one, line = cases.isel(case=index), {"color": colour, "marker": None}
            diverged = one.loss.isel(step=-1).isnull().values
            label = f"rate {one.case_rate:g}" + f"\n{diverged.sum()} of {len(diverged)} diverged" * bool(diverged.any())
            shown: Any = one if diverged.all() else one.isel(seed=~diverged)
            ll.plot.band(shown.sharpness, sharpness, over="seed", width=None, **line)
            ll.plot.band(shown.loss, loss, over="seed", width=None, label=label, **line)
            sharpness.axhline(method.limit / one.case_rate, color=colour, linestyle=":", linewidth=0.8)
        highest = method.limit / float(cases.case_rate.min())
        sharpness.set(ylim=(0, 1.35 * highest), ylabel="preconditioned" if name == "Adam" else "sharpness")
        loss.set(ylabel="training loss", ylim=(0, 1.5 * float(cases.loss.isel(step=0).max())))
        loss.legend(frameon=False, loc="upper right", handlelength=1, labelspacing=0.2, borderaxespad=0)
    ll.plot.letter(axes.flat, [*METHODS, *[""] * len(METHODS)])
    config = ll.settings(result)
    caption = (
        f"Full-batch training of a tanh MLP on up to {config['examples']:,} examples of {result.attrs['data']}, with "
        "squared error. Sharpness is the top eigenvalue of the Hessian or, for Adam, of the preconditioned one, which "
        "may start above the panel. Dotted lines are the limits of stability: 2, 3.8 and 38 over the rate. "
        f"{over_seeds(result)} Runs that diverged are counted in the legend, and left out of both."
    )
    return ll.Plate(figure, caption)


def _by_depth(result: xr.Dataset, width: float | None) -> ll.Plate:
    figure, axes = ll.plot.panels(1, 3, width=width, least=15, aspect=0.6, extra=2)
    deep, rates = _of_deep_nets(result), result.rate.values
    bands(deep.start, axes[0], ylabel="sharpness", ylim=(0, None))
    bands(deep.largest_rate, axes[1], ylabel="learning rate", yscale="log", ylim=(rates[0] / 1.2, 1.2 * rates[-1]))
    axes[1].set_yticks(rates[::-2], [f"{rate:g}" for rate in rates[::-2]])
    axes[1].set_yticks([], minor=True)
    bands(deep.edge, axes[2], ylabel="sharpness × rate / 2", ylim=(0, None))
    axes[2].axhline(1, color="0.5", linewidth=0.5, zorder=0)
    for ax in axes:
        log_ticks(ax, result.depth)
        ax.set_xlabel(depth_label(result))
    legend(figure, axes[0], crosses="no usable rate")
    ll.plot.letter(axes, ["at the start", "largest usable rate", "late, at half that rate"])
    config = ll.settings(result)
    blocks = "" if config["branch"] else " They have tanh and no normalisation."
    caption = (
        f"Gradient descent on {subject(result)}, for {config['deep_steps']:,} steps.{blocks} The scaled net divides "
        f"its branches by the root of their number. A rate is usable if the loss ends under {USABLE:.0%} of the best "
        f"guess's. {over_seeds(result)}"
    )
    return ll.Plate(figure, caption)


if __name__ == "__main__":
    main(__file__)
