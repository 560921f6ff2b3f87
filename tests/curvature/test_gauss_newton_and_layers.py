import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from curvature.test_top import dense_hessian
from jax.flatten_util import ravel_pytree
from scipy.linalg import block_diag

import lossland as ll

X, Y = np.random.default_rng(0).normal(size=(40, 12)).astype("f"), np.arange(40) % 3
LOSS = ll.Objective(ll.nets.MLP((12, 14, 3), "tanh"))


def dense_gauss_newton(outputs, params):
    """For cross-entropy."""
    flat, unravel = ravel_pytree(params)
    jacobian = np.asarray(jax.jit(jax.jacobian(lambda flat: outputs(unravel(flat))))(flat), float).reshape(
        -1, len(flat)
    )
    middle = block_diag(*(np.diag(p) - np.outer(p, p) for p in np.asarray(jax.nn.softmax(outputs(params)), float)))
    return jacobian.T @ middle @ jacobian / len(Y)


def test_the_gauss_newton_spectrum_map_and_pair_are_the_dense_ones(key):
    params = LOSS.net.init(key)[0]
    (direction,) = ll.random_directions(key, params, 1)
    here, there = (
        np.linalg.eigvalsh(dense_gauss_newton(lambda p: LOSS.net.apply(p, X), at))
        for at in (params, jax.tree.map(jnp.add, params, direction))
    )
    options = {"key": key, "matrix": "gauss_newton", "batch_size": 16}
    found = ll.spectrum(LOSS, params, (X, Y), **options)
    np.testing.assert_allclose(found.largest, here[:-4:-1], rtol=1e-3)
    assert abs(found.trace - here.sum()) < 3 * found.trace_stderr and "smallest" not in found
    assert "Gauss-Newton" in ll.plot.spectrum(found).get_xlabel()
    mapped = ll.curvature_map(LOSS, params, (X, Y), [direction], x=[0, 1], **options)
    np.testing.assert_allclose(mapped.largest, [here[-1], there[-1]], rtol=1e-3)
    pair = ll.top_eigenpair(LOSS, params, (X, Y), key, matrix="gauss_newton")
    assert float(pair.value) == pytest.approx(here[-1], rel=1e-3)
    assert float(ll.top_eigenpair(LOSS, params, (X, Y), key).value) != pytest.approx(here[-1], rel=1e-2)


def test_any_loss_marks_its_outputs_also_inside_jit_and_a_penalty_keeps_its_curvature(key):
    def loss(params, batch, mark=ll.mark_outputs):
        logits = mark(LOSS.net.apply(params, batch[0]))
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]) + optax.tree.norm(params, squared=True)

    params = LOSS.net.init(key)[0]
    expected = np.linalg.eigvalsh(dense_gauss_newton(lambda p: LOSS.net.apply(p, X), params))[-1] + 2
    pair = ll.top_eigenpair(jax.jit(loss), params, (X, Y), key, matrix="gauss_newton")
    assert float(pair.value) == pytest.approx(expected, rel=1e-3)
    # The marked outputs are not the ones that the loss goes on from.
    with pytest.raises(ll.LosslandError, match="ll.mark_outputs"):
        ll.spectrum(
            lambda *given: loss(*given, lambda z: (ll.mark_outputs(z), z)[1]),
            params,
            (X, Y),
            key=key,
            matrix="gauss_newton",
        )


@pytest.mark.parametrize("matrix", ["hessian", "gauss_newton"])
def test_each_layer_of_a_stack_has_the_values_of_its_dense_block(matrix, key, tmp_path):
    loss = ll.Objective(ll.nets.DeepMLP(12, 3, 6, 7, ll.nets.Block(activation="tanh")))
    params, state = loss.net.init(key)
    if matrix == "hessian":
        dense = dense_hessian(lambda p: loss(p, (X, Y), state)["loss"].mean(), params)
    else:
        dense = dense_gauss_newton(lambda p: loss.net.apply(p, X, state), params)
    options = {"key": key, "state": state, "matrix": matrix, "out": tmp_path / "a.nc"}
    found = ll.curvature_by_layer(loss, params, (X, Y), **options)
    at = ravel_pytree(params)[1](np.arange(len(dense), dtype="f"))
    blocks = {"stem/layer1": at["stem"]["layer1"], "head/output": at["head"]["output"]}
    blocks |= {f"blocks/{n}[1]": jax.tree.map(lambda a: a[1], at["blocks"][n]) for n in ("layer2", "norm1")}
    for name, block in blocks.items():
        entries, one = np.asarray(ravel_pytree(block)[0], int), found.sel(layer=name)
        own = dense[np.ix_(entries, entries)]
        assert one.parameters == len(own) and one.largest == pytest.approx(np.linalg.eigvalsh(own)[-1], rel=1e-3)
        assert abs(one.trace - own.trace()) <= 3 * one.trace_stderr + 1e-5
    assert found.parameters.sum() == len(dense) and found.sizes["layer"] == 11
    assert ll.curvature_by_layer(loss, params, (X, Y), **options).identical(ll.load(tmp_path / "a.nc"))
    assert ll.plot.layers(found).axes[0].get_yticklabels()[1].get_text() == "blocks/layer1[1]"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("matrix", ["hessian", "gauss_newton"])
def test_whole_and_by_layer_agree_with_curvlinops(matrix, key):
    curvlinops, torch = pytest.importorskip("curvlinops"), pytest.importorskip("torch")
    params = LOSS.net.init(key)[0]
    twin = torch.nn.Sequential(torch.nn.Linear(12, 14), torch.nn.Tanh(), torch.nn.Linear(14, 3))
    for theirs, ours in zip(twin[::2], params, strict=True):
        theirs.weight.data, theirs.bias.data = torch.tensor(np.array(ours.weight).T.copy()), torch.zeros(len(ours.bias))
    kind = curvlinops.HessianLinearOperator if matrix == "hessian" else curvlinops.GGNLinearOperator
    groups = {"first": "0", "second": "1", "whole": "*"}
    found = ll.curvature_by_layer(LOSS, params, (X, Y), key=key, matrix=matrix, groups=groups, trace_probes=300)
    for name, part in zip(groups, [twin[0], twin[2], twin], strict=True):
        batches = [(torch.tensor(X), torch.tensor(Y))]
        operator = kind(twin, torch.nn.CrossEntropyLoss(), list(part.parameters()), batches)
        dense = (operator @ torch.eye(operator.shape[0])).detach().numpy()
        one = found.sel(layer=name)
        np.testing.assert_allclose([one.largest, one.trace], [np.linalg.eigvalsh(dense)[-1], dense.trace()], rtol=1e-4)
