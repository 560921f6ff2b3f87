"""A trained net with all that is needed to use it, and its safetensors file."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import safetensors
import safetensors.numpy

from ..errors import FilePath, LosslandError, reading
from ..nets import Net, catalogue
from ..nets.protocol import shapes_of
from ..params import trees
from ..params.trees import PyTree, Tensor
from ..store import orbax_folders, torch_files, torch_names
from ..store.files import check_writable, write_atomically
from ..store.limits import check_claim
from ..store.results import as_json
from .objective import LossName, Objective
from .shortcuts import check_shortcuts
from .signatures import check_signature, signature_of

FORMAT_VERSION = 1


class Snapshot(NamedTuple):
    step: int
    params: PyTree
    state: PyTree


@dataclass(frozen=True)
class Checkpoint:
    """A trained net, with all that is needed to use it.

    `loss` holds the architecture and the preprocessing, and `losses` has one entry per training step.
    `training` says how it was trained, and `optimiser` holds the optimiser's arrays while that is unfinished.
    `records` has what `train` recorded, with a row for each of `records["step"]`.
    """

    loss: Objective
    params: PyTree
    state: PyTree = None
    losses: Tensor = field(default_factory=lambda: np.zeros(0, np.float32))
    snapshots: Sequence[Snapshot] = ()
    training: dict[str, Any] = field(default_factory=dict)
    optimiser: Sequence[Tensor] = ()
    records: Mapping[str, Tensor] = field(default_factory=dict)

    @property
    def net(self) -> Any:
        return self.loss.net

    def check_data(self, data: tuple[np.ndarray, np.ndarray], *, shifted: bool = False) -> None:
        """Refuse (x, y) of another shape or, unless they are `shifted` on purpose, in other units than in training.

        A PyTorch ResNet is also refused if its statistics show that it was loaded with the wrong shortcuts.
        """
        x = data[0]
        if x.shape[1:] != (shape := tuple(self.training.get("input_shape", x.shape[1:]))):
            raise LosslandError(f"the data has examples of shape {x.shape[1:]}; the model takes {shape}")
        self.loss.check_targets(data)
        self.loss.check_inputs(x, shifted=shifted)
        if not self.training and not catalogue.has_own_code(catalogue.describe(self.net)):
            check_shortcuts(self.loss, self.params, self.state, x)


def check_checkpoint_name(path: FilePath) -> Path:
    if Path(path).suffix.lower() in torch_files.SUFFIXES:
        raise LosslandError(f"cannot write {path}: that ending is PyTorch's; use .safetensors")
    return check_writable(path, ".safetensors")


def save_checkpoint(checkpoint: Checkpoint, path: FilePath) -> None:
    """Write a checkpoint, atomically.

    >>> ll.save_checkpoint(run, "net.safetensors")
    """
    check_checkpoint_name(path)
    content = {
        "params": checkpoint.params,
        "state": checkpoint.state,
        "losses": checkpoint.losses,
        "snapshots": {str(step): {"params": p, "state": s} for step, p, s in checkpoint.snapshots},
        "optimiser": list(checkpoint.optimiser),
        "records": list(checkpoint.records.values()),
    }
    # safetensors silently scrambles an array that is not C-contiguous.
    pairs = zip(trees.leaves(content), trees.numbers(content), strict=True)
    tensors = {leaf.path: np.asarray(array, order="C") for leaf, array in pairs}
    if len(tensors) < len(jax.tree.leaves(content)):
        raise LosslandError("two arrays of the net have the same path; take the slashes out of its keys")
    loss = checkpoint.loss
    header: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "net": catalogue.describe(loss.net),
        "loss": {"name": loss.name, "mean": loss.mean, "std": loss.std},
        "inputs": {"typical": loss.typical, "features": loss.features, "classes": loss.classes},
        "snapshots": [snapshot.step for snapshot in checkpoint.snapshots],
        "training": checkpoint.training,
        "records": list(checkpoint.records),
    }
    if catalogue.has_own_code(header["net"]):
        header["signature"] = signature_of(loss.net, checkpoint.params, checkpoint.state, checkpoint.training)
    write_atomically(path, safetensors.numpy.save(tensors, {"lossland": as_json(header)}))


def load_checkpoint(
    path: FilePath,
    *,
    net: Net | None = None,
    branch: Any = None,
    model: str | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    item: str | None = None,
    loss: LossName | None = None,
) -> Checkpoint:
    """A lossland checkpoint, Orbax's folder, or a PyTorch ResNet's state dict (.safetensors, .t7, .th, .pt or .pth).

    Opening a file never runs code. So a net or a branch of your own is passed again, and refused if it computes
    another function than the one that was saved.

    Other programs' files do not say how their inputs were scaled, so they need `mean` and `std`. A state dict also
    needs `model`, and Orbax's folder `net`. That folder may be a checkpoint's, a step's or a manager's, which gives its
    last step. If it holds the parameters twice, as with a moving average, `item` is the path of the ones to take.
    Its `loss` is cross-entropy unless you name another.

    >>> ll.save_checkpoint(run, "net.safetensors")
    >>> ll.load_checkpoint("net.safetensors").net == run.net
    True
    """
    given = {"--model": model, "--mean": mean, "--std": std, "--net": net, "--branch": branch, "--item": item}
    given["--loss"] = loss
    with reading(path, "a checkpoint") as path:
        if path.is_dir():
            _check_given("an Orbax checkpoint", given, ["--net", "--mean", "--std"], ["--item", "--loss"])
            assert net is not None and mean is not None and std is not None
            objective = Objective(net, loss or "cross_entropy", tuple(mean), tuple(std))
            return Checkpoint(objective, *orbax_folders.read_weights(path, shapes_of(net), item))
        tensors, header = _read(path)
        if header is None:
            _check_given("not written by lossland", given, ["--model", "--mean", "--std"])
            assert model is not None and mean is not None and std is not None
            return _from_state_dict(tensors, model, mean, std)
        if any(value is not None for value in (model, mean, std, item, loss)):
            raise LosslandError("a lossland checkpoint carries its own --model, --mean, --std and --loss; omit them")
        net = catalogue.from_description(header["net"], net, branch)
        found = _from_ours(tensors, header, Objective(net, **header["loss"], **header.get("inputs", {})))
        if header.get("signature"):
            check_signature(header["signature"], net, found.params, found.state, found.training)
        return found


def read_run(path: FilePath, loss: Objective) -> Checkpoint:
    """For resuming. Another net's run has no weights, and its `training` shows how it differs."""
    with reading(path, "a checkpoint") as path:
        tensors, header = _read(path)
        if header is None:
            raise LosslandError("not written by lossland")
        if header["net"] != json.loads(as_json(catalogue.describe(loss.net))):
            return Checkpoint(loss, None, training=header["training"])
        return _from_ours(tensors, header, loss)


def _check_given(kind: str, given: dict[str, Any], needed: Sequence[str], allowed: Sequence[str] = ()) -> None:
    if missing := [flag for flag in needed if given[flag] is None]:
        raise LosslandError(f"{kind}, so it needs {', '.join(missing)}")
    if extra := [flag for flag, value in given.items() if value is not None and flag not in (*needed, *allowed)]:
        raise LosslandError(f"{kind}, so it takes no {extra[0]}")


def _from_state_dict(
    tensors: dict[str, np.ndarray], model: str, mean: Sequence[float], std: Sequence[float]
) -> Checkpoint:
    tensors = {name.removeprefix("module."): tensor for name, tensor in tensors.items()}
    for name, rank in [("conv1.weight", 4), ("linear.weight", 2)]:
        if name not in tensors or tensors[name].ndim != rank:
            raise LosslandError(f"tensor {name}, which the model needs, is missing or of the wrong rank")
    channels, classes = tensors["conv1.weight"].shape[1], len(tensors["linear.weight"])
    net = catalogue.named(model, (32, 32, channels), classes)
    return Checkpoint(Objective(net, mean=tuple(mean), std=tuple(std)), *torch_names.from_state_dict(net, tensors))


def _read(path: Path) -> tuple[dict[str, np.ndarray], dict[str, Any] | None]:
    check_claim(path.stat().st_size)
    if path.suffix.lower() in torch_files.SUFFIXES:
        return torch_files.read_state_dict(path), None
    with safetensors.safe_open(path, "numpy") as file:
        text = (file.metadata() or {}).get("lossland")
        header = json.loads(text) if text else None
        if header and header["format_version"] > FORMAT_VERSION:
            raise LosslandError(f"has format version {header['format_version']}; upgrade lossland")
        return {name: file.get_tensor(name) for name in file.keys()}, header  # noqa: SIM118


def _from_ours(tensors: dict[str, np.ndarray], header: dict[str, Any], loss: Objective) -> Checkpoint:
    shapes = shapes_of(loss.net)

    def tree(prefix: str, like: PyTree) -> PyTree:
        wanted = {"/".join([prefix, *leaf.names]): leaf.value for leaf in trees.leaves(like)}
        for name, leaf in wanted.items():
            shape = jax.eval_shape(jax.random.key_data, leaf).shape if trees.is_key(leaf) else leaf.shape
            if name not in tensors or tensors[name].shape != shape:
                raise LosslandError(f"tensor {name} is missing, or not of shape {shape}")
        if extra := [name for name in tensors if name.startswith(f"{prefix}/") and name not in wanted]:
            raise LosslandError(f"it holds the tensor {extra[0]}, which this net lacks")
        return trees.from_numbers([tensors[name] for name in wanted], like)

    def weights(prefix: str) -> tuple[PyTree, PyTree]:
        return tree(f"{prefix}params", shapes[0]), tree(f"{prefix}state", shapes[1])

    optimiser_size = sum(name.startswith("optimiser/") for name in tensors)
    return Checkpoint(
        loss,
        *weights(""),
        losses=tensors["losses"],
        snapshots=[Snapshot(step, *weights(f"snapshots/{step}/")) for step in header["snapshots"]],
        training=header["training"],
        optimiser=[tensors[f"optimiser/{index}"] for index in range(optimiser_size)],
        records={name: tensors[f"records/{index}"] for index, name in enumerate(header.get("records", ()))},
    )
