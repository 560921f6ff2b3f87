import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import lossland as ll
from lossland.claims import Measured, above, always, below, near

TRIALS = 4000


@pytest.mark.parametrize("seeds", [5, 20])
@pytest.mark.parametrize(
    "judge",
    [lambda x: above("", x, 0), lambda x: below("", x, 0), lambda x: near("", x, 5, 5)],
    ids=["above", "below", "near"],
)
def test_a_claim_that_is_only_just_false_is_supported_one_time_in_forty(judge, seeds, rng):
    share = np.mean([judge(samples).holds for samples in rng.normal(size=(TRIALS, seeds))])
    assert abs(share - 0.025) < 3 * (0.025 * 0.975 / TRIALS) ** 0.5


@given(st.integers(0, 2**31), st.integers(5, 30), st.floats(-2, 2))
def test_the_interval_and_the_verdict_are_those_of_a_t_test(seed, count, bound):
    samples = np.random.default_rng(seed).normal(size=count)
    claim, test = above("", samples, bound), stats.ttest_1samp(samples, bound)
    np.testing.assert_allclose(claim.interval, test.confidence_interval())
    assert claim.verdict == (
        "undecided" if test.pvalue > 0.05 else "supported" if test.statistic > 0 else "contradicted"
    )
    assert claim.holds is (claim.verdict == "supported")


def test_near_needs_the_whole_interval_inside():
    samples = np.array([-2, -1, 0, 1, 2.0])
    verdicts = [near("", one, 0, 1).verdict for one in (samples / 10, samples, samples + 4)]
    assert verdicts == ["supported", "undecided", "contradicted"]


@pytest.mark.parametrize("count", [1, 2, 4])
def test_few_seeds_give_their_value_and_decide_nothing(count):
    samples = 100 + np.arange(count) / 1000
    for claim in above("", samples, 0), below("", samples, 0), near("", samples, 100, 9), always("", samples, least=0):
        assert (claim.verdict, claim.holds, claim.value) == ("undecided", False, samples.mean())
        assert claim.stderr != 0


def test_a_value_that_is_not_finite_supports_nothing():
    samples = [1, 1.1, 1.2, 1.3, 1.4, np.nan]
    assert above("", samples, 0).verdict == always("", samples, least=0).verdict == "undecided"
    assert always("", samples, least=1.05).verdict == "contradicted"


def test_seeds_that_all_agree_do_not_prove_a_share():
    assert above("", [True] * 5, 0.5).interval == pytest.approx((0.025 ** (1 / 5), 1))
    assert not above("", [True] * 5, 0.5).holds and above("", [True] * 6, 0.5).holds


def test_five_ties_are_not_an_error_of_zero():
    assert near("", [0.1] * 5, 0, 1).verdict == "undecided" and near("", [0.1] * 6, 0, 1).holds


def test_values_that_share_a_seed_do_not_count_as_more_seeds():
    values = xr.DataArray(np.ones((2, 9)), dims=["seed", "depth"])
    assert always("", values, least=0).verdict == "undecided"
    with pytest.raises(ll.LosslandError, match="one value per seed"):
        above("", values, 0)


def test_given_nets_are_judged_by_their_own_error():
    claim = above("", Measured(1.0, 0.5, "the sample"), 0)
    assert (
        claim.holds and claim.basis == "the sample" and claim.interval[0] == pytest.approx(1 - 1.959964 / 2, abs=1e-6)
    )
    assert above("", Measured(1.0, 0.6, "the sample"), 0).verdict == "undecided"
    assert above("", np.arange(5), 0, over="batches").basis == "5 batches"
