"""An Equinox MLP on a regression."""

from typing import Any

import equinox as eqx
import jax
import numpy as np
import optax

import lossland as ll


def loss(model: Any, batch: Any) -> jax.Array:
    return (jax.vmap(model)(batch[0]) - batch[1]) ** 2


def problem() -> tuple[Any, Any, Any]:
    """The module itself is the parameters, activation functions and all."""
    x = np.random.default_rng(0).uniform(-2, 2, (256, 2)).astype(np.float32)
    data, optimiser = (x, np.sin(2 * x[:, 0]) * x[:, 1]), optax.adam(1e-2)

    @eqx.filter_jit
    def step(model: Any, moments: Any) -> Any:
        updates, moments = optimiser.update(eqx.filter_grad(lambda model: loss(model, data).mean())(model), moments)
        return eqx.apply_updates(model, updates), moments

    model = eqx.nn.MLP(2, "scalar", 16, 2, jax.nn.tanh, key=jax.random.key(0))
    moments = optimiser.init(eqx.filter(model, eqx.is_array))
    for _ in range(400):
        model, moments = step(model, moments)
    return loss, model, data


if __name__ == "__main__":
    _, model, data = problem()
    ll.plot.save(ll.plot.spectrum(ll.spectrum(loss, model, data, key=jax.random.key(1))), "equinox_mlp.png")
