"""Users' own models: Flax Linen, Flax NNX and Equinox."""

import runpy
from pathlib import Path

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from problems import norms

import lossland as ll
from lossland.params import trees

EXAMPLES = Path(__file__).parents[2] / "examples"

pytestmark = pytest.mark.usefixtures("broadcasting")


def check(params, expected, **options):
    """`expected` maps the end of each moving leaf's path to the axes of its units; the rest must be still."""
    rng = np.random.default_rng(0)
    floats = [leaf.is_float for leaf in trees.leaves(params)]
    leaves, structure = jax.tree.flatten(params)
    noisy = [jnp.asarray(rng.normal(size=a.shape), "f") if yes else a for a, yes in zip(leaves, floats, strict=True)]
    params = jax.tree.unflatten(structure, noisy)
    (direction,), seen = ll.random_directions(jax.random.key(0), params, 1, **options), set()
    for weight, step in zip(trees.leaves(params), trees.leaves(direction), strict=True):
        ending = next((end for end in expected if weight.path.endswith(end)), None)
        if ending:
            seen.add(ending)
            axes = expected[ending]
            np.testing.assert_allclose(norms(step.value, axes), norms(weight.value, axes), 1e-4, err_msg=weight.path)
        elif weight.is_float:
            assert not step.value.any(), weight.path
    assert seen == set(expected)


def linen_shapes(model, x):
    return jax.tree.map(lambda a: np.zeros(a.shape, a.dtype), jax.eval_shape(model.init, jax.random.key(0), x))


@pytest.mark.parametrize("scanned", [False, True])
@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize("heads", [2, 4])
def test_a_linen_transformer(scanned, biased, heads):
    class Layer(nn.Module):
        @nn.compact
        def __call__(self, z, _):
            z = z + nn.MultiHeadDotProductAttention(heads, qkv_features=16, use_bias=biased)(nn.LayerNorm()(z))
            return z + nn.Dense(4, use_bias=biased, name="mix")(z), None

    class Transformer(nn.Module):
        @nn.compact
        def __call__(self, tokens):
            z = nn.Embed(7, 4)(tokens) + self.param("pos_embedding", nn.initializers.normal(), (1, 3, 4))
            stack = nn.scan(Layer, variable_axes={"params": 0}, split_rngs={"params": True}, length=4)
            return (stack if scanned else Layer)(name="body")(z, None)[0]

    stack = [0] if scanned else []
    expected = {f"{name}/kernel": [*stack, -2, -1] for name in ("query", "key", "value")}
    expected |= {"out/kernel": [*stack, -1], "mix/kernel": [*stack, -1], "/embedding": [0], "pos_embedding": [0, 1]}
    check(linen_shapes(Transformer(), np.zeros((1, 3), int))["params"], expected)


def test_linen_convolutions_and_batch_norm():
    layers = [
        nn.Conv(4, (3, 3), use_bias=False),
        nn.BatchNorm(use_running_average=True),
        nn.ConvTranspose(5, (3, 3)),
        nn.ConvTranspose(6, (3, 3), transpose_kernel=True),
    ]
    expected = {"layers_0/kernel": [-1], "layers_2/kernel": [-1], "layers_3/kernel": [-2]}
    check(linen_shapes(nn.Sequential(layers), np.zeros((1, 4, 4, 2))), expected)


def test_a_square_linen_transposed_convolution_is_not_guessed():
    class Decoder(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.ConvTranspose(2, (3, 3))(x)

    params = linen_shapes(Decoder(), np.zeros((1, 4, 4, 2)))
    with pytest.raises(ll.LosslandError, match="ConvTranspose_0/kernel.*transpose_kernel"):
        ll.random_directions(jax.random.key(0), params)
    check(params, {"kernel": [-2]}, axes={"*/kernel": -2})


@pytest.mark.parametrize("as_state", [False, True])
def test_nnx(nnx, as_state):
    class Model(nnx.Module):
        def __init__(self, rngs):
            self.embed = nnx.Embed(7, 4, rngs=rngs)
            self.attention = nnx.MultiHeadAttention(2, 4, 6, rngs=rngs)
            self.conv = nnx.Conv(2, 4, (3,), use_bias=False, rngs=rngs)
            self.up = nnx.ConvTranspose(4, 5 if as_state else 4, (3, 3), transpose_kernel=True, rngs=rngs)
            self.norm, self.drop = nnx.BatchNorm(4, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
            self.stack = nnx.vmap(lambda key: nnx.Linear(4, 4, rngs=nnx.Rngs(key)))(jax.random.split(rngs(), 4))

    model = Model(nnx.Rngs(0))
    expected = {f"{name}/kernel": [1, 2] for name in ("query", "key", "value")} | {"embedding": [0]}
    expected |= {"out/kernel": [-1], "conv/kernel": [-1], "up/kernel": [-2], "stack/kernel": [0, 2]}
    check(nnx.state(model) if as_state else model, expected)


def test_an_nnx_model_is_never_changed_and_its_statistics_are_not_differentiated(nnx, key, rng):
    model = nnx.Sequential(nnx.Linear(3, 2, rngs=nnx.Rngs(0)), nnx.BatchNorm(2, rngs=nnx.Rngs(0)))
    model.eval()
    before, x = trees.digest(model), rng.normal(size=(8, 3))

    def loss(model, x):
        return jnp.sum(model(x) ** 2, 1)

    result = ll.surface(loss, model, x, ll.random_directions(key, model, 1), x=[0, 1])
    assert result["loss"][0] == pytest.approx(float(loss(model, x).mean()), rel=1e-5)
    assert ll.spectrum(loss, model, x, key=key).sizes["parameter"] == 6 + 2 + 4
    assert trees.digest(model) == before


def test_equinox(key):
    model = {
        "mlp": eqx.nn.MLP(3, 3, 3, 1, key=key),
        "conv": eqx.nn.Conv2d(2, 4, 3, key=key),
        "up": eqx.nn.ConvTranspose2d(4, 4, 3, key=key),
        "embed": eqx.nn.Embedding(7, 4, key=key),
        "attention": eqx.nn.MultiheadAttention(2, 4, dropout_p=0.1, key=key),
        "norms": (eqx.nn.LayerNorm((4, 4)), eqx.nn.BatchNorm(4, "batch", mode="batch")),
        "stack": eqx.filter_vmap(lambda key: eqx.nn.Conv1d(3, 3, 3, key=key))(jax.random.split(key, 3)),
    }
    names = ["layers/0", "layers/1", "conv", "up", "embed", "query_proj", "key_proj", "value_proj", "output_proj"]
    check(model, {f"{name}/weight": [0] for name in names} | {"stack/weight": [0, 1]})


def test_equinox_variances_stay_positive_beyond_the_ends_of_a_line():
    model, start = eqx.nn.make_with_state(eqx.nn.BatchNorm)(2, "batch", inference=True, mode="ema")
    states = [
        jax.tree.map(jnp.copy, start).set(model.ema_state_index, (jnp.zeros(2), jnp.full(2, v, "f"))) for v in (0.1, 1)
    ]
    line = ll.plane_through([model, eqx.tree_at(lambda m: m.bias, model, jnp.ones(2))], states)
    result = line.surface(lambda m, x, s: jax.vmap(lambda one: m(one, s)[0].sum())(x), np.ones((3, 2)), x=[-1, 1])
    np.testing.assert_allclose(result["loss"], [2 * (0.1**-0.5 - 1), 4], rtol=1e-3)


def test_a_matrix_in_a_users_own_equinox_module_is_not_guessed(key):
    class Own(eqx.Module):
        mixing: jax.Array

    with pytest.raises(ll.LosslandError, match="mixing.*Own"):
        ll.random_directions(key, Own(jnp.ones((2, 3))))


@pytest.mark.parametrize(
    "name", [pytest.param("linen_cnn", marks=pytest.mark.optimised), "nnx_transformer", "equinox_mlp"]
)
def test_the_examples_run_and_sit_in_a_minimum(name, cli, request):
    if "nnx" in name:
        request.getfixturevalue("nnx")
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    assert Path(f"{name}.png").exists()
    cli("surface --x=-1:1:3 --rtol 0.05 --examples 200 --out s.nc --function", EXAMPLES / f"{name}.py:problem")
    left, middle, right = ll.load("s.nc")["loss"].values
    assert 3 * middle < min(left, right)


def test_the_command_line_on_a_users_function(cli, refused):
    Path("mine.py").write_text(
        "import numpy as np\n"
        "def problem():\n"
        "    params = {'w': np.ones((2, 2)), 'other': np.ones((2, 2)), 'b': np.ones(2)}\n"
        "    loss = lambda p, x, s: x * (s * p['w'] ** 2 + 9 * p['other'] ** 2 + 99 * p['b'][None] ** 2).sum()\n"
        "    return {'loss': loss, 'params': params, 'data': np.arange(9.0), 'state': 3.0}\n"
        "def wrong(): return 1\n"
    )
    cli("spectrum --function mine.py:problem --examples 3 --freeze other --k 1 --out h.nc")
    assert ll.load("h.nc")["largest"].item() == pytest.approx(6)
    assert "nothing called 'gone'" in refused("surface --function mine.py:gone --out s.nc")
    assert "must return (loss, params, data)" in refused("surface --function mine.py:wrong --out s.nc")
    assert "cannot be used with it" in refused("surface --function mine.py:problem --data digits --out s.nc")
