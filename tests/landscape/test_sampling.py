from collections import defaultdict

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from problems import Quadratic

import lossland as ll
from benchmarks.replay import replayed
from lossland.engine import schedule as schedules
from lossland.engine.problem import Problem
from lossland.landscape.draws import CommonDraw
from lossland.landscape.grids import Grid
from lossland.landscape.lattice import Lattice
from lossland.landscape.sampling import Sampler, Tolerance

SIZE = 20_000
TAILS = {
    "normal": lambda rng: 1 + 0.3 * rng.normal(size=SIZE),
    "lognormal": lambda rng: 0.02 * rng.lognormal(0, 2, SIZE),
    "pareto": lambda rng: 0.05 * rng.pareto(1.5, SIZE),
    "rare spikes": lambda rng: 0.002 * rng.random(SIZE) + 5 * (rng.random(SIZE) < 0.005),
}


WEIGHTS = {
    "lengths": lambda rng: rng.integers(0, 200, SIZE) * 1.0,
    "skewed": lambda rng: rng.lognormal(0, 2, SIZE),
    "a few heavy": lambda rng: np.where(rng.random(SIZE) < 0.001, 1000.0, 1),
}


@pytest.mark.parametrize("kind", WEIGHTS)
@pytest.mark.parametrize("stratified", [False, True])
def test_error_bars_hold_under_sample_weights_that_go_with_the_loss(kind, stratified):
    lattice, errors, sizes = Lattice(Grid(np.linspace(-1, 1, 11), None)), [], []
    for seed in range(12):
        rng = np.random.default_rng(seed)
        weights, labels, own = WEIGHTS[kind](rng), rng.integers(5, size=SIZE), rng.normal(size=(2, SIZE))
        losses = [
            np.log1p(weights) + labels / 4 + own[0] * x + own[1] * x**2 + np.cos(own[0]) for x in np.linspace(-1, 1, 11)
        ]
        common = CommonDraw(SIZE, labels if stratified else None, [seed], weights)
        found = replayed(Sampler(lattice, common, Tolerance(0.01, 0), 32), lambda at, rows, all=losses: all[at][rows])
        found = {at: one for at, one in found.items() if len(one.values) < common.size}
        errors += [(one.mean[0] - np.average(losses[at], weights=weights)) / one.stderr[0] for at, one in found.items()]
        sizes += [len(one.values) for at, one in found.items() if at not in lattice.anchors]
    assert np.mean(np.abs(errors) < 2) >= 0.9 and np.abs(errors).max() < 4 and np.std(errors) > 0.4
    assert np.mean(sizes) < SIZE / 20


def test_a_sampled_surface_honours_sample_weights(schedule, rng):
    quadratic, weights = Quadratic(size=5000), rng.lognormal(0, 2, 5000) * (rng.random(5000) < 0.8)
    strata = np.where(weights == 0, 0, 1 + np.arange(5000) % 3)

    def loss(params, batch):
        return {"loss": quadratic.loss(params, batch) / (batch[2] > 0), "sample_weight": batch[2]}

    data = (*quadratic.data, weights)
    exact, sampled = (quadratic.surface(loss, data=data, rtol=rtol, strata=strata) for rtol in (None, 0.02))
    assert (abs(sampled["loss"] - exact["loss"]) <= 4 * sampled["loss_stderr"] + 1e-5 * exact["loss"]).all()
    assert sampled["examples"].median() < 1500 and "sample_weight" not in sampled


def replay(losses, seed):
    """Error, standard error and examples at each point of a line whose per-example losses are known."""
    lattice = Lattice(Grid(np.linspace(-1, 1, len(losses)), None))
    sampler = Sampler(lattice, CommonDraw(SIZE, None, [seed]), Tolerance(0.01, 0.01), 32)
    samples = replayed(sampler, lambda point, examples: losses[point][examples])
    return [(one.mean[0] - losses[point].mean(), one.stderr[0], len(one.values)) for point, one in samples.items()]


@pytest.mark.parametrize("tail", TAILS)
@pytest.mark.parametrize("points", ["alike", "unrelated", "single"])
def test_errors_lie_within_two_and_four_standard_errors(tail, points):
    rows = []
    for seed in range(200 if points == "single" else 60):
        rng = np.random.default_rng([1, seed])
        common = TAILS[tail](rng)
        alike = [common * rng.lognormal(0, 0.3, SIZE) for _ in range(7 * (points == "alike"))]
        rows += replay(alike or [TAILS[tail](rng) for _ in range(1 if points == "single" else 7)], seed)
    error, stderr, examples = np.array(rows).T
    sampled = examples < SIZE
    assert sampled.mean() > 0.4
    assert np.mean(np.abs(error[sampled]) <= 2 * stderr[sampled]) >= 0.9
    assert np.mean(np.abs(error[sampled]) <= 4 * stderr[sampled]) >= 0.995
    np.testing.assert_allclose(error[~sampled], 0, atol=1e-9)


@pytest.mark.parametrize("stratify", [True, False])
def test_sorted_unbalanced_data_gives_right_answers_and_saves_work(stratify, rng):
    labels = np.repeat(np.arange(4), [18_000, 1_800, 190, 10])
    noise, seen = rng.normal(size=SIZE).astype("f"), np.float32([1, 3, 10, 30])[labels]
    xs = np.linspace(-1, 1, 21)

    def loss(w, batch):
        return {"loss": (1 + w**2) * batch[0] + 0.2 * batch[1], "accuracy": batch[1] > w}

    options = {"rtol": 0.01, "atol": 0.01, "strata": labels if stratify else None}
    result = ll.surface(loss, np.float32(0), (seen, noise), (np.float32(1),), x=xs, **options)
    exact = {"loss": (1 + xs**2) * seen.mean() + 0.2 * noise.mean(), "accuracy": (noise > xs[:, None]).mean(1)}
    for name, values in exact.items():
        assert (np.abs(result[name] - values) <= 4 * result[f"{name}_stderr"] + 1e-5).all()
    assert (result["loss_stderr"] <= 0.01 + 0.01 * np.abs(result["loss"])).all()
    assert result["examples"].min() > 0 and result["examples"].mean() < SIZE / 4


def test_a_tolerance_of_zero_is_exact_and_a_mean_is_sampled_like_its_examples(schedule):
    q = Quadratic(size=3000)
    exact = q.surface(rtol=0)
    np.testing.assert_allclose(exact["loss"], q.exact(), rtol=1e-5)
    assert (exact["examples"] == 3000).all() and not exact["loss_stderr"].any()
    each, mean = (q.surface(loss, rtol=0.05) for loss in (q.loss, lambda p, b: q.loss(p, b).mean()))
    np.testing.assert_allclose(each["loss"], mean["loss"], rtol=1e-5)


def test_examples_counts_every_evaluation_once(monkeypatch):
    taken, values = defaultdict(list), Problem.values

    def watched(problem, points, examples, *rest):
        taken[float(points.shared[0])].extend(examples)
        return values(problem, points, examples, *rest)

    monkeypatch.setattr(Problem, "values", watched)
    monkeypatch.setattr(schedules, "for_platform", lambda _: schedules.CPU)
    data, xs = np.arange(50_000.0), np.arange(12.0)
    result = ll.surface(lambda w, x: 1 + jnp.sin(x + w / 9) / 5, 0.0, data, (1.0,), x=xs, rtol=0.002)
    assert [len(taken[x]) for x in xs] == [len(set(taken[x])) for x in xs] == list(result["examples"])
    assert result["examples"].max() < len(data)


def test_the_examples_needed_do_not_follow_the_data(rng, key):
    params = {"w": rng.normal(size=(6, 4)).astype("f")}
    x = rng.normal(size=(1_000_000, 6)).astype("f")
    y = (x @ params["w"] + rng.gumbel(size=(len(x), 4))).argmax(1)
    directions, axis = ll.random_directions(key, params), np.linspace(-1, 1, 21)

    def examples(size):
        result = ll.surface(
            lambda p, batch: optax.softmax_cross_entropy_with_integer_labels(batch[0] @ p["w"], batch[1]),
            *(params, (x[:size], y[:size]), directions),
            **{"x": axis, "y": axis, "rtol": 0.01, "atol": 0.01, "strata": y[:size]},
        )
        return float(result["examples"].mean())

    assert examples(1_000_000) <= 1.25 * examples(100_000)


def test_outlying_features_give_no_false_error_bars(rng):
    """A few examples with huge features hold much of a logistic regression's loss, each in a part of the plane."""
    x = rng.lognormal(0, 2, (SIZE, 8))
    margins = (x - x.mean(0)) / x.std(0) @ rng.normal(size=(8, 3))
    labels = (rng.logistic(size=SIZE) < margins[:, 0]).astype(int)
    grid = Grid(*[np.linspace(-1, 1, 11)] * 2)
    losses = np.logaddexp(
        0, np.c_[np.ones(grid.size), grid.position(np.arange(grid.size))] @ margins.T * (1 - 2 * labels)
    )
    ratios = []
    for seed in range(6):
        sampler = Sampler(Lattice(grid), CommonDraw(SIZE, labels, [seed]), Tolerance(0.01, 0.01), 32)
        samples = replayed(sampler, lambda point, examples: losses[point, examples]).items()
        ratios += [abs(one.mean[0] - losses[point].mean()) / one.stderr[0] for point, one in samples if one.stderr[0]]
    assert len(ratios) > 600 and np.mean(np.less(ratios, 2)) >= 0.9 and np.mean(np.less(ratios, 4)) >= 0.995


@given(st.integers(1, 70), st.integers(1, 70), st.floats(-2, 2))
def test_the_lattice_and_its_cells_hold_each_point_once(columns, rows, shift):
    grid = Grid(np.linspace(-1, 1, columns) + shift, np.linspace(-1, 1, rows))
    lattice = Lattice(grid)
    assert sorted(np.concatenate([lattice.anchors, *(cell.points for cell in lattice.cells)])) == list(range(grid.size))
    assert lattice.anchors[0] == np.ravel_multi_index(grid.centre(), grid.shape)
    for cell in lattice.cells:
        corners, inside = grid.position(cell.corners), grid.position(cell.points)
        assert (corners.min(0) <= inside).all() and (inside <= corners.max(0)).all()


def test_a_tight_tolerance_goes_past_the_largest_pool(monkeypatch):
    monkeypatch.setattr("lossland.landscape.sampling.MAX_POOL_BYTES", 0)
    q, axis = Quadratic(size=SIZE), np.linspace(-1, 1, 7)
    result = q.surface(x=axis, y=axis, rtol=0.01)
    assert 1024 < result["examples"].min() < SIZE and (result["loss_stderr"] <= 0.01 * result["loss"]).all()
    assert (np.abs(result["loss"] - q.exact(axis, axis)) <= 4 * result["loss_stderr"] + 1e-4).all()


def test_a_diverged_point_is_not_averaged_away(schedule):
    with pytest.warns(ll.LosslandWarning, match="2 of 5"):
        result = ll.surface(
            lambda w, x: x * w**0.5, np.float32(0), np.ones(999), (np.float32(1),), x=range(-2, 3), rtol=0.1
        )
    np.testing.assert_allclose(result["loss"], [np.nan, np.nan, 0, 1, 2**0.5], rtol=1e-6)
