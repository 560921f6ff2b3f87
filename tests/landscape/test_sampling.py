import numpy as np
import pytest
from problems import Quadratic

import lossland as ll
from lossland.landscape.grids import Grid
from lossland.landscape.sampling import Sampler

SIZE = 20_000
TAILS = {
    "normal": lambda rng: 1 + 0.3 * rng.normal(size=SIZE),
    "lognormal": lambda rng: 0.02 * rng.lognormal(0, 2, SIZE),
    "pareto": lambda rng: 0.05 * rng.pareto(1.5, SIZE),
    "rare spikes": lambda rng: 0.002 * rng.random(SIZE) + 5 * (rng.random(SIZE) < 0.005),
}


def replay(losses, seed, strata=None):
    """Error, standard error and examples at each point of a line whose per-example losses are known."""
    sampler = Sampler(Grid(np.linspace(-1, 1, len(losses)), None), SIZE, strata, [seed], 0.01, 0.01, 32)
    anchors, rows = {}, []
    for stage in sampler.stages:
        earlier = dict(anchors)
        for point in stage:
            found = sampler.sample(point, lambda index, p=point: losses[p][index, None], earlier)
            anchors |= {point: found.losses} if len(found.losses) else {}
            rows.append((found.mean[0] - losses[point].mean(), found.stderr[0], found.examples))
    return rows


@pytest.mark.parametrize("tail", TAILS)
@pytest.mark.parametrize("points", ["alike", "unrelated", "single"])
def test_nine_in_ten_errors_are_within_two_standard_errors(tail, points):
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


def test_a_tolerance_of_zero_is_exact_and_a_mean_is_sampled_like_its_examples():
    q = Quadratic(size=3000)
    exact = q.surface(rtol=0)
    np.testing.assert_allclose(exact["loss"], q.exact(), rtol=1e-5)
    assert (exact["examples"] == 3000).all() and not exact["loss_stderr"].any()
    each, mean = (q.surface(loss, rtol=0.05) for loss in (q.loss, lambda p, b: q.loss(p, b).mean()))
    np.testing.assert_allclose(each["loss"], mean["loss"], rtol=1e-5)


def test_examples_counts_every_evaluation_once():
    taken = []
    sampler = Sampler(Grid([0.0], None), SIZE, None, [0], 0.001, 0, 32)
    found = sampler.sample(0, lambda index: taken.extend(index) or 1 + np.sin(index)[:, None] / 5, {})
    assert found.examples == len(taken) == len(set(taken)) < SIZE


def test_a_diverged_point_is_not_averaged_away():
    with pytest.warns(ll.LosslandWarning, match="2 of 5"):
        result = ll.surface(
            lambda w, x: x * w**0.5, np.float32(0), np.ones(999), (np.float32(1),), x=range(-2, 3), rtol=0.1
        )
    np.testing.assert_allclose(result["loss"], [np.nan, np.nan, 0, 1, 2**0.5], rtol=1e-6)
