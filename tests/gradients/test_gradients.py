import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import signal as scipy_signal

import lossland as ll
from lossland.nets import Block, ConvNet, DeepMLP, ScalarNet

GRID = np.linspace(-2, 2, 256)


@pytest.mark.parametrize("net", [DeepMLP(16, 1, 8, 6), ConvNet(1, 1, 8, 2)], ids=["vectors", "images"])
def test_input_gradients_agree_with_finite_differences(net, x64, key, rng):
    x, step = rng.normal(size=(2, 5, 4, 4, 1))
    params = jax.jit(net.init)(key)[0]
    state = jax.jit(net.calibrate)(params, x)
    f = jax.jit(lambda x: net.apply(params, x, state)[:, 0])
    found = ll.input_gradients(lambda one: f(one[None]), x, batch_size=3)
    assert found.shape == x.shape
    differences = (f(x + 1e-7 * step) - f(x - 1e-7 * step)) / 2e-7
    np.testing.assert_allclose(np.sum(found * step, (1, 2, 3)), differences, rtol=1e-5)


@pytest.mark.parametrize("residual", [False, True])
def test_scalar_net_gradients_agree_with_finite_differences_at_fixed_statistics(residual, x64, key):
    net, xs = ScalarNet(4, 20, residual, "batch", scale=0.7), GRID[::16]
    params = jax.tree.map(np.asarray, net.init(key)[0])
    # Row 0 is the grid, which alone sets the statistics.
    z = (xs + np.array([0, 1e-7, -1e-7])[:, None])[..., None] * params["stem"].weight + params["stem"].bias
    hidden = np.maximum(z, 0)
    for weight in params["layers"].weight:
        z = z + 0.7 * hidden @ weight if residual else hidden @ weight
        hidden = np.maximum((z - z[0].mean(0)) / np.sqrt(z[0].var(0) + 1e-5), 0)
    outputs = hidden @ params["head"].weight
    np.testing.assert_allclose(net.gradients(params, xs), (outputs[1] - outputs[2]) / 2e-7, atol=1e-6)


def test_examples_mix_through_batch_statistics_only_when_asked(key, rng):
    net, x = DeepMLP(3, 1, 4, 16), rng.normal(size=(6, 3))
    params = net.init(key)[0]
    frozen, live = (
        jax.grad(lambda x, m=m: net.forward(params, x, mode=m).output[0, 0])(x) for m in ("frozen", "train")
    )
    assert frozen[0].any() and not frozen[1:].any() and live[1:].any()


@pytest.mark.parametrize(
    ("net", "lag_1", "lag_5"),
    [
        (ScalarNet(1), (0.976, 0.017), (0.882, 0.077)),
        (ScalarNet(10), (0.749, 0.056), (0.222, 0.128)),
        (ScalarNet(24), (-0.021, 0.096), (-0.002, 0.071)),
        (ScalarNet(24, norm="batch"), (-0.017, 0.071), (-0.004, 0.063)),
        (ScalarNet(24, norm="none"), (0.873, 0.071), (0.574, 0.207)),
        (ScalarNet(50, residual=True, norm="batch"), (0.617, 0.064), (0.057, 0.103)),
        (ScalarNet(50, residual=True, norm="batch", scale=0.1), (0.873, 0.048), (0.516, 0.170)),
    ],
)
@pytest.mark.optimised
def test_autocorrelations_match_an_independent_implementations_100_seeds(net, lag_1, lag_5):
    def lags(seed):
        return ll.autocorrelation(net.gradients(net.init(jax.random.key(seed))[0], GRID)[:, 0], 5)

    found = ll.sweep(lags, {"seed": range(100)})["value"].values.mean(0)
    for lag, (mean, deviation) in [(1, lag_1), (5, lag_5)]:
        assert abs(found[lag] - mean) < 3 * deviation * np.sqrt(2 / 100)


@pytest.mark.slow
@pytest.mark.parametrize(("residual", "norm"), [(False, "centre"), (False, "none"), (True, "centre")])
def test_1000_nets_match_the_infinite_width_recursion_at_every_pair(residual, norm):
    net = ScalarNet(10, residual=residual, norm=norm, outputs=200)

    @jax.jit
    def moments(seed):
        slopes = net.gradients_by_depth(net.init(jax.random.key(seed))[0], GRID)
        return slopes @ slopes.transpose(0, 2, 1)

    total = sum(np.asarray(moments(seed), float) for seed in range(1000))
    deviations = np.sqrt(np.diagonal(total, axis1=1, axis2=2))
    theory = ll.theory.infinite_width_correlation(GRID, 10, residual=residual, centred=norm == "centre")
    assert np.abs(total / deviations[:, None] / deviations[:, :, None] - theory).max() < 0.05


def test_the_recursions_first_layer_matches_a_very_wide_one():
    w, b = np.random.default_rng(0).normal(size=(2, 400_000, 1))
    slopes = w * (w * GRID[::8] + b > 0)
    np.testing.assert_allclose(
        ll.theory.infinite_width_covariance(GRID[::8], 1)[0], 2 * slopes.T @ slopes / len(w), atol=0.01
    )


def test_the_papers_formulas():
    assert ll.theory.paper_correlation(10, "plain") == 2**-10
    assert ll.theory.paper_correlation(10, "residual") == pytest.approx(0.75**10)
    assert ll.theory.paper_correlation(3, "residual_bn") == pytest.approx(3 / 4 * 5 / 6)
    deep, deeper = (ll.theory.paper_correlation(depth, "residual_bn") for depth in (1000, 4000))
    assert deep / deeper == pytest.approx(2, rel=1e-2)


@pytest.mark.parametrize("norm", ["none", "centre"])
def test_a_looks_linear_nets_gradient_is_constant(norm, key, rng):
    net = ScalarNet(30, 32, norm=norm, looks_linear=True)
    slopes = net.gradients(net.init(key)[0], np.linspace(-2, 2, 65))[:, 0]
    assert slopes[0] != 0
    np.testing.assert_allclose(slopes, slopes[0], rtol=1e-5)
    assert np.isnan(ll.autocorrelation(slopes, 3)).all()


@pytest.mark.parametrize(("kind", "shape"), [(DeepMLP, (2,)), (ConvNet, (4, 4, 2))])
def test_looks_linear_deep_nets_start_linear(kind, shape, key, rng):
    net = kind(2, 1, 8, 4, Block("none", "preactivation", "none", "crelu", init="looks_linear"))
    params, state = jax.jit(net.init)(key)
    slopes = ll.input_gradients(lambda x: net.apply(params, x, state), rng.normal(size=(5, *shape)))
    assert slopes.any()
    np.testing.assert_allclose(slopes, np.broadcast_to(slopes[0], slopes.shape), atol=1e-5)


def test_overflow_is_nan_from_then_on_and_never_a_plausible_number(key):
    net = ScalarNet(700, 100, norm="batch")
    slopes = np.asarray(net.gradients_by_depth(net.init(key)[0], GRID[::4])[..., 0])
    lost = np.isnan(slopes).all(1)
    assert lost[-1] and (np.diff(lost.astype(int)) >= 0).all() and np.isfinite(slopes[~lost]).all()
    lag_1 = ll.autocorrelation(slopes, 1)[:, 1]
    assert np.isnan(lag_1[lost]).all() and np.isfinite(lag_1[np.abs(slopes).max(1) < 1e37]).all()


def test_a_depth_of_the_stack_equals_the_net_built_at_that_depth(key):
    stack = ScalarNet(10, 16, residual=True, norm="batch")
    params = stack.init(key)[0]
    found = jax.vmap(lambda depth: stack.gradients(params, GRID, depth=depth))(jnp.array([1, 4, 11, 0]))
    for depth, slopes in zip((1, 4), found, strict=False):
        net = dataclasses.replace(stack, depth=depth)
        np.testing.assert_allclose(slopes, net.gradients(net.init(key)[0], GRID), atol=1e-5)
    assert np.isnan(found[2:]).all()


@given(st.sampled_from([8, 9]), st.sampled_from([1e-30, 1.0, 1e30]), st.integers(0, 100))
def test_signal_statistics_match_numpy_and_scipy_at_any_scale(points, scale, seed):
    signals = np.random.default_rng(seed).normal(size=(4, points)) + 1
    centred = signals[0] - signals[0].mean()
    lags = np.correlate(centred, centred, "full")[points - 1 :]
    power = scipy_signal.periodogram(signals)[1]
    np.testing.assert_allclose(ll.autocorrelation(scale * signals, 7)[0], lags[:8] / lags[0], atol=1e-5)
    np.testing.assert_allclose(ll.power_spectrum(scale * signals), power / power.sum(1, keepdims=True), atol=1e-5)
    np.testing.assert_allclose(ll.covariance(signals), np.cov(signals.T), atol=1e-5)
    np.testing.assert_allclose(ll.correlation(scale * signals), np.corrcoef(signals.T), atol=1e-4)
    singular = np.linalg.svd(signals, compute_uv=False)
    assert ll.effective_rank(scale * signals) == pytest.approx(np.sum(singular**2) / singular[0] ** 2, rel=1e-4)


def test_noise_has_a_relative_rank_of_one_and_a_constant_no_autocorrelation(key, rng):
    assert ll.relative_effective_rank(rng.normal(size=(64, 8, 8, 3)), key) == pytest.approx(1, abs=0.1)
    assert all(np.isnan(ll.autocorrelation(np.full(9, value), 2)).all() for value in (0, 0.1, np.inf))
    with pytest.raises(ll.LosslandError, match="max_lag"):
        ll.autocorrelation(np.arange(4), 4)


def test_gradient_norms_by_layer_and_by_group(key):
    tree = jax.tree.map(lambda leaf: 1e-30 * leaf, DeepMLP(3, 2, 8, 4).init(key)[0])
    by_layer, weight = ll.gradient_norms(tree), np.asarray(tree["blocks"]["layer1"].weight, float)
    np.testing.assert_allclose(by_layer["blocks/layer1"], np.linalg.norm(weight, axis=(1, 2)), rtol=1e-5)
    np.testing.assert_allclose(by_layer["blocks/norm2"], [2e-30] * 3, rtol=1e-5)
    np.testing.assert_allclose(ll.gradient_norms(tree, {"scales": "*/scale"})["scales"], 28**0.5 * 1e-30, rtol=1e-5)


def test_activity_counts_active_coactive_and_dead_units():
    net, params = ll.nets.from_matrices([[[0, 1], [-9, 1], [9, 0]], [[0, 1, 1, 1]]], "relu")
    found = ll.nets.activity(net, params, np.array([[-1.0], [1], [2]]))
    expected = {"active": 5 / 9, "coactive": 4 / 9, "dead": 1 / 3, "mean": 30 / 9, "variance": 248 / 9 - 100 / 9}
    assert {name: float(value[0]) for name, value in found.items()} == pytest.approx(expected)


@pytest.mark.parametrize(("norm", "variance"), [("none", 2.0 ** np.arange(1, 5)), ("batch", np.arange(2, 6))])
def test_variance_doubles_each_block_and_with_batch_norm_grows_linearly(norm, variance, key, rng):
    net = DeepMLP(512, 1, 10, 512, Block(placement="preactivation", norm=norm))
    found = ll.nets.activity(net, net.init(key)[0], rng.normal(size=(128, 512)) / 2**0.5)
    np.testing.assert_allclose(found["output_variance"], variance, rtol=0.2)
    assert found["branch_to_shortcut"][0] == pytest.approx(1, abs=0.1) and found["active"].shape == (8,)


def test_input_gradients_of_a_pytree_leave_whole_numbers_alone(rng):
    xs = {"pair": tuple(rng.normal(size=(2, 5, 3)).astype("f")), "label": np.arange(5) % 3}

    def f(x):
        return (x["pair"][0] * x["pair"][1] ** 2)[x["label"]]

    (first, second), chosen = xs["pair"], np.eye(3)[xs["label"]]
    for found in (ll.input_gradients(f, xs, batch_size=2), jax.jit(lambda xs: ll.input_gradients(f, xs))(xs)):
        assert found["label"] is None
        np.testing.assert_allclose(found["pair"], [chosen * second**2, 2 * chosen * first * second], rtol=1e-5)
    np.testing.assert_allclose(ll.input_gradients(lambda x: x**2, [1, 2]), [2, 4])
    with pytest.raises(ll.LosslandError, match="give the embeddings of tokens"):
        ll.input_gradients(f, {"label": xs["label"]})


def test_gradients_at_a_transformers_embeddings_agree_with_differences_and_are_causal(x64, key, rng):
    net = ll.nets.Transformer(5, 4, 2, 8, 2)
    params, tokens = net.init(key)[0], rng.integers(5, size=(3, 4))
    embedded, step = net.embed(params, tokens), rng.normal(size=(3, 4, 8))
    found, _ = ll.input_gradients(lambda x: net.logits(params, x[0])[2, x[1][3]], (embedded, tokens))
    ends = [net.logits(params, embedded + h * step)[np.arange(3), 2, tokens[:, 3]] for h in (1e-6, -1e-6)]
    np.testing.assert_allclose(np.sum(found * step, (1, 2)), (ends[0] - ends[1]) / 2e-6, rtol=1e-5)
    assert found[:, :3].all() and not found[:, 3].any()


@pytest.mark.parametrize("pattern", ["layer{}", "Dense_{}", "h.{}.attn", "{}"])
def test_layer_2_comes_before_layer_10_everywhere(pattern):
    names = [pattern.format(index) for index in range(12)]

    def norms(scale):
        return ll.gradient_norms({name: {"w": scale * jnp.full((1, 1), index)} for index, name in enumerate(names)})

    for found in (norms(1.0), jax.jit(norms)(1.0), jax.vmap(norms)(jnp.ones(1)), ll.sweep(norms, {"scale": [1.0]})):
        assert list(found) == names and np.ravel([found[name] for name in names]).tolist() == list(range(12))
