import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import lossland as ll
from lossland.nets import MLP, PLACEMENTS, Block, ConvNet, DeepMLP
from lossland.nets.convolution import convolve


def count(net):
    return sum(leaf.size for leaf in jax.tree.leaves(jax.eval_shape(net.init, jax.random.key(0))[0]))


@pytest.mark.parametrize(
    ("depth", "expected"), [(20, 269_722), (32, 464_154), (44, 658_586), (56, 853_018), (110, 1_727_962)]
)
def test_conv_nets_have_he_et_als_parameter_counts(depth, expected):
    assert count(ConvNet(3, 10, depth, block=Block("identity"))) == expected
    assert count(ConvNet(3, 10, depth, block=Block("none"))) == expected
    assert count(ConvNet(3, 10, depth, block=Block("projection"))) == expected + 2_752


def test_mlps_have_the_textbook_counts():
    assert [count(MLP(sizes)) for sizes in [(3, 4, 2), (784, 128, 64, 10)]] == [26, 109_386]


@given(st.integers(1, 5), st.integers(1, 6), st.sampled_from([1, 2]))
def test_convolution_is_the_padded_sum_with_pytorchs_alignment(height, width, stride):
    rng = np.random.default_rng(0)
    x, w = rng.normal(size=(2, height, width, 3)).astype("f"), rng.normal(size=(3, 3, 3, 4)).astype("f")

    def by_hand(x, w):
        padded = jnp.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)])
        taps = itertools.product(range(3), repeat=2)
        return sum(
            jnp.tensordot(padded[:, i : i + height : stride, j : j + width : stride], w[i, j], 1) for i, j in taps
        )

    def with_gradients(f):
        return jax.jit(lambda x, w: (f(x, w), *jax.grad(lambda *a: jnp.sin(f(*a)).sum(), (0, 1))(x, w)))(x, w)

    for ours, theirs in zip(with_gradients(lambda x, w: convolve(x, w, stride)), with_gradients(by_hand), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_each_placement_is_the_formula_of_he_2016(placement, key, rng):
    block = Block(placement=placement, scale=0.5)
    params, state = block.init_block(key, 5, 5)
    z = rng.normal(size=(16, 5)).astype("f")
    w1, w2 = (np.asarray(params[name].weight) for name in ("layer1", "layer2"))
    n, a = (lambda v: (v - v.mean(0)) / np.sqrt(v.var(0) + 1e-5)), (lambda v: np.maximum(v, 0))
    expected = {
        "original": a(z + 0.5 * n(a(n(z @ w1)) @ w2)),
        "norm_after_add": a(n(z + 0.5 * a(n(z @ w1)) @ w2)),
        "act_before_add": z + 0.5 * a(n(a(n(z @ w1)) @ w2)),
        "act_first": z + 0.5 * n(a(n(a(z) @ w1)) @ w2),
        "preactivation": z + 0.5 * a(n(a(n(z)) @ w1)) @ w2,
    }
    np.testing.assert_allclose(block.apply_block(params, state, z, "train")[0].output, expected[placement], atol=1e-5)


@pytest.mark.parametrize("norm", ["none", "centre", "batch", "layer"])
def test_calibrated_statistics_reproduce_the_batch_for_odd_image_sizes(norm, key, rng):
    net = ConvNet(2, 3, 8, 3, Block("projection", norm=norm, activation="gelu"))
    x = rng.normal(size=(6, 7, 5, 2)).astype("f")

    @jax.jit
    def both():
        params, _ = net.init(key)
        return net.apply(params, x, net.calibrate(params, x)), net.forward(params, x, mode="train").output

    stored, live = both()
    assert stored.shape == (6, 3)
    np.testing.assert_allclose(stored, live, atol=1e-5)


def test_a_plain_and_a_residual_net_differ_in_the_shortcut_alone(key):
    plain, residual = (DeepMLP(4, 2, 6, 5, Block(shortcut)).init(key) for shortcut in ("none", "identity"))
    jax.tree.map(np.testing.assert_array_equal, plain, residual)


@pytest.mark.parametrize(("init", "variance"), [("he", 2 / 300), ("glorot", 2 / 400), ("orthogonal", 1 / 300)])
def test_initialisations_have_their_variance(init, variance, key):
    (layer,), _ = MLP((300, 100), weight_init=init).init(key)
    assert float(jnp.var(layer.weight)) == pytest.approx(variance, rel=0.03)


def test_the_output_layer_has_its_own_activation(key):
    net = MLP((3, 4, 2), "tanh", "sigmoid")
    (first, second), _ = params, _ = net.init(key)
    x = np.ones(3, "f")
    np.testing.assert_allclose(net.apply(params, x), 1 / (1 + np.exp(-np.tanh(x @ first.weight) @ second.weight)), 1e-5)


def test_the_output_is_the_input_plus_every_branch(key, rng):
    net = DeepMLP(3, 2, 10, 6, Block(placement="preactivation"))
    blocks = net.forward(net.init(key)[0], rng.normal(size=(9, 3)), mode="train").blocks
    np.testing.assert_allclose(blocks.output[-1], blocks.input[0] + blocks.branch.sum(0), atol=1e-5)


@pytest.mark.parametrize("branch_init", ["zero", "zero_scale", "fixup"])
def test_zero_branches_give_the_identity(branch_init, key, rng):
    net = DeepMLP(3, 2, 8, 6, Block(branch_init=branch_init))
    blocks = net.forward(net.init(key)[0], rng.normal(size=(9, 3)), mode="train").blocks
    np.testing.assert_array_equal(blocks.output[-1], blocks.input[0])


def test_shortcuts_change_the_size_as_options_a_and_b_say(key, rng):
    z = rng.normal(size=(2, 5, 4, 2)).astype("f")
    for shortcut in ("identity", "projection"):
        block = Block(shortcut, norm="none")
        params, state = block.init_block(key, 2, 4, window=3, stride=2)
        matrix = params["projection"]["layer1"].weight[0, 0] if shortcut == "projection" else np.eye(2, 4, 1)
        found = block.apply_block(params, state, z, stride=2)[0].shortcut
        np.testing.assert_allclose(found, z[:, ::2, ::2] @ np.asarray(matrix), atol=1e-5)


def test_the_jacobian_is_the_sum_over_all_paths(key, rng):
    net, x = DeepMLP(3, 2, 8, 6), rng.normal(size=(1, 3)).astype("f")
    params, state = net.init(key)
    along = jax.jit(lambda routes: jax.jacobian(lambda x: net.forward(params, x, state, routes=routes).output)(x))
    paths = [along(np.eye(2, dtype="f")[list(path)]) for path in itertools.product((0, 1), repeat=3)]
    assert all(np.abs(path).max() > 0 for path in paths)
    np.testing.assert_allclose(sum(paths), jax.jacobian(lambda x: net.apply(params, x, state))(x), atol=1e-4)


@pytest.mark.parametrize("shortcut", ["none", "identity"])
def test_vmap_over_depth_equals_the_net_built_at_each_depth(shortcut, key, rng):
    stack, x = DeepMLP(3, 2, 10, 6, Block(shortcut)), rng.normal(size=(9, 3))
    params, state = stack.init(key)
    found = jax.vmap(lambda depth: stack.apply(params, x, state, depth=depth))(jnp.array([2, 4, 10, 12, 5]))
    for depth, output in zip((2, 4, 10), found, strict=False):
        net = dataclasses.replace(stack, depth=depth)
        own, own_state = net.init(key)
        np.testing.assert_allclose(output, net.apply(own, x, own_state), rtol=1e-4, atol=1e-6)
    assert np.isnan(found[3:]).all()
    with pytest.raises(ll.LosslandError, match="to the 10 of this stack"):
        stack.apply(params, x, state, depth=12)


def test_a_residual_mlp_works_at_depth_1000_with_a_program_no_longer(key, rng):
    x = rng.normal(size=(32, 3))

    def gradient(depth):
        net = DeepMLP(3, 1, depth, 32, Block(placement="preactivation"))
        return jax.jit(jax.grad(lambda x: net.forward(net.init(key)[0], x, mode="frozen").output.sum()))

    assert len({gradient(depth).lower(x).as_text().count("\n") for depth in (10, 1000)}) == 1
    found = gradient(1000)(x)
    assert np.isfinite(found).all() and np.abs(found).min() > 0


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: ConvNet(3, 10, 21), r"6n\+2"),
        (lambda: DeepMLP(3, 10, 5), r"2n\+2"),
        (lambda: Block(norm="group"), "norm must be one of"),
        (lambda: Block(activation="crelu"), "preactivation"),
        (lambda: DeepMLP(3, 2, 4).apply({}, np.zeros(3)), "pass the state"),
    ],
)
def test_impossible_nets_are_refused(build, message):
    with pytest.raises(ll.LosslandError, match=message):
        build()
