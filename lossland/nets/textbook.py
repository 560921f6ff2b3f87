"""Nets as a course writes them: a table of layers, one matrix per layer, and the collapse of a linear stack."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from ..errors import LosslandError
from ..params import trees
from .block import PLACEMENTS
from .deep import ConvNet, DeepMLP
from .layers import Activation, Affine, Conv, Dense
from .mlp import MLP
from .protocol import Net, shapes_of
from .scalar import ScalarNet


class LayerRow(NamedTuple):
    """A normalisation's scales count as weights, and its shifts as biases."""

    name: str
    kind: str
    shape: tuple[int, ...]
    weights: int
    biases: int


@dataclass(frozen=True)
class Summary:
    """A net's layers in forward order, each projection after its block. Print it for a table."""

    layers: tuple[LayerRow, ...]

    @property
    def weights(self) -> int:
        return sum(layer.weights for layer in self.layers)

    @property
    def biases(self) -> int:
        return sum(layer.biases for layer in self.layers)

    @property
    def parameters(self) -> int:
        return self.weights + self.biases

    def __str__(self) -> str:
        rows = [("layer", "kind", "shape", "weights", "biases")]
        rows += [(a, b, " x ".join(map(str, shape)), f"{w:,}", f"{n:,}") for a, b, shape, w, n in self.layers]
        rows += [("total", "", f"{self.parameters:,} parameters", f"{self.weights:,}", f"{self.biases:,}")]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map("{:{}{}}".format, row, "<<<>>", widths)) for row in rows)


def summary(net: Net) -> Summary:
    """The layers, shapes and counts of a net. A net or a branch of your own has a row for each array.

    >>> ll.nets.summary(ll.nets.MLP((784, 128, 64, 10))).parameters
    109386
    """
    params = shapes_of(net)[0]

    def unstacked(stack: Any, count: int) -> list[Any]:
        return [jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), stack)] * count

    if isinstance(net, MLP):
        layers = [(f"layer {index}", layer) for index, layer in enumerate(params, start=1)]
    elif isinstance(net, ScalarNet):
        hidden = [params["stem"], *unstacked(params["layers"], net.depth - 1), params["head"]]
        layers = [(f"layer {index}", layer) for index, layer in enumerate(hidden, start=1)]
    elif not isinstance(net, DeepMLP | ConvNet):
        layers = [(leaf.path, leaf.value) for leaf in trees.leaves(params)]
    else:
        stem, block, head = PLACEMENTS[net.block.placement]
        blocks = unstacked(params["blocks"], net.blocks) if isinstance(net, DeepMLP) else params["blocks"]
        layers = _in_order("stem", stem, params["stem"])
        for index, one in enumerate(blocks, start=1):
            layers += _in_order(f"block {index}", block, one)
        layers += [*_in_order("head", head, params["head"]), ("head output", params["head"]["output"])]
    return Summary(tuple(_row(name, layer) for name, layer in layers if layer is not None))


def _in_order(prefix: str, steps: str, layers: dict[str, Any]) -> list[tuple[str, Any]]:
    names = [
        f"{'layer' if step == 'W' else 'norm'}{steps[: position + 1].count(step)}"
        for position, step in enumerate(steps)
        if step in "WN"
    ]
    rows = [(f"{prefix} {leaf.path}", leaf.value) for leaf in trees.leaves(layers.get("branch"))]
    rows += [(f"{prefix} {name}", layers.get(name)) for name in [*names, "gain"]]
    return rows + (_in_order(f"{prefix} projection", "WN", layers["projection"]) if "projection" in layers else [])


def _row(name: str, layer: Any) -> LayerRow:
    kind = {Dense: "dense", Conv: "convolution", Affine: "normalisation"}.get(type(layer))
    weight, *bias = jax.tree.leaves(layer)
    if kind is None and name.endswith("bias"):
        return LayerRow(name, "array", weight.shape, 0, weight.size)
    kind = kind or ("array" if weight.shape else "scalar")
    return LayerRow(name, kind, weight.shape, math.prod(weight.shape), sum(b.size for b in bias))


def to_matrices(params: Sequence[Dense]) -> list[np.ndarray]:
    """An MLP's layers with a row for each unit, and its bias in column 0.

    >>> [matrix.shape for matrix in ll.nets.to_matrices(params)]
    [(16, 65), (10, 17)]
    """
    return [np.column_stack([np.asarray(layer.bias), np.asarray(layer.weight).T]) for layer in params]


def from_matrices(
    matrices: Sequence[ArrayLike], activation: Activation = "tanh", output_activation: Activation = "linear"
) -> tuple[MLP, list[Dense]]:
    """The MLP, and its parameters, that `to_matrices` would turn into these.

    >>> net, weights = ll.nets.from_matrices([[[0.5, 1, -0.5], [-1, 0.5, 1]], [[0.1, 2, -1]]])
    >>> round(float(net.apply(weights, np.array([1.0, 2]))[0]), 4)
    0.1191
    """
    arrays = [np.asarray(matrix, float) for matrix in matrices]
    if not arrays or any(array.ndim != 2 for array in arrays):
        raise LosslandError("an MLP needs one or more matrices, each with a row for each unit")
    for index, (before, matrix) in enumerate(pairwise(arrays), start=2):
        if matrix.shape[1] != len(before) + 1:
            raise LosslandError(
                f"matrix {index} has {matrix.shape[1]} columns; expected a bias and {len(before)} weights"
            )
    net = MLP((arrays[0].shape[1] - 1, *map(len, arrays)), activation, output_activation)
    return net, [Dense(jnp.asarray(array[:, 1:].T), jnp.asarray(array[:, 0])) for array in arrays]


def collapse(net: MLP, params: Sequence[Dense]) -> tuple[MLP, list[Dense]]:
    """The single layer that equals an MLP with linear hidden units: W = W_n ... W_1, biases folded in.

    >>> linear = ll.nets.MLP((4, 8, 2), "linear")
    >>> ll.nets.collapse(linear, linear.init(key)[0])[0].sizes
    (4, 2)
    """
    if not isinstance(net, MLP) or (len(net.sizes) > 2 and net.activation != "linear"):
        raise LosslandError("only an MLP with linear hidden units equals one layer; this net is not linear")
    product, *later = (matrix.astype(float) for matrix in to_matrices(params))
    for matrix in later:
        product = matrix @ np.vstack([np.eye(1, product.shape[1]), product])
    return from_matrices([product], "linear", net.output_activation)
