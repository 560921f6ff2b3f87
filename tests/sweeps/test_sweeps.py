import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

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
    assert len(traces) == 3 and result["value"].shape == (50, 3)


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


def in_a_loop(value):
    return jax.lax.scan(lambda total, _: (total + value, None), 0.0, length=2)[0]


FUNCTIONS = {
    "power of ten": lambda a, b: jnp.ones(2) * 10**a * b,
    "large product": lambda a, b: jnp.float32(1) * (a * 10**6 * 10**6 * 1.0) + b,
    "cancellation": lambda a, b: jnp.float32(1) / (1 - b * 0.999999 / max(b, 1)) + a,
    "underflow": lambda a, b: jnp.ones(()) * ((b * 1e-30) ** 2 * 1e30 * 1e30),
    "floor division": lambda a, b: jnp.array([a // 2, a % 3, b // 0.1, a / 4]),
    "seed": lambda a, b: b * jax.random.normal(jax.random.key(a)),
    "NumPy's seed": lambda a, b: b * np.random.default_rng(abs(a)).normal(),
    "branch": lambda a, b: a if b > 0.5 else -a,
    "by type": lambda a, b: jnp.ones(()) * (a if isinstance(a, int) else 100) * b,
    "lookup": lambda a, b: {True: 2.0, False: 3.0}[a > 0] * math.sqrt(b),
    "in low precision": lambda a, b: (jnp.full(1, 257, jnp.bfloat16) * b).astype(float) + a,
    "by name": lambda a, b: in_a_loop(b * len(f"run {a}")),
    "by type in a loop": lambda a, b: in_a_loop(a + (b if isinstance(b, float) else 9 * b)),
    "sum of conditions": lambda a, b: in_a_loop(b * 0.1 ** ((a >= 0) + (a >= -2))),
    "NumPy's integers": lambda a, b: in_a_loop((np.array([0, 10**9]) * (a + 5)).sum() * b),
    "beyond int32": lambda a, b: 10**12 + a,
}


@pytest.mark.parametrize("name", FUNCTIONS)
@settings(max_examples=2)
@given(
    st.lists(st.integers(-4, 12), min_size=2, max_size=3, unique=True),
    st.lists(st.sampled_from([0.1, 0.3, 1.0, 2.5]), min_size=2, max_size=2, unique=True),
)
def test_a_sweep_equals_its_loop(name, whole, real):
    whole = [*whole, -5]
    looped = [[np.asarray(FUNCTIONS[name](a, b), float) for b in real] for a in whole]
    np.testing.assert_allclose(ll.sweep(FUNCTIONS[name], {"a": whole, "b": real})["value"], looped, rtol=1e-5)


def test_noise_from_numpy_is_that_of_the_loop():
    np.random.seed(0)
    looped = np.random.normal(size=(3, 2)) + np.arange(3)[:, None]
    np.random.seed(0)
    swept = ll.sweep(lambda seed, kind: seed + jnp.asarray(np.random.normal()), {"seed": range(3), "kind": ["a", "b"]})
    np.testing.assert_allclose(swept["value"], looped, rtol=1e-6)
    rng = np.random.default_rng(0)
    swept = ll.sweep(lambda seed: seed * jnp.asarray(rng.normal()), {"seed": range(4)})
    np.testing.assert_allclose(swept["value"], np.arange(4) * np.random.default_rng(0).normal(size=4), rtol=1e-6)


def test_a_function_that_keeps_keys_is_refused_and_the_remedy_works():
    def f(gain):
        keys.append(jax.random.split(keys[-1])[0])
        return gain * jax.random.normal(keys[-1])

    keys = [jax.random.key(0)]
    with pytest.raises(ll.LosslandError, match="keeps JAX values.*static"):
        ll.sweep(f, {"gain": [1.0, 2.0]})
    keys = [jax.random.key(0)]
    assert ll.sweep(f, {"gain": [1.0, 2.0]}, static=["gain"])["value"][1] == 2 * jax.random.normal(keys[2]).item()


def test_only_the_axis_that_needs_python_values_gets_them():
    seen = set()

    def f(e, seed):
        seen.add((type(e) is int, type(seed) is int))
        return jax.lax.scan(lambda total, x: (total + 10**e * x, None), 0.0, jnp.ones(2) * seed)[0]

    result = ll.sweep(f, {"e": [-2, -1], "seed": range(3)})
    np.testing.assert_allclose(result["value"], np.outer([0.02, 0.2], range(3)), rtol=1e-6)
    assert (True, False) in seen


def test_keys_tuples_and_none_are_values_and_the_result_can_be_saved(key, tmp_path):
    def f(key, sizes, clip):
        return jax.random.normal(key, sizes).sum() * (clip or 1)

    axes = {"key": jax.random.split(key, 2), "sizes": [(8,), (8, 8)], "clip": [None, 0.5]}
    ll.save(ll.sweep(f, axes), tmp_path / "s.nc")
    stored = ll.load(tmp_path / "s.nc")["value"]
    assert stored.sel(key=1, sizes="(8, 8)", clip="0.5") == pytest.approx(f(axes["key"][1], (8, 8), 0.5).item(), 1e-5)
