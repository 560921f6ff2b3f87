import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import rich
from hypothesis import given
from hypothesis import strategies as st
from problems import XS, YS, norms
from scipy import stats

import lossland as ll
from lossland.nets import MLP, DeepMLP


def test_directions_are_gaussian_and_independent(key):
    dx, dy = (np.ravel(d) for d in ll.random_directions(key, jnp.ones((100, 100)), 2, norm="none"))
    assert stats.kstest(dx, "norm").pvalue > 1e-3
    assert abs(np.corrcoef(dx, dy)[0, 1]) < 0.04


def test_each_normalisation_keeps_its_norm(key, rng):
    w = rng.normal(size=(3, 3, 2, 5)) * np.arange(5)
    params = {"kernel": w, "bias": np.ones(5)}
    by_filter, by_layer, by_weight, raw = (
        ll.random_directions(key, params, 1, norm=norm)[0] for norm in ("filter", "layer", "weight", "none")
    )
    np.testing.assert_allclose(norms(by_filter["kernel"], [-1]), norms(w, [-1]), rtol=1e-5)
    np.testing.assert_allclose(by_layer["kernel"], raw["kernel"] * norms(w, []) / norms(raw["kernel"], []), 1e-5)
    np.testing.assert_allclose(by_weight["kernel"], raw["kernel"] * w, rtol=1e-5)
    assert not any(d["bias"].any() for d in (by_filter, by_layer, by_weight, raw))


@given(st.floats(0.01, 100), st.floats(0.01, 100))
def test_rescaling_a_relu_net_leaves_its_surface_unchanged(a, b):
    net, key, rng = MLP((4, 6, 5, 3)), jax.random.key(0), np.random.default_rng(0)
    data = rng.normal(size=(20, 4)), rng.integers(3, size=20)
    params = [dataclasses.replace(layer, bias=layer.bias + 0.1) for layer in net.init(key)[0]]
    gains = [(a, a), (b, a * b), (1 / (a * b), 1)]
    rescaled = [type(p)(p.weight * w, p.bias * c) for p, (w, c) in zip(params, gains, strict=True)]
    one, other = (
        ll.surface(ll.Objective(net), p, data, ll.random_directions(key, p), x=XS, y=YS)["loss"]
        for p in (params, rescaled)
    )
    np.testing.assert_allclose(one, other, rtol=1e-4)


@pytest.mark.parametrize(("norm", "kept"), [("filter", [-1]), ("layer", [])])
def test_a_stacked_models_directions_have_the_norms_of_its_unstacked_twin(norm, kept, key):
    blocks = DeepMLP(3, 2, 10, 4).init(key)[0]["blocks"]
    (stacked,) = ll.random_directions(key, blocks, 1, norm=norm)
    for index in range(4):
        (twin,) = ll.random_directions(key, jax.tree.map(lambda leaf, i=index: leaf[i], blocks), 1, norm=norm)
        np.testing.assert_allclose(
            norms(stacked["layer1"].weight[index], kept), norms(twin["layer1"].weight, kept), 1e-5
        )
    assert not stacked["norm1"].scale.any()


@pytest.mark.parametrize(
    ("shapes", "moving", "kept"),
    [
        ({"w": (3, 4, 5), "b": (3, 5)}, "w", [0, 2]),
        ({"W1": (4, 4, 4), "b1": (4, 4)}, "W1", [0, 2]),
        ({"kernel": (3, 4, 5), "bias": (5,)}, "kernel", [2]),
        ({"w": (3, 3, 6, 4), "b": (6,)}, "w", [2]),
        ({"conv": (3, 3, 2, 4), "scale": (1, 1, 1, 4), "offset": (1, 1, 1, 4)}, "conv", [3]),
        ({"W1": (1, 8), "b1": (1, 8)}, "W1", [1]),
        ({"embedding": (7, 4)}, "embedding", [0]),
        ({"a": (3,), "b": (4, 5)}, "b", [1]),
    ],
)
def test_plain_trees_settle_their_layout(shapes, moving, kept, key, rng):
    params = {name: rng.normal(size=shape) for name, shape in shapes.items()}
    (direction,) = ll.random_directions(key, params, 1)
    np.testing.assert_allclose(norms(direction[moving], kept), norms(params[moving], kept), rtol=1e-5)
    assert not any(direction[name].any() for name in shapes if name != moving)


@pytest.mark.parametrize("shapes", [{"w": (3, 4, 5)}, {"w": (5, 4), "b": (5,)}, {"w": (16, 8, 3, 3)}])
def test_an_unsettled_layout_names_the_leaf_and_can_be_stated(shapes, key, rng):
    params = {"layer": {name: rng.normal(size=shape) for name, shape in shapes.items()}}
    with pytest.raises(ll.LosslandError, match=r"layer/w.*axes="):
        ll.random_directions(key, params)
    (direction,) = ll.random_directions(key, params, 1, axes={"*/w": 0})
    np.testing.assert_allclose(norms(direction["layer"]["w"], [0]), norms(params["layer"]["w"], [0]), rtol=1e-5)


def test_a_square_convolution_in_pytorchs_order_is_not_taken_for_a_wide_window(key):
    with pytest.raises(ll.LosslandError, match="cannot tell the filters of conv1/weight"):
        ll.random_directions(key, {"conv1": {"weight": np.ones((16, 16, 3, 3))}})


@pytest.mark.parametrize("pattern", ["blocks", "blocks/*"])
def test_axes_for_a_container_leave_its_stacked_biases_and_scales_still(pattern, key):
    params = {"blocks": {"mix": np.ones((3, 4, 5)), "bias": np.ones((3, 5)), "scale": np.ones((3, 5))}}
    moved = ll.random_directions(key, params, 1, axes={pattern: (0, -1), "*/scale": 0})[0]["blocks"]
    np.testing.assert_allclose(norms(moved["mix"], [0, 2]), 2, rtol=1e-5)
    assert not moved["bias"].any() and moved["scale"].all()


def test_pairs_of_weight_and_bias(key):
    ((weight, bias),) = ll.random_directions(key, [(np.ones((4, 5)), np.ones((1, 5)))], 1)[0]
    np.testing.assert_allclose(norms(weight, [1]), 2, rtol=1e-5)
    assert not bias.any()
    with pytest.raises(ll.LosslandError, match="does not match its last axis"):
        ll.random_directions(key, [(np.ones((5, 3)), np.ones(5))])


def test_frozen_parameters_and_statistics_stay_still_and_the_table_says_so(key, capsys):
    ones = jnp.ones((2, 2))
    params = {"params": {"[b]a": ones, "head": {"w": ones}}, "batch_stats": {"var": ones}}
    (direction,) = ll.random_directions(key, params, 1, freeze="*/head")
    assert [bool(leaf.any()) for leaf in jax.tree.leaves(direction)] == [False, True, False]
    rich.print(ll.direction_table(params, freeze="*/head"))
    printed = capsys.readouterr().out
    assert all(word in printed for word in ("params/[b]a", "frozen", "running statistic"))
    with pytest.raises(ll.LosslandError, match="no parameter matches 'tail'"):
        ll.random_directions(key, params, freeze="tail")
