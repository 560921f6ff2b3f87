"""What the units of our nets do on a batch, layer by layer."""

import jax
import jax.numpy as jnp
from jax import Array

from ..errors import LosslandError
from ..params.trees import PyTree, Tensor
from .block import BlockTrace
from .deep import ConvNet, DeepMLP
from .layers import ACTIVATIONS
from .mlp import MLP
from .protocol import Net
from .scalar import ScalarNet


def activity(net: Net, params: PyTree, x: Tensor, state: PyTree = None) -> dict[str, Array]:
    """One value for each hidden activation layer (of the blocks, in a deep net). Works under `jit` and `vmap`.

    "mean" and "variance" are of the activations, over examples and units. A unit is "active" where its sum
    is positive, "coactive" where it is so for both of two different examples, and "dead" if it never is.
    Nets with blocks add, for each block, "output_variance" and "branch_to_shortcut", a ratio of norms
    that is infinite in a plain net. Without `state`, normalisation uses the batch's statistics.
    Of your own branch, those units count that go through its `activate`.

    >>> sorted(ll.nets.activity(run.net, params, loss.prepare(data[0])))
    ['active', 'coactive', 'dead', 'mean', 'variance']
    """
    if not isinstance(net, MLP | DeepMLP | ConvNet | ScalarNet):
        raise LosslandError("activity cannot see the units of this net; give its block to a DeepMLP, as a branch")
    if len(x) < 2:
        raise LosslandError("activity needs a batch of two or more examples")
    if isinstance(net, ScalarNet):
        activation = "crelu" if net.looks_linear else "relu"
        return jax.vmap(lambda sums: _units(sums, activation))(net.forward(params, x)[1])
    if (len(net.sizes) - 2 if isinstance(net, MLP) else net.blocks) == 0:
        raise LosslandError("this net has no hidden layer or block to measure")
    if isinstance(net, MLP):
        return _stacked([_units(layer.sums, net.activation) for layer in net.layers(params, x)[:-1]])

    def measure(trace: BlockTrace) -> dict[str, Array]:
        return _stacked([_units(sums, net.block.activation) for sums in trace.sums]) | {
            "output_variance": trace.output.var(),
            "branch_to_shortcut": jnp.linalg.norm(trace.branch) / jnp.linalg.norm(trace.shortcut),
        }

    traces = net.forward(params, x, state, mode="frozen" if state is None else "eval").blocks
    by_block = jax.vmap(measure)(traces) if isinstance(net, DeepMLP) else _stacked(list(map(measure, traces)))
    return {name: values.ravel() for name, values in by_block.items()}


def _stacked(rows: list[dict[str, Array]]) -> dict[str, Array]:
    return {name: jnp.stack([row[name] for row in rows]) for name in (rows[0] if rows else ())}


def _units(sums: Array, activation: str) -> dict[str, Array]:
    outputs, examples = ACTIVATIONS[activation](sums), len(sums)
    times_on = jnp.sum(sums > 0, axis=0, dtype=float)
    measures = {
        "mean": outputs.mean(),
        "variance": outputs.var(),
        "active": times_on.mean() / examples,
        "coactive": jnp.mean(times_on * (times_on - 1)) / (examples * (examples - 1.0)),
        "dead": jnp.mean(times_on.reshape(-1, sums.shape[-1]).sum(0) == 0),
    }
    return {name: jnp.where(jnp.isfinite(sums).all(), value, jnp.nan) for name, value in measures.items()}
