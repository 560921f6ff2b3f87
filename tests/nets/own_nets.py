"""Nets and branches as users write them."""

from pathlib import Path
from types import SimpleNamespace

import flax.linen as nn
import jax
import jax.numpy as jnp

EXAMPLES = Path(__file__).parents[2] / "examples"
BASIC, BOTTLENECK, HIGHWAY = (
    f"{EXAMPLES / name}"
    for name in ("basic_block.py:branch", "bottleneck_block.py:Bottleneck", "highway_block.py:highway")
)


def two_functions(activation=jnp.tanh, inputs=16, outputs=3):
    """Not even hashable."""

    def init(key):
        first, second = jax.random.split(key)
        return {"w1": jax.random.normal(first, (inputs, 5)) / 4, "w2": jax.random.normal(second, (5, outputs))}, None

    def apply(params, x, state=None):
        return activation(x.reshape(len(x), -1) @ params["w1"]) @ params["w2"]

    return SimpleNamespace(init=init, apply=apply)


class LinenNet(nn.Module):
    outputs: int = 3

    @nn.compact
    def __call__(self, x, train):
        x = nn.relu(nn.BatchNorm(not train, momentum=0.9)(nn.Conv(4, (3, 3))(x)))
        x = nn.relu(nn.Dense(6)(x.reshape(len(x), -1)))
        return nn.Dense(self.outputs)(nn.Dropout(0.1, deterministic=not train)(x))


def nnx_net(nnx, inputs=16, outputs=3):
    class Net(nnx.Module):
        def __init__(self, rngs):
            self.layers = nnx.List([nnx.Linear(inputs, 6, rngs=rngs), nnx.Linear(6, outputs, rngs=rngs)])
            self.norm, self.dropout = nnx.BatchNorm(6, momentum=0.9, rngs=rngs), nnx.Dropout(0.1, rngs=rngs)

        def __call__(self, x):
            return self.layers[1](self.dropout(nnx.relu(self.norm(self.layers[0](x.reshape(len(x), -1))))))

    return Net


def nnx_branch(nnx):
    class Branch(nnx.Module):
        def __init__(self, features, *, rngs):
            self.dense, self.norm = nnx.Linear(features, features, rngs=rngs), nnx.BatchNorm(features, rngs=rngs)
            self.dropout = nnx.Dropout(0.1, rngs=rngs)

        def __call__(self, z):
            return self.dropout(self.norm(self.dense(z)))

    return Branch
