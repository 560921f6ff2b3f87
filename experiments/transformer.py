"""Where a transformer's shortcuts and norms go: gradients (Xiong et al.), rank (Dong et al.), warm-up and surfaces."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr

import lossland as ll
from lossland.nets import Transformer

from .common import OwnDataStudy, Split, expecting_divergence, gap, generator, layout, main, square
from .drawing import COLOURS, DASHES, bands, legend, log_ticks, maps, over_seeds

LAYOUTS: dict[str, Any] = {"no shortcuts": "no_shortcuts", "post-LN": "post_ln", "pre-LN": "pre_ln"}
WARMUPS = ("without", "with")
# Tokens are equal to within float32's rounding below this.
COLLAPSED = 1e-6


@dataclass(frozen=True)
class Config(OwnDataStudy):
    length: int = 8
    """The task is to sort so many symbols."""
    symbols: int = 16
    width: int = 32
    heads: int = 2
    depths: tuple[int, ...] = (2, 4, 8, 16, 32)
    """Of the untrained nets."""
    trained_depth: int = 8
    rates: tuple[float, ...] = (0.001, 0.003, 0.01)
    """They replace the recipe's. Surfaces are of the nets that had the middle one, and warm-up."""
    recipe: ll.Recipe = ll.Recipe(steps=300, batch_size=16, optimiser="adam", weight_decay=0.0, warmup=0.3, clip=None)
    """Each net is trained with this warm-up and without any."""
    trained_loss: float = 1.0
    """A net has trained if its loss on new sequences ends under this."""
    examples: int = 256
    """New sequences, for every measurement."""
    points: int = 15

    def __post_init__(self) -> None:
        super().__post_init__()
        if min(self.rates) <= 0 or self.recipe.learning_rate != ll.Recipe().learning_rate:
            raise ll.LosslandError("this experiment takes its learning rates from --rates, and they must be positive")
        if not self.recipe.warmup or len(self.depths) < 2:
            raise ll.LosslandError("this experiment needs a recipe with a warm-up, and two or more depths")

    def loss(self, net: str, depth: int) -> ll.Objective:
        return ll.Objective(Transformer(self.symbols + 1, 2 * self.length, depth, self.width, self.heads, LAYOUTS[net]))

    def sequences(self, count: int, key: jax.Array) -> Split:
        """Random symbols, a separator, and the same symbols in order. Only the sorted ones are predicted."""
        symbols = generator(key).integers(self.symbols, size=(count, self.length))
        text = np.column_stack([symbols, np.full(count, self.symbols), np.sort(symbols)]).astype(np.int32)
        return text[:, :-1], np.where(np.arange(2 * self.length) < self.length, -1, text[:, 1:]).astype(np.int32)


PRESETS = {
    "smoke": Config(
        length=3,
        width=8,
        depths=(1, 2),
        trained_depth=1,
        rates=(0.01,),
        recipe=replace(Config.recipe, steps=4),
        trained_loss=9.0,
        examples=8,
        points=3,
        seeds=2,
    ),
    "default": Config(),
    "paper": Config(
        length=16,
        symbols=64,
        width=512,
        heads=8,
        depths=(6, 8, 10, 12, 14, 28),
        trained_depth=12,
        rates=(1e-4, 3e-4, 1e-3, 3e-3, 1e-2),
        recipe=replace(Config.recipe, steps=10_000, batch_size=128, warmup=0.2),
        examples=1024,
        points=51,
    ),
}


def _spread(tokens: jax.Array) -> jax.Array:
    """Dong et al.'s relative residual, which is 0 if all of a sequence's tokens are the same. The mean of a batch."""

    def size(z: jax.Array) -> jax.Array:
        return jnp.sqrt(jnp.abs(z).sum(-2).max(-1) * jnp.abs(z).sum(-1).max(-1))

    return jnp.mean(size(tokens - tokens.mean(-2, keepdims=True)) / size(tokens), axis=-1)


def _untrained(loss: Any, batch: Split, key: jax.Array) -> dict[str, jax.Array]:
    params = loss.net.init(key)[0]
    gradient = jax.grad(lambda params: loss.in_training(params, batch, None, key)[0])(params)
    _, hidden = loss.net.hidden(params, loss.net.embed(params, batch[0]))
    return {"gradient": jnp.linalg.norm(gradient["layers"]["down"].weight, axis=(1, 2)), "spread": _spread(hidden)}


def run(config: Config) -> xr.Dataset:
    rates, depths = sorted(config.rates), sorted(config.depths)
    measures = {
        (net, depth): ll.cached(jax.jit(partial(_untrained, config.loss(net, depth))))
        for net in LAYOUTS
        for depth in depths
    }

    def unseen(seed: jax.Array) -> Split:
        return config.sequences(config.examples, jax.random.fold_in(seed, 4))

    def at_start(net: str, depth: int, seed: jax.Array) -> dict[str, xr.DataArray]:
        found = measures[net, depth](unseen(seed), seed)
        return {name: xr.DataArray(values, {"layer": np.arange(1, depth + 1)}) for name, values in found.items()}

    def trained(net: str, warmup: str, rate: float, seed: jax.Array) -> tuple[ll.Checkpoint, float]:
        recipe = replace(config.recipe, learning_rate=rate, warmup=config.recipe.warmup * (warmup == "with"))
        data = config.sequences(recipe.steps * recipe.batch_size, jax.random.fold_in(seed, 5))
        model = ll.train(config.loss(net, config.trained_depth), data, recipe, seed)
        return model, ll.evaluate(model.loss, model.params, unseen(seed))["loss"]

    def surface(net: str, seed: jax.Array) -> xr.Dataset:
        model, final_loss = trained(net, "with", rates[len(rates) // 2], seed)
        grid, data = square(config.points), unseen(seed)
        if not final_loss <= config.trained_loss:
            blank = xr.DataArray(np.full((config.points,) * 2, np.nan, np.float32), grid, dims=("y", "x"))
            return xr.Dataset({"loss": blank, "basin_area": np.nan})
        directions = ll.random_directions(jax.random.fold_in(seed, 6), model.params, **layout(model, data))
        result = ll.surface(model.loss, model.params, data, directions, **grid)
        basin_area = ll.measures.basin_area(result, np.log(config.symbols))
        return result[["loss"]].astype("float32").assign(basin_area=basin_area)

    nets, seeds = {"net": list(LAYOUTS)}, {"seed": config.keys}
    with expecting_divergence():
        runs: Any = nets | {"warmup": WARMUPS, "rate": rates} | seeds
        parts = [
            ll.repeat(at_start, {**nets, "depth": depths, **seeds}),
            ll.repeat(lambda **settings: {"final_loss": trained(**settings)[1]}, runs),
            ll.repeat(surface, {**nets, **seeds}),
        ]
    return xr.merge(parts, compat="no_conflicts", join="exact")


def _last_layer(result: xr.Dataset) -> xr.DataArray:
    return result.gradient.sel(layer=result.depth).drop_vars("layer")


def claims(result: xr.Dataset) -> list[ll.Claim]:
    config, deepest, depth = ll.settings(result), result.isel(depth=-1), int(result.depth[-1])
    logs: Any = np.log(_last_layer(result).astype(float))
    power = (logs.isel(depth=-1) - logs.isel(depth=0)) / np.log(depth / int(result.depth[0]))
    tilt: Any = np.log10(deepest.gradient.isel(layer=-1) / deepest.gradient.isel(layer=0))
    spread, most = deepest.spread.isel(layer=-1), config["trained_loss"]
    # A run that diverged has learned no more than a guess.
    final = result.final_loss.fillna(np.log(config["symbols"]))
    gain = gap(final, "without", "with", "warmup").mean("rate")
    return [
        ll.claims.near(
            "With pre-LN, the last layer's gradient falls as about the root of the depth.",
            power.sel(net="pre-LN"),
            -0.5,
            0.25,
        ),
        ll.claims.above(
            "With post-LN, the last layer's gradient does not fall with the depth, or far more slowly.",
            power.sel(net="post-LN"),
            -0.25,
        ),
        ll.claims.above(
            f"With post-LN at depth {depth}, the last layer's gradient is larger than the first's.",
            tilt.sel(net="post-LN"),
            0,
        ),
        ll.claims.below(
            f"With pre-LN at depth {depth}, the last layer's gradient is smaller than the first's.",
            tilt.sel(net="pre-LN"),
            0,
        ),
        ll.claims.always(
            f"After {depth} layers without shortcuts, a sequence's tokens differ by under 1%.",
            spread.sel(net="no shortcuts"),
            most=0.01,
        ),
        ll.claims.always(f"After {depth} pre-LN layers, they differ by over 10%.", spread.sel(net="pre-LN"), least=0.1),
        ll.claims.above(
            "Warm-up lowers the post-LN net's loss, on average over the rates.", gain.sel(net="post-LN"), 0
        ),
        ll.claims.above("Post-LN gains more from warm-up than pre-LN does.", gap(gain, "post-LN", "pre-LN"), 0),
        ll.claims.always(
            "Pre-LN trains without warm-up at every rate.", final.sel(net="pre-LN", warmup="without"), most=most
        ),
        ll.claims.always("Without shortcuts, no run trains.", final.sel(net="no shortcuts"), least=most),
        ll.claims.above("Pre-LN has a wider basin than post-LN.", gap(result.basin_area, "pre-LN", "post-LN"), 0),
    ]


def plot(result: xr.Dataset, width: float | None = None) -> list[ll.Plate]:
    config = ll.settings(result)
    nets = f"Decoders of width {config['width']} that sort {config['length']} of {config['symbols']} symbols."
    return [_overview(result, width, nets), *_surfaces(result, width, nets)]


def _overview(result: xr.Dataset, width: float | None, nets: str) -> ll.Plate:
    config, deepest = ll.settings(result), result.isel(depth=-1)
    figure, grid = ll.plot.panels(2, 2, width=width, aspect=0.62, extra=2)
    by_layer, by_depth, rank, warmup = grid.flat
    bands(deepest.gradient, by_layer, yscale="log", ylabel="gradient norm")
    bands(_last_layer(result), by_depth, yscale="log", ylabel="gradient norm")
    log_ticks(by_depth, result.depth)
    for ax in (by_layer, by_depth):
        low, high = np.log10(ax.get_ylim())
        ax.set_ylim(10 ** np.floor(low), 10 ** np.ceil(high))
    bands(deepest.spread.clip(min=COLLAPSED), rank, yscale="log", ylabel="relative residual")
    for net in LAYOUTS:
        for one, face in zip(WARMUPS, ["white", COLOURS[net]], strict=True):
            line: Any = {"color": COLOURS[net], "mfc": face, "ms": 3.5, "ls": DASHES[net]}
            ll.plot.band(result.final_loss.sel(net=net, warmup=one), warmup, **line)
    log_ticks(warmup, result.rate)
    warmup.set(xlabel="peak learning rate", ylabel="final loss", ylim=(0, None))
    legend(figure, by_layer)
    ll.plot.letter(grid.flat, ["by layer", "last layer, by depth", "collapse of rank", "warm-up (filled), none (open)"])
    caption = (
        f"{nets} (a, b) Before training, the gradient for a layer's second feed-forward matrix; in (a) and (c) the "
        f"depth is {int(deepest.depth)}. (c) How far a sequence's tokens are from their mean, beside their size. It is "
        f"cut off at {COLLAPSED:g}, which is rounding. (d) The loss on new sequences after "
        f"{config['recipe']['steps']:,} steps at depth {config['trained_depth']}; a guess has "
        f"{np.log(config['symbols']):.2f}. {over_seeds(result)}"
    )
    return ll.Plate(figure, caption)


def _surfaces(result: xr.Dataset, width: float | None, nets: str) -> list[ll.Plate]:
    config, has_trained = ll.settings(result), result.basin_area.notnull()
    shown = {
        net: result.sel(net=net).isel(seed=int(has_trained.sel(net=net).values.argmax()))
        for net in LAYOUTS
        if has_trained.sel(net=net).any()
    }
    if not shown:
        return []
    scale, titles = ll.plot.shared_scale(list(shown.values())), []
    figure, (axes,) = maps(1, len(shown), width, aspect=1.05, squeeze=False)
    for ax, (net, one) in zip(axes, shown.items(), strict=True):
        ll.plot.contour(one, ax, scale=scale, colorbar=False)
        titles.append(f"{net}, basin {result.basin_area.sel(net=net).mean():.0%}")
    ll.plot.letter(axes, titles)
    ll.plot.add_colorbar(figure.axes, scale, "loss on new sequences", below=True)
    counts = ", ".join(f"{net} {int(has_trained.sel(net=net).sum())}" for net in LAYOUTS)
    caption = (
        f"{nets} Filter-normalised slices around the first seed that trained, with warm-up at a rate of "
        f"{result.rate.values[result.sizes['rate'] // 2]:g}. The basin is where the loss is under a guess's, as a mean "
        f"over the seeds that ended under a loss of {config['trained_loss']:g}. Of {result.sizes['seed']}, those are: "
        f"{counts}."
    )
    return [ll.Plate(figure, caption)]


if __name__ == "__main__":
    main(__file__)
