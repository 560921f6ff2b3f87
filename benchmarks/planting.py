"""A ConvNet's units in a random order, written out by hand so that weight matching can be tried on it."""

from typing import Any

import jax
import numpy as np

from lossland.nets import Conv, ConvNet, Dense


def shuffled_conv_net(net: ConvNet, params: Any, state: Any, rng: np.random.Generator) -> tuple[Any, Any]:
    """For the original placement, with batch norm."""
    params, state = jax.tree.map(np.array, (params, state))

    def reorder(layers: Any, statistics: Any, count: int, inputs: np.ndarray, outputs: np.ndarray) -> None:
        layers[f"layer{count}"] = Conv(layers[f"layer{count}"].weight[:, :, inputs][..., outputs], None)
        for tree in (layers, statistics):
            tree[f"norm{count}"] = jax.tree.map(lambda leaf: leaf[outputs], tree[f"norm{count}"])

    stream = rng.permutation(net.width)
    reorder(params["stem"], state["stem"], 1, np.arange(net.channels), stream)
    for layers, statistics, stride in zip(params["blocks"], state["blocks"], net.strides, strict=True):
        before, width = stream, stride * len(stream)
        if "projection" in layers or net.block.shortcut == "none":
            stream = rng.permutation(width)
        elif stride > 1:
            # The old channels go on in the middle, between the zeros.
            middle, stream = slice(width // 4, width // 4 + len(before)), np.arange(width)
            sides = np.delete(stream, middle)
            stream[middle], stream[sides] = width // 4 + before, rng.permutation(sides)
        inner = rng.permutation(width)
        reorder(layers, statistics, 1, before, inner)
        reorder(layers, statistics, 2, inner, stream)
        if "projection" in layers:
            reorder(layers["projection"], statistics["projection"], 1, before, stream)
    head = params["head"]["output"]
    params["head"]["output"] = Dense(head.weight[stream], head.bias)
    return params, state
