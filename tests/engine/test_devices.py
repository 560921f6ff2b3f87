"""One device, four devices and two hosts give the same results."""

import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from problems import Quadratic

import lossland as ll

Q = Quadratic(size=1001)
PROGRAM = """
import sys, jax
folder, devices, hosts, host = sys.argv[1], *map(int, sys.argv[2:])
jax.config.update("jax_num_cpu_devices", devices)
if hosts > 1:
    address = "127.0.0.1:29517"
    jax.distributed.initialize(
        address, hosts, host, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
assert jax.device_count() == devices * hosts
import lossland as ll
from engine.test_devices import Q
exact = Q.surface(batch_size=64, out=f"{folder}/exact.nc")
sampled = Q.surface(batch_size=64, rtol=0.05, out=f"{folder}/sampled.nc")
top = ll.spectrum(Q.loss, Q.params, Q.data, key=jax.random.key(0), batch_size=400)["largest"]
ll.save(exact.assign(sampled=sampled["loss"], top=top), f"{folder}/{host}.nc")
"""


def check(folder, hosts):
    one = {"batch_size": 64, "devices": jax.devices()[:1]}
    exact, sampled = Q.surface(**one)["loss"], Q.surface(**one, rtol=0.05)["loss"]
    np.testing.assert_allclose(exact, Q.exact(), rtol=1e-5)
    np.testing.assert_array_equal(ll.load(folder / "exact.nc")["loss"], exact)
    for host in range(hosts):
        result = ll.load(folder / f"{host}.nc")
        np.testing.assert_array_equal(result["loss"], exact)
        np.testing.assert_array_equal(result["sampled"], sampled)
        np.testing.assert_allclose(result["top"], np.linalg.eigvalsh(2 * Q.data[0].T @ Q.data[0] / 1001)[-1], 1e-4)


def test_four_devices(tmp_path):
    subprocess.run([sys.executable, "-c", PROGRAM, tmp_path, "4", "1", "0"], cwd=Path(__file__).parents[1], check=True)
    check(tmp_path, hosts=1)


def on_two_hosts(*command):
    """Runs the command as both tasks of a SLURM job, and replaces HOST in it with the task's number."""
    # The collectives choose their own interface, so they get a network that has only loopback.
    isolate = ["unshare", "--map-root-user", "--net", "--uts", "bash", "-ec"]
    if not (shutil.which("unshare") and shutil.which("ip")) or subprocess.run([*isolate, "true"]).returncode:
        pytest.skip("needs unshare and ip, to make a network with only loopback")
    script = """
        ip link set lo up; hostname localhost
        export SLURM_JOB_ID=1 SLURM_STEP_NODELIST=localhost SLURM_NTASKS=2 SLURM_LOCALID=0
        export JAX_COORDINATOR_PORT=29517 JAX_COORDINATOR_BIND_ADDRESS=127.0.0.1:29517
        SLURM_PROCID=1 timeout 200 "${@/#HOST/1}" & other=$!
        SLURM_PROCID=0 timeout 200 "${@/#HOST/0}"; wait $other
    """
    subprocess.run([*isolate, script, "hosts", *command], cwd=Path(__file__).parents[1], check=True)


def test_two_hosts(tmp_path):
    on_two_hosts(sys.executable, "-c", PROGRAM, tmp_path, "1", "2", "HOST")
    check(tmp_path, hosts=2)


def test_the_command_line_joins_a_slurm_job(cli, refused, checkpoint, tmp_path):
    line = f"surface --checkpoint {checkpoint} --data digits --x=-1:1:5 --out"
    on_two_hosts(sys.executable, "-m", "lossland", *line.split(), tmp_path / "two.nc", "--distributed")
    cli(line, "one.nc")
    np.testing.assert_array_equal(ll.load("two.nc")["loss"], ll.load("one.nc")["loss"])
    assert "no job to join" in refused(line, "none.nc", "--distributed")


def test_the_command_line_joins_a_job_of_open_mpi_5(cli, refused, checkpoint, tmp_path, monkeypatch):
    line = f"surface --checkpoint {checkpoint} --data digits --x=-1:1:3 --distributed --out"
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "2")
    monkeypatch.setenv("OMPI_COMM_WORLD_RANK", "0")
    assert "add --coordinator HOST:PORT" in refused(line, "s.nc")
    as_rank = [
        "bash",
        "-c",
        'OMPI_COMM_WORLD_RANK=$0 SLURM_PROCID=7 exec "$@"',
        "HOST",
        sys.executable,
        "-m",
        "lossland",
    ]
    on_two_hosts(*as_rank, *line.split(), tmp_path / "s.nc", "--coordinator", "127.0.0.1:29517")
    assert ll.load("s.nc")["examples"].all()
