from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.flatten_util import ravel_pytree

import lossland as ll
from lossland.training import logbook, steps

DATA = np.random.default_rng(0).normal(size=(24, 4, 4, 1)).astype("f"), np.arange(24) % 3
LOSS = ll.Objective(ll.nets.MLP((16, 4, 3), "tanh"))
SPECTRA = {
    "negative end larger": [3, 2, 1, *np.linspace(-300, 0, 37)],
    "repeated": [5, 5, 5, 4, 3, *np.linspace(-1, 1, 35)],
    "all negative": np.linspace(-9, -1, 40),
    "all equal": np.full(40, 2.0),
    "zero": np.zeros(40),
    "huge": np.linspace(-1, 1, 40) * 1e25,
    "tiny": np.linspace(-1, 1, 40) * 1e-25,
}


def quadratic(params, matrix):
    return params["w"] @ matrix @ params["w"] / 2


def planted(values, seed=0):
    vectors = np.linalg.qr(np.random.default_rng(seed).normal(size=(len(values),) * 2))[0]
    return (vectors * values @ vectors.T).astype("f"), vectors.T.astype("f")


def top(matrix, start, **options):
    return ll.top_eigenpair(quadratic, {"w": jnp.zeros(len(matrix))}, matrix, start, **options)


def dense_hessian(function, params):
    flat, unravel = ravel_pytree(params)
    return np.asarray(jax.jit(jax.hessian(lambda flat: function(unravel(flat))))(flat), float)


@pytest.mark.parametrize("name", SPECTRA)
def test_the_pair_is_that_of_dense_linear_algebra(name, key):
    matrix, largest = planted(SPECTRA[name])[0], max(SPECTRA[name])
    pair = top(matrix, key)
    vector = np.asarray(pair.vector["w"], float)
    assert pair.converged and float(pair.value) == pytest.approx(largest, rel=1e-3, abs=0)
    assert np.linalg.norm(vector) == pytest.approx(1, abs=1e-5)
    assert np.linalg.norm(matrix @ vector - float(pair.value) * vector) <= 1.1e-3 * abs(largest)


@given(st.sampled_from([1, 2, 3, 12]), st.integers(0, 1000))
def test_small_random_matrices(size, seed):
    values = np.random.default_rng(seed).normal(size=size)
    pair = top(planted(values, seed)[0], jax.random.key(seed))
    assert pair.converged and float(pair.value) == pytest.approx(values.max(), rel=1e-3, abs=1e-6)


def test_it_works_under_vmap_jit_and_sweep(key):
    matrices = jnp.stack([planted(values)[0] for values in SPECTRA.values()])
    expected = list(map(max, SPECTRA.values()))
    pairs = jax.jit(jax.vmap(top))(matrices, jax.random.split(key, len(matrices)))
    np.testing.assert_allclose(pairs.value, expected, rtol=1e-3)
    assert pairs.converged.all() and len(set(pairs.products.tolist())) > 2
    swept = ll.sweep(lambda scale: top(scale * matrices[1], key).value, {"scale": [1.0, 2.0, -1.0]})
    np.testing.assert_allclose(swept["value"], [5, 10, 1], rtol=1e-3)


def test_it_says_when_it_has_not_converged(key):
    matrix = planted(np.linspace(0, 1, 40))[0]
    short = top(matrix, key, max_products=6)
    assert not short.converged and short.products == 6 and short.value < 1 and short.residual > 1e-3
    assert not top(matrix, key, tol=1e-9).converged
    broken = top(np.full((3, 3), np.nan, "f"), key)
    assert not broken.converged and np.isnan(broken.value)
    assert top(matrix[:3, :3], broken.vector).converged


def test_a_warm_start_is_quicker_and_leaves_an_eigenvalue_that_was_overtaken(key):
    matrix, vectors = planted([5.25, 5, *np.linspace(-1, 4.5, 198)])
    assert top(matrix, {"w": vectors[0]}).products < top(matrix, key).products
    assert float(top(matrix, {"w": vectors[1]}).value) == pytest.approx(5.25, rel=1e-3)
    diagonal = np.concatenate([[2, 1], np.zeros(10**6)]).astype("f")
    stale = {"w": jnp.zeros(len(diagonal)).at[1].set(1)}
    pair = ll.top_eigenpair(lambda params, d: jnp.sum(d * params["w"] ** 2) / 2, stale, diagonal, stale)
    assert float(pair.value) == pytest.approx(2, rel=1e-3)


@pytest.mark.parametrize("net", [LOSS.net, ll.nets.ConvNet(1, 3, 8, 1)], ids=["MLP", "conv"])
def test_a_nets_pair_with_sample_weights_and_a_preconditioner(net, key, rng):
    (params, state), loss, weights = net.init(key), ll.Objective(net), rng.random(24).astype("f")

    def weighted(params, batch, *state):
        return loss(params, batch[:2], *state) | {"sample_weight": batch[2]}

    hessian = dense_hessian(lambda p: jnp.average(loss(p, DATA, state)["loss"], weights=weights), params)
    diagonal = jax.tree.map(lambda leaf: 0.5 + rng.random(leaf.shape, "f"), params)
    pair = ll.top_eigenpair(weighted, params, (*DATA, weights), key, state=state, preconditioner=diagonal)
    expected = np.linalg.eigvals(hessian / np.asarray(ravel_pytree(diagonal)[0])[:, None]).real.max()
    assert float(pair.value) == pytest.approx(expected, rel=1e-3)


def test_adams_preconditioner_is_what_its_step_is_divided_by(rng):
    optimiser, gradients = optax.adam(1.0, b1=0.0, b2=0.9, eps=0.1), rng.normal(size=(3, 5)).astype("f")
    state = optimiser.init(gradients[0])
    for gradient in gradients:
        update, state = optimiser.update(gradient, state)
    np.testing.assert_allclose(ll.adam_preconditioner(state, b2=0.9, eps=0.1), -gradient / update, rtol=1e-5)
    with pytest.raises(ll.LosslandError, match="Adam's moments"):
        ll.adam_preconditioner(optax.sgd(1.0).init(gradient))


def recorded(key, rate=0.01, every=3, **options):
    measures = {
        "top": ll.Sharpness(LOSS, DATA),
        "adam": ll.Sharpness(LOSS, DATA, preconditioner=ll.adam_preconditioner),
        "norm": lambda moment: ll.gradient_norms(moment.params),
    }
    recipe = ll.Recipe(6, optimiser=optax.adam(rate))
    return ll.train(LOSS, DATA, recipe, key, record=measures, every=every, **options)


def test_records_are_those_of_the_snapshots_with_and_without_a_trace(key):
    run = recorded(key, snapshots=3)
    assert list(run.records) == ["step", "top", "adam", "norm/0", "norm/1"] and list(run.records["step"]) == [0, 3, 6]
    hessians = [dense_hessian(lambda p: LOSS(p, DATA)["loss"].mean(), one.params) for one in run.snapshots]
    np.testing.assert_allclose(run.records["top"], np.linalg.eigvalsh(hessians)[:, -1], rtol=1e-3)
    # After one batch, Adam divides by the size of that gradient.
    first = ravel_pytree(jax.grad(lambda p: LOSS(p, DATA)["loss"].mean())(run.snapshots[0].params))[0]
    expected = np.linalg.eigvals(hessians[0] / np.abs(np.asarray(first))[:, None]).real.max()
    assert run.records["adam"][0] == pytest.approx(expected, rel=5e-3)

    def traced(rate):
        found = recorded(key, rate)
        return found.records, found.losses, found.params

    found = jax.tree.map(lambda leaf: leaf[1], jax.vmap(traced)(jnp.array([0.1, 0.01])))
    jax.tree.map(partial(np.testing.assert_allclose, rtol=5e-3), found, (run.records, run.losses, run.params))


def test_a_resumed_run_has_the_records_of_an_unbroken_one(key, tmp_path, monkeypatch):
    monkeypatch.setattr(logbook, "_MOST_WAITING", 2)
    unbroken, compiled, out = recorded(key, every=1), steps.compiled_steps, tmp_path / "a.safetensors"

    def until_step_4(real, *given):
        if given[-1] == 4:
            raise KeyboardInterrupt
        return real(*given)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(steps, "compiled_steps", lambda *run: partial(until_step_4, compiled(*run)))
        recorded(key, every=1, out=out)
    assert list(ll.load_checkpoint(out).records["step"]) == [0, 1, 2, 3]
    recorded(key, every=1, out=out)
    np.testing.assert_equal(ll.load_checkpoint(out).records, dict(unbroken.records))
    with pytest.raises(ll.LosslandError, match="changed: every"):
        recorded(key, every=2, out=out)


def test_sharpness_in_training_mode_is_that_of_the_batchs_own_statistics(key):
    loss = ll.Objective(ll.nets.DeepMLP(16, 3, 4, 3))
    run = ll.train(loss, DATA, ll.Recipe(2), key, record={"top": ll.Sharpness(loss, DATA)}, every=2)
    hessian = dense_hessian(lambda p: loss(p, DATA, loss.calibrate(p, DATA))["loss"].mean(), run.params)
    assert run.records["top"][-1] == pytest.approx(np.linalg.eigvalsh(hessian)[-1], rel=1e-3)


def test_an_eigenvalue_that_is_just_ahead_is_seldom_missed(key, rng):
    diagonal = np.concatenate([[1, 1.02], rng.random(2000) / 8]).astype("f")

    def value(noise, tol):
        stale = {"w": jnp.zeros(len(diagonal)).at[0].set(1 + noise)}
        return ll.top_eigenpair(lambda p, d: jnp.sum(d * p["w"] ** 2) / 2, stale, diagonal, stale, tol=tol).value

    for tol in (1e-3, 1e-4):
        values = jax.jit(jax.vmap(value, (0, None)))(jax.random.uniform(key, 1000), tol)
        assert np.mean(values < 1.015) < 200 * tol + 2 * (200 * tol / 1000) ** 0.5
