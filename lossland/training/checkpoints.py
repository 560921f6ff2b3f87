"""A trained net with all that is needed to use it, and its safetensors file."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import safetensors
import safetensors.numpy

from ..errors import FilePath, LosslandError, reading
from ..nets import catalogue
from ..params import trees
from ..params.trees import PyTree, Tensor
from ..store import torch_files, torch_names
from ..store.files import check_writable, write_atomically
from ..store.limits import check_claim
from ..store.results import as_json
from .objective import Objective
from .shortcuts import check_shortcuts

FORMAT_VERSION = 1


class Snapshot(NamedTuple):
    step: int
    params: PyTree
    state: PyTree


@dataclass(frozen=True)
class Checkpoint:
    """`loss` holds the architecture and the preprocessing; `losses` has one entry a training step.

    `training` says how it was trained, and `optimiser` holds the optimiser's arrays while that is unfinished.
    """

    loss: Objective
    params: PyTree
    state: PyTree = None
    losses: Tensor = field(default_factory=lambda: np.zeros(0, np.float32))
    snapshots: Sequence[Snapshot] = ()
    training: dict[str, Any] = field(default_factory=dict)
    optimiser: Sequence[Tensor] = ()

    @property
    def net(self) -> Any:
        return self.loss.net

    def check_data(self, data: tuple[np.ndarray, np.ndarray], *, shifted: bool = False) -> None:
        """Refuse (x, y) of another shape or, unless they are `shifted` on purpose, in other units than in training.

        A PyTorch ResNet is also refused if its statistics show that it was loaded with the wrong shortcuts.
        """
        x, y = data
        if x.shape[1:] != (shape := tuple(self.training.get("input_shape", x.shape[1:]))):
            raise LosslandError(f"the data has examples of shape {x.shape[1:]}; the model takes {shape}")
        self.loss.check_targets(y)
        self.loss.check_inputs(x, shifted=shifted)
        if not self.training:
            check_shortcuts(self.loss, self.params, self.state, x)


def check_checkpoint_name(path: FilePath) -> Path:
    if Path(path).suffix.lower() in torch_files.SUFFIXES:
        raise LosslandError(f"cannot write {path}: that ending is PyTorch's; use .safetensors")
    return check_writable(path, ".safetensors")


def save_checkpoint(checkpoint: Checkpoint, path: FilePath) -> None:
    """Write a checkpoint, atomically."""
    check_checkpoint_name(path)
    content = {
        "params": checkpoint.params,
        "state": checkpoint.state,
        "losses": checkpoint.losses,
        "snapshots": {str(step): {"params": p, "state": s} for step, p, s in checkpoint.snapshots},
        "optimiser": list(checkpoint.optimiser),
    }
    # safetensors silently scrambles an array that is not C-contiguous.
    tensors = {leaf.path: np.asarray(leaf.value, order="C") for leaf in trees.leaves(content)}
    loss = checkpoint.loss
    header = {
        "format_version": FORMAT_VERSION,
        "net": catalogue.describe(loss.net),
        "loss": {"name": loss.name, "mean": loss.mean, "std": loss.std},
        "inputs": {"typical": loss.typical, "features": loss.features, "classes": loss.classes},
        "snapshots": [snapshot.step for snapshot in checkpoint.snapshots],
        "training": checkpoint.training,
    }
    write_atomically(path, safetensors.numpy.save(tensors, {"lossland": as_json(header)}))


def load_checkpoint(
    path: FilePath, *, model: str | None = None, mean: Sequence[float] | None = None, std: Sequence[float] | None = None
) -> Checkpoint:
    """A lossland checkpoint, or a PyTorch ResNet's state dict (.safetensors, .t7, .th, .pt or .pth).

    A state dict does not say what it is, so it needs `model`, `mean` and `std`.
    """
    given = {"--model": model, "--mean": mean, "--std": std}
    with reading(path, "a checkpoint") as path:
        tensors, header = _read(path)
        if header is not None:
            if any(value is not None for value in given.values()):
                raise LosslandError("a lossland checkpoint carries its own --model, --mean and --std; omit them")
            return _from_ours(tensors, header)
        if model is None or mean is None or std is None:
            missing = ", ".join(flag for flag, value in given.items() if value is None)
            raise LosslandError(f"not written by lossland, so it needs {missing}")
        tensors = {name.removeprefix("module."): tensor for name, tensor in tensors.items()}
        for name, rank in [("conv1.weight", 4), ("linear.weight", 2)]:
            if name not in tensors or tensors[name].ndim != rank:
                raise LosslandError(f"tensor {name}, which the model needs, is missing or of the wrong rank")
        channels, classes = tensors["conv1.weight"].shape[1], len(tensors["linear.weight"])
        net = catalogue.named(model, (32, 32, channels), classes)
        loss = Objective(net, mean=tuple(mean), std=tuple(std))
        return Checkpoint(loss, *torch_names.from_state_dict(net, tensors))


def _read(path: Path) -> tuple[dict[str, np.ndarray], dict[str, Any] | None]:
    check_claim(path.stat().st_size)
    if path.suffix.lower() in torch_files.SUFFIXES:
        return torch_files.read_state_dict(path), None
    with safetensors.safe_open(path, "numpy") as file:
        header = (file.metadata() or {}).get("lossland")
        return {name: file.get_tensor(name) for name in file.keys()}, header and json.loads(header)  # noqa: SIM118


def _from_ours(tensors: dict[str, np.ndarray], header: dict[str, Any]) -> Checkpoint:
    if header["format_version"] > FORMAT_VERSION:
        raise LosslandError(f"has format version {header['format_version']}; upgrade lossland")
    net = catalogue.from_description(header["net"])
    shapes = jax.eval_shape(net.init, jax.random.key(0))

    def tree(prefix: str, like: PyTree) -> PyTree:
        values = []
        for leaf in trees.leaves(like):
            name = f"{prefix}/{leaf.path}"
            if name not in tensors or tensors[name].shape != leaf.shape:
                raise LosslandError(f"tensor {name} is missing, or not of shape {leaf.shape}")
            values.append(tensors[name])
        return jax.tree.unflatten(jax.tree.structure(like), values)

    def weights(prefix: str) -> tuple[PyTree, PyTree]:
        return tree(f"{prefix}params", shapes[0]), tree(f"{prefix}state", shapes[1])

    optimiser_size = sum(name.startswith("optimiser/") for name in tensors)
    return Checkpoint(
        Objective(net, **header["loss"], **header.get("inputs", {})),
        *weights(""),
        losses=tensors["losses"],
        snapshots=[Snapshot(step, *weights(f"snapshots/{step}/")) for step in header["snapshots"]],
        training=header["training"],
        optimiser=[tensors[f"optimiser/{index}"] for index in range(optimiser_size)],
    )
