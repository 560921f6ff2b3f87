"""What several experiments need."""

import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import jax
import numpy as np
import xarray as xr

import lossland as ll
from lossland.nets import Block, ConvNet, DeepMLP

KINDS = ("plain", "residual")
CHANCE_LOSS = float(np.log(10))
LI_MODELS = {"plain": "resnet56_noshort", "residual": "resnet56"}
LI_PREPROCESSING: dict[str, Any] = {"mean": (125.3, 123.0, 113.9), "std": (63.0, 62.1, 66.7)}
LI_RECIPE = ll.Recipe(steps=300 * 50_000 // 128, schedule="step", clip=None, augment=True)
_read = cache(ll.load_data)


@dataclass(frozen=True)
class Study:
    """Deep MLPs on the digits or, with `cifar`, conv nets on CIFAR-10.

    `data` and `checkpoints` say where CIFAR-10 and Li et al.'s nets are, if they were not fetched.
    """

    seeds: int = 3
    seed: int = 0
    cifar: bool = False
    data: Path | None = None
    checkpoints: Path | None = None

    @property
    def seed_list(self) -> range:
        """Different values of `seed` share no seed."""
        return range(self.seed * self.seeds, (self.seed + 1) * self.seeds)

    def load(self) -> Any:
        return self.load_cifar() if self.cifar else _read("digits")

    def load_cifar(self) -> Any:
        data = _read(self.data or ll.fetched("cifar-10-binary.tar.gz"))
        if data.train[0].shape[1:] != (32, 32, 3):
            raise ll.LosslandError(f"--data must hold 32x32 colour images; got {data.train[0].shape[1:]}")
        return data

    def loss(self, kind: str, depth: int, width: int, **options: Any) -> ll.Objective:
        """The loss of a "plain" or a "residual" net on standardised inputs."""
        block = Block("none" if kind == "plain" else "projection", **options)
        net = ConvNet(3, 10, depth, width, block) if self.cifar else DeepMLP(64, 10, depth, width, block)
        return ll.Objective(net).standardised(self.load().train[0])

    def li_net(self, kind: str) -> ll.Checkpoint:
        name = LI_MODELS[kind]
        if self.checkpoints is None:
            path = ll.fetched(f"{name}.t7")
        else:
            files = [self.checkpoints / f"{name}{suffix}" for suffix in (".safetensors", ".t7")]
            path = next(filter(Path.exists, files), files[0])
        trained = ll.load_checkpoint(path, model=name, **LI_PREPROCESSING)
        trained.check_data(self.load_cifar().train)
        return trained


def subject(result: xr.Dataset) -> str:
    return "conv nets on CIFAR-10" if ll.settings(result)["cifar"] else "MLPs on digits"


def scores(run: ll.Checkpoint, split: Any) -> tuple[jax.Array, jax.Array]:
    """The mean loss and the error rate, in a form that `sweep` can trace."""

    def outputs(x: jax.Array) -> jax.Array:
        return run.net.apply(run.params, run.loss.prepare(x), run.state)

    x, y = split
    found = run.loss.score(outputs(x) if len(x) <= 2048 else jax.lax.map(outputs, x, batch_size=500), y)
    return found["loss"].mean(), (1 - found["accuracy"]).mean()


def sweep_past_divergence(*arguments: Any, **options: Any) -> xr.Dataset:
    """`sweep`, for a study whose figure shows the runs that diverge."""
    with warnings.catch_warnings(action="ignore", category=ll.LosslandWarning):
        return ll.sweep(*arguments, **options)


def stack(dim: str, labels: Iterable[Any], make: Callable[[Any], xr.Dataset]) -> xr.Dataset:
    """`make(label)` for each label, along a new dimension."""
    labels = list(labels)
    parts = [make(label).expand_dims({dim: [label]}) for label in labels]
    return xr.concat(parts, dim, data_vars="all", join="outer", combine_attrs="drop_conflicts").sel({dim: labels})


def gap(values: xr.DataArray, first: str = "residual", second: str = "plain", dim: str = "net") -> xr.DataArray:
    """The first less the second, seed by seed."""
    return values.sel({dim: first}) - values.sel({dim: second})


def square(points: int) -> dict[str, Any]:
    """The x= and y= of a square grid on [-1, 1]."""
    return dict.fromkeys("xy", np.linspace(-1, 1, points))
