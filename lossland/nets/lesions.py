"""Residual nets as ensembles of paths (Veit et al. 2016): which blocks to delete, swap or follow."""

import jax
import numpy as np

from ..errors import LosslandError
from ..params.trees import PyTree
from .deep import ConvNet, DeepMLP


def interchangeable(net: DeepMLP | ConvNet) -> list[np.ndarray]:
    """Groups of blocks of one shape. A block that changes the size is in none.

    >>> [group.tolist() for group in ll.nets.interchangeable(ll.nets.ConvNet(3, 10, 20))]
    [[0, 1, 2], [4, 5], [7, 8]]
    """
    strides = np.array(net.strides if isinstance(net, ConvNet) else [1] * net.blocks)
    stages = np.cumsum(strides > 1)
    return [np.flatnonzero((stages == stage) & (strides == 1)) for stage in np.unique(stages)]


def swapped_order(net: DeepMLP | ConvNet, swaps: int, rng: np.random.Generator) -> np.ndarray:
    """The order of the blocks after this many swaps of two interchangeable ones.

    >>> ll.nets.swapped_order(ll.nets.DeepMLP(4, 2, 6), 1, np.random.default_rng(0)).tolist()
    [1, 0]
    """
    order, groups = np.arange(net.blocks), [group for group in interchangeable(net) if len(group) > 1]
    if not groups:
        raise LosslandError("no two blocks of this net have the same shape")
    for _ in range(swaps):
        pair = rng.choice(groups[rng.integers(len(groups))], 2, replace=False)
        order[pair] = order[pair[::-1]]
    return order


def reordered(tree: dict[str, PyTree], order: np.ndarray) -> dict[str, PyTree]:
    """Parameters or statistics, with their blocks in this order.

    >>> weights, state = (ll.nets.reordered(tree, np.array([1, 0])) for tree in ll.nets.DeepMLP(4, 2, 6).init(key))
    """
    blocks = tree["blocks"]
    moved = [blocks[i] for i in order] if isinstance(blocks, list) else jax.tree.map(lambda a: a[order], blocks)
    return tree | {"blocks": moved}


def random_path(net: DeepMLP | ConvNet, length: int, rng: np.random.Generator) -> np.ndarray:
    """`routes` that send the gradient through the branch of `length` random blocks, and past the rest.

    >>> ll.nets.random_path(ll.nets.DeepMLP(64, 10, 10), 1, np.random.default_rng(0)).sum(0).tolist()
    [3.0, 1.0]
    """
    return np.eye(2, dtype=np.float32)[(rng.permutation(net.blocks) < length).astype(int)]
