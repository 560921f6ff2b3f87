"""A highway layer (Srivastava et al. 2015) as two pure functions, whose gate starts mostly shut."""

import jax.numpy as jnp
from jax import Array, nn, random

from lossland.nets import Block, Gated


def init(key: Array, width: int) -> dict[str, Array]:
    values, gate = random.normal(key, (2, width, width)) * (2 / width) ** 0.5
    return {"values": values, "gate": gate / 2, "gate_bias": jnp.full(width, -2.0)}


def apply(params: dict[str, Array], z: Array) -> Gated:
    return Gated(nn.relu(z @ params["values"]), nn.sigmoid(z @ params["gate"] + params["gate_bias"]))


highway = Block(branch=(init, apply), placement="preactivation", norm="none")
