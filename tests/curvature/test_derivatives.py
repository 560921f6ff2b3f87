"""Hessians of losses that JAX cannot differentiate forward, and of losses that call Python."""

import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.ode import odeint
from problems import EXTREMES_ONLY

import lossland as ll

X = np.random.default_rng(0).normal(size=(6, 2)).astype("f")
W = np.random.default_rng(1).normal(size=(2, 2)).astype("f") / 2


def largest(loss, key, **options):
    return ll.spectrum(loss, W, X, key=key, k=1, **EXTREMES_ONLY, **options)["largest"].item()


def dense_largest(apply):
    return np.linalg.eigvalsh(jax.jit(jax.hessian(lambda w: jnp.sum(apply(w) ** 2) / len(X)))(W).reshape(4, 4))[-1]


def squared(function):
    return lambda w, x: jnp.sum(function(x @ w) ** 2, 1)


def with_reverse_rule(function, slope):
    wrapped = jax.custom_vjp(function)
    wrapped.defvjp(lambda z: (wrapped(z), z), lambda z, g: (g * slope(z),))
    return wrapped


def in_a_loop(z):
    return jax.lax.while_loop(lambda carry: carry[0] < 1, lambda carry: (1, jnp.sin(carry[1])), (0, z))[1]


@pytest.mark.parametrize("slope", [jnp.cos, lambda z: in_a_loop(z + jnp.pi / 2)], ids=["plain", "in a loop"])
def test_a_function_with_only_a_reverse_rule(slope, key, schedule):
    found = largest(squared(with_reverse_rule(in_a_loop, slope)), key, batch_size=2)
    assert found == pytest.approx(dense_largest(lambda w: jnp.sin(X @ w)), rel=1e-4)


def test_an_ode_solver(key):
    def loss(w, x):
        return jnp.sum(odeint(lambda y, _: y @ w, x, jnp.arange(2.0), rtol=1e-6, atol=1e-6)[1] ** 2, 1)

    assert largest(loss, key, batch_size=6) == pytest.approx(
        dense_largest(lambda w: X @ jax.scipy.linalg.expm(w)), 1e-3
    )


def test_what_has_no_second_derivative_is_refused(key):
    with pytest.raises(ll.LosslandError, match="cannot differentiate the loss twice.*as a scan"):
        largest(squared(in_a_loop), key)
    flat = with_reverse_rule(lambda z: jnp.round(z * 1e4) / 1e4, lambda z: in_a_loop(0 * z + jnp.pi / 2))
    with pytest.raises(ll.LosslandError, match="another slope than its rule"):
        largest(squared(flat), key)


def test_callbacks_run_one_at_a_time_in_every_instrument(key, schedule):
    running, most = [], []

    def on_host(z):
        running.append(1)
        time.sleep(1e-3)
        most.append(len(running))
        running.pop()
        return np.asarray(jnp.tanh(z))

    tanh = jax.custom_jvp(lambda z: jax.pure_callback(on_host, jax.ShapeDtypeStruct(z.shape, z.dtype), z))
    tanh.defjvps(lambda tangent, result, _: (1 - result**2) * tangent)
    loss = squared(lambda z: tanh(z) + tanh(2 * z))

    def expected(w):
        return jnp.tanh(X @ w) + jnp.tanh(2 * X @ w)

    for rtol in (None, 0):
        found = ll.surface(loss, W, X, (W,), x=[0, 1, 2], batch_size=2, rtol=rtol)["loss"]
        np.testing.assert_allclose(found, [np.sum(expected(W * gain) ** 2) / len(X) for gain in (1, 2, 3)], rtol=1e-5)
    assert largest(loss, key, batch_size=2) == pytest.approx(dense_largest(expected), rel=1e-4)
    swept = ll.sweep(lambda gain: loss(W * gain, X).mean(), {"gain": [1.0, 2, 3]})
    np.testing.assert_allclose(swept["value"], found, rtol=1e-5)
    assert max(most) == 1
