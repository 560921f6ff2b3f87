import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lossland as ll
from lossland.engine import programs
from lossland.nets import Block, ConvNet, DeepMLP


@pytest.mark.parametrize("chunk", [None, 1, 4])
def test_results_land_under_their_labels_whatever_the_chunk(chunk):
    def f(depth, sign, rate):
        return {"powers": (1 if sign == "plus" else -1) * depth * rate ** jnp.arange(2)}

    axes = {"depth": [3, 1, 2], "sign": ["plus", "minus"], "rate": [0.5, 2, 4]}
    result = ll.sweep(f, axes, dims={"powers": ["power"]}, coords={"power": [0, 1]}, chunk=chunk)
    assert result["powers"].dims == ("depth", "sign", "rate", "power")
    expected = result["depth"] * (2 * (result["sign"] == "plus") - 1) * result["rate"] ** result["power"]
    np.testing.assert_array_equal(result["powers"], expected)


def test_a_sweep_over_50_depths_compiles_once():
    net, traces = DeepMLP(3, 1, 100, 4), []

    def f(depth, seed):
        traces.append(1)
        params, state = net.init(jax.random.key(seed))
        return net.apply(params, jnp.ones(3), state, depth=depth)[0]

    result = ll.sweep(f, {"depth": range(2, 101, 2), "seed": range(3)}, chunk=16)
    assert len(traces) == 1 and result["value"].shape == (50, 3)


def test_swept_training_equals_single_runs_and_one_divergence_spoils_no_other():
    data = ll.load_data("digits").train

    def trained(depth, scale, rate, stack=8):
        loss = ll.Objective(DeepMLP(64, 10, stack, 8, Block(norm="none", scale=scale))).standardised(data[0])
        recipe = ll.Recipe(steps=10, learning_rate=rate, clip=None)
        return ll.train(loss, data, recipe, jax.random.key(0), depth=depth).losses

    with pytest.warns(ll.LosslandWarning, match="4 of 8 runs"):
        result = ll.sweep(trained, {"depth": [4, 8], "scale": [0.5, 1.0], "rate": [0.01, 1e9]}, chunk=8)["value"]
    np.testing.assert_allclose(result.sel(depth=4, scale=0.5, rate=0.01), trained(None, 0.5, 0.01, stack=4), rtol=1e-4)


def test_conv_nets_are_built_at_each_depth_and_trained_outside_a_compiled_loop():
    data, seen = tuple(array[:32] for array in ll.load_data("digits").train), []

    def trained(depth, seed):
        seen.append(type(seed))
        return ll.train(ll.Objective(ConvNet(1, 10, depth, 2)), data, ll.Recipe(steps=2), jax.random.key(seed)).losses

    result = ll.sweep(trained, {"depth": [8], "seed": [0, 1]})["value"]
    assert seen.count(int) == 2
    np.testing.assert_allclose(result.sel(depth=8, seed=1), trained(8, 1))


def test_a_width_may_decide_a_shape_and_numbers_beside_text_stay_numbers():
    result = ll.sweep(
        lambda width, gain: jnp.ones(width).sum() * (1 if gain == "auto" else gain),
        {"width": [4, 8], "gain": ["auto", 0.5]},
    )
    np.testing.assert_array_equal(result["value"], [[4, 2], [8, 4]])


def test_our_own_functions_never_batch_a_lapack_call():
    net = DeepMLP(3, 2, 8, 4, Block(init="orthogonal"))

    def f(seed):
        key = jax.random.key(seed)
        return ll.relative_effective_rank(net.init(key)[0]["blocks"]["layer1"].weight, key)

    traced = jax.make_jaxpr(jax.vmap(f))(jnp.arange(3))
    assert programs.calls_lapack(traced) and not programs.calls_lapack(traced, batched=True)


def test_a_users_batched_factorisations_do_not_deadlock(rng):
    matrices = rng.normal(size=(16, 96, 96)).astype("f")
    result = ll.sweep(lambda gain: jnp.linalg.norm(gain * matrices, 2, (1, 2)), {"gain": np.arange(1.0, 9)})
    np.testing.assert_allclose(result["value"], np.outer(range(1, 9), np.linalg.norm(matrices, 2, (1, 2))), 1e-4)


def test_an_empty_list_is_refused():
    with pytest.raises(ll.LosslandError, match="depth must be a list of one or more"):
        ll.sweep(lambda depth: depth, {"depth": []})
