"""Nets made of a stem, blocks and a head: deep MLPs and the 6n+2 conv nets."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import Array

from ..errors import LosslandError, check_choice, check_counts
from ..params.trees import PyTree, Tensor, Whole
from .block import PLACEMENTS, Block, Layers
from .layers import ACTIVATIONS, Activation, Mode, init_layer
from .mlp import as_vectors, check_output_activation
from .protocol import calibrated, is_statistics, shapes_of


class Forward(NamedTuple):
    """A forward pass. `blocks` is stacked for a DeepMLP, and a list for a ConvNet."""

    output: Array
    statistics: Layers
    blocks: PyTree


class _ByBlock(NamedTuple):
    """What a pass gives each block, along the first axis. Any may be None."""

    keep: Array | None
    route: Array | None
    key: Array | None


class BlockNet(ABC):
    """What DeepMLP and ConvNet share. `params` and `state` have the keys stem, blocks and head."""

    block: Block
    outputs: int
    output_activation: Activation

    @property
    @abstractmethod
    def blocks(self) -> int:
        """The number of blocks."""

    @abstractmethod
    def init(self, key: Array) -> tuple[Layers, Layers]:
        """Parameters and running statistics."""

    @abstractmethod
    def _inputs(self, x: Tensor) -> Array: ...

    @abstractmethod
    def _body(self, params: PyTree, state: PyTree, z: Array, mode: Mode, each: _ByBlock) -> tuple[Array, Any, Any]: ...

    def _within(self, depth: Whole) -> tuple[Array, bool | Array]:
        """Which blocks a net of this depth has, and whether there is such a net."""
        raise LosslandError("a ConvNet takes no depth=; build it at each depth, as sweep does")

    def apply(self, params: Layers, x: Tensor, state: Layers | None = None, *, depth: Whole | None = None) -> Array:
        """Outputs for a batch or for one example, with the running statistics in `state`."""
        single = jnp.ndim(x) == (3 if isinstance(self, ConvNet) else 1)
        output = self.forward(params, x[None] if single else x, state, depth=depth).output
        return output[0] if single else output

    def apply_in_training(self, params: Layers, x: Tensor, state: Layers, key: Array) -> tuple[Array, Layers]:
        """Outputs for a batch under its own statistics, and those."""
        return self.forward(params, x, state, mode="train", key=key)[:2]

    def calibrate(self, params: Layers, x: Tensor, *, depth: Whole | None = None) -> Layers:
        """The `state` that holds the statistics of the batch `x` under these parameters."""
        if self.block.branch is not None:
            return calibrated(self if depth is None else cast(Any, self).at_depth(depth), params, x)
        return self.forward(params, x, mode="train", depth=depth).statistics

    def forward(
        self,
        params: Layers,
        x: Tensor,
        state: Layers | None = None,
        *,
        mode: Mode = "eval",
        depth: Whole | None = None,
        keep: Array | None = None,
        routes: Array | None = None,
        key: Array | None = None,
    ) -> Forward:
        """A batch's outputs, the statistics used, and what happened in each block.

        `mode` is "eval" (running statistics), "train" (the batch's) or "frozen" (the batch's, as
        constants). `keep` (blocks,) and `routes` (blocks, 2) are those of `Block.apply_block`. `key` is for dropout
        in a branch of your own.
        """
        check_choice("mode", mode, ("eval", "train", "frozen"))
        if state is None:
            shapes = shapes_of(self)[1]
            parts = jax.tree.leaves(shapes, is_leaf=is_statistics)
            if parts and (mode == "eval" or not all(map(is_statistics, parts))):
                raise LosslandError("this net has running statistics: pass the state that init or train gave")
            state = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape), shapes)
        keep = None if keep is None else jnp.asarray(keep)
        exists: bool | Array = True
        if depth is not None:
            within, exists = self._within(depth)
            keep = within if keep is None else within & keep
        stem, _, head = PLACEMENTS[self.block.placement]
        keys = None if key is None or self.block.branch is None else _key_for_each(key, self.blocks)
        used, each = {}, _ByBlock(keep, routes, keys)
        z, used["stem"], _ = self.block.apply_steps(stem, params["stem"], state["stem"], self._inputs(x), mode)
        z, used["blocks"], traces = self._body(params["blocks"], state["blocks"], z, mode, each)
        z, used["head"], _ = self.block.apply_steps(head, params["head"], state["head"], z, mode)
        pooled = z.mean((1, 2)) if z.ndim == 4 else z
        output = ACTIVATIONS[self.output_activation](params["head"]["output"](pooled))
        # A product, not a choice, so that gradients are NaN too.
        return Forward(output if depth is None else output * jnp.where(exists, 1.0, jnp.nan), used, traces)

    def _assemble(
        self, key: Array, blocks: tuple[PyTree, PyTree], fan_in: int, widths: tuple[int, int], window: int
    ) -> tuple[Layers, Layers]:
        stem_key, head_key = jax.random.split(key)
        stem_steps, _, head_steps = PLACEMENTS[self.block.placement]
        stem = self.block.init_steps(stem_key, stem_steps, fan_in, widths[0], window)
        head = self.block.init_steps(head_key, head_steps, widths[1], widths[1])
        features = widths[1] * self.block.widening
        gain = 0.0 if self.block.branch_init == "fixup" else 1.0
        head[0]["output"] = init_layer(head_key, self.block.init, features, self.outputs, gain=gain)
        params, state = ({"stem": stem[i], "blocks": blocks[i], "head": head[i]} for i in (0, 1))
        return params, state


def _key_for_each(key: Array, blocks: int) -> Array:
    """A block's key does not depend on how many follow it."""
    return jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.arange(blocks))


@dataclass(frozen=True)
class DeepMLP(BlockNet):
    """`depth` dense layers: a stem, (depth - 2) / 2 blocks and a head. Images are flattened.

    Blocks are stacked and scanned, so compile time does not grow with depth. `apply(..., depth=d)`, where
    d may be traced, equals the net built at depth d from the same key. A traced d that is odd or beyond
    the stack gives NaN.

    >>> net = ll.nets.DeepMLP(inputs=64, outputs=10, depth=20)
    >>> weights, state = net.init(key)
    >>> net.apply(weights, data[0][:2], state, depth=8).shape
    (2, 10)
    """

    inputs: int
    outputs: int
    depth: int
    width: int = 48
    block: Block = Block()
    output_activation: Activation = "linear"

    def __post_init__(self) -> None:
        check_counts(1, inputs=self.inputs, outputs=self.outputs, width=self.width)
        check_output_activation(self.output_activation)
        if self.depth < 2 or self.depth % 2:
            raise LosslandError(f"a DeepMLP has 2n+2 layers (2, 4, 6, ...); got depth {self.depth}")

    @property
    def blocks(self) -> int:
        return (self.depth - 2) // 2

    def init(self, key: Array) -> tuple[Layers, Layers]:
        ends_key, blocks_key = jax.random.split(key)

        def init_block(index: Array) -> tuple[Layers, Layers]:
            block_key = jax.random.fold_in(blocks_key, index)
            return self.block.init_block(block_key, self.width, self.width, blocks=max(self.blocks, 1))

        blocks = jax.vmap(init_block)(jnp.arange(self.blocks))
        return self._assemble(ends_key, blocks, self.inputs, (self.width, self.width), window=0)

    def at_depth(self, depth: Whole) -> "DeepMLP":
        """The same net at a lesser depth. If that is traced, the net keeps all blocks and skips the last ones."""
        self._within(depth)
        if isinstance(depth, jax.core.Tracer):
            return _PartOfStack(**cast(Any, vars(self) | {"used": depth}))
        return replace(self, depth=int(depth))

    def _inputs(self, x: Tensor) -> Array:
        return as_vectors(x, self.inputs)

    def _within(self, depth: Whole) -> tuple[Array, bool | Array]:
        if self.block.branch_init == "fixup":
            raise LosslandError("Fixup's weights depend on depth: build the net at each depth instead")
        exists = (depth >= 2) & (depth <= self.depth) & (depth % 2 == 0)
        if not isinstance(exists, jax.core.Tracer) and not exists:
            raise LosslandError(f"depth must be even, from 2 to the {self.depth} of this stack; got {depth}")
        return jnp.arange(self.blocks) < (depth - 2) // 2, exists

    def _body(self, params: PyTree, state: PyTree, z: Array, mode: Mode, each: _ByBlock) -> tuple[Array, Any, Any]:
        def step(z: Array, block: PyTree) -> tuple[Array, PyTree]:
            params, state, own = block
            trace, used = self.block.apply_block(params, state, z, mode, **own._asdict())
            return trace.output, (used, trace)

        z, (used, traces) = jax.lax.scan(step, z, (params, state, each))
        return z, used, traces


@dataclass(frozen=True)
class _PartOfStack(DeepMLP):
    used: Whole | None = None

    def forward(self, *arguments: Any, depth: Whole | None = None, **options: Any) -> Forward:
        return super().forward(*arguments, depth=self.used if depth is None else depth, **options)


@dataclass(frozen=True)
class ConvNet(BlockNet):
    """The CIFAR net of He et al. 2015 for NHWC images of any size: 6n+2 layers in three stages.

    The stages have `width`, twice and four times as many filters. Blocks are not scanned, because on a
    CPU a convolution's gradient inside a loop takes a kernel that is ten times slower.

    >>> ll.nets.summary(ll.nets.ConvNet(channels=3, outputs=10, depth=20)).parameters
    269722
    """

    channels: int
    outputs: int
    depth: int
    width: int = 16
    block: Block = Block()
    output_activation: Activation = "linear"

    def __post_init__(self) -> None:
        check_counts(1, channels=self.channels, outputs=self.outputs, width=self.width)
        check_output_activation(self.output_activation)
        if self.depth < 8 or (self.depth - 2) % 6:
            raise LosslandError(f"a ConvNet has 6n+2 layers (8, 14, 20, ...); got depth {self.depth}")

    @property
    def blocks(self) -> int:
        return (self.depth - 2) // 2

    @property
    def strides(self) -> list[int]:
        """Each block's stride: 2 where a new stage begins."""
        return [2 if index and index % (self.blocks // 3) == 0 else 1 for index in range(self.blocks)]

    def init(self, key: Array) -> tuple[Layers, Layers]:
        ends_key, blocks_key = jax.random.split(key)
        blocks, width = [], self.width
        for index, stride in enumerate(self.strides):
            block_key = jax.random.fold_in(blocks_key, index)
            blocks.append(
                self.block.init_block(block_key, width, width * stride, window=3, stride=stride, blocks=self.blocks)
            )
            width *= stride
        params, state = map(list, zip(*blocks, strict=True))
        return self._assemble(ends_key, (params, state), self.channels, (self.width, width), window=3)

    def _inputs(self, x: Tensor) -> Array:
        if x.ndim != 4 or x.shape[-1] != self.channels:
            raise LosslandError(f"the net takes images of shape (N, height, width, {self.channels}); got {x.shape}")
        return jnp.asarray(x)

    def _body(self, params: PyTree, state: PyTree, z: Array, mode: Mode, each: _ByBlock) -> tuple[Array, Any, Any]:
        statistics, traces = [], []
        for index, stride in enumerate(self.strides):
            own = jax.tree.map(itemgetter(index), each)
            trace, used = self.block.apply_block(params[index], state[index], z, mode, stride=stride, **own._asdict())
            z = trace.output
            statistics.append(used)
            traces.append(trace)
        return z, statistics, traces
