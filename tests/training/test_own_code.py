"""Training with optax's optimisers, and checkpoints of users' nets."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax.training.train_state import TrainState
from nets.own_nets import LinenNet, nnx_net, two_functions

import lossland as ll
from lossland.training import loop, steps

pytestmark = pytest.mark.usefixtures("broadcasting")
DATA = np.random.default_rng(0).normal(size=(12, 4, 4, 1)).astype("f"), np.arange(12) % 3
LOSS = ll.Objective(ll.nets.MLP((16, 5, 3), "tanh"))
RAW = {"mean": [0], "std": [1]}
equal = partial(jax.tree.map, np.testing.assert_array_equal)
OPTIMISERS = {
    "adamw": lambda: optax.adamw(optax.warmup_cosine_decay_schedule(0, 0.1, 2, 8), mu_dtype=jnp.bfloat16),
    "noisy": lambda: optax.noisy_sgd(0.1, key=0),
    "accumulating": lambda: optax.MultiSteps(optax.lion(0.01), 3),
    "injected": lambda: optax.inject_hyperparams(optax.rmsprop)(optax.linear_schedule(0.1, 0, 8)),
    "lbfgs": optax.lbfgs,
    "polyak": optax.polyak_sgd,
}


def interrupted(monkeypatch, *arguments, **options):
    compiled = steps.compiled_steps

    def until_the_last(real, *given):
        if given[-1] >= 6:
            raise KeyboardInterrupt
        return real(*given)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(steps, "compiled_steps", lambda *run: partial(until_the_last, compiled(*run)))
        ll.train(*arguments, snapshots=5, **options)


@pytest.mark.parametrize("name", OPTIMISERS)
def test_any_optimiser_trains_as_in_a_plain_loop_and_resumes(name, key, tmp_path, monkeypatch):
    optimiser, out = OPTIMISERS[name](), tmp_path / "a.safetensors"
    params = LOSS.net.init(key)[0]

    def mean_loss(params):
        return LOSS(params, DATA)["loss"].mean()

    @jax.jit
    def step(params, state):
        value, gradient = jax.value_and_grad(mean_loss)(params)
        extra = {"lbfgs": {"value": value, "grad": gradient, "value_fn": mean_loss}, "polyak": {"value": value}}
        updates, state = optimiser.update(gradient, state, params, **extra.get(name, {}))
        return optax.apply_updates(params, updates), state

    state = optimiser.init(params)
    for _ in range(8):
        params, state = step(params, state)
    interrupted(monkeypatch, LOSS, DATA, ll.Recipe(8, optimiser=optimiser), key, out=out)
    assert 4 <= len(ll.load_checkpoint(out).losses) < 8
    resumed = ll.train(LOSS, DATA, ll.Recipe(8, optimiser=OPTIMISERS[name]()), key, snapshots=5, out=out)
    jax.tree.map(partial(np.testing.assert_allclose, atol=2e-3), resumed.params, params)
    equal(resumed.params, ll.train(LOSS, DATA, ll.Recipe(8, optimiser=optimiser), key, snapshots=5).params)


@pytest.mark.parametrize("release", ["same", "other"])
def test_a_run_is_continued_only_by_the_same_code(release, key, tmp_path, monkeypatch):
    def arguments(activation=jnp.tanh, rate=0.1):
        return ll.Objective(two_functions(activation)), DATA, ll.Recipe(8, optimiser=optax.sgd(rate)), key

    interrupted(monkeypatch, *arguments(), out=(out := tmp_path / "a.safetensors"))
    if release == "other":
        monkeypatch.setattr(loop, "version", lambda _: "later")
    for changed in (arguments(activation=jnp.sin), arguments(rate=0.11)):
        with pytest.raises(ll.LosslandError, match="changed: the code"):
            ll.train(*changed, snapshots=5, out=out)
    equal(ll.train(*arguments(), snapshots=5, out=out).params, ll.train(*arguments(), snapshots=5).params)


def test_a_changed_global_is_seen_by_the_next_run(key):
    rates = [0.1]
    recipe = ll.Recipe(2, schedule=lambda step: rates[0])
    moving = ll.train(LOSS, DATA, recipe, key)
    equal(moving.losses, ll.train(LOSS, DATA, ll.Recipe(2, schedule="constant"), key).losses)
    rates[0] = 0.0
    jax.tree.map(
        partial(np.testing.assert_allclose, rtol=1e-6), ll.train(LOSS, DATA, recipe, key).params, LOSS.net.init(key)[0]
    )


def test_an_optimisers_settings_can_be_swept(key):
    def losses(rate, decay):
        optimiser = optax.adamw(optax.cosine_decay_schedule(rate, 5), weight_decay=decay)
        return ll.train(LOSS, DATA, ll.Recipe(5, optimiser=optimiser), key).losses

    swept = ll.sweep(losses, {"rate": [0.01, 0.1], "decay": [0.0, 0.5]})["value"]
    np.testing.assert_allclose(swept.sel(rate=0.1, decay=0.5), losses(0.1, 0.5), rtol=1e-4)
    np.testing.assert_allclose(jax.vmap(losses, (0, None))(jnp.array([0.01, 0.1]), 0.5), swept.sel(decay=0.5), 1e-4)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"optimiser": optax.adam(0.1), "learning_rate": 0.5}, "takes the place of learning_rate"),
        ({"optimiser": optax.adam(0.1), "schedule": optax.constant_schedule(1)}, "takes the place of schedule"),
        ({"schedule": optax.constant_schedule(1), "warmup": 0.1}, "takes the place of warmup"),
        ({"learning_rate": optax.constant_schedule(1)}, "as schedule="),
        ({"optimiser": optax.adam}, "must be made already"),
    ],
)
def test_no_setting_is_ignored(settings, message):
    with pytest.raises(ll.LosslandError, match=message):
        ll.Recipe(**settings)


def saved(tree, folder):
    with ocp.StandardCheckpointer() as writer:
        writer.save(folder, tree)
    return folder


class WithStatistics(TrainState):
    batch_stats: dict


@pytest.mark.parametrize("form", ["variables", "train state", "manager", "step", "items"])
def test_linens_orbax_checkpoints_give_the_modules_outputs(form, key, tmp_path):
    variables = jax.tree.map(lambda leaf: leaf + 0.1, LinenNet().init(key, DATA[0], False))
    whole = WithStatistics.create(apply_fn=None, tx=optax.adam(0.1), **variables)
    if form in ("variables", "train state"):
        folder = saved(variables if form == "variables" else whole, tmp_path / "a")
    else:
        with ocp.CheckpointManager(folder := tmp_path / "a") as manager:
            for step, tree in [(9, jax.tree.map(jnp.zeros_like, whole)), (10, whole)]:
                items = {"state": ocp.args.StandardSave(tree), "notes": ocp.args.JsonSave({"a": 1})}
                manager.save(step, args=ocp.args.Composite(**items) if form == "items" else items["state"])
        folder /= "10" * (form == "step")
    found = ll.load_checkpoint(folder, net=ll.nets.Linen(LinenNet(), DATA[0]), **RAW)
    np.testing.assert_allclose(
        found.net.apply(found.params, DATA[0], found.state), LinenNet().apply(variables, DATA[0], False), atol=1e-6
    )


@pytest.mark.parametrize("pure", [False, True])
def test_nnxs_orbax_checkpoints_give_the_modules_outputs(pure, nnx, tmp_path):
    module = nnx_net(nnx)(nnx.Rngs(3))
    module(DATA[0])
    state = nnx.to_pure_dict(nnx.state(module)) if pure else nnx.state(module)
    found = ll.load_checkpoint(saved(state, tmp_path / "a"), net=ll.nets.NNX(nnx_net(nnx)), **RAW)
    module.eval()
    np.testing.assert_allclose(found.net.apply(found.params, DATA[0], found.state), module(DATA[0]), atol=1e-6)


def test_an_orbax_checkpoint_that_leaves_a_choice_or_does_not_fit_is_refused(key, tmp_path):
    net = two_functions()
    params, average = net.init(key)[0], net.init(jax.random.key(1))[0]
    twice = saved({"params": params, "average": average}, tmp_path / "twice")
    equal(ll.load_checkpoint(twice, net=net, item="average", **RAW).params, average)
    for folder, options, message in [
        (twice, RAW, "more than once, under average and params"),
        (twice, {}, "needs --mean, --std"),
        (saved(params | {"w3": np.ones(2)}, tmp_path / "more"), RAW, "w3, which this net lacks"),
        (saved(params | {"w2": np.ones((5, 4))}, tmp_path / "wider"), RAW, r"w2 is missing, or not of shape \(5, 3\)"),
        (tmp_path, RAW, "holds no Orbax checkpoint"),
    ]:
        with pytest.raises(ll.LosslandError, match=message):
            ll.load_checkpoint(folder, net=net, **options)


def test_the_command_line_trains_and_measures_a_net_of_ones_own(cli, tmp_path):
    source = "import lossland as ll\nfrom nets.own_nets import LinenNet\n"
    (tmp_path / "a.py").write_text(source + "net = ll.nets.Linen(LinenNet(10), ll.load_data('digits').train[0])")
    cli("train --net a.py:net --data digits --steps 100 --out a.safetensors")
    cli("surface --checkpoint a.safetensors --net a.py:net --data digits --x=0:1:2 --out a.nc")
    run = ll.load_checkpoint("a.safetensors", net=ll.nets.Linen(LinenNet(10), ll.load_data("digits").train[0]))
    saved({"params": run.params, **run.state}, tmp_path / "orbax")
    scaling = "--mean", *run.loss.mean, "--std", *run.loss.std
    cli("surface --checkpoint orbax --net a.py:net --data digits --x=0:1:2 --out b.nc", *scaling)
    assert ll.load("a.nc").accuracy[0] > 0.5
    np.testing.assert_array_equal(ll.load("a.nc").loss, ll.load("b.nc").loss)


def test_averaged_weights_come_with_their_own_statistics(key, tmp_path):
    net, variables = ll.nets.Linen(LinenNet(), DATA[0]), LinenNet().init(key, DATA[0], False)
    average = jax.tree.map(lambda leaf: leaf + 1, variables)
    beside = saved(variables | {f"ema_{name}": tree for name, tree in average.items()}, tmp_path / "beside")
    nested = saved(variables | {"ema": average}, tmp_path / "nested")
    for folder, item, expected in [
        (beside, "ema_params", average),
        (nested, "ema/params", average),
        (nested, "params", variables),
    ]:
        found = ll.load_checkpoint(folder, net=net, item=item, **RAW)
        equal({"params": found.params, **found.state}, expected)


@pytest.mark.parametrize(("saved_with", "opened_with"), [(jax.nn.relu6, jax.nn.relu), (jnp.log, jnp.sqrt)])
def test_code_that_differs_only_on_some_inputs_is_told_apart(saved_with, opened_with, key, tmp_path):
    params = jax.tree.map(jnp.abs, two_functions().init(key)[0])
    trained = ll.Checkpoint(ll.Objective(two_functions(saved_with)), params, training={"input_shape": [16]})
    ll.save_checkpoint(trained, tmp_path / "a.safetensors")
    equal(ll.load_checkpoint(tmp_path / "a.safetensors", net=two_functions(saved_with)).params, params)
    with pytest.raises(ll.LosslandError, match="computes another function"):
        ll.load_checkpoint(tmp_path / "a.safetensors", net=two_functions(opened_with))
