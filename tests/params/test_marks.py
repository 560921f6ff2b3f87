"""What is trained, and only that, moves and is differentiated."""

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from problems import EXTREMES_ONLY, norms

import lossland as ll

pytestmark = pytest.mark.usefixtures("broadcasting")
X = np.random.default_rng(0).normal(size=(10, 3)).astype("f")
W = np.random.default_rng(1).normal(size=(3, 3)).astype("f")


def dense_eigenvalues(loss, params):
    flat, unravel = ravel_pytree(params)
    return np.linalg.eigvalsh(jax.jit(jax.hessian(lambda v: loss(unravel(v)).mean()))(flat))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda w, other: {"params": {"w": w}, "constants": {"B": other}},
        lambda w, other: {"net": {"params": {"w": w}, "spectral": {"a": {"u": other}}}},
        lambda w, other: {"w": w, "layer1.bn.running_var": other},
        lambda w, other: {"w": w, "net/bn/~/var_ema": {"average": other, "counter": np.int32(1), "hidden": other}},
        lambda w, other: {"w": w, "net/bn/~/mean_ema/average": other},
    ],
)
def test_marked_state_neither_moves_nor_is_differentiated(wrap, key):
    params, is_weight = wrap(W, 2 * W), jax.tree.leaves(wrap(True, False))

    def loss(p, x):
        return sum(jnp.sum((x @ leaf) ** 2, 1) for leaf in jax.tree.leaves(p) if jnp.ndim(leaf))

    for options in ({}, {"loss": loss, "data": X}):
        moves = [bool(np.any(leaf)) for leaf in jax.tree.leaves(ll.random_directions(key, params, 1, **options))]
        assert moves == [mark is True for mark in is_weight]
    assert ll.spectrum(loss, params, X, key=key, k=1, **EXTREMES_ONLY).sizes["parameter"] == 9
    assert ll.gradient_norms(params, {"all": "*"})["all"] == pytest.approx(np.linalg.norm(W))


@pytest.mark.parametrize("params", [{"cache": W}, {"params": {"b": W[0]}, "head": W}, {"running_mean_proj": W}])
def test_a_name_that_is_no_mark_holds_nothing_still(params, key):
    assert any(np.any(leaf) for leaf in jax.tree.leaves(ll.random_directions(key, params, 1)))


def test_only_an_nnx_param_is_trained(nnx, key):
    class Model(nnx.Module):
        def __init__(self):
            self.weight, self.fourier, self.buffer = nnx.Param(W), jnp.asarray(W), nnx.Variable(W)

    for params in (Model(), nnx.state(Model())):
        (direction,) = ll.random_directions(key, params, 1)
        assert [bool(leaf.any()) for leaf in jax.tree.leaves(direction)] == [False, False, True]


def test_tied_weights_are_one_parameter(nnx, key):
    model = nnx.Sequential(nnx.Linear(3, 3, rngs=nnx.Rngs(0)), jnp.tanh, nnx.Linear(3, 3, rngs=nnx.Rngs(1)))
    model.layers[2].kernel = model.layers[0].kernel
    graph, state = nnx.split(model)

    def loss(model, x):
        return jnp.sum(model(x) ** 2, 1) + sum(jnp.sum(leaf**2) for leaf in jax.tree.leaves(nnx.state(model)))

    result = ll.spectrum(loss, model, X, key=key, k=1, **EXTREMES_ONLY)
    assert result.sizes["parameter"] == 15
    assert result["largest"][0] == pytest.approx(
        dense_eigenvalues(lambda s: loss(nnx.merge(graph, s), X), state)[-1], 1e-4
    )
    for direction in (*ll.random_directions(key, model, 1), *ll.eigen_directions(result, model)):
        assert direction.layers[0].kernel is direction.layers[2].kernel
        moved = nnx.merge(graph, jax.tree.map(jnp.add, state, nnx.state(direction)))
        assert ll.surface(loss, model, X, (direction,), x=[1])["loss"][0] == pytest.approx(
            float(loss(moved, X).mean()), 1e-5
        )
    with pytest.raises(ll.LosslandError, match="no parameter would move"):
        ll.random_directions(key, model, freeze="layers/2")
    untied = jax.tree.map(lambda leaf: np.random.default_rng().normal(size=leaf.shape), model)
    with pytest.raises(ll.LosslandError, match="which are one parameter"):
        ll.surface(loss, model, X, (untied,), x=[1])


def test_complex_weights_count_with_both_parts(key):
    def loss(p, x):
        return jnp.sum(((x + 1j * x**2) @ p["w"]) ** 2, 1).real

    params, other = {"w": W + 1j * W.T}, {"w": W.T + 0j}
    result = ll.spectrum(loss, params, X, key=key, k=1, **EXTREMES_ONLY)
    dense = dense_eigenvalues(lambda parts: loss({"w": parts[0] + 1j * parts[1]}, X), (W, W.T))
    np.testing.assert_allclose([result["smallest"][0], result["largest"][0]], dense[[0, -1]], rtol=1e-3)
    curve = ll.surface(loss, params, X, ll.eigen_directions(result, params), x=[-1, 0, 1])["loss"].values
    assert curve @ [1, -2, 1] == pytest.approx(dense[-1], rel=1e-3)
    (direction,) = ll.random_directions(key, params, 1, loss=loss, data=X)
    np.testing.assert_allclose(norms(abs(direction["w"]), [1]), norms(abs(params["w"]), [1]), rtol=1e-5)
    assert direction["w"].imag.all()
    plane = ll.plane_through([params, other, {"w": 1j * W}])
    assert plane.positions[1, 0] == pytest.approx(np.linalg.norm(other["w"] - params["w"]), rel=1e-5)
    found = plane.surface(loss, X, x=plane.positions[2, :1], y=plane.positions[2, 1:])["loss"].item()
    assert found == pytest.approx(float(loss({"w": 1j * W}, X).mean()), rel=1e-4)


def test_variances_are_never_negative_whatever_they_are_called():
    def loss(p, x, state):
        return (x[:, 0] * p - state["centre"]) / jnp.sqrt(state["spread"] + 1e-9)

    states = [{"centre": np.float32(1), "spread": np.float32(1)}, {"centre": np.float32(2), "spread": np.float32(9)}]
    line = ll.plane_through([np.float32(0), np.float32(1)], states)
    # The mean goes on to -1, and the variance stops at 1.
    assert line.surface(loss, X, x=[-2])["loss"][0] == pytest.approx(-2 * X[:, 0].mean() + 1, rel=1e-5)


def test_haikus_variances_are_never_negative(key):
    net = hk.without_apply_rng(hk.transform_with_state(lambda x, t: hk.BatchNorm(True, True, 0.9)(hk.Linear(2)(x), t)))
    params, state = net.init(key, X, True)
    models = [params, jax.tree.map(lambda leaf: 3 * leaf, params)]
    states = [net.apply(one, state, X, True)[1] for one in models]

    def loss(p, x, s):
        return jnp.sum(net.apply(p, s, x, False)[0] ** 2, 1)

    assert np.isfinite(ll.plane_through(models, states).surface(loss, X, x=[-1, -0.25])["loss"]).all()
    both = [{"params": p, "state": s} for p, s in zip(models, states, strict=True)]
    step = jax.tree.map(jnp.subtract, *both[::-1])
    assert np.isfinite(
        ll.surface(lambda t, x: loss(t["params"], x, t["state"]), both[0], X, (step,), x=[-1])["loss"]
    ).all()
