import itertools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from problems import EXTREMES_ONLY, ONE, li_flags, planted
from scipy import stats

import lossland as ll
from lossland.nets import MLP


@pytest.mark.parametrize(
    "eigenvalues",
    [
        [5, 5, 5, 4, 3, *np.linspace(-1, 2, 290), -2, -3, -3],
        [9, 1, *[0] * 300],
        [-1, -2, -7, *[0] * 300],
        [2, *[1] * 300],
        [0] * 250,
        [3, -1, 3],
    ],
    ids=["repeated", "low rank", "negative", "one outlier", "zero", "tiny"],
)
@pytest.mark.parametrize("probes", [{}, EXTREMES_ONLY], ids=["all", "extremes"])
def test_planted_spectra_are_found_with_multiplicity(eigenvalues, probes, key):
    result, rising = ll.spectrum(*planted(eigenvalues), key=key, k=3, **probes), np.sort(eigenvalues)
    np.testing.assert_allclose(result["largest"], rising[::-1][:3], rtol=1e-3, atol=1e-5)
    np.testing.assert_allclose(result["smallest"], rising[:3], rtol=1e-3, atol=1e-5)
    assert result["largest_converged"].all() and result["smallest_converged"].all()
    if not probes:
        assert abs(result["trace"] - rising.sum()) <= 4 * result["trace_stderr"] + 1e-3
        assert stats.wasserstein_distance(result["nodes"], rising, result["weights"]) <= 0.02 * np.ptp(rising)
        assert result["density"].integrate("eigenvalue") == pytest.approx(1, abs=1e-3)


@pytest.fixture(scope="module")
def small():
    rng, net = np.random.default_rng(0), MLP((8, 16, 6), "tanh")
    data, params = (rng.normal(size=(37, 8)), rng.integers(6, size=37)), net.init(jax.random.key(0))[0]
    loss, (flat, unravel) = ll.Objective(net), ravel_pytree(params)
    dense = jax.jit(jax.hessian(lambda flat: loss(unravel(flat), data)["loss"].mean()))
    return loss, params, data, lambda at=params: np.asarray(dense(ravel_pytree(at)[0]), float), flat


@pytest.fixture(params=[1, 2], ids=["activations kept", "activations recomputed"])
def devices(request):
    return jax.devices()[: request.param]


@pytest.mark.parametrize("batch_size", [None, 5])
def test_a_small_net_agrees_with_its_dense_hessian_at_any_batch_size(small, batch_size, devices, key, tmp_path):
    *problem, dense, _ = small
    ll.save(ll.spectrum(*problem, key=key, batch_size=batch_size, devices=devices), tmp_path / "s.nc")
    result, rising = ll.load(tmp_path / "s.nc"), np.linalg.eigvalsh(dense())
    np.testing.assert_allclose([result["largest"], result["smallest"]], [rising[::-1][:3], rising[:3]], rtol=1e-3)
    vectors = result["largest_vector"].values
    residuals = np.linalg.norm(vectors @ dense() - result["largest"].values[:, None] * vectors, axis=1)
    np.testing.assert_allclose(result["largest_residual"], residuals, atol=1e-5)
    assert abs(result["trace"] - rising.sum()) < 4 * result["trace_stderr"]
    # Hutchinson's variance for one probe, before the known pairs are taken out.
    assert result["trace_stderr"] < 1.5 * np.sqrt(2 * np.sum(rising**2) / 32)
    assert stats.wasserstein_distance(result["nodes"], rising, result["weights"]) < 0.01 * np.ptp(rising)


def test_loops_branches_and_custom_derivatives_have_their_hessians(devices, key, rng, schedule):
    cube = jax.custom_vjp(lambda w: w**3)
    cube.defvjp(lambda w: (w**3, w), lambda w, g: (3 * w**2 * g,))

    def loss(w, x):
        step = jax.checkpoint(lambda total, _: (total + jax.lax.cond(w[0] > 0, cube, jnp.sin, w), None))
        return x @ jax.lax.scan(step, jnp.zeros(3), length=2)[0]

    w, x = np.float32([1, -2, 3]), rng.uniform(size=(7, 3))
    result = ll.spectrum(loss, w, x, key=key, batch_size=3, devices=devices)
    np.testing.assert_allclose(result["smallest"], np.sort(12 * w * x.mean(0)), rtol=1e-5)


def test_a_loss_that_is_not_finite_has_no_spectrum(devices, key):
    with pytest.raises(ll.LosslandError, match="NaN or infinite"):
        ll.spectrum(lambda w, x: w @ w + jnp.log(x), np.ones(2), np.arange(4.0), key=key, devices=devices)


def test_a_subset_is_the_block_of_the_hessian_and_its_eigenvectors_are_directions(small, key):
    loss, params, data, dense, _ = small
    result = ll.spectrum(loss, params, data, key=key, k=1, select="1/weight", **EXTREMES_ONLY)
    top = np.linalg.eigvalsh(dense()[144:240, 144:240])[-1]
    assert result["largest"].item() == pytest.approx(top, rel=1e-3)
    curve = ll.surface(loss, params, data, ll.eigen_directions(result, params), x=[-0.05, 0, 0.05])["loss"].values
    assert curve @ [1, -2, 1] / 0.05**2 == pytest.approx(top, rel=1e-2)


def test_unused_parameters_add_zeros_and_statistics_add_nothing(key):
    params = {"w": jnp.ones(2), "unused": jnp.ones(500), "count": jnp.array(1), "batch_stats": {"var": jnp.ones(1)}}
    result = ll.spectrum(lambda p, _: p["w"] @ p["w"] + 9 * p["batch_stats"]["var"][0] ** 2, params, ONE, key=key)
    np.testing.assert_allclose([*result["largest"], *result["smallest"]], [2, 2, 0, 0, 0, 0], atol=1e-5)
    assert result.sizes["parameter"] == 502


def test_an_unconverged_value_is_never_shown_as_converged(key):
    loss, params, data = planted(np.linspace(1, 2, 300))
    with pytest.warns(ll.LosslandWarning, match="did not converge"):
        result = ll.spectrum(loss, params, data, key=key, max_products=18, **EXTREMES_ONLY)
    assert not result["largest_converged"].any()
    assert [text.get_text() for text in ll.plot.spectrum(result).get_legend().get_texts()] == ["not converged"]
    with pytest.raises(ll.LosslandError, match="not all converged"):
        ll.eigen_directions(result, params)


@pytest.mark.parametrize("size", [100, 1000])
def test_a_huge_eigenvalue_does_not_excuse_the_small_ones(size, key):
    diagonal = np.r_[1e5, np.linspace(-1, 1, size)]
    result = ll.spectrum(lambda w, _: w**2 @ diagonal / 2, np.ones(size + 1), ONE, key=key, k=1)
    assert result["smallest"].item() == pytest.approx(-1, rel=1e-3)


@pytest.mark.parametrize("seed", range(4))
def test_a_warm_start_finds_an_eigenvalue_that_overtakes_the_last(seed):
    params, bulk = (
        {"at": np.float32(0), "w": np.zeros(100_000, "f")},
        jnp.linspace(-0.5, 0.5, 100_000).at[:2].set(np.float32([1, -1])),
    )
    direction, xs = {"at": np.float32(1), "w": params["w"]}, np.linspace(0.9, 1.3, 5)
    result = ll.curvature_map(
        lambda p, _: p["w"] ** 2 @ bulk.at[2].set(p["at"]) / 2,
        params,
        ONE,
        (direction,),
        key=jax.random.key(seed),
        x=xs,
        select="w",
    )
    np.testing.assert_allclose(result["largest"], np.maximum(xs, 1), rtol=1e-3)


def test_a_loss_that_is_not_deterministic_is_refused_by_name(key, rng):
    x, calls = rng.normal(size=(12, 3)), itertools.count()

    def shuffled():
        return iter(np.split(rng.permutation(x), 3))

    cases = {
        "dropout": (lambda w, x: (x * jax.random.bernoulli(key, 0.5, x.shape) @ w) ** 2, x),
        "new random numbers": (lambda w, x: (x @ (w + jax.random.normal(jax.random.key(next(calls)), (3,)))) ** 2, x),
        "augmentation": (lambda w, x: (x @ w) ** 2, lambda: iter([x + rng.normal()])),
        "shuffled": (lambda w, x: jnp.var(x @ w), shuffled),
    }
    for cause, (loss, data) in cases.items():
        with pytest.raises(ll.LosslandError, match=f"not deterministic.*{cause}"):
            ll.spectrum(loss, np.ones(3), data, key=key)
    harmless = ll.spectrum(lambda w, x: (x @ w) ** 2, np.ones(3), shuffled, key=key)
    np.testing.assert_allclose(harmless["smallest"], np.linalg.eigvalsh(2 * x.T @ x / 12), rtol=1e-4)


def test_a_curvature_map_matches_dense_hessians_starts_warm_and_resumes(small, devices, key, tmp_path):
    loss, params, data, dense, _ = small
    dx, dy = directions = ll.random_directions(key, params)
    grid = {"x": [0, 0.02, 0.04], "y": [-0.01, 0.01], "key": key, "out": tmp_path / "map.nc", "devices": devices}
    result = ll.curvature_map(loss, params, data, directions, **grid)
    for x, y in itertools.product(grid["x"], grid["y"]):
        rising = np.linalg.eigvalsh(dense(jax.tree.map(lambda p, a, b, x=x, y=y: p + x * a + y * b, params, dx, dy)))
        assert result["ratio"].sel(x=x, y=y) == pytest.approx(abs(rising[0] / rising[-1]), rel=2e-3)
    assert result["products"].values.flat[1:].mean() < result["products"][0, 0]
    unfinished = result.copy(deep=True)
    unfinished["examples"][1, 0], unfinished["ratio"][1, 0], unfinished["products"][0, 0] = 0, np.nan, -1
    ll.save(unfinished, grid["out"])
    resumed = ll.curvature_map(loss, params, data, directions, **grid)
    np.testing.assert_allclose(resumed["ratio"], result["ratio"], rtol=2e-3)
    assert resumed["products"][0, 0] == -1
    with pytest.raises(ll.LosslandError, match="changed: the loss function"):
        ll.curvature_map(lambda p, batch: 2 * loss(p, batch)["loss"], params, data, directions, **grid)


def test_the_command_line_takes_the_filter_weights_and_continues_its_own_file(cli, refused, checkpoint):
    line = "spectrum --data digits --examples 64 --k 1 --trace-probes 2 --density-probes 1 --out h.nc --checkpoint"
    cli(line, checkpoint)
    result = ll.load("h.nc")
    cli(line, checkpoint)
    assert ll.load("h.nc").identical(result)
    assert "changed: ends" in refused(line, checkpoint, "--ends", "largest")
    assert result.sizes["parameter"] == 64 * 12 + 2 * 12 * 12 + 12 * 10
    cli("plot h.nc")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["resnet56", "resnet56_noshort"])
def test_li_et_als_nets_have_pytorchs_eigenvalues(cli, reference, name):
    cli(
        "spectrum --examples 128 --k 1 --tol 1e-2 --trace-probes 0 --density-probes 0 --out h.nc",
        *li_flags(reference, name),
    )
    expected = json.loads((reference / "li2018/expected.json").read_text())[name]["hessian_first_128"]
    result = ll.load("h.nc")
    assert result["largest"].item() == pytest.approx(expected["largest"][0], rel=0.01)
    assert result["smallest"].item() == pytest.approx(expected["smallest"], rel=0.01)
