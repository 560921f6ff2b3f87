import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import lossland as ll
from lossland.cli.training import Train


@pytest.fixture
def surface(cli, checkpoint):
    shutil.copy(checkpoint, "net.safetensors")
    return "surface --checkpoint net.safetensors --data digits --x=-1:1:3 --out s.nc"


def test_a_checkpoint_needs_no_more_flags_and_its_centre_is_its_loss(cli, surface):
    cli(surface, "--y=0:1:2")
    stored = ll.load_checkpoint("net.safetensors")
    own = ll.evaluate(stored.loss, stored.params, ll.load_data("digits").train, state=stored.state)
    assert float(ll.load("s.nc")["loss"].sel(x=0, y=0)) == pytest.approx(own["loss"], rel=1e-5)
    assert own["accuracy"] > 0.9
    for suffix, magic in [("png", b"\x89PNG"), ("pdf", b"%PDF"), ("svg", b"<?xml")]:
        cli(f"plot s.nc --view contour --out s.{suffix}")
        assert Path(f"s.{suffix}").read_bytes().startswith(magic)


def test_a_one_point_range_is_valid_and_plots(cli, surface):
    cli(surface, "--y=0.1:0.1:1")
    assert ll.load("s.nc")["loss"].shape == (1, 3)
    cli("plot s.nc")
    assert Path("s.png").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--x=-1:1", "START:STOP:COUNT"),
        ("--x=a:b:c", "START:STOP:COUNT"),
        ("--y=0:1:0", "COUNT > 1"),
        ("--y=0:nan:3", "START < STOP"),
        ("--x=0:1:99999999999", "limit is 10,000,000"),
        ("--rtol=-1", "rtol must be"),
        ("--examples 0", "--examples must be from 1"),
        ("--batch-size 0", "batch_size must be at least 1"),
        ("--checkpoint gone.safetensors", "gone.safetensors: no such file"),
        ("--data gone.npz", "gone.npz: no such file"),
        ("--model resnet20", "carries its own"),
        ("--out nowhere/s.nc", "cannot write"),
        ("--out net.safetensors --overwrite", "must end in .nc"),
        ("--data labels.npz", "labels run from 1 to 10"),
        ("--data small.npz", "the model takes (8, 8, 1)"),
        ("--data unit.npz", "do not fit the preprocessing"),
    ],
)
def test_bad_input_gets_one_line_and_writes_nothing(refused, surface, flags, message):
    x, y = ll.load_data("digits").train
    for name, (images, labels) in {"labels": (x, y + 1), "small": (x[:, :5], y), "unit": (x / 16, y)}.items():
        np.savez(name, x_train=images, y_train=labels)
    assert message in refused(surface, *flags.split())
    assert not Path("s.nc").exists()


def test_no_command_destroys_another_runs_file(cli, refused, surface):
    cli(surface)
    cli("plot s.nc")
    shutil.copy("s.nc", "quickstart.nc")
    Path("xor.pdf").write_text("a paper")
    before = {path: path.read_bytes() for path in Path().glob("[!.]*")}
    assert "changed: directions" in refused(surface, "--seed", 1)
    assert "--overwrite" in refused("train --model mlp --data digits --steps 2 --out net.safetensors")
    assert "--overwrite" in refused("plot s.nc")
    assert "must end in" in refused("plot s.nc --out s.nc --overwrite")
    assert "quickstart.nc is not from a run of quickstart" in refused("run quickstart --preset smoke --out .")
    assert "xor.pdf is not from a run of xor" in refused("run xor --preset smoke --out .")
    assert before == {path: path.read_bytes() for path in before}
    cli(surface, "--seed", 1, "--overwrite")
    assert Path("s.nc").read_bytes() != before[Path("s.nc")]


def test_trains_flags_have_the_recipes_defaults():
    assert vars(ll.Recipe()).items() <= vars(Train(data="digits", out=Path())).items()


def test_a_test_split_is_exported_as_one(cli, surface):
    cli(surface, "--split", "test")
    cli("plot s.nc --out s.h5")
    assert set(ll.load("s.h5")) == {"test_loss", "test_accuracy", "examples"}


def test_a_command_that_saved_its_directions_can_be_repeated(cli, refused, key):
    net = ll.nets.named("resnet8", (8, 8, 1), 10, 2)
    ll.save_checkpoint(ll.Checkpoint(ll.Objective(net), *jax.jit(net.init)(key)), "net.safetensors")
    line = "surface --checkpoint net.safetensors --data digits --examples 4 --x=0:1:2 --save-directions d.h5 --out"
    cli(line, "s.nc")
    cli(line, "s.nc")
    assert "d.h5 exists" in refused(line, "other.nc", "--seed", 1)


def test_whole_number_targets_are_not_guessed_to_be_classes(cli, refused, rng):
    np.savez("ages.npz", x_train=rng.normal(size=(30, 2)), y_train=rng.integers(9, size=30))
    train = "train --model mlp --data ages.npz --steps 2 --loss squared_error --out m.safetensors"
    assert "--outputs 1" in refused(train)
    np.savez("gaps.npz", x_train=rng.normal(size=(6, 2)), y_train=[1, 2, 3, 5, 6, 7])
    assert "--outputs 8" in refused("train --model mlp --data gaps.npz --out m.safetensors")
    cli(train, "--outputs", 1)
    assert ll.load_checkpoint("m.safetensors").net.sizes == (2, 1)


def test_help_imports_no_heavy_library_and_importing_changes_no_setting():
    code = """
import sys, lossland.cli
assert not {"jax", "numpy", "matplotlib", "xarray"} & set(sys.modules)
import jax, matplotlib, lossland as ll
settings = lambda: (dict(jax.config.values), dict(dict.items(matplotlib.rcParams)))
before = settings()
[getattr(ll, name) for name in ll.__all__]
assert all(now[name] == value for then, now in zip(before, settings()) for name, value in then.items())
assert not {"flax", "torch"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True)
