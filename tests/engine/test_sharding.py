"""Weights that are split over a mesh give what whole ones give, and stay split."""

from contextlib import nullcontext

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import lossland as ll
from lossland.curvature import basis

RNG = np.random.default_rng(0)
X = RNG.normal(size=(50, 12)).astype("f")
WHOLE = {name: RNG.normal(size=shape).astype("f") / 3 for name, shape in {"up": (12, 16), "down": (16, 3)}.items()}
WHOLE["bias"] = np.ones(3, "f")
SPECS = {"up": P(None, "model"), "down": P("model", None), "bias": P()}
GRID = {"x": [-1, 0, 0.5], "y": [0, 1]}


def plain_loss(params, x):
    return jnp.sum((jnp.tanh(x @ params["up"]) @ params["down"] + params["bias"][None]) ** 2, 1)


@pytest.fixture(params=["Auto", "Explicit", "Explicit and set"])
def model(request):
    """A loss that names the mesh, and its sharded weights."""
    kind = AxisType.Auto if request.param == "Auto" else AxisType.Explicit
    mesh = jax.make_mesh((2,), ("model",), (kind,), devices=jax.devices("cpu")[:2])
    params = {name: jax.device_put(array, NamedSharding(mesh, SPECS[name])) for name, array in WHOLE.items()}

    def loss(params, x):
        hidden = jnp.tanh(x @ params["up"])
        if kind == AxisType.Auto:
            output = jax.lax.with_sharding_constraint(hidden, NamedSharding(mesh, SPECS["up"])) @ params["down"]
        else:
            output = jnp.dot(hidden, params["down"], out_sharding=NamedSharding(mesh, P()))
        return jnp.sum((output + params["bias"][None]) ** 2, 1)

    with jax.set_mesh(mesh) if "set" in request.param else nullcontext():
        yield loss, params


def assert_laid_out_like(tree, params):
    for name, weight in params.items():
        assert tree[name].sharding.is_equivalent_to(weight.sharding, weight.ndim), name


@pytest.fixture(scope="module")
def whole():
    key = jax.random.key(0)
    directions = jax.device_get(ll.random_directions(key, WHOLE))
    flat, unravel = ravel_pytree(WHOLE)
    hessian = np.asarray(jax.jit(jax.hessian(lambda v: plain_loss(unravel(v), X).mean()))(flat))
    return directions, ll.surface(plain_loss, WHOLE, X, directions, **GRID)["loss"], np.linalg.eigvalsh(hessian)


def test_directions_surfaces_and_planes(whole, model, key, schedule, tmp_path):
    (loss, params), (same_key, expected, _) = model, whole
    directions = ll.random_directions(key, params)
    for direction, unsharded in zip(directions, same_key, strict=True):
        assert_laid_out_like(direction, params)
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-5), direction, unsharded)
    for given, rtol in [(directions, None), (same_key, 0)]:
        found = ll.surface(loss, params, X, given, **GRID, rtol=rtol, batch_size=16, out=tmp_path / f"{rtol}.nc")
        np.testing.assert_allclose(found["loss"], expected, rtol=1e-5)
    other = jax.tree.map(jnp.add, params, directions[1])
    line = ll.plane_through([params, other])
    assert_laid_out_like(line.directions[0], params)
    found = line.surface(loss, X, x=[0, 1])
    np.testing.assert_allclose([found["loss"], found["path_loss"]], [expected.sel(x=0)] * 2, rtol=1e-5)


def test_spectra_and_maps(whole, model, key, monkeypatch):
    (loss, params), rising, layouts, mix = model, whole[2], [], basis.Basis.mix

    def watched(self, mixtures):
        mix(self, mixtures)
        layouts.append([stack.sharding.shard_shape(stack.shape)[1:] for stack in self._rows])

    monkeypatch.setattr(basis.Basis, "mix", watched)
    monkeypatch.setattr("lossland.curvature.lanczos._SMALL_BASIS_BYTES", 0)
    found = ll.spectrum(loss, params, X, key=key, k=1, trace_probes=8, density_probes=1)
    np.testing.assert_allclose([found["smallest"][0], found["largest"][0]], rising[[0, -1]], rtol=1e-3)
    assert abs(found["trace"] - rising.sum()) < 4 * found["trace_stderr"]
    assert layouts and all(layout == [(3,), (8, 3), (12, 8)] for layout in layouts)
    directions = ll.eigen_directions(found, params)
    assert_laid_out_like(directions[0], params)
    ratio = ll.curvature_map(loss, params, X, directions, key=key, x=[0, 0.01])["ratio"]
    assert ratio[0] == pytest.approx(-rising[0] / rising[-1], rel=2e-3)


def test_gradients_and_sweeps(model):
    loss, params = model

    def gradient(loss, params):
        return jax.jit(jax.grad(lambda p: loss(p, X).mean()))(params)

    def measures(loss, params):
        return (
            ll.gradient_norms(gradient(loss, params)),
            ll.input_gradients(lambda x: loss(params, x[None])[0], X),
            ll.sweep(lambda gain: loss(params, gain * X).mean(), {"gain": [1.0, 2, 3]})["value"].values,
            # A sharded model that the loss only closes over.
            ll.evaluate(lambda gain, x: loss(params, gain * x), 2.0, X),
        )

    found, expected = measures(loss, params), measures(plain_loss, WHOLE)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-6), found, expected)


def test_other_devices_than_the_meshs_are_refused(model):
    with pytest.raises(ll.LosslandError, match="runs on the devices of its mesh"):
        ll.evaluate(*model, X, devices=jax.devices()[:1])
