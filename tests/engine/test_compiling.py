"""A second call compiles nothing, sees every change, and holds on to nothing of the user's."""

import gc
import os
import subprocess
import sys
import weakref
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from problems import XS, Quadratic

import lossland as ll
from lossland.engine import compiling

Q = Quadratic(size=600)
TOP = {"key": jax.random.key(0), "k": 1, "ends": "largest", "trace_probes": 0, "density_probes": 0}
ONE_DEVICE = {"devices": jax.devices()[:1]}


def loss(params, batch):
    return Q.loss(params, (jax.nn.relu(batch[0]), batch[1]))


INSTRUMENTS = {
    "evaluate": lambda p: ll.evaluate(loss, p, Q.data, **ONE_DEVICE),
    "exact": lambda p: Q.surface(loss, params=p, **ONE_DEVICE),
    "sampled": lambda p: Q.surface(loss, params=p, rtol=0.1, **ONE_DEVICE),
    "recomputed": lambda p: Q.surface(
        lambda p, b, s: s * loss(p, b), params=p, state=ll.recomputed(lambda p, b: p["w"].sum() * b, 2.0), **ONE_DEVICE
    ),
    "plane": lambda p: ll.plane_through([p, Q.directions[0]]).surface(loss, Q.data, x=XS, **ONE_DEVICE),
    "spectrum": lambda p: ll.spectrum(loss, p, Q.data, **TOP, **ONE_DEVICE),
    "map": lambda p: ll.curvature_map(loss, p, Q.data, Q.directions[:1], x=[0, 1], key=TOP["key"], **ONE_DEVICE),
    "input gradients": lambda p: ll.input_gradients(lambda x: jnp.tanh(x @ p["w"]).sum(), Q.data[0]),
    "sweep": lambda p: ll.sweep(lambda gain: jnp.sum(gain * jnp.asarray(p["w"])), {"gain": [1.0, 2, 3]}),
}


@pytest.fixture(scope="module")
def compilations():
    seen = []

    def listen(name, *_, **__):
        if "backend_compile" in name:
            seen.append(name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.mark.parametrize("instrument", INSTRUMENTS)
def test_a_second_call_with_new_weights_compiles_nothing(instrument, compilations):
    compiling.forget_all()
    compilations.clear()
    INSTRUMENTS[instrument](Q.params)
    assert compilations
    before = len(compilations)
    INSTRUMENTS[instrument]({"w": 2 * Q.params["w"]})
    assert len(compilations) == before


def curvature(loss, at=1.0):
    return ll.spectrum(loss, np.float32([at]), np.zeros(1), **TOP)["largest"].item()


@pytest.mark.parametrize("kind", [float, np.float32, lambda v: np.full(40, v / 40), lambda v: jnp.full(40, v / 40)])
@pytest.mark.parametrize("jitted", [False, True])
def test_a_changed_closure_is_seen(kind, jitted):
    def loss(w, _):
        return (jax.jit if jitted else lambda f: f)(lambda w: jnp.sum(gain * w[0] ** 2))(w)

    for value in (1.0, 3.0):
        gain = kind(value)
        assert ll.evaluate(loss, np.ones(1), np.zeros(1))["loss"] == pytest.approx(value)
        assert curvature(loss) == pytest.approx(2 * value)


def test_changes_that_only_a_derivative_shows_are_seen():
    assert curvature(lambda w, _: (w * w * w).sum()) == pytest.approx(6)
    assert curvature(lambda w, _: (w * w * jax.lax.stop_gradient(w)).sum()) == pytest.approx(2)
    assert curvature(lambda w, _: (w * jax.lax.stop_gradient(w * w)).sum()) == 0
    for slope in (1.0, 3.0):
        by_jvp, by_jvps, by_vjp = jax.custom_jvp(jnp.sin), jax.custom_jvp(jax.nn.relu), jax.custom_vjp(jnp.sin)
        by_jvp.defjvp(lambda x, dx, slope=slope: (jnp.sin(x[0]), slope * x[0] * dx[0]))
        by_jvps.defjvps(lambda dx, _, x, slope=slope: slope * x * dx)
        by_vjp.defvjp(lambda x: (jnp.sin(x), x), lambda x, g, slope=slope: (slope * x * g,))
        for rule in (by_jvp, by_jvps, by_vjp):
            assert curvature(lambda w, _, rule=rule: rule(w).sum()) == pytest.approx(slope)


def test_jaxs_own_rules_may_hold_a_users_function():
    for slope in (1.0, 3.0):
        step = jax.custom_jvp(jnp.sign)
        step.defjvp(partial(jax.jvp, lambda x, slope=slope: slope * x**2 / 2))
        assert curvature(lambda w, _, step=step: step(w).sum()) == pytest.approx(slope)

        def root(w, _, slope=slope):
            return jax.lax.custom_root(lambda x: x - w[0] ** 2, 0.0, lambda *_: w[0] ** 2, lambda _, y: slope * y)

        assert curvature(root) == pytest.approx(2 * slope)


def test_a_derivative_rule_may_close_over_the_batch():
    def loss(w, y):
        square = jax.custom_vjp(lambda z: (z - y) ** 2)
        square.defvjp(lambda z: ((z - y) ** 2, z), lambda z, g: (2 * (z - y) * g,))
        return square(w[0] * y)

    y = np.arange(5.0)
    assert ll.spectrum(loss, np.ones(1), y, **TOP)["largest"].item() == pytest.approx(2 * np.mean(y**2))


def test_our_nets_are_known_by_their_forward_pass_alone(key):
    loss = ll.Objective(ll.nets.ConvNet(1, 2, 8, 2))
    params, state = jax.eval_shape(loss.net.init, key)
    traced = compiling.Traced(loss, params, (np.ones((2, 4, 4, 1)), np.zeros(2, int)), state)
    assert traced.identity.transformable


def test_a_callback_is_never_that_of_an_earlier_call():
    for value in (1.0, 3.0):

        def loss(w, _, value=value):
            return jax.pure_callback(lambda: np.float32(value), jax.ShapeDtypeStruct((), np.float32))

        assert ll.evaluate(loss, np.ones(1), np.zeros(1))["loss"] == value


@pytest.mark.parametrize("jitted", [False, True])
@pytest.mark.parametrize("array", [np.array, jnp.array])
def test_no_weights_data_or_closure_stay_alive(array, jitted, schedule):
    def measure():
        params, data, closed = (array(np.ones(shape, "f")) for shape in [(4, 3), (50, 4), (3, 30)])
        loss = (jax.jit if jitted else lambda f: f)(lambda w, x: (jax.nn.relu(x @ w) @ closed).sum(1) ** 2)
        ll.surface(loss, params, data, (params,), x=[0, 1])
        ll.spectrum(loss, params, data, **TOP, **ONE_DEVICE)
        return [weakref.ref(one) for one in (params, data, closed, loss)]

    references = measure()
    # Freeing an inner program evicts its code, which frees what that held.
    gc.collect()
    gc.collect()
    assert [reference() for reference in references] == [None] * 4


def test_the_cache_is_bounded(monkeypatch):
    monkeypatch.setattr(compiling, "MAX_PROGRAMS", 3)
    compiling.forget_all()
    for power in range(2, 7):
        assert ll.evaluate(lambda w, x, power=power: (w * x) ** power, 2.0, np.ones(1))["loss"] == 2**power
    assert len(compiling._programs) == 3


def test_the_command_line_keeps_programs_in_a_private_folder_and_in_no_other(tmp_path):
    code = (
        "import jax; from lossland.cli.process import keep_compiled_programs as keep; keep(); "
        "jax.config.update('jax_persistent_cache_min_compile_time_secs', 0); jax.jit(lambda x: x + 1)(1)"
    )
    (tmp_path / "shared/compiled").mkdir(parents=True)
    (tmp_path / "shared/compiled").chmod(0o777)
    inherited = {name: value for name, value in os.environ.items() if name != "JAX_COMPILATION_CACHE_DIR"}
    for folder in ("own", "shared"):
        subprocess.run([sys.executable, "-c", code], env=inherited | {"LOSSLAND_CACHE": tmp_path / folder}, check=True)
    assert list(tmp_path.glob("own/compiled/*-cache")) and (tmp_path / "own/compiled").stat().st_mode & 0o077 == 0
    assert not list(tmp_path.glob("shared/compiled/*"))
