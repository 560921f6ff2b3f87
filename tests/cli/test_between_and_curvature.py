from pathlib import Path

import jax
import numpy as np
import pytest

import lossland as ll
from lossland.cli import main


@pytest.fixture(scope="module")
def others(tmp_path_factory):
    """Two more of the net in `checkpoint`."""
    paths = [tmp_path_factory.mktemp("others") / f"{seed}.safetensors" for seed in (1, 2)]
    for seed, path in enumerate(paths, start=1):
        main([*f"train --model resmlp4 --width 12 --data digits --steps 150 --seed {seed} --out".split(), str(path)])
    return paths


def loss_between(paths, shares, split="train"):
    """By hand, with the statistics of the training data."""
    nets, data = list(map(ll.load_checkpoint, paths)), ll.load_data("digits")
    params = jax.tree.map(lambda *leaves: sum(map(np.multiply, shares, leaves)), *(net.params for net in nets))
    loss = nets[0].loss
    return float(loss(params, getattr(data, split), loss.calibrate(params, data.train))["loss"].mean())


def test_a_line_its_matched_form_and_its_curve(cli, checkpoint, others, capsys):
    ends, barriers = [checkpoint, others[0]], []
    for name, flags in [("straight", ""), ("matched", "--match"), ("curve", "--bend 300")]:
        cli("line", *ends, *f"--data digits --split test --x=0:1:5 --out {name}.nc {flags}".split())
        line = ll.load(f"{name}.nc")
        expected = [loss_between(ends, shares, "test") for shares in ([1, 0], [0, 1])]
        np.testing.assert_allclose(line.loss[[0, -1]], expected, rtol=1e-4)
        barriers.append(ll.measures.loss_barrier(line))
        assert f"barrier: {barriers[-1]:.4g}" in capsys.readouterr().out
    assert ll.load("straight.nc").loss[2] == pytest.approx(loss_between(ends, [0.5, 0.5], "test"), rel=1e-4)
    assert barriers[0] > barriers[1] and barriers[0] > barriers[2]
    cli("plot straight.nc matched.nc curve.nc --out all.png")


def test_planes_through_checkpoints_and_through_a_bend(cli, checkpoint, others):
    cli(
        "plane",
        checkpoint,
        *others,
        *["--data", "digits", "--points", "5", "--statistics", "stored", "--out", "three.nc"],
    )
    data, nets = ll.load_data("digits").train, map(ll.load_checkpoint, [checkpoint, *others])
    own = [ll.evaluate(net.loss, net.params, data, state=net.state)["loss"] for net in nets]
    np.testing.assert_allclose(ll.load("three.nc").path_loss, own, rtol=1e-5)
    cli("plane", checkpoint, others[0], *["--data", "digits", "--points", "5", "--bend", "20", "--out", "bent.nc"])
    bent = ll.load("bent.nc")
    assert bent.path_y[6] == pytest.approx(bent.bend_y / 2)
    assert bent.loss.sel(x=0, y=0) == pytest.approx(loss_between([checkpoint], [1]), rel=1e-4)
    cli("plot bent.nc")


@pytest.mark.parametrize("plane", ["pca", "random"])
def test_a_training_path(plane, cli, checkpoint):
    cli("path", checkpoint, *f"--data digits --points 5 --plane {plane} --out path.nc".split())
    path = ll.load("path.nc")
    assert path.sizes["snapshot"] == 4 and path.path_loss[0] > 1 > path.path_loss[-1]
    assert path.loss.sel(x=0, y=0) == pytest.approx(loss_between([checkpoint], [1]), rel=1e-4)
    cli("plot path.nc")


def test_checkpoints_that_share_no_loss_are_refused(cli, refused, checkpoint, others):
    for name, flags in [("wider", "--width 13"), ("fewer", "--width 12 --examples 100")]:
        cli(f"train --model resmlp4 --data digits --steps 1 --out {name}.safetensors {flags}")
    for command, paths, message in [
        ("line", [checkpoint, "wider.safetensors"], "holds another net"),
        ("line", [checkpoint, "fewer.safetensors"], "another loss, mean or std"),
        ("line", [checkpoint], "takes 2 checkpoints"),
        ("plane", others, "give a third, or --bend"),
        ("path", others[:1], "--snapshots"),
    ]:
        assert message in refused(command, *paths, "--data", "digits", "--out", "a.nc")


@pytest.mark.parametrize("matrix", ["hessian", "gauss_newton"])
def test_a_map_lies_on_the_surface_of_its_seed_and_meets_the_spectrum(matrix, cli, checkpoint):
    flags = "--checkpoint", checkpoint, "--data", "digits", "--examples", 64
    cli("surface --x=0:1:2 --y=0:1:2 --out surface.nc", *flags)
    cli(f"map --x=0:1:2 --y=0:1:2 --matrix {matrix} --out map.nc", *flags)
    cli(f"spectrum --k 1 --trace-probes 0 --density-probes 0 --matrix {matrix} --out spectrum.nc", *flags)
    cli(f"layers --trace-probes 2 --matrix {matrix} --out layers.nc", *flags)
    mapped, top = ll.load("map.nc"), ll.load("spectrum.nc").largest.item()
    np.testing.assert_allclose(mapped.loss, ll.load("surface.nc").loss, rtol=1e-5)
    assert mapped.largest[0, 0] == pytest.approx(top, rel=2e-3)
    assert ll.load("layers.nc").sizes["layer"] == 4 and (ll.load("layers.nc").largest < top).all()
    cli("plot map.nc --variable largest")
    cli("plot layers.nc")
    assert Path("layers.png").exists()
