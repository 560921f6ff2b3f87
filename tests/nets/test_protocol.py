"""What every net must do, ours and adapted."""

from functools import partial
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from nets.own_nets import BASIC, BOTTLENECK, HIGHWAY, LinenNet, nnx_branch, nnx_net, two_functions

import lossland as ll
from lossland.nets import MLP, NNX, Block, ConvNet, DeepMLP, Linen, ScalarNet, Transformer
from lossland.nets.protocol import training_pass

pytestmark = pytest.mark.usefixtures("broadcasting")
IMAGES = np.random.default_rng(0).normal(size=(6, 4, 4, 1)).astype("f")
TOKENS = np.random.default_rng(0).integers(3, size=(6, 5))
close = partial(jax.tree.map, partial(np.testing.assert_allclose, rtol=2e-4, atol=2e-5))
equal = partial(jax.tree.map, np.testing.assert_array_equal)


class Case(NamedTuple):
    make: object
    x: np.ndarray = IMAGES
    has_statistics: bool = True
    has_dropout: bool = False


CASES = {
    "MLP": Case(lambda _: MLP((16, 5, 3)), has_statistics=False),
    "DeepMLP": Case(lambda _: DeepMLP(16, 3, 6, 5)),
    "ConvNet": Case(lambda _: ConvNet(1, 3, 8, 2, Block("projection"))),
    "ScalarNet": Case(lambda _: ScalarNet(3, 5, norm="none", outputs=3), IMAGES[:, 0, 0, 0], False),
    "Transformer": Case(lambda _: Transformer(3, 5, 2, 4, 2), TOKENS, False),
    "two functions": Case(lambda _: two_functions(), has_statistics=False),
    "Linen": Case(lambda _: Linen(LinenNet(), IMAGES), has_dropout=True),
    "NNX": Case(lambda nnx: NNX(nnx_net(nnx())), has_dropout=True),
    "pure branch": Case(lambda _: DeepMLP(16, 3, 6, 5, Block.around(BASIC))),
    "gated branch": Case(lambda _: DeepMLP(16, 3, 6, 5, Block.around(HIGHWAY)), has_statistics=False),
    "Linen branch": Case(lambda _: ConvNet(1, 3, 8, 4, Block("none", branch=Block.around(BOTTLENECK).branch))),
    "NNX branch": Case(lambda nnx: DeepMLP(16, 3, 6, 5, Block(branch=nnx_branch(nnx()))), has_dropout=True),
}


@pytest.mark.parametrize("name", CASES)
def test_the_contract(name, request):
    make, x, has_statistics, has_dropout = CASES[name]
    net, keys = make(lambda: request.getfixturevalue("nnx")), jax.random.split(jax.random.key(0))
    init, apply, in_training = map(jax.jit, (net.init, net.apply, partial(training_pass, net)))
    assert isinstance(net, ll.nets.Net)

    (params, state), other = map(init, keys)
    outputs = apply(params, x, state)
    assert outputs.shape == ((6, 5, 3) if x is TOKENS else (6, 3)) and np.isfinite(outputs).all()
    assert not np.allclose(outputs, apply(other[0], x, other[1]))

    # Pure: nothing is changed, and a new trace gives the same.
    copies = jax.tree.map(np.array, (params, state))
    trained, new_state = in_training(params, x, state, keys[0])
    with jax.checking_leaks():
        close(jax.jit(lambda key: net.init(key))(keys[0]), copies)
    close(net.apply(params, x, state), outputs)
    equal((params, state), copies)

    stacked = jax.jit(jax.vmap(net.init))(keys)
    close(jax.tree.map(lambda leaf: leaf[1], stacked), other)
    close(jax.jit(jax.vmap(net.apply, (0, None, 0)))(stacked[0], x, stacked[1])[0], outputs)

    # Only in training may an example's outputs depend on the others, or on the key.
    changed = np.concatenate([x[:1], x[:0:-1] if x is TOKENS else 3 * x[1:]])
    close(apply(params, changed, state)[0], outputs[0])
    assert np.allclose(in_training(params, changed, state, keys[0])[0][0], trained[0], atol=1e-5) != has_statistics
    assert np.array_equal(in_training(params, x, state, keys[1])[0], trained) != has_dropout
    assert jax.tree.map(np.shape, new_state) == jax.tree.map(np.shape, state)
    assert all(jax.tree.leaves(jax.tree.map(np.array_equal, new_state, state))) != has_statistics
    if not has_dropout:
        close(apply(params, x, jax.jit(ll.Objective(net).calibrate)(params, (x, None))), trained)


@pytest.mark.parametrize("name", ["two functions", "Linen", "NNX"])
def test_any_net_trains_sweeps_is_saved_and_is_measured(name, request, tmp_path):
    net = CASES[name].make(lambda: request.getfixturevalue("nnx"))
    data, loss, out = (IMAGES, np.arange(6) % 3), ll.Objective(net), tmp_path / "a.safetensors"

    def trained(seed, rate, **options):
        return ll.train(loss, data, ll.Recipe(steps=60, learning_rate=rate), jax.random.key(seed), **options)

    run = trained(1, 0.1, out=out)
    swept = ll.sweep(lambda seed, rate: trained(seed, rate).losses[:10], {"seed": [0, 1], "rate": [0.01, 0.1]})
    close(swept["value"].sel(seed=1, rate=0.1).values, run.losses[:10])
    stored = ll.load_checkpoint(out, net=net)
    equal((stored.params, stored.state), (run.params, run.state))
    directions = ll.random_directions(jax.random.key(0), stored.params, 1, loss=loss, data=data, state=stored.state)
    curve = ll.surface(stored.loss, stored.params, data, directions, x=[0, 3], state=stored.state)
    assert curve.accuracy[0] == 1 and curve.loss[0] < 0.5 < curve.loss[1]
    with pytest.raises(ll.LosslandError, match="holds no code, so pass your net again"):
        ll.load_checkpoint(out)


def test_a_linen_module_trains_as_in_a_loop_of_its_own(key):
    class Net(nn.Module):
        use_running_average: bool = True

        @nn.compact
        def __call__(self, x):
            return nn.Dense(1)(nn.BatchNorm(self.use_running_average)(nn.Dense(3)(x)))

    x, y = IMAGES.reshape(6, -1), IMAGES[:, 0, 0]
    recipe = ll.Recipe(steps=3, momentum=0.0, weight_decay=0.0, schedule="constant", clip=None)
    run = ll.train(ll.Objective(Linen(Net(), x), "squared_error"), (x, y), recipe, key)
    variables = Net().init(key, x)

    def loss(params):
        outputs, new = Net(False).apply(variables | {"params": params}, x, mutable="batch_stats")
        return jnp.mean((outputs - y) ** 2), new

    for _ in range(3):
        gradient, new = jax.grad(loss, has_aux=True)(variables["params"])
        variables = new | {"params": jax.tree.map(lambda w, g: w - 0.1 * g, variables["params"], gradient)}
    close({"params": run.params, **run.state}, variables)


def test_an_nnx_module_is_the_start_and_stays_as_it_was(nnx, key):
    module = nnx_net(nnx)(nnx.Rngs(0))
    before = jax.tree.map(np.array, nnx.state(module, nnx.Param, nnx.BatchStat))
    net = NNX(module)
    ll.train(ll.Objective(net), (IMAGES, np.arange(6) % 3), ll.Recipe(steps=2), key)
    equal(nnx.state(module, nnx.Param, nnx.BatchStat), before)
    params, state = net.init(key)
    assert not module.dropout.deterministic
    module.eval()
    close(net.apply(params, IMAGES, state), module(IMAGES))


@pytest.mark.parametrize(("default", "message"), [(False, "leaves its batch statistics"), (True, "changes its state")])
def test_a_mode_under_an_unknown_name_is_refused_with_the_remedy(default, message, key):
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x, learning=default):
            return nn.BatchNorm(not learning)(nn.Dense(3)(x))

    data, recipe = (IMAGES.reshape(6, -1), np.arange(6) % 3), ll.Recipe(steps=1)
    with pytest.raises(ll.LosslandError, match=message):
        ll.train(ll.Objective(Linen(Net(), data[0])), data, recipe, key)
    told = Linen(Net(), data[0], lambda module, x, training: module(x, learning=training))
    assert ll.train(ll.Objective(told), data, recipe, key).state["batch_stats"]["BatchNorm_0"]["mean"].any()
    with pytest.raises(ll.LosslandError, match="take ll.nets.Linen"):
        ll.Objective(Net())


def test_state_that_no_batch_gives_is_asked_for(key):
    net = two_functions()
    plain_init, plain_apply = net.init, net.apply
    net.init = lambda key: (plain_init(key)[0], {"noise": jax.random.normal(key, (3,))})
    net.apply = lambda params, x, state: plain_apply(params, x) + state["noise"]
    params, state = net.init(jax.random.key(5))
    with pytest.raises(ll.LosslandError, match="noise in the net's state is no running statistic"):
        ll.Objective(net).calibrate(params, (IMAGES, None))
    equal(ll.Objective(net).calibrate(params, (IMAGES, None), state), state)


@pytest.mark.parametrize("layout", ["pre_ln", "post_ln"])
def test_the_transformer_is_pytorchs(layout, key):
    torch = pytest.importorskip("torch")
    net = Transformer(3, 5, 2, 8, 2, layout)
    params = jax.tree.map(lambda leaf: leaf + 0.1 * np.random.default_rng(0).normal(size=leaf.shape), net.init(key)[0])
    embedded = net.embed(params, TOKENS)
    z = torch.tensor(np.array(embedded))
    for index in range(2):
        own = jax.tree.map(lambda leaf, i=index: torch.tensor(np.array(leaf[i])), params["layers"])
        tensors = {
            "self_attn.in_proj_weight": torch.cat([own[name].weight.T for name in ("query", "key", "value")]),
            "self_attn.in_proj_bias": torch.cat([own[name].bias for name in ("query", "key", "value")]),
        }
        for theirs, ours in [("self_attn.out_proj", "out"), ("linear1", "up"), ("linear2", "down")]:
            tensors |= {f"{theirs}.weight": own[ours].weight.T, f"{theirs}.bias": own[ours].bias}
        for name in ("norm1", "norm2"):
            tensors |= {f"{name}.weight": own[name].scale, f"{name}.bias": own[name].bias}
        layer = torch.nn.TransformerEncoderLayer(8, 2, 32, 0.0, batch_first=True, norm_first=layout == "pre_ln")
        layer.load_state_dict(tensors)
        z = layer(z, torch.nn.Transformer.generate_square_subsequent_mask(5))
    close(net.hidden(params, embedded)[0], z.detach().numpy())


def test_every_token_counts_alike_and_padding_not_at_all(key):
    loss, labels = ll.Objective(Transformer(3, 5, 1, 4, 2)), np.where(np.tri(6, 5, -1), TOKENS[::-1], -100)
    params = loss.net.init(key)[0]
    logs = np.asarray(jax.nn.log_softmax(loss.net.apply(params, TOKENS)))
    expected = -logs[(*np.nonzero(labels >= 0), labels[labels >= 0])].mean()
    assert ll.evaluate(loss, params, (TOKENS, labels), batch_size=4)["loss"] == pytest.approx(expected, rel=1e-5)
    assert ll.train(loss, (TOKENS, labels), ll.Recipe(steps=1), key).losses[0] == pytest.approx(expected, rel=1e-5)
    assert all(np.isnan(loss.net.apply(params, np.array([[token]]))).all() for token in (-1, 3))


def test_dropout_that_the_mode_does_not_reach_is_refused(key):
    net = Linen(nn.Sequential([nn.Dense(3), nn.Dropout(0.5, deterministic=True)]), IMAGES)
    with pytest.raises(ll.LosslandError, match="its dropout is off"):
        net.apply_in_training(*net.init(key)[:1], IMAGES, None, key)


def test_nnx_takes_its_variables_by_name_and_its_mode_in_any_attribute(nnx, key):
    class Net(nnx.Module):
        def __init__(self, rngs, flag="training"):
            self.layers, self.rngs = nnx.List([nnx.Linear(1, 1, rngs=rngs) for _ in range(12)]), rngs
            self.flag = flag
            setattr(self, flag, True)

        def __call__(self, x):
            for layer in self.layers:
                x = jnp.sin(layer(x) + 1)
            return x + jax.random.normal(self.rngs(), x.shape) if getattr(self, self.flag) else x

    module = Net(nnx.Rngs(key))
    module.training = False
    params, _ = NNX(Net).init(key)
    as_restored = {"layers": {str(index): layer for index, layer in params["layers"].items()}}
    close(NNX(Net).apply(as_restored, IMAGES), module(IMAGES))
    with pytest.raises(ll.LosslandError, match="has no others/0/bias"):
        NNX(Net).apply(params | {"others": params["layers"]}, IMAGES)
    with pytest.raises(ll.LosslandError, match="it draws random numbers"):
        NNX(partial(Net, flag="noisy")).apply(params, IMAGES)
