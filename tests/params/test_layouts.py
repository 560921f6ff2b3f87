"""Filters as the loss shows them, and what `surface` makes of a direction."""

import io

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import rich
from hypothesis import given
from hypothesis import strategies as st
from params.zoo import VECTORS, ZOO
from problems import norms

import lossland as ll
from lossland.params import trees

pytestmark = pytest.mark.usefixtures("broadcasting")


def filled(shapes):
    rng = np.random.default_rng(0)

    def fill(leaf):
        is_shape = isinstance(leaf, jax.ShapeDtypeStruct)
        return jax.device_put(rng.normal(size=leaf.shape).astype(leaf.dtype)) if is_shape else leaf

    return jax.tree.map(fill, shapes)


def caught(name):
    params, apply, x, filters = ZOO[name]()
    return filled(params), lambda p, x: (apply(p, x) ** 2).reshape(len(x), -1).mean(1), x, filters


def wrong_leaves(params, direction, filters):
    wrong = []
    for weight, step in zip(trees.leaves(params), trees.leaves(direction), strict=True):
        axes = next((axes for ending, axes in filters.items() if weight.path.endswith(ending)), None)
        if axes is None:
            right = not weight.is_float or not np.any(step.value)
        else:
            right = np.allclose(norms(step.value, axes), norms(weight.value, axes), rtol=1e-4)
            # Nor are there more filters than these.
            for axis in set(np.flatnonzero(np.array(weight.shape) > 1)) - set(axes):
                right &= not np.allclose(norms(step.value, [*axes, axis]), norms(weight.value, [*axes, axis]), 1e-4)
        wrong += [weight.path] * (not right)
    return wrong


@pytest.mark.parametrize("name", ZOO)
def test_the_zoo_is_right_with_the_loss_and_right_or_refused_without(name, key, request):
    if name.startswith("nnx"):
        request.getfixturevalue("nnx")
    params, loss, x, filters = caught(name)
    (direction,) = ll.random_directions(key, params, 1, loss=loss, data=x)
    assert wrong_leaves(params, direction, filters) == []
    try:
        guessed = ll.random_directions(key, params, 1)
    except ll.LosslandError as refusal:
        assert "loss=" in str(refusal)
        return
    # A vector is taken for a bias.
    if wrong_leaves(params, guessed[0], {ending: axes for ending, axes in filters.items() if axes}):
        with pytest.raises(ll.LosslandError, match="filter-normalised along axes"):
            ll.surface(loss, params, x, guessed, x=[0])


@given(st.sampled_from([name for name in ZOO if name.startswith("bare")]), st.data())
def test_renaming_leaves_changes_no_layout_that_was_read_from_the_loss(name, data):
    params, loss, x, filters = caught(name)
    words = ["bias", "scale", "embedding", "kernel", "w", "b", "norm.weight", "cache", "conv", "gamma"]
    names = dict(zip(params, data.draw(st.permutations(words)), strict=False))

    def renamed_loss(renamed, x):
        return loss({old: renamed[new] for old, new in names.items()}, x)

    renamed = {new: params[old] for old, new in names.items()}
    (direction,) = ll.random_directions(jax.random.key(0), renamed, 1, loss=renamed_loss, data=x)
    assert wrong_leaves(params, {old: direction[new] for old, new in names.items()}, filters) == []


@pytest.mark.parametrize("norm", ["filter", "layer"])
@pytest.mark.parametrize("model", ["resnet8", "resmlp6", "mlp-5"])
def test_our_nets_get_the_same_directions_either_way(model, norm, key):
    loss, data = ll.Objective(ll.nets.named(model, (4, 4, 3), 2, 4)), (np.ones((3, 4, 4, 3), "f"), np.zeros(3, int))
    params, state = filled(jax.eval_shape(loss.net.init, key))
    read = ll.random_directions(key, params, 1, loss=loss, data=data, state=state, norm=norm)
    assert trees.digest(read) == trees.digest(ll.random_directions(key, params, 1, norm=norm))


def test_without_data_layers_are_those_applied_to_constants(key):
    params, loss, x, filters = caught("bare physics")
    (direction,) = ll.random_directions(key, params, 1, loss=lambda p, _: loss(p, x))
    assert wrong_leaves(params, direction, filters) == []


def test_weight_decay_is_no_use_and_an_unused_leaf_stays_still(key):
    def loss(p, x):
        return jnp.sum(x @ p["used"].T, 1) + sum(jnp.vdot(one, one) + jnp.sum(one.T @ one) for one in p.values())

    params = filled({name: jax.ShapeDtypeStruct((4, 4), "f") for name in ("used", "unused")} | {"b": jnp.ones(3)})
    (direction,) = ll.random_directions(key, params, 1, loss=loss, data=VECTORS)
    assert wrong_leaves({"used": params["used"]}, {"used": direction["used"]}, {"used": [0]}) == []
    assert not direction["unused"].any() and not direction["b"].any()
    rich.print(ll.direction_table(params, loss=loss, data=VECTORS), file=(text := io.StringIO()))
    assert "in no layer" in text.getvalue()


@pytest.mark.parametrize(
    ("apply", "doubt"),
    [
        (lambda w, x: jnp.tanh(x @ w) @ w.T, r"along \(1,\) and along \(0,\)"),
        (lambda w, x: x @ jnp.linalg.inv(w), "goes through"),
        (lambda w, x: x[:, :2] @ w.reshape(2, 8), "only a part"),
    ],
)
def test_what_the_loss_leaves_open_is_asked(apply, doubt, key, rng):
    options = {"loss": lambda p, x: apply(p["w"], x).sum(1), "data": VECTORS}
    params = {"w": rng.normal(size=(4, 4)).astype("f")}
    with pytest.raises(ll.LosslandError, match=f"filters of w.*{doubt}.*axes="):
        ll.random_directions(key, params, **options)
    stated = ll.random_directions(key, params, 1, axes={"w": 0}, **options)
    assert ll.settings(ll.surface(options["loss"], params, VECTORS, stated, x=[0]))["scaling"] == ["filter"]


def test_a_layer_on_a_learned_input_is_not_taken_for_a_factor(key):
    params = {"latents": np.ones((3, 7)), "query": np.ones((7, 4))}
    with pytest.raises(ll.LosslandError, match="filters of query.*learned input"):
        ll.random_directions(key, params, loss=lambda p, x: (x @ (p["latents"] @ p["query"]).T).sum(1), data=VECTORS)


def test_a_contradicted_direction_is_refused_unless_its_axes_are_stated(key):
    params, loss, x, _ = caught("bare outputs first")
    direction = ll.random_directions(key, params, 1)
    for scaled in (direction, jax.tree.map(lambda step: step / 2, direction)):
        with pytest.raises(ll.LosslandError, match=r"axes \(1,\) of w.*along axes \(0,\).*axes=\{'w': \(1,\)\}"):
            ll.surface(loss, params, x, scaled, x=[0])
    with pytest.raises(ll.LosslandError, match="filter-normalised"):
        ll.curvature_map(loss, params, x, direction, key=key, x=[0])
    assert ll.settings(ll.surface(loss, params, x, direction, x=[0], axes={"w": (1,)}))["scaling"] == ["filter"]


def test_any_other_direction_is_accepted_and_its_scaling_recorded(key):
    params, loss, x, _ = caught("linen scan")
    drawn = {norm: ll.random_directions(key, params, 1, norm=norm)[0] for norm in ("filter", "layer", "weight", "none")}
    length = np.sqrt(sum(np.sum(leaf**2) for leaf in jax.tree.leaves(drawn["none"])))
    drawn |= {"unit": jax.tree.map(lambda leaf: leaf / length, drawn["none"]), "own": params}
    found = {name: ll.settings(ll.surface(loss, params, x, (one,), x=[0]))["scaling"][0] for name, one in drawn.items()}
    assert list(found.values()) == ["filter", "layer", "weight", "other", "unit", "layer"]


@pytest.mark.parametrize("shape", [(2, 2), (2, 3000), (3, 3, 64, 64)])
def test_chance_does_not_make_an_unscaled_direction_look_scaled(shape, rng):
    from lossland.landscape.scaling import _some_axes, _Squares

    for _ in range(100):
        squares = _Squares(*rng.normal(size=(2, *shape)))
        assert not any(map(squares.shows_filters, _some_axes(shape)))


def test_a_square_matrix_beside_one_with_outputs_first_is_not_guessed(key):
    params = [(np.ones((8, 20)), np.ones(8)), (np.ones((8, 8)), np.ones(8))]
    with pytest.raises(ll.LosslandError, match="filters of 1/0.*outputs first, as 0/0 has"):
        ll.random_directions(key, params, axes={"0/0": 0})
    with pytest.raises(ll.LosslandError, match="each entry of 0/0.*a filter of its own"):
        ll.random_directions(key, params, axes={"*/0": (0, -1)})


def test_the_command_line_reads_the_layout_from_the_loss(cli):
    with open("mine.py", "w") as file:
        file.write("from params.test_layouts import caught\n")
        file.write("def problem():\n    params, loss, x, _ = caught('bare llama')\n    return loss, params, x\n")
    cli("surface --function mine.py:problem --x=0:1:2 --out s.nc")
    params, loss, x, _ = caught("bare llama")
    (direction,) = ll.random_directions(jax.random.key(0), params, 1, axes={"*weight": 0}, freeze="gains")
    assert ll.load("s.nc")["loss"][1] == pytest.approx(
        loss(jax.tree.map(jnp.add, params, direction), x).mean().item(), 1e-4
    )
