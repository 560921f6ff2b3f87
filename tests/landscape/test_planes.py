import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr
from PIL import Image
from sklearn.decomposition import PCA

import lossland as ll

ONE = np.zeros(1)


def bowl(params, _):
    return jnp.sum(params["w"] ** 2 * jnp.arange(1, 7))


@pytest.fixture
def walk(rng):
    return [{"w": w} for w in np.cumsum(rng.normal(size=(8, 6)), axis=0).astype("f")]


def test_three_checkpoints_keep_their_distances_and_their_losses(walk):
    plane = ll.plane_through(walk[:3])
    for i, j in [(0, 1), (0, 2), (1, 2)]:
        apart = np.linalg.norm(walk[i]["w"] - walk[j]["w"])
        assert np.linalg.norm(plane.positions[i] - plane.positions[j]) == pytest.approx(apart, rel=1e-6)
    result = plane.surface(bowl, ONE, x=plane.positions[:, 0], y=plane.positions[:, 1])
    np.testing.assert_allclose(np.diag(result["loss"]), [bowl(one, ONE) for one in walk[:3]], rtol=1e-5)


def test_a_pca_plane_matches_scikit_learn_and_reports_the_true_loss(walk, tmp_path):
    offsets = np.array([one["w"] - walk[-1]["w"] for one in walk], float)
    pca, plane = PCA(2).fit(offsets), ll.pca_plane(walk)
    np.testing.assert_allclose(plane.explained, pca.explained_variance_ratio_, rtol=1e-5)
    np.testing.assert_allclose(np.abs(plane.positions), np.abs(offsets @ pca.components_.T), atol=1e-5)
    result = plane.surface(bowl, ONE, points=5)
    remainder = offsets - offsets @ pca.components_.T @ pca.components_
    np.testing.assert_allclose(result["path_distance"], np.linalg.norm(remainder, axis=1), atol=1e-5)
    np.testing.assert_allclose(result["path_loss"], [bowl(one, ONE) for one in walk], rtol=1e-5)
    assert f"{pca.explained_variance_ratio_[0]:.1%}" in ll.plot.contour(result).get_xlabel()
    ll.plot.animate(result, tmp_path / "path.gif")
    with Image.open(tmp_path / "path.gif") as movie:
        assert movie.n_frames == 8


def test_a_path_is_placed_rightly_on_directions_that_are_not_orthogonal():
    dx, dy = np.array([2.0, 0, 0]), np.array([1.0, 1, 0])
    plane = ll.project_path([3 * dx - 2 * dy + [0, 0, 5], np.zeros(3)], (dx, dy))
    np.testing.assert_allclose([*plane.positions[0], plane.distances[0]], [3, -2, 5], atol=1e-6)


def test_either_end_of_a_line_has_its_checkpoints_own_loss(checkpoint, schedule):
    run, data = ll.load_checkpoint(checkpoint), ll.load_data("digits").train
    _, models, states = zip(run.snapshots[0], run.snapshots[-1], strict=True)
    line = ll.plane_through(models, states)
    moved = line.surface(run.loss, data, x=[-3, 0, 1, 4])
    own = [ll.evaluate(run.loss, p, data, state=s)["loss"] for p, s in zip(models, states, strict=True)]
    np.testing.assert_allclose(moved["loss"][1:3], own, rtol=1e-4)
    assert np.isfinite(moved["loss"]).all() and ll.settings(moved)["statistics"] == "moved"

    fresh = line.surface(run.loss, data, x=[0.5], state=ll.recomputed(run.loss.calibrate, data))
    middle = jax.tree.map(lambda a, b: (a + b) / 2, *models)
    live = run.net.forward(middle, run.loss.prepare(data[0]), mode="train").output
    assert fresh["loss"].item() == pytest.approx(float(run.loss.score(live, data[1])["loss"].mean()), rel=1e-4)
    assert ll.settings(fresh)["statistics"] == "recomputed"


def test_statistics_inside_params_move_but_never_below_zero():
    models = [{"w": np.float32([w]), "batch_stats": {"var": np.float32([v])}} for w, v in [(0, 3), (1, 1)]]
    result = ll.plane_through(models).surface(lambda p, _: p["batch_stats"]["var"][0], ONE, x=[0, 0.5, 1, 5])
    np.testing.assert_allclose(result["loss"], [3, 2, 1, 1])
    assert ll.settings(result)["statistics"] == "moved"


def test_the_default_line_meets_both_models_and_takes_a_given_state(walk):
    for state in (2.0, ll.recomputed(lambda _, batch: batch.sum(), np.ones(2))):
        result = ll.plane_through(walk[:2]).surface(lambda p, b, s: s * bowl(p, b), ONE, state=state)
        own = [2 * bowl(one, ONE) for one in walk[:2]]
        np.testing.assert_allclose([result["loss"].sel(x=[0, 1]), result["path_loss"]], [own, own], rtol=1e-5)
        assert ll.measures.loss_barrier(result) == 0


def test_planes_that_do_not_exist_are_refused(walk):
    a, b = walk[:2]
    between = {"w": 0.3 * a["w"] + 0.7 * b["w"]}
    for build, models, message in [
        (ll.plane_through, [a, {"w": np.zeros(5)}], r"checkpoint 2 has w of shape \(5,\)"),
        (ll.plane_through, [a, a], "are the same"),
        (ll.plane_through, [a, b, between], "lie on a line"),
        (ll.pca_plane, [a], "three or more snapshots; got 1"),
        (ll.pca_plane, [a, between, b], "lie on a line"),
    ]:
        with pytest.raises(ll.LosslandError, match=message):
            build(models)


def test_a_barrier_is_the_rise_above_the_chord():
    x = np.linspace(-1, 2, 13)
    curve = xr.Dataset({"loss": ("x", 5 * x + 8 * x * (1 - x) + 99 * (x > 1))}, {"x": x})
    assert ll.measures.loss_barrier(curve) == pytest.approx(2)
    with pytest.raises(ll.LosslandError, match="on the grid"):
        ll.measures.loss_barrier(curve, end=0.9)


def test_the_spread_over_directions_uses_a_new_direction_each_draw(key):
    rise = {"rise": lambda result: result["loss"].item()}
    found = ll.measures.over_directions(rise, lambda w, _: w[0, 0], np.ones((4, 4)), ONE, key=key, draws=4, x=[1])
    assert len(set(found["rise"].values)) == 4
