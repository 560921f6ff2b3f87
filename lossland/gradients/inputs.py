"""Gradients of any function with respect to its input."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from ..engine.workers import Precision
from ..errors import LosslandError, check_at_least


def input_gradients(
    f: Callable[[Array], Any], xs: ArrayLike, *, batch_size: int = 256, precision: Precision = "highest"
) -> Array:
    """df/dx for each example of `xs`, shaped like `xs`. Works under `jit` and `vmap`.

    `f` maps one example (a number, a vector or an image) to a scalar, so no example's gradient can depend
    on another. Where `f` is not finite, the gradient is NaN. Costs one backward pass an example.
    """
    xs = jnp.asarray(xs)
    xs = xs if jnp.issubdtype(xs.dtype, jnp.floating) else xs.astype(float)
    check_at_least(1, batch_size=batch_size)
    if not xs.ndim or not len(xs):
        raise LosslandError(f"xs must hold one or more examples on its first axis; got shape {xs.shape}")

    def scalar(x: Array) -> Array:
        value = f(x)
        if jnp.size(value) != 1:
            raise LosslandError(f"f must map one example to a scalar; got shape {jnp.shape(value)}")
        return jnp.reshape(value, ())

    @jax.jit
    @jax.vmap
    def gradients(x: Array) -> Array:
        value, gradient = jax.value_and_grad(scalar)(x)
        return jnp.where(jnp.isfinite(value), gradient, jnp.nan)

    with jax.default_matmul_precision(precision):
        return jnp.concatenate([gradients(xs[i : i + batch_size]) for i in range(0, len(xs), batch_size)])
