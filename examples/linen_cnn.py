"""A Flax Linen CNN with batch norm.

python examples/linen_cnn.py
lossland surface --function examples/linen_cnn.py:problem --x=-1:1:21 --y=-1:1:21 --out cnn.nc
"""

from typing import Any

import flax.linen as nn
import jax
import numpy as np
import optax

import lossland as ll


class CNN(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        for filters in (8, 16):
            x = nn.Conv(filters, (3, 3), strides=2, use_bias=False)(x)
            x = nn.relu(nn.BatchNorm(use_running_average=not train, momentum=0.9)(x))
        return nn.Dense(10)(x.reshape(len(x), -1))


def loss(variables: Any, batch: Any) -> dict[str, jax.Array]:
    logits = CNN().apply(variables, batch[0], train=False)
    errors = optax.softmax_cross_entropy_with_integer_labels(logits, batch[1])
    return {"loss": errors, "accuracy": logits.argmax(-1) == batch[1]}


def problem() -> tuple[Any, Any, Any]:
    """The variables go in whole: lossland holds `batch_stats` still."""
    images, labels = ll.load_data("digits").train
    x, optimiser = images / np.float32(16), optax.adam(1e-2)

    def training_loss(params: Any, variables: Any) -> Any:
        logits, updated = CNN().apply(variables | {"params": params}, x, train=True, mutable="batch_stats")
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), updated

    @jax.jit
    def step(variables: Any, moments: Any) -> Any:
        gradient, updated = jax.grad(training_loss, has_aux=True)(variables["params"], variables)
        updates, moments = optimiser.update(gradient, moments)
        return updated | {"params": optax.apply_updates(variables["params"], updates)}, moments

    variables = CNN().init(jax.random.key(0), x[:1], train=False)
    moments = optimiser.init(variables["params"])
    for _ in range(80):
        variables, moments = step(variables, moments)
    return loss, variables, (x, labels)


if __name__ == "__main__":
    _, variables, data = problem()
    directions = ll.random_directions(jax.random.key(1), variables, 2, loss=loss, data=data)
    result = ll.surface(loss, variables, data, directions, x=np.linspace(-1, 1, 15), y=np.linspace(-1, 1, 15))
    ll.plot.save(ll.plot.contour(result), "linen_cnn.png")
