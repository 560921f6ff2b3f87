"""A loss means its value on all the data."""

from collections import UserDict

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from problems import EXTREMES_ONLY

import lossland as ll
from lossland.engine import trial

pytestmark = pytest.mark.usefixtures("broadcasting")
SIZE, KEY = 60, jax.random.key(0)
RNG = np.random.default_rng(0)
PARAMS, STEP = ({"w": RNG.normal(size=(4, 3)).astype("f")} for _ in range(2))
DATA = {"x": RNG.normal(size=(SIZE, 4)).astype("f"), "y": np.repeat(np.arange(3), SIZE // 3)}
DATA["count"] = np.repeat([9.0, 1, 4], SIZE // 3).astype("f")


def each(p, b):
    return optax.softmax_cross_entropy_with_integer_labels(b["x"] @ p["w"], b["y"])


def by_hand(p, b):
    """As people write it: one maximum for the whole batch, and rows picked by their numbers."""
    logits = b["x"] @ p["w"]
    logits = logits - logits.max()
    return jnp.mean(jnp.log(jnp.exp(logits).sum(1)) - logits[jnp.arange(len(logits)), b["y"]])


def in_sequence(p, b):
    _, outputs = jax.lax.scan(lambda h, x: (jnp.tanh(h + x[:, None] * p["w"][0]),) * 2, 0 * b["x"][:, :3], b["x"].T)
    return outputs.reshape(-1, 3).sum(1).mean()


PROVEN = {
    "per example": each,
    "mean": lambda p, b: each(p, b).mean(),
    "sum over the length": lambda p, b: 0.5 / len(b["y"]) * each(p, b).sum(),
    "weight decay": lambda p, b: each(p, b).mean() + 0.1 * jnp.linalg.norm(p["w"]),
    "vmap": lambda p, b: jax.vmap(lambda x, y: -jax.nn.log_softmax(x @ p["w"])[y])(b["x"], b["y"]).mean(),
    "mean of all entries": lambda p, b: {"loss": jnp.mean((b["x"] @ p["w"]).reshape(-1) ** 2), "size": p["w"].sum()},
    "weighted": lambda p, b: {"loss": each(p, b), "low": each(p, b) < 1, "sample_weight": b["count"]},
}
TRIED = {
    "by hand": by_hand,
    "in sequence": in_sequence,
    "squeezed": lambda p, b: optax.l2_loss((b["x"] @ p["w"][:, :1]).squeeze(), b["count"]).sum() / (b["y"] >= 0).sum(),
    "squared norm": lambda p, b: jnp.linalg.norm(b["x"] @ p["w"]) ** 2 / len(b["y"]),
    "map": lambda p, b: jax.lax.map(lambda x: jnp.sum((x @ p["w"]) ** 2), b["x"]).mean(),
    "own weighted mean": lambda p, b: {
        "loss": jnp.average(each(p, b), weights=b["count"]),
        "sample_weight": b["count"],
    },
}
NO_MEANS = {
    "sum": lambda p, b: each(p, b).sum(),
    "fixed divisor": lambda p, b: each(p, b).sum() / 16,
    "values over the length": lambda p, b: each(p, b) / len(b["y"]),
    "prior over the length": lambda p, b: each(p, b).mean() + jnp.sum(p["w"] ** 2) / len(b["y"]),
    "weighted mean": lambda p, b: jnp.average(each(p, b), weights=b["count"]),
    "tiny weighted mean": lambda p, b: 1e-12 * jnp.average(each(p, b), weights=b["count"]),
    "one heavy example": lambda p, b: jnp.average(each(p, b), weights=1 + 50 * (b["x"][:, 0] == DATA["x"][41, 0])),
    "zero at the origin": lambda p, b: jnp.average(each(p, b), weights=b["count"]) * (p["w"] - PARAMS["w"]).sum(),
    "normalised weights": lambda p, b: {"loss": each(p, b), "sample_weight": b["count"] / b["count"].sum()},
    "unweighted metric": lambda p, b: {"loss": each(p, b), "plain": each(p, b).mean(), "sample_weight": b["count"]},
    "moving weights": lambda p, b: {"loss": each(p, b), "sample_weight": jnp.exp(-each(p, b))},
    "root": lambda p, b: jnp.sqrt(each(p, b).mean()),
    "cut far out": lambda p, b: jnp.minimum(each(p, b).mean(), 30),
    "perplexity": lambda p, b: {"loss": each(p, b), "perplexity": jnp.exp(each(p, b).mean())},
    "worst": lambda p, b: {"loss": each(p, b), "worst": each(p, b).max()},
    "count": lambda p, b: {"loss": each(p, b), "low": (each(p, b) < 1).sum()},
    "variance": lambda p, b: each(p, b).var(),
    "batch norm": lambda p, b: each(p, b | {"x": b["x"] - b["x"].mean(0)}),
    "contrastive": lambda p, b: jax.nn.logsumexp(b["x"] @ p["w"] @ (b["x"] @ p["w"]).T, 1),
    "broadcast by mistake": lambda p, b: jnp.mean((b["x"] @ p["w"][:, :1] - b["count"]) ** 2),
    "differences": lambda p, b: jnp.sum(jnp.diff(b["x"] @ p["w"], axis=0) ** 2, 1),
    "running sum": lambda p, b: jnp.cumsum(each(p, b)),
    "by place": lambda p, b: each(p, b) * 0.9 ** np.arange(len(b["y"])),
    "fixed key": lambda p, b: each(p, b | {"x": b["x"] + jax.random.normal(KEY, b["x"].shape)}),
    "graph": lambda p, b: each(p, b | {"x": np.tri(SIZE, dtype="f") @ b["x"] / SIZE}),
}
LOSSES = PROVEN | TRIED | NO_MEANS


def on_all(loss, params, data):
    found = loss(params, data)
    found = dict(found) if isinstance(found, dict) else {"loss": found}
    weights = found.pop("sample_weight", None)
    return {name: np.average(one, weights=weights if np.ndim(one) else None) for name, one in found.items()}


def assert_right(loss, data, given_data=None, **options):
    result = ll.surface(loss, PARAMS, given_data or data, (STEP,), x=[0, 40], **options)
    for point, x in enumerate([0, 40]):
        for name, value in on_all(loss, {"w": PARAMS["w"] + x * STEP["w"]}, data).items():
            assert result[name][point] == pytest.approx(value, rel=2e-4, abs=0), name


@pytest.mark.parametrize("name", PROVEN)
def test_ordinary_losses_are_proven_without_a_pass_over_the_data(name, monkeypatch):
    monkeypatch.delattr(trial.Trial, "first_failure")
    assert_right(PROVEN[name], DATA, batch_size=16)


@pytest.mark.parametrize("name", TRIED)
def test_other_means_pass_the_trial(name, schedule):
    if name == "by hand":
        assert ll.evaluate(by_hand, PARAMS, DATA, batch_size=16) == pytest.approx(on_all(by_hand, PARAMS, DATA))
    else:
        assert_right(TRIED[name], DATA, batch_size=16, rtol=0)


@pytest.mark.parametrize("name", NO_MEANS)
def test_what_is_no_mean_is_refused_and_the_remedy_works(name):
    with pytest.raises(ll.LosslandError, match=f"give batch_size={SIZE}"):
        ll.evaluate(NO_MEANS[name], PARAMS, DATA, batch_size=20)
    assert_right(NO_MEANS[name], DATA, batch_size=SIZE, rtol=0.1)


@settings(max_examples=25)
@given(
    st.sampled_from(sorted(LOSSES.keys() - {"by hand"})),
    st.sampled_from([None, 1, 2, 7, 20, 59, 64]),
    st.sampled_from(["sorted", "shuffled", "iterator"]),
)
def test_any_loss_order_and_batch_size_gives_the_value_on_all_the_data_or_a_refusal(name, batch_size, order):
    rows = np.random.default_rng(0).permutation(SIZE) if order == "shuffled" else np.arange(SIZE)
    data = jax.tree.map(lambda array: array[rows], DATA)

    def batches():
        return (jax.tree.map(lambda array, part=part: array[part], data) for part in np.split(rows, 3))

    try:
        assert_right(LOSSES[name], data, batches if order == "iterator" else data, batch_size=batch_size)
    except ll.LosslandError:
        assert name in NO_MEANS or (name, batch_size) in [("squeezed", 1), ("squeezed", 59)]


def tokens(p, b):
    losses = (b["x"] * p["w"][0, 0]) ** 2 * b["mask"]
    return {"loss": losses.sum(1) / jnp.maximum(b["mask"].sum(1), 1), "sample_weight": b["mask"].sum(1)}


def test_texts_padded_batch_by_batch_need_weights_and_then_give_the_mean_over_tokens(schedule):
    texts = [{"x": np.full((4, length), length, "f"), "mask": np.ones((4, length), "f")} for length in (2, 6)]
    with pytest.raises(ll.LosslandError, match="differ in shape.*sample_weight"):
        ll.evaluate(lambda p, b: jnp.sum(b["x"] * p["w"][0, 0] * b["mask"]) / b["mask"].sum(), PARAMS, lambda: texts)
    expected = (2 * 4 + 6 * 36) / 8
    assert ll.evaluate(tokens, PARAMS, lambda: texts) == pytest.approx({"loss": expected * PARAMS["w"][0, 0] ** 2})
    assert ll.spectrum(tokens, PARAMS, lambda: texts, key=KEY, k=1)["largest"][0] == pytest.approx(2 * expected)


@pytest.mark.parametrize("batch_size", [2, 3])
def test_a_tokenizers_mapping_of_lists_is_a_batch_and_an_empty_text_does_not_count(batch_size):
    def loss(p, b):
        return {"loss": (b.x * b.mask).sum(1) / b["mask"].sum(1) * p, "sample_weight": b.mask.sum(1)}

    data = UserDict(x=[[1, 2], [6, 9], [9, 9]], mask=[[1, 1], [1, 0], [0, 0]])
    assert ll.evaluate(loss, 1.0, data, batch_size=batch_size) == pytest.approx({"loss": 3})
    assert ll.evaluate(loss, 1.0, lambda: [data], batch_size=batch_size) == pytest.approx({"loss": 3})


@pytest.mark.parametrize(
    ("loss", "data", "message"),
    [
        (lambda p, b: {"loss": b, "sample_weight": b - 2}, np.arange(4.0), "never negative"),
        (lambda p, b: {"loss": b, "sample_weight": 0 * b}, np.arange(4.0), "not all zero"),
        (lambda p, b: {"loss": b, "sample_weight": b.sum()}, np.arange(4.0), "one value per example"),
        (lambda p, b: b * 1j, np.arange(4.0), "is complex"),
        (lambda p, b: np.arange(4.0)[b], np.arange(4), "cannot be compiled"),
        (lambda p, b: b, np.array(["a", "b"]), "must be numbers"),
        (lambda p, b: b, {"ids": [[1, 2], [3]]}, "pad them"),
        (lambda p, b: b, np.full(4, 1_700_000_000_000), "would wrap round"),
        (lambda p, b: b[:, 0], np.c_[np.arange(100), 1.7e9 + np.arange(100)], "column 1 of the data.*lose over 1%"),
        (lambda p, b: b, lambda: ([1.7e9 + row] for row in range(9)), "lose over 1%"),
    ],
)
def test_mistakes_are_refused_by_name(loss, data, message):
    with pytest.raises(ll.LosslandError, match=message):
        ll.evaluate(loss, 1.0, data)


def test_weights_are_checked_in_one_batch_too():
    with pytest.raises(ll.LosslandError, match="never negative"):
        ll.evaluate(lambda p, b: {"loss": b, "sample_weight": b - 1}, 1.0, np.arange(4.0), batch_size=4)


def test_wide_types_are_taken_where_nothing_is_lost():
    data = np.c_[np.full(100, 1.7e9 + 1), 2**24 + 2 * np.arange(100), np.full(100, 0.1).cumsum() / np.arange(1, 101)]
    assert ll.evaluate(lambda p, b: b[:, 1] - 2**24, 1.0, data)["loss"] == 99
    with jax.enable_x64(True):
        times = 1.7e9 + np.arange(100)
        assert ll.evaluate(lambda p, b: (b - p) ** 2, times.mean(), times)["loss"] == pytest.approx(times.var())


def test_a_loss_may_have_no_data_or_arrays_of_any_lengths():
    def loss(w, points):
        return jnp.mean((w * points["inside"]) ** 2) + jnp.sum(w * points["edge"]) ** points["power"]

    points = {"inside": np.arange(5.0), "edge": np.ones(2), "power": 2}
    for function, data, options in [
        (loss, points, {"batch_size": 5}),
        (lambda w, none: loss(w, none or points), None, {}),
    ]:
        assert ll.surface(function, 0.0, data, (1.0,), x=[2], rtol=0.1, **options)["loss"][0] == 40
        assert ll.spectrum(function, 0.0, data, key=KEY, **EXTREMES_ONLY, **options)["largest"][0] == 20


def test_a_loss_for_one_size_of_batch_still_works(tmp_path):
    def loss(p, b):
        return each(p, b).reshape(20)

    assert_right(
        lambda p, b: loss(p, b) if len(b["y"]) != SIZE else each(p, b), DATA, batch_size=20, out=tmp_path / "s.nc"
    )


def test_the_precision_on_record_is_the_least_that_the_loss_uses():
    def loss(p, b):
        return jnp.dot(b["x"], p["w"], precision="default").sum(1) + each(p, b)

    assert ll.surface(loss, PARAMS, DATA, (STEP,), x=[0]).attrs["matmul_precision"] == "default"
    assert ll.sweep(lambda gain: gain * loss(PARAMS, DATA), {"gain": [1.0]}).attrs["matmul_precision"] == "default"
    assert ll.sweep(lambda gain: gain * each(PARAMS, DATA), {"gain": [1.0]}).attrs["matmul_precision"] == "highest"
