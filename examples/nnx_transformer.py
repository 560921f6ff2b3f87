"""A Flax NNX transformer that predicts the next character of a text."""

from typing import Any

import jax
import numpy as np
import optax
from flax import nnx

import lossland as ll

TEXT = (
    "a plain net hands each layer only what the layer before it made. a residual net also hands on what "
    "that layer was given, so a block need only learn what to add. the loss of the first is a narrow "
    "crack in a rough plain, and the loss of the second is a wide bowl. "
)
CONTEXT, WIDTH = 16, 32


class Transformer(nnx.Module):
    def __init__(self, vocabulary: int, rngs: nnx.Rngs) -> None:
        self.tokens = nnx.Embed(vocabulary, WIDTH, rngs=rngs)
        self.positions = nnx.Embed(CONTEXT, WIDTH, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(4, WIDTH, decode=False, rngs=rngs)
        self.norm = nnx.LayerNorm(WIDTH, rngs=rngs)
        self.up, self.down = nnx.Linear(WIDTH, 64, rngs=rngs), nnx.Linear(64, WIDTH, rngs=rngs)
        self.head = nnx.Linear(WIDTH, vocabulary, rngs=rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        z = self.tokens(tokens) + self.positions(np.arange(CONTEXT)[None])
        z = z + self.attention(z, mask=nnx.make_causal_mask(tokens))
        return self.head(z + self.down(nnx.gelu(self.up(self.norm(z)))))


def loss(model: Transformer, windows: Any) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(model(windows[:, :-1]), windows[:, 1:]).mean(1)


def problem() -> tuple[Any, Any, Any]:
    """The module itself is the parameters."""
    alphabet, tokens = np.unique(list(TEXT), return_inverse=True)
    windows = np.lib.stride_tricks.sliding_window_view(tokens, CONTEXT + 1).copy()
    model = Transformer(len(alphabet), nnx.Rngs(0))
    optimiser = nnx.Optimizer(model, optax.adam(1e-2), wrt=nnx.Param)

    @nnx.jit
    def step(model: Transformer, optimiser: Any) -> None:
        optimiser.update(model, nnx.grad(lambda model: loss(model, windows).mean())(model))

    for _ in range(80):
        step(model, optimiser)
    return loss, model, windows


if __name__ == "__main__":
    _, model, windows = problem()
    directions = ll.random_directions(jax.random.key(1), model, 1, loss=loss, data=windows)
    ll.plot.save(
        ll.plot.curve(ll.surface(loss, model, windows, directions, x=np.linspace(-1, 1, 31))), "nnx_transformer.png"
    )
