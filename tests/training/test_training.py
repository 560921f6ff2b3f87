import dataclasses
from functools import partial

import jax
import numpy as np
import pytest
from sklearn.linear_model import LinearRegression, LogisticRegression

import lossland as ll
from lossland.nets import MLP, Block, ConvNet, DeepMLP
from lossland.training import order as orders
from lossland.training import steps
from lossland.training.recipes import crop_and_flip

FULL_BATCH = ll.Recipe(steps=600, batch_size=200, learning_rate=0.2, weight_decay=0.0, clip=None)


@pytest.fixture
def points(rng):
    x = rng.normal(size=(200, 3)).astype("f")
    return x, (x @ [1.0, -2, 0.5] + 0.3 + rng.logistic(size=200)).astype("f")


def test_a_linear_unit_trains_to_linear_regression(points, key):
    x, y = points
    (layer,) = ll.train(ll.Objective(MLP((3, 1)), "squared_error"), (x, y[:, None]), FULL_BATCH, key).params
    fit = LinearRegression().fit(x, y)
    np.testing.assert_allclose([*layer.weight[:, 0], *layer.bias], [*fit.coef_, fit.intercept_], atol=1e-4)


def test_a_sigmoid_unit_trains_to_logistic_regression(points, key):
    x, labels = points[0], (points[1] > 0).astype(int)
    params = ll.train(ll.Objective(MLP((3, 1))), (x, labels), FULL_BATCH, key).params
    # Heavy weights leave the penalty nothing to say, whatever this version calls its parameter.
    fit = LogisticRegression(tol=1e-10).fit(x.astype(float), labels, sample_weight=np.full(200, 1e12))
    unit = MLP((3, 1), output_activation="sigmoid")
    np.testing.assert_allclose(unit.apply(params, x)[:, 0], fit.predict_proba(x)[:, 1], atol=1e-3)


def test_weight_decay_trains_to_ridge_regression(points, key):
    x, y = points
    recipe = dataclasses.replace(FULL_BATCH, weight_decay=0.5)
    (layer,) = ll.train(ll.Objective(MLP((3, 1)), "squared_error"), (x, y[:, None]), recipe, key).params
    a = np.c_[x, np.ones(200)]
    ridge = np.linalg.solve(a.T @ a / 200 + 0.25 * np.eye(4), a.T @ y / 200)
    np.testing.assert_allclose([*layer.weight[:, 0], *layer.bias], ridge, atol=1e-4)


def test_schedules():
    step = ll.Recipe(steps=300, schedule="step")
    np.testing.assert_allclose([step.rate(s) for s in (0, 149, 150, 225, 299)], [0.1, 0.1, 0.01, 1e-3, 1e-4], 1e-5)
    np.testing.assert_allclose(ll.Recipe(steps=100).rate(50), 0.05, 1e-5)
    np.testing.assert_allclose(ll.Recipe(steps=100, warmup=0.1, schedule="constant").rate(4), 0.05, 1e-5)


def test_no_example_is_dropped_from_an_epoch(key):
    epochs = orders.Order(10, 4, 5).window_at(key, 0).reshape(2, 10)
    assert (np.sort(epochs) == np.arange(10)).all() and (epochs[0] != epochs[1]).any()


def test_the_order_is_one_shuffle_after_another_at_any_step_and_takes_no_memory_for_the_rest(key, monkeypatch):
    monkeypatch.setattr(orders, "_WINDOW", 1)
    whole = np.concatenate([jax.random.permutation(one, 11) for one in jax.random.split(key, 30)]).reshape(-1, 3)
    for step in (0, 13, 14, 15, 50):
        ahead = orders.Order(11, 3, 2 * 10**9).window_at(key, step)
        assert 1 <= len(ahead) <= 14
        np.testing.assert_array_equal(ahead, whole[step : step + len(ahead)])


def test_a_traced_run_crosses_windows_as_a_plain_one_does(key, monkeypatch):
    monkeypatch.setattr(orders, "_WINDOW", 1)
    data = tuple(array[:13] for array in ll.load_data("digits").train)
    loss, recipe = ll.Objective(ll.nets.MLP((64, 10))).standardised(data[0]), ll.Recipe(steps=4e1, batch_size=5)
    traced = jax.jit(lambda key: ll.train(loss, data, recipe, key).losses)(key)
    np.testing.assert_allclose(traced, ll.train(loss, data, recipe, key).losses, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("make", [lambda: ll.Recipe(steps=1.5), lambda: ll.nets.DeepMLP(2, 2, 4, 1e1)])
def test_a_count_that_is_no_whole_number_is_refused(make):
    with pytest.raises(ll.LosslandError, match="must be a whole number"):
        make()


def test_augmentation_gives_every_shift_and_flip_and_nothing_else(key):
    image = np.arange(1, 65, dtype=np.uint8).reshape(8, 8)
    padded = np.pad(image, 1)
    allowed = {
        padded[i : i + 8, j : j + 8][:, ::flip].tobytes() for i in range(3) for j in range(3) for flip in (1, -1)
    }
    assert {
        crop.tobytes() for crop in np.asarray(crop_and_flip(key, np.tile(image[..., None], (400, 1, 1, 1))))
    } == allowed


def test_a_conv_net_learns_digits_and_its_checkpoint_holds_everything(key, tmp_path):
    data = ll.load_data("digits")
    loss = ll.Objective(ConvNet(1, 10, 8, 6, Block("projection"))).standardised(data.train[0])
    run = ll.train(loss, data.train, ll.Recipe(steps=150, batch_size=64), key, snapshots=3)
    # A transposed view is what safetensors would scramble.
    run = dataclasses.replace(run, params=jax.tree.map(np.asfortranarray, run.params))
    ll.save_checkpoint(run, tmp_path / "c.safetensors")
    loaded = ll.load_checkpoint(tmp_path / "c.safetensors")
    assert loaded.loss == loss and [snapshot.step for snapshot in loaded.snapshots] == [0, 75, 150]
    jax.tree.map(np.testing.assert_array_equal, (loaded.params, loaded.snapshots), (run.params, run.snapshots))
    assert ll.evaluate(loaded.loss, loaded.params, data.test, state=loaded.state)["accuracy"] > 0.9


def test_the_first_snapshot_has_the_statistics_of_its_weights(key):
    data, loss = ll.load_data("digits").train, ll.Objective(DeepMLP(64, 10, 4, 8))
    run = ll.train(loss, data, ll.Recipe(steps=2, batch_size=len(data[1])), key, snapshots=2)
    _, params, state = run.snapshots[0]
    assert ll.evaluate(loss, params, data, state=state)["loss"] == pytest.approx(run.losses[0], rel=1e-4)


def test_a_run_at_a_lesser_depth_gives_the_net_of_that_depth(key):
    data, recipe = ll.load_data("digits").train, ll.Recipe(steps=5)

    def final_loss(depth, stack=8):
        run = ll.train(ll.Objective(DeepMLP(64, 10, stack, 8)), data, recipe, key, depth=depth)
        return run.loss(run.params, data, run.state)["loss"].mean()

    np.testing.assert_allclose([final_loss(4), jax.jit(final_loss)(4)], final_loss(None, stack=4), rtol=1e-4)
    with pytest.raises(ll.LosslandError, match="only a DeepMLP takes depth"):
        ll.train(ll.Objective(MLP((64, 10))), data, recipe, key, depth=4)


def test_a_name_that_could_not_be_loaded_again_is_refused(points, key, tmp_path):
    with pytest.raises(ll.LosslandError, match="that ending is PyTorch's"):
        ll.train(ll.Objective(MLP((3, 1)), "squared_error"), points, FULL_BATCH, key, out=tmp_path / "run.pt")


def test_interrupted_training_resumes_to_the_same_weights(key, tmp_path, monkeypatch, schedule):
    data, out = ll.load_data("digits").train, tmp_path / "c.safetensors"
    arguments = (ll.Objective(DeepMLP(64, 10, 4, 8)), data, ll.Recipe(steps=20, optimiser="adam", augment=True), key)
    unbroken, compiled, firsts = ll.train(*arguments, snapshots=5), steps.compiled_steps, []

    def interrupted_once(real_steps, *given):
        firsts.append(int(given[-1]))
        if len(firsts) == 5:
            raise KeyboardInterrupt
        return real_steps(*given)

    monkeypatch.setattr(steps, "compiled_steps", lambda *run: partial(interrupted_once, compiled(*run)))
    with pytest.raises(KeyboardInterrupt):
        ll.train(*arguments, snapshots=5, out=out)
    resumed = ll.train(*arguments, snapshots=5, out=out)
    # Calls end at the snapshots. Only the one that was under way is made again.
    assert firsts == [0, 1, 5, 10, 15, 10, 15]
    parts = [(run.params, run.state, run.losses, run.snapshots) for run in (resumed, unbroken)]
    jax.tree.map(np.testing.assert_array_equal, *parts)
    with pytest.raises(ll.LosslandError, match="changed: seed"):
        ll.train(*arguments[:3], jax.random.key(1), snapshots=5, out=out)
