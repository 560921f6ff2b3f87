import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import lossland as ll
from lossland.nets import MLP, Block, ConvNet, DeepMLP, ScalarNet, collapse, from_matrices, summary, to_matrices

WORKED_EXAMPLE = [[[0.5, 1, -0.5], [-1, 0.5, 1]], [[0.1, 2, -1]]]


def test_the_worked_2_2_1_example():
    net, params = from_matrices(WORKED_EXAMPLE, "tanh")
    hidden, output = net.layers(params, np.array([1.0, 2.0]))
    np.testing.assert_allclose(hidden.sums, [0.5, 1.5])
    np.testing.assert_allclose(output.outputs, [0.119086], atol=1e-6)
    np.testing.assert_allclose(to_matrices(params)[0], WORKED_EXAMPLE[0])
    single, layer = collapse(*from_matrices(WORKED_EXAMPLE, "linear"))
    np.testing.assert_allclose(to_matrices(layer), [[[2.1, 1.5, -2]]], atol=1e-6)
    np.testing.assert_allclose(single.apply(layer, np.array([1.0, 2.0])), [-0.4], atol=1e-6)
    with pytest.raises(ll.LosslandError, match="not linear"):
        collapse(net, params)


@given(st.lists(st.integers(1, 5), min_size=2, max_size=5), st.sampled_from(["linear", "sigmoid"]))
def test_any_linear_stack_equals_its_collapse(sizes, output):
    rng = np.random.default_rng(0)
    matrices = [rng.normal(size=(b, a + 1)) for a, b in zip(sizes, sizes[1:], strict=False)]  # noqa: RUF007
    net, params = from_matrices(matrices, "linear", output)
    (single, layer), x = collapse(net, params), rng.normal(size=(4, sizes[0]))
    assert single.sizes == (sizes[0], sizes[-1])
    np.testing.assert_allclose(single.apply(layer, x), net.apply(params, x), atol=1e-4)


def test_summaries_have_the_textbook_counts(key):
    small, large = summary(MLP((3, 4, 2))), MLP((784, 128, 64, 10), "linear")
    assert (small.parameters, small.weights, small.biases) == (26, 20, 6)
    assert "109,386" in str(summary(large))
    assert summary(collapse(large, large.init(key)[0])[0]).parameters == 7_850
    assert summary(ll.nets.named("resnet56", (32, 32, 3), 10)).parameters == 855_770


@pytest.mark.parametrize(
    "net",
    [
        ScalarNet(3, 5),
        DeepMLP(3, 2, 6, 4, Block(placement="preactivation", branch_init="zero_scale")),
        ConvNet(3, 2, 8, 4, Block("projection", norm="none")),
    ],
)
def test_a_summary_leaves_no_parameter_out(net, key):
    assert summary(net).parameters == sum(leaf.size for leaf in jax.tree.leaves(jax.eval_shape(net.init, key)[0]))


def test_a_graph_has_an_edge_for_each_weight():
    ax = ll.plot.network([np.array(matrix) for matrix in WORKED_EXAMPLE])
    assert [line.get_linestyle() for line in ax.lines] == ["-", "--", "-", "-", "-", "--"]
    with pytest.raises(ll.LosslandError, match="up to 16 units"):
        ll.plot.network([np.ones((17, 2))])
