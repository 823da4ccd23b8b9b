import random
import statistics
from math import sqrt

import pytest

import otel_opscope as opscope
from otel_opscope.data.distribution import Spread
from otel_opscope.report.diff.noise import Scatter, noise_ns, scatter_of, scatter_of_steps


def test_welch_s_interval_for_two_like_samples():
    # Six each with a deviation of 10 have 10 degrees of freedom, where the table gives 3.169.
    sample = (100, Scatter(6, 0.1))
    assert noise_ns([sample, sample], 0) == pytest.approx(3.169 * sqrt(200 / 6), rel=1e-3)


def test_no_spread_is_not_the_same_as_a_spread_of_0():
    assert noise_ns([(100, None)], 7) is None
    assert noise_ns([(100, Scatter(6, 0))], 7) == 7


def test_the_largest_sums_that_a_file_may_hold_do_not_overflow():
    assert noise_ns([(2.0**256, Scatter(2, 2.0**128))], 0) > 2.0**384


def test_steps_without_the_brick_count_as_0():
    found = scatter_of_steps(Spread(2, 3 + 5, 9 + 25), steps=4)
    assert found.variation == pytest.approx(statistics.stdev([3, 5, 0, 0]) / 2)


@pytest.mark.parametrize(("sigma", "most"), [(0.01, 2), (0.1, 1.3), (0.5, 1.1)])
def test_buckets_give_about_the_true_variation_and_never_much_less(sigma, most):
    draw = random.Random(0)
    seconds = [0.01 * draw.lognormvariate(0, sigma) for _ in range(300)]
    for each in seconds:
        opscope.brick("A").record(seconds=each)
    found = scatter_of(opscope.snapshot().bricks[0].duration)
    assert 0.95 < found.variation / (statistics.stdev(seconds) / statistics.mean(seconds)) < most
