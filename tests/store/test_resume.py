import errno
import fcntl
import gc
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import pytest
import xarray as xr
from problems import XS, Quadratic

import lossland as ll
from lossland.engine import problem
from lossland.store import files, journal

Q = Quadratic(size=4000)
LINE = np.linspace(-1, 1, 11)
SLOW_RUN = """
import sys, time
from lossland.store import journal
from store.test_resume import Q, LINE
journal.SECONDS_BETWEEN_SAVES, record = 0, journal.Journal.record
journal.Journal.record = lambda *given: time.sleep(0.05) or record(*given)
Q.surface(x=LINE, y=LINE, rtol=eval(sys.argv[2]), out=sys.argv[1])
"""


@pytest.mark.parametrize(("rtol", "points"), [(None, 20), (0.02, 3), (0.02, 30)])
def test_a_killed_run_resumes_to_the_unbroken_result_and_shuts_out_a_second_run(rtol, points, tmp_path):
    out = tmp_path / "s.nc"
    with subprocess.Popen([sys.executable, "-c", SLOW_RUN, out, str(rtol)], cwd=Path(__file__).parents[1]) as run:
        while not out.exists() or np.count_nonzero(ll.load(out)["examples"]) < points:
            assert run.poll() is None
            time.sleep(0.02)
        run.send_signal(signal.SIGSTOP)
        try:
            with pytest.raises(ll.LosslandError, match="another run is writing"):
                Q.surface(x=LINE, y=LINE, rtol=rtol, out=out)
        finally:
            run.kill()
    unfinished = ll.load(out)
    assert unfinished["loss"].where(unfinished["examples"] == 0).isnull().all() and not unfinished["examples"].all()
    resumed = Q.surface(x=LINE, y=LINE, rtol=rtol, out=out)
    xr.testing.assert_equal(resumed, Q.surface(x=LINE, y=LINE, rtol=rtol))
    xr.testing.assert_equal(resumed, ll.load(out))


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"params": {"w": Q.params["w"] + 1e-6}}, "weights"),
        ({"directions": Q.directions[::-1]}, "directions"),
        ({"data": (Q.data[0], -Q.data[1])}, "data"),
        ({"x": XS + 1}, "grid"),
        ({"rtol": 0.2}, "rtol"),
        ({"loss": lambda p, b: 1.01 * Q.loss(p, b)}, "the loss function"),
        ({"loss": lambda p, b: Q.loss(p, b) + 1e4 * (b[0][:, 0] == Q.data[0][-1, 0])}, "the loss function"),
    ],
)
@pytest.mark.parametrize("rtol", [None, 0.1])
def test_another_run_is_refused_naming_what_changed(change, named, rtol, tmp_path):
    options = {"out": tmp_path / "s.nc", "rtol": rtol, "batch_size": 500}
    Q.surface(**options)
    before = options["out"].read_bytes()
    with pytest.raises(ll.LosslandError, match=f"changed: .*{named}"):
        Q.surface(**(options | change))
    assert options["out"].read_bytes() == before


@pytest.mark.parametrize("rtol", [None, 0.2])
def test_a_changed_loss_is_caught_however_small_and_with_no_exact_point(rtol, tmp_path):
    options = {"x": [0.5, 1], "y": [0], "rtol": rtol, "out": tmp_path / "s.nc"}
    Q.surface(lambda p, b: 1e-12 * Q.loss(p, b), **options)
    with pytest.raises(ll.LosslandError, match="changed: the loss function"):
        Q.surface(lambda p, b: 2e-12 * Q.loss(p, b), **options)


def test_a_full_disk_leaves_the_last_good_file(tmp_path, monkeypatch):
    saves = []

    def fsync(_):
        saves.append(1)
        if len(saves) > 1:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(journal, "SECONDS_BETWEEN_SAVES", 0)
    monkeypatch.setattr(files.os, "fsync", fsync)
    with pytest.raises(ll.LosslandError, match="No space left"):
        Q.surface(out=tmp_path / "s.nc")
    assert 0 < np.count_nonzero(ll.load(tmp_path / "s.nc")["examples"]) < 15
    assert not list(tmp_path.glob(".*.partial"))
    gc.collect()  # What the failed save left behind must not crash the interpreter.


def changed_only_at(position):
    there = Q.params["w"] + sum(along * direction["w"] for along, direction in zip(position, Q.directions, strict=True))
    return lambda p, b: Q.loss(p, b) + 9 * (abs(p["w"] - there) < 1e-4).all()


@pytest.mark.parametrize("rtol", [None, 0.2])
def test_after_an_upgrade_the_same_loss_goes_on_and_another_is_refused(rtol, tmp_path, monkeypatch):
    options = {"out": tmp_path / "s.nc", "rtol": rtol}
    first = Q.surface(**options)
    monkeypatch.setattr(problem, "version", lambda _: "99")
    xr.testing.assert_equal(Q.surface(lambda p, b: Q.loss(p, b) + 0, **options), first)
    for changed in map(changed_only_at, [(-1, -0.5), (-1, 1), (2, -0.5), (2, 1), (-0.25, 0.25)]):
        with pytest.raises(ll.LosslandError, match="changed: the loss function"):
            Q.surface(changed, **options)


def test_a_changed_callback_is_seen_though_its_program_is_the_same(tmp_path):
    def with_gain(gain):
        like = jax.ShapeDtypeStruct((), np.float32)
        return lambda p, b: jax.pure_callback(lambda w: gain * w, like, p["w"].sum())

    options = {"data": None, "out": tmp_path / "s.nc"}
    xr.testing.assert_equal(Q.surface(with_gain(1), **options), Q.surface(with_gain(1), **options))
    with pytest.raises(ll.LosslandError, match="changed: the loss function"):
        Q.surface(with_gain(2), **options)


def test_a_curvature_map_sees_a_change_that_only_derivatives_show(tmp_path, key):
    options = {"key": key, "x": [0], "out": tmp_path / "m.nc"}
    ll.curvature_map(lambda w, _: w * w * w, 1.0, None, (1.0,), **options)
    with pytest.raises(ll.LosslandError, match="changed: the loss function"):
        ll.curvature_map(lambda w, _: w * w * jax.lax.stop_gradient(w), 1.0, None, (1.0,), **options)


@pytest.mark.parametrize("locks", [True, False])
def test_a_file_that_appears_meanwhile_stays_and_so_does_the_work(locks, tmp_path, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    if not locks:
        monkeypatch.setattr(fcntl, "flock", flock)
    np.testing.assert_allclose(Q.surface(out=tmp_path / "fine.nc")["loss"], Q.exact(), rtol=1e-4)
    record = journal.Journal.record
    monkeypatch.setattr(journal.Journal, "record", lambda *given: (out.write_text("mine"), record(*given)))
    with pytest.raises(ll.LosslandError, match="something else wrote.*work is in"):
        Q.surface(out=(out := tmp_path / "s.nc"), overwrite=True)
    assert out.read_text() == "mine"
    np.testing.assert_allclose(ll.load(tmp_path / f"s-{os.getpid()}.nc")["loss"], Q.exact(), rtol=1e-4)


@pytest.mark.parametrize("name", ["s.png", "s.h5", "s.csv", "s"])
def test_an_ending_that_promises_another_format_is_refused(name, tmp_path):
    for write in (lambda path: Q.surface(out=path), lambda path: ll.save(xr.Dataset(), path)):
        with pytest.raises(ll.LosslandError, match=r"must end in \.nc"):
            write(tmp_path / name)
    with pytest.raises(ll.LosslandError, match=r"must end in \.safetensors"):
        ll.save_checkpoint(None, tmp_path / name)
    assert not list(tmp_path.iterdir())


def test_a_tilde_is_the_home_folder(cli, checkpoint, tmp_path, monkeypatch):
    (home := tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(home))
    ll.save_checkpoint(ll.load_checkpoint(checkpoint), "~/n.safetensors")
    np.savez(home / "d.npz", **dict(zip(["x_train", "y_train"], ll.load_data().train, strict=True)))
    cli("surface --checkpoint=~/n.safetensors --data=~/d.npz --x=0:1:2 --out=~/s.nc")
    cli("plot ~/s.nc")
    ll.plot.save(ll.plot.curve(ll.load("~/s.nc")), "~/s.svg")
    Q.surface(out="~/q.nc")
    assert {file.name for file in home.glob("[qs].*")} == {"q.nc", "s.nc", "s.png", "s.svg"}
    assert [file.name for file in tmp_path.iterdir()] == ["home"]
