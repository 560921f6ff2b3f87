"""The accelerator's schedule, run on the CPU: its results, its calls and transfers, and running out of memory."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from problems import Quadratic

import lossland as ll
from lossland.engine import calls, memory
from lossland.engine import schedule as schedules
from lossland.training import steps

Q = Quadratic(size=1000)
AXIS = np.linspace(-1, 1, 51)
ONE_DEVICE = {"devices": jax.devices()[:1]}
ROWS_OF_HESSIAN = np.linalg.eigvalsh(2 * Q.data[0].T @ Q.data[0] / 1000)


@pytest.fixture
def accelerator(monkeypatch):
    """Switches to the accelerator's schedule, with any sizes changed."""

    def switch(**sizes):
        monkeypatch.setattr(schedules, "for_platform", lambda _: replace(schedules.ACCELERATOR, **sizes))

    switch()
    return switch


class Traffic:
    """Counts calls of compiled programs, and the bytes of NumPy arrays that go to a device either way."""

    def __init__(self, monkeypatch):
        self.calls = self.sent = 0
        call, put = jax.stages.Compiled.__call__, jax.device_put

        def counted_call(program, *arguments):
            self.calls += 1
            return call(program, *self.send(arguments))

        monkeypatch.setattr(jax.stages.Compiled, "__call__", counted_call)
        monkeypatch.setattr(jax, "device_put", lambda tree, *where: put(self.send(tree), *where))

    def send(self, tree):
        self.sent += sum(leaf.nbytes for leaf in jax.tree.leaves(tree) if isinstance(leaf, np.ndarray))
        return tree


@pytest.fixture(scope="module")
def small_net():
    images, labels = ll.load_data("digits").train
    data, key = (images.astype("f"), labels), jax.random.key(0)
    loss = ll.Objective(ll.nets.MLP((64, 32, 10))).standardised(data[0])
    params = loss.net.init(key)[0]
    return loss, params, data, ll.random_directions(key, params)


@pytest.mark.parametrize("as_iterator", [False, True])
def test_a_small_nets_surface_takes_a_few_dozen_calls_and_its_data_goes_once(
    small_net, as_iterator, accelerator, monkeypatch
):
    loss, params, data, directions = small_net
    given = (lambda: zip(*(np.split(array, 12) for array in data), strict=True)) if as_iterator else data
    traffic = Traffic(monkeypatch)
    result = ll.surface(loss, params, given, directions, x=AXIS, y=AXIS, **ONE_DEVICE)
    assert traffic.calls <= 36
    # The rest is indices and positions.
    assert data[0].nbytes < traffic.sent < 1.5 * data[0].nbytes
    for x, y in [(0, 0), (-1, 1), (1, -0.04)]:
        moved = jax.tree.map(lambda w, a, b, x=x, y=y: w + x * a + y * b, params, *directions)
        found = result["loss"].sel(x=x, y=y, method="nearest")
        assert found == pytest.approx(float(loss(moved, data)["loss"].mean()), rel=1e-5)


def test_the_sampler_takes_many_points_to_a_call(accelerator, monkeypatch):
    q, traffic = Quadratic(size=20_000), Traffic(monkeypatch)
    axis = np.linspace(-1, 1, 21)
    result = q.surface(x=axis, y=axis, rtol=0.02, **ONE_DEVICE)
    assert traffic.calls < result["loss"].size
    assert (np.abs(result["loss"] - q.exact(axis, axis)) <= 4 * result["loss_stderr"] + 1e-4).all()


def test_training_takes_many_steps_to_a_call_and_gives_what_single_steps_give(small_net, accelerator, monkeypatch, key):
    loss, _, data, _ = small_net
    made, real = [], steps.compiled_steps
    monkeypatch.setattr(steps, "compiled_steps", lambda run: lambda *given: made.append(given[1]) or real(run)(*given))
    traffic = Traffic(monkeypatch)
    many = ll.train(loss, data, ll.Recipe(steps=300), key)
    assert len(made) == 2 and traffic.sent == data[0].nbytes + data[1].nbytes
    accelerator(call_traffic=0, resident_share=0)
    single = ll.train(loss, data, ll.Recipe(steps=300), key)
    assert len(made) == 302
    np.testing.assert_allclose(many.losses, single.losses, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("resident_share", [0, 0.3], ids=["streamed", "resident"])
@pytest.mark.parametrize(("points", "traffic"), [(1, 0), (4, 2**21), (7, 2**23), (256, 2**38)])
def test_no_size_changes_a_result(points, traffic, resident_share, accelerator, key):
    accelerator(points_per_call=points, call_traffic=traffic, resident_share=resident_share, activation_bytes=2**12)
    np.testing.assert_allclose(Q.surface(batch_size=96)["loss"], Q.exact(), rtol=1e-5)
    np.testing.assert_allclose(Q.surface(batch_size=96, rtol=0)["loss"], Q.exact(), rtol=1e-5)
    found = ll.spectrum(Q.loss, Q.params, Q.data, key=key, k=1, batch_size=96, **ONE_DEVICE)
    np.testing.assert_allclose([found["smallest"][0], found["largest"][0]], ROWS_OF_HESSIAN[[0, -1]], rtol=1e-4)


def test_streamed_data_is_on_its_way_before_the_last_result_is_read(accelerator, monkeypatch):
    accelerator(call_traffic=0, resident_share=0)
    events, run = [], calls.Calls.run

    class Pending:
        def __init__(self, table):
            events.append("start")
            self.table = table

        def __array__(self, *_, **__):
            events.append("read")
            return np.asarray(self.table)

    monkeypatch.setattr(calls.Calls, "run", lambda *given: Pending(run(*given)))
    monkeypatch.setattr("lossland.engine.workers._cores", lambda: 1)
    ll.evaluate(Q.loss, Q.params, Q.data, batch_size=250, **ONE_DEVICE)
    assert events[-8:] == ["start", "start", "start", "read", "start", "read", "read", "read"]


@pytest.fixture
def room_for(monkeypatch):
    """Makes calls fail as a device does, where their batch is larger than this."""

    def limit(examples, after_calls=0):
        run, made = calls.Calls.run, []

        def limited(self, kernel, inputs, block, *rest):
            made.append(1)
            if block.batch_size > examples and len(made) > after_calls:
                raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate")
            return run(self, kernel, inputs, block, *rest)

        monkeypatch.setattr(calls.Calls, "run", limited)

    return limit


@pytest.mark.parametrize("after_calls", [0, 7], ids=["at once", "under way"])
@pytest.mark.parametrize("instrument", ["exact", "sampled", "spectrum"])
def test_running_out_of_memory_halves_the_batch(instrument, after_calls, room_for, schedule, key):
    room_for(20, after_calls)
    if instrument == "spectrum":
        found = ll.spectrum(Q.loss, Q.params, Q.data, key=key, k=1, batch_size=80, **ONE_DEVICE)
        assert found["largest"].item() == pytest.approx(ROWS_OF_HESSIAN[-1], rel=1e-4)
    else:
        found = Q.surface(batch_size=80, rtol=0 if instrument == "sampled" else None, **ONE_DEVICE)
        np.testing.assert_allclose(found["loss"], Q.exact(), rtol=1e-5)


def test_a_batch_that_may_decide_the_result_is_never_halved(room_for, small_net, monkeypatch, key):
    room_for(0)
    with pytest.raises(ll.LosslandError, match="out of memory; give a smaller batch_size"):
        Q.surface(batch_size=1000)
    with pytest.raises(ll.LosslandError, match="out of memory; even one example"):
        Q.surface(batch_size=4)

    def exhausted(*_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")

    monkeypatch.setattr(steps, "compiled_steps", lambda _: exhausted)
    with pytest.raises(ll.LosslandError, match="out of memory; training depends on the batch size"):
        ll.train(small_net[0], small_net[2], ll.Recipe(steps=2), key)


def test_xlas_own_failure_to_allocate_is_recognised():
    with pytest.raises(memory.OutOfMemory, match="the remedy"), memory.out_of_memory_means("the remedy"):
        jax.numpy.ones(2**50).block_until_ready()
