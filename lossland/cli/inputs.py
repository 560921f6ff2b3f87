"""The flags that say what to measure: a checkpoint and data, or a user's own function."""

import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from ..errors import LosslandError, LosslandWarning
from ..own_code import object_named
from ..store.files import check_writable
from .jobs import join_job


@dataclass
class Subject:
    """What instruments take. `net` is known only for a checkpoint."""

    loss: Any
    params: Any
    data: Any
    state: Any = None
    strata: Any = None
    axes: Any = None
    net: Any = None

    def for_layout(self, batch_size: int | None) -> dict[str, Any]:
        """What `random_directions` needs to read the filters from the loss."""
        from ..engine.batches import length, on_host

        data = self.data
        if batch_size and not callable(data):
            # The loss may take no other size of batch. Data that is not rows of examples stays whole.
            with suppress(LosslandError):
                data = first_examples(data, min(batch_size, length(on_host(data))))
        return {"loss": self.loss, "data": data, "state": self.state, "axes": self.axes}


@dataclass(kw_only=True)
class Checkpoints:
    """The flags for opening checkpoints and their data, and for running an instrument."""

    out: Path
    """The result to write (.nc)."""
    data: str | None = None
    """`digits`, `mnist1d`, an .npz, a CSV or TSV table, folders of images, CIFAR-10's archive, or IDX files."""
    target: str | None = None
    """For a table: the column to predict."""
    net: str | None = None
    """For a checkpoint of your own net, or Orbax's: that net, as FILE.py:NAME."""
    branch: str | None = None
    """For a checkpoint with your own branch: that branch, as FILE.py:NAME."""
    item: str | None = None
    """For Orbax's folder: the path of the parameters in it, if it holds them twice."""
    loss: Literal["cross_entropy", "squared_error"] | None = None
    """For Orbax's folder: by default cross-entropy."""
    model: str | None = None
    """For a state dict: resnet56, resnet56_noshort or resnet56_option_a, at any depth."""
    mean: tuple[float, ...] | None = None
    """For a state dict or Orbax's folder: each channel's mean, in the units of the data."""
    std: tuple[float, ...] | None = None
    """The same: each channel's deviation."""
    split: Literal["train", "test"] = "train"
    examples: int | None = None
    """Use the first N examples."""
    channels: Literal["first", "last"] | None = None
    """Where the images' channel axis is, if their shape does not say."""
    shifted_data: bool = False
    """Accept data in other units than the checkpoint was trained in."""
    batch_size: int | None = None
    """Chosen from the model if not given."""
    precision: Literal["highest", "high", "default"] = "highest"
    """Of matrix products. `highest` is true float32; the others allow TF32 on a GPU."""
    distributed: bool = False
    """Join the other processes of a SLURM or Open MPI job."""
    coordinator: str | None = None
    """With --distributed: HOST:PORT of the first process. Open MPI 5 needs it."""
    seed: int = 0
    overwrite: bool = False
    """Start afresh, replacing the file even if it could be continued."""

    def running(self) -> dict[str, Any]:
        """The options that every instrument takes. The flags go into the result's settings."""
        given = {field.name: getattr(self, field.name) for field in fields(self)}
        notes = {"command": {name: value for name, value in given.items() if name not in ("out", "overwrite")}}
        return {name: given[name] for name in ("out", "overwrite", "batch_size", "precision")} | {"notes": notes}

    def start(self, *sources: Path | None) -> None:
        """Check the output, and join the job."""
        check_writable(self.out, ".nc")
        for source in (*sources, self.data):
            if source and Path(source).expanduser().resolve() == self.out.resolve():
                raise LosslandError(f"--out names the input {source}")
        if self.distributed:
            join_job(self.coordinator)
        elif self.coordinator:
            raise LosslandError("--coordinator needs --distributed")

    @cached_property
    def _own_code(self) -> dict[str, Any]:
        """Run once, so that all checkpoints get the same net."""
        return {name: object_named(text, f"--{name}") for name in ("net", "branch") if (text := getattr(self, name))}

    def load(self, path: Path) -> Any:
        import lossland as ll

        given = {name: getattr(self, name) for name in ("model", "mean", "std", "item", "loss")}
        stored = ll.load_checkpoint(path, **given, **self._own_code)
        if stored.optimiser:
            message = f"{path} is unfinished: step {len(stored.losses)} of {stored.training['steps']}"
            warnings.warn(message, LosslandWarning, stacklevel=1)
        return stored

    def subject_of(self, stored: Any) -> Subject:
        import lossland as ll

        if self.data is None:
            raise LosslandError("give --data")
        names: dict[str, Any] = {"features": stored.loss.features, "classes": stored.loss.classes}
        data = ll.load_data(self.data, channels=self.channels, target=self.target, **names)
        if (split := getattr(data, self.split)) is None:
            raise LosslandError(f"{self.data} has no test split")
        if data.classes and not stored.loss.classes:
            _check_class_order(data.classes, stored.loss.output_shape(split[0])[-1])
        stored.check_data(split, shifted=self.shifted_data)
        x, y = some_examples(data, split, self.examples)
        return Subject(stored.loss, stored.params, (x, y), stored.state, y if y.ndim == 1 else None, net=stored.net)


@dataclass(kw_only=True)
class Inputs(Checkpoints):
    checkpoint: Path | None = None
    """A lossland checkpoint, Orbax's folder, or a PyTorch ResNet's state dict."""
    function: str | None = None
    """Your own model instead: FILE.py:NAME or MODULE:NAME, which returns (loss, params, data)."""
    freeze: tuple[str, ...] = ()
    """Parameters to hold still, as path patterns."""

    def subject(self) -> Subject:
        self.start(self.checkpoint)
        if self.function is None:
            if self.checkpoint is None or self.data is None:
                raise LosslandError("give --checkpoint and --data, or --function")
            return self.subject_of(self.load(self.checkpoint))
        for flag in (
            "checkpoint",
            "data",
            "target",
            "net",
            "branch",
            "item",
            "loss",
            "model",
            "mean",
            "std",
            "channels",
        ):
            if getattr(self, flag) is not None:
                raise LosslandError(f"--function gives the model and the data, so --{flag} cannot be used with it")
        if self.split != "train":
            raise LosslandError("--function gives the data, so --split cannot be used with it")
        return self._from_function(self.function)

    def _from_function(self, name: str) -> Subject:
        if not callable(function := object_named(name, "--function")):
            raise LosslandError(f"--function {name} is no function")
        returned = function()
        names = [field.name for field in fields(Subject)][:-1]
        if isinstance(returned, tuple | list) and len(returned) in (3, 4):
            returned = dict(zip(names, returned, strict=False))
        if not isinstance(returned, Mapping) or not set(names[:3]) <= set(returned) <= set(names):
            raise LosslandError(f"{name} must return (loss, params, data), or a dict with keys among {names}")
        subject = Subject(**returned)
        if subject.strata is None and isinstance(subject.data, tuple | list) and len(subject.data) == 2:
            labels: Any = subject.data[1]
            subject.strata = labels if getattr(labels, "ndim", 0) == 1 and labels.dtype.kind in "iub" else None
        if self.examples is not None and callable(subject.data):
            raise LosslandError(f"--examples needs arrays, but {name} gives an iterator")
        subject.data = first_examples(subject.data, self.examples)
        subject.strata = None if subject.strata is None else subject.strata[: self.examples]
        return subject


def _check_class_order(classes: tuple[str, ...], outputs: int) -> None:
    """For a checkpoint that does not know its classes' names."""
    if len(classes) != max(outputs, 2):
        raise LosslandError(f"the data names {len(classes)} classes, but the model has {outputs} outputs")
    if all(name.isdecimal() for name in classes) and list(classes) != sorted(classes, key=int):
        raise LosslandError("the classes may be in the order of their names or of their numbers; pad them with zeros")


def some_examples(data: Any, split: tuple[Any, Any], count: int | None) -> Any:
    """The first ones. From a table or folders that are sorted by class, they are evenly spaced instead."""
    import numpy as np

    first, (x, y) = first_examples(split, count), split
    if count is None or not (data.features or data.classes) or y.ndim > 1:
        return first
    is_sorted = np.count_nonzero(np.diff(y)) < len(np.unique(y))
    spaced = np.arange(count) * len(y) // count
    return (x[spaced], y[spaced]) if is_sorted else first


def first_examples(data: Any, count: int | None) -> Any:
    from ..engine.batches import length, on_host, take

    data = data if count is None else on_host(data)
    if count is not None and not 1 <= count <= length(data):
        raise LosslandError(f"--examples must be from 1 to the data's {length(data)}; got {count}")
    return data if count is None else take(data, slice(count))
