"""The textbook multi-layer perceptron."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ..errors import LosslandError, check_choice
from ..params.trees import Tensor
from .layers import ACTIVATIONS, Activation, Conv, Dense, Init, init_layer


class LayerTrace(NamedTuple):
    """A layer's weighted sums, and its outputs after the activation."""

    sums: Array
    outputs: Array


def as_vectors(x: Tensor, size: int) -> Array:
    """One vector or a batch of them; a batch of images is flattened."""
    x = jnp.asarray(x)
    if (x.size if x.ndim < 2 else math.prod(x.shape[1:])) != size:
        raise LosslandError(f"the net takes {size} numbers per example; got an array of shape {x.shape}")
    return x.reshape(size) if x.ndim < 2 else x.reshape(len(x), size)


def check_output_activation(name: str) -> None:
    check_choice("output_activation", name, [known for known in ACTIVATIONS if known != "crelu"])


@dataclass(frozen=True)
class MLP:
    """Dense layers of the given sizes, input first. Its parameters are a list of `Dense`; it has no state.

    >>> net = ll.nets.MLP((3, 4, 2), "tanh")
    >>> net.apply(net.init(key)[0], np.ones((5, 3))).shape
    (5, 2)
    """

    sizes: Sequence[int]
    activation: Activation = "relu"
    output_activation: Activation = "linear"
    weight_init: Init = "he"

    def __post_init__(self) -> None:
        object.__setattr__(self, "sizes", tuple(self.sizes))
        if len(self.sizes) < 2 or min(self.sizes) < 1:
            raise LosslandError(f"an MLP needs two or more positive sizes; got {self.sizes}")
        check_choice("activation", self.activation, [known for known in ACTIVATIONS if known != "crelu"])
        check_output_activation(self.output_activation)
        check_choice("weight_init", self.weight_init, ("he", "glorot", "orthogonal"))

    @property
    def outputs(self) -> int:
        return self.sizes[-1]

    def init(self, key: Array) -> tuple[list[Dense | Conv], None]:
        return [
            init_layer(jax.random.fold_in(key, index), self.weight_init, fan_in, fan_out)
            for index, (fan_in, fan_out) in enumerate(pairwise(self.sizes))
        ], None

    def apply(self, params: Sequence[Dense | Conv], x: Tensor, state: None = None) -> Array:
        """Outputs for a batch or for one example."""
        return self.layers(params, x)[-1].outputs

    def layers(self, params: Sequence[Dense | Conv], x: Tensor) -> list[LayerTrace]:
        """The forward pass, layer by layer."""
        traces, outputs = [], as_vectors(x, self.sizes[0])
        for index, layer in enumerate(params, start=1):
            sums = layer(outputs)
            outputs = ACTIVATIONS[self.output_activation if index == len(params) else self.activation](sums)
            traces.append(LayerTrace(sums, outputs))
        return traces
