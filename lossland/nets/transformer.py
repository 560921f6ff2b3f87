"""A small decoder, with its shortcuts and layer norms in any of the usual places."""

from dataclasses import dataclass
from typing import Literal, get_args

import jax
import jax.numpy as jnp
from jax import Array

from ..errors import LosslandError, check_choice, check_counts
from ..params.trees import PyTree, Tensor
from .layers import Affine, init_layer, init_norm, normalise

Layout = Literal["pre_ln", "post_ln", "no_shortcuts"]
_PROJECTIONS = ("query", "key", "value", "out")
_WIDENING = 4


@dataclass(frozen=True)
class Transformer:
    """A decoder of `depth` layers, each with causal attention and a ReLU feed-forward net, for up to `context` tokens.

    Each of the two is `z + f(norm(z))` in "pre_ln", which has a final norm too, `norm(z + f(z))` in "post_ln", and
    `norm(f(z))` in "no_shortcuts". One key gives the same weights in all three. They are Glorot's, as in Xiong et al.
    2020. Tokens and positions have learned embeddings.

    >>> net = ll.nets.Transformer(vocabulary=17, context=8, depth=2, width=16, layout="post_ln")
    >>> net.apply(net.init(key)[0], np.array([[3, 1, 4]])).shape
    (1, 3, 17)
    """

    vocabulary: int
    context: int
    depth: int
    width: int = 64
    heads: int = 4
    layout: Layout = "pre_ln"

    def __post_init__(self) -> None:
        check_counts(1, **{name: size for name, size in vars(self).items() if name != "layout"})
        check_choice("layout", self.layout, get_args(Layout))
        if self.width % self.heads:
            raise LosslandError(f"the width must be a multiple of the heads; got {self.width} and {self.heads}")

    @property
    def outputs(self) -> int:
        return self.vocabulary

    def init(self, key: Array) -> tuple[dict[str, PyTree], None]:
        """Parameters, with the layers stacked, and no state. A shallower net from one key has the same first layers."""
        tokens_key, positions_key, layers_key, head_key = jax.random.split(key, 4)
        width, norm = self.width, init_norm("layer", self.width)[0]

        def layer(index: Array) -> dict[str, PyTree]:
            sizes = dict.fromkeys(_PROJECTIONS, (width, width))
            sizes |= {"up": (width, _WIDENING * width), "down": (_WIDENING * width, width)}
            keys = jax.random.split(jax.random.fold_in(layers_key, index), len(sizes))
            dense = {name: init_layer(one, "glorot", *sizes[name]) for name, one in zip(sizes, keys, strict=True)}
            return dense | {"norm1": norm, "norm2": norm}

        # So that the sum of the two has the variance that a norm would give it.
        params = {
            "tokens": {"embedding": jax.random.normal(tokens_key, (self.vocabulary, width)) / 2**0.5},
            "positions": {"embedding": jax.random.normal(positions_key, (self.context, width)) / 2**0.5},
            "layers": jax.vmap(layer)(jnp.arange(self.depth)),
            "final_norm": norm if self.layout == "pre_ln" else None,
            "head": init_layer(head_key, "glorot", width, self.vocabulary),
        }
        return params, None

    def apply(self, params: dict[str, PyTree], tokens: Tensor, state: None = None) -> Array:
        """Logits (..., length, vocabulary) for tokens (..., length). A token outside the vocabulary gives NaN."""
        return self.logits(params, self.embed(params, tokens))

    def embed(self, params: dict[str, PyTree], tokens: Tensor) -> Array:
        """What the first layer is given: (..., length, width)."""
        length = tokens.shape[-1]
        if length > self.context or not jnp.issubdtype(tokens.dtype, jnp.integer):
            raise LosslandError(
                f"the net takes up to {self.context} whole-number tokens per example; got {length} of {tokens.dtype}"
            )
        table = jnp.asarray(params["tokens"]["embedding"])
        words = table.at[tokens].get(mode="fill", wrap_negative_indices=False)
        return words + jax.lax.broadcast_to_rank(params["positions"]["embedding"][:length], words.ndim)

    def logits(self, params: dict[str, PyTree], embeddings: Array) -> Array:
        """The rest of `apply`."""
        z = self.hidden(params, embeddings)[0]
        return params["head"](_normed(params["final_norm"], z) if self.layout == "pre_ln" else z)

    def hidden(self, params: dict[str, PyTree], embeddings: Array) -> tuple[Array, Array]:
        """The last layer's output, and every layer's along a new first axis."""

        def step(z: Array, layer: dict[str, PyTree]) -> tuple[Array, Array]:
            for norm, branch in [(layer["norm1"], self._attention), (layer["norm2"], _feed_forward)]:
                if self.layout == "pre_ln":
                    z = z + branch(layer, _normed(norm, z))
                else:
                    z = _normed(norm, z + branch(layer, z) if self.layout == "post_ln" else branch(layer, z))
            return z, z

        return jax.lax.scan(step, embeddings, params["layers"])

    def _attention(self, layer: dict[str, PyTree], z: Array) -> Array:
        queries, keys, values = (layer[name](z).reshape(*z.shape[:-1], self.heads, -1) for name in _PROJECTIONS[:3])
        scores = jnp.einsum("...qhd,...khd->...hqk", queries, keys) / (self.width / self.heads) ** 0.5
        is_earlier = jax.lax.broadcast_to_rank(jnp.tri(z.shape[-2], dtype=bool), scores.ndim)
        weights = jax.nn.softmax(jnp.where(is_earlier, scores, -jnp.inf))
        return layer["out"](jnp.einsum("...hqk,...khd->...qhd", weights, values).reshape(z.shape))


def _feed_forward(layer: dict[str, PyTree], z: Array) -> Array:
    return layer["down"](jax.nn.relu(layer["up"](z)))


def _normed(affine: Affine, z: Array) -> Array:
    """Token by token, also where `normalise` would take four axes for images."""
    return normalise("layer", affine, None, z.reshape(-1, z.shape[-1]), "eval")[0].reshape(z.shape)
