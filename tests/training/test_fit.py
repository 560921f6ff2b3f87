"""Whether data and a checkpoint belong together."""

from dataclasses import replace

import jax
import numpy as np
import pytest
import safetensors.numpy
from problems import li_flags

import lossland as ll
from lossland.store import torch_names

KINDS = {
    "normal": lambda rng, shape: rng.normal(size=shape),
    "offset": lambda rng, shape: rng.normal(300, 1, shape),
    "lognormal": lambda rng, shape: rng.lognormal(0, 2, shape),
    "cauchy": lambda rng, shape: rng.standard_cauchy(shape),
    "sparse": lambda rng, shape: rng.exponential(size=shape) * (rng.random(shape) < 0.1),
    "two modes": lambda rng, shape: rng.choice([1, 5.0], shape),
}


def is_refused(loss, x):
    try:
        loss.check_inputs(x)
    except ll.LosslandError:
        return True
    return False


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("features", [1, 5])
def test_a_test_split_passes_and_a_factor_of_ten_does_not(kind, features):
    for seed in range(100):
        train, test = KINDS[kind](np.random.default_rng(seed), (2, 1000, features))
        loss = ll.Objective(ll.nets.MLP((features, 2))).standardised(train)
        assert not is_refused(loss, test) and not is_refused(loss, test[:20])
        assert is_refused(loss, test * 10) and is_refused(loss, test / 10)


@pytest.mark.parametrize("share", [1, 0.04])
def test_one_feature_in_other_units_is_named(share, rng):
    train, test = rng.lognormal(0, 0.5, (2, 500, 20)) * (rng.random((2, 500, 20)) < share)
    assert not is_refused(ll.Objective(ll.nets.MLP((20, 2))).standardised(train), test)
    with pytest.raises(ll.LosslandError, match="feature 7"):
        ll.Objective(ll.nets.MLP((20, 2))).standardised(train).check_inputs(test * np.where(np.arange(20) == 7, 10, 1))


@pytest.mark.parametrize("kind", ["normal", "offset", "lognormal", "sparse"])
def test_a_checkpoint_with_only_a_mean_and_a_deviation(kind):
    for seed in range(100):
        train, test = KINDS[kind](np.random.default_rng(seed), (2, 1000, 5))
        loss = replace(ll.Objective(ll.nets.MLP((5, 2))).standardised(train), typical=())
        assert not is_refused(loss, test) and is_refused(loss, test * 10) and is_refused(loss, test / 10)


def test_data_may_be_shifted_on_purpose(cli, refused, checkpoint):
    x, y = ll.load_data().train
    np.savez("dark.npz", x_train=x / 16, y_train=y)
    line = f"surface --checkpoint {checkpoint} --data dark.npz --x=0:0:1 --out s.nc"
    assert "--shifted-data" in refused(line)
    cli(line, "--shifted-data")
    assert ll.load("s.nc")["loss"].item() > 1


@pytest.mark.parametrize(("true", "other"), [("option_a", "noshort"), ("noshort", "option_a")])
def test_a_state_dict_under_the_wrong_shortcuts_is_refused(true, other, key, tmp_path):
    data = ll.load_data()
    loss = ll.Objective(ll.nets.named(f"resnet8_{true}", (8, 8, 1), 10)).standardised(data.train[0])
    params = jax.jit(loss.net.init)(key)[0]
    tensors = torch_names.to_torch(params, torch_names.parameter_names(loss.net))
    tensors |= torch_names.to_torch(jax.jit(loss.calibrate)(params, data.train), torch_names.statistic_names(loss.net))
    safetensors.numpy.save_file(tensors, tmp_path / "n.safetensors")

    def check(name):
        options = {"model": f"resnet8_{name}", "mean": loss.mean, "std": loss.std}
        ll.load_checkpoint(tmp_path / "n.safetensors", **options).check_data(data.test)

    check(true)
    with pytest.raises(ll.LosslandError, match=f"give --model resnet8_{true}"):
        check(other)


def test_li_et_als_plain_net_does_not_pass_for_one_with_shortcuts(reference, refused):
    flags = li_flags(reference, "resnet56_noshort")
    flags[1] = "resnet56_option_a"
    assert "give --model resnet56_noshort" in refused("surface --out s.nc", *flags)
