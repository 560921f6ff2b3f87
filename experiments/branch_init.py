"""Branches that start small let a deep residual net train without normalisation."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr

import lossland as ll

from .common import LI_RECIPE, Study, gap, scores, subject, sweep_past_divergence
from .drawing import Plate, bands, dots, legend, over_seeds
from .runner import main

INITS = {"He": "same", "small": "small", "zero scale": "zero_scale", "Fixup": "fixup"}
TASKS = ("easy: zero or not", "ten digits", "hard: shuffled labels")


@dataclass(frozen=True)
class Config(Study):
    depth: int = 56
    width: int = 32
    recipe: ll.Recipe = ll.Recipe(steps=800, batch_size=64, learning_rate=0.05, warmup=0.1)


PRESETS = {
    "smoke": Config(depth=4, width=8, recipe=ll.Recipe(steps=20), seeds=2),
    "default": Config(),
    "paper": Config(depth=110, width=16, recipe=replace(LI_RECIPE, clip=1.0), cifar=True),
}


def run(config: Config) -> xr.Dataset:
    x, y = config.load().train
    labels = np.stack([y == 0, y, np.random.default_rng(config.seed).permutation(y)]).astype(np.int32)
    window = config.recipe.steps // 20

    def study(init: str, task: jax.Array, seed: jax.Array) -> dict[str, jax.Array]:
        options = {"placement": "preactivation", "norm": "none", "branch_init": INITS[init]}
        loss, key = config.loss("residual", config.depth, config.width, **options), jax.random.key(seed)
        data = x, jnp.asarray(labels)[task]
        trained = ll.train(loss, data, config.recipe, key)
        before, after = (
            ll.nets.activity(loss.net, params, loss.prepare(x[:256]))["branch_to_shortcut"].mean()
            for params in (loss.net.init(key)[0], trained.params)
        )
        curve = jnp.asarray(trained.losses)[: 20 * window].reshape(20, -1).mean(1)
        return {"before": before, "after": after, "curve": curve, "error": scores(trained, data)[1]}

    axes: Any = {"init": INITS, "task": range(len(TASKS)), "seed": config.seed_list}
    result = sweep_past_divergence(study, axes, dims={"curve": ["step"]}, coords={"step": window * np.arange(1, 21)})
    return result.assign_coords(task=list(TASKS))


def claims(result: xr.Dataset) -> list[ll.Claim]:
    digits, gentle = result.sel(task=TASKS[1]), result.drop_sel(init="He")
    growth = gap(gentle.after, TASKS[2], TASKS[0], dim="task")
    return [
        ll.claims.always("small, zero scale, Fixup: branch over shortcut at the start", gentle.before, most=0.05),
        ll.claims.always("the same three: training error on ten digits", gentle.error.sel(task=TASKS[1]), most=0.05),
        ll.claims.above("He weights: training error (1 if diverged)", digits.error.sel(init="He").fillna(1), 0.2),
        ll.claims.always(
            "small starts: branch over shortcut after the easy task", gentle.after.sel(task=TASKS[0]), most=0.1
        ),
        ll.claims.above(
            "small starts: branch over shortcut, hard task less easy", growth.mean("init", skipna=False), 0
        ),
    ]


def plot(result: xr.Dataset, width: float | None = None) -> list[Plate]:
    figure, axes = ll.plot.panels(1, 3, width=width, least=16, aspect=0.55, extra=3)
    digits = result.sel(task=TASKS[1])
    dots(digits.before, axes[0], "init", xlabel="|branch| / |shortcut|")
    bands(digits.curve, axes[1], "init", yscale="log", ylabel="training loss")
    gentle = result.after.drop_sel(init="He").assign_coords(task=np.arange(len(TASKS)))
    for init, colour, dashes in zip(gentle.init.values, ll.plot.COLOURS[1:], ll.plot.DASHES[1:], strict=False):
        ll.plot.band(gentle.sel(init=init), axes[2], color=colour, linestyle=dashes)
    axes[2].set_xticks(gentle.task, ["easy", "digits", "hard"])
    axes[2].set(xlabel="task", ylabel="|branch| / |shortcut|", ylim=(0, 1.2 * gentle.max()))
    legend(figure, axes[1])
    ll.plot.letter(axes, ["at the start", "training on digits", "after training"])
    caption = (
        f"Residual {subject(result)}, with {ll.settings(result)['depth']} layers and no normalisation. Sizes are means "
        f"over blocks. The tasks are {'; '.join(TASKS)}. {over_seeds(result)}"
    )
    return [Plate(figure, caption)]


if __name__ == "__main__":
    main(__file__)
