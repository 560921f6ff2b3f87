"""Against the numbers that Li et al.'s own nets give in PyTorch."""

import json
import re

import numpy as np
import pytest
from problems import li_flags

import lossland as ll

NETS = pytest.mark.parametrize("name", ["resnet56", "resnet56_noshort"])


@pytest.fixture
def expected(reference, name):
    return json.loads((reference / "li2018/expected.json").read_text())[name]


@pytest.mark.optimised
@NETS
def test_their_surface_at_a_few_points(cli, reference, name, expected):
    directions = ("--directions", reference / f"li2018/{name}_directions.h5")
    cli("surface --examples 1024 --x=-1:0.5:2 --y=0:1:2 --out s.nc", *li_flags(reference, name), *directions)
    result, grid, points = ll.load("s.nc"), expected["grid_first_1024"], np.ix_([3, 6], [0, 6])
    np.testing.assert_allclose(result["loss"], np.array(grid["loss_yx"])[points], rtol=1e-3)
    np.testing.assert_allclose(result["accuracy"], np.array(grid["accuracy_yx"])[points], atol=2 / 1024)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model resnet20", "tensor layer1.3.* has no place"),
        ("--model resnet110", "tensor layer1.9.conv1.weight, which the model needs"),
        ("--model resnet56_noshort", "tensor layer2.0.shortcut.* has no place"),
        ("--mean 0.49 0.48 0.45 --std 0.25 0.24 0.26", "do not fit the preprocessing"),
        ("--directions {}/li2018/resnet56_noshort_directions.h5", "tensor layer2.0.shortcut.0.weight has shape"),
    ],
)
def test_files_that_do_not_fit_name_the_tensor(refused, reference, flags, message):
    extra = [flag.format(reference) for flag in flags.split()]
    assert re.search(message, refused("surface --out s.nc", *li_flags(reference, "resnet56"), *extra))


def test_a_foreign_checkpoint_is_never_guessed_at(refused, reference):
    line = refused("surface --out s.nc --data digits --checkpoint", reference / "li2018/resnet56.safetensors")
    assert "--model, --mean, --std" in line
