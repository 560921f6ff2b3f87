"""Our conv nets under the names and layouts of PyTorch's CIFAR ResNets, as Li et al. wrote them."""

from collections.abc import Iterator, Mapping

import jax
import numpy as np

from ..errors import LosslandError
from ..nets import ConvNet, Net
from ..params import trees
from ..params.trees import PyTree

_TO_OURS = {4: (2, 3, 1, 0), 2: (1, 0), 1: (0,)}
_TO_TORCH = {4: (3, 2, 0, 1), 2: (1, 0), 1: (0,)}


def _modules(net: Net) -> Iterator[tuple[str, str]]:
    """PyTorch's name and our path for each layer, in the order of `parameters()`."""
    if not isinstance(net, ConvNet) or (net.block.placement, net.block.norm) != ("original", "batch"):
        raise LosslandError("PyTorch's names fit only the resnet models, with batch norm in the original order")
    yield from [("conv1", "stem/layer1"), ("bn1", "stem/norm1")]
    for index, stride in enumerate(net.strides):
        stage, position = divmod(index, net.blocks // 3)
        theirs, ours = f"layer{stage + 1}.{position}", f"blocks/{index}"
        for count in (1, 2):
            yield f"{theirs}.conv{count}", f"{ours}/layer{count}"
            yield f"{theirs}.bn{count}", f"{ours}/norm{count}"
        if stride > 1 and net.block.shortcut == "projection":
            yield f"{theirs}.shortcut.0", f"{ours}/projection/layer1"
            yield f"{theirs}.shortcut.1", f"{ours}/projection/norm1"
    yield "linear", "head/output"


def parameter_names(net: Net) -> dict[str, str]:
    """Our path for each PyTorch parameter, in the order of `parameters()`."""
    names = {}
    for theirs, ours in _modules(net):
        names[f"{theirs}.weight"] = f"{ours}/scale" if "norm" in ours else f"{ours}/weight"
        if "layer" not in ours:
            names[f"{theirs}.bias"] = f"{ours}/bias"
    return names


def statistic_names(net: Net) -> dict[str, str]:
    return {
        f"{theirs}.running_{field}": f"{ours}/{field}"
        for theirs, ours in _modules(net)
        if "norm" in ours
        for field in ("mean", "var")
    }


def from_torch(tensors: Mapping[str, np.ndarray], names: Mapping[str, str], like: PyTree) -> PyTree:
    """A tree shaped like `like`, from PyTorch tensors. An error names the first tensor that does not fit."""
    shapes = {leaf.path: leaf.shape for leaf in trees.leaves(like)}
    values = {}
    for name, path in names.items():
        if name not in tensors:
            hint = "; try a _noshort or _option_a model" if "shortcut" in name else ""
            raise LosslandError(f"tensor {name}, which the model needs, is missing{hint}")
        expected = tuple(shapes[path][axis] for axis in _TO_TORCH[len(shapes[path])])
        if tensors[name].shape != expected:
            raise LosslandError(f"tensor {name} has shape {tensors[name].shape}; the model needs {expected}")
        values[path] = np.ascontiguousarray(tensors[name].transpose(_TO_OURS[len(expected)]), np.float32)
    return jax.tree.unflatten(jax.tree.structure(like), [values[path] for path in shapes])


def to_torch(tree: PyTree, names: Mapping[str, str]) -> dict[str, np.ndarray]:
    values = {leaf.path: np.asarray(leaf.value) for leaf in trees.leaves(tree)}
    return {
        name: np.ascontiguousarray(values[path].transpose(_TO_TORCH[values[path].ndim])) for name, path in names.items()
    }


def from_state_dict(net: Net, tensors: Mapping[str, np.ndarray]) -> tuple[PyTree, PyTree]:
    """Parameters and running statistics, from a state dict that must hold those and nothing else."""
    params, state = jax.eval_shape(net.init, jax.random.key(0))
    parameters, statistics = parameter_names(net), statistic_names(net)
    found = from_torch(tensors, parameters, params), from_torch(tensors, statistics, state)
    for name in tensors:
        if name not in parameters and name not in statistics and not name.endswith("num_batches_tracked"):
            raise LosslandError(f"tensor {name} has no place in the model; is --model the right one?")
    return found
