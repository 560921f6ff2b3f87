import jax
import jax.numpy as jnp
import numpy as np
import pytest
from problems import XS, YS, Quadratic

import lossland as ll

Q = Quadratic()
KINDS = {
    "mean": lambda params, batch: Q.loss(params, batch).mean(),
    "per example": Q.loss,
    "dict": lambda params, batch: {"loss": Q.loss(params, batch).mean(), "accuracy": batch[1][:, 0] > 0},
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("batch_size", [8, None])
def test_a_quadratic_equals_its_closed_form(kind, batch_size, schedule):
    result = Q.surface(KINDS[kind], batch_size=batch_size)
    assert result["loss"].dims == ("y", "x")
    np.testing.assert_allclose(result["loss"], Q.exact(), rtol=1e-5)
    assert (result["examples"] == 37).all()
    if kind == "dict":
        np.testing.assert_allclose(result["accuracy"], np.mean(Q.data[1][:, 0] > 0), rtol=1e-6)


def test_a_curve_and_a_single_point(schedule):
    curve = Q.surface(directions=Q.directions[:1], y=None)
    assert curve["loss"].dims == ("x",)
    np.testing.assert_allclose(curve["loss"], Q.exact(ys=[0])[0], rtol=1e-5)
    np.testing.assert_allclose(Q.surface(x=[0.3], y=[0.1], batch_size=5)["loss"], Q.exact([0.3], [0.1]), rtol=1e-5)


def test_an_iterator_of_shuffled_uneven_batches_gives_the_same(rng, schedule):
    def batches():
        for index in np.split(rng.permutation(37), [5, 20]):
            yield Q.data[0][index], Q.data[1][index]

    np.testing.assert_allclose(Q.surface(data=batches)["loss"], Q.exact(), rtol=1e-5)


def test_memory_mapped_data_gives_the_same(tmp_path):
    for index, array in enumerate(Q.data):
        np.save(tmp_path / f"{index}.npy", array)
    mapped = tuple(np.load(tmp_path / f"{index}.npy", mmap_mode="r") for index in range(2))
    np.testing.assert_allclose(Q.surface(data=mapped, batch_size=16)["loss"], Q.exact(), rtol=1e-5)


def test_state_is_passed_and_never_moved():
    result = Q.surface(lambda params, batch, state: state["gain"] * Q.loss(params, batch), state={"gain": 3.0})
    np.testing.assert_allclose(result["loss"], 3 * Q.exact(), rtol=1e-5)


def test_diverged_points_stay_what_they_are_and_are_counted(schedule):
    def loss(params, batch):
        return jnp.select([params < -0.5, params > 1.5], [jnp.nan, jnp.inf], params)

    with pytest.warns(ll.LosslandWarning, match="2 of 5 points"):
        result = ll.surface(loss, np.float32(0), np.zeros(3), (np.float32(1),), x=XS)
    np.testing.assert_array_equal(result["loss"], [np.nan, *XS[1:4], np.inf])
    assert (result["examples"] == 3).all()


def test_traces_do_not_grow_with_the_grid():
    def traces(points):
        calls = []
        Q.surface(
            lambda *both: calls.append(1) or Q.loss(*both), x=np.linspace(0, 1, points), devices=jax.devices()[:1]
        )
        return len(calls)

    assert traces(2) == traces(30) <= 2


def test_a_step_too_small_for_bfloat16_is_not_lost():
    params, step = jnp.ones((2, 2), jnp.bfloat16), jnp.ones((2, 2), jnp.bfloat16)
    result = ll.surface(lambda p, _: p.mean(), params, np.zeros(1), (step,), x=[0, 1e-4])
    assert float(result["loss"].diff("x")[0]) == pytest.approx(1e-4, rel=1e-2)
    with pytest.warns(ll.LosslandWarning, match="computes in bfloat16"):
        ll.surface(lambda p, _: p.astype(jnp.bfloat16).mean(), params, np.zeros(1), (step,), x=[0, 1e-4])


def test_float64_is_kept_in_every_worker(x64):
    result = ll.surface(lambda p, _: p.mean(), np.ones((2, 2)), np.zeros(1), (np.ones((2, 2)),), x=1e-12 * np.arange(6))
    np.testing.assert_allclose(result["loss"] - 1, 1e-12 * np.arange(6), atol=1e-15)


def test_leaves_that_are_not_floats_pass_through(key):
    params = Q.params | {"count": jnp.array(2), "key": key, "nothing": None, "name": "net", "f": jnp.square}
    directions = ll.random_directions(key, params)
    found = Q.surface(lambda p, b: p["f"](p["count"]) * Q.loss(p, b), params=params, directions=directions)
    plain = Q.surface(directions=tuple({"w": d["w"]} for d in directions))
    np.testing.assert_allclose(found["loss"], 4 * plain["loss"], rtol=1e-5)


def dropout(params, batch):
    return Q.loss(params, (batch[0] * jax.random.bernoulli(jax.random.key(0), 0.5, batch[0].shape), batch[1]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"directions": Q.directions[:1]}, r"\(dx, dy\)"),
        ({"directions": ({"w": np.zeros((3, 4))},) * 2}, r"direction x has w of shape \(3, 4\)"),
        ({"data": (Q.data[0], Q.data[1][1:])}, "share their first axis"),
        ({"data": iter([Q.data])}, "only once"),
        ({"data": lambda: iter([(np.random.default_rng().normal(size=(37, 4)), Q.data[1])])}, "augmentation"),
        ({"loss": dropout}, "dropout"),
        ({"loss": lambda p, b: b[0] @ p["w"]}, "one value per example"),
        ({"loss": lambda p, b: {"error": 0.0}}, 'without the key "loss"'),
        ({"loss": lambda p, b: Q.loss(p, b).sum()}, "mean rather than a sum"),
        ({"loss": lambda p, b: Q.loss(p, (b[0] - b[0].mean(0, keepdims=True), b[1]))}, "others in its batch"),
        ({"loss": dropout, "batch_size": 1}, "dropout"),
        ({"params": {"w": np.zeros((4, 3), int)}}, "moves w, which is not a real float"),
        ({"x": [0, np.nan]}, "finite"),
        ({"x": np.zeros(4000), "y": np.zeros(4000)}, "limit is 10,000,000"),
        ({"rtol": -0.1}, "rtol must be zero or positive"),
        ({"rtol": 0.1, "data": lambda: iter([Q.data])}, "random access"),
        ({"rtol": 0.1, "loss": lambda p, b: Q.loss(p, b).sum()}, "mean rather than a sum"),
    ],
)
def test_mistakes_are_refused_by_name(options, message):
    with pytest.raises(ll.LosslandError, match=message):
        Q.surface(**options)


def test_a_saved_result_loads_whole_and_says_how_it_was_made(tmp_path):
    result = Q.surface(notes={"seed": 3})
    ll.save(result, tmp_path / "s.nc")
    assert ll.load(tmp_path / "s.nc").identical(result)
    assert ll.settings(result)["seed"] == 3
    assert (result.attrs["format_version"], result.attrs["matmul_precision"]) == (1, "highest")
    np.testing.assert_array_equal(result["y"], YS)


def test_the_chosen_batch_size_follows_a_nets_width_and_not_its_depth(key):
    def chosen(depth, width):
        loss, data = ll.Objective(ll.nets.DeepMLP(4, 2, depth, width)), (np.ones((3, 4), "f"), np.zeros(3, int))
        params, state = jax.tree.map(lambda leaf: np.ones(leaf.shape, "f"), jax.eval_shape(loss.net.init, key))
        return ll.settings(ll.surface(loss, params, data, (params,), x=[-1], state=state))["batch_size"]

    assert chosen(56, 48) == chosen(4, 48) > chosen(4, 1024)
