"""The scalar nets of Balduzzi et al. 2017, whose derivative shatters with depth."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ..errors import LosslandError, check_choice, check_counts
from ..params.trees import PyTree, Scalar, Tensor, Whole
from .block import Block
from .layers import ACTIVATIONS, Conv, Dense, Norm, init_layer, normalise


@dataclass(frozen=True)
class ScalarNet:
    """A net from one number to `outputs` numbers, with `depth` layers of ReLUs.

    The first layer's weights and biases are N(0, 1), and it is not normalised. Each later layer is
    `W relu(norm(z))` with W ~ N(0, 2/width), or `z + scale * W relu(norm(z))` if `residual`.
    `looks_linear` uses CReLU with weights (W, -W), W orthogonal.

    With `branch`, as in `Block`, that takes the place of `W relu(norm(z))`, and `norm` is that of the readout alone.

    Inputs come as a whole grid, because the statistics are taken over it. They are constants under
    differentiation, so no point's derivative depends on another point.

    >>> net = ll.nets.ScalarNet(depth=10, width=50)
    >>> net.gradients(net.init(key)[0], np.linspace(-2, 2, 64)).shape
    (64, 1)
    """

    depth: int
    width: int = 200
    residual: bool = False
    norm: Norm = "centre"
    scale: Scalar = 1.0
    looks_linear: bool = False
    outputs: int = 1
    branch: Any = None

    def __post_init__(self) -> None:
        check_counts(1, depth=self.depth, width=self.width, outputs=self.outputs)
        check_choice("norm", self.norm, ("none", "centre", "batch"))
        if self.looks_linear and self.norm == "batch":
            # All units of a linear scalar net carry one signal, and rescaling them blows up rounding errors.
            raise LosslandError('a looks-linear ScalarNet is unstable under batch norm; use "centre" or "none"')

    @property
    def _block(self) -> Block:
        shortcut = "identity" if self.residual else "none"
        block = self.branch if isinstance(self.branch, Block) else Block(placement="preactivation", branch=self.branch)
        return replace(block, shortcut=shortcut, scale=self.scale)  # type: ignore[arg-type]

    def init(self, key: Array) -> tuple[dict[str, PyTree], None]:
        """Parameters, and no state. A shallower net from the same key has the same first layers."""
        weight_key, bias_key, layers_key, head_key = jax.random.split(key, 4)

        def layer(key: Array, fan_out: int) -> Dense | Conv:
            if self.looks_linear:
                return init_layer(key, "looks_linear", 2 * self.width, fan_out, bias=False)
            return init_layer(key, "he", self.width, fan_out, bias=False)

        def later(index: Array) -> PyTree:
            key = jax.random.fold_in(layers_key, index)
            return layer(key, self.width) if self.branch is None else self._block.init_block(key, *[self.width] * 2)

        stem = Dense(jax.random.normal(weight_key, (1, self.width)), jax.random.normal(bias_key, (self.width,)))
        layers = jax.lax.map(later, jnp.arange(self.depth - 1))
        return {"stem": stem, "layers": layers, "head": layer(head_key, self.outputs)}, None

    def forward(self, params: dict[str, PyTree], xs: Tensor) -> tuple[Array, Array]:
        """Outputs (depth, points, outputs) and ReLU inputs (depth, points, width) at depths 1, 2, ...

        One pass through the deepest net holds every shallower one.
        """
        activate = ACTIVATIONS["crelu" if self.looks_linear else "relu"]

        def step(carry: tuple[Array, Array], layer: PyTree) -> tuple[PyTree, PyTree]:
            z, hidden = carry
            if self.branch is None:
                z = z + self.scale * layer(hidden) if self.residual else layer(hidden)
            else:
                z = self._block.apply_block(layer[0], layer[1], z, "frozen")[0].output
            sums, _ = normalise(self.norm, None, None, z, "frozen")
            hidden = activate(sums)
            return (z, hidden), (params["head"](hidden), sums)

        z = params["stem"](jnp.asarray(xs)[:, None])
        hidden = activate(z)
        _, (outputs, sums) = jax.lax.scan(step, (z, hidden), params["layers"])
        return jnp.concatenate([params["head"](hidden)[None], outputs]), jnp.concatenate([z[None], sums])

    def apply(self, params: dict[str, PyTree], xs: Tensor, state: None = None, *, depth: Whole | None = None) -> Array:
        """Outputs (points, outputs). `depth` may be traced; beyond the stack it then gives NaN."""
        return self._at(self.forward(params, xs)[0], depth)

    def gradients_by_depth(self, params: dict[str, PyTree], xs: Tensor) -> Array:
        """df/dx, shaped (depth, points, outputs). From a depth at which it overflows, it is NaN."""
        xs = jnp.asarray(xs, float)
        slopes = jax.jvp(lambda xs: self.forward(params, xs)[0], (xs,), (jnp.ones_like(xs),))[1]
        # A ReLU that is off can turn an overflow into a finite number further up.
        overflowed = jnp.cumsum(~jnp.isfinite(slopes).all((1, 2), keepdims=True), axis=0) > 0
        return jnp.where(overflowed, jnp.nan, slopes)

    def gradients(self, params: dict[str, PyTree], xs: Tensor, *, depth: Whole | None = None) -> Array:
        """df/dx, shaped (points, outputs), with `depth` as in `apply`."""
        return self._at(self.gradients_by_depth(params, xs), depth)

    def _at(self, by_depth: Array, depth: Whole | None) -> Array:
        if depth is None:
            return by_depth[-1]
        exists = (depth >= 1) & (depth <= self.depth) & (depth % 1 == 0)
        if not isinstance(exists, jax.core.Tracer) and not exists:
            raise LosslandError(f"depth must be from 1 to the {self.depth} of this stack; got {depth}")
        return by_depth[jnp.asarray(depth, int) - 1] * jnp.where(exists, 1.0, jnp.nan)
