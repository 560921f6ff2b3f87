"""The settings that every study has, and changing any of them by name."""

import dataclasses
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, TypeVar

import jax
import numpy as np

from ..data.downloads import fetched
from ..data.sets import Data, load_data
from ..errors import LosslandError, MissingData, check_counts
from ..store import cache
from ..training.recipes import Recipe

Config = TypeVar("Config")
_NAMES = {"digits": "8x8 digits", "mnist1d": "MNIST-1D", "cifar10": "CIFAR-10"}
# One example in this many is held out, where a file has no test split.
_HELD_OUT = 5
_PATHS = ("data", "checkpoints", "li_data", "branch")


@dataclass(frozen=True)
class Study:
    """The base of a study's `Config`. Each field is a flag of `lossland run`.

    >>> len(ll.Study(seeds=3).keys)
    3
    """

    seeds: int = 5
    """How many independent repeats. With fewer than five, claims are undecided."""
    seed: int = 0
    """Another value gives another set of seeds."""

    def __post_init__(self) -> None:
        check_counts(1, seeds=self.seeds)
        check_counts(0, seed=self.seed)
        if self.seed >= 2**32:
            raise LosslandError(f"seed must be under 2**32; got {self.seed}")

    @property
    def keys(self) -> list[jax.Array]:
        """A key for each seed, which does not depend on how many there are."""
        return [jax.random.fold_in(jax.random.key(self.seed), index) for index in range(self.seeds)]


@dataclass(frozen=True)
class DataStudy(Study):
    """A study of labelled data, of any shape and number of classes.

    >>> config = ll.DataStudy(data="digits")
    >>> config.inputs, config.classes
    (64, 10)
    """

    data: str = "mnist1d"
    """mnist1d, digits, cifar10 (once fetched), or any file or folder that `lossland train` reads."""
    target: str | None = None
    """For a table: the column of labels."""
    channels: Literal["first", "last"] | None = None
    """Where the images' channel axis is, if their shape does not say."""

    @cached_property
    def _source(self) -> Data:
        if self.data != "cifar10":
            return load_data(self.data, target=self.target, channels=self.channels)
        try:
            return load_data(fetched("cifar-10-binary.tar.gz"), target=self.target)
        except MissingData:
            if not cache.is_planning():
                raise
        return _shaped_like_cifar()

    @cached_property
    def dataset(self) -> Data:
        """The data, with its classes numbered from 0. If it has no test split, a fifth of each class is held out."""
        data = _numbered(self._source, self.data)
        return data if data.test else _with_test_split(data, self.data)

    @property
    def inputs(self) -> int:
        """Numbers in an example."""
        return int(self.dataset.train[0][0].size)

    @property
    def classes(self) -> int:
        return int(self.dataset.train[1].max()) + 1

    @property
    def data_description(self) -> str:
        """For a caption."""
        if self.data in _NAMES:
            return _NAMES[self.data]
        held_out = "" if self._source.test else ", with a fifth held out for testing"
        return f"{Path(self.data).name} ({len(self.dataset.train[1]):,} examples of {self.classes} classes{held_out})"


def _shaped_like_cifar() -> Data:
    """So that a plan can be made before the download."""
    rng = np.random.default_rng(0)
    x, y = rng.integers(256, size=(60_000, 32, 32, 3), dtype=np.uint8), np.arange(60_000, dtype=np.int32) % 10
    return Data((x[:50_000], y[:50_000]), (x[50_000:], y[50_000:]))


def _numbered(data: Data, name: str) -> Data:
    labels = np.unique(data.train[1])
    if data.train[1].ndim > 1 or not 2 <= len(labels) <= len(data.train[1]) / 2:
        raise LosslandError(
            f"{name}: a study needs two or more classes with several examples each; its targets take {len(labels)} "
            f"values in {len(data.train[1])} examples. For a regression, use `lossland train`"
        )
    if data.test and (unseen := np.setdiff1d(data.test[1], labels)).size:
        raise LosslandError(f"{name}: the test split has the label {unseen[0]}, which no training example has")
    train, test = (
        split and (split[0], labels.searchsorted(split[1]).astype(np.int32)) for split in (data.train, data.test)
    )
    return Data(train, test, data.features, data.classes)  # type: ignore[arg-type]


def _with_test_split(data: Data, name: str) -> Data:
    x, y = data.train
    # RandomState's stream is frozen, so the split never changes.
    order = np.random.RandomState(0).permutation(len(y))
    held = np.zeros(len(y), bool)
    for label in range(y.max() + 1):
        held[order[y[order] == label][_HELD_OUT - 1 :: _HELD_OUT]] = True
    if not held.any():
        raise LosslandError(f"{name} has no test split, and too few examples of each class to hold some out")
    train, test = order[~held[order]], order[held[order]]
    return replace(data, train=(x[train], y[train]), test=(x[test], y[test]))


def names_of(config: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(config) if field.init]


def changed(config: Config, settings: Mapping[str, Any], owner: str) -> Config:
    """`config` with these settings. A dict changes some fields of a nested one, such as a recipe."""
    known, changes = names_of(config), {}
    for name, value in settings.items():
        if name not in known:
            raise LosslandError(f"{owner} takes no {name}; its settings are {', '.join(known)}")
        former = getattr(config, name)
        if dataclasses.is_dataclass(former) and isinstance(value, Mapping):
            value = changed(former, value, f"{owner}'s {name}")
        elif isinstance(former, tuple):
            value = tuple(value.tolist() if isinstance(value, np.ndarray) else value if np.iterable(value) else [value])
        elif isinstance(value, os.PathLike) and isinstance(former, str):
            value = os.fspath(value)
        changes[name] = value
    return replace(config, **changes)  # type: ignore[type-var]


def recorded(config: Any) -> dict[str, Any]:
    """For a result. A folder says where one user keeps a file, which a shared result should not."""

    def plain(name: str, value: Any) -> Any:
        if isinstance(value, Recipe):
            return value.description
        if isinstance(value, Path) or (name in _PATHS and isinstance(value, str)):
            return Path(value).name
        if name == "branch" and value is not None:
            return getattr(value, "__name__", type(value).__name__)
        return dataclasses.asdict(value) if dataclasses.is_dataclass(value) else value  # type: ignore[arg-type]

    return {field.name: plain(field.name, getattr(config, field.name)) for field in dataclasses.fields(config)}
