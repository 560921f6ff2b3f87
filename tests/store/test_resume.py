import errno
import gc
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from problems import XS, Quadratic

import lossland as ll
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
