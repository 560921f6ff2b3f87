"""Weight matching and Bezier curves. Permutations are planted by hand, and not by the code that undoes them."""

from dataclasses import replace
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from nets.own_nets import LinenNet, nnx_net

import lossland as ll
from benchmarks.planting import shuffled_conv_net
from lossland.landscape import matching
from lossland.nets import MLP, Block, ConvNet, DeepMLP, Dense

pytestmark = pytest.mark.usefixtures("broadcasting")
DATA = np.random.default_rng(0).normal(size=(32, 4, 4, 2)).astype("f"), np.arange(32) % 3
equal = partial(jax.tree.map, np.testing.assert_array_equal)


def noisy(tree, rng):
    """No two biases or statistics are alike, as after training."""
    return jax.tree.map(lambda leaf: np.asarray(leaf) + 0.2 * rng.random(leaf.shape, "f"), tree)


def check_undone(loss, first, second, data=DATA):
    """Each is (params, state)."""
    matched = ll.match_weights(loss, first[0], second[0], data, state=second[1])
    equal((matched.params, matched.state), tuple(first))
    assert matched.distances[0] > 1 and matched.distances[1] == 0
    assert ll.measures.loss_barrier(matched.surface(loss, data, points=3)) == 0
    return matched


@given(st.lists(st.integers(2, 4).map(lambda n: 3 * n), min_size=1, max_size=4), st.integers(0, 100))
def test_a_planted_permutation_of_an_mlp_is_undone(hidden, seed):
    net, rng = MLP((32, *hidden, 3)), np.random.default_rng(seed)
    first = noisy(net.init(jax.random.key(seed))[0], rng)
    orders = [np.arange(32), *map(rng.permutation, hidden), np.arange(3)]
    second = [Dense(w.weight[a][:, b], w.bias[b]) for w, a, b in zip(first, orders, orders[1:], strict=False)]
    assert check_undone(ll.Objective(net), (first, None), (second, None)).groups == tuple(hidden)


@pytest.mark.parametrize(
    ("shortcut", "groups"),
    [("projection", {4: 3, 8: 3, 16: 3}), ("none", {4: 5, 8: 4, 16: 4}), ("identity", {4: 4, 8: 3, 16: 2})],
)
def test_that_of_a_conv_net_with_batch_norm(shortcut, groups, key, rng):
    net = ConvNet(2, 3, 14, 4, Block(shortcut))
    first = noisy(jax.jit(net.init)(key), rng)
    found = check_undone(ll.Objective(net), first, shuffled_conv_net(net, *first, rng)).groups
    assert {size: found.count(size) for size in found} == groups


def test_each_block_of_a_scanned_stack_has_an_order_of_its_own(key, rng):
    net = DeepMLP(32, 3, 8, 6, Block(norm="none"))
    first, state = noisy(net.init(key), rng)
    stream, inner = rng.permutation(6), np.array([rng.permutation(6) for _ in range(3)])

    def moved(layer, rows, columns):
        return Dense(layer.weight[rows][:, columns], layer.bias[columns])

    second = jax.tree.map(jnp.asarray, first)
    second["stem"]["layer1"] = moved(second["stem"]["layer1"], np.arange(32), stream)
    second["blocks"]["layer1"] = jax.vmap(moved, (0, None, 0))(second["blocks"]["layer1"], stream, inner)
    second["blocks"]["layer2"] = jax.vmap(moved, (0, 0, None))(second["blocks"]["layer2"], inner, stream)
    second["head"]["output"] = moved(second["head"]["output"], stream, np.arange(3))
    assert check_undone(ll.Objective(net), (first, state), (second, state)).groups == (6,) * 4


def test_that_of_a_flax_module_which_flattens_its_images(key, rng):
    net = ll.nets.Linen(LinenNet(), DATA[0])
    first, channels, units = noisy(net.init(key), rng), np.array([2, 0, 3, 1]), rng.permutation(6)
    params, state = jax.tree.map(np.copy, first)
    for holder, name in [(params, "Conv_0"), (params, "BatchNorm_0"), (state["batch_stats"], "BatchNorm_0")]:
        holder[name] = jax.tree.map(lambda leaf: leaf[..., channels], holder[name])
    params["Dense_0"]["kernel"] = params["Dense_0"]["kernel"].reshape(16, 4, 6)[:, channels].reshape(64, 6)
    params["Dense_0"] = jax.tree.map(lambda leaf: leaf[..., units], params["Dense_0"])
    params["Dense_1"]["kernel"] = params["Dense_1"]["kernel"][units]
    assert check_undone(ll.Objective(net), first, (params, state)).groups == (4, 6)


def gated(x):
    values, gates = jnp.split(nn.Dense(10)(x.reshape(len(x), -1)), 2, axis=-1)
    return values * nn.sigmoid(gates)


def dense_net(x):
    x = nn.relu(nn.Dense(4)(x))
    return jnp.concatenate([x, nn.tanh(nn.Dense(5)(x))], -1).max((1, 2))


def depthwise(x):
    x = nn.Conv(6, (3, 3), feature_group_count=6)(nn.LayerNorm()(nn.Conv(6, (1, 1))(x)))
    return nn.max_pool(x, (2, 2), (2, 2))


def recurrent(x):
    return nn.RNN(nn.GRUCell(5))(x.reshape(len(x), 4, 8))[:, -1]


def embedded(x):
    return nn.tanh(nn.Embed(2, 7)((x > 0).astype(int))).mean((1, 2, 3))


def half_fixed(x):
    return nn.Dense(5)(nn.relu(nn.Dense(4)(x)) * np.arange(4.0)).mean((1, 2))


def attention(x):
    return nn.SelfAttention(2)(nn.Dense(6)(nn.relu(nn.Dense(5)(x))))


def grouped(x):
    return nn.GroupNorm(2)(nn.Dense(6)(nn.relu(nn.Dense(5)(x))))


def quantised(x):
    z, codes = nn.Dense(6)(nn.relu(nn.Dense(5)(x))), nn.Embed(7, 6)
    return codes(codes.attend(z).argmax(-1))


def ensemble(x):
    z = nn.relu(nn.DenseGeneral((3, 4))(nn.relu(nn.Dense(5)(x))))
    return nn.Einsum((3, 4), "nyxkh,kh->nyxk")(z)


def ranked(x):
    return jnp.fft.rfft(nn.Dense(6)(nn.relu(nn.Dense(5)(x)))).real


def two_of(body):
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Dense(3)(body(x).reshape(len(x), -1))

    def loss(params, batch):
        return optax.softmax_cross_entropy_with_integer_labels(Net().apply(params, batch[0]), batch[1])

    return loss, *(noisy(Net().init(jax.random.key(seed), DATA[0]), np.random.default_rng(seed)) for seed in (0, 1))


@pytest.mark.parametrize(
    ("body", "groups"),
    [(gated, [5]), (dense_net, [4, 5]), (depthwise, [6]), (recurrent, [5]), (embedded, [7])],
)
def test_other_structures_are_followed_and_keep_their_function(body, groups):
    loss, first, second = two_of(body)
    matched = ll.match_weights(loss, first, second, DATA)
    assert sorted(matched.groups) == groups and matched.distances[1] < matched.distances[0]
    np.testing.assert_allclose(loss(matched.params, DATA), loss(second, DATA), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (attention, "heads"),
        (grouped, "groups"),
        (ranked, "through fft"),
        (half_fixed, "constants"),
        (quantised, ""),
        (ensemble, "heads"),
    ],
)
def test_what_cannot_be_followed_is_refused_or_left_in_place(body, reason):
    loss, first, second = two_of(body)
    with pytest.raises(ll.LosslandError, match=f"cannot match params/.*{reason}.*partly=True"):
        ll.match_weights(loss, first, second, DATA)
    matched = ll.match_weights(loss, first, second, DATA, partly=True)
    assert 5 in matched.groups and matched.unmatched
    np.testing.assert_allclose(loss(matched.params, DATA), loss(second, DATA), rtol=1e-4, atol=1e-6)


def test_a_wrong_reading_is_caught_by_the_function_itself(monkeypatch):
    def without_the_last_layer(*given):
        found = read(*given)
        return found._replace(groups=[group[:-1] for group in found.groups])

    read = matching.read_symmetries
    monkeypatch.setattr(matching, "read_symmetries", without_the_last_layer)
    with pytest.raises(ll.LosslandError, match="changed the loss"):
        ll.match_weights(*two_of(gated), DATA)


def test_a_loss_of_ones_own_must_say_how_its_statistics_are_recomputed(key, rng):
    objective = ll.Objective(DeepMLP(32, 3, 4, 6))
    (first, _), (second, state) = (objective.net.init(one) for one in jax.random.split(key))
    matched = ll.match_weights(objective, first, second, DATA, state=state)
    line = matched.surface(objective, DATA, points=3)
    middle = jax.tree.map(lambda a, b: (a + b) / 2, first, matched.params)
    assert line.loss[1] == pytest.approx(float(objective.in_training(middle, DATA, state, key)[0]), rel=1e-5)
    with pytest.raises(ll.LosslandError, match="ll.recomputed"):
        matched.surface(lambda *given: objective(*given), DATA)
    with pytest.raises(ll.LosslandError, match=r"give statistics\(params, batch\)"):
        ll.bezier_curve(lambda *given: objective(*given), first, second, DATA, ll.Recipe(1), key, state=state)
    recipe = ll.Recipe(5)
    ours = ll.bezier_curve(objective, first, second, DATA, recipe, key, state=state)
    own = ll.bezier_curve(
        objective.__call__, first, second, DATA, recipe, key, state=state, statistics=objective.calibrate
    )
    jax.tree.map(partial(np.testing.assert_allclose, atol=1e-5), own.bend, ours.bend)


def ring(params, batch):
    return (jnp.sum(params["w"] ** 2) - 1) ** 2 + 0 * batch["x"]


ENDS = {"w": np.array([1.0, 0], "f")}, {"w": np.array([0, 1.0], "f")}
ONES = {"x": np.ones(4, "f")}


def test_a_curve_and_its_plane_are_where_the_formula_says(tmp_path):
    curve, t = ll.Curve(ENDS[0], {"w": np.array([2.0, 2], "f")}, ENDS[1]), np.linspace(0, 1, 13)[:, None]
    points = (1 - t) ** 2 * ENDS[0]["w"] + 2 * t * (1 - t) * 2 + t**2 * ENDS[1]["w"]
    expected = (np.sum(points**2, 1) - 1) ** 2
    np.testing.assert_allclose(curve.at(0.25)["w"], points[3], rtol=1e-6)
    np.testing.assert_allclose(curve.surface(ring, ONES, points=13).loss, expected, atol=1e-5)
    curve.plane(ring, ONES, points=9, out=tmp_path / "a.nc")
    plane = ll.load(tmp_path / "a.nc")
    np.testing.assert_allclose(plane.path_loss, expected, atol=1e-5)
    np.testing.assert_allclose(
        [plane.path_x, plane.path_y], [[-1, 1], [1, 1]] @ (points - [1, 0]).T / 2**0.5, atol=1e-6
    )
    np.testing.assert_allclose([plane.bend_x, plane.bend_y], np.array([1, 3]) / 2**0.5, rtol=1e-6)
    assert plane.y.max() > plane.bend_y


@pytest.mark.parametrize("decay", [0.0, 1.0])
def test_the_bend_goes_where_the_mean_loss_along_the_curve_is_least(decay, key):
    recipe = replace(ll.Recipe(4000, learning_rate=0.01, clip=None), weight_decay=decay)
    found = ll.bezier_curve(ring, *ENDS, ONES, recipe, key).bend["w"]
    t, bends = np.linspace(0, 1, 401)[:, None], np.linspace(0, 2, 401)
    squares = sum((end + 2 * t * (1 - t) * bends) ** 2 for end in ((1 - t) ** 2, t**2))
    best = bends[np.mean((squares - 1) ** 2 + decay / 2 * squares, axis=0).argmin()]
    np.testing.assert_allclose(found, best, atol=0.02)


@pytest.mark.slow
def test_matching_removes_most_of_the_barrier_between_wide_mlps():
    data = ll.load_data("digits").train
    loss = ll.Objective(MLP((64, 512, 512, 512, 10))).standardised(data[0])
    recipe = ll.Recipe(1000, weight_decay=3e-3)
    first, second = (ll.train(loss, data, recipe, jax.random.key(seed)).params for seed in (0, 1))
    straight = ll.plane_through([first, second]).surface(loss, data, x=np.linspace(0, 1, 25))
    matched = ll.match_weights(loss, first, second, data).surface(loss, data)
    assert ll.measures.loss_barrier(matched) < ll.measures.loss_barrier(straight) / 4 and straight.loss.max() > 0.1


def test_an_nnx_module_with_dropout_is_matched_as_it_is(nnx):
    first, second = (nnx_net(nnx, 32)(nnx.Rngs(seed)) for seed in (0, 1))
    for module in (first, second):
        module.eval()

    def loss(module, batch):
        return optax.softmax_cross_entropy(module(batch[0]), jax.nn.one_hot(batch[1], 3))

    matched = ll.match_weights(loss, first, second, DATA)
    assert matched.groups == (6,)
    np.testing.assert_allclose(matched.params(DATA[0]), second(DATA[0]), atol=1e-6)
