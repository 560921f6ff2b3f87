"""What several experiments need."""

import sys
import warnings
from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from scipy import stats

import lossland as ll
from lossland.nets import Block, ConvNet, DeepMLP

KINDS = ("plain", "residual")
# Name: the block's options. All have batch norm.
NETS: dict[str, dict[str, Any]] = {
    "plain": {"shortcut": "none"},
    "residual": {"shortcut": "projection"},
    "pre-activation": {"shortcut": "projection", "placement": "preactivation"},
}
# These bring a plain net of 26 layers to a minimum on the digits, and show degradation on MNIST-1D.
DIGITS_RECIPE = ll.Recipe(steps=4000, weight_decay=1e-3)
MNIST1D_RECIPE = ll.Recipe(steps=3000, weight_decay=1e-3, warmup=0.1, clip=None)
LI_RECIPE = ll.Recipe(steps=300 * 50_000 // 128, schedule="step", clip=None, augment=True)
HE_RECIPE = ll.Recipe(steps=64_000, weight_decay=1e-4, schedule="step", warmup=400 / 64_000, clip=None, augment=True)
CIFAR: dict[str, Any] = {"data": "cifar10", "conv": True}
Split = tuple[np.ndarray, np.ndarray]


def check_settings(config: ll.Study) -> None:
    """Lists hold something, once each, and counts are positive."""
    for field in fields(config):
        value = getattr(config, field.name)
        if isinstance(value, tuple) and (not value or (field.name != "hidden" and len(set(value)) < len(value))):
            raise ll.LosslandError(f"{field.name} must list one or more different values; got {list(value)}")
        counts = [one for one in (value if isinstance(value, tuple) else [value]) if type(one) is int]
        if min(counts, default=1) < (0 if field.name in ("seed", "refine", "decays") else 1):
            raise ll.LosslandError(f"{field.name} must be positive; got {value}")
        if field.name == "points" and value < 3:  # type: ignore[operator]
            raise ll.LosslandError(f"points must be at least 3; got {value}")


@dataclass(frozen=True)
class OwnDataStudy(ll.Study):
    """A study that makes its own data."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_settings(self)


@dataclass(frozen=True)
class DataStudy(ll.DataStudy):
    def __post_init__(self) -> None:
        super().__post_init__()
        check_settings(self)

    @property
    def train(self) -> Split:
        return self.dataset.train

    @property
    def test(self) -> Split:
        assert self.dataset.test is not None
        return self.dataset.test

    def objective(self, net: Any) -> ll.Objective:
        return ll.Objective(net).standardised(self.train[0])

    @property
    def basin_loss(self) -> float:
        """The basin is where the loss is under this: 43% of the best guess's loss, or 1 for ten equal classes."""
        return round(float(stats.entropy(np.bincount(self.train[1]), base=10)), 2)

    @property
    def guess_error(self) -> float:
        """Of always naming the commonest class."""
        return float(1 - np.bincount(self.train[1]).max() / len(self.train[1]))


@dataclass(frozen=True)
class DeepStudy(DataStudy):
    """A study of nets that are made of blocks."""

    conv: bool = False
    """Conv nets of 6n+2 layers, for images, instead of MLPs."""

    def block(self, **options: Any) -> Block:
        return Block(**options)

    def loss(self, kind: str, depth: int, width: int, **options: Any) -> ll.Objective:
        """Of one of NETS, on standardised inputs. `options` change its block."""
        block, shape = self.block(**NETS[kind] | options), self.train[0].shape[1:]
        if not self.conv:
            return self.objective(DeepMLP(self.inputs, self.classes, depth, width, block))
        if len(shape) != 3:
            raise ll.LosslandError(f"conv nets need images, but the examples have shape {shape}; give --no-conv")
        return self.objective(ConvNet(shape[-1], self.classes, depth, width, block))


@dataclass(frozen=True)
class BranchStudy(DeepStudy):
    """A study of plain and residual nets, whose branch may be the user's."""

    branch: str | None = None
    """Your own branch, as FILE.py:NAME. If NAME is a Block, its placement, norm and activation count too."""

    @cached_property
    def _own_block(self) -> Block:
        return Block.around(self.branch)

    def block(self, **options: Any) -> Block:
        return replace(self._own_block, **options)

    def among(self, nets: Iterable[str]) -> list[str]:
        """All but the plain and the residual net have branches of their own."""
        kept = [net for net in nets if self.branch is None or net in KINDS]
        if not kept:
            raise ll.LosslandError("with --branch, the nets are plain and residual")
        return kept


def branch_of(result: xr.Dataset) -> str | None:
    return ll.settings(result).get("branch")


def depth_label(result: xr.Dataset) -> str:
    return "depth (2 + 2 × blocks)" if branch_of(result) else "depth (weight layers)"


def subject(result: xr.Dataset) -> str:
    nets = f"{'conv nets' if ll.settings(result).get('conv') else 'MLPs'} on {data_name(result)}"
    own = branch_of(result)
    return f"{nets} (with the branch {own}, which counts as two layers)" if own else nets


def layout(net: ll.Checkpoint, split: Split) -> dict[str, Any]:
    """What `random_directions` needs to read the filters of any branch."""
    return {"loss": net.loss, "data": split, "state": net.state}


def data_name(result: xr.Dataset) -> str:
    """Results of release 0.1 do not name the digits."""
    return str(result.attrs.get("data", "8x8 digits"))


def some(split: Split, count: int, key: jax.Array | None = None) -> Split:
    """At most `count` examples from all over a split, which may be sorted. Without a key they are always the same."""
    chosen = (np.random.RandomState(0) if key is None else generator(key)).permutation(len(split[1]))[:count]
    return split[0][chosen], split[1][chosen]


def generator(key: jax.Array) -> np.random.Generator:
    return np.random.default_rng(np.asarray(jax.random.key_data(key)))


def loss_and_error(loss: Any, params: Any, state: Any, split: Any, keep: Any = None) -> tuple[jax.Array, jax.Array]:
    """The mean loss and the error rate, as a pure function. `keep` says which blocks are not deleted."""

    def outputs(x: jax.Array) -> jax.Array:
        arguments = params, loss.prepare(x[None]), state
        return (loss.net.apply(*arguments) if keep is None else loss.net.forward(*arguments, keep=keep).output)[0]

    x, y = split
    found = loss.score(jax.lax.map(outputs, x, batch_size=min(500, len(x))), y)
    return found["loss"].mean(), (1 - found["accuracy"]).mean()


def scores(net: ll.Checkpoint, split: Split) -> tuple[float, float]:
    """A trained net's mean loss and error rate. Both are NaN if it diverged."""
    loss, error = ll.cached(partial(loss_and_error, net.loss))(net.params, net.state, split)
    return float(loss), float(error)


def loss_direction(logits: jax.Array, labels: jax.Array) -> jax.Array:
    """The gradient of each example's loss at its logits, at length 1. For a confident one, autodiff rounds it away."""
    right = jax.nn.one_hot(labels, logits.shape[1])
    slope = jax.nn.softmax(jnp.where(right, -jnp.inf, logits)) - right
    return slope / jnp.linalg.norm(slope, axis=1, keepdims=True)


def check_converged(loss: float) -> None:
    """For a study that has nothing to show of a net with NaN weights."""
    if not np.isfinite(loss):
        raise ll.LosslandError("a net diverged in training; lower --recipe.learning-rate, or set --recipe.clip")


def expecting_divergence() -> AbstractContextManager[Any]:
    """For a study whose figure shows the runs that diverge."""
    return warnings.catch_warnings(action="ignore", category=ll.LosslandWarning)


def gap(values: xr.DataArray, first: str = "residual", second: str = "plain", dim: str = "net") -> xr.DataArray:
    """The first less the second, seed by seed."""
    return values.sel({dim: first}) - values.sel({dim: second})


def square(points: int) -> dict[str, Any]:
    """The x= and y= of a square grid on [-1, 1]."""
    return dict.fromkeys("xy", np.linspace(-1, 1, points))


def main(file: str) -> None:
    """`python -m experiments.NAME ...` is `lossland run NAME ...`."""
    from lossland.cli import main as command_line

    command_line(["run", Path(file).stem, *sys.argv[1:]])
