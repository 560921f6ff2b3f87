"""A PyTorch ResNet with zero-padded shortcuts has the keys of one with none. Its batch-norm statistics tell which."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..errors import LosslandError
from ..nets import ConvNet
from ..nets.block import PLACEMENTS
from ..nets.layers import NORM_EPSILON
from ..params.trees import PyTree
from .objective import Objective

_IMAGES = 64
# On data of another kind both misfit, and neither is refused.
_TIMES_WORSE = 2


def check_shortcuts(loss: Objective, params: PyTree, state: PyTree, x: np.ndarray) -> None:
    net = loss.net
    if not isinstance(net, ConvNet) or net.block.shortcut == "projection" or net.block.norm != "batch":
        return
    first = [{"stem": tree["stem"], "blocks": tree["blocks"][:2]} for tree in (params, state)]
    misfits = _misfits(loss, net, *first, x[:: -(-len(x) // _IMAGES)])
    other = "none" if net.block.shortcut == "identity" else "identity"
    if misfits[net.block.shortcut] > _TIMES_WORSE * misfits[other]:
        kind, ending = ("no", "noshort") if other == "none" else ("zero-padded", "option_a")
        raise LosslandError(
            f"on this data, the checkpoint's batch-norm statistics are those of a net with {kind} shortcuts; give "
            f"--model resnet{net.depth}_{ending}"
        )


@partial(jax.jit, static_argnums=(0, 1))
def _misfits(loss: Objective, net: ConvNet, params: PyTree, state: PyTree, x: Array) -> dict[str, Array]:
    """With and without the first shortcut: how far the next layer's statistics are from the stored ones."""
    steps = PLACEMENTS[net.block.placement][0]
    z = net.block.apply_steps(steps, params["stem"], state["stem"], loss.prepare(x), "eval")[0]
    stored, found = state["blocks"][1]["norm1"], dict[str, Array]()
    for block in (replace(net.block, shortcut="none"), replace(net.block, shortcut="identity")):
        output = block.apply_block(params["blocks"][0], state["blocks"][0], z)[0].output
        seen = block.apply_block(params["blocks"][1], state["blocks"][1], output, "train", stride=net.strides[1])[1]
        deviations = [jnp.sqrt(one.var + NORM_EPSILON) for one in (seen["norm1"], stored)]
        shifts = jnp.abs(seen["norm1"].mean - stored.mean) / deviations[1]
        found[block.shortcut] = jnp.mean(shifts + jnp.abs(jnp.log(deviations[0] / deviations[1])))
    return found
