"""The search in little memory, and spectra that are saved as they go."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr
from problems import EXTREMES_ONLY, ONE, planted

import lossland as ll
from lossland.curvature import basis, hessians, lanczos
from lossland.engine import memory
from lossland.store import journal


@pytest.mark.parametrize("ends", ["both", "largest", "smallest"])
@pytest.mark.parametrize("k", [1, 3])
def test_the_least_basis_finds_repeated_eigenvalues_too(k, ends, key, monkeypatch):
    monkeypatch.setattr(lanczos, "_SMALL_BASIS_BYTES", 0)
    monkeypatch.setattr(basis, "_MIXED_AT_ONCE", 1000)
    rising = np.array([-3, -3, -2, *np.linspace(-1, 2, 290), 3, 4, 5, 5, 5])
    result = ll.spectrum(*planted(rising), key=key, k=k, ends=ends, **EXTREMES_ONLY)
    for end, expected in {"largest": rising[::-1][:k], "smallest": rising[:k]}.items():
        if ends in ("both", end):
            np.testing.assert_allclose(result[end], expected, rtol=1e-3)
            assert result[f"{end}_converged"].all()


@pytest.mark.parametrize("scale", [1e-25, 1e30])
def test_eigenvalues_whose_squares_leave_float32_are_found(scale, key):
    diagonal = scale * np.r_[3, np.linspace(-1, 1, 300), -2]
    result = ll.spectrum(lambda w, _: w**2 @ diagonal / 2, np.ones(302), ONE, key=key, k=1, **EXTREMES_ONLY)
    np.testing.assert_allclose([result["largest"], result["smallest"]], [[3 * scale], [-2 * scale]], rtol=1e-3)


@pytest.mark.parametrize("wide", [False, True])
def test_vectors_are_float32_unless_the_weights_are_float64(wide, key, x64):
    dtype, diagonal = np.float64 if wide else np.float32, np.r_[2, np.linspace(0, 1, 299)]
    options = {"key": key, "k": 1, "ends": "largest", "tol": 1e-10 if wide else 1e-4, **EXTREMES_ONLY}
    result = ll.spectrum(lambda w, _: w**2 @ diagonal / 2, np.ones(300, dtype), ONE, **options)
    assert result["largest_vector"].dtype == dtype
    assert result["largest"].item() == pytest.approx(2, rel=1e-12 if wide else 1e-5)


def test_a_search_that_cannot_fit_says_so_before_it_starts(key, monkeypatch):
    monkeypatch.setattr(lanczos, "_SMALL_BASIS_BYTES", 0)
    monkeypatch.setattr(memory, "free_bytes", lambda _: 12 * 2**20)
    diagonal = jnp.ones(2**18).at[0].set(3)
    problem = (lambda w, _: w**2 @ diagonal / 2), np.ones(2**18, "f"), ONE
    with monkeypatch.context() as patch:
        patch.delattr(hessians.Hessian, "at")
        with pytest.raises(ll.LosslandError, match=r'need 0.03\d+ GiB.*k=1 with ends="largest" needs 0.009'):
            ll.spectrum(*problem, key=key)
    assert ll.spectrum(*problem, key=key, k=1, ends="largest", **EXTREMES_ONLY)["largest"] == pytest.approx(3)


@pytest.mark.parametrize("stop_at", [12, -100, -30], ids=["search", "trace", "density"])
def test_an_interrupted_spectrum_resumes(stop_at, key, tmp_path, monkeypatch):
    rising, made, at = np.r_[-2, np.linspace(-1, 1, 300), 3], [], hessians.Hessian.at
    problem, options = planted(rising), {"key": key, "k": 1, "density_probes": 2, "out": tmp_path / "h.nc"}
    unbroken = ll.spectrum(*problem, **(options | {"out": None}))
    stop_at %= unbroken.attrs["products"]

    def interrupted_once(product, vector):
        made.append(1)
        if len(made) == stop_at:
            raise KeyboardInterrupt
        return product(vector)

    monkeypatch.setattr(hessians.Hessian, "at", lambda *given: partial(interrupted_once, at(*given)))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(journal, "SECONDS_BETWEEN_SAVES", 0 if stop_at == 12 else 1000)
        ll.spectrum(*problem, **options)
    saved = ll.load(options["out"])
    assert saved.attrs["products"] > max(stop_at - 42, 0) and "density" not in saved
    assert "unfinished" in ll.plot.spectrum(saved).get_title()
    resumed = ll.spectrum(*problem, **options)
    # One more product checks the loss.
    assert len(made) - stop_at - 1 == resumed.attrs["products"] - saved.attrs["products"] < unbroken.attrs["products"]
    for name in ("largest", "smallest", "trace", "density"):
        np.testing.assert_allclose(resumed[name], unbroken[name], rtol=2e-3)
    xr.testing.assert_identical(ll.spectrum(*problem, **options), resumed)
    for change, named in [({"k": 2}, "k"), ({"key": jax.random.key(1)}, "key")]:
        with pytest.raises(ll.LosslandError, match=f"changed: {named}"):
            ll.spectrum(*problem, **(options | change))
    with pytest.raises(ll.LosslandError, match="changed: the loss function"):
        ll.spectrum(*planted(1.01 * rising), **options)


def test_a_loss_that_needs_all_its_data_in_one_batch_can_be_saved(key, rng, tmp_path):
    mixing, x = rng.normal(size=(40, 40)), rng.normal(size=(40, 3))
    options = {"key": key, "batch_size": 40, "out": tmp_path / "h.nc"}
    found = ll.spectrum(lambda w, x: jnp.mean((mixing @ (x[jnp.argsort(x[:, 0])] @ w)) ** 2), np.ones(3), x, **options)
    features = mixing @ x[np.argsort(x[:, 0])]
    np.testing.assert_allclose(found["smallest"], np.linalg.eigvalsh(features.T @ features / 20), rtol=1e-4)
