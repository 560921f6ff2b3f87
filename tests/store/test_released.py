"""What release 0.1 gave, and the files that it left when it was interrupted."""

import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
import xarray as xr
from problems import Quadratic

import lossland as ll

FIXTURES = Path(__file__).parents[1] / "fixtures"
Q, LINE = Quadratic(size=600), np.linspace(-1, 1, 11)


def test_a_key_gives_the_same_directions():
    params = {"a": np.arange(6, dtype="f").reshape(2, 3), "b": np.ones(3, "f"), "c": np.ones((2, 2), "f")}
    dx, dy = ll.random_directions(jax.random.key(7), params)
    np.testing.assert_allclose(dx["a"], [[-2.747487, 3.213497, -3.024402], [-1.204706, 2.583299, 4.455670]], 1e-5)
    np.testing.assert_allclose(dy["c"], [[1.253003, 1.043583], [-0.655730, -0.954429]], 1e-5)


@pytest.mark.parametrize(("kind", "rtol"), [("exact", None), ("sampled", 0.05)])
def test_an_unfinished_surface_resumes_and_keeps_its_points(kind, rtol, tmp_path):
    out = shutil.copy(FIXTURES / f"unfinished_{kind}_v1.nc", tmp_path)
    before = ll.load(out)
    with pytest.raises(ll.LosslandError, match="changed: the loss function"):
        Q.surface(lambda p, b: 2 * Q.loss(p, b), x=LINE, y=LINE, rtol=rtol, out=out)
    result, done = Q.surface(x=LINE, y=LINE, rtol=rtol, out=out), before["examples"] > 0
    assert done.sum() == 30 and result["examples"].all() and set(result.dims) == {"x", "y"}
    for name in result.data_vars:
        xr.testing.assert_equal(result[name].where(done), before[name].where(done))
    error = np.abs(result["loss"] - Q.exact(LINE, LINE))
    assert (error <= 4 * result.get("loss_stderr", 0) + 1e-5 * result["loss"]).all()


def test_an_unfinished_training_run_resumes(key, tmp_path):
    out = shutil.copy(FIXTURES / "unfinished_training_v1.safetensors", tmp_path)
    loss, recipe = ll.Objective(ll.nets.DeepMLP(64, 10, 4, 8)), ll.Recipe(steps=20, optimiser="adam")
    arguments, before = (loss, ll.load_data("digits").train, recipe, key), ll.load_checkpoint(out)
    resumed, unbroken = ll.train(*arguments, snapshots=3, out=out), ll.train(*arguments, snapshots=3)
    np.testing.assert_array_equal(resumed.losses[:11], before.losses)
    np.testing.assert_allclose(resumed.losses, unbroken.losses, rtol=1e-3)
    assert [snapshot.step for snapshot in resumed.snapshots] == [0, 10, 20] and not resumed.optimiser
