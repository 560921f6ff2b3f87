from dataclasses import replace
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr
from lossland.experiments import QUESTIONS
from nets.own_nets import BASIC, BOTTLENECK, EXAMPLES, HIGHWAY, nnx_branch

import lossland as ll
from lossland.nets import Block, ConvNet, DeepMLP
from lossland.studies.modules import Experiment

pytestmark = pytest.mark.usefixtures("broadcasting")
TAKE_A_BRANCH = [name for name in QUESTIONS if hasattr(Experiment.find(name).preset("smoke"), "branch")]


@pytest.mark.parametrize("name", ["basic_block", "bottleneck_block", "highway_block"])
def test_a_block_takes_at_most_20_lines(name):
    assert len((EXAMPLES / f"{name}.py").read_text().splitlines()) <= 20


@pytest.mark.parametrize("name", ["resmlp6", "resmlp6_noshort", "resnet8", "resnet8_option_a"])
def test_our_block_as_a_users_file_gives_our_numbers(name, key):
    data, found = tuple(array[:32] for array in ll.load_data("digits").train), []
    for branch in (None, BASIC):
        loss = ll.Objective(ll.nets.named(name, (8, 8, 1), 10, 4, branch)).standardised(data[0])
        run = ll.train(loss, data, ll.Recipe(steps=3), key)
        model, x = (loss.net, run.params), loss.prepare(data[0])
        directions = ll.random_directions(key, run.params, 1, loss=loss, data=data, state=run.state)
        curve = ll.surface(loss, run.params, data, directions, x=[0, 0.5], state=run.state).loss.values
        damaged = loss.net.forward(run.params, x, run.state, keep=np.arange(loss.net.blocks) > 0).output
        units = jax.jit(ll.nets.activity, static_argnums=0)(*model, x, run.state)
        found.append([run.losses, curve, damaged, units, ll.nets.summary(loss.net).parameters])
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5), *found)


def test_a_highway_block_follows_its_formula_and_its_plain_net_has_no_gate(key, rng):
    block, z = Block.around(HIGHWAY), rng.normal(size=(3, 4)).astype("f")
    params, state = block.init_block(key, 4, 4)
    own = jax.tree.map(np.asarray, params["branch"])
    values, gate = np.maximum(z @ own["values"], 0), 1 / (1 + np.exp(2 - z @ own["gate"]))
    for shortcut, expected in [("identity", gate * values + (1 - gate) * z), ("none", values)]:
        found = replace(block, shortcut=shortcut).apply_block(params, state, z)[0].output
        np.testing.assert_allclose(found, expected, atol=1e-6)


@pytest.mark.parametrize("kind", ["linen", "nnx"])
def test_depths_under_vmap_are_the_nets_of_those_depths(kind, key, request):
    block = Block.around(BOTTLENECK if kind == "linen" else nnx_branch(request.getfixturevalue("nnx")))
    data = tuple(array[:32] for array in ll.load_data("digits").train)

    def losses(depth, stack=8):
        loss = ll.Objective(DeepMLP(64, 10, stack, 8, block)).standardised(data[0])
        return ll.train(loss, data, ll.Recipe(steps=3), key, depth=depth).losses

    np.testing.assert_allclose(jax.vmap(losses)(jnp.array([4, 8]))[0], losses(None, stack=4), rtol=1e-4)


def test_a_flax_branchs_frozen_statistics_mix_no_examples(key, rng):
    net, x = DeepMLP(3, 1, 6, 8, Block.around(BOTTLENECK)), rng.normal(size=(6, 3))
    params, state = net.init(key)

    def first(mode):
        return jax.jit(jax.value_and_grad(lambda x: net.forward(params, x, state, mode=mode).output[0, 0]))(x)

    (value, frozen), (same, live) = first("frozen"), first("train")
    assert np.isclose(value, same, rtol=1e-3) and frozen[0].any() and not frozen[1:].any() and live[1:].any()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Block(branch=3), "a branch is a pair"),
        (lambda: Block(branch=nn.Dense(4), branch_init="zero"), "needs to know the branch's last layer"),
        (lambda: Block(branch=nn.Dense(5)), r"an array like its shortcut, \(2, 4, 4, 4\); got \(2, 4, 4, 5\)"),
        (lambda: Block(branch=(lambda key, width: {}, lambda params, z, state: z)), "must give .params, state."),
        (lambda: Block.around("nowhere.py:branch"), "no such file"),
        (lambda: Block.around(str(EXAMPLES / "highway_block.py")), "must be FILE.py:NAME"),
    ],
)
def test_a_branch_that_does_not_fit_is_refused(make, message, key):
    with pytest.raises(ll.LosslandError, match=message):
        net = ConvNet(1, 2, 8, 4, make())
        jax.eval_shape(lambda params, state: net.apply(params, np.ones((2, 4, 4, 1)), state), *net.init(key))


def test_a_checkpoint_runs_no_code_and_knows_its_branch_again(cli, refused):
    source = "import flax.linen as nn\nopen('ran', 'w').close()\nbranch = nn.Sequential([nn.Dense(8), nn.{}])\n"
    Path("a.py").write_text(source.format("relu"))
    Path("b.py").write_text(source.format("gelu"))
    cli("train --model resmlp4 --width 8 --branch a.py:branch --data digits --steps 20 --out a.safetensors")
    Path("ran").unlink()
    line = "surface --checkpoint a.safetensors --data digits --x=0:1:2 --out a.nc"
    assert "pass your branch again" in refused(line) and not Path("ran").exists()
    assert "computes another function" in refused(line, "--branch", "b.py:branch")
    assert "is missing" in refused(line, "--branch", HIGHWAY)
    cli(line, "--branch", "a.py:branch")
    assert ll.load("a.nc").loss[0] < np.log(10)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["depth_sweep", "landscapes"])
def test_an_experiment_gives_our_numbers_with_our_block_as_a_file(name, cli, quickly):
    cli(f"run {name} --preset smoke --seeds 1 --out ours")
    cli(f"run {name} --preset smoke --seeds 1 --out own --branch", BASIC)
    ours, own = (ll.load(f"{folder}/{name}.nc") for folder in ("ours", "own"))
    xr.testing.assert_allclose(ours.sel(net=["plain", "residual"]), own, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", TAKE_A_BRANCH)
def test_each_experiment_of_plain_and_residual_nets_takes_a_branch(name, cli, quickly):
    cli(f"run {name} --preset smoke --seeds {2 if name == 'shattered' else 1} --branch", BOTTLENECK)
    assert "the branch bottleneck_block.py:Bottleneck" in Path(f"results/{name}.txt").read_text()
    assert str(EXAMPLES) not in ll.load(f"results/{name}.nc").attrs["settings"]
